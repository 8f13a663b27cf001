"""What comes before any measuring or rounding: the rotation, and the check that the float model survives it."""

from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from qexport.events import Advance
from qexport.host.cache import Entry
from qexport.host.isolation import keep_freed_memory
from qexport.host.stages import Done, Stages
from qexport.models.sections import Decoder
from qexport.plan.plan import Plan
from qexport.quantize.checkpoint import Checkpoint
from qexport.quantize.quantizer import prepared_for_rounding
from qexport.quantize.rotation import fitted_rotation

ROTATION = "rotation.safetensors"


def prepare(stages: Stages, plan: Plan, checkpoint: Checkpoint) -> Path | None:
    """Returns the file of the fitted rotation, if there is one."""
    fits = plan.fits_rotation
    entry = stages.entry("prepared", checkpoint.identity, plan.context, plan.recipe_details.rotate, fits)
    work = partial(_prepare, plan, checkpoint, entry)
    pending = stages.pending("Prepare the float model", entry, Done, work, ROTATION if fits else None)
    if not pending.done:  # each later stage asks again, which should not show
        stages.finish([pending])
    return entry.folder / ROTATION if fits else None


def read_rotation(file: Path | None) -> Tensor | None:
    return load_file(file)["rotation"] if file else None


def _prepare(plan: Plan, checkpoint: Checkpoint, entry: Entry, advance: Advance) -> Done:
    keep_freed_memory()
    decoder, rotation = Decoder(checkpoint.float_model(), plan.context), None
    if plan.fits_rotation:
        rotation = fitted_rotation(decoder, advance)
        with entry.writing(ROTATION) as path:
            save_file({"rotation": rotation}, path)
    checkpoint.check(decoder, partial(prepared_for_rounding, decoder, recipe=plan.recipe_details, rotation=rotation))
    return Done()
