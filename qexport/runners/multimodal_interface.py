"""A decoder as qnn_multimodal_runner sees it: it is given real rows in place of tokens."""

from dataclasses import dataclass

import torch

from qexport.htp.builder import Value
from qexport.htp.call_shapes import Method
from qexport.htp.signature import Port, Signature
from qexport.models.wiring import EMBEDDED
from qexport.quantized.prepared import OUTPUT
from qexport.runners.qnn_text_emitter import QnnEmitter
from qexport.runners.qnn_text_interface import QnnTextInterface


class MultimodalEmitter(QnnEmitter):
    def _value(self, wire: str) -> Value:
        if wire == EMBEDDED and wire not in self.values:
            rows = self.builder.input(self.signature.inputs[0])
            self.values[wire] = self.ops.op("Quantize", [rows], rows.shape, self.model.encoding("embedding", OUTPUT))
        return super()._value(wire)


@dataclass(frozen=True, kw_only=True)
class MultimodalInterface(QnnTextInterface):
    emitter = MultimodalEmitter

    def signature_of(self, method: Method) -> Signature:
        signature, width = super().signature_of(method), self.model.header.sections["embedding"].width
        signature.inputs[0] = Port(EMBEDDED, (1, method.tokens, width), plain=torch.float32)
        return signature
