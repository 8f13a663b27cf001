"""The host's memory that each part of an export takes. docs/measurements.md compares the sum with measured peaks."""

import itertools
from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture, can_rotate
from qexport.host.cores import cores
from qexport.host.memory import LOGITS_AT_ONCE
from qexport.plan.emulator_runs import Check, runs_by_shard
from qexport.plan.estimates import section_bytes
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.state_rows import rows_of
from qexport.runners.target import Target

WORKER_BYTES = 900_000_000  # the libraries, which all forks share
FORK_BYTES = 150_000_000
JOINING_BYTES = 2 * FORK_BYTES  # to write a program around contexts that are on disk
TOKENS_PER_CORE = 1024  # that the quality report takes through a layer together
MEASURED_TOKENS, GRADIENT_WINDOW = 4608, 512  # for a mix; a third of them keep each layer's input
# For each method: a weight, a byte of the finished context, and a head of a layer.
COMPILER_BYTES_PER_WEIGHT, COMPILER_BYTES_PER_BYTE, COMPILER_BYTES_PER_HEAD = 2.2, 2, 300_000
COMPILER_BYTES_PER_RULE_HEAD = 3_000_000  # of a delta rule on the cache's rows
EMULATOR_BYTES_PER_FILE_BYTE = 2.2
ENCODER_BYTES_PER_WEIGHT = 8
WIDEST_FITTED = 1024  # fitting a rotation, and folding it in, take time by the square of the width


class Workload(NamedTuple):
    """What decides the host's work, besides the model, the recipe and the target."""

    context: int
    calib_tokens: int
    eval_tokens: int
    verify: bool
    chooses_mix: bool
    adapts_tables: bool
    compiles: bool = True
    tries_sizes: bool = False  # the file is then compiled before its twins

    @classmethod
    def of_compiling(cls, context: int, verify: bool) -> "Workload":
        return cls(context, 0, 0, verify, False, False)

    @property
    def quantizes(self) -> bool:
        return self.calib_tokens > 0

    @property
    def measures(self) -> bool:
        return self.verify and self.quantizes


def fits_rotation(model: Architecture, recipe: Recipe, chooses_mix: bool) -> bool:
    """Others get the fixed one. An image encoder is rounded into that before the recipe is known."""
    gains = chooses_mix or any(form.bits == 4 for form in recipe.formats)
    return (
        gains and recipe.rotate and can_rotate(model.model_type) and model.width <= WIDEST_FITTED and not model.vision
    )


def by_shard(sizes: list[int], shards: tuple[int, ...]) -> list[int]:
    """The sum of the layers' sizes in each."""
    return [sum(sizes[start:stop]) for start, stop in itertools.pairwise([0, *itertools.accumulate(shards)])]


def shard_weights(model: Architecture, target: Target) -> list[int]:
    layers = _first_layers(model, target)
    weights = [layers.layer_weights + layers.vocabulary * layers.shape_of(0).token_input] * layers.layers
    weights[0] += _table(model)
    weights[-1] += _table(model)
    return by_shard(weights, target.shards)


def rule_heads(model: Architecture) -> list[int]:
    """Of each layer with a delta rule."""
    return [shape.delta.heads for shape in model.layer_shapes if shape.delta]


def rule_heads_on_rows(model: Architecture, target: Target) -> float:
    """For each layer, on average. A rule on a matrix that the file keeps costs the compiler little."""
    return 0 if target.runner.keeps_cache else sum(rule_heads(model)) / model.layers


def compiler_bytes(model: Architecture, recipe: Recipe, target: Target, methods: int) -> list[int]:
    """Of each shard. This is QNN's own need, and the floor of an export's."""
    shards = zip(shard_weights(model, target), context_bytes(model, recipe, target, 1), target.shards, strict=True)
    rules = COMPILER_BYTES_PER_RULE_HEAD * rule_heads_on_rows(model, target)
    each_method = (
        COMPILER_BYTES_PER_WEIGHT * weights
        + COMPILER_BYTES_PER_BYTE * context
        + layers * (COMPILER_BYTES_PER_HEAD * model.heads + rules)
        for weights, context, layers in shards
    )
    return [FORK_BYTES + int(methods * size) for size in each_method]


def tracing_bytes(model: Architecture) -> int:
    return 2 * FORK_BYTES + 2 * model.layer_weights


def linking_bytes(model: Architecture, recipe: Recipe, target: Target) -> int:
    """The contract check opens one context at a time."""
    return FORK_BYTES + 2 * max(context_bytes(model, recipe, target, len(target.methods)))


def reading_bytes(model: Architecture, target: Target) -> int:
    return FORK_BYTES + _simulation_bytes(model) + 2 * float_cache_bytes(model, target.context)


