"""Conversations in a model's chat template, and which of their tokens the assistant writes."""

import inspect
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from qexport.data.conversations import Conversation, Message
from qexport.errors import InputError
from qexport.tokenizer.tokenizer import Tokenizer

SAMPLED_CONVERSATIONS = 50  # enough to see what a template does with each kind of message


class Passage(NamedTuple):
    tokens: list[int]
    scored: list[int]  # the positions whose prediction of the next token counts


def render(tokenizer: Tokenizer, conversation: Conversation, open_turn: bool = False) -> list[int]:
    """With `open_turn`, the tokens end where the assistant starts to write."""
    return tokenizer.encode(render_text(tokenizer, conversation, open_turn))


def render_text(tokenizer: Tokenizer, conversation: Conversation, open_turn: bool = False) -> str:
    if not tokenizer.has_chat:
        raise InputError(
            "The model has no chat template, so it cannot take a conversation or a system prompt. "
            "Give plain text, or save a template with its tokenizer."
        )
    texts, refusals = [], []
    for form in _forms_of_calls(conversation):
        try:
            text = _apply_template(tokenizer, form, open_turn)
            if not _calls(form) or _shows_calls(tokenizer, form, open_turn, text):
                return text
            texts.append(text)
        except InputError:
            raise
        except Exception as error:  # a template is a program, which can fail in any way
            refusals.append(_refusal(error, str(tokenizer.inner.chat_template)))
    if texts:
        return texts[0]
    raise InputError(
        f"{conversation.place or 'The conversation'} is refused by the model's chat template: {refusals[0]}. "
        "Change the conversation to suit the model."
    )


def _apply_template(tokenizer: Tokenizer, conversation: Conversation, open_turn: bool) -> str:
    apply, variables = tokenizer.inner.apply_chat_template, conversation.chat_template_kwargs
    # Data sets a template's variables. It must not replace the template, or change what the call returns.
    if variables and (taken := variables.keys() & (inspect.signature(apply).parameters.keys() - {"documents"})):
        raise InputError(
            f"{conversation.place or 'The conversation'} has {min(taken)!r} in `chat_template_kwargs`, "
            "which is no variable of a template. Remove it."
        )
    tools = conversation.tools or None
    return str(apply(conversation.messages, tools=tools, add_generation_prompt=open_turn, tokenize=False, **variables))


def _refusal(error: Exception, template: str) -> str:
    """As much of the error as the template spells out. The rest may be the user's text, which no log may hold."""
    words = str(error).split(" ")[:100]
    starts = (" ".join(words[:count]) for count in range(len(words), 1, -1))
    return next((start.rstrip(".:, ") for start in starts if start in template), type(error).__name__)


def _forms_of_calls(conversation: Conversation) -> Iterator[Conversation]:
    """Arguments as an object, which transformers asks for, and then as a string, which DeepSeek's templates want."""
    yield conversation
    if _calls(conversation):
        yield _with_calls(conversation, lambda call: {"arguments": json.dumps(call["arguments"], ensure_ascii=False)})


def _shows_calls(tokenizer: Tokenizer, conversation: Conversation, open_turn: bool, text: str) -> bool:
    """Whether the text holds the calls, and not as Python prints a dictionary."""
    marked = _with_renamed_calls(conversation)
    printed = [str(call["arguments"]) for call in _calls(conversation) if isinstance(call["arguments"], dict)]
    contents = "".join(message["content"] for message in conversation.messages)
    in_python = any(item != "{}" and item in text and item not in contents for item in printed)
    return not in_python and _apply_template(tokenizer, marked, open_turn) != text


def _calls(conversation: Conversation) -> list[dict[str, Any]]:
    return [call["function"] for message in conversation.messages for call in message.get("tool_calls", [])]


def _with_renamed_calls(conversation: Conversation) -> Conversation:
    return _with_calls(conversation, lambda call: {"name": "renamed"})


def _with_calls(conversation: Conversation, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Conversation:
    def changed(message: Message) -> Message:
        calls = [call | {"function": call["function"] | change(call["function"])} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}

    return conversation.with_messages(
        [changed(item) if "tool_calls" in item else item for item in conversation.messages]
    )


def shown(tokenizer: Tokenizer, tokens: list[int]) -> str:
    """An answer as the runner prints it, special tokens included."""
    return str(tokenizer.inner.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def assistant_passages(
    tokenizer: Tokenizer, conversation: Conversation, context: int, stops: Collection[int]
) -> Iterator[Passage]:
    """Each of the assistant's turns, up to and with its stop token, after just the prompt that it would be given.

    That is one passage, unless the template writes a turn differently once another follows it, as Qwen3's does.
    """
    passage = Passage([], [])
    for turn in conversation.scored_turns:
        prompt = render(tokenizer, conversation.before(turn), open_turn=True)
        if len(prompt) >= context:
            break
        whole = render(tokenizer, conversation.before(turn + 1))
        start, end = _answer_span(prompt, whole, stops)
        tokens = whole[: min(end, context)]
        if start >= len(tokens):
            continue
        earlier = passage.scored
        if len(passage.tokens) > start or tokens[: len(passage.tokens)] != passage.tokens:
            yield passage
            earlier = []
        passage = Passage(tokens, [*earlier, *range(start - 1, len(tokens) - 1)])
    if passage.tokens:
        yield passage


def answer_tokens(tokenizer: Tokenizer, conversation: Conversation, turn: int, stops: Collection[int]) -> list[int]:
    """What the model should write for one of the assistant's turns."""
    whole = render(tokenizer, conversation.before(turn + 1))
    return whole[slice(*_answer_span(render(tokenizer, conversation.before(turn), open_turn=True), whole, stops))]


def _answer_span(prompt: list[int], whole: list[int], stops: Collection[int]) -> tuple[int, int]:
    start = max(1, _shared_length(prompt, whole))
    return start, next((index + 1 for index in range(start, len(whole)) if whole[index] in stops), len(whole))


def _shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens the two start with alike."""
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def template_warnings(tokenizer: Tokenizer, conversations: Iterable[Conversation]) -> list[str]:
    """Templates pass over what they do not know, without an error."""
    dropped = set()
    for conversation in itertools.islice(conversations, SAMPLED_CONVERSATIONS):
        tokens = render(tokenizer, conversation)
        altered = {
            "tools": conversation.model_copy(update={"tools": []}),
            "tool calls": _with_renamed_calls(conversation),
            "system prompts": conversation.with_messages(list(map(_reworded_system, conversation.messages))),
        }
        dropped |= {
            name for name, other in altered.items() if other != conversation and render(tokenizer, other) == tokens
        }
    if not dropped:
        return []
    return [f"The model's chat template leaves out {' and '.join(sorted(dropped))}, so the model never sees them."]


def _reworded_system(message: Message) -> Message:
    return message | {"content": f"Reworded: {message['content']}"} if message["role"] == "system" else message
