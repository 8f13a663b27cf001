"""The manifest's record of what was compiled, and of what ran on the emulator."""

from pydantic import Field

from qexport.files.schema import Record, is_none
from qexport.plan.emulator_runs import RunFile


class EmulatorRun(Record):
    file: RunFile
    layers: int
    prefill_calls: int
    decode_steps: int
    first_position: int  # earlier tokens came from the simulation
    logits_error: float  # of the worst row, relative to the simulation
    cache_error: float  # the largest of any layer
    # Bundles of qexport 0.1 lack the rest.
    positions: list[int] = []  # where each call starts
    logits_allowance: float | None = None
    cache_allowance: float | None = None  # the largest of any layer
    # And those of 0.2 lack these.
    largest_logit_error: float | None = None  # of any one token
    largest_logit_allowance: float | None = None
    kl: float | None = None  # of the worst row
    kl_allowance: float | None = None


class EvictorRun(Record):
    """In steps of the cache's encodings."""

    calls: int
    largest_steps: int  # between any element and the simulation's
    key_steps: float  # between a typical moved key and what its layer computes there, where nearest to the allowance
    key_allowance: float


class StateRun(Record):
    """Of the delta rule's outputs over a whole context, in the part of it that comes nearest to its allowance."""

    tokens: int
    error: float
    allowance: float


class EncoderRun(Record):
    error: float  # of the worst row
    allowance: float


class Verification(Record):
    summary: str
    runs: list[EmulatorRun]
    evictor: EvictorRun | None = Field(None, exclude_if=is_none)
    state: StateRun | None = Field(None, exclude_if=is_none)
    encoder: EncoderRun | None = Field(None, exclude_if=is_none)
