"""A release in a folder, such as one that a web server serves."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from qexport.bundle.manifest import read_any_manifest
from qexport.bundle.release.index import (
    EMPTY,
    FILES,
    INDEX,
    MAX_INDEX_BYTES,
    Index,
    ReleasedFile,
    foreign_index,
    parse_index,
)
from qexport.bundle.release.store import Store, Upload
from qexport.errors import InputError, QexportError
from qexport.events import Notice, Reporter
from qexport.host.cache import file_sha256

# The lock lies in the target, since publishers may be different users or machines. Its holder alone writes PARTIAL.
LOCK, PARTIAL = ".qexport-release.lock", ".qexport-release.partial"


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for place in (folder, *folder.parents):
            if _is_bundle(place):
                raise InputError(f"The target {folder} is inside the bundle {place}. Choose another --to.")
        for place in (folder, folder / FILES):
            if os.path.lexists(place) and not place.is_dir():
                raise InputError(f"{place} is not a folder, and the release needs one there. Choose another --to.")

    def __str__(self) -> str:
        return str(self._folder)

    @contextmanager
    def opened(self, report: Reporter) -> Iterator[None]:
        lock = filelock.FileLock(self._folder / LOCK)
        try:
            self.read_index()  # a folder that is refused gets no lock either
            (self._folder / FILES).mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            report.listener(Notice(f"Waiting for another process that publishes to {self}."))
            lock.acquire()
        except OSError as error:
            raise InputError(f"The target {self} cannot be written: {error.strerror}. Choose another --to.") from error
        try:
            yield
        except OSError as error:
            raise QexportError(f"Publishing to {self} failed: {error}. Any earlier release is whole.") from error
        finally:
            lock.release()

    def read_index(self) -> Index:
        file = self._folder / INDEX
        if not os.path.lexists(file):
            return EMPTY
        if file.is_symlink() or not file.is_file() or file.stat().st_size > MAX_INDEX_BYTES:
            raise foreign_index(self)
        return parse_index(file.read_bytes(), self)

    def holds(self, file: ReleasedFile) -> bool:
        path = self._folder / file.path
        return path.is_file() and file_sha256(path) == file.sha256

    def add(self, uploads: list[Upload], report: Reporter) -> None:
        for done, (source, file) in enumerate(uploads):
            report(done, len(uploads))
            with _replacing(self._folder / file.path) as partial:
                shutil.copyfile(source, partial)
                if file_sha256(partial) != file.sha256:
                    raise QexportError(f"{source} changed while it was published. Run the command again.")

    def write_index(self, index: Index) -> None:
        with _replacing(self._folder / INDEX) as partial:
            partial.write_bytes(index.encoded())


def _is_bundle(folder: Path) -> bool:
    """Or a quantized model. Web sites have a manifest.json too."""
    try:
        read_any_manifest(folder)
    except InputError:
        return False
    return True


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. Its content is on the disk before it takes the name, so a power cut does no harm."""
    partial = path.with_name(PARTIAL)
    partial.unlink(missing_ok=True)  # of a publisher that was killed
    try:
        yield partial
        _flush(partial, os.O_RDWR)
        partial.replace(path)
        with suppress(OSError):  # Windows and some network file systems cannot flush a folder
            _flush(path.parent, os.O_RDONLY)
    finally:
        partial.unlink(missing_ok=True)


def _flush(path: Path, access: int) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
