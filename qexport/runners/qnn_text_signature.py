"""The inputs and outputs of a method for qnn_llama_runner, which brings the masks and the cache."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qexport.checkpoints.architecture import family_of
from qexport.errors import InputError
from qexport.htp.call_shapes import Method
from qexport.htp.signature import Port, Signature
from qexport.models.wiring import KEYS, LOGITS, MASK, POSITIONS, TOKENS, VALUES, WINDOW_MASK, State
from qexport.quantized.model import QuantizedModel
from qexport.runners.state_rows import StateRows


class PackedStates:
    """The states of a layer that does not attend, as the runner's keys and values."""

    def __init__(self, model: QuantizedModel, states: list[State], cache_heads: int) -> None:
        self.model, self.states = model, {state.kind: state for state in states if not state.fixed_rows}
        self.rows = StateRows(cache_heads, **{kind: own.heads * own.size for kind, own in self.states.items()})
        self.caches = [State(kind, states[0].layer, cache_heads, self.rows.head_size) for kind in (KEYS, VALUES)]
        self.encoding = model.state_encoding(states[-1])  # a history with another one keeps its codes

    def packed(self, wires: Mapping[str, Tensor], slots: int) -> dict[str, Tensor]:
        """The past of both caches. Whatever the layer must not read is as in the runner's unused slots."""
        flat, position = torch.full((slots, self.rows.width), -torch.inf), int(wires[POSITIONS][0, 0])
        for kind, place in self.rows.places.items():
            state = self.states[kind]
            rows = wires[state.past][0].transpose(0, 1).flatten(1) * self._factor(state)
            start = position - len(rows) if state.reach else 0
            flat[max(start, 0) : start + len(rows), place.start : place.stop] = rows[max(-start, 0) :]
        keys, values = (half.unflatten(1, (self.rows.cache_heads, -1)).transpose(0, 1) for half in flat.chunk(2, 1))
        return {self.caches[0].past: keys.mT, self.caches[1].past: values}

    def unpacked(self, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
        keys, values = (results[cache.new][0] for cache in self.caches)
        flat, found = torch.cat([keys.mT, values]).transpose(0, 1).flatten(1), {}
        for kind, place in self.rows.places.items():
            state = self.states[kind]
            rows = flat[:, place.start : place.stop].unflatten(1, (state.heads, state.size))
            found[state.new] = rows.transpose(0, 1)[None] / self._factor(state)
        return found

    def _factor(self, state: State) -> float:
        return self.encoding.scale / self.model.state_encoding(state).scale


class QnnSignature(Signature):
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
        self.packed = self._packed_states()
        states = [*wiring.states, *(cache for own in self.packed.values() for cache in own.caches)]
        caches = [s for kind in (KEYS, VALUES) for s in sorted(states, key=lambda s: s.layer) if s.kind == kind]
        self.inputs = [ports[name] for name in (TOKENS, *masks, POSITIONS, *(state.past for state in caches))]
        self.inputs += [ports[name] for name in wiring.open_inputs]
        new = (state.new for state in caches if state.new in wiring.producers or state.layer in self.packed)
        self.outputs = [ports[name] for name in (LOGITS, *new, *wiring.open_outputs)]

    def _packed_states(self) -> dict[int, PackedStates]:
        """By layer. Their caches get ports."""
        heads = {state.heads for state in self.model.whole().wiring.states if state.kind == KEYS}
        if len(heads) > 1:
            raise InputError("The runner wants as many heads in each layer's cache. Use --layout generic.")
        others = (own.state for own in self.model.wiring.sections.values() if own.state and own.state[0].kind != KEYS)
        packed = {states[0].layer: PackedStates(self.model, states, min(heads)) for states in others}
        for own in packed.values():
            for cache in own.caches:
                self.ports[cache.past] = Port(cache.past, cache.shape(self.method.slots), own.encoding)
                self.ports[cache.new] = Port(cache.new, cache.shape(self.method.tokens), own.encoding)
        return packed

    def arguments(self, wires: Mapping[str, Tensor]) -> list[Tensor]:
        wires = dict(wires)
        for own in self.packed.values():
            wires |= own.packed(wires, self.method.slots)
        return super().arguments(wires)

    def results(self, outputs: Sequence[Tensor], wires: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = super().results(outputs, wires)
        for own in self.packed.values():
            results |= own.unpacked(results)
        return results
