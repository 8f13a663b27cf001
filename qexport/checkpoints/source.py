"""Where a checkpoint is: a short name, a Hub repository, a folder or a file. Nothing here imports torch."""

import functools
import glob
import os
import re
from pathlib import Path
from typing import Any, Self

from qexport.checkpoints import contents, formats, hub, meta
from qexport.checkpoints.contents import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    PARAMS,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
)
from qexport.errors import InputError
from qexport.files.paths import user_path
from qexport.files.schema import Record
from qexport.files.yamlfile import read_table
from qexport.host.cache import digest, file_sha256

WEIGHT_SUFFIXES = (*meta.SUFFIXES, ".safetensors", ".bin", ".gguf")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
NO_ADAPTER = "none"


@functools.cache
def short_names() -> dict[str, str]:
    return dict(read_table(Path(__file__).with_name("names.yaml")))


class Source(Record):
    """A model: one commit of a Hub repository, or with no revision the absolute path of a folder or of Meta's file."""

    location: str
    revision: str | None = None

    def folder(self) -> Path:
        """Where the files are. They are downloaded if they are not here yet."""
        if self.revision is None:
            path = Path(self.location)
            return path.parent if path.is_file() else path
        folder = hub.download(self.location, self.revision, [*self._small_files()])
        for name in self._weight_names(folder):
            hub.download(self.location, self.revision, [*self._small_files(), glob.escape(name)])
            if (folder / name).is_file():
                shards = contents.shards_of(folder / name)
                return hub.download(self.location, self.revision, [*map(glob.escape, shards)])
        return folder

    def downloaded(self) -> Self:
        """The same files as a local source, which never asks the network."""
        return (
            self
            if self.revision is None
            else self.model_copy(update={"location": str(self.folder()), "revision": None})
        )

    def file_names(self) -> list[str]:
        """Those at the top and in subfolders, relative to the top. Nothing is downloaded."""
        if self.revision is not None:
            return hub.list_files(self.location, self.revision)
        # What lies in the subfolders beside a single file has nothing to do with it.
        patterns = ("*",) if Path(self.location).is_file() else ("*", "*/*")
        top = self.folder()
        return [name for pattern in patterns for name in glob.glob(pattern, root_dir=top)]  # noqa: PTH207

    def meta_file(self) -> Path | None:
        """The weights, if they are in the format of Meta or llama2.c."""
        return meta.weights_in(Path(self.location)) if self.revision is None else None

    def weight_forms(self) -> list[Path]:
        """Each file or index that holds all the weights. The first is the one that is read."""
        if file := self.meta_file():
            return [file]
        folder = self.folder()
        names = self._weight_names(folder)
        if forms := [folder / name for name in names if (folder / name).is_file()]:
            return forms
        raise InputError(f"{self.location} has no weights: it holds none of {', '.join(names)}.")

    def check_one_save(self) -> None:
        """save_pretrained leaves an earlier single file beside new shards, and transformers then reads the old one."""
        names = self.file_names()
        for single in ("model.safetensors", "pytorch_model.bin"):
            stem, _, suffix = single.partition(".")
            shards = [name for name in names if re.fullmatch(rf"{stem}-\d+-of-\d+\.{suffix}", name)]
            if shards and single in names and single + contents.INDEX in names:
                raise InputError(
                    f"{self.location} holds two saves of its weights: {single}, and shards such as {min(shards)}. "
                    "Remove the older one, or export a copy without it."
                )

    def weights(self) -> list[Path]:
        """The files with the tensors, once their headers are found to be sound."""
        return contents.weight_files(self.weight_forms()[0])

    def files(self) -> list[Path]:
        """All that an export reads."""
        local = self.downloaded()
        small = [file for pattern in self._small_files() for file in local.folder().glob(pattern) if file.is_file()]
        return sorted({*small, local.weight_forms()[0], *local.weights()})

    def identity(self) -> str:
        """Changes whenever the content does."""
        if self.revision is not None:
            return digest(self.location, self.revision)
        folder, files = self.folder(), (file for file in self.files() if file.name not in PROCESSOR_FILES)
        return digest({file.relative_to(folder).as_posix(): file_sha256(file) for file in files})

    def processor_identity(self) -> str:
        """Apart from `identity`, by which bundles without pictures find their float model."""
        files = (self.folder() / name for name in PROCESSOR_FILES if self.revision is None)
        return digest([file_sha256(file) for file in files if file.is_file()])

    def _small_files(self) -> list[str]:
        return [CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES, *([PARAMS] if self.meta_file() else [])]

    def _weight_names(self, folder: Path) -> tuple[str, ...]:
        return contents.model_weight_names(folder)


