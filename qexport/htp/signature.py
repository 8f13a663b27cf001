"""The inputs, outputs and state of one method, as each of ExecuTorch's two LLM runners binds them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.checkpoints.architecture import family_of
from qexport.errors import InputError
from qexport.models.wiring import (
    KEYS,
    LOGITS,
    MASK,
    POSITIONS,
    TOKENS,
    VALUES,
    WINDOW_MASK,
    State,
    layer_name,
)
from qexport.quantized.encodings import Encoding
from qexport.quantized.model import QuantizedModel
from qexport.quantized.prepared import OUTPUT
from qexport.runners.target import Method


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
            encoding = model.encoding(layer_name(state.layer), state.kind)
            ports.append(Port(state.past, state.shape(state.reach or method.context - tokens), encoding))
            ports.append(Port(state.new, state.shape(tokens), encoding))
        self.ports = {port.name: port for port in ports}

    def arguments(self, wires: Mapping[str, Tensor]) -> list[Tensor]:
        return [port.encode(wires[port.name]) for port in self.inputs]

    def results(self, outputs: Sequence[Tensor], wires: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {port.name: port.decode(codes) for port, codes in zip(self.outputs, outputs, strict=True)}


class QnnSignature(Signature):
    """`qnn_llama_runner` brings the masks and the cache."""

    def __init__(self, model: QuantizedModel, method: Method, mask_rank: int) -> None:
        super().__init__(model, method)
        wiring, ports = model.wiring, self.ports
        masks = [MASK, WINDOW_MASK] if family_of(model.header.config["model_type"]).window_mask else [MASK]
        ports |= {name: ports[name]._replace(shape=ports[name].shape[-mask_rank:]) for name in masks}
        if WINDOW_MASK not in masks:
            window = min(filter(None, (section.window for section in wiring.sections.values())), default=wiring.context)
            # The plan refuses this too, unless the window is a default that only transformers knows.
            if window < wiring.context:
                raise InputError(
                    f"The runner has no mask for this model's sliding window. Use --context {window} or less, "
                    "or --layout generic."
                )
            ports[WINDOW_MASK] = ports[MASK]
        if len({(state.heads, state.reach) for state in model.wiring.states}) > 1:
            raise InputError(
                "The runner wants one kind of cache, with as many heads in each layer. Use --layout generic."
            )
        caches = [state for kind in (KEYS, VALUES) for state in model.wiring.states if state.kind == kind]
        self.inputs = [ports[name] for name in (TOKENS, *masks, POSITIONS, *(state.past for state in caches))]
        self.inputs += [ports[name] for name in wiring.open_inputs]
        new = (state.new for state in caches if state.new in wiring.producers)
        self.outputs = [ports[name] for name in (LOGITS, *new, *wiring.open_outputs)]


class StateBuffer(NamedTuple):
    """A store that the delegate keeps from call to call. The token at position p goes into row p modulo its length."""

    state: State
    before: Port
    after: Port

    @property
    def rows(self) -> int:
        return self.before.shape[self.state.axis]


class GenericSignature(Signature):
    """The generic runner brings a token and its position, and samples from real numbers.

    With `open_state` the buffers are ordinary inputs and outputs, so that a check can fill and read them.
    """

    def __init__(self, model: QuantizedModel, method: Method, open_state: bool) -> None:
        super().__init__(model, method)
        self.open_state = open_state
        self.token, self.position = Port(TOKENS, (1, 1), plain=torch.int64), Port(POSITIONS, (1,), plain=torch.int64)
        self.logits = Port(LOGITS, self.ports[LOGITS].shape, plain=torch.float32)
        self.buffers = {state.past: self._buffer(state) for state in model.wiring.states}
        opened = self.buffers.values() if open_state else []
        self.inputs = [self.token, self.position, *(buffer.before for buffer in opened)]
        self.outputs = [self.logits, *(buffer.after for buffer in opened)]

    def _buffer(self, state: State) -> StateBuffer:
        # A buffer is read and written in place, so a call must not write a row that it reads: one more than the reach.
        past = self.ports[state.past]
        shape = state.shape(state.reach + 1) if state.reach else past.shape
        return StateBuffer(
            state, *(Port(f"{age}_{state.kind}_{state.layer}", shape, past.encoding) for age in ("kept", "next"))
        )

    def arguments(self, wires: Mapping[str, Tensor]) -> list[Tensor]:
        position, kept = int(wires[POSITIONS]), {}
        for name, buffer in self.buffers.items():
            rows = wires[name]
            if buffer.state.reach:
                rows = torch.cat([rows[:, :, :1], rows], 2).roll(position % buffer.rows, 2)
            kept[buffer.before.name] = rows
        return super().arguments({**wires, **kept})

    def results(self, outputs: Sequence[Tensor], wires: Mapping[str, Tensor]) -> dict[str, Tensor]:
        position, results = int(wires[POSITIONS]), super().results(outputs, wires)
        for buffer in self.buffers.values() if self.open_state else []:
            row = position % buffer.rows if buffer.state.reach else position
            if row < buffer.rows:  # nothing follows the context's last token, so it is not kept
                results[buffer.state.new] = results[buffer.after.name].narrow(buffer.state.axis, row, 1)
        return results
