"""Conversations as chat templates read them, and the messages, tools and calls that they are made of.

The data may be private, and errors reach logs and summaries. So an error names a column and never quotes a value, and
it hides a library's exception, which might.
"""

import ast
import json
import math
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from qexport.files.schema import Record

Message = dict[str, Any]

MAX_DEPTH = 64
TOO_DEEP = f"is nested too deeply: more than {MAX_DEPTH} levels. Flatten or remove it."
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation", "function_response", "tool_response"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # the content of such a message is the call
LOSS_KEYS = ("weight", "loss", "train")  # 0 or false keeps a turn out of the loss
MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video")


class Conversation(Record):
    messages: list[Message]
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    place: str = ""  # its row and file, for errors; no part of its content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and dict(self) | {"place": other.place} == dict(other)

    def content(self) -> str:
        return self.model_dump_json(exclude={"place"})

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return self.model_copy(update={"messages": messages})

    def before(self, turn: int) -> "Conversation":
        return self.with_messages(self.messages[:turn])

    @property
    def scored_turns(self) -> list[int]:
        """The assistant's turns that have weight and follow something: no template renders an empty prompt."""
        turns = enumerate(self.messages)
        return [turn for turn, item in turns if turn and item["role"] == "assistant" and item.get("weight") != 0]


class ShapeError(ValueError):
    """What is wrong with a row. Its reader adds where the row is."""


def column_name(name: object) -> str:
    return str(name).strip().lower()


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and not {"role", "from"}.isdisjoint(map(column_name, value))


def is_missing(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def filled(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {column_name(name): value for name, value in fields.items() if not is_missing(value)}


def check_depth(value: object, levels: int = MAX_DEPTH) -> None:
    if isinstance(value, Mapping | list | tuple):
        if not levels:
            raise ShapeError(TOO_DEEP)
        for item in value.values() if isinstance(value, Mapping) else value:
            check_depth(item, levels - 1)


def messages_of(value: object, column: str) -> list[Message]:
    items = enumerate(_objects(value, f"`{column}`"), 1)
    return [_message(item, f"message {number} of `{column}`") for number, item in items]


def tools_of(value: object, column: str) -> list[dict[str, Any]]:
    return [_function(tool) for tool in _objects(value, f"`{column}`")]


def text_of(value: object, where: str) -> str:
    if isinstance(value, str | int | float) and not is_missing(value):
        return str(value)
    parts = value if isinstance(value, list) else [value]
    texts = [_text_of_part(part) for part in parts]
    if not all(isinstance(text, str | int | float) and not is_missing(text) for text in texts):
        raise ShapeError(f"has content that is not text in {where}. Remove it; only text can be exported.")
    return "".join(map(str, texts))


def object_of(value: object, where: str) -> dict[str, Any]:
    item = parsed(value, where)
    if not isinstance(item, Mapping):
        raise ShapeError(f"has a {type(item).__name__} in {where}, where an object belongs. Mend or remove the row.")
    return dict(item)


def parsed(value: object, where: str) -> object:
    """Tables keep nested values as strings: of JSON, or of Python if pandas wrote them."""
    if not isinstance(value, str):
        return value
    try:
        value = from_json(value)
    except ValueError:
        try:
            # In a NumPy array, a line break stands for the comma. Those inside a string are escaped.
            value = ast.literal_eval(value.strip().replace("}\n {", "}, {"))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise ShapeError(
                f"has a value in {where} that is not JSON of at most {MAX_DEPTH} levels. Write it with json.dumps."
            ) from None
    check_depth(value)
    return value


def _message(item: Mapping[str, Any], where: str) -> Message:
    fields = filled(item)
    written = column_name(fields.pop("role", None) or fields.pop("from", None))
    if written not in ROLES:
        raise ShapeError(f"has an unknown role in {where}. Use system, user, assistant or tool as its `role`.")
    role, content = ROLES[written], fields.pop("content", fields.pop("value", None))
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if written in CALLING_ROLES:
        content, calls = None, content
    if content is None and not calls:
        raise ShapeError(f"has no `content` in {where}: it is absent, null or NaN. Give it one, or remove the row.")
    if role == "tool" and _is_structured_result(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message: Message = {"role": role, "content": "" if content is None else text_of(content, where)}
    if calls:
        message["tool_calls"] = [_tool_call(call, where) for call in _objects(calls, f"the calls of {where}")]
    if 0 in [fields.pop(key, 1) for key in LOSS_KEYS]:
        message["weight"] = 0
    return message | fields


def _text_of_part(part: object) -> object:
    if not isinstance(part, Mapping):
        return None
    return part.get("text", part.get("value") if part.get("type") == "text" else None)


def _is_structured_result(content: object) -> bool:
    """Whether a tool gave data, and not text or the parts of a message."""

    def is_part(item: object) -> bool:
        kinds = ("text", "input_text", "output_text", *MEDIA_PARTS)
        return isinstance(item, Mapping) and (item.get("type") in kinds or set(item) == {"text"})

    if isinstance(content, list):
        return not any(map(is_part, content))
    return isinstance(content, Mapping)


def _function(item: dict[str, Any]) -> dict[str, Any]:
    """A tool, or a call of one, in its wrapper."""
    return item if "function" in item else {"type": "function", "function": item}


def _tool_call(item: dict[str, Any], where: str) -> dict[str, Any]:
    call = _function(item)
    function = object_of(call["function"], f"a call of {where}")
    # OpenAI's format keeps the arguments as a string of JSON, which most templates would quote a second time.
    arguments = object_of(function.get("arguments") or {}, f"the arguments of {where}")
    return call | {"function": function | {"arguments": arguments}}


def _objects(value: object, where: str) -> list[dict[str, Any]]:
    items = parsed(value, where)
    return [object_of(item, where) for item in (items if isinstance(items, list) else [items])]
