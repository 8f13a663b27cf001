"""From what each format costs in KL to the best mix for an aim, as an integer program."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from qexport.checkpoints.architecture import Architecture
from qexport.files.schema import Record
from qexport.plan.costs import OVERLAP, Work, work_of
from qexport.plan.estimates import matrix_bytes, section_bytes, sizes_of
from qexport.plan.speed import rates_of
from qexport.plan.stand_in import EMBEDDING_BITS, FORMATS, without_blocks
from qexport.quant_recipes.recipe import EIGHT_BITS, HEAD, Override, Recipe, Role, WeightFormat
from qexport.quant_recipes.socs import find_soc
from qexport.runners.target import Target

GAP = 1e-3  # how far from the best mix the solver may stop
MOST_NODES = 300  # of its search; a limit in seconds would make the mix depend on the host
# A section's time is a norm of its transfers and its arithmetic. So many tangents follow that within GAP.
TANGENTS = 32
LEEWAY = 1.025  # with none, SmolLM2-135M could not use all of its bytes, and its KL would be a fifth higher

Figure = Literal["kl", "bytes", "microseconds"]


class Sensitivities(Record):
    """What rounding one thing alone adds to KL. Small errors are independent, so these add up."""

    sections: list[dict[str, dict[str, float]]]  # of each layer and then the head: projection -> format -> KL
    cache: float  # of an 8-bit cache
    embedding: dict[int, float]  # by its bits


class Mix(NamedTuple):
    recipe: Recipe
    predicted_kl: float


def formats_for(columns: int) -> list[WeightFormat]:
    return list(dict.fromkeys(form.fitted(columns) for form in FORMATS))


class MixChooser:
    def __init__(self, model: Architecture, target: Target, base: Recipe, sensitivities: Sensitivities) -> None:
        """`base` has the chip's choices. Whatever was not measured stays at 8 bits."""
        self.model, self.target, self.sensitivities = model, target, sensitivities
        plain = {"weights": EIGHT_BITS, "overrides": (), "head": EIGHT_BITS, "embedding_bits": 8}
        self.base = base.model_copy(update=plain)

    def balanced(self, pattern: Recipe) -> Mix:
        """The lowest KL in the pattern's bytes, and in about the time that it would take without blocks.

        It goes by plain decode steps, so that all modes and layouts get the same integers.
        """
        problem = self._problem(self.base, EMBEDDING_BITS, self.target.context)
        room, time = self._more_bytes(pattern), LEEWAY * problem.microseconds(without_blocks(pattern))
        return problem.least("kl", bytes=room, microseconds=time) or problem.closest(room)

    def closest_within(self, file_bytes: float) -> Mix:
        """The mix with the lowest KL that fits, or else the smallest."""
        copies = 1 if self.target.weight_sharing else len(self.target.methods)
        room = (file_bytes - sizes_of(self.model, self.base, self.target).file_bytes) / copies
        return self._problem(self.base, EMBEDDING_BITS, self.target.context).closest(room)

    def fastest_within(self, kl: float) -> Mix:
        """The mix with the shortest decode step under that KL, or else the closest."""
        runner, decode, found = self.target.runner, self.target.file_methods[0], []
        for kv_bits in sorted({runner.fewest_cache_bits(self.model), find_soc(self.target.soc).kv_bits}):
            base = self.base.model_copy(update={"kv_bits": kv_bits})
            problem = self._problem(base, (8,), decode.context, decode.tokens, runner.keeps_cache)
            mix = problem.least("microseconds", kl=kl) or problem.least("kl")
            assert mix
            found.append((max(kl * (1 + GAP), mix.predicted_kl), problem.microseconds(mix.recipe), mix))
        return min(found, key=lambda candidate: candidate[:2])[2]

    def _problem(
        self, base: Recipe, embedding_bits: tuple[int, ...], context: int, tokens: int = 1, keeps_cache: bool = False
    ) -> "_Problem":
        choices = [*self._formats(), *self._embeddings(base, embedding_bits)]
        return _Problem(self.model, base, choices, _Step(self.target.soc, context, tokens, keeps_cache))

    def _formats(self) -> Iterator["_Choice"]:
        model, soc = self.model, find_soc(self.target.soc)
        shapes = [*map(model.projections_of, range(model.layers)), {HEAD: (model.vocabulary, model.width)}]
        usable = [form for form in FORMATS if not self.base.model_copy(update={"weights": form}).obstacle(soc)]
        for section, (matrices, measured) in enumerate(zip(shapes, self.sensitivities.sections, strict=True)):
            for name in (name for name in (*get_args(Role), HEAD) if name in matrices and name in measured):
                rows, columns = matrices[name]
                for form in (form for form in formats_for(columns) if form in usable and str(form) in measured[name]):
                    more = matrix_bytes(rows, columns, form) - matrix_bytes(rows, columns, EIGHT_BITS)
                    yield _Choice(
                        section, name, form, measured[name][str(form)], more, rows * columns * bool(form.block)
                    )

    def _embeddings(self, base: Recipe, widths: tuple[int, ...]) -> Iterator["_Choice"]:
        """Each also carries the cache's KL, since exactly one is taken."""
        cache = self.sensitivities.cache * (base.kv_bits == 8)
        for bits in widths:
            more = self._more_bytes(base.model_copy(update={"embedding_bits": bits}))
            yield _Choice(None, "embedding", bits, self.sensitivities.embedding[bits] + cache, more, 0)

    def _more_bytes(self, recipe: Recipe) -> int:
        return sum(section_bytes(self.model, recipe)) - sum(section_bytes(self.model, self.base))


