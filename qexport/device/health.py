"""Checking that this machine can export and deploy."""

import os
import platform
import shlex
import shutil
from functools import partial
from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

from qexport.bundle.describe import size
from qexport.device import adb
from qexport.device.verdicts import Check, doubtful, failed, mixed_libraries, passed, versions_of
from qexport.errors import QexportError
from qexport.events import Listener, ignore, stage
from qexport.host import sdk
from qexport.host.cache import cache_root
from qexport.host.isolation import new_log, run_in_worker
from qexport.host.memory import free_memory, total_memory
from qexport.runners.releases import version_tuple
from qexport.worker import calls

EXPECTED_QNN = "2.51"  # what the ExecuTorch release in pyproject.toml is built against
PROBE_SOC = "SM8550"
# Round figures for a small model. `qexport --dry-run` has the estimate for a given one.
LOW_MEMORY_BYTES, LOW_DISK_BYTES = 4e9, 5e9
BUNDLED_QNN = "Unset QNN_SDK_ROOT, and run `pip install --force-reinstall --no-deps 'onnxruntime-qnn==2.7.*'`."


def doctor(*, listener: Listener = ignore) -> list[Check]:
    """Every check, in order. A warning does not stand in the way of an export."""
    try:
        sdk.check_host()
    except QexportError as error:
        works = "`quantize`, `generate`, `chat` and `eval`" if find_spec("torch") else "Commands that need no PyTorch"
        return [doubtful("Platform", f"{works} work here.", str(error)), _packages(), _memory(), _disk(), _adb()]
    needed = [_platform(), _packages(), _libraries()]
    if blocker := next((check for check in needed if check.status == "failed"), None):
        probe = doubtful("Compiler", "Not tried.", f"Mend the failure under {blocker.name} first.")
    else:
        with stage(listener, "Export a tiny model"):
            probe = _compiler()
    return [*needed, probe, _memory(), _disk(), _adb()]


def _platform() -> Check:
    return passed("Platform", f"Linux x86-64, {' '.join(platform.libc_ver())}, Python {platform.python_version()}")


def _packages() -> Check:
    """The installed versions against the ranges that qexport declares."""
    wrong: dict[str, str] = {}
    shown = []
    for requirement in map(Requirement, metadata.requires("qexport") or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        name, wanted = requirement.name, f"{requirement.name}{requirement.specifier}"
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            wrong[wanted] = f"{name} is missing"
            continue
        if not requirement.specifier.contains(version, prereleases=True):
            wrong[wanted] = f"{name} is {version}, and must be {requirement.specifier}"
        if name in ("executorch", "onnxruntime-qnn", "torch", "torchao", "transformers"):
            shown.append(f"{name} {version}")
    if wrong:
        return failed("Packages", f"{'; '.join(wrong.values())}.", f"Run `pip install {shlex.join(wrong)}`.")
    return passed("Packages", ", ".join(shown))


def _libraries() -> Check:
    name = "QNN libraries"
    try:
        folder, version = sdk.library_folder(), sdk.qnn_version()
    except QexportError as error:
        return failed(name, str(error), None)
    versions = versions_of(folder / library for library in sdk.LIBRARIES)
    if len(set(versions.values())) > 1:
        return mixed_libraries(name, versions)
    if version_tuple(version) != version_tuple(EXPECTED_QNN):
        detail = f"{version} in {folder}, and ExecuTorch is built for {EXPECTED_QNN}."
        return doubtful(name, detail, f"Keep them if the device's runtime needs this version. If not: {BUNDLED_QNN}")
    return passed(name, f"{version} in {folder}")


def _compiler() -> Check:
    try:
        run_in_worker(partial(calls.probe, PROBE_SOC), ignore, new_log("doctor"))
    except QexportError as error:
        if error.log is None:
            return failed("Compiler", str(error), None)
        return failed("Compiler", f"{error} The log is {error.log}.", BUNDLED_QNN)
    return passed("Compiler", f"A tiny model compiled for {PROBE_SOC}, and ran as simulated on the emulator.")


def _memory() -> Check:
    free = free_memory()
    detail = f"{size(free)} free of {size(total_memory())}"
    if free < LOW_MEMORY_BYTES:
        fix = "Close other programs, or raise the container's limit. An export's --dry-run says how much it needs."
        return doubtful("Memory", detail, fix)
    return passed("Memory", detail)


def _disk() -> Check:
    root = cache_root()
    free = shutil.disk_usage(next(path for path in (root, *root.parents) if os.path.exists(path))).free  # noqa: PTH110
    detail = f"{size(free)} free for the cache {root}"
    if free < LOW_DISK_BYTES:
        return doubtful("Disk", detail, "Free some space, or set QEXPORT_CACHE to a folder on another disk.")
    return passed("Disk", detail)


def _adb() -> Check:
    # Asking adb itself would start its server, and leave that running.
    if program := shutil.which("adb"):
        return passed("adb", program)
    return doubtful("adb", "Not found. Only `qexport deploy` needs it.", adb.INSTALL)
