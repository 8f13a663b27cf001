"""Stages on a GPU. The worker and its forks see none, so each gets a fresh process."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from qexport.errors import InputError, QexportError
from qexport.events import Advance, Listener, Notice, Reporter
from qexport.host.isolation import run_in_worker

Result = TypeVar("Result")


def resolve_device(device: str, listener: Listener) -> str:
    """`cpu` or `cuda`."""
    if device == "cpu":
        return device
    if name := run_on_gpu(_gpu_name, Reporter(listener, "Look for a GPU")):
        listener(Notice(f"Using the GPU {name}."))
        return "cuda"
    if device == "cuda":
        raise InputError(
            "--device cuda was given, and torch finds no GPU. Check `nvidia-smi`, CUDA_VISIBLE_DEVICES and that torch "
            "is a CUDA build, or use --device cpu.",
            key="device",
        )
    listener(Notice("There is no GPU, so the CPU is used."))
    return "cpu"


def _gpu_name(advance: Advance) -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def run_on_gpu(work: Callable[[Reporter], Result], reporter: Reporter) -> Result:
    """`work` must pickle."""
    return run_in_worker(partial(_serve, work, reporter.stage), reporter.listener, None, with_gpus=True)


def _serve(work: Callable[[Reporter], Result], stage: str, listener: Listener) -> Result:
    # Projections are convolutions, which cuDNN would compute with ten bits of each number.
    torch.backends.cudnn.allow_tf32 = False
    try:
        return work(Reporter(listener, stage))
    except torch.OutOfMemoryError as error:
        raise QexportError(
            "The GPU has too little free memory for one layer or the head. Free some, use fewer --calib-tokens, "
            "or use --device cpu."
        ) from error
