"""The shapes in which people keep rows of data, each brought to a conversation or a text."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic_core import to_json

from qexport.data.conversations import (
    ROLES,
    Conversation,
    Message,
    ShapeError,
    check_depth,
    column_name,
    filled,
    messages_of,
    object_of,
    parsed,
    text_of,
    tools_of,
)
from qexport.errors import InputError

Shape = tuple[str, ...]

MESSAGES = ("messages", "conversations", "conversation")
REQUESTS = ("prompt", "instruction", "question", "query", "problem", "input")
ANSWERS = ("completion", "chosen", "output", "response", "answer", "solution")
# The columns that a row must fill. The first shape that fits is used.
SHAPES: tuple[Shape, ...] = (
    *((name,) for name in MESSAGES),
    ("prompt", "completion"),
    ("text",),
    *itertools.product(REQUESTS, ANSWERS),
    ("chosen",),
)
SHAPES_IN_WORDS = (
    "`messages`, `conversations` (ShareGPT), `prompt` and `completion` or `chosen`, `instruction` and `output`, "
    "`question` and `answer`, or `text`"
)
SYSTEM_PROMPTS, TOOLS, CONTEXTS = ("system", "system_prompt"), ("tools", "functions"), ("input", "context")
CONTENT_COLUMNS = frozenset(itertools.chain(*SHAPES))
COLUMNS = CONTENT_COLUMNS | {*SYSTEM_PROMPTS, *TOOLS, *CONTEXTS, "history", "label", "kto_tag", "chat_template_kwargs"}

ROLE_KEY = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join(ROLES)})["']""", re.IGNORECASE)
CONTENT_KEY = re.compile(r"""["'](?:content|value|tool_calls)["']\s*:""", re.IGNORECASE)


def shape_of(columns: Collection[str]) -> Shape | None:
    return next((shape for shape in SHAPES if all(name in columns for name in shape)), None)


def used_columns(names: Iterable[str], where: str) -> list[str]:
    """Those of a table's columns that are read."""
    names = list(names)
    used = [name for name in names if column_name(name) in COLUMNS]
    known = [column_name(name) for name in used]
    if not shape_of(known):
        raise InputError(f"{where} {_unknown_shape(names)}")
    if len(set(known)) < len(known):
        raise InputError(f"{where} names the column {max(known, key=known.count)!r} twice. Remove one.")
    return used


def read_row(row: object, where: str) -> Conversation | str:
    """A conversation, or a text. That is empty for a row that is to be passed over."""
    try:
        document = _document(row, where)
        to_json(document)  # the bytes of an image would fail only in the tokenizer
    except ShapeError as error:
        raise InputError(f"{where} {error}") from None
    except (ValueError, TypeError):
        raise InputError(f"{where} holds a value that is not text. Mend or remove the row.") from None
    return document


def _document(row: object, where: str) -> Conversation | str:
    if row is None or isinstance(row, str):
        return row or ""
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise ShapeError(f"is a single {type(row).__name__}, and not a row. Give rows with {SHAPES_IN_WORDS}.")
    cells = {name: value for name, value in filled(row).items() if name in COLUMNS}
    check_depth(cells)
    content = {name for name in CONTENT_COLUMNS & cells.keys() if not _is_blank(cells[name])}
    shape = shape_of(content) or shape_of([column_name(name) for name in row])
    if not filled(row) or (shape and content.isdisjoint(shape)):
        return ""
    if shape is None:
        raise ShapeError(_unknown_shape(row))
    if absent := [name for name in shape if name not in cells]:
        raise ShapeError(f"has no value for {absent[0]!r}: it is empty, null or NaN. Give it one, or remove the row.")
    if shape == ("text",) or (shape == ("chosen",) and not _holds_messages(cells["chosen"], "chosen")):
        return text_of(cells[shape[0]], f"`{shape[0]}`")
    messages = [] if _is_undesirable(cells, shape) else _messages(cells, shape)
    if not messages:
        return ""
    if (system := _first(cells, SYSTEM_PROMPTS)) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(cells[system], f"`{system}`")})
    tools = _first(cells, TOOLS)
    return Conversation(
        messages=messages,
        tools=tools_of(cells[tools], tools) if tools else [],
        chat_template_kwargs=object_of(cells.get("chat_template_kwargs") or {}, "`chat_template_kwargs`"),
        place=where,
    )


def _messages(cells: dict[str, Any], shape: Shape) -> list[Message]:
    if len(shape) == 1:
        request = messages_of(cells[shape[0]], shape[0])
        if not request or request[-1]["role"] == "assistant" or "chosen" not in cells:
            return request
        column = "chosen"
    else:
        request, column = _request(cells, shape), shape[1]
    answer = _turns(cells[column], column, "assistant")
    # In many sets of preferences, `chosen` is the whole conversation.
    repeats_request = column == "chosen" and answer and answer[0]["role"] in ("system", "user")
    return answer if repeats_request else request + answer


def _request(cells: dict[str, Any], shape: Shape) -> list[Message]:
    """With Alpaca's earlier exchanges before it, and the text that it refers to after it."""
    column = shape[0]
    if shape == ("prompt", "completion") or _holds_messages(cells[column], column):
        return _turns(cells[column], column, "user")
    names = [name for name in dict.fromkeys((column, *CONTEXTS)) if not _is_blank(cells.get(name, ""))]
    text = "\n".join(text_of(cells[name], f"`{name}`") for name in names)
    pairs = parsed(cells.get("history") or [], "`history`")
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ShapeError("has a `history` that is no list of [request, answer] pairs. Mend or remove it.")
    texts = [*(text_of(turn, "`history`") for pair in pairs for turn in pair), text]
    return [{"role": role, "content": turn} for role, turn in zip(itertools.cycle(("user", "assistant")), texts)]


def _turns(value: object, column: str, role: str) -> list[Message]:
    """A request or an answer, which is one text or messages."""
    if _holds_messages(value, column):
        return messages_of(value, column)
    return [{"role": role, "content": text_of(value, f"`{column}`")}]


def _holds_messages(value: object, column: str) -> bool:
    """A table's cell may hold them as a string. An answer that is other JSON stays text."""
    if not isinstance(value, str):
        return isinstance(value, list | Mapping)
    opening = r"\s*\[?\s*\{" if column == "chosen" else r"\s*\[\s*\{"
    return bool(re.match(opening, value) and ROLE_KEY.search(value) and CONTENT_KEY.search(value))


def _is_undesirable(cells: dict[str, Any], shape: Shape) -> bool:
    """KTO marks the answers that the model should not give. In rows of other shapes, `label` is a class."""
    label = cells.get("label") if shape[-1] in (*MESSAGES, "completion") else None
    return column_name(cells.get("kto_tag", label)) == "false"


def _is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value == []


def _first(cells: dict[str, Any], names: Iterable[str]) -> str | None:
    return next((name for name in names if cells.get(name)), None)


def _unknown_shape(names: Iterable[object]) -> str:
    """In a table without a header the names are the user's text, so they are shown only if all look like names."""
    shown = [str(name).strip() for name in names][:20]
    if shown and all(re.fullmatch(r"[A-Za-z_][\w.]{0,23}|", name, re.ASCII) for name in shown):
        return f"has the columns {', '.join(map(repr, shown))}. Give rows with {SHAPES_IN_WORDS}."
    return f"does not name the columns that are read. Give rows with {SHAPES_IN_WORDS}."
