"""What the cache holds, and removing what no running export needs."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import filelock
import psutil

from qexport.files.schema import Record
from qexport.host.cache import ENTRY_PATTERN, LOG_PATTERN, LOGS, Entry, cache_root

CLOCK_SLACK_SECONDS = 2  # a process's start and a file's time come from different clocks
SECONDS_PER_DAY = 86_400


class Usage(Record):
    entries: int = 0
    bytes: int = 0


class CacheContents(Record):
    path: str
    total: Usage
    stages: dict[str, Usage]  # with the logs as one more


class Pruned(Record):
    removed: Usage
    in_use: Usage


def cache_contents() -> CacheContents:
    sizes: dict[str, list[int]] = {}
    for path in (*_find(ENTRY_PATTERN), *_find(LOG_PATTERN)):
        sizes.setdefault(path.parent.name, []).append(_size(path))
    return CacheContents(
        path=str(cache_root()),
        total=_usage([size for group in sizes.values() for size in group]),
        stages={stage: _usage(group) for stage, group in sizes.items()},
    )


def prune_cache(older_than_days: float = 0) -> Pruned:
    """Remove the entries and logs that were last used longer ago than that, unless they are in use."""
    now = time.time()
    # An export reads its entries long after it has unlocked them. It touches each when it looks it up, and has
    # its log open throughout, so whatever was touched since a log's writer started may still be needed.
    writers = log_writers(psutil.process_iter())
    busy_since = min((started - CLOCK_SLACK_SECONDS for _, started in writers), default=now)
    removed: list[int] = []
    in_use: list[int] = []
    for path in (*_find(ENTRY_PATTERN), *_find(LOG_PATTERN)):
        with suppress(FileNotFoundError):  # another process removed it first
            if older_than_days and now - path.stat().st_mtime < older_than_days * SECONDS_PER_DAY:
                continue
            size = _size(path)
            (removed if _remove_if_idle(path, busy_since) else in_use).append(size)
    return Pruned(removed=_usage(removed), in_use=_usage(in_use))


def log_writers(processes: Iterable[psutil.Process], log: Path | None = None) -> Iterator[tuple[psutil.Process, float]]:
    """Those of the processes that write to `log`, or to any log of this cache, each with the time it started."""
    wanted = (log or cache_root() / LOGS).resolve()
    for process in processes:
        with suppress(psutil.Error):
            written = (file.path for file in process.open_files() if getattr(file, "mode", "a") != "r")
            if any(Path(path).is_relative_to(wanted) for path in written):
                yield process, process.create_time()


def _remove_if_idle(path: Path, busy_since: float) -> bool:
    if not path.is_dir():
        if idle := path.stat().st_mtime < busy_since:
            path.unlink()
        return idle
    entry = Entry(path.parent.name, path.name)
    # The empty lock file stays: removing it would let two processes hold a lock of the same name.
    with suppress(filelock.Timeout), entry.lock.acquire(blocking=False):
        if path.stat().st_mtime < busy_since:
            entry.remove()
    return not path.exists()


def _find(pattern: str) -> list[Path]:
    return sorted(cache_root().glob(pattern))


def _size(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):  # a running export renames its files
            total += os.lstat(file).st_size if file.is_file() else 0
    return total


def _usage(sizes: list[int]) -> Usage:
    return Usage(entries=len(sizes), bytes=sum(sizes))
