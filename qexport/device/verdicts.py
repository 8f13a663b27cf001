"""Whether a compiled file fits a chip, a QNN runtime and a runner."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from qexport.errors import QexportError
from qexport.files.schema import Record
from qexport.host.sdk import OLDEST_QNN, library_version
from qexport.htp.pte import QnnOptions
from qexport.quant_recipes.socs import Soc
from qexport.runners.layout import Layout
from qexport.runners.releases import LAST_RELEASE_ON_OLD_QNN, OLD_QNN, version_tuple

Status = Literal["ok", "warning", "failed"]


class Check(Record):
    name: str
    status: Status
    detail: str
    fix: str | None = None


def passed(name: str, detail: str) -> Check:
    return Check(name=name, status="ok", detail=detail)


def doubtful(name: str, detail: str, fix: str) -> Check:
    return Check(name=name, status="warning", detail=detail, fix=fix)


def failed(name: str, detail: str, fix: str | None) -> Check:
    return Check(name=name, status="failed", detail=detail, fix=fix)


def judge_soc(file: QnnOptions, soc: Soc) -> Check:
    fix = f"Export with --soc {soc.name}."
    if file.soc == soc.name:
        return passed("SoC", f"The file was compiled for {soc.name}.")
    if file.htp != soc.htp:
        return failed("SoC", f"The file is code for HTP V{file.htp} ({file.soc}), and {soc.name} has V{soc.htp}.", fix)
    if file.vtcm_mb > soc.vtcm_mb:
        detail = f"The file counts on {file.vtcm_mb} MB of VTCM ({file.soc}), and {soc.name} has {soc.vtcm_mb} MB."
        return failed("SoC", detail, fix)
    return doubtful("SoC", f"The file is for {file.soc}. {soc.name} has the same HTP version, so it may load.", fix)


def judge_qnn(compiler: str | None, runtime: str) -> Check:
    if compiler is None:
        return doubtful("QNN", "The file does not name its compiler.", "Use the QNN version that it was exported with.")
    if version_tuple(runtime) < version_tuple(compiler):
        detail = f"QNN {runtime} refuses a file from the newer compiler {compiler} (error 5000)."
        return failed("QNN", detail, _older_qnn_fix(compiler, runtime))
    return passed("QNN", f"QNN {runtime} loads what {compiler} compiled.")


def _older_qnn_fix(compiler: str, runtime: str) -> str:
    fix = f"Use QNN {compiler} or later on the device"
    if version_tuple(runtime) < version_tuple(OLDEST_QNN):
        return f"{fix}. qexport cannot compile for a QNN before {OLDEST_QNN}."
    return f"{fix}, or export with QNN_SDK_ROOT set to an SDK of {runtime}."


def versions_of(libraries: Iterable[Path]) -> dict[str, str]:
    """The QNN version of each library that names one."""
    versions = {}
    for library in libraries:
        with contextlib.suppress(QexportError):
            versions[library.name] = library_version(library)
    return versions


def mixed_libraries(name: str, versions: dict[str, str]) -> Check:
    listed = ", ".join(f"{library} is {version}" for library, version in versions.items())
    return failed(name, f"The QNN libraries are of different versions: {listed}.", "Take all of them from one SDK.")


def judge_runner(layout: Layout | None, runtime: str) -> Check:
    if layout is None:
        detail = "The file lacks the kv_forward and get_n_layers methods in the form that qnn_llama_runner calls."
        return failed("Runner", detail, "Export the model with qexport.")
    release = version_tuple(runtime)
    if version_tuple(layout.oldest_runner) <= release <= version_tuple(layout.newest_runner or runtime):
        return passed("Runner", f"ExecuTorch {runtime} reads this layout.")
    if not layout.mask_rank:
        return failed("Runner", f"This layout is for {layout.runners}.", "Use a runner of that release.")
    writable = release >= (1, 1)
    return failed(
        "Runner",
        f"ExecuTorch {runtime} would misread the mask or the caches: this layout is for {layout.runners}.",
        f"Use a runner of that release{f', or export with --runtime {runtime}' if writable else ''}.",
    )


def release_warnings(layout: Layout | None, compiler: str | None, runtime: str) -> Iterator[Check]:
    """What a release's stock builds refuse, although its runner reads the layout."""
    release = version_tuple(runtime)
    if compiler and release <= LAST_RELEASE_ON_OLD_QNN and version_tuple(OLD_QNN) < version_tuple(compiler):
        detail = f"ExecuTorch {runtime} ships with QNN {OLD_QNN}, which refuses a file from {compiler}."
        yield doubtful("QNN", detail, _older_qnn_fix(compiler, OLD_QNN))
    if layout and layout.needs_1_3_on_android and release < (1, 3):
        detail = f"The Android module of {runtime} takes only a 16-bit cache."
        yield doubtful("Android", detail, "In an app, use ExecuTorch 1.3 or later.")
