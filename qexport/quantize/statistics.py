"""What a float section sees on the calibration text."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from qexport.host.threads import in_threads
from qexport.models.delta_rule import Fits, recurrence
from qexport.models.layers import AttentionLayer, DeltaLayer
from qexport.models.sections import projections
from qexport.quantize.hessian import HessianFactor, add_to_panel, mirror, panels

# A few tokens, above all the first, have activations hundreds of times the usual size. They count as
# this many times the median, or they would be all that a Hessian describes.
LARGEST_TOKEN = 4.0
# Every later token attends to the first, so an error in its key or value reaches them all. It counts as this
# share of its window: for the projections that make them, and for the others.
FIRST_TOKEN_IN_ATTENTION, FIRST_TOKEN = 1 / 4, 1 / 64


class Observation:
    """Of one window."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.rows: dict[str, list[Tensor]] = defaultdict(list)  # weighted, by the first projection that reads them
        self.reads_like: dict[str, str] = {}  # projection -> that first projection
        self.bounds: dict[str, list[Tensor]] = defaultdict(list)
        self.usual_sizes: dict[str, Tensor] = {}
        self.peaks: dict[str, Tensor] = {}  # "queries", "keys", "values" -> [heads, D]; "state" -> [heads]
        self.first_keys = torch.empty(0)
        self._last_input: tuple[Tensor, str] | None = None

    def watch(self, section: nn.Module) -> None:
        """The hooks stay, so the section is a copy."""
        for name, projection in projections(section).items():
            projection.register_forward_pre_hook(functools.partial(self._input, name))
        if isinstance(section, AttentionLayer):
            section.layer.self_attn.rotate_queries.register_forward_hook(self._queries)
            section.register_forward_hook(self._cache)
        if isinstance(section, DeltaLayer):
            section.layer.linear_attn.recurrence.forward = functools.partial(
                recurrence, fits=Fits(self._state, self._state)
            )

    def _input(self, name: str, module: nn.Module, arguments: tuple[Tensor]) -> None:
        self.add_input(name, *arguments)

    def add_input(self, name: str, states: Tensor) -> None:
        if self._last_input is None or self._last_input[0] is not states:
            self._last_input = states, name
            rows = states.flatten(0, -2)
            sizes = rows.norm(dim=1, keepdim=True)
            self.bounds[name] += rows.aminmax()
            self.usual_sizes[name] = sizes.median()
            rows = rows * (LARGEST_TOKEN * self.usual_sizes[name] / sizes).nan_to_num(1.0).clamp(max=1.0)
            if not self.rows[name]:
                share = FIRST_TOKEN_IN_ATTENTION if name in ("q_proj", "k_proj", "v_proj") else FIRST_TOKEN
                rows[0] *= max(1.0, share * self.tokens) ** 0.5
            self.rows[name].append(rows)
        self.reads_like[name] = self._last_input[1]

    def _queries(self, module: nn.Module, arguments: Any, queries: Tensor) -> None:
        _raise_peak(self.peaks, "queries", queries[0].abs().amax(1))

    def _state(self, values: Tensor) -> Tensor:
        _raise_peak(self.peaks, "state", values[0].flatten(1).abs().amax(1))
        return values

    def _cache(self, module: nn.Module, arguments: Any, outputs: tuple[Tensor, ...]) -> None:
        if len(outputs) == 1:  # the layer attends to an earlier one's
            return
        keys, values = outputs[1].transpose(2, 3), outputs[2]
        _raise_peak(self.peaks, "keys", keys[0].abs().amax(1))
        _raise_peak(self.peaks, "values", values[0].abs().amax(1))
        if not self.first_keys.numel():
            self.first_keys = keys[0]


def _raise_peak(peaks: dict[str, Tensor], name: str, seen: Tensor) -> None:
    peaks[name] = torch.maximum(peaks.get(name, seen), seen)


class Statistics:
    """Of all windows."""

    def __init__(self, with_hessians: bool) -> None:
        self.with_hessians = with_hessians
        self.hessians: dict[str, Tensor] = {}  # their lower triangles
        self.reads_like: dict[str, str] = {}
        self.peaks: dict[str, Tensor] = {}
        self.first_keys = torch.empty(0)
        self._bounds: dict[str, list[Tensor]] = defaultdict(list)
        self._usual_sizes: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, windows: list[Observation]) -> None:
        for seen in windows:
            self.reads_like |= seen.reads_like
            self.first_keys = self.first_keys if self.first_keys.numel() else seen.first_keys
            for name, peaks in seen.peaks.items():
                _raise_peak(self.peaks, name, peaks)
            for name, bounds in seen.bounds.items():
                self._bounds[name] += bounds
                self._usual_sizes[name].append(seen.usual_sizes[name])
        if not self.with_hessians:
            return
        pieces = []
        for name, (rows, *_) in windows[0].rows.items():
            if name not in self.hessians:
                self.hessians[name] = rows.new_zeros(rows.shape[1], rows.shape[1])
            pieces += [(panel, name) for panel in panels(rows.shape[1])]
        in_threads(functools.partial(self._add_panel, windows), sorted(pieces, reverse=True))

    def _add_panel(self, windows: list[Observation], piece: tuple[slice, str]) -> None:
        panel, name = piece
        for seen in windows:
            for rows in seen.rows[name]:
                add_to_panel(self.hessians[name], panel, rows)

    def factor(self, reader: str, block: int | None = None) -> HessianFactor:
        return HessianFactor.from_hessian(mirror(self.hessians[reader]), block)

    def take_factor(self, reader: str) -> HessianFactor:
        """For formats without blocks. The Hessian is gone after it."""
        factor = self.factor(reader)
        del self.hessians[reader]
        return factor

    def input_range_ratio(self, projection: str) -> float:
        """The range of its inputs, in lengths of a usual token's."""
        reader = self.reads_like[projection]
        low, high = torch.stack(self._bounds[reader]).aminmax()
        return float((high - low) / torch.stack(self._usual_sizes[reader]).median())
