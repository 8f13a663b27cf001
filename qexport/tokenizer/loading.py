"""The tokenizer, chat template and stop tokens that a model was trained with: an adapter's come before its base's."""

import shutil
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig

from qexport.checkpoints import meta
from qexport.checkpoints.contents import CONFIG, TOKENIZER_CONFIG, has_tokenizer, read_json
from qexport.checkpoints.source import Source
from qexport.errors import GateError
from qexport.files.textfile import read_text
from qexport.tokenizer.from_meta import meta_tokenizer
from qexport.tokenizer.runtime_tokenizer import SAMPLES, SENTENCEPIECE
from qexport.tokenizer.tokenizer import Tokenizer, generation_stops, read_tokenizer, with_config_stops

MAX_TEMPLATE_CHARACTERS = 1024 * 1024
PROBE = "a question in plain text"
# Put before a multimodal model's template that reads a turn only as a list of parts.
TEXT_AS_PARTS = (
    "{% set turns = namespace(all=[]) %}{% for turn in messages %}"
    "{% set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}"
    "{% set turns.all = turns.all + [dict(turn, content=parts)] %}{% endfor %}{% set messages = turns.all %}"
)


def load_tokenizer(source: Source, adapter: Source | None = None) -> Tokenizer:
    base = _base_tokenizer(source)
    folder, inner, stops = base.folder, base.inner, base.more_stops
    template = _template_in(folder, inner)
    if adapter:
        base_eos = [] if inner.eos_token_id is None else [inner.eos_token_id]
        if has_tokenizer(adapter.folder()):
            folder, inner = adapter.folder(), read_tokenizer(adapter.folder(), _config_in(base.folder))
            template = _template_in(folder, inner) or template
        else:
            template = _template_in(adapter.folder()) or template
        stops = with_config_stops(generation_stops(adapter.folder()) or stops + base_eos, adapter.folder(), inner)
    inner.chat_template = template
    if isinstance(template, str) and _wants_parts(inner):
        inner.chat_template = TEXT_AS_PARTS + template
    return Tokenizer(folder, inner, stops)


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> list[int]:
    """Write all that a quantized model needs of it. Returns the stop tokens, which these files do not tell."""
    tokenizer.inner.save_pretrained(folder)
    if (original := tokenizer.folder / SENTENCEPIECE).is_file():  # the runner may read only this form
        shutil.copyfile(original, folder / SENTENCEPIECE)
    saved = Tokenizer(folder, more_stops=[])
    if any(saved.inner.encode(sample) != tokenizer.inner.encode(sample) for sample in SAMPLES):
        raise GateError(
            f"Transformers reads the tokenizer of {tokenizer.folder.name} otherwise once it has saved it. Name the "
            'class "PreTrainedTokenizerFast" in its tokenizer_config.json, so that tokenizer.json is taken as it is.'
        )
    return tokenizer.stop_tokens()


def _base_tokenizer(source: Source) -> Tokenizer:
    file = source.meta_file()
    if file and (bare := meta.bare_tokenizer(file)):
        return meta_tokenizer(bare, meta.read_params(file))
    return Tokenizer(source.folder())


def _config_in(folder: Path) -> Any:
    return AutoConfig.from_pretrained(folder, trust_remote_code=False) if (folder / CONFIG).is_file() else None


def _template_in(folder: Path, inner: Any = None) -> Any:
    """That of the folder's tokenizer, or else one that lies there alone or belongs to a multimodal processor."""
    if inner is not None and inner.chat_template:
        return inner.chat_template
    if (file := folder / "chat_template.jinja").is_file():
        return read_text(file, "chat template", MAX_TEMPLATE_CHARACTERS)
    for name in (TOKENIZER_CONFIG, "chat_template.json"):
        if (folder / name).is_file() and isinstance(template := read_json(folder / name).get("chat_template"), str):
            return template
    return None


def _wants_parts(inner: Any) -> bool:
    """Whether the template drops a turn that is a string, and keeps one that is a list."""
    return not _keeps(inner, PROBE) and _keeps(inner, [{"type": "text", "text": PROBE}])


def _keeps(inner: Any, content: Any) -> bool:
    try:
        return PROBE in inner.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    except (TemplateError, TypeError, ValueError):  # reported when the template is first used
        return False
