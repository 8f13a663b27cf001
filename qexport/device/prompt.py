"""The user's prompt: checked against a bundle, and kept out of the logs."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from qexport.bundle.stored import StoredBundle
from qexport.data.pictures import pixels_of, read_picture
from qexport.data.preamble import Preamble
from qexport.errors import InputError
from qexport.runners.invocation import Invocation, Request

LEFT_OUT = "[left out]"
TELLING_CHARACTERS = 12  # so many in a row are no coincidence


def invocation_for(
    bundle: StoredBundle, prompt: str, preamble: Preamble, temperature: float, pictures: Sequence[Path] = ()
) -> Invocation:
    manifest, settings = bundle.manifest, bundle.manifest.settings
    if pictures:
        bundle.require_encoder()
    settings.runner.check_preamble(preamble.parts)
    most = settings.runner.max_temperature
    if not 0 <= temperature <= most:
        raise InputError(f"The temperature {temperature} is not from 0 to {most}. Try 0.8, or 0 for greedy.")
    if not prompt.strip() or re.search("[\ud800-\udfff]", prompt):
        raise InputError(f"The prompt {prompt[:80]!r} is empty or not UTF-8. Give some text with --prompt.")
    from qexport.data.chat import render_text
    from qexport.data.picture_prompts import asking, marked_text, prompt_ids, with_marks
    from qexport.tokenizer.tokenizer import Tokenizer  # transformers is slow to import

    tokenizer, vision, raw = Tokenizer(bundle.path), manifest.model.architecture.vision, []
    if vision and manifest.pictures:
        form, prompt = manifest.pictures.format, with_marks(prompt, len(pictures))
        raw = [pixels_of(read_picture(file, form), form).tobytes() for file in pictures]
        ids = prompt_ids(tokenizer, vision, text := marked_text(tokenizer, vision, asking(prompt, len(pictures))))
    elif preamble.parts:
        ids = tokenizer.encode(text := render_text(tokenizer, preamble.asking(prompt), open_turn=True))
    else:
        text, ids = tokenizer.prompt_text(prompt), tokenizer.prompt(prompt)
    if len(ids) > (longest := settings.longest_runner_prompt):
        raise InputError(
            f"The prompt has {len(ids)} tokens with its template, and this bundle takes {longest}. "
            "Shorten it, or export with a longer --context."
        )
    request = Request(
        bundle.path,
        manifest.tokenizer_files,
        settings,
        manifest.runner,
        tokenizer,
        text,
        ids,
        temperature,
        prompt,
        vision,
        raw,
    )
    return settings.runner.invocation(request)


def without_prompt(log: str, prompt: str) -> str:
    """A log may quote a prompt line by line, cut it short, or have it composed, so parts of it go too."""
    lines = [line.strip() for text in (prompt, unicodedata.normalize("NFC", prompt)) for line in text.splitlines()]
    width = TELLING_CHARACTERS
    pieces = {line[start : start + width] for line in lines for start in range(len(line) - width + 1)}
    spans = [(start, start + width) for start in range(len(log)) if log[start : start + width] in pieces]
    for short in {line for line in lines if 0 < len(line) < width}:  # as a whole word, or "a" would take every a
        spans += [found.span() for found in re.finditer(rf"(?<![A-Za-z]){re.escape(short)}(?![A-Za-z])", log)]
    parts, position = list[str](), 0
    for start, end in sorted(spans):
        if start > position or not parts:
            parts += [log[position:start], LEFT_OUT]
        position = max(position, end)
    return "".join([*parts, log[position:]])
