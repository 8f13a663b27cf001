"""QNN's tensors and ops, made through ExecuTorch's wrappers."""

from dataclasses import dataclass, field
from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as adaptor
import numpy as np
import torch

from qexport.htp.signature import Port
from qexport.htp.template import Op, TensorSpec
from qexport.quantized.encodings import Encoding, QuantizedWeight
from qexport.quantized.model import QuantizedSection

Role, Type, Scheme = adaptor.Qnn_TensorType_t, adaptor.Qnn_DataType_t, adaptor.Qnn_QuantizationEncoding_t
PORT_TYPES = {
    torch.bool: Type.QNN_DATATYPE_BOOL_8,
    torch.float32: Type.QNN_DATATYPE_FLOAT_32,
    torch.int64: Type.QNN_DATATYPE_INT_64,
    torch.int32: Type.QNN_DATATYPE_INT_32,
    torch.uint8: Type.QNN_DATATYPE_UFIXED_POINT_8,
    torch.uint16: Type.QNN_DATATYPE_UFIXED_POINT_16,
}
MUTABLE = "mutbuf_"  # ExecuTorch's runtime gives an input and an output with this and one number the same memory
# A shard's integers, once for all its methods. QNN's tensors point into them until the last graph is finalized.
Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Value:
    tensor: Any
    encoding: Encoding | None
    shape: tuple[int, ...]


@dataclass
class Graph:
    """One method's share of one context. Ports are listed in the order in which QNN binds them."""

    ops: list[tuple[str, str, Any]] = field(default_factory=list)  # section, op type, QNN's wrapper
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)


def _tensor(
    name: str, role: Any, dtype: Any, dims: list[int], scheme: Any, config: dict[str, Any], data: Any = None
) -> Any:
    values = np.array([]) if data is None else np.ascontiguousarray(data)
    return adaptor.TensorWrapper(name, role, dtype, scheme, config, len(dims), dims, [], values, data is not None)


def _per_tensor(encoding: Encoding | None) -> tuple[Any, dict[str, Any]]:
    if encoding is None:
        return Scheme.QNN_QUANTIZATION_ENCODING_UNDEFINED, {}
    return Scheme.QNN_QUANTIZATION_ENCODING_SCALE_OFFSET, {"scale": encoding.scale, "offset": -encoding.zero_point}


def _weight(name: str, dims: list[int], weight: QuantizedWeight, shared: Weights, key: str) -> Any:
    """A table [rows, columns], or a convolution's filter [1, 1, columns, rows], with a scale for each row."""
    is_filter = len(dims) == 4
    if key not in shared:
        codes = weight.codes.T if is_filter else weight.codes
        # With 4 bits per channel QNN wants the high bits clear.
        shared[key] = (codes & 15 if weight.bits == 4 and weight.block_steps is None else codes).contiguous().numpy()
    scales = np.zeros(len(weight.scales), dtype=[("scale", np.float32), ("offset", np.int32)])
    scales["scale"] = weight.scales.numpy()
    config: dict[str, Any] = {"axis": 3 if is_filter else 0}
    if weight.block_steps is not None:
        scheme = Scheme.QNN_QUANTIZATION_ENCODING_BLOCKWISE_EXPANSION
        storage = adaptor.Qnn_BlockwiseExpansionBlockScaleStorageType_t
        config |= {
            "block_scale_offset": scales,
            "block_scales": weight.block_steps.flatten().numpy(),
            "num_blocks_per_axis": weight.block_steps.shape[1],
            "block_scale_bitwidth": 4,
            "block_storage_type": storage.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8,
        }
    elif weight.bits == 4:
        scheme = Scheme.QNN_QUANTIZATION_ENCODING_BW_AXIS_SCALE_OFFSET
        config |= {"scale_offset": scales, "bitwidth": 4}
    else:
        scheme = Scheme.QNN_QUANTIZATION_ENCODING_AXIS_SCALE_OFFSET
        config |= {"scale_offset": scales}
    dtype = Type.QNN_DATATYPE_SFIXED_POINT_16 if weight.bits == 16 else Type.QNN_DATATYPE_SFIXED_POINT_8
    role = Role.QNN_TENSOR_TYPE_STATIC
    return adaptor.TensorWrapper(name, role, dtype, scheme, config, len(dims), dims, [], shared[key], False)


