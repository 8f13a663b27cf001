"""Ray's driver: one task for each quantization, then one for each job. Ray places and retries them."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from qexport.batch import ray_tasks
from qexport.batch.file_transfer import Parcel, local_inputs, pack_stored, unpack
from qexport.batch.jobs import Job
from qexport.batch.summary import Finished, Send
from qexport.bundle.describe import size
from qexport.bundle.manifest import AnyManifest
from qexport.errors import InputError, QexportError
from qexport.events import Event, Notice, Progress
from qexport.host.isolation import new_log
from qexport.plan.plan import CompilePlan, Plan

RETRIES = 3
MAX_TASK_CPUS = 4  # Ray gives a task as many threads as it declares CPUs
QUANTIZING = "Quantize on Ray"
LAST_STAGES = {"export": "Export on Ray", "quantize": "Finish on Ray", "compile": "Compile on Ray"}


def drive(jobs: list[Job], address: str, incoming: Path, send: Send) -> None:
    try:
        ray.init(address=address)
    except ConnectionError as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}") from error
    try:
        _Driver(incoming, send).run(jobs)
    finally:
        ray.shutdown()


class _Driver:
    def __init__(self, incoming: Path, send: Send) -> None:
        self._incoming, self._send = incoming, send
        self._nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        self._cpus = min([MAX_TASK_CPUS, *(node["CPU"] for node in self._nodes)])
        self._upload = functools.cache(lambda path: ray.put(Parcel.of_input(path)))
        self._upload_stored = functools.cache(lambda folder: ray.put(pack_stored(folder)))
        self._tasks: dict[Any, tuple[str, list[Job]]] = {}  # by the reference to the result
        self._began = time.monotonic()

    def run(self, jobs: list[Job]) -> None:
        groups = defaultdict(list)
        for job in jobs:
            if isinstance(job.plan, CompilePlan):
                self._submit(LAST_STAGES[job.plan.command], [job], ray_tasks.compile_stored, job.plan)
            else:
                groups[job.quantization].append(job)
        for group in groups.values():
            # A bad evaluation text must not fail the jobs that only share the quantization.
            plan = min(group, key=lambda job: job.memory_bytes).checked_plan.model_copy(update={"eval_text": None})
            self._submit(QUANTIZING, group, ray_tasks.quantize, plan)
        while self._tasks:
            [reference], _ = ray.wait(list(self._tasks), fetch_local=False)
            stage, group = self._tasks.pop(reference)
            try:
                self._collect(stage, group, reference)
            except (RayError, QexportError, OSError) as error:
                self._finish(group, _failure(error))

    def _submit(
        self, stage: str, jobs: list[Job], function: Callable[..., Any], plan: Plan | CompilePlan, *arguments: Any
    ) -> None:
        try:
            needed = ray_tasks.Installation.here(compiles=stage != QUANTIZING and plan.workload.compiles)
            inputs = self._uploaded_inputs(plan)
        except (RayError, QexportError, OSError) as error:
            self._finish(jobs, _failure(error))
            return
        memory = plan.estimates.host_memory_bytes
        task = ray.remote(
            num_cpus=self._cpus, memory=memory, max_retries=RETRIES, retry_exceptions=[ray_tasks.RetryableError]
        )(function)
        self._tasks[task.remote(needed, plan, *arguments, *inputs)] = stage, jobs
        self._tell(jobs, Progress(stage))
        if all(node.get("memory", 0) < memory for node in self._nodes):
            self._tell(jobs, Notice(f"No node has the {size(memory)} of memory that this needs. Ray waits for one."))

    def _uploaded_inputs(self, plan: Plan | CompilePlan) -> list[Any]:
        if isinstance(plan, CompilePlan):
            return [self._upload_stored(plan.model)]
        return [self._upload(path) for path in local_inputs(plan).values()]

    def _collect(self, stage: str, jobs: list[Job], reference: Any) -> None:
        result = ray.get(reference)
        self._tell(jobs, Progress(stage, finished=True))
        for job in jobs:
            plan = job.checked_plan
            if stage == QUANTIZING:
                self._submit(LAST_STAGES[plan.command], [job], ray_tasks.finish, plan, reference)
                continue
            manifest, files = result
            unpack(files, self._incoming / job.name)
            if isinstance(plan, Plan):  # the node knew the inputs by its own paths
                fingerprint = plan.fingerprint(manifest.model.weights_identity)
                manifest = manifest.model_copy(update={"fingerprint": fingerprint})
            self._finish([job], manifest)

    def _finish(self, jobs: list[Job], outcome: AnyManifest | QexportError) -> None:
        self._tell(jobs, Finished(outcome, time.monotonic() - self._began))

    def _tell(self, jobs: list[Job], event: Event | Finished) -> None:
        for job in jobs:
            self._send((job.name, event))


def _failure(error: Exception) -> QexportError:
    cause = getattr(error, "cause", error)  # Ray wraps what a task raises
    if not isinstance(cause, ray_tasks.TaskError):
        return QexportError(f"{type(cause).__name__}: {str(cause).strip()[:500]}")
    failure, log = cause.args
    failure.log = new_log("ray-task")
    failure.log.write_bytes(log)
    return failure
