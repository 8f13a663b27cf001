"""The versions of the code and libraries that shape an export."""

import functools
from importlib import metadata
from pathlib import Path

from qexport.cache import digest, file_sha256
from qexport.htp.sdk import qnn_version

LIBRARIES = ("qexport", "executorch", "torch", "torchao", "transformers", "tokenizers", "peft", "lm-eval")


def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in LIBRARIES} | {"qnn": qnn_version()}


@functools.cache
def code_identity() -> str:
    """Part of every cache key. The source is hashed too, since a git install changes under one version number."""
    package = Path(__file__).parent
    folders = ("", "htp", "models", "quant_recipes", "quantize", "runtime")
    files = sorted(path for folder in folders for path in (package / folder).glob("*.*") if path.is_file())
    return digest(library_versions(), [file_sha256(path) for path in files])
