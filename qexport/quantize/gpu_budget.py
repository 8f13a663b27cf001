"""How much tuning a GPU's free memory allows."""

from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture

USABLE_SHARE = 0.8  # the allocator's gaps take the rest
BYTES_PER_CODE = 16  # as a float, with its gradient and Adam's two means
MOST_WRITTEN = 512


class GpuBudget(NamedTuple):
    """The defaults are a CPU's."""

    moves_codes: bool = False
    windows_at_once: int = 1  # with gradients
    written_at_once: int = 1  # windows of the model's own text


def bytes_to_move_codes(model: Architecture, codes: int, length: int) -> int:
    """With one window at a time."""
    return int((_resident(model, codes) + _window(model, length)) / USABLE_SHARE)


def budget_within(free: int, model: Architecture, codes: int, length: int) -> GpuBudget:
    """For a model with so many 4-bit `codes`, and windows of a `length`."""
    if not codes or free < bytes_to_move_codes(model, codes, length):
        return GpuBudget()
    spare = int(USABLE_SHARE * free) - _resident(model, codes)
    # The float model's cache, and half as much again for the layer that is at work.
    written = 12 * length * model.layers * model.kv_heads * model.head_size + 64 * model.vocabulary
    return GpuBudget(True, max(1, spare // _window(model, length)), max(1, min(spare // written, MOST_WRITTEN)))


def _resident(model: Architecture, codes: int) -> int:
    """All integers, and the head or a layer in float with its gradient."""
    return BYTES_PER_CODE * codes + model.weights + 12 * max(model.vocabulary * model.width, model.layer_weights)


def _window(model: Architecture, length: int) -> int:
    """Both models' logits on their way to the KL, each layer's input, and one layer's scores."""
    return 4 * length * (7 * model.vocabulary + 2 * model.layers * model.width + 6 * model.heads * length)
