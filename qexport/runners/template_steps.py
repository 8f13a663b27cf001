"""A chat template as a table that an app can follow without Jinja.

A prompt is a row of messages between `start` and `end`. For each two neighbours, a step gives the text that the
template writes between them, and what it does to the second. Templates treat the last question, `latest`, and the
answers after it, each a `call` of tools, otherwise than an earlier `question` or `answer`.
"""

import copy
import itertools
import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from qexport.data.chat import render_text
from qexport.data.conversations import Conversation, Message
from qexport.data.preamble import Preamble
from qexport.errors import InputError
from qexport.tokenizer.tokenizer import Tokenizer

DATE_MARK = "\ufdd2"  # with a letter of strftime after it, a field that the app fills in
DATE_FIELDS = "dmYyBbAaHMS"  # those that Java's Formatter writes alike
SAMPLE_DATE = datetime(2031, 9, 3, 4, 5, 6)
MARKED_FIELDS = {f"%{letter}": DATE_MARK + letter for letter in DATE_FIELDS}
SAMPLE_FIELDS = {field: SAMPLE_DATE.strftime(field) for field in MARKED_FIELDS}
# It hides transformers' function of that name, which no argument can replace. Jinja drops the last line break.
DATE_MACRO = (
    "{% macro strftime_now(pattern) %}{% set date = namespace(text=pattern) %}"
    "{% for field in date_fields %}{% set date.text = date.text | replace(field, date_fields[field]) %}{% endfor %}"
    "{{ raise_exception('Unknown date field') if '%' in date.text else date.text }}{% endmacro %}\n"
)
WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))  # what Jinja's `trim` removes
ROLES = {"question": "user", "latest": "user", "answer": "assistant", "call": "assistant", "result": "tool"}

# The sample conversations for each thing that an app does. Together they have every pair of neighbours.
USES = {
    "a first question": ["latest"],
    "a second question": ["question answer latest", "question answer question answer question answer latest"],
    "a tool's result": [
        "latest call result",
        "question answer latest call result call result",
        "question answer result answer latest",
    ],
    "several results at once": [
        "latest call result result result call result",
        "question answer result result answer question answer result answer latest call result result",
    ],
}
TEXTS = [' \n\t Say "é" <b>/\\\x01\n\nnow.\u3000 \n', "\n\nYes\n\n"]
THOUGHTS = [
    "<think>\nHm.\n</think>\n\nYes",
    "<think>\n\n</think>\n\nYes",
    "So<think>Hm.</think> Yes",
    "Hm.\n</think>\nYes",
]


class Edit(NamedTuple):
    """What a template does to a message's text. Conversation.kt does the same."""

    # For a think block: `cut` ends at its end, `drop` takes the line breaks after it too, `tidy` sets those anew.
    thinking: Literal["keep", "cut", "drop", "tidy"] = "keep"
    trim_start: str = ""
    trim_end: str = ""
    quoted: bool = False

    def __call__(self, text: str) -> str:
        if self.thinking != "keep" and "</think>" in text:
            thought = text.partition("</think>")[0].rpartition("<think>")[2].strip("\n")
            block = f"<think>\n{thought}\n</think>\n\n" if self.thinking == "tidy" and thought else ""
            rest = text.rpartition("</think>")[2]
            text = rest if self.thinking == "cut" else block + rest.lstrip("\n")
        text = text.lstrip(self.trim_start).rstrip(self.trim_end)
        return json.dumps(text, ensure_ascii=False) if self.quoted else text


EDITS = [
    Edit(thinking, start, end, quoted)
    for thinking in ("keep", "cut", "drop", "tidy")
    for start, end, quoted in itertools.product(("", "\n", WHITE_SPACE), ("", "\n", WHITE_SPACE), (False, True))
]


class Step(NamedTuple):
    text: str
    edit: Edit = Edit()


Steps = dict[str, Step]  # by "before>after"
Render = Callable[..., str]


class UnfollowableError(Exception):
    """The template does something that no step can say."""


