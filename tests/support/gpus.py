"""Work for a worker process, which has to import it by name."""

import importlib.util
import os

from qexport.host.isolation import run_in_worker


def visible(listener):
    return os.environ.get("CUDA_VISIBLE_DEVICES")


def visible_here_and_in_a_gpu_stage(listener):
    return visible(listener), run_in_worker(visible, listener, None, with_gpus=True)


def finds_triton(listener):
    return importlib.util.find_spec("triton") is not None
