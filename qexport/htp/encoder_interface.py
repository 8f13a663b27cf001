"""`encoder.pte`: from a picture's real numbers to rows for the decoder, in one QNN call."""

from dataclasses import dataclass
from typing import Any

import torch

from qexport.htp.builder import Graph, Value
from qexport.htp.call_shapes import Method
from qexport.htp.emit import Emitter
from qexport.htp.interface import Interface
from qexport.htp.signature import Port, Signature
from qexport.htp.template import Op
from qexport.models.wiring import PIXELS, ROWS
from qexport.quantized.model import QuantizedModel


class EncoderSignature(Signature):
    def __init__(self, model: QuantizedModel, method: Method) -> None:
        super().__init__(model, method)
        first = next(iter(model.wiring.sections.values()))
        assert first.input_shape
        self.inputs = [Port(first.inputs[0], tuple(first.input_shape), plain=torch.float32)]
        self.outputs = [Port(ROWS, self.ports[ROWS].shape, plain=torch.float32)]


class EncoderEmitter(Emitter):
    def emit(self, layers: list[str]) -> Graph:
        super().emit(layers)
        result = self.builder.output(self.signature.outputs[0])
        self.builder.op(ROWS, Op(name="real", type="Dequantize"), [self.values[ROWS]], [result])
        return self.builder.graph

    def _returned(self) -> set[str]:
        return set()

    def _argument(self, wire: str) -> Value:
        assert wire == PIXELS
        pixels = self.builder.input(self.signature.inputs[0])
        return self.ops.op("Quantize", [pixels], pixels.shape, self.model.header.pixels)


@dataclass(frozen=True, kw_only=True)
class EncoderInterface(Interface):
    emitter = EncoderEmitter
    file_name = "encoder.pte"
    plans_io = True  # the runner gives it no buffer for the rows

    @classmethod
    def of(cls, encoder: QuantizedModel) -> "EncoderInterface":
        rows = encoder.wiring.context
        return cls(model=encoder, methods=[Method("forward", rows, rows)])

    def signature_of(self, method: Method) -> Signature:
        return EncoderSignature(self.model, method)

    @property
    def constants(self) -> dict[str, Any]:
        return {}
