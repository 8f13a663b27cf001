"""What a user can ask of an export: the flags of the command, the keywords of the API and the keys of a batch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from qexport.errors import InputError
from qexport.files.schema import AnyCase, Settings, as_share, problems
from qexport.files.sizes import in_bytes
from qexport.quant_recipes.recipe import is_auto
from qexport.runners import records
from qexport.runners.runner import Runner
from qexport.runners.table import RUNNERS

MIN_CONTEXT, MAX_CONTEXT = 16, 32_768
MAX_TEXT_TOKENS = 262_144
MAX_KL = 0.25
AUTO_MAX_KL = 0.05

Text = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value), Field(min_length=1)
]
Mode = Annotated[records.Mode, AnyCase]
Device = Annotated[Literal["cpu", "cuda", "auto"], AnyCase]
Size = Annotated[int, Field(gt=0), BeforeValidator(in_bytes)]
Command = Annotated[Literal["export", "quantize", "compile"], AnyCase]
# The options that only the other half has.
REFUSED = {
    "quantize": ("shards", "runtime", "emulator", "attention_sinks"),
    "compile": (
        *("recipe", "context", "calib", "calib_tokens", "eval_text", "eval_tokens"),
        *("revision", "adapter", "max_kl", "device", "images"),
        *("system", "tools", "template_option", "max_perplexity", "min_exact"),
    ),
}


def _as_pairs(options: Any) -> Any:
    """A batch file's values are all text. Those from Python keep their type by way of JSON."""
    if isinstance(options, Mapping):
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in options.items()]
    return [options] if isinstance(options, str) else options


class ExportOptions(Settings):
    command: Command = "export"
    model: Text
    soc: Text
    mode: Mode = "hybrid"
    layout: Annotated[records.RunnerLayout, AnyCase] = "qnn"
    recipe: Text | None = None
    context: int = Field(1024, ge=MIN_CONTEXT, le=MAX_CONTEXT)
    prefill: int | None = Field(None, ge=2)  # None: 128, or less where the context or a window is short
    calib: Text | None = None  # None: WikiText, or sampled text if that cannot be downloaded
    calib_tokens: int | None = Field(None, ge=1, le=MAX_TEXT_TOKENS)
    eval_text: Text | None = None
    eval_tokens: int = Field(4096, ge=16, le=MAX_TEXT_TOKENS)
    images: Text | None = None  # a folder of pictures, to export the image encoder too
    revision: Text | None = None
    adapter: Text | None = None
    shards: int | None = Field(None, ge=1)
    runtime: Text | None = None
    emulator: bool = False
    attention_sinks: bool = False
    verify: bool = True
    max_kl: float = Field(MAX_KL, gt=0)
    max_size: Size | None = None  # bytes of all that goes to the device
    device: Device = "cpu"
    # The user's own text, which no summary may hold.
    system: str | None = Field(None, exclude=True, repr=False)
    tools: Text | None = None
    template_option: Annotated[tuple[str, ...], BeforeValidator(_as_pairs)] = Field((), exclude=True, repr=False)
    max_perplexity: float | None = Field(None, ge=1)
    min_exact: Annotated[float, Field(ge=0, le=1), BeforeValidator(as_share)] | None = None
    out: Text | None = None
    force: bool = False

    @model_validator(mode="before")
    @classmethod
    def _auto_needs_an_aim(cls, values: Any) -> Any:
        aimless = isinstance(values, dict) and is_auto(values.get("recipe")) and values.get("max_size") is None
        return {"max_kl": AUTO_MAX_KL} | values if aimless else values

    @property
    def runner(self) -> Runner:
        return RUNNERS[self.layout]

    @property
    def file_mode(self) -> Mode:
        return self.runner.file_mode(self.mode)

    @property
    def kind(self) -> str:
        return self.runner.kind(self.mode)

    @classmethod
    def checked(cls, **options: Any) -> Self:
        try:
            return cls(**options)
        except ValidationError as error:
            raise InputError("\n".join(text for _, text in problems(error))) from error
