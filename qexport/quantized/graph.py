"""A section's ATen ops as data, for any number of tokens and cache slots.

A quantized model stores them beside the encodings that were measured on them. It is simulated and lowered from
there, so a later transformers, whose layer may have other ops, changes nothing about it.
"""

import operator
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import fx, nn

from qexport.errors import InputError
from qexport.files.schema import Record
from qexport.host.cache import digest
from qexport.models.delta_rule import DELTA_RULE
from qexport.models.wiring import Wiring
from qexport.quantized.simplify import simplify

# fx turns a graph into Python source, so what a file may put there is limited to plain names.
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
Attribute = Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]
EXAMPLE_SHAPE = 5, 7  # tokens of a call, and in the cache
FEW_TOKENS = 2  # of the vocabulary, for a trace
BY_TOKEN = ("table", "lm_head.weight", "lm_head.bias")  # tensors with a row for each token; no op mentions their number
ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "getitem")}


class Call(Record):
    op: str  # such as "aten.mul.Tensor", or arithmetic on sizes
    # {"value": n} stands for the nth of the inputs, tensors and calls, and {"torch": name} for a dtype or the like.
    args: list[Any]
    keywords: dict[Name, Any] = {}


class StoredGraph(Record):
    inputs: list[Name]
    tensors: dict[Attribute, list[int]]  # the shape of each weight and constant
    calls: list[Call]
    outputs: list[int]

    @classmethod
    def record(cls, section: nn.Module, wiring: Wiring, name: str) -> Self:
        """An embedding or the head may have just a few of its rows."""
        examples, shapes = wiring.example_inputs(name, *EXAMPLE_SHAPE), torch.export.ShapesCollection()
        # Two sets of examples differ in just the axes that count tokens.
        longer = wiring.example_inputs(name, *(size + 1 for size in EXAMPLE_SHAPE))
        for example, other in zip(examples, longer, strict=True):
            axes = [axis for axis in range(example.dim()) if example.shape[axis] != other.shape[axis]]
            shapes[example] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        traced = torch.export.export(section, examples, dynamic_shapes=shapes, strict=False).module(check_guards=False)
        nodes = simplify(traced).graph.nodes
        inputs, tensors, calls = (
            [n for n in nodes if n.op == op] for op in ("placeholder", "get_attr", "call_function")
        )
        numbers = {node: number for number, node in enumerate([*inputs, *tensors, *calls])}
        results: Any = traced.graph.output_node().args[0]
        return cls(
            inputs=[node.name for node in inputs],
            tensors={node.target: list(operator.attrgetter(node.target)(traced).shape) for node in tensors},
            calls=[
                Call(
                    op=_op_name(node.target),
                    args=_encode(node.args, numbers),
                    keywords={key: _encode(value, numbers) for key, value in node.kwargs.items()},
                )
                for node in calls
            ],
            outputs=[numbers[node] for node in results],
        ).with_vocabulary(wiring.vocabulary)

    @property
    def key(self) -> str:
        return digest(self.model_dump())

    def with_vocabulary(self, rows: int) -> Self:
        resized = {name: [rows, *shape[1:]] for name, shape in self.tensors.items() if name in BY_TOKEN}
        return self.model_copy(update={"tensors": self.tensors | resized})

    def module(self) -> fx.GraphModule:
        """The ops, with zeros for their weights and constants."""
        graph = fx.Graph()
        values = [*map(graph.placeholder, self.inputs), *map(graph.get_attr, self.tensors)]
        for call in self.calls:
            kwargs = {key: _decode(value, values) for key, value in call.keywords.items()}
            values.append(graph.call_function(_op(call.op), tuple(_decode(call.args, values)), kwargs))
        graph.output(tuple(values[number] for number in self.outputs))
        # NumPy's zeros take no memory until they are written to.
        zeros = {name: torch.from_numpy(np.zeros(shape, np.float32)) for name, shape in self.tensors.items()}
        return fx.GraphModule(zeros, graph)


def _op_name(target: Any) -> str:
    return target.__name__ if target in ARITHMETIC.values() else str(target)


def _op(name: str) -> Any:
    if name in ARITHMETIC:
        return ARITHMETIC[name]
    if name == str(DELTA_RULE):
        return DELTA_RULE
    library, packet, overload = [*name.split("."), "", ""][:3]
    op = getattr(getattr(torch.ops.aten, packet, None), overload, None) if library == "aten" else None
    if not isinstance(op, torch._ops.OpOverload) or "filename" in str(op._schema):
        raise InputError(f"A layer of the model has the op {name[:80]!r}, which is no arithmetic on tensors.")
    return op


def _encode(value: Any, numbers: dict[fx.Node, int]) -> Any:
    if isinstance(value, fx.Node):
        return {"value": numbers[value]}
    if isinstance(value, list | tuple):
        return [_encode(item, numbers) for item in value]
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return {"torch": str(value).removeprefix("torch.")}
    return None if isinstance(value, torch.device) else value


def _decode(value: Any, values: list[fx.Node]) -> Any:
    if isinstance(value, list):
        return [_decode(item, values) for item in value]
    if not isinstance(value, dict):
        return value
    if "value" in value:
        return values[value["value"]]
    constant = vars(torch).get(value["torch"])
    if not isinstance(constant, torch.dtype | torch.memory_format | torch.layout):
        raise InputError(f"A layer of the model has the argument {str(value)[:80]}, which no op takes.")
    return constant
