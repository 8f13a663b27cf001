"""A bundle on disk: opened with its checksums checked, and written whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import psutil
from pydantic import ValidationError

from qexport.cache import file_sha256
from qexport.describe import bundle_readme
from qexport.errors import InputError, QexportError
from qexport.events import Listener, ignore
from qexport.htp.sdk import check_host
from qexport.isolation import new_log, run_in_worker
from qexport.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    PROGRAM,
    QUANTIZED,
    README,
    FileRecord,
    Manifest,
    Quality,
    Verification,
)
from qexport.schema import Record, problems
from qexport.textfile import read_text

MAX_MANIFEST_CHARACTERS = 1024 * 1024
Backend = Literal["sim", "emulator", "float"]


class Evaluation(Record):
    quality: Quality | None = None
    tasks: dict[str, dict[str, dict[str, float]]] = {}  # task -> "float" or the backend -> metric -> value


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read a bundle's manifest and check every file against it."""
        folder = Path(path).expanduser().absolute()
        manifest = read_manifest(folder)
        for name in {PROGRAM, QUANTIZED} - set(manifest.files):
            raise InputError(f"{folder / MANIFEST} has no checksum for {name}. Export the bundle again.")
        for name, record in manifest.files.items():
            file = folder / name
            if not file.resolve().is_relative_to(folder.resolve()):
                raise InputError(f"{file} is a link that leaves the bundle. Copy the bundle with its links resolved.")
            if not file.is_file() or file.stat().st_size != record.bytes or file_sha256(file) != record.sha256:
                raise InputError(f"{file} is missing or does not match its checksum. Copy or export the bundle again.")
        return cls(folder, manifest)

    def generate(
        self,
        prompt: str,
        *,
        backend: Backend = "sim",
        max_tokens: int = 128,
        chat: bool = True,
        listener: Listener = ignore,
    ) -> str:
        """The greedy answer to a prompt. `listener` receives it piece by piece."""
        text: str = self._run("generate", listener, backend, prompt, max_tokens, chat)
        return text

    def evaluate(
        self,
        *,
        text: str | os.PathLike[str] | None = None,
        tokens: int = 4096,
        tasks: Sequence[str] = (),
        limit: int | None = None,
        backend: Backend = "sim",
        listener: Listener = ignore,
    ) -> Evaluation:
        """Compare with the float model on the first `tokens` of a text file, on lm-eval tasks, or on both."""
        if text is None and not tasks:
            raise InputError("There is nothing to evaluate on. Give --eval-text FILE or --tasks NAME.")
        file = None if text is None else Path(text).expanduser().absolute()
        names = [tasks] if isinstance(tasks, str) else list(tasks)
        result: Evaluation = self._run("evaluate", listener, backend, file, tokens, names, limit)
        return result

    def verify(self, *, listener: Listener = ignore) -> Verification:
        """Repeat the contract and emulator checks. Raises GateError on a mismatch."""
        result: Verification = self._run("verify", listener)
        return result

    def _run(self, function: str, listener: Listener, *arguments: Any) -> Any:
        check_host()
        return run_in_worker(
            f"qexport.runtime.use:{function}", self, *arguments, listener=listener, log=new_log(function)
        )


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST
    if not os.path.isfile(file):  # noqa: PTH113  (Path.is_file raises for a name that is too long)
        raise InputError(f"{folder} is not a bundle: it has no {MANIFEST}. Give the folder that an export wrote.")
    try:
        content = json.loads(read_text(file, "manifest", MAX_MANIFEST_CHARACTERS))
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"{file} has format {version}, and this qexport reads up to {FORMAT_VERSION}. "
                f"It needs qexport {content['versions']['qexport']} or later."
            )
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{file} is damaged: {next(problems(error))[1]} Export the bundle again.") from error
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{file} is not a qexport manifest ({error!r}). Export the bundle again.") from error


def seal(folder: Path, manifest: Manifest) -> Manifest:
    """Write the README and then the manifest, with the checksums of everything else in the folder."""

    def record(path: Path) -> FileRecord:
        return FileRecord(bytes=path.stat().st_size, sha256=file_sha256(path))

    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files = {name: record(path) for name, path in paths.items() if name not in (MANIFEST, README)}
    (folder / README).write_text(bundle_readme(manifest.model_copy(update={"files": files})), encoding="utf-8")
    manifest = manifest.model_copy(update={"files": files | {README: record(folder / README)}})
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return manifest


def check_output(out: Path, force: bool) -> None:
    """Refuse an output that cannot be written, or whose replacement would lose something."""
    existing = next(path for path in (out, *out.parents) if os.path.lexists(path))
    if existing == out and not (out.is_dir() and not any(out.iterdir())):
        if not force:
            raise InputError(f"The output {out} exists. Choose another --out, or replace a bundle with --force.")
        try:
            own = {MANIFEST, *(Path(name).parts[0] for name in read_manifest(out).files)}
        except InputError as error:
            raise InputError(
                f"The output {out} is not a bundle, so --force leaves it. Choose another --out."
            ) from error
        if others := sorted({path.name for path in out.iterdir()} - own):
            raise InputError(f"The output {out} also holds {others[0]}, which --force would delete. Move that first.")
    try:
        tempfile.TemporaryFile(dir=out.parent if existing == out else existing).close()
    except OSError as error:
        raise InputError(f"The output {out} cannot be written: {error.strerror}. Choose another --out.") from error


@contextmanager
def staging(out: Path, force: bool) -> Iterator[Path]:
    """Yield a path beside `out`, for a folder that becomes `out` in one step if the block finishes."""
    prefix = f".{out.name[:100]}.partial-"
    for stale in out.parent.iterdir() if out.parent.is_dir() else ():
        process = stale.name.removeprefix(prefix).partition("-")[0]
        if stale.name.startswith(prefix) and process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(stale, ignore_errors=True)
    folder = out.with_name(f"{prefix}{os.getpid()}-{os.urandom(4).hex()}")
    try:
        yield folder
        _publish(folder, out, force)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _publish(folder: Path, out: Path, force: bool) -> None:
    check_output(out, force)  # another export may have finished meanwhile
    replaced = folder.with_name(folder.name.replace(".partial-", ".replaced-"))
    try:
        if force:
            with suppress(FileNotFoundError):
                out.rename(replaced)
        folder.rename(out)
    except OSError as error:
        raise QexportError(f"The bundle could not be moved to {out}: {error.strerror}.") from error
    finally:
        if replaced.exists() and not out.exists():
            replaced.rename(out)
        shutil.rmtree(replaced, ignore_errors=True)
