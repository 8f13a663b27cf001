"""Finding a bundle's float model again, where the export read it or where the user says that it is now."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from qexport.bundle.manifest import ModelRecord
from qexport.checkpoints.contents import ADAPTER_CONFIG, CONFIG
from qexport.checkpoints.source import Source, locate
from qexport.errors import InputError
from qexport.files.schema import Record
from qexport.host.cache import LOCATIONS, cache_root, digest, file_sha256, private_folder
from qexport.plan.plan import Plan

Name = str | os.PathLike[str]
Kind = TypeVar("Kind", bound=Source)

# The files that qexport 0.1.0 hashed for a manifest. Its bundles must still find their models, so these never change.
FIRST_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
FIRST_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.safetensors", "adapter_model.bin")


class _Locations(Record):
    model: str
    adapter: str | None


def remember_float_model(plan: Plan, weights_identity: str) -> None:
    """A bundle names no folder, so this machine's cache keeps them. Pruning leaves these few bytes."""
    locations = _Locations(model=plan.model, adapter=plan.adapter and plan.adapter.location).model_dump_json()
    (private_folder(LOCATIONS, digest(weights_identity)) / digest(locations)).write_text(locations, encoding="utf-8")


def find_float_model(record: ModelRecord, model: Name | None, adapter: Name | None) -> ModelRecord:
    """The record with today's locations, once their content is known to be what was exported."""
    if adapter is not None and record.adapter is None:
        raise InputError(f"This bundle was exported without an adapter, so {adapter} is no part of it. Drop --adapter.")
    recorded = _Locations(model=record.location, adapter=record.adapter and record.adapter.location)
    has_folders = any(Path(source.location).is_absolute() for source in (record, record.adapter) if source)
    *others, last = ([] if has_folders else _remembered(record.weights_identity)) or [recorded]
    for locations in others:  # several copies of one checkpoint may have been exported, and some deleted
        with suppress(InputError):
            return _checked(record, locations, model, adapter)
    return _checked(record, last, model, adapter)


def _remembered(weights_identity: str) -> list[_Locations]:
    found = []
    for file in sorted((cache_root() / LOCATIONS / digest(weights_identity)).glob("*")):
        with suppress(OSError, ValidationError):
            found.append(_Locations.model_validate_json(file.read_bytes()))
    return found


def _checked(record: ModelRecord, locations: _Locations, model: Name | None, adapter: Name | None) -> ModelRecord:
    base = _find(Source(location=locations.model, revision=record.revision), model, "model", CONFIG)
    lora = record.adapter and record.adapter.model_copy(update={"location": locations.adapter})
    lora = lora and _find(lora, adapter, "adapter", ADAPTER_CONFIG)
    identities = (digest(identity(base), lora and identity(lora)) for identity in (Source.identity, _first_identity))
    if record.weights_identity not in identities:
        named = base.location + (f" with the adapter {lora.location}" if lora else "")
        raise InputError(
            f"{named} is not this bundle's float model: its files differ from those that were exported. "
            f"Name the exported checkpoint with --model{' and its adapter with --adapter' if lora else ''}."
        )
    return record.model_copy(update={"location": base.location, "revision": base.revision, "adapter": lora})


def _find(recorded: Kind, name: Name | None, what: str, config: str) -> Kind:
    if recorded.revision is not None:
        if name not in (None, recorded.location):
            raise InputError(
                f"This bundle's {what} is the commit {recorded.revision} of {recorded.location} on the Hub, and {name} "
                f"cannot be checked against that. Drop --{what}: the commit is downloaded if it is not in the cache."
            )
        return recorded
    if name is not None:
        # It may have been uploaded to the Hub since, and only local files are identified by their content.
        found = locate(os.fspath(name), config=config)[0].downloaded()
        return recorded.model_copy(update={"location": found.location})
    if not Path(recorded.location).is_absolute():
        raise InputError(
            f"This bundle's {what} is {recorded.location}, and this machine's cache does not say where that is. "
            f"Name its folder with --{what}."
        )
    if not os.path.exists(recorded.location):  # noqa: PTH110  (Path.exists raises where a parent cannot be read)
        raise InputError(
            f"This bundle's {what} was exported from {recorded.location}, which is not there. "
            f"Say where it is now with --{what}."
        )
    return recorded


def _first_identity(source: Source) -> str:
    if source.revision is not None:
        return digest(source.location, source.revision)
    folder = Path(source.location)
    weights = next((found for pattern in FIRST_WEIGHT_FILES if (found := list(folder.glob(pattern)))), [])
    small = [path for pattern in FIRST_SMALL_FILES for path in folder.glob(pattern)]
    return digest({path.name: file_sha256(path) for path in weights + small})
