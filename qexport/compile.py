"""The second half of an export: from a quantized model to a bundle. It needs no checkpoint. `export` does both."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from qexport import upgrade
from qexport.bundle.local_paths import clean_tokenizer_configs
from qexport.bundle.manifest import (
    QUANTIZED,
    QUANTIZED_ENCODER,
    RECIPE,
    TEMPLATES,
    ExportSettings,
    Manifest,
    QuantizedManifest,
)
from qexport.bundle.publishing import seal
from qexport.bundle.size_check import check_size, tokenizer_bytes
from qexport.bundle.stored import StoredModel
from qexport.data.preamble import Preamble
from qexport.errors import InputError
from qexport.events import Advance, Listener
from qexport.files.paths import copy_files
from qexport.host.cache import Entry, digest, file_sha256
from qexport.host.redaction import without_folders
from qexport.host.stages import Stages
from qexport.host.tasks import Task
from qexport.host.versions import compiler_versions, library_versions
from qexport.plan.memory_needs import WORKER_BYTES
from qexport.plan.plan import BundlePlan, CompilePlan, Plan
from qexport.plan.speed import simulated_speed
from qexport.quantize.first_half import FirstHalf
from qexport.quantized.model import QuantizedModel
from qexport.runners.app_files import write_app
from qexport.runners.records import RunnerSetup
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify.compilation import Compiler
from qexport.verify.emulator_check import probe_tokens
from qexport.verify.lowering import Program
from qexport.verify.picture_files import Eyes


def export(plan: Plan, folder: Path, listener: Listener) -> Manifest:
    """Write a plan's bundle into `folder`."""
    first = FirstHalf(plan, folder, listener)
    second = SecondHalf(first.stages, plan, first.tokenizer, first.stop_tokens, first.preamble, first.scratch)
    if plan.images:
        encoder = first.quantize_encoder()
        second.eyes = Eyes.of(encoder.file, encoder.conversations.format)
    first.quantize(second.tokenizer_bytes, second.file_bytes)
    return second.bundle(first.plan, first.weights, first.manifest, folder, beside=first.reports)


def compile_model(plan: CompilePlan, folder: Path, listener: Listener) -> Manifest:
    """Write the bundle of a stored quantized model, or of another bundle, into `folder`."""
    stages, stored = Stages(listener, plan.estimates.host_memory_bytes - WORKER_BYTES), StoredModel.open(plan.model)
    if stored.identity != plan.model_identity:
        raise InputError(f"{plan.model} was replaced after the plan was made. Run the command again.")
    scratch, source = Entry("tokenizer", digest(str(folder))), stored.manifest.quantized()
    second = SecondHalf(stages, plan, stored.path, source.stop_tokens, stored.preamble, scratch)
    if source.pictures:
        second.eyes = Eyes.of(stored.path / QUANTIZED_ENCODER, source.pictures.format)
    weights = stored.path / QUANTIZED
    if not upgrade.is_newest(weights):
        older, weights = weights, scratch.folder / QUANTIZED
        stages.run("Upgrade the quantized model", lambda advance: upgrade.write_newest(older, weights))
    source = source.model_copy(update={"fingerprint": plan.fingerprint(), "seconds": stages.seconds})
    return second.bundle(plan, weights, lambda: source, folder)


class SecondHalf:
    eyes: Eyes | None = None

    def __init__(
        self, stages: Stages, plan: BundlePlan, tokenizer: Path, stops: list[int], preamble: Preamble, scratch: Entry
    ) -> None:
        """Write the device's tokenizer. That comes before the long stages, since the runner may refuse it."""
        self.stages, self._scratch, self._shipped = stages, scratch, scratch.create() / "shipped"

        def ship(advance: Advance) -> tuple[RunnerSetup, list[str], list[int]]:
            own = Tokenizer(tokenizer, more_stops=stops)
            own.check_fits(plan.architecture.vocabulary)
            setup, warnings = plan.runner.write_tokenizer(plan, plan.architecture, plan.runtime, own, self._shipped)
            warnings += write_app(self._shipped, plan, setup, own, preamble)
            return setup, warnings, probe_tokens(own, plan.context)

        self._setup, self._warnings, self._tokens = stages.run("Check the tokenizer", ship)
        clean_tokenizer_configs(self._shipped)
        self.tokenizer_bytes = tokenizer_bytes(self._setup, self._shipped)

    def file_bytes(self, plan: BundlePlan, weights: Path) -> int:
        compiler, program = self._program(plan, weights)
        compiler.compile(program)
        return sum(file.stat().st_size for file in compiler.files(program).values())

    def bundle(
        self,
        plan: BundlePlan,
        weights: Path,
        described: Callable[[], QuantizedManifest],
        folder: Path,
        beside: Sequence[Task] = (),
    ) -> Manifest:
        """The model is `described` once the tasks `beside` the compiler's are done."""
        compiler, program = self._program(plan, weights)
        verification = compiler.verify(program, self._tokens, beside) if plan.verify else None
        compilation = program.linking[0].result() if verification else compiler.compile(program, beside)
        source = described()
        copy_files(self._shipped, folder)
        for name, file in compiler.files(program).items():
            shutil.copyfile(file, folder / name)
        shutil.copyfile(weights, folder / QUANTIZED)
        encoder = program.seeing[0].result() if program.seeing else None
        if self.eyes:
            shutil.copyfile(self.eyes.encoder.path, folder / QUANTIZED_ENCODER)
        templates = program.templates(plan.file_methods)
        (folder / TEMPLATES).write_text(templates.model_dump_json(exclude_defaults=True), encoding="utf-8")
        if source.mix:
            (folder / RECIPE).write_text(plan.recipe_details.as_file(), encoding="utf-8")
        self._scratch.remove()
        own = {
            "kind": "bundle",
            "versions": source.versions | {"qexport": library_versions()["qexport"]} | compiler_versions(),
            "settings": ExportSettings.model_validate(dict(plan)),
            "recipe": plan.recipe_details,
            "runner": self._setup.model_copy(update={"logits_scale": compiler.model.logits.scale}),
            "compilation": compilation,
            "verification": verification,
            "pictures": source.pictures and source.pictures.model_copy(update={"compilation": encoder}),
            "speed": simulated_speed(plan, compilation.simulated, encoder) or plan.speed,
            "notes": [*dict.fromkeys(map(without_folders, source.notes + plan.notes))],
            "warnings": [*map(without_folders, plan.warnings + self._warnings + source.warnings)],
            "about_the_model": source.notes + source.warnings,
        }
        manifest = cast(Manifest, seal(folder, Manifest.model_validate(dict(source) | own)))
        if plan.max_size is not None:
            check_size(manifest, plan.max_size)
        return manifest

    def _program(self, plan: BundlePlan, weights: Path) -> tuple[Compiler, Program]:
        model, stops = QuantizedModel(weights), self._setup.stop_tokens
        compiler = Compiler(
            self.stages, model, plan.only_target(), stops, plan.architecture, plan.recipe_details, self.eyes
        )
        return compiler, compiler.program(file_sha256(weights))
