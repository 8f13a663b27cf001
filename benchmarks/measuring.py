"""The time and the peak memory of a command and all its processes."""

import contextlib
import math
import os
import time
from typing import NamedTuple

import psutil

# Reading the shares of pages takes a core some hundredths of a second, so it waits until the sizes have moved.
NOTABLE_BYTES = 50_000_000


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # a page counts once, however many forks share it
    resident_bytes: int  # the sum of the resident sizes, in which it counts for each
    busy_cores: float

    def __str__(self):
        memory = f"{self.peak_bytes / 1e9:.2f} GB (resident sizes {self.resident_bytes / 1e9:.2f})"
        return f"{self.seconds:.0f} s, {memory}, {self.busy_cores:.2f} cores busy"


def run(command, work, name, environment=None, kill=None):
    """With a cache and a log of that name. `kill` is a line of its output, and the seconds from there to a SIGKILL."""
    environment = os.environ | {"QEXPORT_CACHE": str(work / f"{name}-cache")} | (environment or {})
    log, deadline = work / f"{name}.log", math.inf
    peak = largest = lowest = 0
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
            if kill and deadline == math.inf and kill[0] in log.read_text():
                deadline = time.monotonic() + kill[1]
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.1)
    if process.returncode and deadline == math.inf:
        raise SystemExit(f"{name} failed: see {log}")
    seconds = time.monotonic() - began
    return Cost(seconds, peak, largest, sum(busy.values()) / seconds)


def _proportional_bytes(process):
    return process.memory_full_info().pss
