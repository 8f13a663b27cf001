"""The export pipeline, as the worker runs it: text, quantize, then lower, verify and measure at once, and bundle."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from qexport.bundle.budget import check_size
from qexport.bundle.local_paths import clean_tokenizer_configs
from qexport.bundle.manifest import PROGRAM, QUANTIZED, RECIPE, ExportSettings, Manifest, ModelRecord, Quality
from qexport.bundle.publishing import seal
from qexport.bundle.verification import Verification
from qexport.events import Event, Listener, Progress
from qexport.host.cache import Entry, digest
from qexport.host.redaction import last_name, without_folders
from qexport.host.versions import library_versions
from qexport.pipeline.checkpoint import Checkpoint, fetch_checkpoint
from qexport.pipeline.compilation import Compiling
from qexport.pipeline.gpu import resolve_device
from qexport.pipeline.measurement import judge_quality, measuring
from qexport.pipeline.mixing import choose_mix, find_sensitivities
from qexport.pipeline.quantization import finished_quantization, widened_projections
from qexport.pipeline.stages import Stages
from qexport.pipeline.text import calibration_text, check_evaluation_text
from qexport.pipeline.tokenizer import ship_tokenizer, with_logits_scale
from qexport.plan.memory import WORKER_BYTES
from qexport.plan.plan import Plan
from qexport.plan.speed import simulated_speed
from qexport.quantize.text import Corpus
from qexport.runtime.verify import verification_of


def export(plan: Plan, folder: Path, listener: Listener) -> Manifest:
    """Write a plan's bundle into `folder`."""
    stages, asked = Stages(listener, plan.estimates.host_memory_bytes - WORKER_BYTES), plan
    plan = _on_its_device(plan, listener)
    checkpoint = fetch_checkpoint(stages, plan)
    check_evaluation_text(plan, checkpoint)
    # Before the long stages, since the runner may refuse it. In the cache, where pruning finds what a kill leaves.
    tokenizer = Entry("tokenizer", digest(str(folder)))
    runner_setup = ship_tokenizer(stages, plan, checkpoint, tokenizer.create())
    clean_tokenizer_configs(tokenizer.folder)
    corpus = calibration_text(stages, plan, checkpoint)
    mix = None
    if plan.chooses_mix:
        plan, mix = choose_mix(stages, plan, checkpoint, corpus, tokenizer.folder, runner_setup.stop_tokens)
    quantized, tuning = finished_quantization(stages, plan, checkpoint, corpus)
    stages.listener = partial(_send_as_quantized, listener)
    stages.warnings += widened_projections(plan, quantized)
    compiling = Compiling(stages, plan, quantized, runner_setup.stop_tokens)
    verification, quality = _compile_and_check(stages, plan, checkpoint, corpus, compiling)
    compilation = compiling.file.result()

    folder.mkdir(parents=True)
    for path in list(tokenizer.folder.iterdir()):
        shutil.move(path, folder)
    tokenizer.remove()
    shutil.copyfile(compiling.program, folder / PROGRAM)
    shutil.copyfile(quantized.folder / QUANTIZED, folder / QUANTIZED)
    if mix:
        (folder / RECIPE).write_text(plan.recipe_details.as_file(), encoding="utf-8")
    manifest = Manifest(
        versions=library_versions(),
        model=ModelRecord(
            location=last_name(plan.model),
            revision=plan.revision,
            adapter=plan.adapter and plan.adapter.model_copy(update={"location": last_name(plan.adapter.location)}),
            weights_identity=checkpoint.identity,
            architecture=plan.architecture,
        ),
        settings=ExportSettings.model_validate(dict(plan)),
        recipe=plan.recipe_details,
        mix=mix,
        calibration=corpus.calibration,
        tuning=tuning,
        device=plan.device,
        runner=with_logits_scale(runner_setup, quantized.folder / QUANTIZED),
        compilation=compilation,
        verification=verification,
        quality=quality,
        speed=simulated_speed(plan, compilation.simulated) or plan.speed,
        notes=[*map(without_folders, plan.notes)],
        warnings=[*map(without_folders, plan.warnings + stages.warnings)],
        seconds=stages.seconds,
        fingerprint=asked.fingerprint(checkpoint.identity),
    )
    manifest = seal(folder, manifest)
    if plan.max_size is not None:
        check_size(manifest, plan.max_size)
    return manifest


def _compile_and_check(
    stages: Stages, plan: Plan, checkpoint: Checkpoint, corpus: Corpus, compiling: Compiling
) -> tuple[Verification | None, Quality | None]:
    checks = compiling.checks(checkpoint) if plan.verify else []
    reports = [measuring(stages, plan, checkpoint, compiling.quantized, corpus)] if plan.verify else []
    stages.finish([compiling.file, *checks, *reports])
    compiling.clean_up()
    if not plan.verify:
        return None, None
    verification = verification_of([check.result() for check in checks], plan)
    return verification, judge_quality(stages, plan, compiling.quantized, reports[0].result())


def _send_as_quantized(listener: Listener, event: Event) -> None:
    listener(replace(event, quantized=True) if isinstance(event, Progress) else event)


def quantize(plan: Plan, listener: Listener) -> list[Entry]:
    """Run only the stages that do not depend on the chip or the mode, and return their cache entries."""
    stages, plan = Stages(listener), _on_its_device(plan, listener)
    checkpoint = fetch_checkpoint(stages, plan)
    shared_work = find_sensitivities if plan.chooses_mix else finished_quantization
    shared_work(stages, plan, checkpoint, calibration_text(stages, plan, checkpoint))
    return stages.entries


def _on_its_device(plan: Plan, listener: Listener) -> Plan:
    return plan.model_copy(update={"device": resolve_device(plan.device, listener)})
