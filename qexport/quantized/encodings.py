"""How integers stand for real numbers on the HTP."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from qexport.host.matmul import row_pieces

# QNN states a block's scale as an integer from 1 to this, times the scale of its channel (LPBQ).
BLOCK_STEPS = 16
# The HTP drops this many low bits of a product's sum, before it scales that to the output's encoding.
DROPPED_BITS = 8
# The HTP splits a product's second 16-bit operand into two signed bytes, which reach only so many steps above zero.
LARGEST_OPERAND = 0x7F7F
# Of a 16-bit activation, which may be all zeros. Below 2 ** -28, the HTP's GELU is wrong. An 8-bit one spans as much,
# since the conversion to it is wrong unless its steps are the wider. With these, the multiplier of a matmul of two
# activations stays within the limits of `quantize/multipliers.py`.
SMALLEST_SCALE = 2.0**-27


class Encoding(NamedTuple):
    """An unsigned per-tensor encoding: value = (code - zero_point) * scale."""

    scale: float
    zero_point: int
    bits: int = 16

    @classmethod
    def spanning(cls, low: float, high: float) -> Self:
        """The 16-bit encoding of a range, widened to hold an exact zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = _as_stored((high - low) / 65535, 16)
        return cls(scale, round(-low / scale))

    @classmethod
    def covering(cls, encodings: Collection[Self]) -> Self:
        if len(encodings) == 1:
            return next(iter(encodings))
        lows = [-item.zero_point * item.scale for item in encodings]
        return cls.spanning(min(lows), max(low + item.span for low, item in zip(lows, encodings, strict=True)))

    @classmethod
    def symmetric(cls, peak: float, bits: int) -> Self:
        middle = 2 ** (bits - 1)
        return cls(_as_stored(peak / (middle - 1), bits), middle, bits)

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits == 8 else torch.uint16

    @property
    def span(self) -> float:
        return self.scale * (2**self.bits - 1)

    def quantize(self, values: Tensor) -> Tensor:
        return self._steps(values).add_(self.zero_point).to(self.dtype)

    def dequantize(self, codes: Tensor) -> Tensor:
        return (codes.float() - self.zero_point) * self.scale

    def snap(self, values: Tensor) -> Tensor:
        """The nearest values that the encoding can hold."""
        return self._steps(values).mul_(self.scale)

    def snap_down(self, values: Tensor) -> Tensor:
        return (values / self.scale).floor_().clamp_(*self._limits).mul_(self.scale)

    def clip(self, values: Tensor) -> Tensor:
        return values.clamp(-self.zero_point * self.scale, self.span - self.zero_point * self.scale)

    def _steps(self, values: Tensor) -> Tensor:
        return (values / self.scale).round_().clamp_(*self._limits)

    @property
    def _limits(self) -> tuple[int, int]:
        return -self.zero_point, 2**self.bits - 1 - self.zero_point


# The delta rule's state, within (-1, 1), and its decays, of which 1 must be exact. Their products have powers of two
# as multipliers, which every HTP applies exactly.
UNIT, SHARE = Encoding(2.0**-15, 2**15), Encoding(2.0**-15, 0)
# The HTP's product of two 16-bit matrices loses the low 16 bits of its sums. Of two in UNIT, it has only these steps.
DOUBLE = Encoding(2.0**-14, 2**15)
# A decay is looked up by its step, at so many points from -16 to 48. The HTP's softplus is off by up to 1% of its
# range, and its exp by 0.006%, which a thousand tokens make 6%.
STEPS = Encoding(2.0**-7, 2**11, 13)


def _as_stored(scale: float, bits: int) -> float:
    """QNN keeps scales as float32."""
    return float(np.float32(max(scale, SMALLEST_SCALE * 2 ** (16 - bits))))


@dataclass(frozen=True)
class QuantizedWeight:
    """A symmetric matrix: value = code * scale of its row * step of its block."""

    codes: Tensor  # [rows, columns], int8 or int16
    scales: Tensor  # [rows], float32
    bits: int
    block_steps: Tensor | None = None  # [rows, blocks], uint8, from 1 to BLOCK_STEPS

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self:
        """The rows of all."""
        steps = [part.block_steps for part in parts if part.block_steps is not None]
        codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
        return cls(codes, scales, parts[0].bits, torch.cat(steps) if steps else None)

    def to(self, device: str) -> Self:
        steps = None if self.block_steps is None else self.block_steps.to(device)
        return type(self)(self.codes.to(device), self.scales.to(device), self.bits, steps)

    def dequantize(self, rows: slice | Tensor = slice(None)) -> Tensor:
        scales = (
            self.scales[rows, None] if self.block_steps is None else self.scales[rows, None] * self.block_steps[rows]
        )
        return self.codes[rows].float().unflatten(1, (scales.shape[1], -1)).mul_(scales[..., None]).flatten(1)

    def look_up(self, tokens: Tensor) -> Tensor:
        return self.dequantize(tokens.flatten()).unflatten(0, tokens.shape)

    def row_sums(self) -> Tensor:
        """Of the integers that the HTP multiplies by."""
        steps = torch.ones(len(self.codes), 1, dtype=torch.uint8) if self.block_steps is None else self.block_steps
        blocks, sums = self.codes.unflatten(1, (steps.shape[1], -1)), steps.new_empty(len(steps), dtype=torch.int64)
        for rows in row_pieces(*self.codes.shape):
            sums[rows] = (blocks[rows].sum(2, dtype=torch.int32) * steps[rows]).sum(1)
        return sums
