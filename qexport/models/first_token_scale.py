"""Scales down the first token's hidden state, in models that make it hundreds of times any other token's.

Such a token is where attention rests, and its size would leave the others a few codes of a 16-bit range. Only norms
read the hidden state, so nothing changes if all that is added to that token is scaled by one gain. The gain of each
position is looked up with its RoPE angles.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from qexport.checkpoints.architecture import families
from qexport.files.schema import Record
from qexport.models.layers import AttentionLayer

# How many times the usual size the first token may have as it is, and has once it is scaled. At the 234 of
# SmolLM2-360M, rounding alone moves a layer's values by 18%, which no check can tell from a fault. A smaller
# gain would bring the token near the norms' epsilon when the last layer takes its size back.
# Scaling makes a decode step slower: by 7% at SmolLM2-135M's 184, for as much less KL.
TOLERATED, WANTED = 200, 16
PROBE_WINDOWS, PROBE_TOKENS = 4, 16


class FirstTokenScale(Record):
    layer: int  # whose MLP makes the token large
    gain: float

    def with_gains(self, table: Tensor) -> Tensor:
        """A table [positions, D] with one more column."""
        gains = torch.ones(len(table), 1)
        gains[0] = self.gain
        return torch.cat([table, gains], -1)


@torch.no_grad()
def find_first_token_scale(model: Any, windows: list[list[int]]) -> FirstTokenScale | None:
    """None if the model needs no scaling, or has layers that it does not suit."""
    family, layers = families().get(model.config.model_type), model.base_model.layers
    if family is None or family.post_norms or not all(hasattr(layer, "self_attn") for layer in layers):
        return None
    if len(layers) < 2 or any("mlp" in name and "bias" in name for name, _ in layers.named_parameters()):
        return None
    tokens = torch.tensor([window[:PROBE_TOKENS] for window in windows[:PROBE_WINDOWS]])
    outputs = model.base_model(tokens, output_hidden_states=True).hidden_states[1:-1]  # the last one is normed
    sizes = torch.stack(outputs).float().norm(dim=-1)
    ratios = sizes[:, :, 0].amax(1) / sizes[:, :, 1:].flatten(1).median(1).values
    if not TOLERATED < ratios.max() < math.inf:
        return None
    first = int((ratios > 4 * WANTED).nonzero()[0])
    return FirstTokenScale(layer=first, gain=2.0 ** -round(math.log2(ratios.max() / WANTED)))


class ScaledLayer(AttentionLayer):
    """A layer from the one that makes the token large on."""

    def __init__(self, layer: Any, head_size: int, is_first: bool) -> None:
        super().__init__(layer, head_size)
        self.is_first = is_first

    def forward(
        self, hidden: Tensor, mask: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, ...]:
        gains = cos[..., -1:]
        with self._scaling(gains) as unscaled:
            hidden, *cache = super().forward(hidden, mask, cos[..., :-1], sin[..., :-1], keys, values)
        for states in unscaled:
            hidden = hidden + (states * gains - states)
        return hidden, *cache

    @contextmanager
    def _scaling(self, gains: Tensor) -> Iterator[list[Tensor]]:
        """The first such layer yields the state before its MLP, which has to be normed at its own size."""
        unscaled: list[Tensor] = []
        up = next(module for path, module in self.layer.named_modules() if path.endswith("up_proj"))
        if self.is_first:
            hook = self.layer.post_attention_layernorm.register_forward_pre_hook(lambda _, args: unscaled.extend(args))
        else:
            hook = self.layer.self_attn.o_proj.register_forward_hook(lambda _, args, output: output * gains)
        with hook, up.register_forward_pre_hook(lambda _, args: args[0] * gains):
            yield unscaled
