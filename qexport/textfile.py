"""Reading the text files that users write."""

from pathlib import Path

from qexport.errors import InputError


def read_text(path: Path, what: str, characters: int) -> str:
    """At most the first `characters` of a UTF-8 file, without a BOM and with plain line ends."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(characters)
        text.encode()
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        raise InputError(f"The {what} {path} is not UTF-8 text at line {line}. Save it as UTF-8.") from error
    return text
