"""What qexport must know of a runner.

Plans ask a runner too, so importing one loads neither torch nor transformers. A method that needs them imports them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.htp.call_shapes import Method
from qexport.htp.pte import Program
from qexport.runners.android import AndroidModule
from qexport.runners.invocation import Invocation, Request
from qexport.runners.layout import Layout
from qexport.runners.records import PROGRAM, FileSettings, Mode, RunnerLayout, RunnerSetup

if TYPE_CHECKING:
    from qexport.htp.interface import Interface
    from qexport.quantized.model import QuantizedModel
    from qexport.tokenizer.tokenizer import Tokenizer


class Destination(NamedTuple):
    """What a tokenizer's files are written for."""

    file: FileSettings
    model: Architecture
    runtime: str | None  # the release that the user named
    oldest_release: str  # by the file alone
    in_apps: bool  # whether Android's stock module loads the file


class Runner(ABC):
    layout: RunnerLayout
    program: str
    page: str  # in this folder: the README's part on prompts
    android: AndroidModule
    has_prefill: bool  # without it there is one method, whatever the mode
    keeps_cache: bool  # whether the file holds the KV cache, and the runner passes none
    samples_codes: bool  # whether it samples the logits' integer codes, and so needs another temperature
    max_temperature: int
    sees: bool = False  # whether it takes pictures. It then writes each prompt's format itself
    model_flag = "model_path"
    evicts_from: str | None = None  # the oldest release that takes an evictor
    answer_file: str | None = None  # None if it prints the answer

    # What it can run

    @abstractmethod
    def check(self, model: Architecture, mode: Mode, runtime: str | None, kv_bits: int) -> None:
        """Raises InputError for what it cannot run."""

    def check_preamble(self, parts: list[str]) -> None:
        """`parts` are those that each prompt is to get."""
        if parts and self.sees:
            raise InputError(
                f"{self.program} writes each prompt itself, and cannot give it the {' and '.join(parts)} as the "
                "model's template does. Leave that out of the flags and the data, or drop the pictures."
            )

    def fewest_cache_bits(self, model: Architecture) -> int:
        return 8

    def unmasked_window(self, model: Architecture) -> int | None:
        """The model's sliding window, if the runner has no mask for it. The context must then fit inside."""
        return None

    def android_obstacle(self, file: FileSettings, model: Architecture) -> str | None:
        """Why Android's stock module cannot run the file."""
        return None

    @abstractmethod
    def oldest_release(self, file: FileSettings) -> str:
        """By the file alone. The model and its tokenizer may need a later one."""

    def newest_release(self, file: FileSettings) -> str | None:
        """None if the latest release still reads the file."""
        return None

    @abstractmethod
    def notes(self, file: FileSettings) -> list[str]: ...

    # Its file

    def file_mode(self, mode: Mode) -> Mode:
        return mode if self.has_prefill else "kv"

    def kind(self, mode: Mode) -> str:
        """The file in one word."""
        return mode if self.has_prefill else self.layout

    @abstractmethod
    def methods(self, file: FileSettings) -> list[Method]:
        """The one that generates comes first."""

    @abstractmethod
    def interface(self, file: FileSettings, model: "QuantizedModel", stop_tokens: Sequence[int] = ()) -> "Interface":
        """This needs ExecuTorch."""

    def shares_buffers(self, file: FileSettings) -> bool:
        """Whether it keeps its tensors in memory that the DSP maps."""
        return False

    @abstractmethod
    def read_layout(self, program: Program) -> Layout | None:
        """Of a `.pte` from any exporter. None if that is not for this runner."""

    # Its tokenizer

    def write_tokenizer(
        self, file: FileSettings, model: Architecture, runtime: str | None, tokenizer: "Tokenizer", folder: Path
    ) -> tuple[RunnerSetup, list[str]]:
        """Write the files into `folder`, or refuse a tokenizer that would fail on the device. Also returns warnings."""
        from qexport.tokenizer.stop_check import require_stops

        require_stops(tokenizer)
        destination = Destination(
            file, model, runtime, self.oldest_release(file), not self.android_obstacle(file, model)
        )
        setup, warnings = self._write_tokenizer(destination, tokenizer, folder)
        if tokenizer.chat_obstacle:
            warnings.append(
                f"The bundle has no chat: given a turn of plain text, the model's template {tokenizer.chat_obstacle}. "
                "Prompts go to the model as they are, so write them in its format."
            )
        return setup, warnings

    @abstractmethod
    def _write_tokenizer(
        self, destination: Destination, tokenizer: "Tokenizer", folder: Path
    ) -> tuple[RunnerSetup, list[str]]: ...

    def stops(self, setup: RunnerSetup, tokenizer: "Tokenizer") -> set[int]:
        """The tokens at which it ends an answer."""
        return self._default_stops(setup, tokenizer) if setup.runner_stops is None else set(setup.runner_stops)

    def _default_stops(self, setup: RunnerSetup, tokenizer: "Tokenizer") -> set[int]:
        """For a manifest that does not record them."""
        return set(setup.stop_tokens)

    # Its command

    def arguments(self, file: FileSettings, setup: RunnerSetup) -> list[str]:
        """Less the prompt, when it is started in the bundle's folder."""
        flags = {self.model_flag: PROGRAM, "tokenizer_path": setup.tokenizer_path, **self._own_flags(file, setup)}
        arguments = [part for name, value in flags.items() for part in (f"--{name}", str(value))]
        # Without the switch the whole cache is copied for each token. gflags reads no value after it.
        return [
            *arguments,
            "--seq_len",
            str(file.sequence_length),
            *(["--shared_buffer"] if self.shares_buffers(file) else []),
        ]

    def _own_flags(self, file: FileSettings, setup: RunnerSetup) -> dict[str, object]:
        return {}

    @abstractmethod
    def greeting(self, setup: RunnerSetup) -> list[str]:
        """The arguments that give it the bundle's example prompt."""

    @abstractmethod
    def invocation(self, request: Request) -> Invocation: ...

    @abstractmethod
    def is_program(self, binary: bytes) -> bool:
        """Whether an executable is this runner, and not one of the others."""
