"""QNN's ops as functions on values, for the parts of a graph that no template has."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qexport.htp.builder import GraphBuilder, Value
from qexport.htp.signature import Port
from qexport.htp.template import Op, Parameter, integers
from qexport.quantized.encodings import Encoding


class Ops:
    """An op that only moves values keeps their encoding. The others are told their result's."""

    def __init__(self, builder: GraphBuilder, owner: str) -> None:
        self.builder, self.owner, self._numbers = builder, owner, itertools.count()

    def constant(self, values: Tensor, encoding: Encoding | None = None) -> Value:
        return self.builder.inner(Port(self._name("constant"), tuple(values.shape), encoding), values)

    def codes(self, codes: Tensor, encoding: Encoding) -> Value:
        """A constant that is encoded already."""
        return self.builder.static(Port(self._name("constant"), tuple(codes.shape), encoding), codes)

    def filled(self, shape: Sequence[int], value: float, encoding: Encoding | None) -> Value:
        return self.constant(torch.full(tuple(shape), float(value)), encoding)

    def add(self, first: Value, second: Value, encoding: Encoding | None) -> Value:
        return self._elementwise("Add", [first, second], encoding)

    def subtract(self, first: Value, second: Value, encoding: Encoding) -> Value:
        return self._elementwise("Subtract", [first, second], encoding)

    def multiply(self, first: Value, second: Value, encoding: Encoding) -> Value:
        return self._elementwise("Multiply", [first, second], encoding)

    def where(self, condition: Value, value: Value, otherwise: float) -> Value:
        others = self.filled(np.broadcast_shapes(condition.shape, value.shape), otherwise, value.encoding)
        return self._elementwise("Select", [condition, value, others], value.encoding)

    def less(self, numbers: Tensor, other: Value) -> Value:
        return self._elementwise("Less", [self.constant(numbers), other], None, torch.bool)

    def matmul(self, first: Value, second: Value, encoding: Encoding) -> Value:
        """The second operand's encoding must be symmetric."""
        return self.op("MatMul", [first, second], (*first.shape[:-1], second.shape[-1]), encoding)

    def convert(self, value: Value, encoding: Encoding) -> Value:
        return value if value.encoding == encoding else self.op("Convert", [value], value.shape, encoding)

    def relabel(self, value: Value, encoding: Encoding) -> Value:
        """The same codes under an encoding with another scale."""
        assert value.encoding
        if value.encoding == encoding:
            return value
        factor = encoding.scale / value.encoding.scale
        return self.multiply(value, self.filled((1,) * len(value.shape), factor, Encoding(factor / 2**15, 0)), encoding)

    def slice(self, value: Value, axis: int, start: int, stop: int) -> Value:
        if (start, stop) == (0, value.shape[axis]):
            return value
        ranges = [[0, size, 1] for size in value.shape]
        ranges[axis] = [start, stop, 1]
        shape = _with(value.shape, axis, stop - start)
        return self.op("StridedSlice", [value], shape, value.encoding, integers("ranges", ranges, signed=True))

    def join(self, values: Sequence[Value], axis: int) -> Value:
        if len(values) == 1:
            return values[0]
        shape = _with(values[0].shape, axis, sum(value.shape[axis] for value in values))
        return self.op("Concat", values, shape, values[0].encoding, integers("axis", axis))

    def gather(self, table: Value, indices: Value, axis: int) -> Value:
        shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
        return self.op("Gather", [table, indices], shape, table.encoding, integers("axis", axis, signed=True))

    def reshape(self, value: Value, *shape: int) -> Value:
        shape = tuple(torch.empty(value.shape, device="meta").reshape(shape).shape)  # one size may be -1
        return value if shape == value.shape else self.op("Reshape", [value], shape, value.encoding)

    def transpose(self, value: Value, first: int, second: int) -> Value:
        order = list(range(len(value.shape)))
        order[first], order[second] = second, first
        shape = [value.shape[axis] for axis in order]
        return self.op("Transpose", [value], shape, value.encoding, integers("perm", order))

    def output(self, value: Value, port: Port, buffer: int | None = None) -> None:
        """In the port's shape."""
        op = Op(name=self._name("Reshape"), type="Reshape")
        self.builder.op(self.owner, op, [value], [self.builder.output(port, buffer)])

    def op(
        self,
        kind: str,
        operands: Sequence[Value],
        shape: Sequence[int],
        encoding: Encoding | None,
        *parameters: Parameter,
        plain: torch.dtype = torch.int32,
    ) -> Value:
        name = self._name(kind)
        result = self.builder.inner(Port(name, tuple(shape), encoding, plain))
        self.builder.op(self.owner, Op(name=name, type=kind, parameters=[*parameters]), [*operands], [result])
        return result

    def _elementwise(
        self, kind: str, operands: list[Value], encoding: Encoding | None, plain: torch.dtype = torch.int32
    ) -> Value:
        shape = np.broadcast_shapes(*(value.shape for value in operands))
        return self.op(f"ElementWise{kind}", operands, shape, encoding, plain=plain)

    def _name(self, kind: str) -> str:
        """The runtime gives meaning to "input_" and "output_" in a tensor's name."""
        return f"{self.owner}.{kind}.{next(self._numbers)}"


def _with(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if index == axis else own for index, own in enumerate(shape)]
