"""The default recipe and `auto`: measure the model, choose a mix, and choose again if the result misses its aim."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from qexport.bundle.manifest import QUANTIZED, ChosenMix
from qexport.data.calibration import Corpus
from qexport.events import Advance, Notice
from qexport.host.cache import Entry
from qexport.host.isolation import keep_freed_memory
from qexport.host.snapshots import Snapshots
from qexport.host.stages import Stages
from qexport.models.sections import Decoder
from qexport.plan.plan import Plan
from qexport.plan.stand_in import with_mix
from qexport.quantize.checkpoint import Checkpoint
from qexport.quantize.measurement import measuring
from qexport.quantize.mix import Mix, MixChooser, Sensitivities
from qexport.quantize.preparation import prepare, read_rotation
from qexport.quantize.quantization import finished_quantization
from qexport.quantize.sensitivity import measure_sensitivities

ATTEMPTS = 5
# A miss costs another rounding, so each attempt aims at these shares of the limits.
KL_SHARE, SIZE_SHARE = 0.9, 0.998

FileBytes = Callable[[Plan, Path], int]  # compiles a quantized model, and returns the file's size


def find_sensitivities(stages: Stages, plan: Plan, checkpoint: Checkpoint, corpus: Corpus) -> Sensitivities:
    entry = stages.entry("sensitivities", checkpoint.identity, plan.text_identity(), plan.device, corpus.windows)
    work = partial(_measure, plan, checkpoint, corpus, prepare(stages, plan, checkpoint), entry)
    return stages.result_of(stages.pending("Measure sensitivities", entry, Sensitivities, work, device=plan.device))


def _measure(
    plan: Plan, checkpoint: Checkpoint, corpus: Corpus, rotation: Path | None, entry: Entry, advance: Advance
) -> Sensitivities:
    keep_freed_memory()
    decoder, recipe = Decoder(checkpoint.float_model(), plan.context), plan.recipe_details
    snapshots = Snapshots(entry, checkpoint.check_unchanged)
    found = measure_sensitivities(
        decoder, corpus.windows, recipe, advance, plan.device, read_rotation(rotation), snapshots
    )
    checkpoint.check_unchanged()
    snapshots.discard()
    return found


def choose_mix(
    stages: Stages,
    plan: Plan,
    checkpoint: Checkpoint,
    corpus: Corpus,
    tokenizer_bytes: int = 0,
    real_bytes: FileBytes | None = None,
) -> tuple[Plan, ChosenMix]:
    """The plan with its recipe. What was tried is in the cache, and the export's own gates have the last word."""
    sensitivities = find_sensitivities(stages, plan, checkpoint, corpus)
    chooser = MixChooser(plan.architecture, plan.only_target(), plan.recipe_details, sensitivities)

    def file_bytes(mix: Mix) -> tuple[float, float]:
        trial = with_mix(plan, mix.recipe)
        if real_bytes is None:
            return trial.estimates.file_bytes, trial.estimates.file_bytes
        quantized = finished_quantization(stages, trial, checkpoint, corpus)
        return trial.estimates.file_bytes, real_bytes(trial, quantized.folder / QUANTIZED)

    def kl(mix: Mix) -> tuple[float, float]:
        if not plan.verify:
            stages.warnings.append("With --no-verify the mix's KL is only predicted, so --max-kl may be missed.")
            return mix.predicted_kl, 0.0
        trial = with_mix(plan, mix.recipe)
        quantized = finished_quantization(stages, trial, checkpoint, corpus)
        return mix.predicted_kl, stages.result_of(measuring(stages, trial, checkpoint, quantized, corpus)).quality.kl

    room = plan.max_size and plan.max_size - tokenizer_bytes
    balanced = stages.aside("mix", partial(chooser.balanced, plan.recipe_details)) if plan.aim == "balance" else None
    if balanced and (room is None or file_bytes(balanced)[1] <= room):
        mix, aim = balanced, "the closest to float for its size and speed"
    elif room is None:
        mix = _settle(stages, chooser.fastest_within, kl, plan.max_kl, KL_SHARE)
        aim = f"the fastest under a KL of {plan.max_kl:g}"
    else:
        mix = _settle(stages, chooser.closest_within, file_bytes, room, SIZE_SHARE)
        aim = f"the closest to float in {plan.max_size:,} bytes"
    return with_mix(plan, mix.recipe), ChosenMix(aim=aim, predicted_kl=mix.predicted_kl)


def _settle(
    stages: Stages,
    choose: Callable[[float], Mix],
    predicted_and_real: Callable[[Mix], tuple[float, float]],
    limit: float,
    share: float,
) -> Mix:
    aim, tried = limit * share, list[Mix]()
    while len(tried) < ATTEMPTS:
        mix = stages.run("Choose the mix", partial(_choose, choose, aim))
        if mix in tried:  # there is nothing smaller, or closer
            break
        tried.append(mix)
        predicted, real = predicted_and_real(mix)
        if real <= limit:
            break
        stages.listener(Notice(f"That mix is {real / limit - 1:.1%} over its limit."))
        # A small model's file follows its prediction only in part. Each miss doubles the step.
        aim = predicted * (limit * share / real) ** 2 ** (len(tried) - 1)
    return tried[-1]


def _choose(choose: Callable[[float], Mix], aim: float, advance: Advance) -> Mix:
    return choose(aim)
