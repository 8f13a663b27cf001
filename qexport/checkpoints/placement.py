"""Puts transformers' float model where it is to compute."""

from typing import Any

import torch

FREE_SHARE = 0.4  # of a GPU's free memory; the rest is for activations and for the quantized model


def free_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[0]


def placed(model: Any, device: str) -> Any:
    """On the device, or if it does not fit, copied there a module at a time. Sections cannot be made of it after."""
    if device == "cpu":
        return model
    if sum(weight.nbytes for weight in model.parameters()) <= FREE_SHARE * free_gpu_bytes():
        return model.to(device)
    import accelerate

    return accelerate.cpu_offload(model, torch.device(device))
