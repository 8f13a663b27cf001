"""How long one call of a method takes on the HTP: as QNN simulates it, and in a small model of that simulation."""

from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.checkpoints.vision import Vision
from qexport.files.schema import Settings
from qexport.htp.call_shapes import Method
from qexport.plan.estimates import cache_bytes, matrix_bytes
from qexport.quant_recipes.recipe import HEAD, Recipe

# Transfers and arithmetic overlap, so a layer takes a little more than the longer of the two.
OVERLAP = 3
# Of a delta rule, fitted at Qwen3.5-0.8B's shape: how often a step moves the bytes of a matrix or of a cache's rows,
# and the values that a token computes for each row of a head.
MATRIX_MOVES, ROW_MOVES, VALUES_PER_ROW = 10, 5, 19
ENCODER_FACTOR = 1.8  # over a decoder's layer of the same sizes, fitted at SmolVLM-256M's shape


class Work(NamedTuple):
    """Of one layer or of the head, in millions."""

    bytes: float
    weights: float
    block_weights: float  # which the HTP expands before it uses them
    scores: float  # of one token
    outputs: float  # of one token


class Rates(Settings):
    """Microseconds for a million of each; those `per_token` once more for each token of the call."""

    byte: float
    block_weight: float
    score: float
    weight_per_token: float
    score_per_token: float
    output_per_token: float

    def parts(self, work: Work, tokens: int) -> tuple[float, float]:
        """The microseconds of the transfers, and of the arithmetic."""
        once = self.block_weight * work.block_weights + self.score * work.scores
        each = self.weight_per_token * work.weights + self.score_per_token * work.scores
        return self.byte * work.bytes, once + tokens * (each + self.output_per_token * work.outputs)

    def microseconds(self, work: Work, tokens: int) -> float:
        return float(sum(part**OVERLAP for part in self.parts(work, tokens)) ** (1 / OVERLAP))


def work_of(model: Architecture, recipe: Recipe, context: int, keeps_cache: bool) -> list[Work]:
    """Of each layer, and then of the head."""

    def work(
        matrices: dict[str, tuple[int, int]], layer: int, cached: int = 0, scores: int = 0, values: int = 0
    ) -> Work:
        parts = [
            (*shape, recipe.format_of(name, layer, model.layers).fitted(shape[1])) for name, shape in matrices.items()
        ]
        counts = (
            sum(matrix_bytes(*part) for part in parts) + cached,
            sum(rows * columns for rows, columns, _ in parts),
            sum(rows * columns for rows, columns, form in parts if form.block),
            scores,
            sum(rows for rows, _, _ in parts) + values,
        )
        return Work(*(count / 1e6 for count in counts))

    layers = []
    for layer in range(model.layers):
        shape = model.shape_of(layer)
        cached = cache_bytes(model, layer, context, recipe, keeps_cache)
        scores = model.heads * context if shape.attends else 0
        values = VALUES_PER_ROW * shape.delta.heads * context if shape.delta and not keeps_cache else 0
        if shape.delta:
            cached *= MATRIX_MOVES if keeps_cache else ROW_MOVES
        layers.append(work(model.projections_of(layer), layer, cached, scores, values))
    return [*layers, work({HEAD: (model.vocabulary, model.width)}, 0)]


def call_microseconds(
    model: Architecture, recipe: Recipe, method: Method, rates: Rates, keeps_cache: bool = False
) -> float:
    return sum(rates.microseconds(work, method.tokens) for work in work_of(model, recipe, method.context, keeps_cache))


def encoder_microseconds(vision: Vision, rates: Rates) -> float:
    """For a picture."""
    weights, outputs = vision.layer_weights / 1e6, (5 * vision.width + vision.mlp_width) / 1e6
    layer = Work(weights, weights, 0, vision.heads * vision.patches / 1e6, outputs)
    return ENCODER_FACTOR * vision.layers * rates.microseconds(layer, vision.patches)
