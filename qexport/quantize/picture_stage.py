"""The first half's work on pictures: the encoder, conversations to calibrate the decoder on, and their quality."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from qexport.bundle.manifest import QUANTIZED, QUANTIZED_ENCODER, PictureQuality
from qexport.checkpoints.processor import ImageProcessor
from qexport.checkpoints.reference import reference_model
from qexport.checkpoints.vision import PictureFormat, Vision
from qexport.data.picture_prompts import QUESTIONS, asking, marked_text, picture_token, prompt_ids
from qexport.data.pictures import PictureSet, choose_pictures, pixels_of, probe_picture, read_picture
from qexport.errors import QexportError
from qexport.events import Advance
from qexport.files.schema import Record
from qexport.host.cache import Entry
from qexport.host.isolation import keep_freed_memory
from qexport.host.stages import Pending, Stages
from qexport.inference.session import FloatSession
from qexport.models.picture_rows import PictureRows
from qexport.models.sections import Decoder
from qexport.models.tower import Tower
from qexport.plan.memory_needs import picture_report_bytes
from qexport.plan.plan import Plan
from qexport.quantize.checkpoint import Checkpoint
from qexport.quantize.encoder import folded_section, into_decoder, quantize_encoder
from qexport.quantize.quantizer import PictureWindows, prepared_for_rounding
from qexport.quantized.model import QuantizedModel
from qexport.quantized.prepared import OUTPUT
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify import samples
from qexport.verify.picture_check import check_picture_parity
from qexport.verify.picture_quality import compare_on_pictures

ROWS_FILE = "rows.safetensors"


class Conversations(Record):
    format: PictureFormat
    token: int
    about_pictures: list[list[int]]  # a prompt and the float model's answer, for each picture


class QuantizedEncoder(NamedTuple):
    entry: Entry
    pictures: PictureSet
    conversations: Conversations

    @property
    def file(self) -> Path:
        return self.entry.folder / QUANTIZED_ENCODER

    def windows(self, context: int) -> PictureWindows:
        """Each starts with a conversation, and is filled up with the next ones."""
        said, rows = self.conversations.about_pictures, load_file(self.entry.folder / ROWS_FILE)["rows"]
        windows, placed, turns, used = [], [], itertools.cycle(range(len(said))), 0
        while used < len(said):
            own: list[int] = []
            while sum(len(said[turn]) for turn in own) < context:
                own.append(next(turns))
            windows.append([token for turn in own for token in said[turn]][:context])
            placed.append(PictureRows.placed(windows[-1], self.conversations.token, rows[own].flatten(0, 1)))
            used += len(own)
        return PictureWindows(windows, placed, QuantizedModel(self.file).encoding("head", OUTPUT))


def quantized_encoder(stages: Stages, plan: Plan, checkpoint: Checkpoint) -> QuantizedEncoder:
    assert plan.images
    pictures, recipe = choose_pictures(Path(plan.images)), plan.recipe_details
    if pictures.identity != plan.picture_identity:
        raise QexportError(f"The pictures in {Path(plan.images).name} changed after the plan was made. Run it again.")
    details = max(8, recipe.weights.bits), recipe.kv_bits, recipe.rotate
    entry = stages.entry(
        "encoder", checkpoint.identity, plan.processor_identity, pictures.identity, details, plan.context
    )
    work = partial(_quantize, plan, checkpoint, pictures, entry)
    pending = stages.pending("Quantize the encoder", entry, Conversations, work, QUANTIZED_ENCODER)
    if not pending.done:  # each later stage asks again, which should not show
        stages.finish([pending])
    return QuantizedEncoder(entry, pictures, pending.result())


def _quantize(
    plan: Plan, checkpoint: Checkpoint, pictures: PictureSet, entry: Entry, advance: Advance
) -> Conversations:
    keep_freed_memory()
    vision, recipe, tokenizer = _vision(plan), plan.recipe_details, checkpoint.tokenizer()
    processor = ImageProcessor(checkpoint.local.folder(), vision)
    form, token = processor.format, picture_token(tokenizer, vision)
    # The held-out ones too, so that a damaged one costs no time.
    seen = [read_picture(file, form) for file in pictures.files][: len(pictures.calibration)]
    whole, text_model = checkpoint.whole_model()
    tower, decoder = Tower(whole, vision), Decoder(text_model, plan.context)
    check_picture_parity(
        tower,
        partial(folded_section, tower, recipe=recipe),
        decoder,
        partial(prepared_for_rounding, decoder, recipe=recipe),
        partial(reference_model, checkpoint.local, checkpoint.adapter),
        processor,
        tokenizer,
    )
    pixels = [torch.from_numpy(pixels_of(picture, form)) for picture in (*seen, probe_picture(form.side))]
    with entry.writing(QUANTIZED_ENCODER) as path:
        rows = torch.stack(quantize_encoder(tower, pixels, form, recipe, path, advance))
        checkpoint.check_unchanged()
    with entry.writing(ROWS_FILE) as path:
        save_file({"rows": rows}, path)
    unfolding = into_decoder(decoder.config, recipe, torch.eye(decoder.width)).inverse()
    said = _conversations(text_model, tokenizer, vision, rows @ unfolding, plan.context)
    return Conversations(format=form, token=token, about_pictures=said)


def _conversations(model: Any, tokenizer: Tokenizer, vision: Vision, rows: Tensor, context: int) -> list[list[int]]:
    questions = itertools.islice(itertools.cycle(QUESTIONS), len(rows))
    prompts = [prompt_ids(tokenizer, vision, marked_text(tokenizer, vision, asking(text))) for text in questions]
    token = picture_token(tokenizer, vision)
    placed = [PictureRows.placed(prompt, token, own) for prompt, own in zip(prompts, rows, strict=True)]
    step = samples.float_steps(FloatSession(model, context), prompts, placed)
    answers = samples.answers(step, prompts, [samples.CAPTION_TOKENS] * len(prompts), {token, *tokenizer.stop_tokens()})
    return [prompt + answer + tokenizer.stops_by_use()[:1] for prompt, answer in zip(prompts, answers, strict=True)]


def measuring_pictures(
    stages: Stages, plan: Plan, checkpoint: Checkpoint, quantized: Entry, encoder: QuantizedEncoder
) -> Pending[PictureQuality]:
    def work(advance: Advance) -> PictureQuality:
        keep_freed_memory()
        models = QuantizedModel(encoder.file), QuantizedModel(quantized.folder / QUANTIZED)
        whole, processor = checkpoint.whole_model()[0], ImageProcessor(checkpoint.local.folder(), _vision(plan))
        found = compare_on_pictures(
            whole, processor, *models, checkpoint.tokenizer(), encoder.pictures.held_out, advance
        )
        checkpoint.check_unchanged()
        return found

    entry, size = stages.entry("quality", quantized.key, encoder.entry.key), picture_report_bytes(plan.architecture)
    return stages.pending("Measure quality on pictures", entry, PictureQuality, work, memory=size, fills_gaps=True)


def _vision(plan: Plan) -> Vision:
    assert plan.architecture.vision
    return plan.architecture.vision
