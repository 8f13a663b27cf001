"""Which calls the emulator runs to verify a file, and on what."""

from collections.abc import Hashable, Sequence, Set
from typing import Literal, NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.htp.call_shapes import Method
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.records import PREFILL
from qexport.runners.target import Target

# The emulator multiplies some three million weights a second in a prefill call, and twelve million in a decode
# step. A model above this size gets one decode step in full, and a prefill call on an excerpt.
LARGE_MODEL = 500_000_000
LARGE_FILE_BYTES = 1_000_000_000
MIXED_EXCERPT = 7  # layers that it may take to have all formats of a measured mix
OWN_CACHE_STEPS = 3  # of a file that keeps its cache
EARLY_POSITION = 3
FIRST_STEP = 1  # a convolution's window then holds both a token and the zeros before it

RunFile = Literal["model.pte", "twin", "excerpt"]


class Probe(NamedTuple):
    """One call, on a cache that holds all earlier tokens."""

    position: int
    prefill: bool = False

    def __str__(self) -> str:
        return f"the {'prefill call' if self.prefill else 'decode step'} at position {self.position}"


class Check(NamedTuple):
    """One run of the emulator. A twin or an excerpt is compiled with these methods alone."""

    file: RunFile
    target: Target  # the shipped file's; an excerpt's has fewer layers
    methods: list[Method]
    probes: list[Probe]  # of all that file's checks, since together they set the tolerance

    @property
    def own_probes(self) -> list[Probe]:
        kinds = {method.name == PREFILL for method in self.methods}
        return [probe for probe in self.probes if probe.prefill in kinds]

    @property
    def ties_weights(self) -> bool:
        """Whether the shipped file's shared weights are looked for in this twin."""
        return self.file == "twin" and self.target.weight_sharing and self.methods[0].name != PREFILL


def runs_by_shard(file_bytes: int, shards: int) -> bool:
    """A smaller file is loaded whole, as on the device."""
    return shards > 1 and file_bytes > LARGE_FILE_BYTES


def probes_of(methods: list[Method], has_state: bool = False) -> list[Probe]:
    """The emulator is slow, so each call has to show much.

    The end of the context has the most keys and the latest positions, and lies past any sliding window.
    Near its start, only the mask hides most of the cache.
    """
    decode, *others = methods
    prompts = [Probe(method.context - 1 - method.tokens, prefill=True) for method in others]
    return [*prompts, Probe(decode.context - decode.tokens), Probe(FIRST_STEP if has_state else EARLY_POSITION)]


def covering_layers(traits: Sequence[Set[Hashable]]) -> list[int]:
    """The first layer, the last, and as few more as it takes to have each trait."""
    chosen = {0, len(traits) - 1}
    while missing := set[Hashable]().union(*traits).difference(*(traits[index] for index in chosen)):
        chosen.add(max(range(len(traits)), key=lambda index: len(missing & traits[index])))
    return sorted(chosen)


def checks_of(target: Target, weights: int, excerpt_layers: int, has_state: bool) -> list[Check]:
    methods = target.file_methods
    last_step = [Probe(target.context - methods[0].tokens)]
    if target.runner.keeps_cache:
        # The file's own cache can only be filled a token at a time, so the late positions run on a twin.
        return [
            Check("model.pte", target, methods, [Probe(position) for position in range(OWN_CACHE_STEPS)]),
            Check("twin", target, methods, [Probe(target.context - 2), *last_step]),
        ]
    file: RunFile = "twin" if target.weight_sharing else "model.pte"
    probes = probes_of(methods, has_state)
    if weights <= LARGE_MODEL:
        return [Check(file, target, [method], probes) for method in reversed(methods)]
    # Whatever made the file need shards would not allow the embedding, the head and several layers in one.
    excerpt = target.model_copy(update={"shards": (1,) * excerpt_layers if target.shards[1:] else (excerpt_layers,)})
    return [Check(file, target, methods[:1], last_step), Check("excerpt", excerpt, methods, probes)]


def planned_checks(target: Target, model: Architecture, recipe: Recipe, chooses_mix: bool = False) -> list[Check]:
    """As far as the config and the recipe tell the layers apart."""
    traits = [
        {
            (model.shape_of(layer), name, str(recipe.format_of(name, layer, model.layers)))
            for name in model.projections_of(layer)
        }
        for layer in range(model.layers)
    ]
    layers = max(len(covering_layers(traits)), min(model.layers, MIXED_EXCERPT) * chooses_mix)
    return checks_of(target, model.weights, layers, model.has_state)
