"""Answers the user's own conversations, and compares the answers with those in the data."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from qexport.bundle.answer_report import AnswerExample, Answers, Changed
from qexport.data.chat import answer_tokens, render, shown
from qexport.data.conversations import Conversation
from qexport.data.reading import Data
from qexport.errors import InputError
from qexport.events import Advance
from qexport.inference.session import FloatSession, Session, greedy
from qexport.quantized.simulation import Simulation
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify import samples

AT_ONCE = 8  # prompts that go through the weights together
SPARE_TOKENS = 24  # an answer is cut so far past twice the length of the data's
MOST_EXAMPLES = 10

Writer = Callable[[list[list[int]], list[int]], list[list[int]]]  # from prompts and their limits to greedy answers


class Question(NamedTuple):
    """One of the assistant's turns, after the data's own earlier turns."""

    place: str
    request: str  # the turn before it
    prompt: list[int]
    expected: str  # as the model's template writes it
    limit: int
    has_calls: bool


def questions_of(
    data: Data, name: str, tokenizer: Tokenizer, context: int, stops: Collection[int], tokens: int | None = None
) -> list[Question]:
    """All that fit the context, or the first ones, whose answers have so many `tokens` together."""
    if isinstance(data, str):
        raise InputError(f"{name} is plain text, which has no answers to compare with. Give conversations.")
    questions, count = [], 0
    for number, conversation in enumerate(data, 1):
        for turn in conversation.scored_turns:
            prompt = render(tokenizer, conversation.before(turn), open_turn=True)
            answer = [token for token in answer_tokens(tokenizer, conversation, turn, stops) if token not in stops]
            if len(prompt) + len(answer) < context:
                limit = min(2 * len(answer) + SPARE_TOKENS, context - len(prompt))
                questions.append(_question(conversation, number, turn, prompt, shown(tokenizer, answer), limit))
                count += len(answer)
        if tokens and count >= tokens:
            break
    if not questions:
        raise InputError(f"No answer in {name} fits the context of {context} tokens with its prompt.")
    return questions


def _question(
    conversation: Conversation, number: int, turn: int, prompt: list[int], answer: str, limit: int
) -> Question:
    before, own = conversation.messages[turn - 1 : turn + 1]
    place = f"conversation {number}, message {turn + 1}"
    return Question(place, before["content"], prompt, answer.strip(), limit, "tool_calls" in own)


def writer_of(model: Simulation | Session, stops: Collection[int]) -> Writer:
    def write(prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
        if isinstance(model, Simulation):
            return samples.answers(samples.simulated_steps(model, prompts, max(limits)), prompts, limits, stops)
        if isinstance(model, FloatSession):
            return samples.answers(samples.float_steps(model, prompts), prompts, limits, stops)
        return [[*greedy(model, prompt, limit, set(stops))] for prompt, limit in zip(prompts, limits, strict=True)]

    return write


def answered(questions: Sequence[Question], write: Writer, tokenizer: Tokenizer, advance: Advance) -> list[str]:
    texts: list[str] = []
    for start in range(0, len(questions), AT_ONCE):
        advance(start, len(questions))
        some = questions[start : start + AT_ONCE]
        written = write([item.prompt for item in some], [item.limit for item in some])
        texts += [shown(tokenizer, tokens).strip() for tokens in written]
    return texts


def report(questions: Sequence[Question], texts: list[str], float_texts: list[str]) -> Answers:
    rows = list(zip(questions, texts, float_texts, strict=True))
    # First those that quantization changed, and then those that the float model gets wrong too.
    differing = [row for row in rows if row[1] != row[2]] + [row for row in rows if row[1] == row[2] != row[0].expected]
    return Answers(
        count=len(rows),
        exact=_exact(questions, texts),
        tool_calls=_equal_calls(questions, texts),
        float_exact=_exact(questions, float_texts),
        same_as_float=sum(text == exact for _, text, exact in rows) / len(rows),
        examples=[
            AnswerExample(
                place=item.place, request=item.request, expected=item.expected, answer=text, float_answer=exact
            )
            for item, text, exact in differing[:MOST_EXAMPLES]
        ],
    )


def compared(
    questions: Sequence[Question], texts: list[str], earlier: Sequence[Question], earlier_texts: list[str]
) -> dict[str, Any]:
    """The fields of a `Baseline` that its answers give. Only turns that fit both models can change."""
    before = {item.place: (text, text == item.expected) for item, text in zip(earlier, earlier_texts, strict=True)}
    changes: dict[bool, list[Changed]] = {True: [], False: []}
    for item, text in zip(questions, texts, strict=True):
        old, was_right = before.get(item.place, ("", text == item.expected))
        if was_right != (text == item.expected):
            changes[not was_right].append(
                Changed(
                    place=item.place, request=item.request, expected=item.expected, answer=text, baseline_answer=old
                )
            )
    shares = {"exact": _exact(earlier, earlier_texts), "tool_calls": _equal_calls(earlier, earlier_texts)}
    return shares | {"better": changes[True], "worse": changes[False]}


def _exact(questions: Sequence[Question], texts: list[str]) -> float:
    return sum(item.expected == text for item, text in zip(questions, texts, strict=True)) / len(texts)


def _equal_calls(questions: Sequence[Question], texts: list[str]) -> float | None:
    pairs = [(item.expected, text) for item, text in zip(questions, texts, strict=True) if item.has_calls]
    return sum(same_calls(*pair) for pair in pairs) / len(pairs) if pairs else None


def same_calls(expected: str, written: str) -> bool:
    """Whether an app would make the same calls. Templates write them as JSON, or as a name beside JSON."""
    return _without_json(expected) == _without_json(written)


def _without_json(text: str) -> tuple[list[str], list[str]]:
    """The words around the text's JSON objects, and those objects in one spelling."""
    parts = list(_split(text))
    return [word for outside, _ in parts for word in outside.split()], [value for _, value in parts]


def _split(text: str) -> Iterator[tuple[str, str]]:
    decoder, done = json.JSONDecoder(), 0
    for brace in re.finditer(r"\{", text):
        if brace.start() >= done:
            try:
                value, end = decoder.raw_decode(text, brace.start())
            except (ValueError, RecursionError):
                continue
            yield text[done : brace.start()], json.dumps(value, sort_keys=True)
            done = end
    yield text[done:], ""
