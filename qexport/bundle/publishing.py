"""Writes a bundle whole or not at all, and never over anything but a bundle."""

import glob
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from qexport.bundle.describe import readme_of
from qexport.bundle.manifest import (
    MANIFEST,
    README,
    AnyManifest,
    FileRecord,
    read_any_manifest,
)
from qexport.errors import InputError, QexportError
from qexport.host.cache import Entry, digest, file_sha256
from qexport.host.pruning import CLOCK_SLACK_SECONDS

INSIDE = ".qexport-partial-"  # starts the name of a work folder inside the output


def seal(folder: Path, manifest: AnyManifest) -> AnyManifest:
    """Write the README and then the manifest, with the checksums of everything else in the folder."""

    def record(path: Path) -> FileRecord:
        return FileRecord(bytes=path.stat().st_size, sha256=file_sha256(path))

    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files = {name: record(path) for name, path in paths.items() if name not in (MANIFEST, README)}
    (folder / README).write_text(readme_of(manifest.model_copy(update={"files": files})), encoding="utf-8")
    return write_manifest(folder, manifest.model_copy(update={"files": files | {README: record(folder / README)}}))


def write_manifest(folder: Path, manifest: AnyManifest) -> AnyManifest:
    manifest = manifest.model_copy(update={"checksum": _manifest_checksum(manifest.model_dump_json())})
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return manifest


def edited_file(folder: Path, manifest: AnyManifest) -> str | None:
    """The name of a file of the bundle that is there, and is not what the export wrote."""
    if manifest_was_edited(folder, manifest):
        return MANIFEST
    present = (name for name in manifest.files if (folder / name).is_file())
    return next((name for name in present if file_sha256(folder / name) != manifest.files[name].sha256), None)


def manifest_was_edited(folder: Path, manifest: AnyManifest) -> bool:
    return manifest.checksum not in (None, _manifest_checksum((folder / MANIFEST).read_text(encoding="utf-8-sig")))


def _manifest_checksum(text: str) -> str:
    return digest(json.loads(text) | {"checksum": None})


def check_output(out: Path, force: bool) -> None:
    """Refuse an output that cannot be written, or whose replacement would lose something."""
    existing = next(path for path in (out, *out.parents) if os.path.lexists(path))
    try:
        if existing == out:
            _check_replaceable(out, force)
        # Not with tempfile, which on Windows answers a refusal by trying name after name.
        (trial := _work_folder(existing, INSIDE)).mkdir()
        trial.rmdir()
    except OSError as error:
        raise InputError(f"The output {out} cannot be written: {error.strerror}. Choose another --out.") from error


def _check_replaceable(out: Path, force: bool) -> None:
    own = _listed_paths(out)
    for folder in out.glob(f"{INSIDE}*"):  # a process killed between two moves leaves a bundle split across the two
        own |= {path for path in _listed_paths(folder) if not (folder / path).exists()}
    others = sorted({path.relative_to(out) for path in _walk(_entries(out))} - own) if out.is_dir() else [out]
    if not others and not os.path.lexists(out / MANIFEST):
        return
    if not force:
        raise InputError(f"The output {out} exists. Choose another --out, or replace a bundle with --force.")
    if not _listed_paths(out):
        raise InputError(f"The output {out} is not a bundle, so --force leaves it. Choose another --out.")
    if others:
        raise InputError(f"The output {out} also holds {others[0]}, which --force would delete. Move that first.")


def _listed_paths(folder: Path) -> set[Path]:
    """The files of the manifest in a folder, and their folders. Empty if it has none."""
    try:
        files = [Path(name) for name in (MANIFEST, *read_any_manifest(folder).files)]
    except InputError:
        return set()
    return {path for file in files for path in (file, *file.parents)}


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, its manifest first. Work folders do not count, nor what a fresh ext4 volume comes with."""
    entries = (path for path in folder.iterdir() if not path.name.startswith(INSIDE) and path.name != "lost+found")
    return sorted(entries, key=lambda path: path.name != MANIFEST)


def _walk(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path.iterdir())


@contextmanager
def staging(out: Path, force: bool) -> Iterator[Path]:
    """Yield a path for a folder whose content appears in `out` if the block finishes.

    A new `out` appears in one step. One that exists is kept, since it may be a mount point or a shell's current
    folder, and has a mode and an owner. It is no bundle to a reader until the manifest arrives, which comes last.
    """
    beside = f".{out.name[:50]}.partial-"
    _remove_abandoned(out.parent, beside)
    folder = _work_folder(out, INSIDE) if out.is_dir() else _work_folder(out.parent, beside)
    try:
        yield folder
        with Entry("publishing", digest(str(out))).lock:
            _publish(folder, out, force)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _work_folder(parent: Path, prefix: str) -> Path:
    return parent / f"{prefix}{os.getpid()}-{os.urandom(4).hex()}"


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for folder in parent.glob(f"{glob.escape(prefix)}*"):
        process = folder.name.removeprefix(prefix).partition("-")[0]
        if process.isdecimal() and not _may_have_written(int(process), folder):
            shutil.rmtree(folder, ignore_errors=True)


def _may_have_written(process: int, folder: Path) -> bool:
    """In a container every run has the same process id, so it is not enough that the process exists."""
    try:
        return psutil.Process(process).create_time() < folder.stat().st_mtime + CLOCK_SLACK_SECONDS
    except (psutil.NoSuchProcess, FileNotFoundError):
        return False
    except psutil.AccessDenied:
        return True


def _publish(folder: Path, out: Path, force: bool) -> None:
    check_output(out, force)  # another export may have finished meanwhile
    try:
        if out.is_dir():
            _exchange_content(folder, out)
            _remove_abandoned(out, INSIDE)
        else:
            folder.rename(out)
    except OSError as error:
        raise QexportError(f"The bundle could not be moved to {out}: {error.strerror}.") from error


def _exchange_content(folder: Path, out: Path) -> None:
    """The old manifest leaves first and the new one arrives last. An error or a signal puts everything back."""
    replaced = _work_folder(out, INSIDE)
    moves = [(path, replaced / path.name) for path in _entries(out)]
    moves += [(path, out / path.name) for path in reversed(_entries(folder))]
    begun = []
    try:
        replaced.mkdir()
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        shutil.rmtree(replaced, ignore_errors=True)
        raise
    shutil.rmtree(replaced, ignore_errors=True)
