"""Finding QNN's host libraries and making ExecuTorch use them."""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
import platform
import re
import sys
from pathlib import Path

from packaging.version import Version

from qexport.errors import InputError, QexportError
from qexport.host.cache import cache_root, digest

LIBRARIES = ("libQnnSystem.so", "libQnnHtp.so")
SDK_LAYOUT = Path("lib/x86_64-linux-clang")
OLDEST_GLIBC = (2, 35)
# QnnHtpDevice_CustomConfig_t changed between 2.37 and this version. ExecuTorch 1.6 writes the new layout, in which
# an older compiler reads the chip's id as 0.
OLDEST_QNN = "2.47"


def check_host() -> None:
    """Refuse a host on which QNN's compiler cannot run."""
    library, version = platform.libc_ver()
    if sys.platform != "linux" or platform.machine() != "x86_64":
        found = f"{platform.system()} on {platform.machine()}"
    elif library != "glibc" or tuple(map(int, version.split(".")[:2])) < OLDEST_GLIBC:
        found = f"Linux with {library or 'another C library'} {version}".strip()
    else:
        return
    raise QexportError(
        f"This host ({found}) cannot run Qualcomm's compiler, which needs Linux on x86-64 with glibc 2.35 or later. "
        "Run `qexport quantize` here, and `qexport compile` on such a machine, in WSL 2 or in a container."
    )


def check_compiler() -> None:
    """Refuse a host that cannot compile, or an installation that lacks what compiling needs."""
    check_host()
    if importlib.util.find_spec("executorch") is None:
        raise QexportError(
            "Compiling needs ExecuTorch and QNN, and `qexport quantize` does not. "
            "To compile, install qexport with its dependencies on Linux x86-64."
        )
    library_folder()


def library_folder() -> Path:
    """The user's own SDK if QNN_SDK_ROOT names one, else the libraries of the onnxruntime-qnn wheel."""
    if root := os.environ.get("QNN_SDK_ROOT"):
        folder = Path(root) / SDK_LAYOUT
        fix = (
            f"Point QNN_SDK_ROOT (now {root}) at the root of a QNN SDK of {OLDEST_QNN} or later, "
            "or unset it to use the bundled libraries."
        )
    else:
        wheel = importlib.util.find_spec("onnxruntime_qnn")
        fix = "Install them with `pip install --force-reinstall onnxruntime-qnn`."
        if wheel is None or wheel.origin is None:
            raise QexportError(f"The QNN libraries are missing. {fix}")
        folder = Path(wheel.origin).parent
    failure = InputError if root else QexportError
    for name in LIBRARIES:
        if not (folder / name).is_file():
            raise failure(f"The QNN library {folder / name} is missing. {fix}")
    if Version(version := library_version(folder / "libQnnHtp.so")) < Version(OLDEST_QNN):
        raise failure(f"QNN {version} is too old: ExecuTorch cannot tell it which chip to compile for. {fix}")
    return folder.resolve()


def qnn_version() -> str:
    """The version of the libraries in use, such as 2.51.0, read without loading them."""
    return library_version(library_folder() / "libQnnHtp.so")


@functools.cache
def library_version(library: Path) -> str:
    if library.stat().st_size:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if found := re.search(rb"v(2\.\d+\.\d+)\.\d{12}", content):
                return found[1].decode()
    raise QexportError(f"{library} holds no QNN version, so it is damaged or not a QNN library. Install it again.")


@functools.cache
def activate() -> None:
    """Load QNN into this process. It changes the environment, so only worker processes call it."""
    import torch  # noqa: F401  (QNN crashes if it is loaded before torch)

    folder = library_folder()
    if not os.environ.get("QNN_SDK_ROOT"):
        # Without an SDK folder ExecuTorch downloads one, or takes the version for the oldest possible.
        root = cache_root() / "sdk" / digest(str(folder))
        link = root / SDK_LAYOUT
        link.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(folder)
        os.environ["QNN_SDK_ROOT"] = str(root)
    for name in LIBRARIES:
        ctypes.CDLL(str(folder / name))