class _Choice(NamedTuple):
    section: int | None  # the embedding has none, since a step reads only a row of it
    name: str
    form: WeightFormat | int
    kl: float
    bytes: int  # more than at 8 bits
    block_weights: int


class _Step(NamedTuple):
    soc: str
    context: int
    tokens: int
    keeps_cache: bool


class _Problem:
    """Its unknowns are a 0 or 1 for each choice, and then the time of each section."""

    def __init__(self, model: Architecture, base: Recipe, choices: list[_Choice], step: _Step) -> None:
        self.model, self.base, self.choices, self.step, self.rates = model, base, choices, step, rates_of(step.soc)
        self.sections = model.layers + 1
        self.figures: dict[str, np.ndarray] = {
            "kl": self._row([choice.kl for choice in choices]),
            "bytes": self._row([choice.bytes for choice in choices]),
            "microseconds": np.repeat([0.0, 1.0], [len(choices), self.sections]),
        }

    def microseconds(self, recipe: Recipe) -> float:
        return sum(self.rates.microseconds(work, self.step.tokens) for work in self._work(recipe))

    def closest(self, room: float) -> Mix:
        mix = self.least("kl", bytes=room) or self.least("bytes")
        assert mix
        return mix

    def least(self, aim: Figure, **limits: float) -> Mix | None:
        """None if no mix is within the limits."""
        scales = {name: 1e3 / (np.abs(row).max() or 1) for name, row in self.figures.items()}  # tolerances are absolute
        places = dict.fromkeys(choice[:2] for choice in self.choices)
        constraints = [
            LinearConstraint([self._row([choice[:2] == place for choice in self.choices]) for place in places], 1, 1),
            *(LinearConstraint(self.figures[name] * scales[name], ub=limits[name] * scales[name]) for name in limits),
            *(self._times() if "microseconds" in (aim, *limits) else ()),
        ]
        solution = milp(
            self.figures[aim] * scales[aim],
            constraints=constraints,
            integrality=1 - self.figures["microseconds"],
            bounds=Bounds(0, np.inf),
            options={"mip_rel_gap": GAP, "node_limit": MOST_NODES},
        ).x
        return None if solution is None else self._mix([*itertools.compress(self.choices, solution > 0.5)])

    def _times(self) -> Iterator[LinearConstraint]:
        angles = np.linspace(0, np.pi / 2, TANGENTS)
        sides = np.stack([np.cos(angles), np.sin(angles)], 1)
        normals = (sides / np.linalg.norm(sides, OVERLAP, axis=1, keepdims=True)) ** (OVERLAP - 1)
        changes = (Work(choice.bytes / 1e6, 0, choice.block_weights / 1e6, 0, 0) for choice in self.choices)
        parts = np.array([self.rates.parts(change, self.step.tokens) for change in changes])
        for section, work in enumerate(self._work(self.base)):
            own = [choice.section == section for choice in self.choices]
            rows = np.pad(normals @ parts.T * own, ((0, 0), (0, self.sections)))
            rows[:, len(self.choices) + section] = -1
            yield LinearConstraint(rows, ub=-normals @ self.rates.parts(work, self.step.tokens))

    def _work(self, recipe: Recipe) -> list[Work]:
        return work_of(self.model, recipe, self.step.context, self.step.keeps_cache)

    def _row(self, values: list[float]) -> np.ndarray:
        return np.pad(np.array(values, float), (0, self.sections))

    def _mix(self, chosen: list[_Choice]) -> Mix:
        *projections, head, embedding = chosen
        layers = defaultdict(list)
        for choice in projections:
            layers[choice.name, choice.form].append(choice.section or 0)
        places = (place for place in itertools.product(get_args(Role), FORMATS[1:]) if place in layers)
        overrides = tuple(Override.of(form, layers[name, form], name) for name, form in places)
        fields = {"overrides": overrides, "head": head.form, "embedding_bits": embedding.form}
        return Mix(self.base.model_copy(update=fields), sum(choice.kl for choice in chosen))
