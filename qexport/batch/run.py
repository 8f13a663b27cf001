"""Running a batch: pass over finished bundles, export the rest, and keep the summary up to date."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from qexport.batch.cluster import check_ray, run_on_ray
from qexport.batch.jobs import BatchPlan, plan_batch
from qexport.batch.local import run_locally
from qexport.batch.reruns import Reruns
from qexport.batch.summary import BatchListener, BatchSummary, JobResult, check_summary
from qexport.errors import InputError, QexportError
from qexport.events import Event
from qexport.host import sdk

LOCK = ".batch.lock"


def export_batch(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    verify: bool = True,
    force: bool = False,
    jobs: int = 1,
    ray: str | None = None,
    listener: BatchListener | None = None,
) -> BatchSummary:
    """Run every job of a batch file. A mistake in the file raises InputError; a job that fails is in the result."""
    return run_batch(plan_batch(file, out, verify=verify, force=force), jobs, ray, listener)


def run_batch(
    batch: BatchPlan, jobs: int = 1, ray: str | None = None, listener: BatchListener | None = None
) -> BatchSummary:
    _check_request(batch, jobs, ray)
    check_summary(Path(batch.out))
    began = time.monotonic()
    results = {job.name: JobResult(name=job.name, status="unfinished", settings=job.settings) for job in batch.jobs}

    def save() -> BatchSummary:
        seconds = round(time.monotonic() - began, 1)
        summary = BatchSummary(file=batch.file, out=batch.out, seconds=seconds, jobs=list(results.values()))
        summary.save()
        return summary

    def report(name: str, event: Event | JobResult) -> None:
        if isinstance(event, JobResult):
            results[name] = event
            if event.status != "up_to_date":  # those come all at once, and are saved together
                save()
        if listener:
            listener(name, event)

    with _claimed(Path(batch.out)):
        reruns = Reruns(on_cluster=ray is not None)
        for job in batch.jobs:
            if result := reruns.without_work(job):
                report(job.name, result)
        save()
        remaining = [job for job in batch.jobs if results[job.name].status == "unfinished"]
        if remaining and ray:
            run_on_ray(remaining, ray, Path(batch.out), report)
        else:
            run_locally(remaining, jobs, report)
        return save()


def _check_request(batch: BatchPlan, jobs: int, ray: str | None) -> None:
    if not isinstance(jobs, int) or jobs < 1:
        raise InputError(f"--jobs is {jobs!r}. Give a whole number, 1 or more.")
    if ray is not None and jobs > 1:
        raise InputError("--jobs applies to this machine, and with --ray the cluster decides. Drop one of them.")
    if any(job.settings.command != "quantize" for job in batch.jobs):
        sdk.check_compiler()
    if ray is not None:
        check_ray(ray)


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    """Two batches in one folder would overwrite each other's summary."""
    lock = filelock.FileLock(out / LOCK)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"Another batch is writing to {out}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise InputError(f"The output {out} cannot be written: {error.strerror}. Choose another --out.") from error
    try:
        yield
    except OSError as error:
        raise QexportError(f"The batch in {out} stopped: {error}. Finished bundles are kept.") from error
    finally:
        lock.release()
