"""The model-written text that qexport carries, for when WikiText cannot be downloaded."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from qexport.data.calibration import Corpus
from qexport.data.records import Calibration
from qexport.files.yamlfile import read_table
from qexport.tokenizer.tokenizer import Tokenizer

NAME = "the model-written text that qexport carries"
HELD_OUT_EVERY = 6
MOST_TURNS = 2  # of the user, in one conversation


def corpus_for(tokenizer: Tokenizer, wanted: int, context: int, reason: str) -> Corpus:
    """Every second window has requests with their answers, in the chat template. The others have answers alone."""
    pieces = list(read_table(Path(__file__).with_name("builtin_corpus.yaml")).items())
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
    """What does not fit its window goes on in the plain ones."""
    left: list[int] = []
    for as_chat in itertools.cycle((tokenizer.has_chat, False)):
        window: list[int] = []
        while as_chat and len(window) < context and (some := list(itertools.islice(pieces, MOST_TURNS))):
            window += tokenizer.encode(tokenizer.chat_text(*itertools.chain(*some)))
        if len(window) < context:
            window, left = (window or tokenizer.prefix) + left, []
        while len(window) < context and (piece := next(pieces, None)):
            window += tokenizer.encode(f"{piece[1]}\n")
        if len(window) < context:
            return
        left += window[context:]
        yield window[:context]
