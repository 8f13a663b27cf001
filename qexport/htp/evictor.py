"""`evictor.pte`, which qnn_llama_runner calls on a full cache to make room in it.

The runner gives each output the very buffer of its input, and QNN does not promise to read a tile before it writes
another. So a method is two QNN calls: one evicts into the program's own memory, and the other copies that back.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from qexport.htp.builder import Graph, GraphBuilder, Value
from qexport.htp.call_shapes import Method, Sinks
from qexport.htp.compile_options import CompileOptions
from qexport.htp.interface import Interface
from qexport.htp.lower import compile_context
from qexport.htp.program import Context, Edges, write_program
from qexport.htp.signature import Port, Signature
from qexport.htp.specs import compile_specs
from qexport.htp.template import Op, Parameter, integers
from qexport.models.wiring import KEYS, VALUES, State
from qexport.quantized.encodings import Encoding
from qexport.quantized.key_turns import TURN_ENCODING, Turns, key_turns
from qexport.quantized.model import QuantizedModel

QNN_CALLS = 2


class EvictorSignature(Signature):
    """All keys and then all values, as the model's method of the same name takes them."""

    def __init__(self, model: QuantizedModel, method: Method) -> None:
        super().__init__(model, method)
        self.states = [state for kind in (KEYS, VALUES) for state in model.wiring.states if state.kind == kind]
        self.inputs = [self.ports[state.past] for state in self.states]
        self.between = [port._replace(name=f"moved_{port.name}") for port in self.inputs]
        self.outputs = [port._replace(name=f"kept_{port.name}") for port in self.inputs]
        self.ports |= {port.name: port for port in self.between}

    def results(self, outputs: Sequence[Tensor], wires: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each under the name of the input that it overwrites."""
        return {port.name: port.decode(codes) for port, codes in zip(self.inputs, outputs, strict=True)}


@dataclass(frozen=True, kw_only=True)
class EvictorInterface(Interface):
    file_name = "evictor.pte"
    plans_io = False

    sinks: Sinks

    def signature_of(self, method: Method) -> EvictorSignature:
        return EvictorSignature(self.model, method)

    @property
    def constants(self) -> dict[str, Any]:
        """The runner reads the first, and ExecuTorch's scripts the others."""
        return {
            "get_eviction_batch_size": self.sinks.batch,
            "get_sink_size": self.sinks.tokens,
            "get_max_context_len": self.model.wiring.context,
        }


def write_evictor(interface: EvictorInterface, options: CompileOptions, path: Path) -> None:
    specs = compile_specs(options._replace(shards=(sum(options.shards),), weight_sharing=False))
    turns = key_turns(interface.model, interface.sinks.batch)
    calls: list[Callable[[EvictorSignature], Graph]] = [lambda own: _evicting(own, interface.sinks, turns), _copying]
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        contexts = []
        for index, graph_of in enumerate(calls):
            graphs = {method.name: graph_of(interface.signature_of(method)) for method in interface.methods}
            file = Path(folder, str(index))
            file.write_bytes(compile_context(graphs, specs, options.soc))
            contexts.append(Context(file, {name: Edges.of(graph) for name, graph in graphs.items()}))
        write_program(contexts, interface, specs, path)


def _evicting(signature: EvictorSignature, sinks: Sinks, turns: Turns) -> Graph:
    builder = GraphBuilder()
    for state, source, result in zip(signature.states, signature.inputs, signature.between, strict=True):
        cache = _Cache(builder, state, source)
        slots, first = source.shape[state.axis], sinks.tokens + sinks.batch
        moved = cache.slots("moved", first, slots)
        if state in turns:
            moved = cache.turned(moved, slots - first, turns[state])
        parts = [cache.slots("sinks", 0, sinks.tokens), moved, cache.slots("last", slots - sinks.batch, slots)]
        join = Op(name="join", type="Concat", parameters=[integers("axis", state.axis)])
        builder.op(source.name, join, parts, [builder.output(result)])
    return builder.graph


def _copying(signature: EvictorSignature) -> Graph:
    builder = GraphBuilder()
    for source, result in zip(signature.between, signature.outputs, strict=True):
        builder.op(source.name, Op(name="copy", type="Reshape"), [builder.input(source)], [builder.output(result)])
    return builder.graph


class _Cache:
    """Ops on one layer's keys or values."""

    def __init__(self, builder: GraphBuilder, state: State, port: Port) -> None:
        assert port.encoding
        self.builder, self.state, self.port, self.encoding = builder, state, port, port.encoding

    def slots(self, name: str, start: int, stop: int) -> Value:
        ranges = [[0, size, 1] for size in self.port.shape]
        ranges[self.state.axis] = [start, stop, 1]
        operands, bounds = [self.builder.input(self.port)], integers("ranges", ranges, signed=True)
        return self._op("StridedSlice", name, operands, stop - start, self.encoding, bounds)

    def turned(self, keys: Value, count: int, turn: Tensor) -> Value:
        """The keys are the second operand, as in attention. A result outside the cache's range saturates."""
        matrix = self.builder.inner(Port(f"{self.port.name}.turn", (1, 1, *turn.shape), TURN_ENCODING), turn)
        wide = Encoding(self.encoding.scale / 2 ** (16 - self.encoding.bits), 2**15)
        product = self._op("MatMul", "turned", [matrix, keys], count, wide)
        return product if wide == self.encoding else self._op("Convert", "narrowed", [product], count, self.encoding)

    def _op(
        self, op: str, name: str, operands: list[Value], count: int, encoding: Encoding, *parameters: Parameter
    ) -> Value:
        result = self.builder.inner(Port(f"{self.port.name}.{name}", self.state.shape(count), encoding))
        self.builder.op(self.port.name, Op(name=name, type=op, parameters=[*parameters]), operands, [result])
        return result
