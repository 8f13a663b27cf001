"""Keeps each matmul's multiplier to those that the HTP applies exactly.

The HTP requantizes a sum of integers with the multiplier (scale of one operand * scale of the other / scale of the
output). Both of its limits were measured on the emulator of QNN 2.51, for V68 to V79.
"""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from qexport.quantized.encodings import Encoding, QuantizedWeight
from qexport.quantized.model import QuantizedSection
from qexport.quantized.prepared import MatMul

# Below 2 ** -24, or 2 ** -32 with a 16-bit operand, the shift wraps around and the channel saturates. On V68 and V69
# that is so even for a row of zeros. These keep one bit away. Between two activations, `SMALLEST_SCALE` sees to it.
SMALLEST_MULTIPLIER = {4: 2.0**-23, 8: 2.0**-23, 16: 2.0**-31}
# V68 and V69 keep so many bits of it, and apply it to the output's zero point as well, so each channel would be off by
# up to 16 steps. Where one huge activation has made the steps coarse, that is as large as ordinary values.
SIGNIFICANT_BITS = 11
ROWS_AT_ONCE = 1024


def raise_faint_rows(section: QuantizedSection, matmuls: list[MatMul], inputs: Mapping[str, Encoding]) -> None:
    """Round each row with too small a multiplier again, at the smallest. That moves its output by less than a step."""
    encodings = {**inputs, **section.encodings}
    for first, second, output in matmuls:
        if weight := section.weights.get(second):
            least = SMALLEST_MULTIPLIER[weight.bits] * encodings[output].scale / encodings[first].scale
            section.weights[second] = _with_scales_from(least, weight)


def _with_scales_from(least: float, weight: QuantizedWeight) -> QuantizedWeight:
    faint = weight.scales < least
    if not faint.any():
        return weight
    codes = weight.codes.clone()
    for rows in faint.nonzero()[:, 0].split(ROWS_AT_ONCE):  # most of a padded vocabulary may be faint
        codes[rows] = (codes[rows] * (weight.scales[rows, None] / least)).round().to(codes.dtype)
    return dataclasses.replace(weight, codes=codes, scales=weight.scales.clamp(min=least))


def fit_multipliers(section: QuantizedSection, matmuls: list[MatMul], inputs: Mapping[str, Encoding]) -> None:
    """`inputs` has the encodings that belong to earlier sections. Only a faint row's scale moves by more than 0.05%.

    `matmuls` are in the graph's order, so an output's scale is final before a later product reads it.
    """
    raise_faint_rows(section, matmuls, inputs)
    encodings = section.encodings
    for first, second, output in matmuls:
        ratio = (inputs.get(first) or encodings[first]).scale / encodings[output].scale
        if weight := section.weights.get(second):
            scales = weight.scales * _correction(weight.scales.double() * ratio)
            section.weights[second] = dataclasses.replace(weight, scales=scales.float())
        else:
            scale = encodings[output].scale / _correction(torch.tensor(encodings[second].scale * ratio))
            encodings[output] = encodings[output]._replace(scale=float(scale.float()))


def _correction(multiplier: Tensor) -> Tensor:
    """The factor that takes a multiplier to the nearest one that the HTP holds."""
    mantissa, _ = torch.frexp(multiplier.double())
    return (mantissa * 2**SIGNIFICANT_BITS).round() / 2**SIGNIFICANT_BITS / mantissa
