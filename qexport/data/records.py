"""What a manifest keeps about the text."""

from typing import Literal

from qexport.files.schema import Record


class Calibration(Record):
    source: Literal["file", "dataset", "task", "sampled"]
    name: str
    tokens: int
    chat_turns: bool
    fallback_reason: str | None = None  # why the default text was not used
