"""Merges an adapter. In the decoder's layers that waits until a layer is needed, so they stay mapped from disk."""

from typing import Any

import torch
from torch import nn

ADAPTER_NAME = "default"


def merged_outside_the_layers(adapted: Any, layers: nn.Module) -> Any:
    """The model inside PEFT's. Its `layers` compute their LoRA beside their weights, as in training."""
    from peft.tuners.lora import Linear
    from peft.tuners.tuners_utils import BaseTunerLayer

    # PEFT may refuse to merge a bias, which should not wait.
    waiting = {
        name: own for name, own in layers.named_modules() if isinstance(own, Linear) and not own.lora_bias[ADAPTER_NAME]
    }
    for name, module in waiting.items():
        layers.set_submodule(name, module.get_base_layer())
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            # A copy, since an update to one of two tied layers must not reach the other.
            # In float32, since in bfloat16 much of a small update would be rounded away.
            base = module.get_base_layer()
            base.weight = nn.Parameter(base.weight.to(torch.float32, copy=True))
            module.float()
    model = adapted.merge_and_unload()
    for name, module in waiting.items():
        layers.set_submodule(name, module)
    return model


def merge_waiting(layer: Any) -> None:
    """Changes the layer, which is a float32 copy."""
    for name, module in list(layer.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            layer.set_submodule(name, module.get_base_layer())
