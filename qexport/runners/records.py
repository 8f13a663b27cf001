"""The manifest's records of a file's settings, and of how the device's runner is to be started."""

from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Literal

from pydantic import Field

from qexport.data.preamble import APP_SETTINGS
from qexport.files.schema import Record, is_none
from qexport.htp.call_shapes import Lookahead, Sinks

RunnerLayout = Literal["qnn", "generic", "multimodal"]  # the keys of `RUNNERS`
Mode = Literal["hybrid", "kv", "lookahead"]
PROGRAM, EVICTOR = "model.pte", "evictor.pte"
ENCODER, TOKEN_TABLE = "encoder.pte", "embedding.pte"
APP_CLASS = "app/Conversation.kt"
SEQUENCE_CONTEXTS = 8  # with an evictor, only --seq_len ends an answer that never stops
DECODE, PREFILL = "kv_forward", "prefill_forward"
EVAL_MODES = {"kv": 0, "hybrid": 1, "lookahead": 2}
# What the runtime's tokenizer library opens when it is given a folder.
READ_FROM_FOLDER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


class FileSettings(Record):
    soc: str
    mode: Mode
    context: int
    prefill: int | None  # None in kv mode
    weight_sharing: bool
    emulator: bool
    shards: tuple[int, ...]  # the number of layers in each context
    mask_rank: int
    layout: RunnerLayout = "qnn"
    lookahead: Lookahead | None = None
    sinks: Sinks | None = Field(None, exclude_if=is_none)

    @property
    def sequence_length(self) -> int:
        """The tokens of a whole conversation, for the command-line runner."""
        return self.context * (SEQUENCE_CONTEXTS if self.sinks else 1)


class AndroidSetup(Record):
    """What an app gives the stock `LlmModule`. Texts are spelled as `tokenizer` spells them."""

    tokenizer: str
    stop_tokens: list[int]  # where the module stops, as the runtime's tokenizer library reports it
    stop_texts: list[str]
    renamed: dict[str, str]  # special tokens that have another name in `tokenizer`
    # Older manifests lack the rest.
    ids_match: bool = True  # whether sample questions got transformers' ids
    composes: bool = False  # whether the app must put a question into Unicode's NFC
    # Only older manifests have these texts of a prompt.
    opening: str | None = None
    closing: str | None = None
    between: str | None = None


class RunnerSetup(Record):
    decoder_model_version: str  # empty for the generic runner, which has no templates
    eval_mode: int
    oldest_runner: str
    stop_tokens: list[int]  # the model's own
    template_matches: bool  # whether the runner's built-in template is the model's
    # Older manifests lack the rest.
    tokenizer_path: str = "."  # from a folder the runner also reads tokenizer_config.json, and with it the right EOS
    example_prompt: str | None = None  # a file, where the runner would not format a text prompt rightly
    logits_scale: float | None = None
    runner_stops: list[int] | None = None  # where the runner stops, as the runtime's tokenizer library reports it
    has_chat: bool = True  # False also where a template is there, but takes no plain text
    android: AndroidSetup | None = None  # None if the stock module cannot run the bundle

    def runner_files(self, names: Collection[str]) -> list[str]:
        """Those of a bundle's files that the command-line runner reads besides the model."""
        inside = (str(PurePosixPath(self.tokenizer_path, name)) for name in READ_FROM_FOLDER)
        read = {self.tokenizer_path, *inside, self.example_prompt, EVICTOR, ENCODER, TOKEN_TABLE}
        return [name for name in names if name in read]

    def device_files(self, names: Collection[str]) -> list[str]:
        """Those that it or an app reads. The others are for transformers."""
        read = {*self.runner_files(names), *((self.android.tokenizer, APP_SETTINGS) if self.android else ())}
        return [name for name in names if name in read]


def runner_temperature(temperature: float, logits_scale: float) -> float:
    """The runner samples the logits' integer codes, which are 1 / scale times as far apart as the logits."""
    return float(f"{temperature / logits_scale:.6g}")
