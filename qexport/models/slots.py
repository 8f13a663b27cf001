"""The runner's cache buffers, and a section run over a whole sequence through them."""

import functools
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from qexport.models.attention import additive_mask
from qexport.models.sections import layer_index
from qexport.models.wiring import MASK, WINDOW_MASK, Store, Wiring
from qexport.plan.memory import LOGITS_AT_ONCE

# Tokens in one call on the host: enough for fast matrix products, few enough for small logits and scores.
HOST_CALL = 256
HIDDEN = -1e9  # the mask's value in float


class Slots:
    """One store's rows, filled from the left."""

    def __init__(self, store: Store, columns: int, fill: float = 0.0, device: torch.device | str | None = None) -> None:
        self.store, self.columns, self.filled = store, columns, 0
        self._lead = store.reach or 0  # a convolution reads zeros before the first token
        self._rows = torch.full(store.shape(self._lead + columns), 0.0 if store.reach else fill, device=device)

    def rows(self, start: int, count: int) -> Tensor:
        return self._rows.narrow(self.store.axis, self._lead + start, count)

    def past(self, slots: int) -> Tensor:
        """The input of a call: the first slots, or for a convolution the last few rows."""
        reach = self.store.reach
        return self.rows(self.filled - reach, reach) if reach else self.rows(0, slots)

    def append(self, rows: Tensor, count: int) -> None:
        self.rows(self.filled, count).copy_(rows.narrow(self.store.axis, 0, count))
        self.filled += count


def host_shape(context: int) -> tuple[int, int]:
    """The length of a call and the mask's columns, such that whole calls cover the context."""
    calls = -(-context // HOST_CALL)
    tokens = -(-context // calls)
    return tokens, tokens * calls


def head_call(vocabulary: int) -> int:
    """How many tokens get their logits at once."""
    return min(HOST_CALL, LOGITS_AT_ONCE // vocabulary)


def padded(states: Tensor, tokens: int) -> Tensor:
    """Filled up with copies of the last token."""
    return states.index_select(1, torch.arange(tokens).clamp(max=states.shape[1] - 1))


def empty_caches(wiring: Wiring, name: str, columns: int, device: torch.device | str) -> list[Slots]:
    index = layer_index(name)
    return [] if index is None else [Slots(store, columns, device=device) for store in wiring.stores_of(index)]


def run_section(
    section: Callable[..., tuple[Tensor, ...]],
    wiring: Wiring,
    name: str,
    sequence: Mapping[str, Tensor],
    wanted: Collection[str] | None = None,
    caches: list[Slots] | None = None,
    longest: int = HOST_CALL,
) -> dict[str, Tensor]:
    """A section's outputs, or the `wanted` ones, for a sequence that follows what is in `caches`.

    A call is given only the slots that are filled. The others would be masked, and double attention's work.
    """
    wires, index = wiring.sections[name], layer_index(name)
    first = sequence[wires.inputs[0]]
    caches = caches or empty_caches(wiring, name, first.shape[1], first.device)
    axes = {cache.store.new: cache.store.axis for cache in caches}
    parts: dict[str, list[Tensor]] = {wire: [] for wire in wires.outputs if wanted is None or wire in wanted}
    step = min(longest, head_call(wiring.decoder.vocabulary)) if name == "head" else longest
    for start in range(0, first.shape[1], step):
        count = min(step, first.shape[1] - start)
        call = {wire: sequence[wire].narrow(axes.get(wire, 1), start, count) for wire in sequence.keys() & wires.inputs}
        if index is not None:
            call |= _mask_and_past(caches, count, wiring.decoder.window_of(index), first.device)
        call |= zip(wires.outputs, section(*(call[wire] for wire in wires.inputs)), strict=True)
        for cache in caches:
            cache.append(call[cache.store.new], count)
        for wire, rows in parts.items():
            rows.append(call[wire])
    return {wire: torch.cat(rows, axes.get(wire, 1)) for wire, rows in parts.items()}


def first_call_inputs(wiring: Wiring, name: str, tokens: int, device: str) -> dict[str, Tensor]:
    """What a section reads besides other sections' outputs, when nothing is cached."""
    index = layer_index(name)
    if index is None:
        return {}
    return _mask_and_past(empty_caches(wiring, name, 0, device), tokens, wiring.decoder.window_of(index), device)


def _mask_and_past(
    caches: list[Slots], tokens: int, window: int | None, device: torch.device | str
) -> dict[str, Tensor]:
    filled = caches[0].filled
    mask = _mask(tokens, filled, window, device)
    return {MASK: mask, WINDOW_MASK: mask} | {cache.store.past: cache.past(filled) for cache in caches}


@functools.lru_cache(8)
def _mask(tokens: int, cached: int, window: int | None, device: torch.device | str) -> Tensor:
    return additive_mask(tokens, cached + tokens, cached, window, HIDDEN).to(device)
