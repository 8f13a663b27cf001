"""The tokenizer's file for the generic runner."""

from pathlib import Path

from qexport.errors import GateError
from qexport.runners.android_tokenizer import setup_for_generic_module
from qexport.runners.invocation import EXAMPLE_PROMPT
from qexport.runners.records import EVAL_MODES, RunnerSetup
from qexport.runners.runner import Destination
from qexport.runners.tokenizer_checks import RUNNER, ids_of_prompt, oldest_runner
from qexport.tokenizer import runtime_tokenizer, tokenizer_json
from qexport.tokenizer.runtime_tokenizer import SENTENCEPIECE, TOKENIZER, misread_sample, save_for_runner
from qexport.tokenizer.tokenizer import Tokenizer

EXAMPLE_TEXT_FILE = "hello.txt"


def write_tokenizer(destination: Destination, tokenizer: Tokenizer, folder: Path) -> tuple[RunnerSetup, list[str]]:
    content = runtime_tokenizer.runtime_content(tokenizer, tokenizer.added_prefix)
    if content["model"]["type"] == "BPE":  # the runner samples among as many logits as the tokenizer has tokens
        content = tokenizer_json.within_vocabulary(content, destination.model.vocabulary)
    path = save_for_runner(tokenizer, folder, content)
    file = path if path == SENTENCEPIECE else Path(path, TOKENIZER).as_posix()
    oldest, device = oldest_runner(destination, content, path), runtime_tokenizer.load(folder / file)
    if device.vocab_size() > destination.model.vocabulary:
        raise GateError(
            f"{file} has {device.vocab_size()} tokens and the model {destination.model.vocabulary}, so the generic "
            "runner would read past the logits. Resize the embedding, or drop --layout generic."
        )
    misread = misread_sample(tokenizer, lambda text: ids_of_prompt(tokenizer, device, text), RUNNER)
    (folder / EXAMPLE_TEXT_FILE).write_bytes(tokenizer.prompt_text(EXAMPLE_PROMPT).encode())
    setup = RunnerSetup(
        decoder_model_version="",
        eval_mode=EVAL_MODES[destination.file.mode],
        oldest_runner=oldest,
        stop_tokens=tokenizer.stop_tokens(),
        template_matches=False,
        tokenizer_path=file,
        example_prompt=EXAMPLE_TEXT_FILE,
        runner_stops=tokenizer.stop_tokens(),
        has_chat=tokenizer.has_chat,
        android=setup_for_generic_module(tokenizer, device, file, ids_match=not misread),
    )
    return setup, [f"{RUNNER} gives other ids than transformers for {misread!r}."] if misread else []
