"""Taking this machine's folders out of whatever may be passed on: bundles, summaries, stdout and logs."""

import os
import re
import sysconfig
from pathlib import Path
from typing import Any

from qexport.host.cache import LOGS, STAGES, cache_root

# Not the slash of `owner/name`, `</s>` or a web address. A library may put a colour code right before a path.
PATH_START = re.compile(r"(?:(?<![\w./<>~)\]}*-])|(?<=file://)|(?<=\[\dm)|(?<=\[\d\dm))/(?=[^\s/])")
FOLDER = re.compile(r"[^/\n\0]{1,255}/+(?=[^\s/])")
PLAIN_FOLDER = re.compile(r"""[^\s'"`,:]+""")
PATH_KEYS = {"file", "out", "bundle", "model", "adapter", "location", "recipe", "calib", "calib_file", "eval_text"}


def last_name(location: str) -> str:
    """A local file or folder without its folders. A Hub id or another name stays as it is."""
    return Path(location).name if Path(location).is_absolute() else location


def without_folders(text: str) -> str:
    """The text with each absolute path cut to its last name. Code and cache files keep their place in the library."""
    parts, position = [], 0
    while found := PATH_START.search(text, position):
        parts.append(text[position : found.start()])
        kept, position = _cut(text, found.start())
        parts.append(kept)
    return "".join([*parts, text[position:]])


def redacted(value: Any) -> Any:
    """JSON data with no folders in it. The keys that hold one path each need no disk to tell where its folders end."""
    if isinstance(value, dict):
        return {
            key: last_name(item) if key in PATH_KEYS and isinstance(item, str) else redacted(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    return without_folders(value) if isinstance(value, str) else value


def _cut(text: str, start: int) -> tuple[str, int]:
    """What stands for the folders of the path at `start`, and where they end."""
    for folder in _telling_folders():
        if text.startswith(f"{folder}/", start):
            return folder.name, start + len(str(folder))
    end = start + 1
    # Only the disk can tell a folder with a space in its name from the words that follow a path.
    while (name := FOLDER.match(text, end)) and (
        PLAIN_FOLDER.fullmatch(name[0]) or os.path.isdir(text[start : name.end()])  # noqa: PTH112  (it never raises)
    ):
        end = name.end()
    return ("/" if end == start + 1 else ""), end


def _telling_folders() -> list[Path]:
    """Nothing inside these is named by the user, and the way to a file in them helps whoever reads a log."""
    libraries = (Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib"))
    return [Path(__file__).parents[1], *libraries, cache_root() / STAGES, cache_root() / LOGS]
