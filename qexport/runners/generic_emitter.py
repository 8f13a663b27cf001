"""What a file for the generic runner does itself: build the masks, keep the cache, and return real logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qexport.htp.builder import Graph, Value
from qexport.htp.delta_ops import Operands, on_matrix
from qexport.htp.emit import Emitter
from qexport.htp.signature import Port
from qexport.htp.template import Op, Parameter, integers
from qexport.models.wiring import LOGITS, MASK, MATRIX, POSITIONS, TOKENS, WINDOW_MASK, Section
from qexport.quantized.encodings import Encoding
from qexport.runners.generic_signature import GenericSignature, StateBuffer


class GenericEmitter(Emitter):
    signature: GenericSignature

    def emit(self, layers: list[str]) -> Graph:
        super().emit(layers)
        # A shard keeps its own copy of every store that it reads, even one that an earlier shard computes.
        for name, buffer in self.signature.buffers.items():
            if name in self.values:
                self._keep(buffer)
        if LOGITS in self.values:
            self.builder.op(
                LOGITS,
                Op(name="real", type="Dequantize"),
                [self.values[LOGITS]],
                [self.builder.output(self.signature.logits)],
            )
        return self.builder.graph

    def _returned(self) -> set[str]:
        return set()

    def _argument(self, wire: str) -> Value:
        signature = self.signature
        if wire == TOKENS:
            return self._op("Cast", Port("token", (1, 1)), [self.builder.input(signature.token)])
        if wire == POSITIONS:
            position = self._op("Cast", Port("position", (1,)), [self.builder.input(signature.position)])
            return self._op("Reshape", signature.ports[wire], [position])
        if wire in (MASK, WINDOW_MASK):
            return self._mask(wire)
        if buffer := signature.buffers.get(wire):
            return self._last_rows(buffer) if buffer.state.reach else self._kept(buffer)
        return super()._argument(wire)

    def _delta_rule(self, layer: Section, operands: Operands) -> Value:
        (buffer,) = (self.signature.buffers[state.past] for state in layer.state if state.kind == MATRIX)
        outputs, matrix = on_matrix(self.ops, operands, self._kept(buffer), self._value(POSITIONS))
        self.ops.output(matrix, buffer.after, self._number(buffer))
        return outputs

    def _mask(self, wire: str) -> Value:
        """A slot is visible if it is before the position and inside the window. The last column is the token itself."""
        port, wiring = self.signature.ports[wire], self.model.wiring
        slots = torch.arange(wiring.context - 1)
        visible = self._compare(
            "ElementWiseLess", f"{wire}.earlier", torch.cat([slots, torch.tensor([-1])]), port.shape
        )
        if wire == WINDOW_MASK and wiring.window:
            ends = torch.cat([slots + wiring.window, torch.tensor([wiring.context])])
            near = self._compare("ElementWiseGreater", f"{wire}.near", ends, port.shape)
            visible = self._op("ElementWiseAnd", Port(f"{wire}.visible", port.shape, plain=torch.bool), [visible, near])
        shown = self._constant(f"{wire}.shown", torch.zeros(port.shape), self.model.mask)
        hidden = self._constant(f"{wire}.hidden", torch.full(port.shape, -self.model.mask.span), self.model.mask)
        return self._op("ElementWiseSelect", port, [visible, shown, hidden])

    def _kept(self, buffer: StateBuffer) -> Value:
        return self.builder.input(buffer.before, self._number(buffer))

    def _last_rows(self, buffer: StateBuffer) -> Value:
        """Before the first token there are zeros, whatever an earlier conversation has left in the buffer."""
        state, name, encoding = buffer.state, buffer.before.name, buffer.before.encoding
        zeros = self._constant(f"{name}.zeros", torch.zeros(state.shape(1)), encoding)
        joined = Port(f"{name}.joined", state.shape(buffer.rows + 1), encoding)
        rows = self._op("Concat", joined, [self._kept(buffer), zeros], [integers("axis", state.axis)])
        wanted = torch.arange(self.model.wiring.context)[:, None] + torch.arange(1 - buffer.rows, 0)
        indices = self._look_up("reads", torch.where(wanted < 0, buffer.rows, wanted % buffer.rows))
        return self._op(
            "Gather", self.signature.ports[state.past], [rows, indices], [integers("axis", state.axis, True)]
        )

    def _keep(self, buffer: StateBuffer) -> None:
        """Unlike a scatter, a selection writes nothing when the position is past the buffer."""
        state, rows = buffer.state, torch.arange(buffer.rows)
        shape = tuple(buffer.rows if axis == state.axis else 1 for axis in range(4))
        row = (
            self._look_up("writes", torch.arange(self.model.wiring.context)[:, None] % buffer.rows)
            if state.reach
            else None
        )
        chosen = self._compare("ElementWiseEqual", f"row_of_{state.kind}", rows, shape, row)
        operands = [chosen, self._value(state.new), self._kept(buffer)]
        result = self.builder.output(buffer.after, self._number(buffer))
        self.builder.op(buffer.after.name, Op(name="keep", type="ElementWiseSelect"), operands, [result])

    def _number(self, buffer: StateBuffer) -> int | None:
        return None if self.signature.open_state else list(self.signature.buffers.values()).index(buffer)

    def _look_up(self, name: str, table: Tensor) -> Value:
        """The position's row of a table of integers."""
        if name not in self.values:
            operands = [self._constant(f"{name}.table", table), self._value(POSITIONS)]
            row = self._op("Gather", Port(f"{name}.row", (1, 1, table.shape[1])), operands, [integers("axis", 0, True)])
            self.values[name] = self._op("Reshape", Port(name, (table.shape[1],)), [row])
        return self.values[name]

    def _compare(
        self, op: str, name: str, numbers: Tensor, shape: tuple[int, ...], other: Value | None = None
    ) -> Value:
        """Each of the numbers with the position, or with `other`."""
        if name not in self.values:
            operands = [self._constant(f"{name}.numbers", numbers.view(shape)), other or self._value(POSITIONS)]
            self.values[name] = self._op(op, Port(name, shape, plain=torch.bool), operands)
        return self.values[name]

    def _constant(self, name: str, values: Tensor, encoding: Encoding | None = None) -> Value:
        return self.builder.inner(Port(name, tuple(values.shape), encoding), values)

    def _op(self, op: str, result: Port, operands: list[Value], parameters: Sequence[Parameter] = ()) -> Value:
        value = self.builder.inner(result)
        self.builder.op(result.name, Op(name=op, type=op, parameters=list(parameters)), operands, [value])
        return value
