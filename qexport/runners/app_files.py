"""The folder `app` of a bundle: what an Android app needs besides the model and its tokenizer."""

import re
import shutil
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from qexport.data.preamble import Preamble
from qexport.runners.android_tokenizer import BOS, EOS, EOT, respell, start_of_module
from qexport.runners.records import APP_CLASS, PROGRAM, AndroidSetup, RunnerSetup
from qexport.runners.target import Target
from qexport.runners.template_steps import Steps, derive_steps
from qexport.runners.token_bounds import most_tokens, one_token_words
from qexport.tokenizer import runtime_tokenizer
from qexport.tokenizer.tokenizer import Tokenizer

SOURCE = Path(__file__).with_name("Conversation.kt")
FORMAT = 1  # of the settings; the class refuses another
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def write_app(folder: Path, target: Target, setup: RunnerSetup, tokenizer: Tokenizer, preamble: Preamble) -> list[str]:
    """`folder` holds the runner's tokenizer already. Returns warnings."""
    if setup.android is None:
        preamble.store_in(folder)
        return []
    steps, unusable = derive_steps(tokenizer, preamble)
    reason = "it cannot follow the model's chat template there" if tokenizer.has_chat else "the model has no chat"
    limit = f"{APP_CLASS} throws on {unusable[0]}: {reason}. Format such prompts in your own code." if unusable else ""
    settings = _module_settings(target) | _text_settings(folder, target, setup.android, tokenizer, steps)
    preamble.store_in(folder, {"format": FORMAT, "limit": limit, **settings})
    shutil.copyfile(SOURCE, folder / APP_CLASS)
    is_needed = bool(preamble.tools) or "start>question" not in steps
    return [limit] if limit and tokenizer.has_chat and is_needed else []


def _module_settings(target: Target) -> dict[str, Any]:
    runner = target.runner
    return {
        "model": PROGRAM,
        "model_type": runner.android.model_type,
        "restarts": runner.android.restarts,
        "max_temperature": 0 if runner.samples_codes else runner.max_temperature,  # 0 for no limit
        "context": target.context,
        "longest_prompt": target.longest_prompt,
    }


def _text_settings(
    folder: Path, target: Target, app: AndroidSetup, tokenizer: Tokenizer, steps: Steps
) -> dict[str, Any]:
    """Texts are spelled as the app's tokenizer spells them."""
    library = runtime_tokenizer.load(folder / app.tokenizer)

    def count(text: str) -> int:
        return len(library.encode(text, 0, 0)) if text else 0

    start = tokenizer.prefix_text if target.runner.android.adds_bos and start_of_module(tokenizer) else ""
    texts = {name: step.text.removeprefix(start * name.startswith("start>")) for name, step in steps.items()}
    texts = {name: respell(text, app.renamed) for name, text in texts.items()}
    if app.composes:
        texts = {name: unicodedata.normalize("NFC", text) for name, text in texts.items()}
    special = [app.renamed.get(name, name) for name in _special_tokens(tokenizer)]
    special += [name for name in (EOT, EOS, BOS) if name not in special and count(name) == 1]
    stops = [token for token in tokenizer.stop_tokens() if token not in app.stop_tokens]
    return {
        "tokenizer": app.tokenizer,
        "stops": app.stop_texts + [library.decode(token) for token in stops],
        "composes": app.composes,
        "steps": {
            name: {"text": text, "most_tokens": most_tokens(text, special, count), **steps[name].edit._asdict()}
            for name, text in texts.items()
        },
        "model_names": {new: old for old, new in app.renamed.items()},
        "special_tokens": special,
        "turn_marks": _turn_marks((text for name, text in texts.items() if _is_between_turns(name)), special),
        "one_token_words": " ".join(one_token_words(tokenizer, count)),
    }


def _special_tokens(tokenizer: Tokenizer) -> list[str]:
    """Qwen's <tool_response> is not flagged as special, yet no user may write it. An added word is text."""
    template = str(tokenizer.inner.chat_template)
    return [
        token.content
        for token in tokenizer.inner.added_tokens_decoder.values()
        if token.content.strip()
        and (
            token.special or token.content.startswith("<|") or (TAG.search(token.content) and token.content in template)
        )
    ]


def _is_between_turns(step: str) -> bool:
    """The others may hold the system prompt."""
    return not step.startswith("start>") and step != "answer>latest"


def _turn_marks(texts: Iterable[str], special: Collection[str]) -> list[str]:
    """Plain text with which a template starts or ends a turn, such as [INST] or `### User:`."""
    marks = set()
    for text in texts:
        marks |= set(TAG.findall(text))
        for token in special:
            text = text.replace(token, "\n")
        marks |= {line.strip() for line in text.splitlines() if re.search(r"\w.*:\s*\Z|\A\s*#+ *\w", line)}
    return sorted(marks - {*special})
