"""The first half of an export: from a checkpoint to a quantized model. It needs neither QNN nor ExecuTorch."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from qexport.bundle.answer_report import Gates
from qexport.bundle.local_paths import clean_tokenizer_configs
from qexport.bundle.manifest import (
    QUANTIZED,
    QUANTIZED_ENCODER,
    RECIPE,
    AnyManifest,
    ModelRecord,
    Pictures,
    QuantizedManifest,
    QuantizedSettings,
)
from qexport.bundle.publishing import seal
from qexport.data.preamble import APP_SETTINGS, Preamble
from qexport.events import Event, Listener, Notice, Progress
from qexport.files.paths import copy_files
from qexport.host.cache import Entry, digest
from qexport.host.gpu import resolve_device
from qexport.host.redaction import last_name, without_folders
from qexport.host.stages import Stages
from qexport.host.versions import library_versions
from qexport.plan.budget import download_bytes
from qexport.plan.memory_needs import WORKER_BYTES
from qexport.plan.plan import Plan
from qexport.quantize.auto import FileBytes, choose_mix, find_sensitivities
from qexport.quantize.checkpoint import fetch_checkpoint
from qexport.quantize.measurement import answering, judge_quality, measuring
from qexport.quantize.picture_stage import QuantizedEncoder, measuring_pictures, quantized_encoder
from qexport.quantize.quantization import finished_quantization, widened_projections
from qexport.quantize.text_stage import app_preamble, calibration_text, check_evaluation_text, questions_to_answer
from qexport.tokenizer.loading import save_tokenizer
from qexport.verify.picture_quality import judge_pictures


def quantize(plan: Plan, folder: Path, listener: Listener) -> AnyManifest:
    """Write a plan's quantized model into `folder`."""
    half = FirstHalf(plan, folder, listener)
    half.quantize(tokenizer_bytes=download_bytes(plan.architecture, 0))
    half.stages.finish(half.reports)
    manifest = half.manifest()
    copy_files(half.tokenizer, folder)
    if half.preamble.parts:
        half.preamble.store_in(folder)
    half.scratch.remove()
    shutil.copyfile(half.weights, folder / QUANTIZED)
    if half.encoder:
        shutil.copyfile(half.encoder.file, folder / QUANTIZED_ENCODER)
    if manifest.mix:
        (folder / RECIPE).write_text(manifest.recipe.as_file(), encoding="utf-8")
    return seal(folder, manifest)


