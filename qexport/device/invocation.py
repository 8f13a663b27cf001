"""How each of the two runners is given one prompt, and where its answer is afterwards."""

import json
import re
import unicodedata
from dataclasses import dataclass

from qexport.bundle.describe import PROMPT_FILE, prompt_bytes, runner_arguments
from qexport.bundle.manifest import PROGRAM
from qexport.bundle.stored import StoredBundle
from qexport.device.byte_escapes import unescape, with_escapes
from qexport.device.pte import read_program
from qexport.errors import InputError
from qexport.runners.records import runner_temperature
from qexport.runners.target import PROGRAMS

ANSWER, PROMPT_TEXT_FILE, ESCAPING_TOKENIZER = "outputs.txt", "prompt.txt", "tokenizer_escaping.json"
MAX_TEMPERATURE = {"qnn": 100, "generic": 1}


@dataclass(frozen=True)
class Invocation:
    """The prompt goes in a file, which keeps it out of the device's shell."""

    program: str
    arguments: list[str]
    prompt_file: str
    prompt: bytes
    echo: str  # what the runner writes before the answer
    stop_texts: list[str]
    tokenizer: bytes | None = None  # the content of ESCAPING_TOKENIZER, if the arguments name it

    @property
    def prints_answer(self) -> bool:
        return ANSWER not in self.arguments

    def answer_in(self, output: str) -> str:
        """Less the echo before it, and the token that stopped it."""
        text = output.partition(self.echo)[2] if self.echo in output else output
        if self.prints_answer:
            text = unescape(text.rpartition("PyTorchObserver")[0].rstrip("\n"))
        for stop in self.stop_texts:
            text = text.removesuffix(stop)
        return text


def invocation_for(bundle: StoredBundle, prompt: str, temperature: float) -> Invocation:
    manifest, settings = bundle.manifest, bundle.manifest.settings
    most = MAX_TEMPERATURE[settings.layout]
    if not 0 <= temperature <= most:
        raise InputError(f"The temperature {temperature} is not from 0 to {most}. Try 0.8, or 0 for greedy.")
    if not prompt.strip() or re.search("[\ud800-\udfff]", prompt):
        raise InputError(f"The prompt {prompt[:80]!r} is empty or not UTF-8. Give some text with --prompt.")
    from qexport.tokenizer.runtime_tokenizer import (
        composes,  # transformers is slow to import
        read_json,  # transformers is slow to import
    )
    from qexport.tokenizer.tokenizer import Tokenizer

    tokenizer = Tokenizer(bundle.path)
    ids = tokenizer.prompt(prompt)
    if len(ids) > settings.longest_prompt:
        raise InputError(
            f"The prompt has {len(ids)} tokens with its template, and this bundle takes {settings.longest_prompt}. "
            "Shorten it, or export with a longer --context."
        )
    program, arguments = PROGRAMS[settings.layout], runner_arguments(manifest)
    stops = [tokenizer.inner.decode([token]) for token in manifest.runner.runner_stops or manifest.runner.stop_tokens]
    if settings.layout == "generic":
        text = tokenizer.prompt_text(unicodedata.normalize("NFC", prompt) if composes(tokenizer) else prompt)
        arguments += ["--temperature", f"{temperature:g}", "--prompt_file", PROMPT_TEXT_FILE]
        escaping = None
        if (name := manifest.runner.tokenizer_path) in manifest.tokenizer_files and name.endswith(".json"):
            escaping = json.dumps(with_escapes(read_json(bundle.path / name)), ensure_ascii=False).encode()
            arguments[arguments.index("--tokenizer_path") + 1] = ESCAPING_TOKENIZER
        return Invocation(program, arguments, PROMPT_TEXT_FILE, text.encode(), text, stops, escaping)
    # Ids from the host bring the model's own template.
    arguments += [*_sampling_arguments(bundle, temperature), "--tokenized_prompt", PROMPT_FILE, "--output_path", ANSWER]
    return Invocation(program, arguments, PROMPT_FILE, prompt_bytes(ids), PROMPT_FILE, stops)


def _sampling_arguments(bundle: StoredBundle, temperature: float) -> list[str]:
    if temperature == 0:
        return []
    scale = bundle.manifest.runner.logits_scale or read_program(bundle.path / PROGRAM).numbers.get("get_logits_scale")
    if not scale:
        raise InputError(f"{bundle.path} does not record its logits' scale. Export it again, or use no temperature.")
    return ["--temperature", f"{runner_temperature(temperature, scale):g}"]
