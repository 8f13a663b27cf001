"""`--recipe auto`: from what each format costs in KL to the best mix for a size, or the fastest for a KL."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import block_diag

from qexport.checkpoints.architecture import Architecture
from qexport.files.schema import Record
from qexport.plan.costs import work_of
from qexport.plan.estimates import matrix_bytes, sizes_of
from qexport.plan.speed import speed_table
from qexport.plan.stand_in import EMBEDDING_BITS, FORMATS
from qexport.quant_recipes.recipe import EIGHT_BITS, HEAD, Override, Recipe, Role, WeightFormat
from qexport.quant_recipes.socs import find_soc
from qexport.runners.target import Target

GAP = 1e-3  # how far from the best mix the solver may stop


class Sensitivities(Record):
    """What rounding one thing alone adds to KL. Small errors are independent, so these add up."""

    sections: list[dict[str, dict[str, float]]]  # of each layer and then the head: projection -> format -> KL
    cache: float  # of an 8-bit cache
    embedding: dict[int, float]  # by its bits


class Mix(NamedTuple):
    recipe: Recipe
    predicted_kl: float


class _Options(NamedTuple):
    """The ways to round one section that no other beats in both cost and KL, from the cheapest to the closest."""

    formats: list[dict[str, WeightFormat]]
    costs: np.ndarray
    kl: np.ndarray


def formats_for(columns: int) -> list[WeightFormat]:
    return list(dict.fromkeys(form.fitted(columns) for form in FORMATS))


class MixChooser:
    def __init__(self, model: Architecture, target: Target, base: Recipe, sensitivities: Sensitivities) -> None:
        """`base` has the chip's choices. Whatever was not measured stays at 8 bits."""
        self.model, self.target, self.sensitivities = model, target, sensitivities
        self.soc = find_soc(target.soc)
        plain = {"weights": EIGHT_BITS, "overrides": (), "head": EIGHT_BITS, "embedding_bits": 8}
        self.base = base.model_copy(update=plain)

    def closest_within(self, file_bytes: float) -> Mix:
        """The mix with the lowest KL that fits, or else the smallest."""
        copies = 1 if self.target.weight_sharing else len(self.target.methods)
        options, found = list(self._options(self.base, timed=False)), []
        for bits in EMBEDDING_BITS:
            base = self.base.model_copy(update={"embedding_bits": bits})
            saving = (sizes_of(self.model, base, self.target).file_bytes - file_bytes) / copies / 1e6
            picks = _solve([item.kl for item in options], [item.costs for item in options], -saving)
            mix = self._mix(base, options, picks)
            size = sizes_of(self.model, mix.recipe, self.target).file_bytes
            found.append((max(file_bytes + 1, size), mix.predicted_kl, mix))
        return min(found, key=lambda candidate: candidate[:2])[2]

    def fastest_within(self, kl: float) -> Mix:
        """The mix with the shortest decode step under that KL, or else the closest."""
        found = []
        for kv_bits in sorted({self.target.runner.fewest_cache_bits(self.model), self.soc.kv_bits}):
            base = self.base.model_copy(update={"kv_bits": kv_bits})
            options = list(self._options(base, timed=True))
            picks = _solve([item.costs for item in options], [item.kl for item in options], kl - self._other_kl(base))
            mix = self._mix(base, options, picks)
            time = sum(item.costs[pick] for item, pick in zip(options, picks, strict=True))
            found.append((max(kl * (1 + GAP), mix.predicted_kl), time, mix))
        return min(found, key=lambda candidate: candidate[:2])[2]

    def _options(self, base: Recipe, timed: bool) -> Iterator[_Options]:
        """Costs are microseconds of a decode step, or megabytes more than at 8 bits."""
        model, table = self.model, speed_table()
        rates, decode = table.rates[table.row_of(self.soc.name).rates], self.target.file_methods[0]
        keeps_cache = self.target.runner.keeps_cache
        shapes = [*map(model.projections_of, range(model.layers)), {HEAD: (model.vocabulary, model.width)}]
        for matrices, measured, work in zip(
            shapes, self.sensitivities.sections, work_of(model, base, decode.context, keeps_cache), strict=True
        ):
            names = [name for name in (*get_args(Role), HEAD) if name in matrices and name in measured]
            choices = [self._choices(*matrices[name], measured[name]) for name in names]
            more_bytes, block_weights, kl = (_all_sums(choices, column) for column in range(3))
            changed = work._replace(bytes=work.bytes + more_bytes, block_weights=block_weights)
            costs = rates.microseconds(changed, decode.tokens) if timed else more_bytes
            order = np.lexsort((kl, costs))
            best_before = np.minimum.accumulate([np.inf, *kl[order][:-1]])
            kept, every = order[kl[order] < best_before], list(itertools.product(*choices))
            yield _Options([dict(zip(names, every[index], strict=True)) for index in kept], costs[kept], kl[kept])

    def _choices(self, rows: int, columns: int, kl: dict[str, float]) -> dict[WeightFormat, tuple[float, float, float]]:
        """In millions, a format's bytes over those of 8 bits and its weights in blocks; then its KL."""
        return {
            form: (
                (matrix_bytes(rows, columns, form) - matrix_bytes(rows, columns, EIGHT_BITS)) / 1e6,
                rows * columns / 1e6 if form.block else 0,
                kl[str(form)],
            )
            for form in formats_for(columns)
            if str(form) in kl and not self.base.model_copy(update={"weights": form}).obstacle(self.soc)
        }

    def _other_kl(self, base: Recipe) -> float:
        """Of all but the projections."""
        return self.sensitivities.embedding[base.embedding_bits] + self.sensitivities.cache * (base.kv_bits == 8)

    def _mix(self, base: Recipe, options: list[_Options], picks: list[int]) -> Mix:
        *layers, head = (item.formats[pick] for item, pick in zip(options, picks, strict=True))
        recipe = base.model_copy(update={"overrides": tuple(_overrides(layers)), "head": head[HEAD]})
        kl = sum(float(item.kl[pick]) for item, pick in zip(options, picks, strict=True))
        return Mix(recipe, kl + self._other_kl(base))


