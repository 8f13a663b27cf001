"""The folder `app` of a bundle: what an Android app needs besides the model and its tokenizer."""

from pathlib import Path

from qexport.data.preamble import Preamble
from qexport.runners.records import RunnerSetup
from qexport.runners.target import Target
from qexport.tokenizer.tokenizer import Tokenizer


def write_app(folder: Path, target: Target, setup: RunnerSetup, tokenizer: Tokenizer, preamble: Preamble) -> list[str]:
    """`folder` holds the runner's tokenizer already. Returns warnings."""
    preamble.store_in(folder)
    return []
