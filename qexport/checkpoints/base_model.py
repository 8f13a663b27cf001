"""Whether a model is the one that an adapter was trained on. A base and its chat model have the same shapes."""

import filecmp
import os
import re
from pathlib import Path
from typing import Any

from qexport.checkpoints import hub
from qexport.checkpoints.contents import ADAPTER_CONFIG, BASE_MODEL_KEY, CONFIG, read_json
from qexport.checkpoints.source import HUB_ID, Source, short_names
from qexport.errors import InputError
from qexport.host.cache import file_sha256

HUB_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")
# A relative path that starts with one of these looks like a Hub id, and is none.
USUAL_FOLDERS = re.compile(r"((base|local|hf|pretrained)[_-]?)?(models?)?|checkpoints?|ckpts?|out(puts?)?|runs|weights")
# What mirrors and quantized uploads add to a model's name.
PACKAGING = re.compile(r"unsloth|meta|hf|bnb|gptq|awq|mlx|sharded|quantized|\d+bits?|(int|nf|fp|bf)\d+|w\da\d+")
SIZE_OR_VERSION = re.compile(r"[\d.]+[bm]|v[\d.]+")


def check_base(adapter: str, config: dict[str, Any], model: Source) -> bool:
    """Refuse an adapter of another model. Returns whether its base could be compared with this one at all."""
    base = str(config.get(BASE_MODEL_KEY) or "")
    if cached := HUB_CACHE_FOLDER.search(base):
        base = f"{cached[1]}/{cached[2]}"
    if base and os.path.isdir(base):  # noqa: PTH112  (Path.is_dir raises where a parent cannot be read)
        same = _same_as_folder(model, Path(base))
    elif HUB_ID.fullmatch(base) and not USUAL_FOLDERS.fullmatch(base.partition("/")[0]):
        same = _is_named(model, base) or _same_as_repository(model, base)
    else:
        same = None  # people name their folders freely, so another name proves nothing
    if same is False:
        raise InputError(
            f"The adapter {adapter} was trained on {base}, and the model is {model.location}. Export {base} with it, "
            f"or its float original if that is quantized. If the model is a copy of it under another name, "
            f'set "{BASE_MODEL_KEY}" to null in the adapter\'s {ADAPTER_CONFIG}.'
        )
    return bool(same) or _is_named(model, base)


def _same_as_folder(model: Source, folder: Path) -> bool | None:
    """None unless both are here and saved alike: other shards or another type give other bytes."""
    if model.revision is not None:
        return None
    try:
        ours, theirs = model.weights(), Source(location=str(folder)).weights()
    except (InputError, OSError):
        return None
    if [(file.name, file.stat().st_size) for file in ours] != [(file.name, file.stat().st_size) for file in theirs]:
        return None
    if any(file.suffix != ".safetensors" for file in ours):  # torch.save writes a random id into each file
        return model.folder() == folder.resolve() or None
    return all(one.samefile(other) or filecmp.cmp(one, other, False) for one, other in zip(ours, theirs, strict=True))


def _same_as_repository(model: Source, repository: str) -> bool:
    """By the checksum of the first file of weights, which the Hub publishes."""
    if model.revision is None:
        file = model.weights()[0]
        theirs = hub.size_and_sha256(repository, None, file.name)
        return theirs is not None and theirs[0] == file.stat().st_size and theirs[1] == file_sha256(file)
    names = [name for name in model.file_names() if re.fullmatch(r"model[^/]*\.safetensors", name)]
    theirs = hub.size_and_sha256(repository, None, min(names)) if names else None
    return theirs is not None and theirs == hub.size_and_sha256(model.location, model.revision, min(names))


def _is_named(model: Source, base: str) -> bool:
    return bool(_words(base)) and any(is_same_name(base, name) for name in _names_of(model))


def _names_of(model: Source) -> list[str]:
    if model.revision is not None:
        return [model.location]
    folder = model.folder()
    if cached := HUB_CACHE_FOLDER.search(f"{folder}/"):
        return [cached[2]]
    saved_from = read_json(folder / CONFIG).get("_name_or_path") if (folder / CONFIG).is_file() else None
    return [folder.name, folder.parent.name, short_names().get(folder.name, ""), str(saved_from or "")]


def is_same_name(base: str, model: str) -> bool:
    """The model's name may start with its owner's, and may give a size or a version that the base's leaves out."""
    ours, theirs = _words(model), _words(base)
    owner = _words(base.rpartition("/")[0])
    if "".join(ours).replace(".", "") in ("".join(words).replace(".", "") for words in (theirs, owner + theirs)):
        return True
    return set(theirs) <= set(ours) and all(map(SIZE_OR_VERSION.fullmatch, set(ours) - set(theirs)))


def _words(name: str) -> list[str]:
    words = re.findall(r"[a-z\d.]+", name.rstrip("/").rpartition("/")[2].lower())
    return [word for word in words if not PACKAGING.fullmatch(word)]
