"""The QNN ops of one section as plain data, with names in place of weights and encodings."""

from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel


class TensorSpec(BaseModel):
    dtype: str  # a name from Qnn_DataType_t
    dims: list[int]
    encoding: str | None = None
    also_covers: list[str] = []  # further encodings, whose ranges this tensor must hold as well
    kind: Literal["activation", "weight", "constant", "literal"] = "activation"
    stored_as: str = ""  # for a weight or constant: its name in the quantized section
    data: list[float] | list[int] | None = None  # for a literal
    numpy_dtype: str = ""


class Parameter(BaseModel):
    name: str
    dtype: str
    numpy_dtype: str
    dims: list[int] | None  # None for a scalar
    data: Any


class Op(BaseModel):
    name: str
    package: str = "qti.aisw"
    type: str
    inputs: list[str] = []
    outputs: list[str] = []
    parameters: list[Parameter] = []

    def parameter(self, name: str) -> Any:
        (found,) = (parameter for parameter in self.parameters if parameter.name == name)
        return np.reshape(found.data, found.dims or ()).tolist()


class Template(BaseModel):
    tensors: dict[str, TensorSpec]
    ops: list[Op]
    inputs: list[str | None]  # None where the section ignores an argument
    outputs: list[str]
    encodings: list[str] = []  # the names that the quantized section must have

    def producer(self, key: str) -> Op | None:
        return next((op for op in self.ops if key in op.outputs), None)

    def readers(self, key: str) -> list[Op]:
        return [op for op in self.ops if key in op.inputs]

    def drop_unused_ops(self) -> None:
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if needed & set(op.outputs):
                needed |= set(op.inputs)
                kept.append(op)
        self.ops = kept[::-1]

    def add_tensor(self, like: str, **changes: Any) -> str:
        key = f"t{len(self.tensors)}"
        self.tensors[key] = self.tensors[like].model_copy(update=changes)
        return key


class Templates(BaseModel):
    """All that a file is emitted from. Its bundle keeps them, so a later release builds the same twin."""

    methods: dict[str, dict[str, Template]]  # by the method's name, and then by the key of a section's graph

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        return cls(methods={name: own for part in parts for name, own in part.methods.items()})


class Insertion:
    """New ops for one place in a template."""

    def __init__(self, template: Template) -> None:
        self.template, self._ops = template, list[Op]()

    def add(self, kind: str, inputs: list[str], like: str, dims: list[int], *parameters: Parameter) -> str:
        result = self.template.add_tensor(like, dims=dims)
        self._ops.append(
            Op(name=f"{kind}_{result}", type=kind, inputs=inputs, outputs=[result], parameters=[*parameters])
        )
        return result

    def slice(self, key: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        ranges = [[0, size, 1] for size in self.template.tensors[key].dims]
        ranges[axis] = [start, stop, step]
        dims = [len(range(*bounds)) for bounds in ranges]
        return self.add("StridedSlice", [key], key, dims, integers("ranges", ranges, signed=True))

    def join(self, keys: list[str], axis: int) -> str:
        dims = list(self.template.tensors[keys[0]].dims)
        dims[axis] *= len(keys)
        return self.add("Concat", keys, keys[0], dims, integers("axis", axis))

    def put_before(self, op: Op) -> None:
        place = self.template.ops.index(op)
        self.template.ops[place:place], self._ops = self._ops, []


def integers(name: str, data: Any, signed: bool = False) -> Parameter:
    """A parameter of one integer, or of a nested list of them."""
    dtype, numpy_dtype = ("QNN_DATATYPE_INT_32", "int32") if signed else ("QNN_DATATYPE_UINT_32", "uint32")
    dims = list(np.shape(data)) or None
    return Parameter(name=name, dtype=dtype, numpy_dtype=numpy_dtype, dims=dims, data=np.ravel(data).tolist())
