"""What QNN's compiler is told besides the graphs."""

from typing import NamedTuple


class CompileOptions(NamedTuple):
    soc: str
    shards: tuple[int, ...]  # the number of layers in each context
    weight_sharing: bool
    shared_buffer: bool  # whether the runner keeps its tensors in memory that the DSP maps
