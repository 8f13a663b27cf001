"""Going on past the context with attention sinks (Xiao et al., arXiv:2309.17453), as qnn_llama_runner does."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from qexport.htp.call_shapes import Method, Sinks
from qexport.inference.session import Call, RunnerSession
from qexport.models.kv_buffer import HOST_CALL
from qexport.models.wiring import layer_name
from qexport.quantized.encodings import LARGEST_OPERAND
from qexport.quantized.key_turns import Turns, key_turns
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Simulation
from qexport.runners.records import DECODE, PREFILL
from qexport.runners.target import Target


class SimulatedEvictor:
    """The slots that an eviction frees keep what they held."""

    def __init__(self, model: QuantizedModel, sinks: Sinks) -> None:
        self.model, self.sinks = model, sinks

    @functools.cached_property
    def turns(self) -> Turns:
        return key_turns(self.model, self.sinks.batch)

    def __call__(self, method: Method, caches: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results, first = {}, self.sinks.tokens + self.sinks.batch
        for state in self.model.wiring.states:
            encoding = self.model.encoding(layer_name(state.layer), state.kind)
            results[state.past] = cache = encoding.snap(caches[state.past])
            moved = cache.narrow(state.axis, first, method.slots - first).clone()
            if state in self.turns:
                moved = encoding.snap(self.turns[state] @ moved.clamp(max=LARGEST_OPERAND * encoding.scale))
            cache.narrow(state.axis, self.sinks.tokens, method.slots - first).copy_(moved)
        return results


class EvictingSession(RunnerSession):
    """A token's position is its slot. Evictions fall where the device's would, however long the host's calls are."""

    def __init__(self, call: Call, model: QuantizedModel, methods: list[Method], target: Target, evictor: Call) -> None:
        super().__init__(call, model, methods, target.lookahead)
        assert target.sinks
        self.evictor, self.batch, self.on_device = evictor, target.sinks.batch, target.file_methods
        self.context = target.sequence_length

    def feed(self, tokens: list[int]) -> Tensor:
        method, rows = self.on_device[-1 if len(tokens) > 1 else 0], []
        while tokens:
            self._make_room(method, method.tokens)
            count = max(1, (method.slots - self.cached) // method.tokens) * method.tokens
            rows.append(super().feed(tokens[:count]))
            tokens = tokens[count:]
        return torch.cat(rows)

    def try_out(self, method: Method, tokens: list[int], parents: Sequence[int] | None = None) -> dict[str, Tensor]:
        """A lookahead call first makes room for as many tokens as it may keep."""
        if self.lookahead and parents is not None:
            self._make_room(self.on_device[0], self.lookahead.ngram)
        return super().try_out(method, tokens, parents)

    def _make_room(self, method: Method, tokens: int) -> None:
        """The prefill method has fewer slots. As on the device, tokens that decoding has put beyond them are lost."""
        if self.cached + tokens <= method.slots:
            return
        kept = self.evictor(method, {cache.state.past: cache.past(method.slots) for cache in self.caches})
        self.cached -= self.batch
        for cache in self.caches:
            cache.past(method.slots).copy_(kept[cache.state.past])
            cache.filled = self.cached


def simulated_evicting_session(model: QuantizedModel, target: Target) -> EvictingSession:
    """Its calls have columns beyond the context, so that a long one fits after any number of cached tokens."""
    assert target.sinks
    tokens = min(HOST_CALL, target.sinks.batch)
    columns = target.context + tokens
    methods = [Method(DECODE, target.file_methods[0].tokens, columns), Method(PREFILL, tokens, columns)]
    return EvictingSession(Simulation(model).resident(), model, methods, target, SimulatedEvictor(model, target.sinks))
