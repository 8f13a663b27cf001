"""Calibration text as windows of tokens, and the text held out from it."""

import itertools
import math
from typing import Literal

from qexport.data.chat import render, template_warnings
from qexport.data.conversations import Conversation
from qexport.data.records import Calibration
from qexport.errors import InputError
from qexport.files.schema import Record
from qexport.tokenizer.tokenizer import Tokenizer

HELD_OUT_TOKENS = 16_384
HELD_OUT_SHARE = 8  # of a short text, one part in this many is held out
TURN_TOKENS = 128
INSTRUCTIONS = (
    "Continue this text:",
    "What comes next?",
    "Read the passage below and go on from there.",
    "Can you tell me more about this?",
)

Origin = Literal["file", "dataset", "task"]


class Corpus(Record):
    calibration: Calibration
    windows: list[list[int]]  # each as long as the context
    held_out: list[int] = []
    held_out_conversations: list[Conversation] = []
    warnings: list[str] = []


def corpus_from_conversations(
    conversations: list[Conversation], source: Origin, name: str, tokenizer: Tokenizer, wanted: int, context: int
) -> Corpus:
    """Each window starts with a conversation, as on the device, and is filled up with the next ones."""
    usable = len(conversations) - math.ceil(len(conversations) / HELD_OUT_SHARE)
    windows: list[list[int]] = []
    window: list[int] = []
    used = 0
    for number, conversation in enumerate(conversations[:usable], 1):
        window += render(tokenizer, conversation)
        if len(window) >= context:
            windows.append(window[:context])
            window, used = [], number
        if len(windows) == wanted // context:
            break
    if not windows:
        raise InputError(
            f"The calibration text {name} is too short: with one in {HELD_OUT_SHARE} held out, its conversations give "
            f"{len(window)} tokens, and the context needs {context}. Give more of them, or a shorter --context."
        )
    return Corpus(
        calibration=Calibration(source=source, name=name, tokens=len(windows) * context, chat_turns=True),
        windows=windows,
        held_out_conversations=conversations[used:],
        warnings=template_warnings(tokenizer, conversations),
    )


def corpus_from_text(text: str, source: Origin, name: str, tokenizer: Tokenizer, wanted: int, context: int) -> Corpus:
    tokens = tokenizer.first_tokens(text, wanted + HELD_OUT_TOKENS)
    count = min(wanted, len(tokens) - len(tokens) // HELD_OUT_SHARE) // context
    if not count:
        needed = context * HELD_OUT_SHARE // (HELD_OUT_SHARE - 1)
        raise InputError(
            f"The calibration text {name} is too short: it has {len(tokens)} tokens, and a context of {context} "
            f"needs {needed}. Give a longer text or a shorter --context."
        )
    windows = []
    for index in range(count):
        part = tokens[index * context : (index + 1) * context]
        # The template's special tokens set some of the widest ranges, so every second window is a chat.
        chat = _as_chat(part, tokenizer) if tokenizer.has_chat and index % 2 == 0 else tokenizer.prefix
        windows.append((chat + part)[:context])
    calibration = Calibration(source=source, name=name, tokens=count * context, chat_turns=tokenizer.has_chat)
    return Corpus(calibration=calibration, windows=windows, held_out=tokens[count * context :])


def _as_chat(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """A conversation in which the user quotes a passage and the assistant gives the next, longer one."""
    step = max(4, min(TURN_TOKENS, len(tokens) // 4))
    turns = []
    for start, instruction in zip(range(0, len(tokens), step), itertools.cycle(INSTRUCTIONS)):
        quote, answer = tokens[start : start + step // 4], tokens[start + step // 4 : start + step]
        turns += [f"{instruction}\n\n{tokenizer.decode(quote)}", tokenizer.decode(answer)]
    return tokenizer.encode(tokenizer.chat_text(*turns))
