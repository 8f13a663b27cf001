"""Taking this machine's folders out of whatever may be passed on: bundles, summaries, stdout and logs."""

import os
import re
import sysconfig
from pathlib import Path
from typing import Any

from qexport.host.cache import LOGS, STAGES, cache_root
from qexport.host.system import IS_WINDOWS

AFTER_COLOUR = r"(?<=\[\dm)|(?<=\[\d\dm)"  # a library may put a colour code right before a path
# A path's root, and one of its folders. The root is not the slash of `owner/name`, `</s>` or a web address.
POSIX_PATHS = (
    re.compile(rf"(?:(?<![\w./<>~)\]}}*-])|(?<=file://)|{AFTER_COLOUR})/(?=[^\s/])"),
    re.compile(r"[^/\n\0]{1,255}/+(?=[^\s/])"),
)
# A drive or a network share, with either slash. A repr doubles the backslashes.
WINDOWS_PATHS = (
    re.compile(rf"(?:(?<![\w\\])|{AFTER_COLOUR})(?:(?:\\+\?\\+)?[A-Za-z]:[\\/]+|\\{{2,}})(?=[^\s\\/])"),
    re.compile(r"[^\\/\n\0]{1,255}[\\/]+(?=[^\s\\/])"),
)
PATH_START, FOLDER = WINDOWS_PATHS if IS_WINDOWS else POSIX_PATHS
PLAIN_FOLDER = re.compile(r"""[^\s'"`,:]+""")
PATH_KEYS = {
    "file",
    "out",
    "bundle",
    "model",
    "adapter",
    "location",
    "recipe",
    "calib",
    "calib_file",
    "eval_text",
    "tools",
}


def last_name(location: str) -> str:
    """A local file or folder without its folders. A Hub id or another name stays as it is."""
    return Path(location).name if Path(location).is_absolute() else location


def without_folders(text: str) -> str:
    """The text with each absolute path cut to its last name. Code and cache files keep their place in the library."""
    parts, position = [], 0
    while found := PATH_START.search(text, position):
        parts.append(text[position : found.start()])
        kept, position = _cut(text, *found.span())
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


def _cut(text: str, start: int, root_end: int) -> tuple[str, int]:
    """What stands for the folders of the path at `start`, and where they end."""
    for folder in _telling_folders():
        if text.startswith(f"{folder}{os.sep}", start):
            return folder.name, start + len(str(folder))
    end = root_end
    # Only the disk can tell a folder with a space in its name from the words that follow a path.
    while (name := FOLDER.match(text, end)) and (
        PLAIN_FOLDER.fullmatch(name[0]) or os.path.isdir(text[start : name.end()])  # noqa: PTH112  (it never raises)
    ):
        end = name.end()
    return (text[start:end] if end == root_end else ""), end


def _telling_folders() -> list[Path]:
    """Nothing inside these is named by the user, and the way to a file in them helps whoever reads a log."""
    libraries = (Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib"))
    return [Path(__file__).parents[1], *libraries, cache_root() / STAGES, cache_root() / LOGS]
