"""`summary.json`, and what a running batch tells its caller. Keys are added, never changed."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import SerializerFunctionWrapHandler, ValidationError, model_serializer

from qexport.batch.jobs import Job, JobSettings
from qexport.bundle.manifest import AnyManifest, Quality
from qexport.errors import GateError, InputError, QexportError
from qexport.events import Event
from qexport.files.schema import Record
from qexport.host.redaction import redacted

FORMAT_VERSION = 1
SUMMARY = "summary.json"
MAX_SUMMARY_BYTES = 64 * 1024 * 1024  # far more than the largest batch writes
Status = Literal["exported", "up_to_date", "failed", "unfinished"]


class JobResult(Record):
    name: str
    status: Status
    settings: JobSettings
    bundle: str | None = None  # or the folder of a quantized model
    error: str | None = None
    error_kind: str | None = None
    figures: dict[str, Any] | None = None  # of a failed gate
    log: str | None = None
    size_bytes: int | None = None  # the manifest's `model_bytes`
    seconds: float = 0  # in this run
    quality: Quality | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, job: Job, outcome: AnyManifest | QexportError, seconds: float = 0, status: Status = "exported") -> Self:
        common = {"name": job.name, "settings": job.settings, "seconds": round(seconds, 1)}
        if isinstance(outcome, QexportError):
            log = str(outcome.log) if outcome.log else None
            figures = outcome.figures if isinstance(outcome, GateError) else None
            failure = {"error": str(outcome), "error_kind": outcome.kind, "figures": figures, "log": log}
            return cls.model_validate(common | failure | {"status": "failed"})
        bundle = {"status": status, "bundle": job.settings.out, "size_bytes": outcome.model_bytes}
        report = {"quality": outcome.quality, "notes": outcome.notes, "warnings": outcome.warnings}
        return cls.model_validate(common | bundle | report)


class BatchSummary(Record):
    format_version: int = FORMAT_VERSION
    file: str
    out: str
    seconds: float
    jobs: list[JobResult]

    @property
    def failed(self) -> list[JobResult]:
        return [job for job in self.jobs if job.status == "failed"]

    @property
    def error(self) -> dict[str, Any] | None:
        """The failed jobs as one failure, in the form that every command gives it."""
        if not self.failed:
            return None
        lines = (f"{job.name}: {job.error}" + (f"\n  Log: {job.log}" if job.log else "") for job in self.failed)
        return QexportError("\n".join([f"{len(self.failed)} of {len(self.jobs)} jobs failed.", *lines])).details()

    @model_serializer(mode="wrap")
    def _with_error(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return serialize(self) | ({"error": self.error} if self.error else {})

    def without_folders(self) -> dict[str, Any]:
        """As it is saved and printed: a bundle is relative to the summary, and a log to the cache."""
        content = json.loads(self.model_dump_json())
        shown: dict[str, Any] = redacted(content)
        for job, original in zip(shown["jobs"], content["jobs"], strict=True):
            job["quality"] = original["quality"]  # a model's answer may look like a path
        return shown

    def save(self) -> None:
        partial = Path(self.out) / f".{SUMMARY}.partial"
        try:
            partial.write_text(
                json.dumps(self.without_folders(), indent=2, ensure_ascii=False) + "\n", encoding="utf-8"
            )
            partial.replace(partial.with_name(SUMMARY))
        finally:
            partial.unlink(missing_ok=True)


class _AnySummary(Record):
    """What a summary of any release holds."""

    format_version: int
    file: str
    out: str
    seconds: float
    jobs: list[dict[str, Any]]


def check_summary(out: Path) -> None:
    """Refuse a folder whose `summary.json` no batch wrote."""
    file = out / SUMMARY
    if os.path.lexists(file) and not _is_summary(file):
        raise InputError(
            f"{file} is not a batch's summary, and would be overwritten. Move it, or choose another --out."
        )


def _is_summary(file: Path) -> bool:
    try:
        if not file.is_file() or file.stat().st_size > MAX_SUMMARY_BYTES:
            return False
        _AnySummary.model_validate_json(file.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, ValidationError):
        return False
    return True


BatchListener = Callable[[str, Event | JobResult], None]  # a job's name, and its progress or, last, its result


@dataclass(frozen=True)
class Finished:
    """The Ray driver's last message about a job. With a manifest, the bundle is complete in the incoming folder."""

    outcome: AnyManifest | QexportError
    seconds: float


Send = Callable[[tuple[str, Event | Finished]], None]
