"""The system prompt, the tools and the template's options: what every prompt of an app has besides the turns.

They are the user's own text. So they are kept in one file of a bundle, and no error quotes them.
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from pydantic_core import from_json

from qexport.data.conversations import Conversation, ShapeError, tools_of
from qexport.data.reading import Data
from qexport.errors import InputError
from qexport.files.paths import user_path
from qexport.files.schema import Record
from qexport.files.textfile import read_text
from qexport.host.cache import digest

APP_SETTINGS = "app/qexport.json"
MAX_TOOLS_CHARACTERS = 1024 * 1024

Tools = str | os.PathLike[str] | Sequence[Mapping[str, Any]]  # a JSON file, or its content
TemplateOptions = str | Iterable[str] | Mapping[str, Any]  # each KEY=VALUE, or a mapping


class Preamble(Record):
    """None leaves a part to the next default. An empty system prompt or list of tools says that there is none."""

    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = {}

    @classmethod
    def given(cls, system: str | None, tools: Tools | None, options: TemplateOptions = ()) -> Self:
        system = None if system is None else typed_text(system)
        return cls(system=system, tools=None if tools is None else read_tools(tools), template_options=_parsed(options))

    @classmethod
    def shared_by(cls, conversations: Sequence[Conversation]) -> Self:
        """What all of them have alike. One conversation alone is no sign of that."""
        if len(conversations) < 2:
            return cls()
        first, *others = (
            cls(system=_system(one), tools=one.tools or None, template_options=one.chat_template_kwargs)
            for one in conversations
        )
        return cls(**{part: value for part, value in first if all(getattr(other, part) == value for other in others)})

    @classmethod
    def stored_in(cls, folder: Path, files: Iterable[str]) -> Self:
        """`files` are those that the folder's manifest vouches for."""
        if APP_SETTINGS not in files:
            return cls()
        try:
            return cls.model_validate(json.loads((folder / APP_SETTINGS).read_bytes())["preamble"])
        except (ValueError, KeyError, TypeError, ValidationError):
            raise InputError(f"{folder / APP_SETTINGS} is damaged. Copy or export the bundle again.") from None

    def store_in(self, folder: Path, more: Mapping[str, Any] = {}) -> None:
        (file := folder / APP_SETTINGS).parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({**more, "preamble": self.model_dump()}, indent=2) + "\n", encoding="utf-8")

    @property
    def parts(self) -> list[str]:
        """Those that it has, in words."""
        named = {"system prompt": self.system, "tools": self.tools, "template options": self.template_options}
        return [name for name, value in named.items() if value]

    @property
    def identity(self) -> str:
        return digest(self.model_dump_json())  # as text, since a template writes a tool's keys in their order

    def over(self, default: "Preamble") -> "Preamble":
        return Preamble(
            system=default.system if self.system is None else self.system,
            tools=default.tools if self.tools is None else self.tools,
            template_options=default.template_options | self.template_options,
        )

    def applied(self, conversation: Conversation) -> Conversation:
        """The conversation with the parts that it lacks."""
        first = [{"role": "system", "content": self.system}] if self.system and _system(conversation) is None else []
        own = {
            "messages": first + conversation.messages,
            "tools": conversation.tools or self.tools or [],
            "chat_template_kwargs": self.template_options | conversation.chat_template_kwargs,
        }
        return conversation.model_copy(update=own)

    def applied_to(self, data: Data) -> Data:
        return data if isinstance(data, str) else [*map(self.applied, data)]

    def imposed_on(self, data: Data) -> Data:
        """The conversations with these parts in place of their own, since the app will send these."""
        return data if isinstance(data, str) else [self.applied(self._emptied(one)) for one in data]

    def _emptied(self, conversation: Conversation) -> Conversation:
        drops_system = self.system is not None and _system(conversation) is not None
        options = conversation.chat_template_kwargs
        own = {
            "messages": conversation.messages[1:] if drops_system else conversation.messages,
            "tools": conversation.tools if self.tools is None else [],
            "chat_template_kwargs": {key: options[key] for key in options if key not in self.template_options},
        }
        return conversation.model_copy(update=own)

    def asking(self, question: str) -> Conversation:
        return self.applied(Conversation(messages=[{"role": "user", "content": question}]))


def _system(conversation: Conversation) -> str | None:
    return next((item["content"] for item in conversation.messages[:1] if item["role"] == "system"), None)


def read_tools(tools: Tools) -> list[dict[str, Any]]:
    """A list of JSON schemas, one alone, or a request with the key `tools`."""
    content: Any = tools
    if isinstance(tools, str | os.PathLike):
        text = read_text(path := user_path(tools), "tools file", MAX_TOOLS_CHARACTERS + 1)
        if len(text) > MAX_TOOLS_CHARACTERS:
            raise InputError(
                f"The tools file {path} is over the limit of {MAX_TOOLS_CHARACTERS:,} characters.", key="tools"
            )
        try:
            content = from_json(text)
        except ValueError as error:
            raise InputError(
                f"The tools file {path} is not JSON: {error}. Give a list of schemas.", key="tools"
            ) from None
    if isinstance(content, Mapping):
        content = content.get("tools", [content])
    try:
        found = tools_of(content, "tools")
    except ShapeError:
        found = [{}]
    if not all(isinstance(tool.get("function"), dict) and tool["function"].get("name") for tool in found):
        raise InputError(
            'Each of the tools must be a JSON schema with a name, as in [{"name": "get_time"}].', key="tools"
        )
    return found


def _parsed(options: TemplateOptions) -> dict[str, Any]:
    if isinstance(options, Mapping):
        return dict(options)
    parsed: dict[str, Any] = {}
    for option in [options] if isinstance(options, str) else options:
        key, equals, text = (part.strip() for part in typed_text(option).partition("="))
        if not equals or not key.isidentifier():
            raise InputError(
                "A template option is written KEY=VALUE, as in enable_thinking=false.", key="template_option"
            )
        if parsed.setdefault(key, value := _value(text)) != value:
            raise InputError(f"The template option {key} is given twice. Keep one.", key="template_option")
    return parsed


def _value(text: str) -> Any:
    """As JSON reads it, or else the text. A template would take the text "False" for true."""
    try:
        return from_json(text.lower() if text.lower() in ("true", "false", "null") else text, allow_inf_nan=False)
    except ValueError:
        return text


def typed_text(text: str) -> str:
    """Python hands on the bytes of a terminal in another encoding as surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text is not UTF-8 at character {error.start + 1}. Set the terminal's encoding to UTF-8."
        ) from None
    return text
