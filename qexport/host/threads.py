"""Uses every core in a way that leaves no trace in the result.

Torch splits an op by the number of its threads, which changes the order of sums, and GPTQ turns a last digit into other
codes. So work is cut into pieces that do not depend on the host, and each piece runs on one thread.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from qexport.host.cores import cores

Item = TypeVar("Item")
Result = TypeVar("Result")
NAME = "qexport-piece"


@contextmanager
def threads_per_op(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The result for each item. Only the outermost of nested calls starts threads."""
    items, with_gradients = list(items), torch.is_grad_enabled()
    if len(items) == 1 or threading.current_thread().name.startswith(NAME):
        return list(map(work, items))

    def prepare() -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(with_gradients)

    with threads_per_op(1), ThreadPoolExecutor(cores(), NAME, prepare) as pool:
        return list(pool.map(work, items))


def in_rounds(items: list[Item]) -> Iterator[list[Item]]:
    """As many at a time as there are cores, for results that are too large to keep them all."""
    count = cores()
    return (items[start : start + count] for start in range(0, len(items), count))
