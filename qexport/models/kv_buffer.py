"""The runner's cache buffers, and a section run over a whole sequence through them."""

import functools
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from qexport.host.memory import LOGITS_AT_ONCE
from qexport.models.attention import additive_mask
from qexport.models.wiring import MASK, WINDOW_MASK, State, Wiring

# Tokens in one call on the host: enough for fast matrix products, few enough for small logits and scores.
HOST_CALL = 256
HIDDEN = -1e9  # the mask's value in float


class KVBuffer:
    """One state's rows, filled from the left, or its matrix."""

    def __init__(self, state: State, columns: int, fill: float = 0.0, device: torch.device | str | None = None) -> None:
        self.state, self.columns, self.filled = state, columns, 0
        self._lead = state.reach or 0  # a convolution reads zeros before the first token
        self._rows = torch.full(state.shape(self._lead + columns), 0.0 if state.starts_at_zero else fill, device=device)

    def rows(self, start: int, count: int) -> Tensor:
        return self._rows.narrow(self.state.axis, self._lead + start, count)

    def past(self, slots: int) -> Tensor:
        """The input of a call: the first slots, for a convolution the last few rows, or the matrix."""
        if self.state.fixed_rows:
            return self._rows
        reach = self.state.reach
        return self.rows(self.filled - reach, reach) if reach else self.rows(0, slots)

    def append(self, rows: Tensor, count: int) -> None:
        if self.state.fixed_rows:
            self._rows = rows
        else:
            self.rows(self.filled, count).copy_(rows.narrow(self.state.axis, 0, count))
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


def empty_caches(wiring: Wiring, name: str, columns: int, device: torch.device | str) -> list[KVBuffer]:
    section = wiring.sections[name]
    return [KVBuffer(state, columns, device=device) for state in section.state if state.past in section.inputs]


def run_section(
    section: Callable[..., tuple[Tensor, ...]],
    wiring: Wiring,
    name: str,
    sequence: Mapping[str, Tensor],
    wanted: Collection[str] | None = None,
    caches: list[KVBuffer] | None = None,
    longest: int = HOST_CALL,
) -> dict[str, Tensor]:
    """A section's outputs, or the `wanted` ones, for a sequence that follows what is in `caches`.

    A call is given only the slots that are filled. The others would be masked, and double attention's work.
    """
    wires = wiring.sections[name]
    first = sequence[wires.inputs[0]]
    caches = caches or empty_caches(wiring, name, first.shape[1], first.device)
    axes = {state.new: state.axis for state in wires.state}
    parts: dict[str, list[Tensor]] = {wire: [] for wire in wires.outputs if wanted is None or wire in wanted}
    step = min(longest, head_call(wiring.vocabulary)) if name == "head" else longest
    for start in range(0, first.shape[1], step):
        count = min(step, first.shape[1] - start)
        call = {wire: sequence[wire].narrow(axes.get(wire, 1), start, count) for wire in sequence.keys() & wires.inputs}
        if caches:
            call |= _mask_and_past(caches, count, wires.window, first.device)
        # A float section leaves out the last outputs, which say what each token did to its matrix.
        call |= zip(wires.outputs, section(*(call[wire] for wire in wires.inputs)), strict=False)
        for cache in caches:
            cache.append(call[cache.state.new], count)
        for wire in parts.keys() & call.keys():
            parts[wire].append(call[wire])
    whole = {state.new for state in wires.state if state.fixed_rows}
    return {
        wire: torch.cat(rows[-1:] if wire in whole else rows, axes.get(wire, 1)) for wire, rows in parts.items() if rows
    }


def _mask_and_past(
    caches: list[KVBuffer], tokens: int, window: int | None, device: torch.device | str
) -> dict[str, Tensor]:
    filled = caches[0].filled
    mask = _mask(tokens, filled, window, device)
    return {MASK: mask, WINDOW_MASK: mask} | {cache.state.past: cache.past(filled) for cache in caches}


@functools.lru_cache(8)
def _mask(tokens: int, cached: int, window: int | None, device: torch.device | str) -> Tensor:
    return additive_mask(tokens, cached + tokens, cached, window, HIDDEN).to(device)
