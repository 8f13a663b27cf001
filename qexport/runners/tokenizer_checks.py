"""What each runner asks of the runtime's tokenizer library."""

from typing import Any

from qexport.errors import GateError
from qexport.runners.releases import latest, predates
from qexport.runners.runner import Destination
from qexport.tokenizer import tokenizer_json
from qexport.tokenizer.runtime_tokenizer import SENTENCEPIECE
from qexport.tokenizer.tokenizer import Tokenizer

RUNNER = "The runner"
OLDEST_WITHOUT_FORCED_BOS = "1.2"  # the tokenizer library of 1.1 puts a BOS before every prompt that is text


def ids_of_prompt(tokenizer: Tokenizer, device: Any, text: str) -> list[int]:
    return list(device.encode(tokenizer.prompt_text(text), 0, 0))


def oldest_runner(destination: Destination, content: tokenizer_json.Content, path: str, *others: str) -> str:
    """The oldest release that reads the whole bundle. One that `--runtime` names must be among them."""
    for_tokenizer = destination.oldest_release if path == SENTENCEPIECE else tokenizer_json.oldest_release(content)
    oldest = latest(destination.oldest_release, for_tokenizer, *others)
    if predates(destination.runtime, oldest):
        raise GateError(
            f"ExecuTorch {destination.runtime} would misread this model's tokenizer or chat format. "
            f"Use ExecuTorch {oldest} or later on the device, and export with --runtime {oldest}."
        )
    if predates(destination.runtime, OLDEST_WITHOUT_FORCED_BOS):
        return oldest
    return latest(oldest, OLDEST_WITHOUT_FORCED_BOS)
