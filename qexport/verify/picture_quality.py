"""What quantization costs the answers about pictures, against transformers' processor and whole model."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qexport.bundle.manifest import PictureQuality
from qexport.checkpoints.processor import ImageProcessor
from qexport.data.picture_prompts import QUESTIONS, asking, marked_text, picture_token, prompt_ids
from qexport.data.pictures import pixels_of, read_picture
from qexport.errors import GateError
from qexport.events import Advance
from qexport.host.threads import in_threads
from qexport.models.picture_rows import PictureRows
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Simulation
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify.samples import CAPTION_TOKENS

AT_ONCE = 4  # pictures


@torch.no_grad()
def compare_on_pictures(
    whole: Any,
    processor: ImageProcessor,
    encoder: QuantizedModel,
    decoder: QuantizedModel,
    tokenizer: Tokenizer,
    files: list[Path],
    advance: Advance,
) -> PictureQuality:
    """The float model answers a question about each picture, and the simulation reads that answer."""
    vision, form, stops = processor.vision, processor.format, tokenizer.stop_tokens()
    seeing, simulation, token = Simulation(encoder), Simulation(decoder), picture_token(tokenizer, vision)
    head, scores = simulation.section("head"), list[Tensor]()
    for first, question in zip(range(0, len(files), AT_ONCE), itertools.cycle(QUESTIONS)):
        advance(first, len(files))
        pictures = [read_picture(file, form) for file in files[first : first + AT_ONCE]]
        prompt = prompt_ids(tokenizer, vision, marked_text(tokenizer, vision, asking(question)))
        length = min(CAPTION_TOKENS, decoder.wiring.context - len(prompt))
        answers = _float_answers(whole, prompt, [processor([own])["pixel_values"] for own in pictures], length, stops)
        rows = seeing.see([torch.from_numpy(pixels_of(picture, form)) for picture in pictures])
        sequences = [prompt + answer[:-1] for answer, _ in answers]
        read = simulation.read(sequences, pictures=[PictureRows.placed(prompt, token, own) for own in rows])
        for (_, exact), wires in zip(answers, read, strict=True):
            (states,) = wires.values()
            actual = head(states[:, len(prompt) - 1 :])[0][0].log_softmax(-1)
            kl, agrees = ((exact - actual) * exact.exp()).sum(-1), exact.argmax(-1) == actual.argmax(-1)
            scores.append(torch.stack([kl, agrees], 1))
    kl, agreement = torch.cat(scores).double().mean(0).tolist()
    return PictureQuality(pictures=len(files), tokens=sum(map(len, scores)), kl=kl, top1_agreement=agreement)


def _float_answers(
    whole: Any, prompt: list[int], pixels: list[Tensor], length: int, stops: list[int]
) -> list[tuple[list[int], Tensor]]:
    """Each greedy answer with its stop token, and the log-probabilities at each of its tokens."""
    # A picture at a time, since a batch of them would hold all their attention scores at once.
    firsts = in_threads(lambda own: whole.get_image_features(own, return_dict=True).pooler_output, pixels)
    tokens = torch.tensor([prompt] * len(pixels))
    embedded = whole.get_input_embeddings()(tokens)
    embedded[tokens == whole.config.image_token_id] = torch.cat([rows for own in firsts for rows in own])
    result, steps = whole(inputs_embeds=embedded, use_cache=True, logits_to_keep=1), []
    while True:
        steps.append(result.logits[:, -1].log_softmax(-1))
        written = torch.stack(steps, 1).argmax(-1)
        ended = torch.isin(written, torch.tensor(stops))
        if len(steps) == length or ended.any(1).all():
            break
        result = whole(inputs_embeds=whole.get_input_embeddings()(written[:, -1:]), cache=result.cache, use_cache=True)
    counts = ((ended.cumsum(1) - ended.int()) == 0).sum(1).tolist()
    return [(own[:n].tolist(), rows[:n]) for own, rows, n in zip(written, torch.stack(steps, 1), counts, strict=True)]


def judge_pictures(quality: PictureQuality, max_kl: float) -> None:
    if not quality.kl <= max_kl:
        raise GateError(
            f"The quantized model is too far from float: its KL on answers about {quality.pictures} pictures is "
            f"{quality.kl:.3g}, and --max-kl is {max_kl:g}. Nothing was written. Try --recipe 16a8w.",
            figures={"max_kl": max_kl, **quality.model_dump()},
        )
