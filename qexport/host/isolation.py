"""Heavy work runs in a worker process, and on Linux each of its stages in a fork of that.

The caller keeps its logging, environment and torch settings. The worker imports the libraries once. A fork
gives its memory back when it ends, and a crash in native code becomes a message.
"""

import contextlib
import ctypes
import errno
import gc
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil

from qexport.errors import InputError, QexportError
from qexport.host.cache import LOGS, cache_root, private_folder
from qexport.host.channel import Channel
from qexport.host.redaction import without_folders
from qexport.host.system import IS_LINUX

Result = TypeVar("Result")
Message = TypeVar("Message")
OnStart = Callable[[subprocess.Popen[bytes]], None]
PR_SET_PDEATHSIG = 1
KILL_SECONDS = 5
LOG_DRAIN_SECONDS = 5  # a process that left the worker's group may keep its output open
MALLOC_OPTIONS = {-1: 2**26, -2: 2**26, -3: 2**25}  # M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD
# With huge pages, fresh memory costs a tenth of the time. A user's own value wins.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# The second keeps what the first was in the caller, or ALL_GPUS if it was not set.
VISIBLE_GPUS, USERS_GPUS, ALL_GPUS = "CUDA_VISIBLE_DEVICES", "QEXPORT_USERS_GPUS", "unset"


class Request:
    """A message that the worker waits on. The worker's listener returns what the caller's returned for it."""


