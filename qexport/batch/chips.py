"""One model for several chips, in turn. The stage cache shares the quantization of those whose recipes agree."""

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

from qexport import api
from qexport.api import Bundle, Quantized
from qexport.bundle.float_model import Name
from qexport.bundle.manifest import MANIFEST
from qexport.bundle.publishing import check_output
from qexport.errors import InputError, QexportError
from qexport.events import Event
from qexport.files.paths import output_path
from qexport.host import sdk
from qexport.plan.plan import BundlePlan
from qexport.quant_recipes.socs import find_soc

Socs = str | Iterable[str]  # any text may list several, with commas
MakePlan = Callable[..., BundlePlan]
ChipListener = Callable[[str, Event], None]  # a chip, and its progress


@dataclass
class ChipResults:
    bundles: dict[str, Bundle] = field(default_factory=dict)
    failures: dict[str, QexportError] = field(default_factory=dict)

    @property
    def error(self) -> QexportError | None:
        """The failures as one, with the kind, the log and the figures of the first."""
        if not self.failures:
            return None
        count = f"{len(self.failures)} of {len(self.failures) + len(self.bundles)} chips failed."
        finished = [f"Finished: {', '.join(self.bundles)}."] if self.bundles else []
        error = copy.copy(next(iter(self.failures.values())))
        error.args = ("\n".join([count, *(f"{soc}: {failure}" for soc, failure in self.failures.items()), *finished]),)
        return error


def export_for_chips(
    model: Name, socs: Socs, *, listener: ChipListener | None = None, **options: Any
) -> dict[str, Bundle]:
    """`export` for each chip, into `out/SOC`. A chip's failure is raised once the others are done."""
    return _bundles(api.plan_export, model, socs, listener, options)


def compile_for_chips(
    model: Name, socs: Socs, *, listener: ChipListener | None = None, **options: Any
) -> dict[str, Bundle]:
    """`compile_model` for each chip, into `out/SOC`. A chip's failure is raised once the others are done."""
    return _bundles(api.plan_compile, model, socs, listener, options)


def _bundles(
    make_plan: MakePlan, model: Name, socs: Socs, listener: ChipListener | None, options: dict[str, Any]
) -> dict[str, Bundle]:
    sdk.check_compiler()
    plans, listen = plan_chips(make_plan, model, socs, **options), listener or (lambda soc, event: None)
    results = run_chips(plans, lambda plan: api.run_plan(plan, partial(listen, plan.soc)))
    if results.error:
        raise results.error
    return results.bundles


def chip_names(socs: Socs) -> list[str]:
    """Each chip once, however it is spelled. An unknown one stays as it is, for its plan to refuse."""
    texts = [socs] if isinstance(socs, str) else socs
    return [*dict.fromkeys(_own_name(name) for text in texts for name in str(text).split(","))]


def _own_name(name: str) -> str:
    try:
        return find_soc(name).name
    except InputError:
        return name


def plan_chips(
    make_plan: MakePlan, model: Name, socs: Socs, out: Name | None = None, **options: Any
) -> list[BundlePlan]:
    """The mistakes of all chips are refused together. Without `out`, each bundle is named as a single one is."""
    names, folder = chip_names(socs), None if out is None else _common_folder(out)
    if not names:
        raise InputError("The list of chips is empty. Name at least one; `qexport socs` lists them.")
    plans, mistakes = [], defaultdict(list)
    for name in names:
        try:
            plans.append(plan := make_plan(model, name, out=folder and folder / find_soc(name).name, **options))
            check_output(Path(plan.out), plan.force)
        except InputError as error:
            mistakes[str(error)].append(name)
    if mistakes:
        lines = (text if chips == names else f"{', '.join(chips)}: {text}" for text, chips in mistakes.items())
        raise InputError("\n".join(lines))
    return plans


def _common_folder(out: Name) -> Path:
    if not os.fspath(out):
        raise InputError("--out is empty. Name the folder for the chips' bundles, or drop it.")
    folder = output_path(out)
    if os.path.lexists(folder / MANIFEST):
        raise InputError(f"The output {folder} holds a {MANIFEST}, and bundles do not nest. Choose another --out.")
    return folder


def run_chips(plans: list[BundlePlan], run: Callable[[BundlePlan], Quantized]) -> ChipResults:
    results = ChipResults()
    # A bundle that replaces the folder which all are compiled from comes last.
    for plan in sorted(plans, key=lambda plan: plan.out == os.path.realpath(plan.model)):
        try:
            results.bundles[plan.soc] = cast(Bundle, run(plan))
        except (QexportError, OSError) as error:
            results.failures[plan.soc] = error if isinstance(error, QexportError) else QexportError(str(error))
    return results
