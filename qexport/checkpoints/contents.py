"""Which files of a checkpoint an export reads. They are the ones that it downloads, hashes, watches and loads."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from qexport.errors import InputError
from qexport.files.textfile import read_text

CONFIG, ADAPTER_CONFIG, PARAMS = "config.json", "adapter_config.json", "params.json"
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
# All that transformers may open for a tokenizer.
TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # either says how pictures are prepared
# A folder may hold its weights in several forms. These are in the order in which transformers and PEFT look for them.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
INDEX = ".index.json"
BASE_MODEL_KEY = "base_model_name_or_path"  # in an adapter's config
MAX_CONFIG_CHARACTERS = 4 * 1024 * 1024


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, "file", MAX_CONFIG_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Save or download the checkpoint again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Save or download the checkpoint again.")
    return content


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def shards_of(entry: Path) -> list[str]:
    """The names of the files with the tensors: those that an index lists, or the file's own."""
    if not entry.name.endswith(INDEX):
        return [entry.name]
    places = read_json(entry).get("weight_map")
    if not places or not isinstance(places, dict):
        raise InputError(f"{entry} has no weight_map. Save or download the checkpoint again.")
    return sorted({_inside(entry, name) for name in places.values()})


def weight_files(entry: Path) -> list[Path]:
    """The files that a file or an index stands for, once their headers are found to be sound."""
    files = [entry.parent / name for name in shards_of(entry)]
    for file in files:
        if not file.is_file():
            raise InputError(f"The shard {file}, which {entry.name} lists, is missing. Download it again.")
        check_weight_file(file)
    return files


def model_weight_names(folder: Path) -> tuple[str, ...]:
    """Where a model's weights may be. Its config can name the place."""
    config = folder / CONFIG
    named = read_json(config).get("transformers_weights") if config.is_file() else None
    return (_inside(config, named),) if named else MODEL_WEIGHTS


def _inside(listing: Path, name: Any) -> str:
    if not isinstance(name, str) or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise InputError(f"{listing} names the weights {name!r}, which are outside its folder. Save it again.")
    return name


def check_merged(location: str, tensor_names: Iterable[str]) -> None:
    """Refuse the state_dict of a model that PEFT still wraps."""
    if name := min((name for name in map(str, tensor_names) if ".lora_" in name or ".base_layer." in name), default=""):
        raise InputError(
            f"{location} was saved with a LoRA that is not merged: it has tensors such as {name}. "
            "Save what PEFT's merge_and_unload returns, or save the adapter alone and pass it as --adapter."
        )


def check_weight_file(file: Path) -> None:
    """Refuse a file that is cut short or only a pointer. Reads its header alone."""
    from safetensors import SafetensorError, safe_open

    try:
        with file.open("rb") as content:
            start = content.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in {file.parent}.")
        if file.suffix == ".safetensors":
            safe_open(file, framework="numpy")
        elif not start or start.startswith(b"PK"):
            zipfile.ZipFile(file).close()
    except (SafetensorError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"{file} is truncated or damaged ({error}). Download or save it again.") from error
