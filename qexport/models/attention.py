"""Attention, mask and cache in the layout of ExecuTorch's runner, plugged into transformers' interfaces.

Shapes: A tokens in a call, P cache slots, H heads, D channels in a head. A mask has P + A columns: the
cache's slots, filled from the left, and then the tokens of this call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from qexport.host.matmul import matmul

IMPLEMENTATION = "qexport"


class StaticLayerCache(Cache):
    """One layer's past as inputs, and its new keys and values as outputs."""

    def __init__(self, keys: Tensor, values: Tensor, rotate_keys: nn.Module) -> None:
        super().__init__(layers=[])
        self.past_keys = keys  # [1, H, D, P]
        self.past_values = values  # [1, H, P, D]
        self.rotate_keys = rotate_keys

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[list[Tensor], list[Tensor]]:
        """Return the whole history of each head, for `attend`."""
        self.new_keys = self.rotate_keys(keys).transpose(2, 3)
        self.new_values = values
        return whole_history(self.past_keys, self.past_values, self.new_keys, self.new_values)


def whole_history(
    past_keys: Tensor, past_values: Tensor, new_keys: Tensor, new_values: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    return _join(past_keys, new_keys, dim=3), _join(past_values, new_values, dim=2)


def split_heads(states: Tensor) -> list[Tensor]:
    count = states.shape[1]
    return [states[:, head : head + 1] for head in range(count)] if count > 1 else [states]


def _join(past: Tensor, new: Tensor, dim: int) -> list[Tensor]:
    return [torch.cat(pair, dim) for pair in zip(split_heads(past), split_heads(new), strict=True)]


def attend(
    module: Any,
    query: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    attention_mask: Tensor,
    scaling: float,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend one head at a time: a head's scores fit the HTP's on-chip memory, and no key is repeated."""
    query = module.rotate_queries(query * (scaling / softcap if softcap else scaling))
    group = query.shape[1] // len(keys)
    outputs = []
    for index, head in enumerate(split_heads(query)):
        scores = matmul(head, keys[index // group])
        if softcap:
            scores = scores.tanh() * softcap
        outputs.append(matmul((scores + attention_mask).softmax(-1), values[index // group]))
    return torch.cat(outputs, -1), None  # [1, 1, A, H * D], which the layer reshapes to [1, A, H * D]


def visible_columns(
    q_length: int,
    kv_length: int,
    q_offset: int,
    mask_function: Callable[..., Tensor],
    parents: Sequence[int] | None = None,
    **kwargs: Any,
) -> Tensor:
    """Which of `kv_length` columns each token sees, with `q_offset` tokens in the cache: [1, 1, A, P + A].

    With `parents`, the call's tokens form a tree, and each sees only its own branch.
    """
    slots = torch.arange(kv_length - q_length)
    branches = torch.ones(q_length, q_length, dtype=torch.bool).tril() if parents is None else ancestors(parents)
    queries = branches.sum(1) - 1 + q_offset
    reachable = torch.cat([(slots < q_offset).expand(q_length, -1), branches], 1)
    return (reachable & mask_function(0, 0, queries[:, None], torch.cat([slots, queries])))[None, None]


def ancestors(parents: Sequence[int]) -> Tensor:
    """Row i marks token i and all that it follows."""
    marks = torch.eye(len(parents), dtype=torch.bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            marks[token] |= marks[parent]
    return marks


def additive_mask(
    tokens: int, columns: int, cached: int, window: int | None, hidden: float, parents: Sequence[int] | None = None
) -> Tensor:
    """The mask of one call: 0 where a column is visible, and `hidden` elsewhere."""
    rule = sliding_window_causal_mask_function(window) if window else causal_mask_function
    build = AttentionMaskInterface()[IMPLEMENTATION]
    visible = build(q_length=tokens, kv_length=columns, q_offset=cached, mask_function=rule, parents=parents)
    return torch.where(visible, 0.0, hidden)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, visible_columns)
