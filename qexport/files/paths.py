"""Paths as users type them."""

import os
import shutil
from pathlib import Path

from qexport.errors import InputError


def user_path(name: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` expanded. As in a shell, the `~` of an unknown user stays as it is."""
    if "\0" in os.fspath(name):
        raise InputError(f"The path {os.fspath(name)!r} holds a NUL. Remove it.")
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def output_path(name: str | os.PathLike[str]) -> Path:
    """Where to write, with links resolved. A mistyped `~user` is refused, since it would become a folder's name."""
    path = user_path(name)
    first = os.fspath(name).partition("/")[0]
    if first.startswith("~") and os.path.expanduser(first) == first and not os.path.lexists(first):  # noqa: PTH111
        raise InputError(f"The output {name} names the home of an unknown user. Check it, or write ./{name}.")
    resolved = os.path.realpath(path)  # Path.resolve raises for a loop of links
    try:
        resolved.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The output {resolved!r} is not named in UTF-8. Choose another --out.") from error
    return Path(resolved)


def copy_files(source: Path, folder: Path) -> None:
    """With the user's umask, and not the modes that they have in the cache."""
    for file in (path for path in source.rglob("*") if path.is_file()):
        (copy := folder / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
