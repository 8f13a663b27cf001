"""The runner and the libraries that go to a device, found on the host and checked against a bundle."""

import os
from pathlib import Path

from qexport.device import verdicts
from qexport.device.verdicts import Check
from qexport.errors import InputError
from qexport.runners.runner import Runner

BACKEND = "libqnn_executorch_backend.so"
ELF_AARCH64 = 183


def find_runner(runner: Path, wanted: Runner, libraries: Path) -> dict[str, Path]:
    """The runner, and ExecuTorch's backend library if it links to that, by their names on the device."""
    name = wanted.program
    if not os.path.isfile(runner):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        raise InputError(f"The runner {runner} is not a file. Give the {name} of ExecuTorch's Android build.")
    _check_android(runner)
    content = runner.read_bytes()
    if content.startswith(b"\x7fELF") and not wanted.is_program(content):
        raise InputError(f"The runner {runner} is not {name}, which this bundle was exported for. Give that one.")
    if BACKEND.encode() not in content:
        return {name: runner}
    build_tree = (parent / "backends" / "qualcomm" for parent in runner.parents)
    backend = _first_with(BACKEND, [runner.parent, *build_tree, libraries])
    if backend is None:
        raise InputError(f"The runner {runner} needs {BACKEND}. Copy it from the same build, and put it beside it.")
    _check_android(backend)
    return {name: runner, BACKEND: backend}


def library_names(htp: int) -> list[str]:
    """The last is the one that runs on the DSP."""
    return ["libQnnHtp.so", "libQnnSystem.so", f"libQnnHtpV{htp}Stub.so", f"libQnnHtpV{htp}Skel.so"]


def find_libraries(folder: Path, htp: int) -> dict[str, Path]:
    """QNN's libraries for one HTP version, in a QNN SDK, an unpacked qnn-runtime archive or a flat folder."""
    sdk_folders = ("aarch64-android", f"hexagon-v{htp}/unsigned")
    places = [
        folder,
        folder / "jni/arm64-v8a",
        *(lib / name for lib in (folder, folder / "lib") for name in sdk_folders),
    ]
    found, skel = {}, library_names(htp)[-1]
    for name in library_names(htp):
        file = _first_with(name, places)
        if file is None:
            raise InputError(
                f"--qnn-libs {folder} has no {name}, which a bundle for HTP V{htp} needs. "
                "Give the root of a QNN SDK, or a folder with its Android and Hexagon libraries."
            )
        if name != skel:
            _check_android(file)
        found[name] = file
    return found


def judge_libraries(libraries: dict[str, Path], compiler: str) -> Check:
    versions = verdicts.versions_of(libraries.values())
    if not versions:
        return verdicts.doubtful("QNN", "The libraries name no version.", f"Make sure that it is {compiler} or later.")
    if len(set(versions.values())) > 1:
        return verdicts.mixed_libraries("QNN", versions)
    return verdicts.judge_qnn(compiler, next(iter(versions.values())))


def _first_with(name: str, folders: list[Path]) -> Path | None:
    return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)  # noqa: PTH113


def _check_android(file: Path) -> None:
    content = file.read_bytes()
    if not content.startswith(b"\x7fELF"):
        return
    if int.from_bytes(content[18:20], "little") != ELF_AARCH64:
        raise InputError(f"{file} is not built for 64-bit Arm, so the device cannot load it. Give the Android build.")
    if b"\0libc.so.6\0" in content:  # among the libraries that it needs; Android's own is libc.so
        raise InputError(f"{file} is built for Linux with glibc, which Android lacks. Give the Android build.")