@dataclass
class _Outcome:
    value: Any = None
    error: QexportError | None = None

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def new_log(label: str) -> Path:
    try:
        folder = private_folder(LOGS)
        handle, name = tempfile.mkstemp(".log", f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-", folder)
    except OSError as error:
        raise InputError(f"Cannot write to the cache {cache_root()}: {error.strerror}. Set QEXPORT_CACHE.") from error
    os.close(handle)
    return Path(name)


def run_in_worker(
    work: Callable[[Callable[[Message], Any]], Result],
    listener: Callable[[Message], Any],
    log: Path | None,
    started: OnStart = lambda worker: None,
    with_gpus: bool = False,
) -> Result:
    """Call `work`, which must pickle, in a fresh interpreter. It is given the listener.

    Its output goes to `log`, less this machine's folders, or else where the caller's goes.
    One that sees the GPUs must not fork.
    """
    start = f"from qexport.host.isolation import serve; serve({os.getpid()}, {with_gpus})"
    # Windows names files in UTF-8, but libraries would read and print text in its code page.
    utf8 = {"PYTHONUTF8": "1"} if sys.getfilesystemencoding() == "utf-8" else {}
    with _writing_to(log) if log else contextlib.nullcontext() as output:
        worker = subprocess.Popen(
            # -P keeps the current folder, which may be a stranger's checkpoint, off the import path.
            [sys.executable, "-P", "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env=HUGE_PAGES | os.environ | utf8,
            start_new_session=True,
        )
        assert worker.stdout and worker.stdin
        channel = Channel(worker.stdout, worker.stdin)

        def send(message: object) -> None:
            with contextlib.suppress(OSError):  # the worker has died, which the next turn reports
                channel.send(message)

        try:
            started(worker)
            channel.wait_for_worker()
            send(work)
            while not isinstance(message := _receive(channel, worker.wait, "worker"), _Outcome):
                reply = listener(message)
                if isinstance(message, Request):
                    send(reply)
        finally:
            _kill_with_children(worker)
            worker.wait()
            channel.close()
    if message.error:
        message.error.log = log
    result: Result = message.result()
    return result


def _kill_with_children(worker: subprocess.Popen[bytes]) -> None:
    if IS_LINUX:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
    elif worker.poll() is None:
        # On Windows a virtual environment's Python is a launcher, and its child holds the files that are moved next.
        children = []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(worker.pid).children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        worker.kill()
        psutil.wait_procs(children, KILL_SECONDS)


@contextlib.contextmanager
def _writing_to(log: Path) -> Iterator[IO[bytes]]:
    """A pipe that leads to the log. Native libraries write to it too, so it is redacted here and not in the worker."""
    reader, writer = os.pipe()
    with log.open("ab", buffering=0) as file:
        copier = threading.Thread(target=_copy_lines, args=(reader, file), daemon=True)
        copier.start()
        try:
            with os.fdopen(writer, "wb") as pipe:
                yield pipe
        finally:
            copier.join(LOG_DRAIN_SECONDS)


def _copy_lines(descriptor: int, log: IO[bytes]) -> None:
    with os.fdopen(descriptor, "rb") as pipe:
        for line in pipe:
            with contextlib.suppress(OSError, ValueError):  # a full disk or a closed log must not block the worker
                log.write(os.fsencode(without_folders(os.fsdecode(line))))


def serve(parent: int, with_gpus: bool) -> None:
    """The worker's main function."""
    _die_with(parent)
    _show_gpus() if with_gpus else _hide_gpus()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    # Under `uv run`, Ray would otherwise upload the current folder and install it again for each of its workers.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    caller = Channel.to_caller()

    def tell(message: object) -> Any:
        caller.send(message)
        return caller.recv() if isinstance(message, Request) else None

    caller.send(_attempt(lambda: caller.recv()(tell)))


def _hide_gpus() -> None:
    """Importing torchao asks for GPUs. If it found one, no fork could touch CUDA again, and tracing does."""
    os.environ.setdefault(USERS_GPUS, os.environ.get(VISIBLE_GPUS, ALL_GPUS))
    os.environ[VISIBLE_GPUS] = ""
    # torch loads its compiler of GPU kernels wherever that is installed, which takes 70 MB.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


def _show_gpus() -> None:
    os.environ[VISIBLE_GPUS] = os.environ.pop(USERS_GPUS, os.environ.get(VISIBLE_GPUS, ALL_GPUS))
    if os.environ[VISIBLE_GPUS] == ALL_GPUS:
        del os.environ[VISIBLE_GPUS]


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """The libraries' objects live for good. Collecting among them is slow, and makes each fork copy their pages."""
    if importlib.util.find_spec("torch") is None:
        raise QexportError(
            "This command needs PyTorch, which is not installed. It exists for Linux, macOS on Apple silicon "
            "and Windows on x86-64: install qexport with its dependencies there."
        )
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


class Fork:
    """Only for a worker that itself computes nothing with torch, which `only_forks_compute` enforces."""

    def __init__(self, what: str, work: Callable[[], Any]) -> None:
        self._what, parent = what, os.getpid()
        self._reader, writer = multiprocessing.Pipe(duplex=False)

        def main() -> None:
            _die_with(parent)
            writer.send(_attempt(work))

        self._child = multiprocessing.get_context("fork").Process(target=main)
        self._child.start()
        writer.close()

    def fileno(self) -> int:
        """It can be read once the work has ended, in whatever way."""
        return self._reader.fileno()

    def result(self) -> Any:
        outcome = _receive(self._reader, self._exit_code, self._what)
        self.end()  # its work is done, and QNN's teardown is slow
        return outcome.result()

    def end(self) -> None:
        self._child.kill()
        self._child.join()
        self._reader.close()

    def _exit_code(self) -> int:
        self._child.join()
        return self._child.exitcode or 0


def run_in_fork(what: str, work: Callable[[], Result]) -> Result:
    """Off Linux, where the worker may compute, it does the work itself."""
    result: Result = Fork(what, work).result() if IS_LINUX else work()
    return result


def keep_freed_memory() -> None:
    """For a stage that makes tensors of a few sizes again and again. glibc would fetch fresh pages for each."""
    if IS_LINUX:
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_memory() -> None:
    """Traced graphs hold their tensors in reference cycles, and glibc keeps what is freed unless it is asked."""
    gc.collect()
    if IS_LINUX:
        ctypes.CDLL(None).malloc_trim(0)


def _die_with(parent: int) -> None:
    if IS_LINUX:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
        # On Windows Ctrl-C reaches the worker too, and the caller sees its own only once the worker's pipe has closed.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _exit_after(parent: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(1)


def _receive(connection: Connection | Channel, exit_code: Callable[[], int], what: str) -> Any:
    try:
        return connection.recv()
    except (EOFError, ConnectionResetError):
        code = exit_code()
    if code < 0 and code == -signal.SIGKILL:  # Windows has neither negative codes nor this signal
        cause = "was killed, most likely for lack of memory. Free some, or use more --shards"
    else:
        cause = f"crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
    return _Outcome(error=QexportError(f"The {what} process {cause}. Finished stages are kept in the cache."))


def _attempt(work: Callable[[], Any]) -> _Outcome:
    try:
        return _Outcome(work())
    except Exception as error:
        failure = error if isinstance(error, QexportError) else _unexpected(error)
        failure.add_note(traceback.format_exc())
        with contextlib.suppress(OSError):
            print(_traceback_for_log(error), file=sys.stderr, flush=True)
        return _Outcome(error=failure)
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()


def _traceback_for_log(error: Exception) -> str:
    """A parser's message quotes the text that it refused. Of the causes of an InputError, only the places are kept."""
    if not isinstance(error, InputError):
        return "".join(traceback.format_exception(error))
    lines = [*traceback.format_tb(error.__traceback__), f"InputError: {error}\n"]
    cause: BaseException | None = error
    while cause := cause and (cause.__cause__ or cause.__context__):
        lines[:0] = [*traceback.format_tb(cause.__traceback__), f"{type(cause).__name__}, which led to:\n"]
    return "".join(["Traceback (most recent call last):\n", *lines])


def _unexpected(error: Exception) -> QexportError:
    # Libraries written in Rust report a full disk in their own exception types.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        return QexportError(f"The disk is full ({error}). Free some space, for one with `qexport cache prune`.")
    return QexportError(f"{type(error).__name__}: {str(error).strip()[:500]}")
