"""Finding known causes in a runner's log or a logcat."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from qexport.errors import InputError
from qexport.files.schema import Record, Settings
from qexport.files.yamlfile import read_table

MAX_LOG_BYTES = 64 * 1024 * 1024
QUOTED_CHARACTERS = 120  # on either side of a match


class LogPattern(Settings):
    patterns: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    only_with: str = ""
    effect_of: tuple[str, ...] = ()
    cause: str
    cure: str | None = None


class Finding(Record):
    id: str
    line_number: int
    line: str
    cause: str
    cure: str | None


class Explanation(Record):
    causes: list[Finding]  # empty if the log is unknown
    harmless: list[Finding]

    def __str__(self) -> str:
        parts = [
            f"Cause: {item.cause}\nCure: {item.cure}\n  line {item.line_number}: {item.line}" for item in self.causes
        ] or ["The cause is unknown: the log holds no failure that qexport recognizes."]
        parts += [f"Harmless: {item.cause}\n  line {item.line_number}: {item.line}" for item in self.harmless]
        return "\n\n".join(parts)


@functools.cache
def signatures() -> dict[str, LogPattern]:
    return {name: LogPattern(**row) for name, row in read_table(Path(__file__).with_name("signatures.yaml")).items()}


def explain(log: str) -> Explanation:
    """The known causes in a log's text, and the lines that only look like failures."""
    found = _without_effects(list(_findings(log, hints=False)))
    causes = [item for item in found if item.cure] or _without_effects(list(_findings(log, hints=True)))
    return Explanation(causes=causes, harmless=[item for item in found if not item.cure])


def _without_effects(found: list[Finding]) -> list[Finding]:
    names = {item.id for item in found}
    return [item for item in found if names.isdisjoint(signatures()[item.id].effect_of)]


def _findings(log: str, hints: bool) -> Iterator[Finding]:
    for name, signature in signatures().items():
        matches = (re.search(pattern, log) for pattern in (signature.hints if hints else signature.patterns))
        if (match := next(filter(None, matches), None)) and re.search(signature.only_with, log):
            before = log[max(0, match.start() - QUOTED_CHARACTERS) : match.start()].rpartition("\n")[2]
            after = log[match.start() : match.end() + QUOTED_CHARACTERS].partition("\n")[0]
            yield Finding(
                id=name,
                line_number=log.count("\n", 0, match.start()) + 1,
                line=printable(before + after).strip(),
                cause=signature.cause,
                cure=signature.cure,
            )


def printable(text: str) -> str:
    """Without colour codes, or control characters that a terminal would obey."""
    return re.sub(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def read_log(stream: BinaryIO, name: str) -> str:
    """A logcat may hold any bytes, and PowerShell saves one as UTF-16."""
    content = stream.read(MAX_LOG_BYTES + 1)
    if len(content) > MAX_LOG_BYTES:
        raise InputError(
            f"The log {name} is larger than the limit of {MAX_LOG_BYTES // 2**20} MiB. "
            "Give its end, for one with `tail -n 100000 LOG | qexport explain`."
        )
    return content.decode(json.detect_encoding(content), errors="replace")
