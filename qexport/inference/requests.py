"""How a bundle is asked for an answer, and what comes back."""

import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from qexport.data.conversations import Conversation
from qexport.data.reading import read_conversation
from qexport.data.row_shapes import read_row
from qexport.errors import InputError
from qexport.files.paths import user_path
from qexport.files.schema import Record, Settings, problems

# A file, a list of messages, or a row with `messages` and `tools`.
Messages = str | os.PathLike[str] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
StopReason = Literal["stop_token", "max_tokens", "context"]
RUNNER_TOP_P = 0.9


class Decoding(Settings):
    max_tokens: int = Field(ge=0)
    temperature: float = Field(ge=0)
    top_p: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**63)

    @classmethod
    def checked(cls, seed: int | None, **settings: Any) -> Self:
        try:
            return cls(seed=secrets.randbits(32) if seed is None else seed, **settings)
        except ValidationError as error:
            raise InputError("\n".join(text for _, text in problems(error))) from error


class Generation(Record):
    text: str  # with every special token but the one that stopped it
    ids: list[int]  # of that text
    prompt_ids: list[int]
    stop_reason: StopReason
    stop_id: int | None
    seed: int | None  # gives this answer again; None for a greedy one


def request_of(prompt: str | None, system: str | None, messages: Messages | None, chat: bool) -> str | Conversation:
    """A prompt alone stays a text, which a model without a chat template also takes."""
    if prompt is not None and system is None and messages is None:
        return typed_text(prompt)
    if prompt is None and messages is None:
        raise InputError("There is nothing to answer. Give --prompt TEXT or --messages FILE.")
    if not chat:
        raise InputError("--system and --messages need the chat template. Drop them, or drop --no-chat.")
    history = history_of(system, messages)
    turns = history.messages + ([] if prompt is None else [{"role": "user", "content": typed_text(prompt)}])
    if not turns or turns[-1]["role"] not in ("user", "tool"):
        raise InputError(
            "The messages end with no turn of the user or a tool, so there is nothing to answer. Add --prompt."
        )
    return history.with_messages(turns)


def history_of(system: str | None, messages: Messages | None) -> Conversation:
    if isinstance(messages, str | os.PathLike):
        history: Conversation | str = read_conversation(user_path(messages))
    elif messages:
        history = read_row(messages if isinstance(messages, Mapping) else list(messages), "`messages`")
    else:
        history = Conversation(messages=[])
    if isinstance(history, str):
        raise InputError("`messages` is empty, or a row of text. Give a list of messages.")
    if system is None:
        return history
    if history.messages and history.messages[0]["role"] == "system":
        raise InputError("The messages have a system prompt already. Remove it there, or drop --system.")
    first = {"role": "system", "content": typed_text(system)}
    return history.with_messages([first, *history.messages])


def typed_text(text: str) -> str:
    """Python hands on the bytes of a terminal in another encoding as surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not UTF-8 at character {error.start + 1}. Set the terminal's encoding to UTF-8."
        ) from None
    return text
