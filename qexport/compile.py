"""The export pipeline, as the worker runs it: text, quantize, lower, verify, measure, bundle."""

import shutil
from pathlib import Path

from qexport import runner
from qexport.cache import Entry
from qexport.events import Listener
from qexport.manifest import (
    PROGRAM,
    QUANTIZED,
    ExportSettings,
    Manifest,
    ModelRecord,
    RunnerSetup,
)
from qexport.plan import Plan
from qexport.publishing import seal
from qexport.steps import Steps
from qexport.versions import library_versions


def export(plan: Plan, folder: Path, listener: Listener) -> Manifest:
    """Write a plan's bundle into `folder`."""
    steps = Steps(plan, listener)
    corpus = steps.calibration_text()
    quantized = steps.quantize(corpus)
    compiled, compilation = steps.lower(quantized)
    verification, quality = None, None
    if plan.verify:
        verification = steps.verify(quantized, compiled)
        quality = steps.measure(quantized, corpus)

    folder.mkdir(parents=True)
    version, template_matches, stop_tokens = steps.ship_tokenizer(folder)
    shutil.copyfile(compiled.folder / PROGRAM, folder / PROGRAM)
    shutil.copyfile(quantized.folder / QUANTIZED, folder / QUANTIZED)
    manifest = Manifest(
        versions=library_versions(),
        model=ModelRecord(
            **dict(plan.source), adapter=plan.adapter, weights_identity=steps.weights, architecture=plan.architecture
        ),
        settings=ExportSettings.model_validate(dict(plan)),
        recipe=plan.recipe_details,
        calibration=corpus.calibration,
        runner=RunnerSetup(
            decoder_model_version=version,
            eval_mode=runner.EVAL_MODES[plan.mode],
            oldest_runner=runner.OLDEST_RUNNER[plan.mask_rank],
            stop_tokens=stop_tokens,
            template_matches=template_matches,
        ),
        compilation=compilation,
        verification=verification,
        quality=quality,
        warnings=steps.warnings,
        seconds=steps.seconds,
        fingerprint=plan.fingerprint(steps.weights),
    )
    return seal(folder, manifest)


def quantize(plan: Plan, listener: Listener) -> list[Entry]:
    """Run only the stages that do not depend on the chip or the mode, and return their cache entries."""
    steps = Steps(plan, listener)
    steps.quantize(steps.calibration_text())
    return steps.entries
