"""A large file on the emulator, which holds over twice what it loads. Here it loads one shard at a time."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.runtime import Runtime
from torch import Tensor

from qexport.host.cores import on_one_core
from qexport.host.isolation import release_memory
from qexport.host.snapshots import Snapshots
from qexport.htp.call_shapes import Method
from qexport.htp.interface import Interface
from qexport.htp.stored_program import StoredProgram

Wires = Mapping[str, Tensor]
Values = dict[int, Tensor]  # of one call, by their numbers in the program


class ShardEmulator:
    """The file's own instructions say what each shard reads and writes."""

    def __init__(self, path: Path, interface: Interface, snapshots: Snapshots | None = None) -> None:
        """With `snapshots`, it serves one batch of `calls`."""
        self._stored, self.interface, self._snapshots = StoredProgram(path), interface, snapshots

    def __call__(self, method: Method, wires: Wires) -> dict[str, Tensor]:
        return self.calls([(method, wires)])[0]

    def calls(self, calls: Iterable[tuple[Method, Wires]]) -> list[dict[str, Tensor]]:
        """All go through a shard before the next is loaded. A cache that the file keeps lasts for these calls only."""
        runs = [
            (self._stored.methods[method.name], self.interface.signatures[method], wires) for method, wires in calls
        ]
        values = [dict(zip(plan.inputs, own.arguments(wires), strict=True)) for plan, own, wires in runs]
        done, values = (self._snapshots and self._snapshots.latest()) or (0, values)
        for index in range(done, len(self._stored.delegates)):
            self._run_shard(index, [(plan, known) for (plan, *_), known in zip(runs, values, strict=True)])
            release_memory()
            if self._snapshots:
                self._snapshots.offer((index + 1, values))
        return [
            own.results([known[number] for number in plan.outputs], wires)
            for (plan, own, wires), known in zip(runs, values, strict=True)
        ]

    def _run_shard(self, index: int, runs: list[tuple[Any, Values]]) -> None:
        parts = {plan.name: _only_call(plan, index, known) for plan, known in runs}
        program = Runtime.get().load_program(self._program_of([*parts.values()], index))
        methods = {name: program.load_method(name) for name in parts}
        for plan, known in runs:
            part = parts[plan.name]
            with on_one_core():
                outputs = methods[plan.name].execute([known[number] for number in part.inputs])
            known |= {number: output.clone() for number, output in zip(part.outputs, outputs, strict=True)}

    def _program_of(self, plans: list[Any], index: int) -> bytes:
        program = copy.copy(self._stored.program)
        context = self._stored.context(self._stored.delegates[index])
        program.execution_plan, program.segments = plans, []
        program.backend_delegate_data = [schema.BackendDelegateInlineData(context)]
        program.constant_buffer, program.constant_segment = [schema.Buffer(b"")], schema.SubsegmentOffsets(0, [])
        return bytes(serialize_pte_binary(PTEFile(program), extract_delegate_segments=True))


def _only_call(whole: Any, index: int, known: Values) -> Any:
    """The method with just that one of its instructions, whose arguments are its inputs and outputs."""
    plan = copy.deepcopy(whole)
    (chain,) = plan.chains
    chain.instructions = [chain.instructions[index]]
    call = chain.instructions[0].instr_args
    plan.delegates, call.delegate_index = [plan.delegates[call.delegate_index]], 0
    plan.delegates[0].processed = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    plan.inputs = chain.inputs = [number for number in call.args if number in known]
    plan.outputs = chain.outputs = [number for number in call.args if number not in known]
    return plan
