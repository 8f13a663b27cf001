"""Which calls the emulator runs to verify a file, and on what."""

from typing import Literal, NamedTuple

from qexport.runner import PREFILL, Method, Target

# The emulator multiplies some three million weights a second in a prefill call, and twelve million in a decode
# step. A model above this size gets one decode step in full, and a prefill call on an excerpt.
LARGE_MODEL = 500_000_000
EXCERPT_LAYERS = 1
GENERIC_STEPS = 3
EARLY_POSITION = 3

RunFile = Literal["model.pte", "twin", "excerpt"]


class Probe(NamedTuple):
    """One call, on a cache that holds all earlier tokens."""

    position: int
    prefill: bool = False

    def __str__(self) -> str:
        return f"the {'prefill call' if self.prefill else 'decode step'} at position {self.position}"


class Check(NamedTuple):
    """One method on the emulator. A twin or an excerpt is compiled with that method alone."""

    file: RunFile
    target: Target  # the shipped file's; an excerpt's has fewer layers
    method: Method
    probes: list[Probe]  # of all that file's checks, since together they set the tolerance

    @property
    def own_probes(self) -> list[Probe]:
        return [probe for probe in self.probes if probe.prefill == (self.method.name == PREFILL)]

    @property
    def ties_weights(self) -> bool:
        """Whether the shipped file's shared weights are looked for in this twin."""
        return self.file == "twin" and self.target.weight_sharing and self.method.name != PREFILL


def probes_of(methods: list[Method]) -> list[Probe]:
    """The emulator is slow, so each call has to show much.

    The end of the context has the most keys and the latest positions, and lies past any sliding window.
    Near its start, only the mask hides most of the cache.
    """
    decode, *others = methods
    prompts = [Probe(method.context - 1 - method.tokens, prefill=True) for method in others]
    return [*prompts, Probe(decode.context - decode.tokens), Probe(EARLY_POSITION)]


def checks_of(target: Target, weights: int) -> list[Check]:
    methods = target.file_methods
    last_step = [Probe(target.context - methods[0].tokens)]
    if target.layout == "generic":
        # The file's own cache can only be filled a token at a time, so the late positions run on a twin.
        return [
            Check("model.pte", target, methods[0], [Probe(position) for position in range(GENERIC_STEPS)]),
            Check("twin", target, methods[0], [Probe(target.context - 2), *last_step]),
        ]
    file: RunFile = "twin" if target.weight_sharing else "model.pte"
    if weights <= LARGE_MODEL:
        return [Check(file, target, method, probes_of(methods)) for method in reversed(methods)]
    excerpt = target.model_copy(update={"shards": (EXCERPT_LAYERS,)})
    return [
        Check(file, target, methods[0], last_step),
        *(Check("excerpt", excerpt, method, probes_of(methods)) for method in reversed(methods)),
    ]
