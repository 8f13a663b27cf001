"""The exact check of `--max-size`."""

from qexport.bundle.manifest import PROGRAM, Manifest
from qexport.errors import GateError


def check_size(manifest: Manifest, max_size: int) -> None:
    files = {name: manifest.files[name].bytes for name in (PROGRAM, *manifest.tokenizer_files)}
    total = sum(files.values())
    if total > max_size:
        raise GateError(
            f"The device's files take {total:,} bytes ({files[PROGRAM]:,} of them {PROGRAM}, the rest the tokenizer), "
            f"and --max-size is {max_size:,}. Raise it, or use --recipe auto, which chooses a mix that fits.",
            figures={"size_bytes": total, "max_size": max_size, "files": files},
        )
