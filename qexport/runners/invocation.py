"""One start of a runner with one prompt, and where its answer is afterwards."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qexport.checkpoints.vision import Vision
from qexport.runners.byte_escapes import unescape
from qexport.runners.records import FileSettings, RunnerSetup

if TYPE_CHECKING:
    from qexport.tokenizer.tokenizer import Tokenizer

EXAMPLE_PROMPT, PROMPT_FILE, ESCAPING_TOKENIZER = "Hello!", "prompt.bin", "tokenizer_escaping.json"


class Request(NamedTuple):
    """A prompt for the bundle in `folder`."""

    folder: Path
    names: list[str]  # of the files that its manifest vouches for
    file: FileSettings
    setup: RunnerSetup
    tokenizer: "Tokenizer"
    prompt: str  # in the model's format, with its BOS written out
    ids: list[int]
    temperature: float
    question: str = ""  # without the model's format
    vision: Vision | None = None
    pictures: Sequence[bytes] = ()  # as the encoder takes them

    @property
    def stop_texts(self) -> list[str]:
        return [self.tokenizer.inner.decode([token]) for token in self.setup.runner_stops or self.setup.stop_tokens]


@dataclass(frozen=True)
class Invocation:
    """The prompt goes in a file, which keeps it out of the device's shell, wherever the runner reads one."""

    program: str
    arguments: list[str]
    prompt_file: str
    prompt: bytes
    echo: str  # what the runner writes before the answer
    stop_texts: list[str]
    tokenizer: bytes | None = None  # the content of ESCAPING_TOKENIZER, if the arguments name it
    answer_file: str | None = None  # None if the runner prints the answer
    pictures: dict[str, bytes] = field(default_factory=dict)  # by their names on the device

    @property
    def prompt_files(self) -> dict[str, bytes]:
        return {self.prompt_file: self.prompt} | self.pictures

    def answer_in(self, output: str) -> str:
        """Less the echo before it, and the token that stopped it."""
        text = output.partition(self.echo)[2] if self.echo in output else output
        if not self.answer_file:
            text = unescape(text.rpartition("PyTorchObserver")[0].rstrip("\n"))
        for stop in self.stop_texts:
            text = text.removesuffix(stop)
        return text


def prompt_bytes(tokens: list[int]) -> bytes:
    """The file that `--tokenized_prompt` names."""
    return struct.pack(f"<{len(tokens)}Q", *tokens)