class Adapter(Source):
    """A PEFT adapter. A model that shares its folder is no part of it."""

    def meta_file(self) -> None:
        return None

    def _small_files(self) -> list[str]:
        return [ADAPTER_CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES]

    def _weight_names(self, folder: Path) -> tuple[str, ...]:
        return contents.ADAPTER_WEIGHTS


def means_no_adapter(name: str) -> bool:
    """Whether --adapter says to merge none, not even one that lies beside the model. A folder of that name is first."""
    return name.strip().lower() == NO_ADAPTER and not user_path(name).is_dir()


def locate(name: str, revision: str | None = None, config: str = CONFIG) -> tuple[Source, dict[str, Any]]:
    """Find a model, or with ADAPTER_CONFIG an adapter, and read its config. Only that is downloaded."""
    what, kind = ("model", Source) if config == CONFIG else ("adapter", Adapter)
    path = user_path(name)
    is_local = bool(name) and os.path.exists(path)  # noqa: PTH110  (Path.exists raises for a name that is too long)
    if name.lower().endswith(".gguf") and not os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"The {what} {name} {formats.GGUF if config == CONFIG else formats.GGUF_ADAPTER}")
    if is_local:
        if revision:
            raise InputError(
                f"The revision {revision!r} applies to a Hub repository, and {name} is on this machine. Drop it.",
                key="revision",
            )
        # A file stays a link: the Hub's cache keeps its target apart from the files that belong beside it.
        place = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        source = kind(location=str(place))
        if file := source.meta_file():
            return source, meta.read_params(file).config()
        if not place.is_dir():
            raise InputError(
                f"The {what} {name} is a file, and only a model in Meta's format (.pth or .pt) can be one. "
                f"Give the folder that save_pretrained wrote, with its {config}."
            )
        file = place / config if (place / config).is_file() else None
    else:
        repository = _repository(name, what)
        file = hub.download_config(repository, revision, config)
        source = kind(location=repository, revision=file.parent.name if file else revision or "main")

    settings = contents.read_json(file) if file else None
    if problem := _other_format(source, config, settings):
        raise InputError(f"The {what} {name} {problem}")
    return source, settings or {}


def _repository(name: str, what: str) -> str:
    repository = short_names().get(name.strip().lower(), name)
    if name.lower().endswith(WEIGHT_SUFFIXES):
        raise InputError(f"The {what} file {name} does not exist. Check the path.")
    if not HUB_ID.fullmatch(repository):
        raise InputError(
            f"The {what} {name!r} is not a folder, a Hub id such as owner/name, or a short name. "
            "Check the path; `qexport models` lists the short names."
        )
    return repository


def _other_format(source: Source, config: str, settings: dict[str, Any] | None) -> str | None:
    """What it is and the way forward, if it is not what was asked for. `settings` is None if it has no config."""
    names = source.file_names()
    if problem := formats.embedding_model(names):
        return problem
    if config == ADAPTER_CONFIG:
        if settings is None:
            return formats.instead_of_config(names, config)
        return formats.MLX_ADAPTER if formats.is_mlx_adapter(settings) else None
    if settings is not None and (settings.get("transformers_weights") or set(names) & set(contents.MODEL_WEIGHTS)):
        return None
    if ADAPTER_CONFIG in names and not any(map(formats.SHARD.fullmatch, names)):
        return formats.adapter_as_model(_read_adapter_config(source))
    return formats.instead_of_config(names, config) if settings is None else formats.instead_of_weights(names)


def _read_adapter_config(source: Source) -> dict[str, Any]:
    if source.revision is None:
        return contents.read_json(source.folder() / ADAPTER_CONFIG)
    file = hub.download_config(source.location, source.revision, ADAPTER_CONFIG)
    return contents.read_json(file) if file else {}


def check_weights(path: Path) -> None:
    """Refuse a local model whose weights are absent, cut short or only pointers."""
    Source(location=str(path)).weights()


def check_tokenizer(path: Path) -> None:
    folder = Source(location=str(path)).folder()
    if not contents.has_tokenizer(folder):
        raise InputError(f"{folder} has no tokenizer (tokenizer.json or tokenizer.model). Put the model's own there.")
