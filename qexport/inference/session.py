"""One conversation with a model. The float model, the simulation and the emulator all sit behind `Session`."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from qexport.errors import InputError
from qexport.htp.call_shapes import Lookahead, Method
from qexport.models.attention import additive_mask, ancestors
from qexport.models.delta_rule import replayed
from qexport.models.kv_buffer import HOST_CALL, KVBuffer, host_shape, padded
from qexport.models.picture_rows import PictureRows
from qexport.models.wiring import EMBEDDED, LOGITS, MASK, POSITIONS, TOKENS, WINDOW_MASK
from qexport.quantized.encodings import UNIT, QuantizedWeight
from qexport.quantized.model import TABLE, QuantizedModel
from qexport.quantized.prepared import OUTPUT
from qexport.quantized.simulation import Simulation
from qexport.runners.records import DECODE, PREFILL

# One call of a method, from its input wires to the logits and whatever it shows of the states' new rows.
Call = Callable[[Method, Mapping[str, Tensor]], dict[str, Tensor]]


class Session(Protocol):
    context: int
    stride: int  # feeding a multiple of this wastes nothing
    pictures: PictureRows | None  # which take the place of the tokens at their positions

    def reset(self) -> None: ...

    def feed(self, tokens: list[int]) -> Tensor:
        """Append tokens, and return the logits after each: [tokens, vocabulary]."""
        ...


class FloatSession:
    """Transformers' own model, untouched."""

    stride = HOST_CALL
    pictures: PictureRows | None = None

    def __init__(self, model: Any, context: int, device: str = "cpu") -> None:
        self.model, self.context, self.device = model, context, device
        self.reset()

    def reset(self) -> None:
        self._cache, self._length = None, 0

    @torch.no_grad()
    def feed(self, tokens: list[int]) -> Tensor:
        inputs = {"input_ids": torch.tensor([tokens], device=self.device)}
        if self.pictures:
            embedded = self.model.get_input_embeddings()(inputs["input_ids"])
            inputs = {"inputs_embeds": self.pictures.over(embedded, self._length)}
        result = self.model(**inputs, cache=self._cache, use_cache=True)
        self._cache, self._length = result.cache, self._length + len(tokens)
        return result.logits[0].cpu()


class RunnerSession:
    """Drives static graphs as the device's runner does: prompts in prefill calls, then a token a call."""

    pictures: PictureRows | None = None
    look_up: Callable[[Method, Tensor], Tensor] | None = None  # a token table in a file of its own

    def __init__(
        self, call: Call, model: QuantizedModel, methods: list[Method], lookahead: Lookahead | None = None
    ) -> None:
        self.call, self.model, self.lookahead = call, model, lookahead
        self.decode, self.prefill = methods[0], methods[-1]
        self.stride, self.columns = self.prefill.tokens, self.decode.context
        # A call needs columns of its own after the cache's, however few of its tokens count.
        self.context = min(self.columns - self.decode.tokens + 1, self.model.wiring.context)
        self.reset()

    def reset(self) -> None:
        # The runner's unused slots hold the code 0, the lowest value there is, and only the mask hides them.
        self.caches = [KVBuffer(state, self.columns, fill=-math.inf) for state in self.model.wiring.states]
        self.cached = 0

    @torch.no_grad()
    def feed(self, tokens: list[int]) -> Tensor:
        if self.cached + len(tokens) > self.context:
            raise InputError(f"{self.cached + len(tokens)} tokens do not fit the context of {self.context}. Use fewer.")
        rows = []
        is_prompt = len(tokens) > 1
        while tokens:
            method = self.prefill if is_prompt and self.cached + self.stride <= self.columns else self.decode
            count = min(len(tokens), method.tokens)
            results = self.try_out(method, tokens[:count])
            self.keep(results, range(count))
            rows.append(results[LOGITS][0, :count])
            tokens = tokens[count:]
        return torch.cat(rows)

    @torch.no_grad()
    def try_out(self, method: Method, tokens: list[int], parents: Sequence[int] | None = None) -> dict[str, Tensor]:
        """One call, which leaves the cache as it is."""
        return self.call(method, self.inputs(method, tokens, parents))

    def inputs(self, method: Method, tokens: list[int], parents: Sequence[int] | None = None) -> dict[str, Tensor]:
        """Those of the next call. The tokens follow each other, or their `parents`."""
        wiring, length, hidden = self.model.wiring, method.tokens, -self.model.mask.span
        depths = torch.arange(length) if parents is None else ancestors(parents).sum(1) - 1
        wires = {
            TOKENS: padded(torch.tensor([tokens], dtype=torch.int32), length),
            POSITIONS: (self.cached + depths).clamp(max=wiring.context - 1).int()[None],
            MASK: additive_mask(length, self.columns, self.cached, None, hidden, parents),
            WINDOW_MASK: additive_mask(length, self.columns, self.cached, wiring.window, hidden, parents),
        }
        if self.pictures or self.look_up:
            wires[EMBEDDED] = self._embedded(method, wires[TOKENS])
        return wires | {cache.state.past: cache.past(self.columns - length) for cache in self.caches}

    def _embedded(self, method: Method, tokens: Tensor) -> Tensor:
        rows = self.look_up(method, tokens) if self.look_up else self._table.look_up(tokens)
        return self.model.encoding("embedding", OUTPUT).snap(
            self.pictures.over(rows, self.cached) if self.pictures else rows
        )

    @functools.cached_property
    def _table(self) -> QuantizedWeight:
        return self.model.section("embedding").weights[TABLE]

    def keep(self, results: Mapping[str, Tensor], rows: Sequence[int]) -> None:
        """Append those tokens of a call to the cache."""
        chosen = torch.tensor(rows, dtype=torch.int64)
        for cache in self.caches:
            state = cache.state
            if state.fixed_rows:
                cache.append(self._matrix_after(cache, results, chosen), len(rows))
            elif state.new in results:  # a file may keep them to itself
                cache.append(results[state.new].index_select(state.axis, chosen), len(rows))
        self.cached += len(rows)

    def _matrix_after(self, cache: KVBuffer, results: Mapping[str, Tensor], chosen: Tensor) -> Tensor:
        """A call's own matrix has seen its padding too, so then the chosen tokens are written to the old one."""
        state, matrix = cache.state, cache.past(0)
        writes = [results[own.new] for own in self.model.wiring.writes_to(state) if own.new in results]
        if not writes or (state.new in results and writes[0].shape[2] == len(chosen)):
            return results.get(state.new, matrix)
        keys, losses, updates = (rows.index_select(2, chosen) for rows in writes)
        return replayed(matrix, keys, losses, updates, UNIT.snap)


def simulated_session(model: QuantizedModel, lookahead: Lookahead | None = None) -> RunnerSession:
    """In the call length that suits the host."""
    tokens, columns = host_shape(model.wiring.context)
    methods = [Method(DECODE, lookahead.tokens if lookahead else 1, columns), Method(PREFILL, tokens, columns)]
    return RunnerSession(Simulation(model).resident(), model, methods, lookahead)


def greedy(session: Session, prompt: list[int], limit: int, stops: set[int]) -> Iterator[int]:
    """The most likely continuation, up to a stop token, `limit` tokens or the end of the context."""
    if len(prompt) >= session.context:
        raise InputError(f"The prompt has {len(prompt)} tokens, and the context holds {session.context}. Shorten it.")
    session.reset()
    tokens = prompt
    for _ in range(min(limit, session.context - len(prompt))):
        tokens = [int(session.feed(tokens)[-1].argmax())]
        if tokens[0] in stops:
            return
        yield tokens[0]
