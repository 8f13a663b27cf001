"""How a bundle is asked for an answer, and what comes back."""

import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from qexport.data.conversations import Conversation
from qexport.data.preamble import Preamble, typed_text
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


def request_of(
    prompt: str | None, messages: Messages | None, chat: bool, given: Preamble, stored: Preamble
) -> str | Conversation:
    """A prompt alone stays a text, which a model without a chat template also takes."""
    if prompt is None and messages is None:
        raise InputError("There is nothing to answer. Give --prompt TEXT or --messages FILE.")
    if not chat and (messages is not None or given.parts):
        raise InputError("--system, --tools and --messages need the chat template. Drop them, or drop --no-chat.")
    if prompt is not None and messages is None and not (chat and given.over(stored).parts):
        return typed_text(prompt)
    history = history_of(messages, given, stored)
    turns = history.messages + ([] if prompt is None else [{"role": "user", "content": typed_text(prompt)}])
    if not turns or turns[-1]["role"] not in ("user", "tool"):
        raise InputError(
            "The messages end with no turn of the user or a tool, so there is nothing to answer. Add --prompt."
        )
    return history.with_messages(turns)


def history_of(messages: Messages | None, given: Preamble, stored: Preamble) -> Conversation:
    """The messages' own system prompt and tools come before those that the bundle has `stored`."""
    if isinstance(messages, str | os.PathLike):
        history: Conversation | str = read_conversation(user_path(messages))
    elif messages:
        history = read_row(messages if isinstance(messages, Mapping) else list(messages), "`messages`")
    else:
        history = Conversation(messages=[])
    if isinstance(history, str):
        raise InputError("`messages` is empty, or a row of text. Give a list of messages.")
    if given.system and history.messages and history.messages[0]["role"] == "system":
        raise InputError("The messages have a system prompt already. Remove it there, or drop --system.")
    if given.tools and history.tools:
        raise InputError("The messages have tools already. Remove them there, or drop --tools.")
    return given.over(stored).applied(history)
