"""The QNN ops of one stage as plain data, with names in place of weights and encodings."""

from typing import Any, Literal

from pydantic import BaseModel


class TensorSpec(BaseModel):
    dtype: str  # a name from Qnn_DataType_t
    dims: list[int]
    encoding: str | None = None
    kind: Literal["activation", "weight", "constant", "literal"] = "activation"
    stored_as: str = ""  # for a weight or constant: its name in the quantized stage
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
    package: str
    type: str
    inputs: list[str] = []
    outputs: list[str] = []
    parameters: list[Parameter] = []


class Template(BaseModel):
    tensors: dict[str, TensorSpec]
    ops: list[Op]
    inputs: list[str | None]  # None where the stage ignores an argument
    outputs: list[str]
