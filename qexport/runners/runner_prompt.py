"""How qnn_llama_runner starts a prompt and ends an answer, and the settings with which it does so as the model does."""

from pathlib import Path
from typing import Any

from qexport.checkpoints.architecture import Family
from qexport.files.schema import Settings
from qexport.files.yamlfile import read_table
from qexport.tokenizer import tokenizer_json
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.tokenizer.tokenizer_json import Content

PROMPT = "What is 2 + 2?"
UNUSED_TEXT = "\ufdd1" * 2  # a code point that Unicode keeps out of text


class RunnerPrompt(Settings):
    text: str
    stop: str | None = None
    window_mask: bool = False


def runner_prompts() -> dict[str, RunnerPrompt]:
    table = read_table(Path(__file__).with_name("runner_prompts.yaml"))
    return {name: RunnerPrompt(**row) for name, row in table.items()}


def choose_version(tokenizer: Tokenizer, family: Family) -> tuple[str, bool]:
    """The decoder_model_version that is closest to the model, and whether its template is the model's but for a BOS."""
    own, stops = tokenizer.prompt_text(PROMPT).removeprefix(tokenizer.prefix_text), tokenizer.stop_tokens()
    rows = {name: row for name, row in runner_prompts().items() if row.window_mask == family.window_mask}
    texts = {name: row.text.format(prompt=PROMPT).removeprefix(tokenizer.prefix_text) for name, row in rows.items()}

    def closeness(name: str) -> tuple[bool | int, ...]:
        shares_stop = _stop_token(tokenizer, rows[name]) in stops
        harmless, adds_stop = shares_stop or rows[name].stop is None, shares_stop and len(stops) > 1
        # A template that only adds a system turn or white space still has the right markers and stop token.
        shared = len(texts[name].strip()) if texts[name].strip() in own else 0
        return harmless, texts[name] == own, adds_stop, shared, name == family.runner, own.endswith(texts[name])

    version = max(rows, key=closeness)
    return version, texts[version] == own


def start_tokens(tokenizer: Tokenizer, row: RunnerPrompt, matches: bool) -> list[int]:
    """What the runner's tokenizer must put before the runner's text, so that a BOS is there once or not at all."""
    if tokenizer.prefix and row.text.startswith(tokenizer.prefix_text):
        return []
    if matches:
        return tokenizer.prefix if tokenizer.prompt_text(PROMPT).startswith(tokenizer.prefix_text) else []
    return tokenizer.added_prefix


def choose_eos(tokenizer: Tokenizer, row: RunnerPrompt) -> int | None:
    """The runner has two stops. Its EOS, an added token, is the first of the model's that the stop string is not."""
    added, taken = tokenizer.inner.added_tokens_decoder, _stop_token(tokenizer, row)
    stops = [token for token in tokenizer.stops_by_use() if token in added]
    return min(stops, key=lambda token: token == taken, default=None)


def with_harmless_stop(content: Content, tokenizer: Tokenizer, row: RunnerPrompt, vocabulary: int) -> Content:
    """Where the stop string is not a token, its first piece would end answers. Give it an id that no logit has."""
    if row.stop is None or _stop_token(tokenizer, row) is not None or content["model"]["type"] != "BPE":
        return content
    backend, word = tokenizer.inner.backend_tokenizer, UNUSED_TEXT
    if backend.normalizer:
        word = backend.normalizer.normalize_str(word)
    if backend.pre_tokenizer:
        word = backend.pre_tokenizer.pre_tokenize_str(word)[0][0]
    spare = max(vocabulary, *tokenizer.inner.get_vocab().values()) + 1
    alone = tokenizer_json.replace(rf"\A\Q{row.stop}\E\z", UNUSED_TEXT, "Regex")  # inside a prompt it stays text
    content = tokenizer_json.with_steps(content, "normalizer", [alone, *tokenizer_json.steps(content, "normalizer")])
    return tokenizer_json.with_vocabulary(content, content["model"]["vocab"] | {word: spare})


def stops_of(device: Any, stop: str | None, vocabulary: int) -> list[int]:
    """Where a QNN runner stops with this tokenizer of the runtime's library."""
    stops = {device.eos_tok(), *(device.encode(stop, 0, 0)[:1] if stop else [])}
    return sorted(token for token in stops if token < vocabulary)


def _stop_token(tokenizer: Tokenizer, row: RunnerPrompt) -> int | None:
    token: int | None = tokenizer.inner.get_added_vocab().get(row.stop)
    return token
