"""A quantized model's folder or a bundle, opened with its checksums checked."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from qexport.bundle.answer_report import Answers, Baseline
from qexport.bundle.manifest import (
    MANIFEST,
    PROGRAM,
    QUANTIZED,
    QUANTIZED_ENCODER,
    AnyManifest,
    Manifest,
    PictureQuality,
    Quality,
    read_any_manifest,
    read_manifest,
)
from qexport.data.preamble import Preamble
from qexport.errors import InputError
from qexport.files.paths import user_path
from qexport.files.schema import Record
from qexport.host.cache import digest, file_sha256
from qexport.runners.records import ENCODER, EVICTOR, TOKEN_TABLE

Backend = Literal["sim", "emulator", "float"]


class Evaluation(Record):
    quality: Quality | None = None
    pictures: PictureQuality | None = None
    answers: Answers | None = None
    baseline: Baseline | None = None
    tasks: dict[str, dict[str, dict[str, float]]] = {}  # task -> "float" or the backend -> metric -> value


@dataclass(frozen=True)
class StoredModel:
    """A folder that holds a quantized model. A bundle is one too."""

    path: Path
    manifest: AnyManifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read the manifest and check every file against it."""
        folder = user_path(path)
        manifest = cls._read(folder)
        needed = {PROGRAM, QUANTIZED} if isinstance(manifest, Manifest) else {QUANTIZED}
        if isinstance(manifest, Manifest) and manifest.settings.sinks:
            needed.add(EVICTOR)
        if manifest.pictures:
            needed |= {QUANTIZED_ENCODER, *((ENCODER, TOKEN_TABLE) if isinstance(manifest, Manifest) else ())}
        if unlisted := needed - set(manifest.files):
            raise InputError(f"{folder / MANIFEST} has no checksum for {min(unlisted)}. Export the bundle again.")
        for name, record in manifest.files.items():
            file = folder / name
            if not file.resolve().is_relative_to(folder.resolve()):
                raise InputError(f"{file} is a link that leaves the bundle. Copy the bundle with its links resolved.")
            if not file.is_file() or file.stat().st_size != record.bytes or file_sha256(file) != record.sha256:
                raise InputError(f"{file} is missing or does not match its checksum. Copy or export the bundle again.")
        return cls(folder, manifest)

    @property
    def preamble(self) -> Preamble:
        return Preamble.stored_in(self.path, self.manifest.files)

    def require_encoder(self) -> None:
        if self.manifest.pictures is None:
            raise InputError(f"{self.path.name} has no image encoder. Export a vision model with --images FOLDER.")

    @property
    def identity(self) -> str:
        """Stands for all that `compile` reads of it."""
        return digest(self.manifest.model_dump(mode="json", exclude={"seconds", "checksum", "batch"}))

    @staticmethod
    def _read(folder: Path) -> AnyManifest:
        return read_any_manifest(folder)


@dataclass(frozen=True)
class StoredBundle(StoredModel):
    manifest: Manifest

    @staticmethod
    def _read(folder: Path) -> Manifest:
        return read_manifest(folder)


class EvalRequest(NamedTuple):
    text: str | None
    tokens: int
    tasks: list[str]
    limit: int | None = None  # of each task's examples, and of the conversations to answer
    answers: bool = False
    baseline: StoredModel | None = None
    preamble: Preamble = Preamble()  # as the flags give it
    pictures: Sequence[Path] = ()
