"""The inputs, outputs and state of the method that the generic runner calls."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.htp.call_shapes import Method
from qexport.htp.signature import Port, Signature
from qexport.models.wiring import LOGITS, POSITIONS, TOKENS, WRITES, State
from qexport.quantized.model import QuantizedModel


class StateBuffer(NamedTuple):
    """A store that the delegate keeps from call to call. The token at position p goes into row p modulo its length.

    A matrix is replaced whole.
    """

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
        self.buffers = {state.past: self._buffer(state) for state in model.wiring.states if state.kind not in WRITES}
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
            if buffer.state.fixed_rows:
                results[buffer.state.new] = results[buffer.after.name]
            elif row < buffer.rows:  # nothing follows the context's last token, so it is not kept
                results[buffer.state.new] = results[buffer.after.name].narrow(buffer.state.axis, row, 1)
        return results
