"""The time, the peak memory and the disk of a command and all its processes."""

import contextlib
import itertools
import math
import os
import time
from pathlib import Path
from typing import NamedTuple

import psutil

# Reading the shares of pages takes a core some hundredths of a second, so it waits until the sizes have moved.
NOTABLE_BYTES = 50_000_000


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # a page counts once, however many forks share it
    resident_bytes: int  # the sum of the resident sizes, in which it counts for each
    busy_cores: float
    disk_bytes: int  # the peak of its cache and its output

    def __str__(self):
        memory = f"{self.peak_bytes / 1e9:.2f} GB (resident sizes {self.resident_bytes / 1e9:.2f})"
        return (
            f"{self.seconds:.0f} s, {memory}, {self.disk_bytes / 1e9:.2f} GB of disk, {self.busy_cores:.2f} cores busy"
        )


def run(command, work, name, environment=None, seconds=math.inf):
    """With a cache and a log of that name. After those `seconds` it gets a SIGKILL."""
    environment = os.environ | {"QEXPORT_CACHE": str(work / f"{name}-cache")} | (environment or {})
    log, killed = work / f"{name}.log", False
    peak = largest = lowest = disk = 0
    busy = {}
    with log.open("w") as output:
        began, process = (
            time.monotonic(),
            psutil.Popen([*map(str, command)], env=environment, stdout=output, stderr=output),
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                resident = sum(member.memory_info().rss for member in tree)
                busy |= {member.pid: sum(member.cpu_times()[:2]) for member in tree}
                largest, lowest = max(largest, resident), min(lowest, resident)
                if resident > max(peak, lowest + NOTABLE_BYTES):
                    peak, lowest = max(peak, sum(map(_proportional_bytes, tree))), resident
            disk = max(disk, _disk_bytes([work / name, work / f"{name}-cache", *work.glob(f".{name}.*")]))
            if killed := time.monotonic() - began > seconds:
                process.kill()
            time.sleep(0.1)
    took = time.monotonic() - began
    cost = Cost(took, peak, largest, sum(busy.values()) / took, disk)
    if process.returncode and not killed:
        raise SystemExit(f"{name} failed after {cost}: see {log}")
    return cost


def _disk_bytes(folders):
    total = 0
    for parent, _, names in itertools.chain.from_iterable(map(os.walk, folders)):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total


def _proportional_bytes(process):
    return process.memory_full_info().pss
