"""What Android's stock `LlmModule` can run, and the Maven artifacts that an app needs."""

from typing import NamedTuple

from qexport.runners.releases import version_tuple

# Releases that published apps depend on. A version is added here only once it has been seen in use.
EXECUTORCH_BY_MASK_RANK = {3: "1.3.1", 4: "1.5.1"}
QNN_RUNTIMES = ("2.50.0", "2.51.0", "2.52.0")


class AndroidModule(NamedTuple):
    """`LlmModule` with one of its runners."""

    model_type: int
    adds_bos: bool  # whether it asks the tokenizer for a BOS before the first prompt
    restarts: bool  # whether `resetContext` and `stop` work


def qnn_runtime(compiler: str) -> str | None:
    """The oldest known `qnn-runtime` that loads what this compiler made."""
    return next((version for version in QNN_RUNTIMES if version_tuple(version) >= version_tuple(compiler)), None)
