"""The model-written text that qexport carries, for when WikiText cannot be downloaded."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from qexport.bundle.manifest import Calibration
from qexport.files.yamlfile import read_table
from qexport.models.tokenizer import Tokenizer
from qexport.quantize.text import Corpus

NAME = "the model-written text that qexport carries"
HELD_OUT_EVERY = 6
MOST_TURNS = 2  # of the user, in one conversation


def packaged_corpus(tokenizer: Tokenizer, wanted: int, context: int, reason: str) -> Corpus:
    """Every second window has requests with their answers, in the chat template. The others have answers alone."""
    pieces = list(read_table(Path(__file__).with_name("packaged.yaml")).items())
    held_out = pieces[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    usable = [piece for piece in pieces if piece not in held_out]
    # A window that is longer than the whole text repeats it.
    windows = list(itertools.islice(_windows(iter(usable), tokenizer, context), wanted // context))
    windows = windows or [next(_windows(itertools.cycle(usable), tokenizer, context))]
    calibration = Calibration(
        source="sampled",
        name=NAME,
        tokens=len(windows) * context,
        chat_turns=tokenizer.has_chat,
        fallback_reason=reason,
    )
    return Corpus(
        calibration=calibration, windows=windows, held_out=tokenizer.encode("\n".join(text for _, text in held_out))
    )


def _windows(pieces: Iterator[tuple[str, str]], tokenizer: Tokenizer, context: int) -> Iterator[list[int]]:
    """What does not fit a window goes on in the next plain one."""
    plain: list[int] = []
    for as_chat in itertools.cycle((tokenizer.has_chat, False)):
        window = [] if as_chat else tokenizer.prefix + plain
        while len(window) < context:
            turns = [turn for piece in itertools.islice(pieces, MOST_TURNS if as_chat else 1) for turn in piece]
            if not turns:
                return
            window += tokenizer.encode(tokenizer.chat_text(*turns) if as_chat else f"{turns[1]}\n")
        plain = (plain if as_chat else []) + window[context:]
        yield window[:context]
