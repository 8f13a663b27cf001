"""The tokenizer's files for qnn_multimodal_runner, which tokenizes the text around each picture by itself."""

from pathlib import Path
from typing import Protocol

from qexport.checkpoints.vision import Vision
from qexport.data.picture_prompts import MARK, QUESTIONS, asking, marked_text, picture_token, prompt_ids
from qexport.errors import GateError
from qexport.runners import runner_prompt
from qexport.runners.records import EVAL_MODES, RunnerSetup
from qexport.runners.runner import Destination
from qexport.runners.tokenizer_checks import RUNNER, oldest_runner
from qexport.tokenizer import runtime_tokenizer
from qexport.tokenizer.stop_check import check_stops
from qexport.tokenizer.tokenizer import Tokenizer


class _Turn(Protocol):
    @property
    def stop(self) -> str: ...

    def around(self, prompt: str) -> str: ...


def write_tokenizer(
    destination: Destination, vision: Vision, turn: _Turn, tokenizer: Tokenizer, folder: Path
) -> tuple[RunnerSetup, list[str]]:
    family, row = vision.family, runner_prompt.RunnerPrompt(text="", stop=turn.stop)
    content = runtime_tokenizer.runtime_content(tokenizer, [])
    path = runtime_tokenizer.save_for_runner(tokenizer, folder, content, runner_prompt.choose_eos(tokenizer, row))
    device, token = runtime_tokenizer.load(folder / path), picture_token(tokenizer, vision)
    stops = runner_prompt.stops_of(device, turn.stop, destination.model.vocabulary)
    warnings = check_stops(tokenizer, stops, RUNNER)
    for sample in (*QUESTIONS, *runtime_tokenizer.SAMPLES):
        text = turn.around(MARK + sample)
        before, after = text.replace(MARK, family.opening + MARK + family.closing).split(MARK)
        ids = [*device.encode(before, 0, 0), *[token] * vision.rows, *device.encode(after, 0, 0)]
        if ids != prompt_ids(tokenizer, vision, text):
            if sample in QUESTIONS:
                raise GateError(f"{RUNNER} gives other ids than transformers for {text!r}. Use the model's tokenizer.")
            warnings.append(f"{RUNNER} gives other ids than transformers for {sample!r}.")
            break
    same_text = turn.around(MARK + QUESTIONS[0]) == marked_text(tokenizer, vision, asking(QUESTIONS[0]))
    if not same_text:
        warnings.append(
            f"{RUNNER} writes a prompt as {turn.around('...')!r}, which is not the model's template. "
            "Its answers may differ from those of `qexport generate`, and be worse."
        )
    setup = RunnerSetup(
        decoder_model_version=family.runner,
        eval_mode=EVAL_MODES[destination.file.mode],
        oldest_runner=oldest_runner(destination, content, path),
        stop_tokens=tokenizer.stop_tokens(),
        template_matches=same_text,
        tokenizer_path=path,
        runner_stops=stops,
        has_chat=tokenizer.has_chat,
    )
    return setup, warnings
