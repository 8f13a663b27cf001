"""Compares the way of a picture through qexport's float sections with transformers' processor and whole model."""

from collections.abc import Callable
from typing import Any

import torch

from qexport.checkpoints.processor import ImageProcessor
from qexport.data.picture_prompts import QUESTIONS, asking, marked_text, picture_token, prompt_ids
from qexport.data.pictures import pixels_of, probe_picture
from qexport.errors import GateError, InputError
from qexport.models.picture_rows import PictureRows
from qexport.models.sections import Decoder
from qexport.models.tower import Tower
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify.float_check import TOLERANCE, logits_of_sections


@torch.no_grad()
def check_picture_parity(
    tower: Tower,
    tower_section: Callable[[str], Any],
    decoder: Decoder,
    decoder_section: Callable[..., Any],
    reference: Callable[[], Any],
    processor: ImageProcessor,
    tokenizer: Tokenizer,
) -> float:
    """Returns the worst error of the logits at any position of a prompt with a picture."""
    vision, picture = tower.vision, probe_picture(tower.vision.side)
    tokens = prompt_ids(tokenizer, vision, marked_text(tokenizer, vision, asking(QUESTIONS[0])))
    if len(tokens) >= decoder.context:
        raise InputError(f"A prompt with a picture has {len(tokens)} tokens. Use a longer --context.", key="context")
    try:
        expected = reference()(input_ids=torch.tensor([tokens]), **processor([picture])).logits
    except (ValueError, RuntimeError) as error:
        raise GateError(f"The model refuses a picture of {vision.rows} rows in its own template: {error}") from error

    states = torch.from_numpy(pixels_of(picture, processor.format))
    for name in tower.wiring.sections:
        (states,) = tower_section(name)(states)
    rows, positions = PictureRows.placed(tokens, picture_token(tokenizer, vision), states[0]), torch.arange(len(tokens))
    logits = logits_of_sections(decoder, decoder_section, torch.tensor([tokens]), positions, positions, rows)
    errors = ((logits - expected).norm(dim=-1) / expected.norm(dim=-1))[0]
    if not errors.max() <= TOLERANCE:
        position = int(errors.argmax())
        raise GateError(
            f"With a picture, the wrapped float model differs from the original by {errors.max():.2%} at position "
            f"{position}. qexport does not reproduce this {vision.model_type!r} model's encoder; drop --images.",
            figures={"error": float(errors.max()), "allowed": TOLERANCE, "position": position},
        )
    return float(errors.max())
