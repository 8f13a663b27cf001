"""The tokenizer's files for the runtime's C++ library, and their comparison with transformers."""

import json
import re
import shutil
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qexport.errors import GateError
from qexport.tokenizer import tokenizer_json
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.tokenizer.tokenizer_json import Content, Marker, steps

TOKENIZER, CONFIG, SENTENCEPIECE = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"
RUNNER_FOLDER = "runner"
SAMPLES = (
    "The quick brown fox doesn't jump; I'LL say it's “well-known” (e.g., here)... Really?!",
    'def add(a, b):\n    """Sum."""\n\tif a->x != b[0]:  \r\n        return a + b  # ok\n\n\nprint(f"{x_1}$")',
    "In 2024, 1,234.5 of 9876543210 cost $7 or 3½ ²; v1.10b at 12:30, ١٢٣",
    "你好，世界。今日は2024年のテストです　안녕하세요 𠮷",  # noqa: RUF001  (full-width on purpose)
    "Größe, naïve café,\u00a0ok привет мир, مرحبا, नमस्ते 🙂👍🏽",
)


def load(path: Path) -> Any:
    """As the runner's `load_tokenizer` does for a folder or a file. Raises RuntimeError."""
    from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer

    library = CppSPTokenizer() if path.name == SENTENCEPIECE else CppHFTokenizer()
    library.load(str(path))
    return library


def runtime_content(tokenizer: Tokenizer, start: list[int]) -> Content:
    """A tokenizer.json for the library, which puts `start` before a text when it is asked for a BOS."""
    content = json.loads(tokenizer.inner.backend_tokenizer.to_str())
    content = tokenizer_json.with_start(tokenizer_json.rewrite(content, _markers(tokenizer)), start)
    return tokenizer_json.with_unmatched(content, _never_merged(tokenizer, content))


def save_for_runner(tokenizer: Tokenizer, folder: Path, content: Content | None = None, eos: int | None = None) -> str:
    """Save the tokenizer for transformers and `content` for the runner. Returns the runner's path inside `folder`."""
    tokenizer.inner.save_pretrained(folder)
    saved, config = read_json(folder / TOKENIZER), read_json(folder / CONFIG)
    write_json(folder / TOKENIZER, saved)  # without indentation, at half the size
    content = content or runtime_content(tokenizer, tokenizer.added_prefix)
    path = "."
    if content != saved or eos not in (None, tokenizer.inner.eos_token_id):
        path = RUNNER_FOLDER
        (folder / path).mkdir()
        write_json(folder / path / TOKENIZER, content)
        own_eos = {} if eos is None else {"eos_token": tokenizer.inner.convert_ids_to_tokens(eos)}
        write_json(folder / path / CONFIG, config | own_eos)
    if saved["model"]["type"] == "BPE" and _loads(folder / path):
        return path
    if path == RUNNER_FOLDER:
        shutil.rmtree(folder / path)
    return _save_sentencepiece(tokenizer, folder, saved)


def composes(tokenizer: Tokenizer) -> bool:
    """Whether text must be put into NFC before the library gets it."""
    normalizer = tokenizer.inner.backend_tokenizer.normalizer
    return normalizer is not None and "é" in normalizer.normalize_str("e\u0301")


def misread_sample(tokenizer: Tokenizer, device_ids: Callable[[str], list[int]], reader: str) -> str | None:
    """A question whose prompt gets other ids than in transformers. Raises GateError if part of it is lost."""
    misread = None
    for sample in SAMPLES:
        try:
            found = list(device_ids(sample))
        except RuntimeError:  # a character that the vocabulary cannot spell
            found = []
        if found == (expected := tokenizer.prompt(sample)):
            continue
        # The template may rewrite a question, and the two may differ in the spaces around its markers.
        if not any(_holds(tokenizer, found, wanted) for wanted in (expected, tokenizer.encode(sample))):
            raise GateError(
                f"{reader} would lose text: it reads {sample!r} as {tokenizer.decode(found)!r}. Its library does "
                f"not follow the tokenizer in {tokenizer.folder.name}. Export a model with another tokenizer."
            )
        misread = misread or sample
    return misread


def read_json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes()))


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")


def _holds(tokenizer: Tokenizer, found: list[int], wanted: list[int]) -> bool:
    """Whether each character of the wanted tokens is among those found, in order."""
    read = iter(unicodedata.normalize("NFC", tokenizer.decode(found)))
    return all(character in read for character in unicodedata.normalize("NFC", tokenizer.decode(wanted)).strip())


def _markers(tokenizer: Tokenizer) -> set[Marker]:
    text = tokenizer.try_chat(*[tokenizer_json.MARK] * 3) or tokenizer.try_chat(tokenizer_json.MARK)
    added = {token.content: token for token in tokenizer.inner.added_tokens_decoder.values() if token.content in text}
    if not added:
        return set()
    _, *parts = re.split(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})", text)
    return {
        Marker(following.partition(tokenizer_json.MARK)[0], added[name].rstrip)
        for name, following in zip(parts[::2], parts[1::2], strict=True)
        if following
    }


def _never_merged(tokenizer: Tokenizer, content: Content) -> set[str]:
    """Tokens that no merges lead to. The library takes a word that is a token as it is, as with `ignore_merges`."""
    model = content["model"]
    exempt = ("ignore_merges", "end_of_word_suffix", "continuing_subword_prefix")  # the last two are part of a name
    if model["type"] != "BPE" or any(map(model.get, exempt)):
        return set()
    merge, added = tokenizer.inner.backend_tokenizer.model.tokenize, tokenizer.inner.get_added_vocab()
    return {
        name
        for name in model["vocab"].keys() - added.keys()
        if len(merge(name)) > 1 and not tokenizer_json.BYTE_TOKEN.fullmatch(name)
    }


def _loads(path: Path) -> bool:
    try:
        load(path).encode("a", 0, 0)
    except RuntimeError:
        return False
    return True


def _save_sentencepiece(tokenizer: Tokenizer, folder: Path, saved: Content) -> str:
    """The checkpoint's own tokenizer.model serves only if it has every token: the runner fails on one it lacks."""
    original = tokenizer.folder / SENTENCEPIECE
    if original.is_file() and _loads(original) and load(original).vocab_size() >= len(tokenizer.inner):
        shutil.copyfile(original, folder / SENTENCEPIECE)
        return SENTENCEPIECE
    kinds = [step["type"] for part in ("normalizer", "pre_tokenizer", "decoder") for step in steps(saved, part)]
    raise GateError(
        f"The runner cannot load the tokenizer in {tokenizer.folder.name} "
        f"({', '.join([saved['model']['type'], *kinds])}), "
        "so the model would not start on a device. It reads a BPE tokenizer.json of the byte-level or the Llama kind, "
        f"or a SentencePiece {SENTENCEPIECE} with every token. Put one of these into the checkpoint."
    )
