"""The tokenizer's files for qnn_llama_runner, and how it is to be started with them."""

from pathlib import Path

from qexport.runners import runner_prompt
from qexport.runners.android_tokenizer import save_for_android
from qexport.runners.invocation import EXAMPLE_PROMPT, prompt_bytes
from qexport.runners.records import EVAL_MODES, RunnerSetup
from qexport.runners.releases import ROW_SIZE_BY_LAYER_FROM, latest, oldest_for_versions, predates
from qexport.runners.runner import Destination
from qexport.runners.state_rows import has_rows_of_other_size
from qexport.runners.tokenizer_checks import OLDEST_WITHOUT_FORCED_BOS, RUNNER, ids_of_prompt, oldest_runner
from qexport.tokenizer import runtime_tokenizer
from qexport.tokenizer.runtime_tokenizer import misread_sample, save_for_runner
from qexport.tokenizer.stop_check import check_stops
from qexport.tokenizer.tokenizer import Tokenizer

EXAMPLE_FILE = "hello.bin"


def write_tokenizer(destination: Destination, tokenizer: Tokenizer, folder: Path) -> tuple[RunnerSetup, list[str]]:
    family, vocabulary = destination.model.family, destination.model.vocabulary
    version, same_text = runner_prompt.choose_version(tokenizer, family)
    row = runner_prompt.runner_prompts()[version]
    start = runner_prompt.start_tokens(tokenizer, row, same_text)
    content = runtime_tokenizer.runtime_content(tokenizer, start)
    content = runner_prompt.with_harmless_stop(content, tokenizer, row, vocabulary)
    path = save_for_runner(tokenizer, folder, content, runner_prompt.choose_eos(tokenizer, row))
    oldest = oldest_runner(destination, content, path, oldest_for_versions(version, family.runner))
    if has_rows_of_other_size(destination.model):
        oldest = latest(oldest, ROW_SIZE_BY_LAYER_FROM)

    device = runtime_tokenizer.load(folder / path)
    stops = runner_prompt.stops_of(device, row.stop, vocabulary)
    warnings = check_stops(tokenizer, stops, RUNNER)
    if same_text:
        misread = misread_sample(tokenizer, lambda text: device.encode(row.text.format(prompt=text), 1, 0), RUNNER)
    else:
        misread = misread_sample(tokenizer, lambda text: ids_of_prompt(tokenizer, device, text), RUNNER)
    if misread:
        warnings.append(f"{RUNNER} gives other ids than transformers for {misread!r}. Pass a tokenized prompt.")
    takes_text = same_text and not misread and not predates(oldest, OLDEST_WITHOUT_FORCED_BOS)
    if not takes_text:
        (folder / EXAMPLE_FILE).write_bytes(prompt_bytes(tokenizer.prompt(EXAMPLE_PROMPT)))
    android = None
    if destination.in_apps:
        android, more = save_for_android(tokenizer, vocabulary, folder)
        warnings += more
    setup = RunnerSetup(
        decoder_model_version=version,
        eval_mode=EVAL_MODES[destination.file.mode],
        oldest_runner=oldest,
        stop_tokens=tokenizer.stop_tokens(),
        template_matches=same_text,
        tokenizer_path=path,
        example_prompt=None if takes_text else EXAMPLE_FILE,
        runner_stops=stops,
        has_chat=tokenizer.has_chat,
        android=android,
    )
    return setup, warnings
