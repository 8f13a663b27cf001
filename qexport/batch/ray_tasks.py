"""What runs on a Ray node: the stages of a local export, in a worker process and on the node's own cache."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from qexport.batch.file_transfer import Files, Parcel, pack, unpack, with_inputs
from qexport.bundle.manifest import AnyManifest
from qexport.errors import GateError, InputError, QexportError
from qexport.events import ignore
from qexport.host import sdk
from qexport.host.cache import Entry, digest
from qexport.host.isolation import new_log, run_in_worker
from qexport.host.versions import code_identity, compiler_identity, compiler_versions, library_versions
from qexport.plan.plan import BundlePlan, CompilePlan, Plan
from qexport.worker import calls

LOG_TAIL_BYTES = 256 * 1024


class TaskError(Exception):
    """Its arguments are the QexportError and the end of the node's log."""


class RetryableError(TaskError):
    """A crash, a kill, a full disk or the network: the next attempt may go better."""


class Installation(NamedTuple):
    """What a task's node must share with the machine that started the batch."""

    code: str
    compiler: str | None  # only for a task that compiles

    @classmethod
    def here(cls, compiles: bool) -> Self:
        return cls(code_identity(), compiler_identity() if compiles else None)

    def check_node(self) -> None:
        if self.code != code_identity():
            raise _differs("other code or libraries", library_versions())
        if self.compiler is None:
            return
        try:
            sdk.check_compiler()
        except QexportError as error:
            raise InputError(f"The node {platform.node()} cannot compile. {error}") from error
        if self.compiler != compiler_identity():
            raise _differs("another QNN or ExecuTorch", compiler_versions())


def _differs(what: str, versions: dict[str, str]) -> InputError:
    return InputError(
        f"The node {platform.node()} has {what} than the machine that started the batch. "
        f"It has {versions}. Install the same versions on both."
    )


def quantize(needed: Installation, plan: Plan, *inputs: Parcel) -> list[Parcel]:
    """The stages that several jobs may share."""
    with _task(needed) as log:
        entries = run_in_worker(partial(calls.shared_stages, with_inputs(plan, inputs)), ignore, log)
        return [Parcel.of_entry(entry) for entry in entries]


def finish(needed: Installation, plan: Plan, quantized: list[Parcel], *inputs: Parcel) -> tuple[AnyManifest, Files]:
    """The rest of an `export` or `quantize` job."""
    with _task(needed) as log:
        for parcel in quantized:
            parcel.store()
        return _run(with_inputs(plan, inputs), log)


def compile_stored(needed: Installation, plan: CompilePlan, stored: Files) -> tuple[AnyManifest, Files]:
    with _task(needed) as log, _scratch("incoming") as folder:
        unpack(stored, folder)
        return _run(plan.model_copy(update={"model": str(folder)}), log)


def _run(plan: BundlePlan, log: Path) -> tuple[AnyManifest, Files]:
    with _scratch("outgoing") as folder:
        manifest = run_in_worker(partial(calls.run_plan, plan, folder), ignore, log)
        return manifest, pack(folder, folder.rglob("*"))  # mapped files outlive their names


@contextmanager
def _scratch(kind: str) -> Iterator[Path]:
    """In the cache, where pruning finds what a killed task leaves."""
    entry = Entry(kind, digest(os.urandom(16).hex()))
    try:
        yield entry.create()
    finally:
        entry.remove()


@contextmanager
def _task(needed: Installation) -> Iterator[Path]:
    log = None
    try:
        needed.check_node()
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
