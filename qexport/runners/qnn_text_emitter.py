"""What a file for qnn_llama_runner does itself: it keeps its layers' states in rows of the runner's cache."""

import torch

from qexport.htp.builder import Graph, Value
from qexport.htp.delta_ops import Operands, Rows, on_rows
from qexport.htp.emit import Emitter
from qexport.models.wiring import DELTA_KEYS, HISTORY, LOSSES, POSITIONS, UPDATES, WRITES, Section, State
from qexport.runners.qnn_text_signature import PackedStates, QnnSignature


class QnnEmitter(Emitter):
    signature: QnnSignature

    def emit(self, layers: list[str]) -> Graph:
        super().emit(layers)
        for packed in self.signature.packed.values():
            if packed.states[HISTORY].new in self.values:  # the layer is in this shard
                self._append(packed)
        return self.builder.graph

    def _argument(self, wire: str) -> Value:
        for packed in self.signature.packed.values():
            if wire == packed.states[HISTORY].past:
                return self._history(packed)
        return super()._argument(wire)

    def _position(self) -> Value:
        """Of the call's first token, which is also how many slots are filled."""
        if "position" not in self.values:
            self.values["position"] = self.ops.slice(self._value(POSITIONS), 1, 0, 1)
        return self.values["position"]

    def _history(self, packed: PackedStates) -> Value:
        """The last few filled slots, with zeros for those before the first token."""
        ops, state, place = self.ops, packed.states[HISTORY], packed.rows.places[HISTORY]
        slots, filled = self._window(state)
        keys, values = (self._value(cache.past) for cache in packed.caches)
        keys = ops.reshape(ops.gather(keys, slots, 3), 1, 1, -1, *slots.shape)
        values = ops.reshape(ops.transpose(ops.gather(values, slots, 2), 1, 2), 1, 1, *slots.shape, -1)
        rows = ops.slice(ops.join([ops.transpose(keys, 2, 3), values], 3), 3, place.start, place.stop)
        return ops.relabel(ops.where(filled, rows, 0), self.model.state_encoding(state))

    def _window(self, history: State) -> tuple[Value, Value]:
        """The slots that a convolution reads, and whether each is filled."""
        assert history.reach
        if "window" not in self.values:
            ops, back = self.ops, torch.arange(history.reach, 0, -1)
            table = (torch.arange(self.model.wiring.context)[:, None] - back).clamp(0, self.signature.method.slots - 1)
            self.values["window"] = ops.reshape(ops.gather(ops.constant(table), self._position(), 0), len(back))
            self.values["window.filled"] = ops.less((back - 1).view(1, 1, -1, 1), self._position())
        return self.values["window"], self.values["window.filled"]

    def _delta_rule(self, layer: Section, operands: Operands) -> Value:
        ops, packed = self.ops, self.signature.packed[layer.state[0].layer]
        keys, values = (self._value(cache.past) for cache in packed.caches)
        keys, places = ops.reshape(keys, 1, 1, -1, keys.shape[3]), packed.rows.places

        def in_keys(kind: str) -> Value:
            rows = ops.slice(keys, 2, places[kind].start, places[kind].stop)
            return ops.reshape(rows, 1, packed.states[kind].heads, -1, keys.shape[3])

        size, half = packed.states[UPDATES].size, packed.rows.width // 2
        updates = [self._columns(values, start - half, start - half + size) for start in places[UPDATES][::size]]
        past = Rows(in_keys(DELTA_KEYS), in_keys(LOSSES), ops.join(updates, 1))
        outputs, new = on_rows(ops, operands, past, self._position())
        self.values |= {packed.states[kind].new: rows for kind, rows in zip(WRITES, new, strict=True)}
        return outputs

    def _columns(self, values: Value, start: int, stop: int) -> Value:
        """Of a cache of values, as if its heads lay side by side."""
        ops, size = self.ops, values.shape[3]
        parts = [
            ops.slice(
                ops.slice(values, 1, head, head + 1), 3, max(start - head * size, 0), min(stop - head * size, size)
            )
            for head in range(start // size, (stop - 1) // size + 1)
        ]
        return ops.join(parts, 3)

    def _append(self, packed: PackedStates) -> None:
        ops, rows, tokens = self.ops, packed.rows, self.signature.method.tokens
        parts, end = [], 0
        for kind, place in [*rows.places.items(), (None, range(rows.width, rows.width))]:
            if place.start > end:
                parts.append(ops.filled((1, 1, tokens, place.start - end), 0, packed.encoding))
            if kind:
                own = ops.relabel(self.values[packed.states[kind].new], packed.encoding)
                parts.append(ops.reshape(ops.transpose(own, 1, 2), 1, 1, tokens, -1))
            end = place.stop
        flat, half = ops.join(parts, 3), rows.width // 2
        keys, values = (self.signature.ports[cache.new] for cache in packed.caches)
        ops.output(ops.transpose(ops.slice(flat, 3, 0, half), 2, 3), keys)
        by_head = ops.reshape(ops.slice(flat, 3, half, rows.width), 1, tokens, rows.cache_heads, -1)
        ops.output(ops.transpose(by_head, 1, 2), values)
