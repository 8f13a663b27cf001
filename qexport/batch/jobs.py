"""A checked batch: its jobs, the folder of each, and the quantization that they share."""

import os
from dataclasses import replace

from qexport.batch.checking import Checker
from qexport.batch.file import BatchFile
from qexport.batch.names import folder_names
from qexport.errors import QexportError
from qexport.files.paths import output_path, user_path
from qexport.files.schema import Record
from qexport.host.cache import digest
from qexport.plan.options import ExportOptions
from qexport.plan.plan import Plan
from qexport.worker.dry_run import dry_run_warnings


class Job(Record):
    name: str  # of the bundle's folder
    batch: str  # the batch file's name
    settings: ExportOptions
    plan: Plan | None = None
    quantization: int | None = None  # jobs with the same number quantize once
    error: str | None = None  # why there is no plan

    @property
    def checked_plan(self) -> Plan:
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
    """Check a whole batch file and return its jobs. No weights are read."""
    path = user_path(file)
    folder = output_path(out or f"{path.stem}-bundles")
    batch_file = BatchFile(path)
    checker = Checker(batch_file)
    requests = batch_file.requests()
    for_all = ({} if verify else {"verify": False}) | ({"force": True} if force else {})
    requests = [replace(request, values=request.values | for_all) for request in requests]
    planned = dict(filter(None, map(checker.check, requests)))  # a job that two matrices share is done once
    batch_file.raise_mistakes()

    numbers: dict[str, int] = {}
    jobs = []
    for options, name in folder_names(list(planned)).items():
        plan, settings = planned[options], options.model_copy(update={"out": str(folder / name)})
        if isinstance(plan, QexportError):
            jobs.append(Job(name=name, batch=path.name, settings=settings, error=str(plan)))
            continue
        # Replacing is how a rerun redoes a job. `reruns.py` decides which bundles it may replace.
        plan = plan.model_copy(update={"out": settings.out, "force": True})
        shared = digest(
            str(plan.source), str(plan.adapter), plan.text_identity(), plan.recipe_identity(), plan.tune, plan.device
        )
        number = numbers.setdefault(shared, len(numbers) + 1)
        jobs.append(Job(name=name, batch=path.name, settings=settings, plan=plan, quantization=number))
    return BatchPlan(file=str(path), out=str(folder), quantizations=len(numbers), jobs=jobs)


def with_data_warnings(batch: BatchPlan) -> BatchPlan:
    """For a dry run: with what the jobs would find once they tokenize the user's data."""
    plans = {job.name: job.plan for job in batch.jobs if job.plan and job.plan.has_users_data}
    for (name, plan), warnings in zip(plans.items(), dry_run_warnings([*plans.values()]), strict=True):
        plans[name] = plan.model_copy(update={"warnings": plan.warnings + warnings})
    jobs = [job.model_copy(update={"plan": plans.get(job.name, job.plan)}) for job in batch.jobs]
    return batch.model_copy(update={"jobs": jobs})