class FirstHalf:
    """In steps, so that an export can judge the tokenizer before the long stages, and measure while it compiles."""

    def __init__(self, plan: Plan, folder: Path, listener: Listener) -> None:
        """Fetch and check the inputs, and save the tokenizer."""
        self.stages = Stages(listener, plan.estimates.host_memory_bytes - WORKER_BYTES)
        self.plan = _on_its_device(plan, listener)
        self._checkpoint = checkpoint = fetch_checkpoint(self.stages, self.plan)
        self._fingerprint = plan.fingerprint(checkpoint.identity)
        check_evaluation_text(self.plan, checkpoint)
        self.scratch = Entry("tokenizer", digest(str(folder)))  # in the cache, where pruning finds what a kill leaves
        self.tokenizer = self.scratch.create() / "saved"
        self.stop_tokens = self.stages.aside(
            "tokenizer", lambda: save_tokenizer(checkpoint.tokenizer(), self.tokenizer)
        )
        clean_tokenizer_configs(self.tokenizer)
        self.preamble, self._warnings = Preamble(), list[str]()
        if plan.has_users_data:
            self.preamble, self._warnings = self.stages.aside(
                "tokenizer", lambda: app_preamble(plan, checkpoint.tokenizer())
            )
        plan.runner.check_preamble(self.preamble.parts)
        if self.preamble.parts:
            listener(Notice(self._preamble_note))

    @property
    def _preamble_note(self) -> str:
        own = [part for part in self.preamble.parts if part not in self.plan.preamble.parts]
        origin = f" All of your conversations have the same {' and '.join(own)}." if own else ""
        return (
            f"Each prompt gets the {' and '.join(self.preamble.parts)}, whose text is in {APP_SETTINGS} alone.{origin}"
        )

    def quantize_encoder(self) -> QuantizedEncoder:
        return quantized_encoder(self.stages, self.plan, self._checkpoint)

    def quantize(self, tokenizer_bytes: int, file_bytes: FileBytes | None = None) -> None:
        """A mix is fitted to a size with these two. Without a compiler to give the second, it goes by the estimate."""
        stages, checkpoint = self.stages, self._checkpoint
        earlier, self._mix = len(stages.warnings), None
        corpus = calibration_text(stages, self.plan, checkpoint)
        questions = []
        if self.plan.min_exact is not None:  # now, so that data without answers costs no time
            questions = stages.aside(
                "tokenizer", lambda: questions_to_answer(self.plan, corpus, checkpoint.tokenizer())
            )
        self.encoder = self.quantize_encoder() if self.plan.images else None
        if self.plan.chooses_mix:
            self.plan, self._mix = choose_mix(stages, self.plan, checkpoint, corpus, tokenizer_bytes, file_bytes)
        self.entry = finished_quantization(stages, self.plan, checkpoint, corpus)
        self.weights, self._calibration = self.entry.folder / QUANTIZED, corpus.calibration
        stages.listener = partial(_send_as_quantized, stages.listener)
        self._warnings += stages.warnings[earlier:] + widened_projections(self.plan, self.entry)
        del stages.warnings[earlier:]
        self._measuring = measuring(stages, self.plan, checkpoint, self.entry, corpus) if self.plan.verify else None
        self._answering = answering(stages, self.plan, checkpoint, self.entry, questions) if questions else None
        sees = self.encoder if self.plan.verify else None
        self._seeing = measuring_pictures(stages, self.plan, checkpoint, self.entry, sees) if sees else None
        self.reports = [task for task in (self._measuring, self._seeing, self._answering) if task]

    def manifest(self) -> QuantizedManifest:
        """Once the `reports` are finished. Raises GateError for a model that is too far from float or the data."""
        plan, quality, warnings = self.plan, None, self._warnings
        answers = self._answering.result() if self._answering else None
        if self._measuring:
            measured = self._measuring.result()
            quality, warnings = measured.quality, warnings + measured.warnings
            gates = Gates(max_perplexity=plan.max_perplexity, min_exact=plan.min_exact)
            gates.check(quality.text, quality.perplexity, quality.float_perplexity, answers)
            judge_quality(plan, self.entry, quality)
        return QuantizedManifest(
            versions=library_versions(),
            model=ModelRecord(
                location=last_name(plan.model),
                revision=plan.revision,
                adapter=plan.adapter and plan.adapter.model_copy(update={"location": last_name(plan.adapter.location)}),
                weights_identity=self._checkpoint.identity,
                architecture=plan.architecture,
            ),
            settings=QuantizedSettings(soc=plan.soc, context=plan.context, kv_bits=plan.kv_bits),
            recipe=plan.recipe_details,
            mix=self._mix,
            calibration=self._calibration,
            device=plan.device,
            stop_tokens=self.stop_tokens,
            quality=quality,
            answers=answers,
            pictures=self._pictures(),
            notes=[*map(without_folders, plan.model_notes), *([self._preamble_note] if self.preamble.parts else [])],
            warnings=[*dict.fromkeys(map(without_folders, warnings))],
            seconds=self.stages.seconds,
            fingerprint=self._fingerprint,
        )

    def _pictures(self) -> Pictures | None:
        if self.encoder is None:
            return None
        if quality := self._seeing.result() if self._seeing else None:
            judge_pictures(quality, self.plan.max_kl)
        seen = len(self.encoder.pictures.calibration)
        return Pictures(format=self.encoder.conversations.format, calibration=seen, quality=quality)


def shared_stages(plan: Plan, listener: Listener) -> list[Entry]:
    """Run only the stages that the jobs of one quantization share, and return their cache entries."""
    stages, plan = Stages(listener), _on_its_device(plan, listener)
    checkpoint = fetch_checkpoint(stages, plan)
    corpus = calibration_text(stages, plan, checkpoint)
    if plan.aim == "balance":
        plan, _ = choose_mix(stages, plan.model_copy(update={"max_size": None}), checkpoint, corpus)
    shared_work = find_sensitivities if plan.aim else finished_quantization
    shared_work(stages, plan, checkpoint, corpus)
    return stages.entries


def _send_as_quantized(listener: Listener, event: Event) -> None:
    listener(replace(event, quantized=True) if isinstance(event, Progress) else event)


def _on_its_device(plan: Plan, listener: Listener) -> Plan:
    return plan.model_copy(update={"device": resolve_device(plan.device, listener)})
