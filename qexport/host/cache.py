"""The stage cache: results on disk, under a key made of everything that they depend on."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar

import filelock
import platformdirs
from pydantic import BaseModel

from qexport.files.paths import user_path
from qexport.host.system import IS_WINDOWS

RESULT = "result.json"
STAGES, LOGS, LOCATIONS = "stages", "logs", "locations"
# Only names that qexport gives are touched, since QEXPORT_CACHE may be a folder with other files in it.
KEY_PATTERN = "[0-9a-f]" * 32
ENTRY_PATTERN = f"{STAGES}/*/{KEY_PATTERN}"
LOG_PATTERN = f"{LOGS}/{'[0-9]' * 8}-{'[0-9]' * 6}-*.log"
OWN_PATTERNS = (
    ENTRY_PATTERN,
    f"{ENTRY_PATTERN}.lock",
    LOG_PATTERN,
    f"{LOCATIONS}/{KEY_PATTERN}",
    f"prompts/{KEY_PATTERN}.bin",
    f"sdk/{KEY_PATTERN}",
)
OWNER_ONLY, GROUP_AND_OTHERS = 0o700, 0o077
Model = TypeVar("Model", bound=BaseModel)


def cache_root() -> Path:
    return user_path(os.environ.get("QEXPORT_CACHE") or platformdirs.user_cache_dir("qexport"))


def private_folder(*names: str) -> Path:
    """A folder of the cache, made if need be. It holds users' texts and weights, so only its owner can read it."""
    folder = root = cache_root()
    root.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
    if not IS_WINDOWS:  # which has no modes; its cache lies in the user's own profile
        _close(root, PurePath())  # earlier releases left it open
    for name in names:
        (folder := folder / name).mkdir(OWNER_ONLY, exist_ok=True)
    return folder


def _close(root: Path, place: PurePath) -> None:
    """Shut others out of the highest folders that hold nothing but the cache, and leave the user's own as they are."""
    # Another process may prune a file, and a volume's top folder may belong to someone else.
    with suppress(FileNotFoundError, PermissionError):
        mode = stat.S_IMODE((root / place).stat().st_mode)
        if not mode & GROUP_AND_OTHERS:
            return
        if _is_all_cache(root, place):
            with suppress(PermissionError):
                return (root / place).chmod(mode & ~GROUP_AND_OTHERS)
        if _may_hold_cache(root, place):
            for child in (root / place).iterdir():
                _close(root, place / child.name)


def _is_all_cache(root: Path, place: PurePath) -> bool:
    if any(place.match(pattern) for pattern in OWN_PATTERNS):
        return True
    return _may_hold_cache(root, place) and all(
        _is_all_cache(root, place / child.name) for child in (root / place).iterdir()
    )


def _may_hold_cache(root: Path, place: PurePath) -> bool:
    parents = (parent for pattern in OWN_PATTERNS for parent in PurePath(pattern).parents)
    is_on_the_way = not place.parts or any(
        len(parent.parts) == len(place.parts) and place.match(str(parent)) for parent in parents
    )
    return is_on_the_way and (root / place).is_dir()


def digest(*parts: Any) -> str:
    """A short key for values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Entry:
    """A folder of files. A file counts once its checksum lies beside it, and for as long as the two agree."""

    kind: str
    key: str

    @property
    def folder(self) -> Path:
        return cache_root() / STAGES / self.kind / self.key

    @property
    def lock(self) -> filelock.BaseFileLock:
        """Held while the entry is built or read. The system releases it if its holder dies."""
        private_folder(STAGES, self.kind)
        return filelock.FileLock(self.folder.with_suffix(".lock"))

    def create(self) -> Path:
        return private_folder(STAGES, self.kind, self.key)

    def has(self, name: str) -> bool:
        try:
            intact = (self.folder / f"{name}.sha256").read_bytes() == file_sha256(self.folder / name).encode()
        except FileNotFoundError:
            return False
        os.utime(self.folder)  # pruning goes by last use
        return intact

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path to write to. The file takes its place only if the block finishes."""
        self.create()
        partial = self.folder / f"{name}.partial"
        try:
            yield partial
            (self.folder / f"{name}.sha256").write_text(file_sha256(partial))
            partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def discard(self, name: str) -> None:
        for file in (name, f"{name}.sha256"):
            (self.folder / file).unlink(missing_ok=True)

    def read(self, name: str, model: type[Model]) -> Model | None:
        return model.model_validate_json((self.folder / name).read_bytes()) if self.has(name) else None

    def write(self, name: str, value: BaseModel) -> None:
        with self.writing(name) as path:
            path.write_text(value.model_dump_json(), encoding="utf-8")

    def remember(self, model: type[Model], build: Callable[[], Model]) -> Model:
        """The entry's one result, built if it is missing or damaged."""
        with self.lock:
            value = self.read(RESULT, model)
            if value is None:
                value = build()
                self.write(RESULT, value)
            return value

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