def check_bytes(model: Architecture, recipe: Recipe, check: Check) -> int:
    """First the simulation, and then the emulator beside the calls' inputs."""
    target, methods = (
        (check.target, len(check.target.methods))
        if check.file == "model.pte"
        else (check.target.twin(), len(check.methods))
    )
    caches = (len(check.probes) + 2) * float_cache_bytes(model, target.context)  # with what they are cut from
    logits = 4 * 4 * model.vocabulary * (target.prefill or 1) * any(probe.prefill for probe in check.probes)
    contexts = context_bytes(model, recipe, target, methods)
    emulator = int(EMULATOR_BYTES_PER_FILE_BYTE * sum(contexts))
    if runs_by_shard(sum(contexts), len(contexts)):
        emulator = int((EMULATOR_BYTES_PER_FILE_BYTE + 1) * max(contexts))
    return FORK_BYTES + caches + logits + max(_simulation_bytes(model), emulator)


def evictor_bytes(model: Architecture, target: Target) -> int:
    """Its check holds a cache as it goes in, as the emulator has it and as both return it. Compiling takes less."""
    return tracing_bytes(model) + _simulation_bytes(model) + 4 * float_cache_bytes(model, target.context)


def state_check_bytes(model: Architecture, target: Target) -> int:
    return 2 * FORK_BYTES + _simulation_bytes(model) + float_cache_bytes(model, target.context) // model.layers


def encoder_bytes(model: Architecture) -> int:
    """To compile it, or to run it on the emulator."""
    assert model.vision
    return 2 * FORK_BYTES + ENCODER_BYTES_PER_WEIGHT * model.vision.weights(model.width) + 3 * _table(model)


def picture_report_bytes(model: Architecture) -> int:
    """Transformers holds all of a layer's attention scores, for each picture that a core works on."""
    assert model.vision
    scores = 3 * 4 * model.vision.heads * model.vision.patches**2
    return 2 * FORK_BYTES + _simulation_bytes(model) + _table(model) + min(cores(), 4) * scores


def report_bytes(model: Architecture, work: Workload) -> int:
    tokens = max(work.context, min(work.eval_tokens, cores() * max(work.context, TOKENS_PER_CORE)))
    threads = min(cores(), tokens // work.context)
    # Transformers' cache leaves holes behind as it grows.
    each = 3 * float_cache_bytes(model, work.context) // 2 + 3 * _logits_bytes(model)
    weights = _merged_bytes(model, work) + _simulation_bytes(model) + _table(model)
    return 2 * FORK_BYTES + weights + 8 * tokens * model.width + threads * each


def quantizing_bytes(model: Architecture, work: Workload) -> int:
    """With the stages before it."""
    threads = min(cores(), work.calib_tokens // work.context)
    inputs = 4 * (model.mlp_width + 3 * model.width) * work.context * threads
    layer = 8 * model.layer_weights + 4 * 4 * model.mlp_width**2 + inputs + 12 * work.calib_tokens * model.width
    head = 4 * _table(model) + (4 + min(threads, 4)) * _logits_bytes(model)
    kept = 4 * min(work.calib_tokens, MEASURED_TOKENS) // 3 * model.width * model.layers * work.chooses_mix
    peaks = [layer + _table(model), head, layer + kept, 4 * model.weights * (model.width <= WIDEST_FITTED)]
    return 8 * FORK_BYTES + _merged_bytes(model, work) + max(peaks)


def _table(model: Architecture) -> int:
    return model.vocabulary * model.width


def _first_layers(model: Architecture, target: Target) -> Architecture:
    return model.model_copy(update={"layers": sum(target.shards)})


def context_bytes(model: Architecture, recipe: Recipe, target: Target, methods: int) -> list[int]:
    sizes = by_shard(section_bytes(_first_layers(model, target), recipe), target.shards)
    return sizes if target.weight_sharing else [methods * size for size in sizes]


def _simulation_bytes(model: Architecture) -> int:
    """The integers of two layers and of the head, as they are stored and unpacked."""
    return 4 * model.layer_weights + 2 * _table(model)


def float_cache_bytes(model: Architecture, context: int) -> int:
    shapes = (model.shape_of(layer) for layer in range(model.layers))
    rows = (2 * model.kv_heads * model.head_size if own.attends else rows_of(model, own).width for own in shapes)
    return 4 * sum(rows) * context


def _logits_bytes(model: Architecture) -> int:
    return 4 * min(LOGITS_AT_ONCE, 256 * model.vocabulary)


def _merged_bytes(model: Architecture, work: Workload) -> int:
    """Tables that an adapter changes are held in float32, and the float check's reference has its own."""
    return 4 * 5 * _table(model) if work.adapts_tables else 0
