"""What lets an app bound a prompt's tokens without a tokenizer. Where it knows no better, it counts bytes."""

import re
from collections.abc import Callable, Collection

from qexport.runners.template_steps import DATE_MARK, dated
from qexport.tokenizer.tokenizer import Tokenizer

Count = Callable[[str], int]  # by the runtime's library

MOST_WORDS = 12_000
LONGEST_DATE_FIELD = len("September")
ADDED_AT_STARTS = 2  # a BOS, and the space that some tokenizers put before a text
SPACES = str.maketrans("Ġ▁", "  ")  # as vocabularies spell one


def one_token_words(tokenizer: Tokenizer, count: Count) -> list[str]:
    """Common words that are one token with the space before them, if a space or one of `.,?!` follows."""
    vocabulary, added = tokenizer.inner.get_vocab(), tokenizer.inner.get_added_vocab()
    names = [name.translate(SPACES) for name in sorted(vocabulary, key=vocabulary.get) if name not in added]
    crossing = re.compile(r"[!-~] (?:[A-Za-z]|\Z)|\A ?[A-Za-z]+[ .,?!]")  # such a token could take part of a word
    if any(map(crossing.search, names)):
        return []
    words = [name[1:] for name in names if re.fullmatch(" [A-Za-z]+", name)][:MOST_WORDS]
    alone = count("a")
    return [word for word in words if count(f"a {word}") == alone + 1]


def most_tokens(text: str, special_tokens: Collection[str], count: Count) -> int:
    """Of a template's text. The word at either end may be split otherwise beside a message, so its bytes are added."""
    present = [re.escape(token) for token in special_tokens if token in text]
    stretches = re.split("|".join(present), text) if present else [text]
    first, last = (re.findall(r"\A\s*\S*", stretch)[0] for stretch in (stretches[0], stretches[-1][::-1]))
    dates = LONGEST_DATE_FIELD * text.count(DATE_MARK)
    return count(dated(text)) + len((first + last).encode()) + dates + ADDED_AT_STARTS
