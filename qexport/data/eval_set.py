"""What quality is measured on: passages to score, and prompts to answer."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from qexport.data.chat import Passage, assistant_passages, render, template_warnings
from qexport.data.reading import Data
from qexport.errors import InputError
from qexport.tokenizer.tokenizer import Tokenizer

# The sample answers are published with the bundle, so their prompts never come from the user's data.
PROMPTS = ("What is the capital of France?", "Write a Python one-liner that reverses a string.", "Why is the sky blue?")
# Long prompts with short answers would otherwise take any time to give the tokens wanted.
READ_PER_SCORED_TOKEN = 4


class Prompt(NamedTuple):
    text: str
    tokens: list[int]


class EvalSet(NamedTuple):
    name: str
    passages: list[Passage]
    prompts: list[Prompt]
    warnings: list[str]


def eval_set_of(
    name: str, data: Data, tokenizer: Tokenizer, count: int, context: int, stops: Collection[int]
) -> EvalSet:
    """The first `count` tokens of a text, or of the assistant's turns."""
    if isinstance(data, str):
        tokens = tokenizer.first_tokens(data, count)
        if len(tokens) < 2:
            raise InputError(f"The evaluation text {name} is too short: it has {len(tokens)} token. Give a few pages.")
        return eval_set_of_windows(name, tokenizer.windows(tokens, context), tokenizer)

    passages: list[Passage] = []
    scored = read = too_long = 0
    for conversation in data:
        found = list(assistant_passages(tokenizer, conversation, context, stops))
        if conversation.scored_turns and len(render(tokenizer, conversation)) > context:
            too_long += 1
        for passage in _at_most(found, count - scored):
            passages.append(passage)
            scored, read = scored + len(passage.scored), read + len(passage.tokens)
        if scored >= count or (scored and read >= READ_PER_SCORED_TOKEN * count):
            break
    if not passages:
        raise InputError(
            f"In {name}, no turn of the assistant starts within the context of {context} tokens, so nothing can be "
            "scored. Give conversations that include the assistant's answers, with a weight, or use a longer --context."
        )
    warnings = template_warnings(tokenizer, data)
    if too_long:
        warnings.append(f"The context of {context} tokens cuts off {too_long} of the conversations read from {name}.")
    return EvalSet(f"the assistant's turns in {name}", passages, _sample_prompts(tokenizer), warnings)


def eval_set_of_windows(name: str, windows: list[list[int]], tokenizer: Tokenizer) -> EvalSet:
    passages = [Passage(window, list(range(len(window)))) for window in windows]
    return EvalSet(name, passages, _sample_prompts(tokenizer), [])


def _sample_prompts(tokenizer: Tokenizer) -> list[Prompt]:
    return [Prompt(text, tokenizer.prompt(text)) for text in PROMPTS]


def _at_most(passages: list[Passage], count: int) -> Iterator[Passage]:
    """The passages up to their `count`th scored token."""
    for tokens, scored in passages:
        if kept := scored[:count]:
            yield Passage(tokens[: kept[-1] + 2], kept)
        count -= len(kept)