def template_tensor(
    owner: str, key: str, spec: TensorSpec, section: QuantizedSection, encoding: Encoding | None, shared: Weights
) -> Value:
    name = f"{owner}.{key}"
    if spec.kind == "weight":
        weight = _weight(name, spec.dims, section.weights[spec.stored_as], shared, f"{owner}/{spec.stored_as}")
        return Value(weight, None, tuple(spec.dims))
    dtype, data = getattr(Type, spec.dtype), None
    if spec.kind == "constant":
        assert encoding
        data = encoding.quantize(section.value(spec.stored_as)).numpy()
    elif spec.kind == "literal":  # what a builder made up: indices, or the zero bias of a norm
        encoding = encoding and encoding._replace(zero_point=0)
        data = np.array(spec.data, dtype=spec.numpy_dtype)
    role = Role.QNN_TENSOR_TYPE_NATIVE if data is None else Role.QNN_TENSOR_TYPE_STATIC
    return Value(_tensor(name, role, dtype, spec.dims, *_per_tensor(encoding), data), encoding, tuple(spec.dims))


class GraphBuilder:
    """An input or output with a `buffer` number belongs to the delegate, and the caller does not bind it."""

    def __init__(self) -> None:
        self.graph = Graph()
        self._inputs: dict[Port, Value] = {}

    def input(self, port: Port, buffer: int | None = None) -> Value:
        if port not in self._inputs:
            # The runtime sorts inputs by the number in this prefix.
            name = f"input_{len(self._inputs)}_{_edge_name(port, buffer)}"
            self._inputs[port] = _port(name, Role.QNN_TENSOR_TYPE_APP_WRITE, port)
            if buffer is None:
                self.graph.inputs.append(port)
        return self._inputs[port]

    def output(self, port: Port, buffer: int | None = None) -> Value:
        """The runtime binds outputs in the order in which they are created."""
        if buffer is None:
            self.graph.outputs.append(port)
        return _port(f"output_{_edge_name(port, buffer)}", Role.QNN_TENSOR_TYPE_APP_READ, port)

    def inner(self, port: Port, values: torch.Tensor | None = None) -> Value:
        if values is None:
            return _port(port.name, Role.QNN_TENSOR_TYPE_NATIVE, port)
        return self.static(port, port.encode(values))

    def static(self, port: Port, codes: torch.Tensor) -> Value:
        return _port(port.name, Role.QNN_TENSOR_TYPE_STATIC, port, codes.numpy())

    def op(self, section: str, op: Op, inputs: list[Value], outputs: list[Value]) -> None:
        wrapper = adaptor.PyQnnOpWrapper(f"{section}.{op.name}", op.package, op.type)
        wrapper.AddInputTensors([value.tensor for value in inputs])
        wrapper.AddOutputTensors([value.tensor for value in outputs])
        for parameter in op.parameters:
            dtype, data = getattr(Type, parameter.dtype), np.array(parameter.data, dtype=parameter.numpy_dtype)
            if parameter.dims is None:
                wrapper.AddScalarParam(parameter.name, dtype, {"data": data.item()})
            else:
                wrapper.AddTensorParam(parameter.name, dtype, len(parameter.dims), parameter.dims, data, True)
        self.graph.ops.append((section, op.type, wrapper.GetOpWrapper()))


def _edge_name(port: Port, buffer: int | None) -> str:
    return port.name if buffer is None else f"{MUTABLE}{buffer}_{port.name}"


def _port(name: str, role: Any, port: Port, data: Any = None) -> Value:
    tensor = _tensor(name, role, PORT_TYPES[port.dtype], list(port.shape), *_per_tensor(port.encoding), data)
    return Value(tensor, port.encoding, port.shape)
