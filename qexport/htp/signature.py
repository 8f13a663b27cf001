"""The inputs and outputs of one method."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.htp.call_shapes import Method
from qexport.models.wiring import (
    MASK,
    POSITIONS,
    TOKENS,
    WINDOW_MASK,
)
from qexport.quantized.encodings import Encoding
from qexport.quantized.model import QuantizedModel
from qexport.quantized.prepared import OUTPUT


class Port(NamedTuple):
    name: str
    shape: tuple[int, ...]
    encoding: Encoding | None = None
    plain: torch.dtype = torch.int32  # the type, where there is no encoding

    @property
    def dtype(self) -> torch.dtype:
        return self.encoding.dtype if self.encoding else self.plain

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype)

    def encode(self, values: Tensor) -> Tensor:
        """Cache values lie on their grid, so they go back in as the bytes that came out."""
        codes = self.encoding.quantize(values) if self.encoding else values.to(self.plain)
        return codes.reshape(self.shape).contiguous()

    def decode(self, codes: Tensor) -> Tensor:
        return self.encoding.dequantize(codes) if self.encoding else codes.clone()


class Signature:
    """A port for each wire that may cross the edge of a graph, and those of them that the runner binds."""

    inputs: list[Port]
    outputs: list[Port]

    def __init__(self, model: QuantizedModel, method: Method) -> None:
        self.model, self.method = model, method
        tokens = method.tokens
        ports = [Port(TOKENS, (1, tokens)), Port(POSITIONS, (1, tokens))]
        ports += [Port(name, (1, 1, tokens, method.context), model.mask) for name in (MASK, WINDOW_MASK)]
        for section in model.header.sections.values():
            if section.kind in ("layer", "head"):
                ports.append(Port(section.outputs[0], (1, tokens, section.width), section.encodings[OUTPUT]))
        for state in model.wiring.states:
            encoding = model.state_encoding(state)
            ports.append(Port(state.past, state.shape(state.reach or method.context - tokens), encoding))
            ports.append(Port(state.new, state.shape(tokens), encoding))
        self.ports = {port.name: port for port in ports}

    def arguments(self, wires: Mapping[str, Tensor]) -> list[Tensor]:
        return [port.encode(wires[port.name]) for port in self.inputs]

    def results(self, outputs: Sequence[Tensor], wires: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {port.name: port.decode(codes) for port, codes in zip(self.outputs, outputs, strict=True)}
