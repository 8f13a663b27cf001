"""From the ranges that calibration saw to encodings."""

from collections.abc import Mapping

import torch
from torch import Tensor

from qexport.errors import InputError
from qexport.models.wiring import HISTORY
from qexport.quantized.encodings import Encoding
from qexport.quantized.prepared import Origin

# Other text goes further than the calibration text did. At 16 bits, room for it costs less than clipping does.
HEADROOM = 1.5
# A hidden score this far below the lowest visible one adds nothing to a softmax: e ** -24 is 4e-11.
SOFTMAX_REACH = 24.0
# The HTP's GELU is wrong once a step of its input is 4 or more. The highest input keeps it below 1. Far below zero it
# gives a 4,000th of its input in place of nothing, which adds up over silent neurons. So inputs saturate where it is 0.
GELU_LOWEST, GELU_HIGHEST = -4.5, 2.0**15
# The HTP's lookup tables want these exact encodings.
FIXED = {"sigmoid": Encoding(2.0**-16, 0), "softmax": Encoding(2.0**-16, 0), "tanh": Encoding(2.0**-15, 32768)}


class Ranges:
    """The lowest and highest value of each named tensor."""

    def __init__(self, section: str, origins: Mapping[str, Origin]) -> None:
        self.section, self.origins = section, origins
        self._observed = {name for name, origin in origins.items() if origin.op not in (*FIXED, "masked", "input")}
        self._seen: dict[str, list[Tensor]] = {name: [] for name in self._observed}

    def observe(self, name: str, values: Tensor) -> Tensor:
        if name in self._observed and values.numel():
            # Convolutions return channels last; in that order the reduction needs no copy.
            self._seen[name].extend(values.permute(_by_stride(values)).aminmax())
        return values

    def encodings(self, kv_bits: int) -> dict[str, Encoding]:
        inner = {name: origin for name, origin in self.origins.items() if origin.op != "input"}
        return {name: self._encoding(name, origin, kv_bits) for name, origin in inner.items()}

    def mask_depth(self) -> float:
        """Enough to push the highest score below the lowest, in every head."""
        spans = [self._range(origin.scores, HEADROOM) for origin in self.origins.values() if origin.scores]
        return max((high - low + SOFTMAX_REACH for low, high in spans), default=0.0)

    def _encoding(self, name: str, origin: Origin, kv_bits: int) -> Encoding:
        if origin.op in FIXED:
            return FIXED[origin.op]
        if origin.scores:  # hidden scores saturate just out of reach, which leaves the visible ones more codes
            low, high = self._range(origin.scores, HEADROOM)
            return Encoding.spanning(low - SOFTMAX_REACH, high)
        if origin.op == "cache":  # the second operand of an HTP matmul is symmetric
            bits = 16 if name == HISTORY else kv_bits
            low, high = self._range(name, HEADROOM if bits == 16 else 1.0)
            return Encoding.symmetric(max(-low, high), bits)
        low, high = self._range(name, 1.0 if origin.op == "constant" else HEADROOM)
        if origin.feeds_gelu:
            low, high = max(low, GELU_LOWEST), min(high, GELU_HIGHEST)
        return Encoding.spanning(low, high)

    def _range(self, name: str, headroom: float) -> tuple[float, float]:
        seen = torch.stack(self._seen[name])
        if not seen.isfinite().all():
            raise InputError(f"{name} of {self.section} is NaN or infinite on the calibration text. Check the weights.")
        return min(float(seen.min()), 0.0) * headroom, max(float(seen.max()), 0.0) * headroom


def _by_stride(values: Tensor) -> list[int]:
    return sorted(range(values.dim()), key=values.stride, reverse=True)
