"""llama_main, the runner that all backends share. It brings a token a call, and the file does the rest."""

import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.htp.call_shapes import Method
from qexport.htp.pte import Program
from qexport.runners.android import AndroidModule
from qexport.runners.byte_escapes import with_escapes
from qexport.runners.invocation import (
    ESCAPING_TOKENIZER,
    Invocation,
    Request,
)
from qexport.runners.layout import Layout
from qexport.runners.records import FileSettings, Mode, RunnerSetup
from qexport.runners.releases import predates
from qexport.runners.runner import Destination, Runner

if TYPE_CHECKING:
    from qexport.htp.interface import Interface
    from qexport.quantized.model import QuantizedModel
    from qexport.tokenizer.tokenizer import Tokenizer

FORWARD, PROMPT_TEXT_FILE = "forward", "prompt.txt"
OLDEST_RELEASE = "1.2"  # the first that reads a prompt from a file


class GenericRunner(Runner):
    layout = "generic"
    program = "llama_main"
    page = "generic.md.jinja"
    android = AndroidModule(model_type=1, adds_bos=False, restarts=True)
    has_prefill = False
    keeps_cache = True
    samples_codes = False
    max_temperature = 1

    def check(self, model: Architecture, mode: Mode, runtime: str | None, kv_bits: int) -> None:
        if mode == "lookahead":
            raise InputError("The generic runner takes one token a call. Drop --mode lookahead, or --layout generic.")
        if predates(runtime, OLDEST_RELEASE):
            raise InputError(f"--layout generic needs ExecuTorch {OLDEST_RELEASE} or later. Use a newer one.")

    def oldest_release(self, file: FileSettings) -> str:
        return OLDEST_RELEASE

    def notes(self, file: FileSettings) -> list[str]:
        return ["The generic runner reads a prompt a token at a time, so no faster than it writes."]

    def methods(self, file: FileSettings) -> list[Method]:
        return [Method(FORWARD, 1, file.context)]

    def interface(self, file: FileSettings, model: "QuantizedModel", stop_tokens: Sequence[int] = ()) -> "Interface":
        from qexport.runners.generic_interface import GenericInterface

        return GenericInterface(model=model, methods=self.methods(file), stop_tokens=stop_tokens)

    def read_layout(self, program: Program) -> Layout | None:
        forward, numbers = program.methods.get(FORWARD), program.numbers
        if forward is None or [item.bits for item in forward.inputs] != [64, 64] or "get_max_seq_len" not in numbers:
            return None
        bits = numbers.get("get_kv_io_bit_width")
        return Layout(
            program=self.program,
            kind=self.layout,
            mode="kv",
            context=int(numbers.get("get_max_context_len", numbers["get_max_seq_len"])),
            prefill=None,
            kv_bits=None if bits is None else int(bits),
            mask_rank=0,
            window_mask=False,
            oldest_runner=OLDEST_RELEASE,
            newest_runner=None,
            generic=True,
        )

    def _write_tokenizer(
        self, destination: Destination, tokenizer: "Tokenizer", folder: Path
    ) -> tuple[RunnerSetup, list[str]]:
        from qexport.runners.generic_tokenizer import write_tokenizer

        return write_tokenizer(destination, tokenizer, folder)

    def greeting(self, setup: RunnerSetup) -> list[str]:
        return ["--temperature", "0", "--prompt_file", str(setup.example_prompt)]

    def invocation(self, request: Request) -> Invocation:
        from qexport.tokenizer.runtime_tokenizer import composes, read_json

        tokenizer, setup, prompt, escaping = request.tokenizer, request.setup, request.prompt, None
        text = unicodedata.normalize("NFC", prompt) if composes(tokenizer) else prompt
        if setup.tokenizer_path in request.names and setup.tokenizer_path.endswith(".json"):
            content = with_escapes(read_json(request.folder / setup.tokenizer_path))
            escaping = json.dumps(content, ensure_ascii=False).encode()
            setup = setup.model_copy(update={"tokenizer_path": ESCAPING_TOKENIZER})
        own = ["--temperature", f"{request.temperature:g}", "--prompt_file", PROMPT_TEXT_FILE]
        return Invocation(
            program=self.program,
            arguments=[*self.arguments(request.file, setup), *own],
            prompt_file=PROMPT_TEXT_FILE,
            prompt=text.encode(),
            echo=text,
            stop_texts=request.stop_texts,
            tokenizer=escaping,
        )

    def is_program(self, binary: bytes) -> bool:
        return b"decoder_model_version" not in binary  # a flag of Qualcomm's runners
