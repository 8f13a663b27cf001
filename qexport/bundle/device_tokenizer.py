"""The tokenizer's files for the device, and how the runner is to be started with them."""

from pathlib import Path
from typing import Any

from qexport.bundle.describe import EXAMPLE_PROMPT, prompt_bytes
from qexport.errors import GateError
from qexport.plan.plan import BundlePlan
from qexport.runners import runner_prompt
from qexport.runners.android import module_obstacle
from qexport.runners.android_tokenizer import save_for_android, setup_for_generic_module
from qexport.runners.records import RunnerSetup
from qexport.runners.target import EVAL_MODES, latest, oldest_for_versions, predates
from qexport.tokenizer import runtime_tokenizer, tokenizer_json
from qexport.tokenizer.runtime_tokenizer import SENTENCEPIECE, TOKENIZER, misread_sample, save_for_runner
from qexport.tokenizer.stop_check import check_stops, require_stops
from qexport.tokenizer.tokenizer import Tokenizer

EXAMPLE_FILE, EXAMPLE_TEXT_FILE = "hello.bin", "hello.txt"
RUNNER = "The runner"
OLDEST_WITHOUT_FORCED_BOS = "1.2"  # the tokenizer library of 1.1 puts a BOS before every prompt that is text


def write_tokenizer(plan: BundlePlan, tokenizer: Tokenizer, folder: Path) -> tuple[RunnerSetup, list[str]]:
    """Write the files into `folder`, or refuse a tokenizer that would fail on the device. Also returns warnings."""
    require_stops(tokenizer)
    write = _for_generic_runner if plan.layout == "generic" else _for_qnn_runner
    setup, warnings = write(plan, tokenizer, folder)
    if tokenizer.chat_obstacle:
        warnings.append(
            f"The bundle has no chat: given a turn of plain text, the model's template {tokenizer.chat_obstacle}. "
            "Prompts go to the model as they are, so write them in its format."
        )
    return setup, warnings


def _for_qnn_runner(plan: BundlePlan, tokenizer: Tokenizer, folder: Path) -> tuple[RunnerSetup, list[str]]:
    family, vocabulary = plan.architecture.family, plan.architecture.vocabulary
    version, same_text = runner_prompt.choose_version(tokenizer, family)
    row = runner_prompt.runner_prompts()[version]
    start = runner_prompt.start_tokens(tokenizer, row, same_text)
    content = runtime_tokenizer.runtime_content(tokenizer, start)
    content = runner_prompt.with_harmless_stop(content, tokenizer, row, vocabulary)
    path = save_for_runner(tokenizer, folder, content, runner_prompt.choose_eos(tokenizer, row))
    oldest = _oldest_runner(plan, content, path, oldest_for_versions(version, family.runner))

    device = runtime_tokenizer.load(folder / path)
    stops = runner_prompt.stops_of(device, row.stop, vocabulary)
    warnings = check_stops(tokenizer, stops, RUNNER)
    if same_text:
        misread = misread_sample(tokenizer, lambda text: device.encode(row.text.format(prompt=text), 1, 0), RUNNER)
    else:
        misread = misread_sample(tokenizer, lambda text: _ids_of_prompt(tokenizer, device, text), RUNNER)
    if misread:
        warnings.append(f"{RUNNER} gives other ids than transformers for {misread!r}. Pass a tokenized prompt.")
    takes_text = same_text and not misread and not predates(oldest, OLDEST_WITHOUT_FORCED_BOS)
    if not takes_text:
        (folder / EXAMPLE_FILE).write_bytes(prompt_bytes(tokenizer.prompt(EXAMPLE_PROMPT)))
    android = None
    if not module_obstacle(plan, family.window_mask):
        android, more = save_for_android(tokenizer, vocabulary, folder)
        warnings += more
    setup = RunnerSetup(
        decoder_model_version=version,
        eval_mode=EVAL_MODES[plan.mode],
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


def _for_generic_runner(plan: BundlePlan, tokenizer: Tokenizer, folder: Path) -> tuple[RunnerSetup, list[str]]:
    content = runtime_tokenizer.runtime_content(tokenizer, tokenizer.added_prefix)
    if content["model"]["type"] == "BPE":  # the runner samples among as many logits as the tokenizer has tokens
        content = tokenizer_json.within_vocabulary(content, plan.architecture.vocabulary)
    path = save_for_runner(tokenizer, folder, content)
    file = path if path == SENTENCEPIECE else Path(path, TOKENIZER).as_posix()
    oldest, device = _oldest_runner(plan, content, path), runtime_tokenizer.load(folder / file)
    if device.vocab_size() > plan.architecture.vocabulary:
        raise GateError(
            f"{file} has {device.vocab_size()} tokens and the model {plan.architecture.vocabulary}, so the generic "
            "runner would read past the logits. Resize the embedding, or drop --layout generic."
        )
    misread = misread_sample(tokenizer, lambda text: _ids_of_prompt(tokenizer, device, text), RUNNER)
    (folder / EXAMPLE_TEXT_FILE).write_bytes(tokenizer.prompt_text(EXAMPLE_PROMPT).encode())
    setup = RunnerSetup(
        decoder_model_version="",
        eval_mode=EVAL_MODES[plan.mode],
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


def _ids_of_prompt(tokenizer: Tokenizer, device: Any, text: str) -> list[int]:
    return list(device.encode(tokenizer.prompt_text(text), 0, 0))


def _oldest_runner(plan: BundlePlan, content: tokenizer_json.Content, path: str, *others: str) -> str:
    """The oldest release that reads the whole bundle. One that `--runtime` names must be among them."""
    for_tokenizer = plan.oldest_runner if path == SENTENCEPIECE else tokenizer_json.oldest_release(content)
    oldest = latest(plan.oldest_runner, for_tokenizer, *others)
    if predates(plan.runtime, oldest):
        raise GateError(
            f"ExecuTorch {plan.runtime} would misread this model's tokenizer or chat format. "
            f"Use ExecuTorch {oldest} or later on the device, and export with --runtime {oldest}."
        )
    if predates(plan.runtime, OLDEST_WITHOUT_FORCED_BOS):
        return oldest
    return latest(oldest, OLDEST_WITHOUT_FORCED_BOS)
