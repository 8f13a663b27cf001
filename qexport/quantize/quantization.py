"""From the float model to integers and encodings, whatever the chip and the mode."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from qexport.bundle.manifest import QUANTIZED
from qexport.data.calibration import Corpus
from qexport.events import QUANTIZE, Advance, Progress
from qexport.host.cache import Entry
from qexport.host.isolation import keep_freed_memory
from qexport.host.stages import Stages
from qexport.models.sections import Decoder
from qexport.models.wiring import layer_index
from qexport.plan.plan import Plan
from qexport.quantize.checkpoint import Checkpoint
from qexport.quantize.picture_stage import QuantizedEncoder, quantized_encoder
from qexport.quantize.preparation import prepare, read_rotation
from qexport.quantize.quantizer import quantize_model
from qexport.quantized.model import read_header


def finished_quantization(stages: Stages, plan: Plan, checkpoint: Checkpoint, corpus: Corpus) -> Entry:
    encoder = quantized_encoder(stages, plan, checkpoint) if plan.images else None
    identity = plan.quantization_identity(checkpoint.identity)
    rounded = stages.entry("quantized", identity, corpus.windows, encoder and encoder.entry.key)
    with rounded.lock:
        if rounded.has(QUANTIZED):
            stages.listener(Progress(QUANTIZE, finished=True, cached=True))
        else:
            work = partial(_quantize, plan, checkpoint, corpus, prepare(stages, plan, checkpoint), encoder, rounded)
            stages.run(QUANTIZE, work, plan.device)
    return rounded


def _quantize(
    plan: Plan,
    checkpoint: Checkpoint,
    corpus: Corpus,
    rotation: Path | None,
    encoder: QuantizedEncoder | None,
    entry: Entry,
    advance: Advance,
) -> None:
    keep_freed_memory()
    quantize_model(
        Decoder(checkpoint.float_model(), plan.context),
        corpus.windows,
        plan.recipe_details,
        entry,
        advance,
        plan.device,
        checkpoint.check_unchanged,
        encoder.windows(plan.context) if encoder else None,
        read_rotation(rotation),
    )


def widened_projections(plan: Plan, quantized: Entry) -> list[str]:
    """A warning, if some have more bits than the recipe gives them."""
    places = defaultdict(list)
    for section, header in read_header(quantized.folder / QUANTIZED).sections.items():
        if (layer := layer_index(section)) is not None:
            for role, bits in ((name.split(".")[-1], bits) for name, bits in header.bits.items()):
                wanted = plan.recipe_details.format_of(role, layer, plan.architecture.layers)
                if (wanted.bits, wanted.block, bits) == (4, None, 8) and not role.startswith("rotate_"):
                    places[role].append(str(layer))
    names = "; ".join(f"{role} in layer {', '.join(layers)}" for role, layers in places.items())
    reason = "their inputs span such a range that the HTP's sums would be too coarse with 4 bits per channel"
    return [f"These projections have 8 bits, since {reason}: {names}."] if places else []
