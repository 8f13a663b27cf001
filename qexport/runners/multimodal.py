"""qnn_multimodal_runner. It joins a token table's rows with an image encoder's, and then runs as the one for text."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.checkpoints.vision import Vision
from qexport.errors import InputError
from qexport.htp.pte import Program
from qexport.runners.invocation import Invocation, Request
from qexport.runners.layout import Layout
from qexport.runners.qnn_text import QnnTextRunner, sampling_arguments
from qexport.runners.records import DECODE, ENCODER, TOKEN_TABLE, FileSettings, Mode, RunnerSetup
from qexport.runners.releases import latest, predates
from qexport.runners.runner import Destination

if TYPE_CHECKING:
    from qexport.htp.interface import Interface
    from qexport.quantized.model import QuantizedModel
    from qexport.tokenizer.tokenizer import Tokenizer

OLDEST_RELEASE = "1.3"  # 1.2 has another flag for the token table
PICTURE_LIST, MARK = "pictures.txt", "<image>"
NO_APP = (
    "it builds no runner that takes an encoder's file. Call ExecuTorch's QNNMultimodalRunner from your own JNI code"
)


class Turn(NamedTuple):
    """What the runner writes around a prompt. It takes no token ids, so there is no way round this."""

    opening: str
    closing: str
    stop: str

    def around(self, prompt: str) -> str:
        return self.opening + prompt + self.closing


TURNS = {
    "smolvlm": Turn("<|im_start|>User:", "<end_of_utterance>\nAssistant:", "<end_of_utterance>"),
    "internvl3": Turn("<|im_start|>user:\n", "<|im_end|>assistant\n", "<|im_end|>"),
}


def runner_prompt(vision: Vision, templated: str, question: str) -> str:
    """For `--prompt`: what gives the model's own text, or else the question itself."""
    turn = TURNS[vision.family.runner]
    inner = templated.removeprefix(turn.opening).removesuffix(turn.closing)
    return inner if turn.around(inner) == templated else question


class MultimodalRunner(QnnTextRunner):
    layout = "multimodal"
    program = "qnn_multimodal_runner"
    page = "multimodal.md.jinja"
    model_flag = "decoder_path"
    sees = True
    evicts_from = None

    def check(self, model: Architecture, mode: Mode, runtime: str | None, kv_bits: int) -> None:
        if model.vision is None:
            raise InputError(f"{self.program} needs an image encoder. Quantize a vision model with --images.")
        if mode == "lookahead" or model.family.window_mask or model.has_state:
            what = "--mode lookahead" if mode == "lookahead" else f"a text model of the type {model.model_type!r}"
            raise InputError(f"qexport does not write {what} for {self.program}. Drop that, or --images.")
        if predates(runtime, OLDEST_RELEASE):
            raise InputError(f"Pictures need ExecuTorch {OLDEST_RELEASE} or later. Use a newer one, or drop --images.")

    def android_obstacle(self, file: FileSettings, model: Architecture) -> str | None:
        return NO_APP

    def oldest_release(self, file: FileSettings) -> str:
        return latest(super().oldest_release(file), OLDEST_RELEASE)

    def interface(self, file: FileSettings, model: "QuantizedModel", stop_tokens: Sequence[int] = ()) -> "Interface":
        from qexport.runners.multimodal_interface import MultimodalInterface

        return MultimodalInterface(model=model, methods=self.methods(file), mask_rank=file.mask_rank)

    def read_layout(self, program: Program) -> Layout | None:
        layout = self._cache_layout(program)
        if layout is None or len(program.methods[DECODE].inputs[0].shape) != 3:
            return None
        oldest = latest(layout.oldest_runner, OLDEST_RELEASE)
        return layout.model_copy(update={"android_obstacle": NO_APP, "oldest_runner": oldest})

    def _write_tokenizer(
        self, destination: Destination, tokenizer: "Tokenizer", folder: Path
    ) -> tuple[RunnerSetup, list[str]]:
        from qexport.runners.multimodal_tokenizer import write_tokenizer

        vision = destination.model.vision
        assert vision
        return write_tokenizer(destination, vision, TURNS[vision.family.runner], tokenizer, folder)

    def _own_flags(self, file: FileSettings, setup: RunnerSetup) -> dict[str, object]:
        return {"encoder_path": ENCODER, "tok_embedding_path": TOKEN_TABLE} | super()._own_flags(file, setup)

    def greeting(self, setup: RunnerSetup) -> list[str]:
        return ["--image_path", PICTURE_LIST, "--prompt", f"{MARK}Describe this picture."]

    def invocation(self, request: Request) -> Invocation:
        from qexport.tokenizer.runtime_tokenizer import composes

        vision, turn = request.vision, TURNS[request.setup.decoder_model_version]
        assert vision
        prompt = runner_prompt(vision, request.prompt, request.question)
        prompt = unicodedata.normalize("NFC", prompt) if composes(request.tokenizer) else prompt
        pictures = {f"picture_{number}.raw": content for number, content in enumerate(request.pictures, 1)}
        own = ["--image_path", PICTURE_LIST, "--output_path", self.answer_file, "--prompt", prompt]
        return Invocation(
            program=self.program,
            arguments=[*self.arguments(request.file, request.setup), *sampling_arguments(request), *own],
            prompt_file=PICTURE_LIST,
            prompt="\n".join(pictures).encode(),
            pictures=pictures,
            echo=turn.around(prompt).replace(MARK, vision.family.opening + vision.family.closing),
            stop_texts=request.stop_texts,
            answer_file=self.answer_file,
        )

    def is_program(self, binary: bytes) -> bool:
        return b"tok_embedding_path" in binary
