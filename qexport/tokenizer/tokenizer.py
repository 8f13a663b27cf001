"""A checkpoint's tokenizer, as transformers runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.sandbox import SecurityError
from transformers import AutoTokenizer, GenerationConfig

from qexport.checkpoints.contents import CONFIG, GENERATION_CONFIG, read_json
from qexport.checkpoints.source import check_tokenizer
from qexport.errors import InputError

QUESTION, ANSWER, FOLLOW_UP = "Why is ice cold?", "It takes heat.", "And steam?"


@contextmanager
def loading_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"The tokenizer in {folder.name} does not load: {reason} Save it again.") from error


def read_tokenizer(folder: Path, config: Any = None) -> Any:
    """`config` is the model's, for a folder without one: transformers chooses the tokenizer's class by it."""
    check_tokenizer(folder)
    with loading_errors(folder):
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def generation_stops(folder: Path) -> list[int]:
    if not (folder / GENERATION_CONFIG).is_file():
        return []
    return _as_ids(GenerationConfig.from_pretrained(folder).eos_token_id)


def with_config_stops(stops: list[int], folder: Path, inner: Any) -> list[int]:
    """Adds those of the folder's config.json. Beside other `stops`, an ordinary token there is a stale default."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    named = [token for part in parts for token in _as_ids(part.get("eos_token_id"))]
    return stops + [token for token in named if not stops or token in inner.added_tokens_decoder]


def _as_ids(value: Any) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)]


class Tokenizer:
    def __init__(self, folder: Path, inner: Any = None, more_stops: list[int] | None = None) -> None:
        """`folder` holds the vocabulary's files. What is not given is read from there."""
        self.folder = folder
        self.inner = read_tokenizer(folder) if inner is None else inner
        self.chat_obstacle = self._chat_obstacle()  # why a template that is there cannot be used
        self.has_chat = bool(self.inner.chat_template) and not self.chat_obstacle
        whole, bare = self.inner.encode("a"), self.inner.encode("a", add_special_tokens=False)
        self.added_prefix: list[int] = whole[: whole.index(bare[0])] if bare else []  # by the post-processor
        self.prefix = self.added_prefix or self._template_bos()  # what starts a plain text
        self.prefix_text = str(self.inner.decode(self.prefix))
        self.end_of_turn = self._end_of_turn()
        if more_stops is None:
            more_stops = with_config_stops(generation_stops(folder), folder, self.inner)
        self.more_stops = more_stops
        self._past_embedding: set[int] = set()

    def check_fits(self, vocabulary: int) -> None:
        """Special tokens may lie past the embedding, as Gemma 3's for images does. `encode` then refuses them."""
        past = {token for token in self.inner.get_vocab().values() if token >= vocabulary}
        special = {token for token, added in self.inner.added_tokens_decoder.items() if added.special}
        spare = special - {*self.prefix, self.inner.eos_token_id}
        if past - spare:
            raise InputError(
                f"The tokenizer in {self.folder.name} has {max(past) + 1} tokens, and the model's embedding only "
                f"{vocabulary}. Use the model's own tokenizer, or call resize_token_embeddings before saving the model "
                "(an adapter with save_embedding_layers=True)."
            )
        self._past_embedding = past

    def encode(self, text: str) -> list[int]:
        tokens = list(self.inner.encode(text, add_special_tokens=False))
        if unknown := self._past_embedding.intersection(tokens):
            raise InputError(
                f"The text or the chat template holds {self.inner.convert_ids_to_tokens(min(unknown))}, a token of "
                f"{self.folder.name} that the model's embedding lacks. Remove it, or resize the embedding."
            )
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self.inner.decode(tokens, skip_special_tokens=True))

    def first_tokens(self, text: str, count: int) -> list[int]:
        """The first `count` tokens, at a cost that does not depend on the text's length."""
        characters = 8 * count + 256
        while len(tokens := self.encode(text[:characters])) <= count + 16 and characters < len(text):
            characters *= 2
        return tokens[:count]

    def windows(self, tokens: list[int], length: int) -> list[list[int]]:
        step = length - len(self.prefix)
        return [self.prefix + tokens[start : start + step] for start in range(0, len(tokens), step)]

    def chat_text(self, *turns: str) -> str:
        """User and assistant in turn. After a user's turn, the assistant's is opened."""
        try:
            return self._render(*turns)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template in {self.folder.name} fails: {error}. Mend or remove it.") from error

    def try_chat(self, *turns: str) -> str:
        """Empty without a chat template, or if it refuses so many turns."""
        try:
            return self.chat_text(*turns) if self.has_chat else ""
        except InputError:
            return ""

    def between_turns(self) -> str:
        """What the template writes from the end of an answer to the next question."""
        return self.try_chat(QUESTION, ANSWER, FOLLOW_UP).partition(ANSWER)[2].partition(FOLLOW_UP)[0]

    def prompt(self, text: str, chat: bool = True) -> list[int]:
        return self.encode(self.chat_text(text)) if chat and self.has_chat else self.prefix + self.encode(text)

    def prompt_text(self, text: str) -> str:
        """`prompt` as text, with its BOS written out, for a runner that adds nothing to it."""
        return self.chat_text(text) if self.has_chat else self.prefix_text + text

    def stop_tokens(self) -> list[int]:
        named = {self.end_of_turn, self.inner.eos_token_id, *self.more_stops} - self._past_embedding
        added, count = self.inner.added_tokens_decoder, len(self.inner)
        return sorted(token for token in named if token is not None and (token in added or 0 <= token < count))

    def stops_by_use(self) -> list[int]:
        """For a runner with few places: the end of a turn, the template's other stops, the EOS, and the rest."""
        template, eos, added = str(self.inner.chat_template), self.inner.eos_token_id, self.inner.added_tokens_decoder

        def rank(token: int) -> tuple[bool, ...]:
            written = self.end_of_turn is not None and token in added and added[token].content in template
            return token != self.end_of_turn, not written, token != eos, token not in added

        return sorted(self.stop_tokens(), key=rank)

    def _render(self, *turns: str) -> str:
        messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        return str(self.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=len(turns) % 2 == 1))

    def _chat_obstacle(self) -> str | None:
        """TranslateGemma's template, for one, wants the two languages in every turn."""
        if not self.inner.chat_template:
            return None
        try:
            return "leaves it out" if self._render(QUESTION) == self._render(FOLLOW_UP) else None
        except (TemplateSyntaxError, SecurityError):  # a broken template is reported when it is first used
            return None
        except (TemplateError, TypeError, ValueError) as error:
            return f"refuses it ({str(error).rstrip('.')[:200]})"

    def _template_bos(self) -> list[int]:
        """Gemma 4's chat models leave the BOS to their template. SmolLM2's BOS is no such one: it opens each turn."""
        bos, text = self.inner.bos_token, self.try_chat(QUESTION, ANSWER, FOLLOW_UP)
        return [self.inner.bos_token_id] if bos and text.rfind(bos) == 0 else []

    def _end_of_turn(self) -> int | None:
        """The marker after an answer. GLM's template writes none, and its models end with the user's marker."""
        added = self.inner.added_tokens_decoder
        closing = self.inner.encode(self.try_chat(QUESTION, ANSWER).partition(ANSWER)[2], add_special_tokens=False)
        following = self.inner.encode(self.between_turns().lstrip(), add_special_tokens=False)[:1]
        markers = [token for token in closing + following if token in added and self.inner.decode([token]).strip()]
        return min(markers, key=lambda token: not added[token].special, default=None)
