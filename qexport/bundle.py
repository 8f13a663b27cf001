"""A finished bundle: opened with its checksums checked, and then used."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from qexport.cache import file_sha256
from qexport.errors import InputError
from qexport.events import Listener, ignore
from qexport.htp.sdk import check_host
from qexport.isolation import new_log, run_in_worker
from qexport.manifest import (
    MANIFEST,
    PROGRAM,
    QUANTIZED,
    Manifest,
    Quality,
    Verification,
    read_manifest,
)
from qexport.schema import Record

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
