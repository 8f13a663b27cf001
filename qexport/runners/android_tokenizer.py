"""A tokenizer.json with which Android's stock `LlmModule` stops where the model does.

The module loads the bare file, without its config, and stops at two tokens: the first of the text `<|eot_id|>`, and an
EOS that the library guesses. That is the only added token with "eos" or "end" in its name, else the only one with
"bos" or "begin", else token 0. So the names in this file are chosen to give both places to the model's stop tokens.
A place that is left over goes to an id past the vocabulary, which no model can emit.
"""

import itertools
import re
from pathlib import Path
from typing import Any

from qexport.runners.records import AndroidSetup
from qexport.runners.runner_prompt import stops_of
from qexport.tokenizer import runtime_tokenizer
from qexport.tokenizer.stop_check import check_stops
from qexport.tokenizer.tokenizer import QUESTION, Tokenizer

MODULE = "Android's stock module"
UNUSABLE = f"{MODULE} cannot stop correctly with this tokenizer. Use --layout generic, or your own JNI code."
FILE = "tokenizer_android.json"
EOT, EOS, BOS = "<|eot_id|>", "<|module_eos|>", "<|module_bos|>"
EOS_HINT, BOS_HINT = re.compile("eos|end"), re.compile("bos|begin")
ANY_HINT = re.compile("eos|end|bos|begin|eot_id")


def save_for_android(tokenizer: Tokenizer, vocabulary: int, folder: Path) -> tuple[AndroidSetup | None, list[str]]:
    """Write the file, and try it in the runtime's library. Returns what an app needs, and warnings."""
    opening, _, closing = tokenizer.prompt_text(QUESTION).partition(QUESTION)
    if start := start_of_module(tokenizer):
        opening = opening.removeprefix(tokenizer.prefix_text)
    content = runtime_tokenizer.runtime_content(tokenizer, start)
    added = {token["id"]: token for token in content["added_tokens"]}
    stops = [token for token in tokenizer.stops_by_use() if token in added]
    if not stops:
        return None, [UNUSABLE]

    written = f"{opening}{closing}{tokenizer.between_turns()}{tokenizer.inner.chat_template}"
    names = _choose_names(added, stops, written, max(vocabulary, *added) + 1)
    content["added_tokens"] = [
        added.get(token, added[stops[0]]) | {"id": token, "content": names[token]} for token in names
    ]
    runtime_tokenizer.write_json(folder / FILE, content)
    try:
        library = runtime_tokenizer.load(folder / FILE)
    except RuntimeError:
        (folder / FILE).unlink()
        return None, [UNUSABLE]

    renamed = {token["content"]: names[index] for index, token in added.items() if names[index] != token["content"]}
    opening, closing = respell(opening, renamed), respell(closing, renamed)
    actual = stops_of(library, EOT, vocabulary)
    warnings = check_stops(tokenizer, actual, MODULE)
    misread = runtime_tokenizer.misread_sample(
        tokenizer, lambda question: library.encode(f"{opening}{question}{closing}", 1, 0), MODULE
    )
    if misread:
        warnings.append(f"{MODULE} gives other ids than transformers for {misread!r}.")
    setup = AndroidSetup(
        tokenizer=FILE,
        stop_tokens=actual,
        stop_texts=[library.decode(token) for token in actual],
        renamed=renamed,
        ids_match=not misread,
        composes=runtime_tokenizer.composes(tokenizer),
    )
    return setup, warnings


def start_of_module(tokenizer: Tokenizer) -> list[int]:
    """What the file puts before the first prompt, since the module asks for a BOS. The app's text leaves it out."""
    return tokenizer.added_prefix if tokenizer.prompt_text(QUESTION).startswith(tokenizer.prefix_text) else []


def setup_for_generic_module(tokenizer: Tokenizer, library: Any, file: str, ids_match: bool) -> AndroidSetup:
    """The ordinary module reads its stop tokens from the model's file, and adds no BOS, so it needs no other names."""
    return AndroidSetup(
        tokenizer=file,
        stop_tokens=tokenizer.stop_tokens(),
        stop_texts=[library.decode(token) for token in tokenizer.stop_tokens()],
        renamed={},
        ids_match=ids_match,
        composes=runtime_tokenizer.composes(tokenizer),
    )


def _choose_names(added: dict[int, Any], stops: list[int], written: str, first_unused: int) -> dict[int, str]:
    """Each added token's name. Those that an app writes keep theirs wherever the library's guess allows it."""
    last = stops[0]
    names = {token: str(entry["content"]) for token, entry in added.items()}
    fixed = {token for token, name in names.items() if name != EOT and (name in written or not added[token]["special"])}
    rivals = [token for token in fixed - {last} if EOS_HINT.search(names[token])]
    if any(BOS_HINT.search(names[token]) for token in fixed):  # then the BOS cannot stand in for the EOS
        fixed, rivals = fixed - set(rivals), []
    for token in names.keys() - fixed - {last}:
        names[token] = ANY_HINT.sub(lambda hint: hint[0].upper(), names[token])

    spare = itertools.chain((token for token in stops[1:] if token not in fixed), itertools.count(first_unused))
    if EOS_HINT.search(names[last]) and not rivals:
        return names | {next(spare): EOT}
    if not rivals:
        return names | {last: EOT, next(spare): EOS}
    return names | {last: EOT, next(spare): BOS, first_unused + 1: EOS}  # with two candidates for EOS, it takes the BOS


def respell(text: str, renamed: dict[str, str]) -> str:
    if not renamed:
        return text
    return re.sub("|".join(map(re.escape, sorted(renamed, key=len, reverse=True))), lambda name: renamed[name[0]], text)
