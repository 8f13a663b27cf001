"""What runs on a Ray node: the stages of a local export, in a worker process and on the node's own cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from qexport.batch.file_transfer import Files, Parcel, pack, with_inputs
from qexport.bundle.manifest import AnyManifest
from qexport.errors import GateError, InputError, QexportError
from qexport.events import ignore
from qexport.host.cache import Entry, digest
from qexport.host.isolation import new_log, run_in_worker
from qexport.host.versions import code_identity, library_versions
from qexport.plan.plan import Plan
from qexport.worker import calls

LOG_TAIL_BYTES = 256 * 1024


class TaskError(Exception):
    """Its arguments are the QexportError and the end of the node's log."""


class RetryableError(TaskError):
    """A crash, a kill, a full disk or the network: the next attempt may go better."""


def quantize(plan: Plan, code: str, *inputs: Parcel) -> list[Parcel]:
    with _task(code) as log:
        entries = run_in_worker(partial(calls.shared_stages, with_inputs(plan, inputs)), ignore, log)
        return [Parcel.of_entry(entry) for entry in entries]


def export(plan: Plan, code: str, quantized: list[Parcel], *inputs: Parcel) -> tuple[AnyManifest, Files]:
    # In the cache, where pruning finds what a killed task leaves.
    scratch = Entry("outgoing", digest(os.urandom(16).hex()))
    with _task(code) as log:
        for parcel in quantized:
            parcel.store()
        try:
            plan, folder = with_inputs(plan, inputs), scratch.folder
            manifest = run_in_worker(partial(calls.run_plan, plan, folder), ignore, log)
            return manifest, pack(folder, folder.rglob("*"))  # mapped files outlive their names
        finally:
            scratch.remove()


@contextmanager
def _task(code: str) -> Iterator[Path]:
    log = None
    try:
        if code != code_identity():
            raise InputError(
                f"The node {os.uname().nodename} has other code or libraries than the machine that started the batch "
                f"({library_versions()}). Install the same versions on both."
            )
        log = new_log("ray-task")
        with log.open("ab"):  # an open log tells pruning that the cache is in use
            yield log
    except (QexportError, OSError) as error:
        failure = error if isinstance(error, QexportError) else QexportError(str(error))
        kind = TaskError if isinstance(failure, InputError | GateError) else RetryableError
        raise kind(failure, _tail(log) if log else b"") from error


def _tail(log: Path) -> bytes:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        return file.read()
