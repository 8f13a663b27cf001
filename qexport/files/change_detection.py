"""Tells, without reading them again, whether files have been written to."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from qexport.errors import QexportError


@dataclass(frozen=True)
class Stamps:
    files: dict[Path, tuple[int, ...] | None]

    @classmethod
    def of(cls, files: Iterable[Path]) -> Self:
        return cls({file: _stamp(file) for file in files})

    def check(self) -> None:
        for file, stamp in self.files.items():
            if _stamp(file) != stamp:
                raise QexportError(
                    f"{file} changed while it was in use. Run the command again once it is saved, "
                    "or on a copy that training does not write to."
                )


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    # A copy can restore the time of modification, but not that of the last change.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
