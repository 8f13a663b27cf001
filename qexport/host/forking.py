"""The rule that makes forks safe: the worker itself computes nothing.

Neither torch's thread pool nor CUDA survives a fork. Once either has started, a fork hangs or fails at random.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qexport.host.system import IS_LINUX


class _Refusal(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> None:
        raise RuntimeError(f"The worker ran {func} itself. Only its forks may compute.")


@contextmanager
def only_forks_compute() -> Iterator[None]:
    if not IS_LINUX:  # there are no forks
        yield
        return
    if torch.cuda.is_available():
        raise RuntimeError("The worker can see a GPU, which its forks could not use.")
    with ExitStack() as stack:
        stack.enter_context(_Refusal())
        os.register_at_fork(after_in_child=stack.close)
        yield