def _all_sums(choices: list[dict[WeightFormat, tuple[float, float, float]]], column: int) -> Any:
    """An array with one figure for each combination of formats, in the order of `itertools.product`."""
    figures = ([row[column] for row in rows.values()] for rows in choices)
    return functools.reduce(np.add.outer, figures, np.zeros(1)).ravel()


def _solve(aims: list[np.ndarray], loads: list[np.ndarray], limit: float) -> list[int]:
    """One option of each section, with the least sum of aims whose loads are within the limit, or else the lightest."""
    if sum(load.min() for load in loads) >= limit:
        return [int(load.argmin()) for load in loads]
    aim, load = np.concatenate(aims), np.concatenate(loads)
    scale = 1e3 / (np.abs(load).max() or 1)  # the solver's tolerances are absolute
    constraints = [
        LinearConstraint(block_diag([np.ones((1, len(item))) for item in aims]), 1, 1),
        LinearConstraint(load * scale, ub=limit * scale),
    ]
    chosen = milp(
        aim * 1e3 / (aim.max() or 1),
        constraints=constraints,
        integrality=1,
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": GAP},
    ).x
    return [int(part.argmax()) for part in np.split(chosen, np.cumsum([len(item) for item in aims])[:-1])]


def _overrides(layers: list[dict[str, WeightFormat]]) -> Iterator[Override]:
    places = defaultdict(list)
    for layer, formats in enumerate(layers):
        for name, form in formats.items():
            places[name, form].append(layer)
    for name, form in itertools.product(get_args(Role), FORMATS[1:]):
        if places[name, form]:
            yield Override.of(form, places[name, form], name)