def derive_steps(tokenizer: Tokenizer, preamble: Preamble) -> tuple[Steps, list[str]]:
    """The steps with which the sample conversations equal the template's, and the `USES` for which there are none."""
    if not tokenizer.has_chat:
        return {"start>latest": Step(tokenizer.prefix_text), "latest>end": Step("")}, list(USES)[1:]

    undated = _with_date_macro(tokenizer, preamble)

    def render(messages: list[Message], fields: dict[str, str] = MARKED_FIELDS) -> str:
        conversation = Conversation(messages=messages, chat_template_kwargs={"date_fields": fields})
        return render_text(undated, preamble.applied(conversation), open_turn=True)

    steps: Steps = {}
    for done, samples in enumerate(USES.values()):
        more = dict(steps)
        try:
            for kinds in map(str.split, samples):
                more = _read_steps(render, kinds, more)
                _check(render, kinds, more)
        except (UnfollowableError, InputError):
            return steps, list(USES)[done:]
        steps = more
    return steps, []


def dated(text: str) -> str:
    return re.sub(f"{DATE_MARK}(.)", lambda field: SAMPLE_DATE.strftime(f"%{field[1]}"), text)


def _with_date_macro(tokenizer: Tokenizer, preamble: Preamble) -> Tokenizer:
    undated = copy.copy(tokenizer)
    undated.inner = copy.copy(tokenizer.inner)
    undated.inner.chat_template = DATE_MACRO + tokenizer.inner.get_chat_template(tools=preamble.tools or None)
    return undated


def _names(kinds: Sequence[str]) -> list[str]:
    return [f"{before}>{after}" for before, after in itertools.pairwise(["start", *kinds, "end"])]


def _labels(kinds: Sequence[str]) -> list[str]:
    return [f"Sample{index}x7Qz" for index in range(len(kinds))]


def _messages(kinds: Sequence[str], texts: Sequence[str]) -> list[Message]:
    return [{"role": ROLES[kind], "content": text} for kind, text in zip(kinds, texts, strict=True)]


def _probes(kind: str) -> list[str]:
    return TEXTS + THOUGHTS if ROLES[kind] == "assistant" else TEXTS


def _read_steps(render: Render, kinds: list[str], known: Steps) -> Steps:
    """Adds the steps of this conversation to those that are `known`."""
    labels, steps = _labels(kinds), dict(known)
    whole = render(_messages(kinds, labels))
    rest = whole
    for index, name in enumerate(_names(kinds)[:-1]):
        label, edit = labels[index], steps[name].edit if name in steps else None
        if edit is None:
            shown = {
                probe: render(_messages(kinds, [*labels[:index], probe, *labels[index + 1 :]]))
                for probe in _probes(kinds[index])
            }
            fitting = (
                one for one in EDITS if all(whole.replace(one(label), one(probe)) == shown[probe] for probe in shown)
            )
            edit = next(fitting, None)
        if edit is None or edit(label) not in rest:
            raise UnfollowableError
        text, _, rest = rest.partition(edit(label))
        steps.setdefault(name, Step(text, edit))
    steps.setdefault(_names(kinds)[-1], Step(rest))
    return steps


def _written(steps: Steps, kinds: list[str], texts: list[str]) -> str:
    row = [steps[name] for name in _names(kinds)]
    return dated("".join(step.text + step.edit(text) for step, text in zip(row, [*texts, ""], strict=True)))


def _check(render: Render, kinds: list[str], steps: Steps) -> None:
    """With other texts than the steps were read from, and on a real date."""
    for turn in range(len(TEXTS + THOUGHTS)):
        texts = [f"{index}{_probes(kind)[(turn + index) % len(_probes(kind))]}" for index, kind in enumerate(kinds)]
        if _written(steps, kinds, texts) != render(_messages(kinds, texts), SAMPLE_FIELDS):
            raise UnfollowableError
    if kinds == ["latest", "call", "result"]:
        _check_real_call(render, kinds, steps)


def _check_real_call(render: Render, kinds: list[str], steps: Steps) -> None:
    """The app keeps a call as the model wrote it, and knows no name or id. So what follows may depend on neither."""
    labels = _labels(kinds)
    question, call, result = _messages(kinds, labels)
    function = {"name": "look_up", "arguments": {"word": "rain"}}
    call |= {"content": "", "tool_calls": [{"type": "function", "id": "call00001", "function": function}]}
    real = render([question, call, result | {"name": "look_up", "tool_call_id": "call00001"}], SAMPLE_FIELDS)
    before, _, after = _written(steps, kinds, labels).partition(labels[1])
    if not (real.startswith(before.rstrip()) and real.endswith(after.lstrip())):
        raise UnfollowableError
