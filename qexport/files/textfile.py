"""Reading the text files that users write."""

import bz2
import gzip
import lzma
import stat
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qexport.errors import InputError

# Enough for the largest number of tokens that an export takes from one file.
CORPUS_CHARACTERS = 4 * 1024 * 1024
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_text(path: Path, what: str, characters: int) -> str:
    """The first `characters` of a UTF-8 file, which may be compressed, without a BOM and with plain line ends."""
    opener = COMPRESSED.get(path.suffix.lower(), open)
    lines: list[str] = []
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            while line := file.readline(characters):
                lines.append(line)
                characters -= len(line)
    except UnicodeDecodeError as error:
        number = len(lines) + error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"The {what} {path} is not UTF-8 text at line {number}. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"Cannot read the {what} {path}: {reason}. Check the path.") from error
        raise InputError(f"The {what} {path} is no whole {path.suffix} file. Compress or download it again.") from None
    return "".join(lines)


def check_regular_file(path: Path, what: str) -> None:
    """For a file that is read more than once, and by other processes."""
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if stat.S_ISDIR(mode):
        raise InputError(f"The {what} {path} is a folder. Name one file in it.")
    if not stat.S_ISREG(mode):
        raise InputError(f"The {what} {path} is a pipe or a device, which can be read only once. Save it to a file.")


def read_corpus(path: Path, what: str) -> str:
    """The start of a calibration or evaluation text, which may be of any size."""
    check_regular_file(path, what)
    text = read_text(path, what, CORPUS_CHARACTERS).strip()
    if not text:
        raise InputError(f"The {what} {path} is empty. Give a file with a few pages of text like the model will see.")
    if "\0" in text:
        raise InputError(f"The {what} {path} holds NUL bytes, so it is binary. Save it as UTF-8 text.")
    return text
