"""Running jobs on this machine: as many at once as the limit and the predicted memory allow."""

import queue
import subprocess
import threading
import time
from collections.abc import Collection
from functools import partial

from qexport.api import run_plan
from qexport.batch.jobs import Job
from qexport.batch.reruns import ready_to_publish
from qexport.batch.summary import BatchListener, JobResult
from qexport.bundle.manifest import AnyManifest
from qexport.errors import QexportError
from qexport.events import Event, Progress
from qexport.host.memory import free_memory

START = "Start"  # the stage of a job until its worker names one
Messages = queue.SimpleQueue[tuple[str, Event | JobResult]]


def run_locally(jobs: list[Job], limit: int, listener: BatchListener) -> None:
    """The listener is called from the calling thread only."""
    memory = free_memory()
    messages: Messages = queue.SimpleQueue()
    waiting = list(jobs)
    running: dict[str, _JobThread] = {}
    quantized: set[int | None] = set()
    try:
        while waiting or running:
            while len(running) < limit:
                job = next_job(waiting, [thread.job for thread in running.values()], quantized, memory)
                if job is None:
                    break
                waiting.remove(job)
                running[job.name] = _JobThread(job, messages)
                running[job.name].start()
            name, event = messages.get()
            if isinstance(event, JobResult):
                running.pop(name).join()
            elif isinstance(event, Progress) and event.quantized:
                quantized.add(running[name].job.quantization)
            listener(name, event)
    finally:
        for thread in running.values():
            thread.stop()


def next_job(waiting: list[Job], running: list[Job], quantized: Collection[int | None], memory: int) -> Job | None:
    """The first job that fits beside the running ones. One that fits nowhere runs alone."""
    free = memory - sum(job.memory_bytes for job in running)
    # A job whose model another is quantizing would hold its memory only to wait for the cache's lock.
    under_way = {job.quantization for job in running if job.quantization not in quantized} - {None}
    ready = (job for job in waiting if job.quantization not in under_way)
    return next((job for job in ready if not running or job.memory_bytes <= free), None)


class _JobThread(threading.Thread):
    """Waits for the worker process of one job."""

    def __init__(self, job: Job, messages: Messages) -> None:
        super().__init__(daemon=True)
        self.job, self._messages = job, messages
        self._worker: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        began = time.monotonic()
        self._send(Progress(START))
        outcome = self._export()
        self._send(JobResult.of(self.job, outcome, time.monotonic() - began))

    def stop(self) -> None:
        """Kill the worker. The thread then removes what the worker had written."""
        while self.is_alive():  # the worker may not have started yet
            if self._worker:
                self._worker.kill()
            self.join(0.1)

    def _keep_worker(self, worker: subprocess.Popen[bytes]) -> None:
        self._worker = worker

    def _export(self) -> AnyManifest | QexportError:
        try:
            ready = partial(ready_to_publish, self.job)
            return run_plan(self.job.checked_plan, self._send, self._keep_worker, ready).manifest
        except QexportError as error:
            return error
        except Exception as error:  # the batch waits for a result from every job
            return QexportError(f"{type(error).__name__}: {error}")

    def _send(self, event: Event | JobResult) -> None:
        self._messages.put((self.job.name, event))
