"""The exact check of `--max-size`."""

from pathlib import Path

from qexport.bundle.manifest import PROGRAM, Manifest
from qexport.errors import GateError
from qexport.runners.records import RunnerSetup


def tokenizer_bytes(setup: RunnerSetup, folder: Path) -> int:
    """How much of the budget the tokenizer that was written into `folder` takes."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return sum((folder / name).stat().st_size for name in setup.device_files(names))


def check_size(manifest: Manifest, max_size: int) -> None:
    files = {name: manifest.files[name].bytes for name in (PROGRAM, *manifest.runner.device_files(manifest.files))}
    total = sum(files.values())
    if total > max_size:
        rest = " and ".join(["the tokenizer", *(name for name in files if name != PROGRAM and name.endswith(".pte"))])
        raise GateError(
            f"The device's files take {total:,} bytes ({files[PROGRAM]:,} of them {PROGRAM}, the rest {rest}), "
            f"and --max-size is {max_size:,}. Raise it, or use --recipe auto, which chooses a mix that fits.",
            figures={"size_bytes": total, "max_size": max_size, "files": files},
        )
