"""qnn_llama_runner, Qualcomm's runner for text. It brings the masks and the cache, and reads a prompt in chunks."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.htp.call_shapes import Method
from qexport.htp.pte import MethodTypes, Program, read_program
from qexport.runners.android import AndroidModule
from qexport.runners.invocation import EXAMPLE_PROMPT, PROMPT_FILE, Invocation, Request, prompt_bytes
from qexport.runners.layout import Layout
from qexport.runners.records import (
    DECODE,
    EVICTOR,
    PREFILL,
    PROGRAM,
    FileSettings,
    Mode,
    RunnerLayout,
    RunnerSetup,
    runner_temperature,
)
from qexport.runners.releases import OLDEST_BY_MODEL_VERSION, OLDEST_RUNNER, ROW_SIZE_BY_LAYER_FROM, latest, predates
from qexport.runners.runner import Destination, Runner
from qexport.runners.state_rows import has_rows_of_other_size

if TYPE_CHECKING:
    from qexport.htp.interface import Interface
    from qexport.quantized.model import QuantizedModel
    from qexport.tokenizer.tokenizer import Tokenizer

PER_HEAD_RUNNER, NEWEST_RANK_3_RUNNER = "1.0", "1.3"
EVICTS_FROM = "1.2"


class QnnTextRunner(Runner):
    layout: RunnerLayout = "qnn"
    program = "qnn_llama_runner"
    page = "qnn_text.md.jinja"
    android = AndroidModule(model_type=4, adds_bos=True, restarts=False)
    has_prefill = True
    keeps_cache = False
    samples_codes = True
    max_temperature = 100
    evicts_from: str | None = EVICTS_FROM
    answer_file: str = "outputs.txt"

    def check(self, model: Architecture, mode: Mode, runtime: str | None, kv_bits: int) -> None:
        if len({shape.kv_heads for shape in model.layer_shapes}) > 1:
            raise InputError(
                f"{self.program} has no place for a number of key heads that differs by layer. Use --layout generic."
            )
        if model.has_state:
            self._check_state(model, mode, runtime, kv_bits)
        oldest = OLDEST_BY_MODEL_VERSION.get(model.family.runner)
        if oldest and predates(runtime, oldest):
            raise InputError(
                f"{self.program} of {runtime} aborts on {model.family.runner} models. "
                f"Use --runtime {oldest} or later, or --layout generic."
            )

    def _check_state(self, model: Architecture, mode: Mode, runtime: str | None, kv_bits: int) -> None:
        """The state travels as rows of the KV cache."""
        if mode == "lookahead":
            raise InputError(f"The state of {model.model_type!r} cannot follow several guesses. Use --mode hybrid.")
        if kv_bits < self.fewest_cache_bits(model):
            raise InputError(
                f"{self.program} has one type for all caches, and the state of {model.model_type!r} needs 16 bits "
                "where its keys and values have 8. Use --layout generic, or `kv_bits: 16` on HTP V73 or later."
            )
        if has_rows_of_other_size(model) and predates(runtime, ROW_SIZE_BY_LAYER_FROM):
            raise InputError(
                f"{self.program} of {runtime} has one size for the rows of all caches, and this model's state needs "
                f"another. Use --runtime {ROW_SIZE_BY_LAYER_FROM} or later, or --layout generic."
            )

    def fewest_cache_bits(self, model: Architecture) -> int:
        return 16 if model.has_state else 8

    def unmasked_window(self, model: Architecture) -> int | None:
        return None if model.family.window_mask else model.window

    def android_obstacle(self, file: FileSettings, model: Architecture) -> str | None:
        """The module has the runner's mode and its model version built in."""
        if model.family.window_mask:
            return (
                "it passes one mask, and this model takes a second one for its sliding window. Use `--layout generic`"
            )
        if file.mode != "hybrid":
            return "it needs an export with `--mode hybrid` or `--layout generic`"
        return None

    def oldest_release(self, file: FileSettings) -> str:
        return latest(OLDEST_RUNNER[file.mask_rank], *([EVICTS_FROM] if file.sinks else []))

    def newest_release(self, file: FileSettings) -> str | None:
        return NEWEST_RANK_3_RUNNER if file.mask_rank == 3 else None

    def notes(self, file: FileSettings) -> list[str]:
        return ["Android's stock module cannot load a lookahead file."] if file.lookahead else []

    def methods(self, file: FileSettings) -> list[Method]:
        prefill = [Method(PREFILL, file.prefill, file.context)] if file.prefill else []
        return [Method(DECODE, file.lookahead.tokens if file.lookahead else 1, file.context), *prefill]

    def interface(self, file: FileSettings, model: "QuantizedModel", stop_tokens: Sequence[int] = ()) -> "Interface":
        from qexport.runners.qnn_text_interface import QnnTextInterface

        return QnnTextInterface(
            model=model, methods=self.methods(file), lookahead=file.lookahead, mask_rank=file.mask_rank
        )

    def shares_buffers(self, file: FileSettings) -> bool:
        return not file.emulator

    def read_layout(self, program: Program) -> Layout | None:
        layout = self._cache_layout(program)
        return layout if layout and len(program.methods[DECODE].inputs[0].shape) != 3 else None

    def _cache_layout(self, program: Program) -> Layout | None:
        """Whether its first input is tokens or their rows."""
        methods = program.methods
        decode, prefill = methods.get(DECODE), methods.get(PREFILL)
        if decode is None or "get_n_layers" not in methods or len(decode.outputs) < 3:
            return None
        if not all(_takes_mask(method) for method in (decode, prefill) if method):
            return None
        mask, key = decode.inputs[1].shape, decode.outputs[1]
        step, context = mask[-2:]
        chunk = prefill.inputs[1].shape[-2] if prefill else None
        newest: str | None
        if len(key.shape) == 3:  # a cache tensor for each head
            oldest = newest = PER_HEAD_RUNNER
        elif len(mask) == 3:
            oldest, newest = OLDEST_RUNNER[3], NEWEST_RANK_3_RUNNER
        else:
            # 1.4 finds the caches by a size that is wrong for these two shapes.
            beyond_1_4 = chunk is not None and (chunk == context or step > chunk)
            head_shapes = {frozenset(cache.shape[2:]) for cache in decode.outputs[1:]}
            beyond_1_4 |= "get_n_self_layers" in methods or len(head_shapes) > 1  # as in Gemma 4
            oldest, newest = ROW_SIZE_BY_LAYER_FROM if beyond_1_4 else OLDEST_RUNNER[4], None
        mode: Mode = "lookahead" if step > 1 else "hybrid" if prefill else "kv"
        layout = Layout(
            program=self.program,
            kind=mode,
            needs_1_3_on_android=key.bits == 8,
            mode=mode,
            context=context,
            prefill=chunk,
            kv_bits=key.bits,
            mask_rank=len(mask),
            window_mask=len(decode.inputs) > 2 and decode.inputs[2].shape == mask,
            oldest_runner=oldest,
            newest_runner=newest,
        )
        return layout.model_copy(update={"android_obstacle": _android_obstacle(layout)})

    def _write_tokenizer(
        self, destination: Destination, tokenizer: "Tokenizer", folder: Path
    ) -> tuple[RunnerSetup, list[str]]:
        from qexport.runners.qnn_text_tokenizer import write_tokenizer

        return write_tokenizer(destination, tokenizer, folder)

    def _default_stops(self, setup: RunnerSetup, tokenizer: "Tokenizer") -> set[int]:
        """The tokenizer's own EOS, and the first id of the stop string."""
        from qexport.runners.runner_prompt import runner_prompts

        stop = runner_prompts()[setup.decoder_model_version].stop
        return {tokenizer.inner.eos_token_id, *tokenizer.encode(stop or "")[:1]} - {None}

    def _own_flags(self, file: FileSettings, setup: RunnerSetup) -> dict[str, object]:
        flags: dict[str, object] = {"decoder_model_version": setup.decoder_model_version, "eval_mode": setup.eval_mode}
        if shape := file.lookahead:
            flags |= {"window": shape.window, "ngram": shape.ngram, "gcap": shape.guesses}
        return flags | ({"attention_sink_rope_path": EVICTOR} if file.sinks else {})

    def greeting(self, setup: RunnerSetup) -> list[str]:
        """As plain text where the runner formats that as the model does, and otherwise from a file."""
        if setup.template_matches and not setup.example_prompt:
            return ["--prompt", EXAMPLE_PROMPT]
        return ["--tokenized_prompt", setup.example_prompt or PROMPT_FILE]

    def invocation(self, request: Request) -> Invocation:
        """Ids from the host bring the model's own template."""
        files = ["--tokenized_prompt", PROMPT_FILE, "--output_path", self.answer_file]
        return Invocation(
            program=self.program,
            arguments=[*self.arguments(request.file, request.setup), *sampling_arguments(request), *files],
            prompt_file=PROMPT_FILE,
            prompt=prompt_bytes(request.ids),
            echo=PROMPT_FILE,
            stop_texts=request.stop_texts,
            answer_file=self.answer_file,
        )

    def is_program(self, binary: bytes) -> bool:
        return b"decoder_model_version" in binary and b"tok_embedding_path" not in binary


def _takes_mask(method: MethodTypes) -> bool:
    return len(method.inputs) > 1 and len(method.inputs[1].shape) in OLDEST_RUNNER


def _android_obstacle(layout: Layout) -> str | None:
    if layout.mode != "hybrid":
        return f"it always runs in hybrid mode, and this is a {layout.mode} file"
    if layout.window_mask:
        return "it passes one mask, and this file takes a second one for its sliding window"
    if layout.kv_bits == 8 and layout.newest_runner == PER_HEAD_RUNNER:
        return "in release 1.0 it takes only a 16-bit cache"
    return None


def sampling_arguments(request: Request) -> list[str]:
    if request.temperature == 0:
        return []
    scale = request.setup.logits_scale or read_program(request.folder / PROGRAM).numbers.get("get_logits_scale")
    if not scale:
        raise InputError(f"{request.folder} does not record its logits' scale. Export it again, or use no temperature.")
    return ["--temperature", f"{runner_temperature(request.temperature, scale):g}"]
