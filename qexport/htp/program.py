"""The ExecuTorch program around compiled contexts: each method is one delegate call per shard, and nothing else."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir._serialize._cord import FileBackedData
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor, nn

from qexport.htp.builder import Graph
from qexport.htp.interface import Interface
from qexport.htp.signature import Port, Signature

UNCHECKED = EdgeCompileConfig(_check_ir_validity=False)


class Edges(NamedTuple):
    """The names of one graph's ports, in the order in which QNN binds them."""

    inputs: list[str]
    outputs: list[str]

    @classmethod
    def of(cls, graph: Graph) -> "Edges":
        return cls([port.name for port in graph.inputs], [port.name for port in graph.outputs])


class Context(NamedTuple):
    file: Path
    graphs: dict[str, Edges]  # by method


class _Outputs(nn.Module):
    """Stands for a context while the program is traced, when only shapes and types matter."""

    def __init__(self, ports: list[Port]) -> None:
        super().__init__()
        self.ports = ports

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(port.zeros() for port in self.ports)


class _Method(nn.Module):
    """Routes the runner's arguments to each shard's ports, and their results into the runner's order."""

    def __init__(self, signature: Signature, graphs: list[Edges], delegates: list[LoweredBackendModule]) -> None:
        super().__init__()
        self.signature, self.graphs, self.delegates = signature, graphs, nn.ModuleList(delegates)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = {port.name: value for port, value in zip(self.signature.inputs, inputs, strict=True)}
        for graph, delegate in zip(self.graphs, self.delegates, strict=True):
            results = executorch_call_delegate(delegate, *(values[name] for name in graph.inputs))
            values.update(zip(graph.outputs, results, strict=True))
        return tuple(values[port.name] for port in self.signature.outputs)


def _delegate(signature: Signature, graph: Edges, label: bytes, specs: list[Any]) -> LoweredBackendModule:
    ports = signature.ports | {port.name: port for port in signature.inputs + signature.outputs}
    outputs = _Outputs([ports[name] for name in graph.outputs])
    stand_in = torch.export.export(outputs, tuple(ports[name].zeros() for name in graph.inputs))
    return LoweredBackendModule(stand_in, "QnnBackend", label, list(specs))


def write_program(contexts: list[Context], interface: Interface, specs: list[Any], path: Path) -> None:
    """A context's number stands in for it until the file is written, and then it is copied from disk."""
    programs = {}
    for (name, *_), signature in interface.signatures.items():
        graphs = [context.graphs[name] for context in contexts]
        delegates = [_delegate(signature, graph, b"%d" % index, specs) for index, graph in enumerate(graphs)]
        method = _Method(signature, graphs, delegates)
        programs[name] = torch.export.export(method, tuple(port.zeros() for port in signature.inputs))
    planning = MemoryPlanningPass(alloc_graph_input=interface.plans_io, alloc_graph_output=interface.plans_io)
    edge = to_edge(programs, constant_methods=interface.constants, compile_config=UNCHECKED)
    program = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning)).executorch_program
    for item in program.backend_delegate_data:
        item.data = FileBackedData(str(contexts[int(item.data)].file))
    with path.open("wb") as file:
        serialize_pte_binary(PTEFile(program), extract_delegate_segments=True).write_to_file(file)
