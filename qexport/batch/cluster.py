"""Running jobs on a Ray cluster: the caller's side.

Ray's driver changes its process's logging, environment and signal handlers, so it runs in a worker process.
When that ends, for whatever reason, Ray stops its tasks.
"""

import importlib.util
import shutil
import socket
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from qexport.batch.jobs import Job
from qexport.batch.reruns import ready_to_publish
from qexport.batch.summary import BatchListener, Finished, JobResult, Send
from qexport.bundle.float_model import remember_float_model
from qexport.bundle.manifest import AnyManifest
from qexport.bundle.publishing import staging
from qexport.errors import InputError, QexportError
from qexport.events import Event
from qexport.host.isolation import new_log, run_in_worker
from qexport.plan.plan import Plan

INCOMING = ".qexport-incoming"
CONNECT_SECONDS = 10


def check_ray(address: str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray, which is not installed. Run `pip install 'qexport[ray]'`.")
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        # Ray itself would go on trying for many minutes.
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except ValueError as error:
        raise InputError(f"--ray is {address!r}. Give the head's HOST:PORT, or `auto`.") from error
    except OSError as error:
        raise InputError(f"No Ray cluster answers at {address} ({error}). Check it with `ray status`.") from error


def run_on_ray(jobs: list[Job], address: str, out: Path, listener: BatchListener) -> None:
    by_name = {job.name: job for job in jobs}
    incoming = out / INCOMING

    def receive(message: tuple[str, Event | Finished]) -> None:
        name, event = message
        if isinstance(event, Finished):
            job = by_name[name]
            listener(name, JobResult.of(job, _publish(job, event.outcome, incoming / name), event.seconds))
        else:
            listener(name, event)

    shutil.rmtree(incoming, ignore_errors=True)  # a killed batch may have left it
    try:
        run_in_worker(partial(_drive, jobs, address, incoming), receive, new_log("ray"))
    finally:
        shutil.rmtree(incoming, ignore_errors=True)


def _drive(jobs: list[Job], address: str, incoming: Path, send: Send) -> None:
    from qexport.batch.ray_driver import drive  # only the worker imports Ray

    drive(jobs, address, incoming, send)


def _publish(job: Job, outcome: AnyManifest | QexportError, arrived: Path) -> AnyManifest | QexportError:
    try:
        if isinstance(outcome, AnyManifest):
            with staging(Path(job.checked_plan.out), force=True) as folder:
                shutil.move(arrived, folder)  # the bundle's folder may be on another disk
                outcome = ready_to_publish(job, folder, outcome)
                if isinstance(job.plan, Plan):
                    remember_float_model(job.plan, outcome.model.weights_identity)
    except QexportError as error:
        return error
    return outcome
