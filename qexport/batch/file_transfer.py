"""Files on their way between machines, and the local inputs of a plan that have to travel with it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy

from qexport.bundle.manifest import MANIFEST
from qexport.bundle.stored import StoredModel
from qexport.checkpoints.source import Adapter, Source
from qexport.data.pictures import choose_pictures
from qexport.data.reading import data_files
from qexport.host.cache import Entry, digest, file_sha256
from qexport.plan.plan import Plan

# Ray moves arrays through its object store without a copy on the heap.
Files = dict[str, numpy.ndarray]


class PictureFolder(NamedTuple):
    """Of which only the chosen pictures travel. They are chosen again from themselves."""

    path: Path


def pack(folder: Path, paths: Iterable[Path]) -> Files:
    return {path.relative_to(folder).as_posix(): _mapped(path) for path in paths if path.is_file()}


def pack_stored(folder: str) -> Files:
    """A quantized model or a bundle, without whatever else lies in its folder."""
    stored = StoredModel.open(folder)
    return pack(stored.path, [stored.path / name for name in (MANIFEST, *stored.manifest.files)])


def unpack(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.data)


def _mapped(path: Path) -> numpy.ndarray:
    return numpy.asarray(numpy.memmap(path, mode="r")) if path.stat().st_size else numpy.empty(0, numpy.uint8)


@dataclass(frozen=True)
class Parcel:
    """The files of one cache entry."""

    entry: Entry
    files: Files

    @classmethod
    def of_entry(cls, entry: Entry) -> "Parcel":
        with entry.lock:
            return cls(entry, pack(entry.folder, [path for path in entry.folder.glob("*") if entry.has(path.name)]))

    @classmethod
    def of_input(cls, local: Source | Path | PictureFolder) -> "Parcel":
        """A file or a folder of data, or those files of a checkpoint that an export reads."""
        if isinstance(local, Source):
            return cls(Entry("input", local.identity()), pack(local.folder(), local.files()))
        local, files = (
            (local, data_files(local)) if isinstance(local, Path) else (local.path, choose_pictures(local.path).files)
        )
        key = digest({file.relative_to(local.parent).as_posix(): file_sha256(file) for file in files})
        return cls(Entry("input", key), pack(local.parent, files))

    def store(self) -> Path:
        """Put the files into this machine's cache, and return their folder."""
        with self.entry.lock:
            for name, content in self.files.items():
                if not self.entry.has(name):
                    (self.entry.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    with self.entry.writing(name) as path:
                        path.write_bytes(content.data)
        return self.entry.folder


def local_inputs(plan: Plan) -> dict[str, Source | Path | PictureFolder]:
    """By the plan's field. What is on the Hub, each node downloads itself."""
    sources = {"model": plan.source, "adapter": plan.adapter}
    texts = {"calib_file": plan.calib_file, "eval_text": plan.eval_text}
    return {
        **{field: source for field, source in sources.items() if source and source.revision is None},
        **{field: Path(name) for field, name in texts.items() if name and not name.startswith("hf:")},
        **({"images": PictureFolder(Path(plan.images))} if plan.images else {}),
    }


def with_inputs(plan: Plan, parcels: Iterable[Parcel]) -> Plan:
    """The plan for this machine, given a parcel for each of its `local_inputs`."""
    moved: dict[str, str | Adapter] = {}
    for (field, local), parcel in zip(local_inputs(plan).items(), parcels, strict=True):
        folder = parcel.store()
        local = local.path if isinstance(local, PictureFolder) else local
        if isinstance(local, Path):
            moved[field] = str(_linked(folder, parcel.files, "data") / local.name)
            continue
        name = Path(local.location).name  # the bundle names it so; a model in Meta's format may be named by its file
        is_file = name in parcel.files
        linked = _linked(folder, parcel.files, "checkpoint" if is_file else name)
        location = str(linked / name if is_file else linked)
        moved[field] = Adapter(location=location) if field == "adapter" else location
    return plan.model_copy(update=moved)


def _linked(folder: Path, names: Iterable[str], folder_name: str) -> Path:
    """The files apart from the cache's checksums: transformers takes tokenizer.model.sha256 for a tokenizer."""
    linked = folder / ".linked" / folder_name
    for name in names:
        (linked / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (linked / name).symlink_to(folder / name)
    return linked
