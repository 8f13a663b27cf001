"""Takes from qexport, in a process on Linux, what macOS or Windows lack, and refuses what Windows refuses.

The libraries are built for Linux, so they keep all of it.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

import qexport
from qexport.host import system

ABSENT = {
    os: ("killpg", "nice", "register_at_fork", "sched_getaffinity", "sched_setaffinity", "uname"),
    psutil.Process: ("memory_maps", "cpu_num"),
}
NOTICE = "This is not Linux."


def environment(folder):
    """For a process that is to be on such a system, as are its workers. It has a cache of its own."""
    (folder / "sitecustomize.py").write_text("from support.other_system import leave_linux\nleave_linux()\n")
    path = [str(folder), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path)), "QEXPORT_CACHE": str(folder / "cache")}


def leave_linux():
    system.IS_LINUX, system.IS_WINDOWS = False, True
    for owner, names in ABSENT.items():
        for name in names:
            setattr(owner, name, _only_for_libraries(getattr(owner, name)))
    sys.modules["resource"] = None
    sys.addaudithook(_refuse)
    print(NOTICE, file=sys.stderr)


def _only_for_libraries(function):
    def call(*arguments, **keywords):
        assert not _is_qexport(sys._getframe(1)), f"there is no {function.__name__}"
        return function(*arguments, **keywords)

    return call


def _is_qexport(frame):
    return frame.f_code.co_filename.startswith(qexport.__path__[0] + os.sep)


def _refuse(event, arguments):
    assert event not in ("os.fork", "os.symlink"), f"there is no {event}"
    if event == "ctypes.dlopen" and arguments[0] is None:
        assert not _is_qexport(sys._getframe(2)), "there is no libc"
    if event in ("os.remove", "os.rename"):
        for path in arguments[: 1 + (event == "os.rename")]:
            # Only `rmtree` gives relative paths, and qexport lets that fail.
            if os.path.isabs(path) and os.fspath(path) in _files_in_use():  # noqa: PTH117
                raise PermissionError(f"{path} is open or mapped")


def _files_in_use():
    files = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            files.add(str(descriptor.readlink()))
    return {file for file in files if not file.endswith(".lock")}  # filelock has code of its own for Windows
