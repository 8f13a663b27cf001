"""A table of fewer than 8 bits. QNN looks up whole bytes only, so the graph takes them apart.

A byte holds one code in its high bits. The bits that these leave over hold the row's last codes.
"""

import torch
from torch import Tensor

from qexport.htp.builder import Value
from qexport.htp.ops import Ops
from qexport.quantized.encodings import Encoding, QuantizedWeight

BYTES, WORDS = Encoding(1.0, 0, 8), Encoding(2.0**-8, 0)


def packed(table: QuantizedWeight) -> Tensor:
    """Each code is counted from the lowest."""
    spare = 8 - table.bits
    *own, last = (table.codes + 2 ** (table.bits - 1)).to(torch.uint8).chunk(8 // spare, 1)
    return torch.cat([codes << spare | (last >> spare * n) % 2**spare for n, codes in enumerate(own)], 1)


def unpacked(rows: Tensor, bits: int) -> Tensor:
    """The codes, with ExecuTorch's portable kernels."""
    base, rows = 2 ** (8 - bits), rows.float()
    own = (rows / base).floor()
    first, *digits = (rows - own * base).chunk(bits // (8 - bits), -1)
    last = sum((digit * base**n for n, digit in enumerate(digits, 1)), first)
    return torch.cat([own, last], -1) - 2 ** (bits - 1)


def looked_up(ops: Ops, table: QuantizedWeight, tokens: Value, encoding: Encoding) -> Value:
    """The tokens' rows on the HTP, whose element-wise ops round exactly."""
    unit = float(table.scales.max()) / 65535
    counts = (table.scales / unit).round().int()[:, None]
    # A row's scale is in its last two bytes, since QNN can miscompile a gather that goes straight into a product.
    stored = torch.cat([packed(table), (counts // 256).to(torch.uint8), (counts % 256).to(torch.uint8)], 1)
    rows = ops.convert(ops.gather(ops.codes(stored, BYTES), tokens, 0), WORDS)
    width = stored.shape[1] - 2
    high, low = (ops.slice(rows, 2, width + n, width + n + 1) for n in range(2))
    scales = _weighted_sum(ops, high, low, 2.0**-8)
    codes = _codes(ops, ops.slice(rows, 2, 0, width), table.bits)
    product = ops.multiply(codes, scales, encoding._replace(scale=encoding.scale / (256 * unit)))
    return ops.relabel(product, encoding)


def _codes(ops: Ops, rows: Value, bits: int) -> Value:
    base, parts = 2 ** (8 - bits), bits // (8 - bits)
    # Rounded to whole steps of the base, a byte less half a step is its high bits.
    whole = ops.subtract(rows, _number(ops, (base - 1) / 2), Encoding(float(base), 0))
    whole = ops.convert(whole, WORDS)
    rest, size = ops.subtract(rows, whole, WORDS), rows.shape[2] // parts
    last, *digits = (ops.slice(rest, 2, n * size, (n + 1) * size) for n in range(parts))
    for n, digit in enumerate(digits, 1):
        last = _weighted_sum(ops, last, digit, base**n)
    codes = ops.join([ops.multiply(whole, _number(ops, 1 / base), WORDS), last], 2)
    return ops.subtract(codes, _number(ops, 2 ** (bits - 1)), WORDS._replace(zero_point=2**15))


def _weighted_sum(ops: Ops, first: Value, second: Value, weight: float) -> Value:
    return ops.add(first, ops.multiply(second, _number(ops, weight), WORDS), WORDS)


def _number(ops: Ops, value: float) -> Value:
    return ops.filled((1, 1, 1), value, WORDS)
