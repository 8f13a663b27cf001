"""What LFM2 and Qwen3.5 have in place of attention, with all that it remembers as inputs and outputs.

The projections go by the names of attention's, which recipes and folds know.
"""

from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from qexport.models.delta_rule import delta_rule
from qexport.models.htp_modules import PackedProjection, Projection

L2_EPSILON = 1e-6  # of transformers' `l2norm`


@dataclass
class Remembered:
    """A layer's states as it gets them, and as it leaves them."""

    history: Tensor  # [1, 1, K - 1, width]: the last few inputs of its convolution
    matrix: Tensor | None = None
    new: tuple[Tensor, ...] = field(init=False)


def use_static_mixer(layer: nn.Module) -> None:
    for name, child in layer.named_children():
        if mixer := {"Lfm2ShortConv": ShortConvolution, "Qwen3_5GatedDeltaNet": GatedDeltaNet}.get(
            type(child).__name__
        ):
            setattr(layer, name, mixer(child))


def _constants(values: Tensor) -> nn.ParameterList:
    """Apart, so that each has an encoding of its own."""
    return nn.ParameterList(nn.Parameter(value.clone(), False) for value in values)


def _convolved(rows: Tensor, taps: nn.ParameterList, tokens: int) -> Tensor:
    """A causal convolution of each channel of [1, K - 1 + tokens, width], as a sum of shifted products."""
    first, *others = (rows.narrow(1, shift, tokens) * tap for shift, tap in enumerate(taps))
    return sum(others, first)


class ShortConvolution(nn.Module):
    """LFM2's q * conv(k * v)."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.in_proj = PackedProjection(
            original.in_proj, dict.fromkeys(("k_proj", "q_proj", "v_proj"), original.in_proj.in_features)
        )
        self.o_proj = Projection.of(original.out_proj)
        self.taps = _constants(original.conv.weight[:, 0].T)
        self.bias = original.conv.bias

    def forward(self, hidden_states: Tensor, cache: Remembered, **kwargs: Any) -> Tensor:
        keys, queries, values = (part(hidden_states) for part in self.in_proj.values())
        cache.new = ((keys * values).unsqueeze(1),)
        mixed = _convolved(torch.cat([cache.history, *cache.new], 2).squeeze(1), self.taps, hidden_states.shape[1])
        return self.o_proj(queries * (mixed if self.bias is None else mixed + self.bias))


class Recurrence(nn.Module):
    """The place where calibration sees the delta rule's operands."""

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        strengths: Tensor,
        steps: Tensor,
        log_rates: Tensor,
        matrix: Tensor,
    ) -> tuple[Tensor, ...]:
        if torch.compiler.is_exporting():
            return delta_rule(queries, keys, values, strengths, steps, log_rates, matrix)
        # In chunks, which is faster and has a cheap gradient. No float section is asked for its tokens' updates.
        strengths = strengths.clamp(min=torch.finfo(strengths.dtype).tiny ** 0.5)
        logarithms = -log_rates.exp().view(-1, 1, 1) * nn.functional.softplus(steps)
        operands = (queries * queries.shape[-1] ** 0.5, keys, values / strengths, logarithms[..., 0], strengths[..., 0])
        outputs, matrix = torch_chunk_gated_delta_rule(
            *(operand.transpose(1, 2) for operand in operands), initial_state=matrix, output_final_state=True
        )
        return outputs.transpose(1, 2), matrix


class GatedDeltaNet(nn.Module):
    """Qwen3.5's linear attention.

    It remembers the projections' inputs, which are a sixth as many as the convolution's, and projects them again.
    Heads differ widely in size, so they are scaled to the state's range and back a head at a time.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        sizes = {"q_proj": original.key_dim, "k_proj": original.key_dim, "v_proj": original.value_dim}
        self.key_size, self.value_size = original.head_k_dim, original.head_v_dim
        self.in_proj = PackedProjection(original.in_proj_qkv, sizes)
        self.taps = nn.ModuleList(_constants(part.T) for part in original.conv1d.weight[:, 0].split([*sizes.values()]))
        self.z_proj, self.o_proj = Projection.of(original.in_proj_z), Projection.of(original.out_proj)
        self.strength_proj = Projection.of(original.in_proj_b)
        self.decay_proj = Projection(original.in_proj_a.weight.data, original.dt_bias.data)
        self.log_rates = nn.Buffer(original.A_log.data)
        self.unit_gains = _constants(torch.full((2, self.key_size), self.key_size**-0.5))
        self.recurrence = Recurrence()
        self.gains_in = _constants(torch.ones(original.num_v_heads, 1))
        self.gains_out = _constants(torch.full((original.num_v_heads, 1), self.key_size**-0.5))
        self.norm_gain, self.eps = nn.Buffer(original.norm.weight.data), original.norm.variance_epsilon

    def shrink_states(self, factors: Tensor) -> None:
        """Divide all that each head writes and reads, and multiply its outputs, which leaves the layer as it is."""
        for gain_in, gain_out, factor in zip(self.gains_in, self.gains_out, factors, strict=True):
            gain_in.div_(factor)
            gain_out.mul_(factor)

    def forward(self, hidden_states: Tensor, cache: Remembered, **kwargs: Any) -> Tensor:
        new, tokens = hidden_states.unsqueeze(1), hidden_states.shape[1]
        rows = torch.cat([cache.history, new], 2).squeeze(1)
        queries, keys, values = (
            nn.functional.silu(_convolved(part(rows), taps, tokens))
            for part, taps in zip(self.in_proj.values(), cast(Any, self.taps), strict=True)
        )
        strengths, steps = self.strength_proj(hidden_states).sigmoid(), self.decay_proj(hidden_states)
        written = zip(_heads(values, self.value_size), _heads(strengths, 1), self.gains_in, strict=True)
        outputs, *states = self.recurrence(
            self._unit(queries, self.unit_gains[0]),
            self._unit(keys, self.unit_gains[1]),
            torch.cat([value * strength * gain for value, strength, gain in written], 1),
            _by_head(strengths),
            _by_head(steps),
            self.log_rates,
            cache.matrix,
        )
        cache.new = (new, *states)
        normed = [
            torch.rms_norm(outputs[:, head : head + 1] * gain, [self.value_size], self.norm_gain, self.eps)
            for head, gain in enumerate(self.gains_out)
        ]
        return self.o_proj(torch.cat(normed, -1).squeeze(1) * nn.functional.silu(self.z_proj(hidden_states)))

    def _unit(self, states: Tensor, gain: Tensor) -> Tensor:
        """Each head at length 1, once for each value head that shares it."""
        heads = [
            torch.rms_norm(head, [self.key_size], gain, L2_EPSILON / self.key_size)
            for head in _heads(states, self.key_size)
        ]
        return torch.cat([head for head in heads for _ in range(len(self.log_rates) // len(heads))], 1)


def _by_head(gates: Tensor) -> Tensor:
    return gates.transpose(1, 2).unsqueeze(-1)


def _heads(states: Tensor, size: int) -> list[Tensor]:
    """[1, 1, tokens, size] for each."""
    states = states.unsqueeze(1)
    return [states[..., start : start + size] for start in range(0, states.shape[-1], size)]
