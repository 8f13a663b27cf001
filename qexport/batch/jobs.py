"""A checked batch: its jobs, the folder of each, and the quantization that they share."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import SerializerFunctionWrapHandler, WrapSerializer

from qexport.batch.checking import USE_EXPORT, Checked, Checker
from qexport.batch.file import BatchFile
from qexport.batch.names import folder_names
from qexport.errors import QexportError
from qexport.files.paths import output_path, user_path
from qexport.files.schema import Record
from qexport.host.cache import digest
from qexport.plan.options import REFUSED, ExportOptions
from qexport.plan.plan import CompilePlan, Plan
from qexport.worker.dry_run import dry_run_warnings


def _without_unused(options: ExportOptions, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
    """The default of an option that the command does not have, such as a `compile` job's context, would mislead."""
    return {key: value for key, value in serialize(options).items() if key not in REFUSED.get(options.command, ())}


JobSettings = Annotated[ExportOptions, WrapSerializer(_without_unused)]


class Job(Record):
    name: str  # of the bundle's folder
    batch: str  # the batch file's name
    settings: JobSettings
    plan: Plan | CompilePlan | None = None
    quantization: int | None = None  # jobs with the same number quantize once; `compile` has none
    error: str | None = None  # why there is no plan

    @property
    def checked_plan(self) -> Plan | CompilePlan:
        if self.plan is None:
            raise QexportError(self.error)
        return self.plan

    @property
    def memory_bytes(self) -> int:
        return self.checked_plan.estimates.host_memory_bytes


class BatchPlan(Record):
    file: str
    out: str
    quantizations: int
    jobs: list[Job]


def plan_batch(
    file: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, *, verify: bool = True, force: bool = False
) -> BatchPlan:
    """Check a whole batch file and return its jobs. No checkpoint's weights are read."""
    path = user_path(file)
    folder = output_path(out or f"{path.stem}-bundles")
    batch_file = BatchFile(path)
    checker = Checker(batch_file)
    requests = batch_file.requests()
    for_all = ({} if verify else {"verify": False}) | ({"force": True} if force else {})
    requests = [replace(request, values=request.values | for_all) for request in requests]
    # A job that two matrices share is done once.
    planned = {checked.options: checked for checked in map(checker.check, requests) if checked}
    names = folder_names({options: checked.name for options, checked in planned.items()})
    _check_inputs_stay(batch_file, list(planned.values()), [folder / name for name in names.values()])
    batch_file.raise_mistakes()

    numbers: dict[str, int] = {}
    jobs = []
    for options, name in names.items():
        plan, settings = planned[options].outcome, options.model_copy(update={"out": str(folder / name)})
        if isinstance(plan, QexportError):
            jobs.append(Job(name=name, batch=path.name, settings=settings, error=str(plan)))
            continue
        # Replacing is how a rerun redoes a job. `reruns.py` decides which bundles it may replace.
        warnings = [*plan.warnings, *batch_file.warnings]
        plan = plan.model_copy(update={"out": settings.out, "force": True, "warnings": warnings})
        number = numbers.setdefault(_quantization_key(plan), len(numbers) + 1) if isinstance(plan, Plan) else None
        jobs.append(Job(name=name, batch=path.name, settings=settings, plan=plan, quantization=number))
    return BatchPlan(file=str(path), out=str(folder), quantizations=len(numbers), jobs=jobs)


def _quantization_key(plan: Plan) -> str:
    identities = plan.text_identity(), plan.recipe_identity()
    return digest(str(plan.source), str(plan.adapter), *identities, plan.device)


def _check_inputs_stay(file: BatchFile, jobs: list[Checked], outputs: list[Path]) -> None:
    """Jobs run in any order, so none may start from a folder that the batch replaces."""
    written = set(map(os.path.realpath, outputs))
    for job in jobs:
        if job.options.command == "compile" and os.path.realpath(job.options.model) in written:
            text = f"A job of this batch writes {job.options.model}, so compile cannot start from it. {USE_EXPORT}"
            file.blame(job.request, "model", text)


def with_data_warnings(batch: BatchPlan) -> BatchPlan:
    """For a dry run: with what the jobs would find once they tokenize the user's data."""
    plans = {job.name: job.plan for job in batch.jobs if isinstance(job.plan, Plan) and job.plan.has_users_data}
    for (name, plan), warnings in zip(plans.items(), dry_run_warnings([*plans.values()]), strict=True):
        plans[name] = plan.model_copy(update={"warnings": plan.warnings + warnings})
    jobs = [job.model_copy(update={"plan": plans.get(job.name, job.plan)}) for job in batch.jobs]
    return batch.model_copy(update={"jobs": jobs})
