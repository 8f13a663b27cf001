"""Describing a bundle or any `.pte`, and judging it against a target."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from qexport.bundle.manifest import PROGRAM, Manifest
from qexport.bundle.stored import StoredBundle
from qexport.device import verdicts
from qexport.device.verdicts import Check
from qexport.files.paths import user_path
from qexport.files.schema import Record
from qexport.htp.pte import QNN_HTP, Program, QnnOptions, read_program
from qexport.plan.estimates import bytes_per_token
from qexport.quant_recipes.recipe import Recipe
from qexport.quant_recipes.socs import Soc, find_soc
from qexport.runners.layout import Layout
from qexport.runners.releases import latest, oldest_for_versions, predates, version_tuple
from qexport.runners.table import RUNNERS
from qexport.tokenizer.tokenizer_json import oldest_release


class Inspection(Record):
    path: Path
    backends: list[str]  # empty if everything runs on ExecuTorch's own CPU kernels
    chip: QnnOptions | None  # None unless the file is for the HTP
    qnn_version: str | None
    methods: list[str]  # less those that only return a constant
    cpu_operators: list[str]
    layout: Layout | None  # None unless the file is for an LLM runner
    shards: int
    file_bytes: int
    bytes: dict[str, int]
    projection_bytes: int | None  # one copy of the layers' and the head's weights, estimated from a bundle's recipe
    recipe: Recipe | None  # a bundle's, with the format of each projection
    android_obstacle: str | None  # why the stock module cannot load it as a QNN model
    checks: tuple[Check, ...] = ()

    @property
    def runs(self) -> bool:
        return all(check.status != "failed" for check in self.checks)


def inspect(
    path: str | os.PathLike[str], *, soc: str | None = None, qnn_version: str | None = None, runtime: str | None = None
) -> Inspection:
    """Describe a file without loading it. Each part of a target that is given adds to `checks`."""
    chip = None if soc is None else find_soc(soc)
    for what, version in (("QNN version", qnn_version), ("runtime", runtime)):
        if version is not None:
            version_tuple(version, what)
    file, manifest = user_path(path), None
    if os.path.isdir(file):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        file, manifest = file / PROGRAM, StoredBundle.open(file).manifest
    found = _describe(file, read_program(file), manifest)
    checks = list(_judge(found, chip, qnn_version, runtime))
    if manifest and (layout := found.layout):
        oldest = latest(layout.oldest_runner, _oldest_for_bundle(file.parent, manifest))
        if not predates(layout.newest_runner, oldest):
            found = found.model_copy(update={"layout": layout.model_copy(update={"oldest_runner": oldest})})
        if manifest.settings.sinks and predates(runtime, manifest.settings.runner.evicts_from or oldest):
            detail = f"The runner of ExecuTorch {runtime} takes no evictor."
            checks.append(verdicts.failed("Evictor", detail, f"Use ExecuTorch {oldest} or later."))
        elif predates(runtime, oldest) and not predates(runtime, layout.oldest_runner):
            detail = f"ExecuTorch {runtime} would misread this bundle's tokenizer or chat format."
            again = f", and export with --runtime {oldest}" if predates(layout.newest_runner, oldest) else ""
            checks.append(verdicts.failed("Tokenizer", detail, f"Use ExecuTorch {oldest} or later{again}."))
    return found.model_copy(update={"checks": tuple(checks)})


def _oldest_for_bundle(folder: Path, manifest: Manifest) -> str:
    """Older manifests name a release by the layout alone, so the tokenizer is read again."""
    setup, file = manifest.runner, folder / manifest.runner.tokenizer_path
    releases = [setup.oldest_runner, oldest_for_versions(setup.decoder_model_version)]
    paths = [folder / name for name in manifest.tokenizer_files if name.endswith("tokenizer.json")]
    releases += [oldest_release(json.loads(path.read_bytes())) for path in paths if file in (path, path.parent)]
    return latest(*releases)


def _describe(path: Path, program: Program, manifest: Manifest | None) -> Inspection:
    methods = {name: method for name, method in program.methods.items() if method.inputs or method.delegates}
    delegates = [delegate for method in methods.values() for delegate in method.delegates]
    chip = next((delegate.options for delegate in delegates if delegate.options), None)
    layouts = (runner.read_layout(program) for runner in RUNNERS.values())
    layout = next(filter(None, layouts), None) if chip else None
    return Inspection(
        path=path,
        backends=sorted({delegate.backend for delegate in delegates}),
        chip=chip,
        qnn_version=program.qnn_version,
        methods=sorted(methods),
        cpu_operators=sorted({name for method in methods.values() for name in method.cpu_operators}),
        layout=layout,
        shards=max(
            (sum(item.backend == QNN_HTP for item in method.delegates) for method in methods.values()), default=0
        ),
        file_bytes=program.file_bytes,
        bytes=_byte_shares(program),
        projection_bytes=None if manifest is None else bytes_per_token(manifest.model.architecture, manifest.recipe),
        recipe=manifest and manifest.recipe,
        android_obstacle=layout.android_obstacle if layout else "this is not a file for its QNN runner",
    )


def _byte_shares(program: Program) -> dict[str, int]:
    # Methods refer to one copy of a context.
    backend_of = {item.data: item.backend for method in program.methods.values() for item in method.delegates}
    shares: dict[str, int] = {}
    contexts = 0
    for data, backend in backend_of.items():
        contexts += backend == QNN_HTP
        name = f"QNN context {contexts}" if backend == QNN_HTP else f"{backend} graphs"
        shares[name] = shares.get(name, 0) + len(data)
    shares |= {"constant tensors": program.constant_bytes, "program": program.description_bytes}
    shares["padding"] = program.file_bytes - sum(shares.values())
    return {name: count for name, count in shares.items() if count > 0}


def _judge(file: Inspection, soc: Soc | None, qnn_version: str | None, runtime: str | None) -> Iterator[Check]:
    if file.chip is None:
        if soc or qnn_version or runtime:
            detail = f"The file is for {' and '.join(file.backends) or 'the CPU'}, not for Qualcomm's HTP."
            yield verdicts.failed("Backend", detail, "Export the model with qexport.")
        return
    if soc:
        yield verdicts.judge_soc(file.chip, soc)
    if qnn_version:
        yield verdicts.judge_qnn(file.qnn_version, qnn_version)
    if runtime:
        yield verdicts.judge_runner(file.layout, runtime)
        # A QNN version that was given replaces the one that the release ships with.
        yield from verdicts.release_warnings(file.layout, None if qnn_version else file.qnn_version, runtime)
