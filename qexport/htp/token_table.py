"""`embedding.pte`: the token table as a lookup on the CPU.

Its rows have to come back from the DSP anyway, to be joined with a picture's. This way the methods share one table on
every chip, and only ExecuTorch's portable kernels are needed.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from torch import Tensor, nn

from qexport.errors import GateError
from qexport.htp.call_shapes import Method
from qexport.htp.packed_table import packed, unpacked
from qexport.htp.program import UNCHECKED
from qexport.htp.stored_program import StoredProgram
from qexport.quantized.encodings import QuantizedWeight

PREFIX = "tok_embedding_"  # before the name of the decoder's method


class _Lookup(nn.Module):
    def __init__(self, table: QuantizedWeight) -> None:
        super().__init__()
        self.bits, self.scales = table.bits, nn.Buffer(table.scales[:, None].contiguous())
        self.codes = nn.Buffer(packed(table) if table.bits < 8 else table.codes.contiguous())

    def forward(self, tokens: Tensor) -> Tensor:
        rows = torch.embedding(self.codes, tokens)
        return (unpacked(rows, self.bits) if self.bits < 8 else rows.float()) * torch.embedding(self.scales, tokens)


def write_token_table(table: QuantizedWeight, methods: Sequence[Method], path: Path) -> None:
    lookup = _Lookup(table)
    programs = {
        PREFIX + method.name: torch.export.export(lookup, (torch.zeros(1, method.tokens, dtype=torch.int32),))
        for method in methods
    }
    planning = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    program = to_edge(programs, compile_config=UNCHECKED).to_executorch(
        ExecutorchBackendConfig(memory_planning_pass=planning)
    )
    with path.open("wb") as file:
        program.write_to_file(file)


class TokenTable:
    """The file, as ExecuTorch's runtime runs it."""

    def __init__(self, path: Path) -> None:
        self._program = Runtime.get().load_program(path)
        self._load = functools.cache(self._program.load_method)

    def __call__(self, method: Method, tokens: Tensor) -> Tensor:
        return self._load(PREFIX + method.name).execute([tokens.int().contiguous()])[0].clone()


def check_token_table(path: Path, table: QuantizedWeight, methods: Sequence[Method]) -> None:
    """Against the runner's contract, and for every token against the quantized model."""
    plans, vocabulary = StoredProgram(path).methods, len(table.codes)
    for method in methods:
        if (plan := plans.get(PREFIX + method.name)) is None:
            raise GateError(f"{path.name} breaks the runner's contract: the method {PREFIX}{method.name} is missing.")
        if plan.values[plan.outputs[0]].val.allocation_info is not None:
            raise GateError(f"{path.name} breaks the runner's contract: its rows must not be memory-planned.")
    look_up, longest = TokenTable(path), max(methods, key=lambda method: method.tokens)
    for method in methods:
        for start in range(0, vocabulary, method.tokens if method == longest else vocabulary // 8 + 1):
            tokens = (torch.arange(method.tokens)[None] + start) % vocabulary
            actual, expected = look_up(method, tokens), table.look_up(tokens)
            if actual.dtype != torch.float32 or not torch.equal(actual, expected):
                raise GateError(f"{path.name} does not give the quantized model's rows for the tokens from {start} on.")
