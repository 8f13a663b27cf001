"""The manifest's record of how the device's runner is to be started."""

from qexport.files.schema import Record


class AndroidSetup(Record):
    """What an app gives the stock `LlmModule`. Texts are spelled as `tokenizer` spells them."""

    tokenizer: str
    stop_tokens: list[int]  # where the module stops, as the runtime's tokenizer library reports it
    stop_texts: list[str]
    renamed: dict[str, str]  # special tokens that have another name in `tokenizer`
    opening: str  # before the first question
    closing: str  # after each question
    between: str  # from the end of an answer to the next question
    # Older manifests lack the rest.
    ids_match: bool = True  # whether sample questions got transformers' ids
    composes: bool = False  # whether the app must put a question into Unicode's NFC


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


def runner_temperature(temperature: float, logits_scale: float) -> float:
    """The runner samples the logits' integer codes, which are 1 / scale times as far apart as the logits."""
    return float(f"{temperature / logits_scale:.6g}")
