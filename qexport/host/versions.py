"""The versions of the code and libraries that shape an export."""

import functools
from importlib import metadata, resources
from pathlib import Path

from qexport.host.cache import digest, file_sha256
from qexport.host.sdk import qnn_version

PACKAGE = Path(str(resources.files("qexport")))
LIBRARIES = ("qexport", "torch", "torchao", "transformers", "tokenizers", "peft", "lm-eval")


def library_versions() -> dict[str, str]:
    """Of those that quantizing uses."""
    return {name: metadata.version(name) for name in LIBRARIES}


def compiler_versions() -> dict[str, str]:
    return {"executorch": metadata.version("executorch"), "qnn": qnn_version()}


@functools.cache
def code_identity() -> str:
    """Part of every cache key. The source is hashed too, since a git install changes under one version number."""
    files = (path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return digest(library_versions(), {path.relative_to(PACKAGE).as_posix(): file_sha256(path) for path in files})


def compiler_identity() -> str:
    """Part of the keys of what is compiled, and of none before. So another QNN quantizes nothing again."""
    return digest(code_identity(), compiler_versions())
