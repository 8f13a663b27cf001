"""Prompts with pictures. In a text, the mark `<image>` stands for one."""

import itertools

from qexport.checkpoints.vision import Vision
from qexport.data.chat import render_text
from qexport.data.conversations import Conversation, Message
from qexport.errors import InputError
from qexport.tokenizer.tokenizer import Tokenizer

MARK = "<image>"
QUESTIONS = ("Describe this picture.", "What is in the picture?", "What stands out here, and which colours are there?")


def with_marks(text: str, pictures: int) -> str:
    """The pictures come first, unless the text says where they go."""
    if MARK in text and text.count(MARK) != pictures:
        raise InputError(
            f"The prompt has {text.count(MARK)} {MARK} marks and {pictures} pictures. Give an --image for each mark."
        )
    return text if MARK in text else MARK * pictures + text


def asking(text: str, pictures: int = 1) -> Conversation:
    return Conversation(messages=[{"role": "user", "content": with_marks(text, pictures)}])


def marked_text(tokenizer: Tokenizer, vision: Vision, conversation: Conversation) -> str:
    """In the model's template, with a mark for each picture."""
    messages = [_in_parts(message) for message in conversation.messages]
    text = render_text(tokenizer, conversation.with_messages(messages), open_turn=True)
    text, wanted = text.replace(vision.family.token, MARK), count_marks(conversation)
    if text.count(MARK) != wanted:
        raise InputError(
            f"The chat template gives {text.count(MARK)} places for {wanted} pictures. Use the model's own template, "
            f"and leave {vision.family.token} out of the text."
        )
    return text


def count_marks(conversation: Conversation) -> int:
    return sum(message["content"].count(MARK) for message in conversation.messages if message["role"] == "user")


def prompt_ids(tokenizer: Tokenizer, vision: Vision, text: str) -> list[int]:
    """Of a marked text: the picture's token stands in the place of each of its rows."""
    family = vision.family
    return tokenizer.encode(text.replace(MARK, family.opening + family.token * vision.rows + family.closing))


def picture_token(tokenizer: Tokenizer, vision: Vision) -> int:
    token, *more = tokenizer.encode(vision.family.token)
    if more:
        raise InputError(f"The tokenizer lacks {vision.family.token}, which stands for pictures. Use the model's own.")
    return token


def _in_parts(message: Message) -> Message:
    """As templates take a turn with pictures."""
    if message["role"] != "user" or MARK not in message["content"]:
        return message
    texts = ([{"type": "text", "text": text}] if text else [] for text in message["content"].split(MARK))
    parts = list(itertools.chain.from_iterable([{"type": "image"}, *own] for own in texts))
    return message | {"content": parts[1:]}
