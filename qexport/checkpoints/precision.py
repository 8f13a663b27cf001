"""Computing in float32 from weights that stay mapped from disk in their stored type."""

import copy
import ctypes
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qexport.host.matmul import linear_in_pieces
from qexport.host.system import IS_LINUX

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# A weight's pages in a file. The view keeps them mapped, even if the weight is moved or converted.
_mapped = WeakIdKeyDictionary()


class UpcastLinear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        result = linear_in_pieces(states, len(self.weight), lambda rows: float_rows(self.weight, rows))
        return result if self.bias is None else result + self.bias.float()


def look_up(table: Any, tokens: Tensor) -> Tensor:
    """An embedding's own forward, which may scale its rows, on a float32 copy of just those."""
    small = copy.copy(table)
    small._parameters = {"weight": float_rows(table.weight, tokens.flatten())}
    small.padding_idx = None
    return type(table).forward(small, torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape))


def float_rows(weight: Tensor, rows: slice | Tensor) -> Tensor:
    """A copy that the caller may change. A model without weights gives zeros."""
    part = weight.detach()[rows]
    if weight.is_meta:
        return torch.zeros(part.shape)
    result = part.to(torch.float32, copy=True)
    let_go(weight, rows if isinstance(rows, slice) else slice(None))
    return result


@contextmanager
def stored_type(model_class: Any, tensors: dict[str, Tensor]) -> Iterator[torch.dtype]:
    """The type of most weights, to load the model in. The one in the config may be left over from before a fine-tune.

    Meanwhile transformers loads those of other types, such as the norms after QLoRA, in float32. So none is rounded.
    """
    learned = {name: tensor for name, tensor in tensors.items() if name.endswith(("weight", "bias", "A_log"))}
    usual = max(FLOAT_TYPES, key=lambda kind: sum(own.numel() for own in learned.values() if own.dtype == kind))
    # By their last names, since transformers may change the others.
    others = {re.escape(".".join(name.split(".")[-2:])) for name, own in learned.items() if own.dtype != usual}
    kept = model_class._keep_in_fp32_modules_strict
    model_class._keep_in_fp32_modules_strict = sorted(others.union(kept or ()))
    try:
        yield usual
    finally:
        model_class._keep_in_fp32_modules_strict = kept


def compute_in_float32(model: Any) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = UpcastLinear
        elif isinstance(module, nn.Embedding):
            module.forward = partial(look_up, module)  # type: ignore[method-assign]
        elif not any(module.children()):
            module.float()
        else:  # a vision model casts its pixels to the type of its first weight, which may be a class token
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.float()


def mark_mapped(model: nn.Module) -> None:
    """Note which weights are unchanged pages of a file. Nothing may write to the model's weights after this."""
    if not IS_LINUX:  # others do not say which pages are unchanged, and drop those themselves when memory is short
        return
    clean = [area for area in psutil.Process().memory_maps(grouped=False) if area.path.startswith("/")]
    spans = [[int(end, 16) for end in area.addr.split("-")] for area in clean if not area.anonymous + area.swap]
    for weight in model.parameters():
        start = weight.data_ptr()
        if weight.is_contiguous() and any(low <= start and start + weight.nbytes <= high for low, high in spans):
            _mapped[weight] = weight.detach()


def let_go(weight: Tensor, rows: slice = slice(None)) -> None:
    """Take a marked weight out of this process's memory. The system reads it in again when it is used."""
    mapped = _mapped.get(weight)
    if mapped is not None and mapped.dim():
        part = mapped[rows]
        lead = part.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(part.data_ptr() - lead), ctypes.c_size_t(lead + part.nbytes)
        _libc().madvise(start, length, mmap.MADV_DONTNEED)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
