"""How many cores this process may use. In a container that is fewer than the machine has."""

import contextlib
import os
from collections.abc import Iterator

import psutil

# Python runs one thread at a time between two of torch's ops, so more would mostly wait, and each takes memory.
MOST_CORES = 16


def cores() -> int:
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(chosen):
        return min(int(chosen), MOST_CORES)
    import joblib  # slow to import, and most commands count no cores

    return min(joblib.cpu_count(), MOST_CORES)


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Keeps all of this process's threads on the core that the system has given it just now."""
    process, before = psutil.Process(), os.sched_getaffinity(0)

    def allow(numbers: set[int]) -> None:
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, numbers)

    allow({process.cpu_num()})
    try:
        yield
    finally:
        allow(before)
