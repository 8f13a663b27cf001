"""The gated delta rule in QNN's ops: on a matrix that the file carries, or on a row for each earlier token.

Calibration scales each head so that its state lies within UNIT. So no encoding here depends on the model.
Element-wise ops round to the nearest step and matrix products do not, so the former do whatever is repeated.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.htp.builder import Value
from qexport.htp.ops import Ops
from qexport.models.delta_rule import decays_of
from qexport.quantized.encodings import DOUBLE, SHARE, STEPS, UNIT, Encoding

REMAINDER = UNIT._replace(scale=UNIT.scale / 4)
TILE_ROWS = 8
SHORTFALL = 3 * 2**14  # of a product's sum of integers, on average, on V73 to V81


class Operands(NamedTuple):
    """[1, heads, tokens, size], as `models/delta_rule.py` describes them."""

    queries: Value
    keys: Value
    values: Value
    strengths: Value
    decays: Value


class Rows(NamedTuple):
    """All that some tokens did to the matrix. The cache's keys and losses have the tokens on their last axis."""

    keys: Value
    losses: Value
    updates: Value


def with_decays(ops: Ops, operands: list[Value], log_rates: Tensor) -> Operands:
    """The last operand is the steps. Each head has a table of its decays."""
    *others, steps = operands
    points, spare = 2**STEPS.bits, 2 ** (16 - STEPS.bits)
    grid = STEPS.dequantize(torch.arange(points)).view(1, 1, -1, 1)
    table = 1 - UNIT.snap(1 - decays_of(grid, log_rates))
    table = torch.cat([table, table[:, :, -1:]], 2)  # the last point may be rounded up
    # The sum saturates at the table's ends, and the product leaves whole numbers.
    lowest = ops.filled((1, 1, 1, 1), STEPS.zero_point * STEPS.scale, Encoding(STEPS.scale, 0))
    bounded = ops.add(steps, lowest, Encoding(STEPS.scale / spare, 0))
    whole = ops.multiply(bounded, ops.filled((1, 1, 1, 1), 1 / STEPS.scale, Encoding(2.0**-8, 0)), Encoding(1.0, 0))
    starts = torch.arange(len(log_rates)).view(1, -1, 1, 1) * (points + 1)
    real = ops.op("Dequantize", [whole], whole.shape, None, plain=torch.float32)
    indices = ops.add(ops.op("Cast", [real], whole.shape, None), ops.constant(starts), None)
    return Operands._make([*others, ops.gather(ops.constant(table.flatten(), SHARE), indices, 0)])


def on_matrix(ops: Ops, given: Operands, matrix: Value, position: Value) -> tuple[Value, Value]:
    """One token's outputs and the next matrix."""
    keys, probes, scores = _probes(ops, given)
    decays = _first_decay(ops, given, position)
    read = ops.multiply(_product(ops, probes, matrix, UNIT), decays, UNIT)
    updates = ops.subtract(given.values, ops.multiply(ops.slice(read, 2, 0, 1), given.strengths, UNIT), UNIT)
    outputs = ops.add(ops.slice(read, 2, 1, 2), ops.multiply(updates, ops.slice(scores, 2, 1, 2), UNIT), UNIT)
    return outputs, _next_matrix(ops, matrix, decays, keys, updates)


def _next_matrix(ops: Ops, matrix: Value, decays: Value, keys: Value, updates: Value) -> Value:
    """With the heads as the batch and the rows in tiles, in which form QNN takes fewer cycles."""
    _, heads, rows, columns = matrix.shape
    tile = math.gcd(rows, TILE_ROWS)
    # QNN 2.51 miscompiles a reshape of 128 keys straight into columns.
    keys = ops.transpose(ops.reshape(keys, heads, -1, 1, tile), 2, 3)
    written = ops.multiply(keys, ops.reshape(updates, heads, 1, 1, columns), UNIT)
    kept = ops.multiply(ops.reshape(matrix, heads, -1, tile, columns), ops.reshape(decays, heads, 1, 1, 1), UNIT)
    return ops.reshape(ops.add(kept, written, UNIT), *matrix.shape)


def on_rows(ops: Ops, given: Operands, past: Rows, position: Value) -> tuple[Value, Rows]:
    """A call's outputs and its own rows. `position` is that of its first token, and so counts the rows that are valid.

    A token sees only those before it, so padding changes nothing but its own rows, which the runner drops.
    """
    tokens = given.keys.shape[2]
    keys, probes, scores = _probes(ops, given)
    weights = ops.multiply(_product(ops, probes, past.keys, UNIT), _left_of_past(ops, past.losses, position), UNIT)
    read, since = _product(ops, weights, past.updates, UNIT), _first_decay(ops, given, position)
    if tokens > 1:
        between = _decays_between(ops, given.decays)
        since = ops.multiply(ops.slice(between, 3, 0, 1), since, SHARE)
    erased = ops.multiply(ops.slice(read, 2, 0, tokens), ops.multiply(given.strengths, since, SHARE), UNIT)
    earlier, own = (
        ops.multiply(ops.slice(read, 2, tokens, 2 * tokens), since, UNIT),
        ops.slice(scores, 2, tokens, 2 * tokens),
    )
    if tokens == 1:
        updates = ops.subtract(given.values, erased, UNIT)
        outputs = ops.multiply(updates, own, UNIT)
    else:
        overlaps = ops.multiply(ops.slice(scores, 2, 0, tokens), ops.multiply(between, given.strengths, SHARE), UNIT)
        updates = _solved(ops, overlaps, ops.subtract(given.values, erased, DOUBLE))
        others = ops.slice(_product(ops, ops.multiply(own, between, UNIT), updates, UNIT), 2, 1, tokens)
        # A conversation's first outputs are only some steps large, and every later token attends to them.
        first = ops.multiply(ops.slice(updates, 2, 0, 1), ops.slice(ops.slice(own, 2, 0, 1), 3, 0, 1), UNIT)
        outputs = ops.join([first, others], 2)
    return ops.add(earlier, outputs, UNIT), Rows(keys, _complement(ops, given.decays, UNIT), updates)


def _first_decay(ops: Ops, given: Operands, position: Value) -> Value:
    """That of the call's first token. At position 0 nothing is left of the state, whatever it held."""
    return ops.where(ops.less(torch.zeros(1, 1, 1, 1), position), ops.slice(given.decays, 2, 0, 1), 0)


def _probes(ops: Ops, given: Operands) -> tuple[Value, Value, Value]:
    """The keys; the keys and then the queries as rows; and the products of those with the keys."""
    keys = ops.convert(given.keys, UNIT)
    probes = ops.join([keys, ops.convert(given.queries, UNIT)], 2)
    return keys, probes, _product(ops, probes, ops.transpose(keys, 2, 3), UNIT)


def _product(ops: Ops, first: Value, second: Value, encoding: Encoding) -> Value:
    """With what it falls short by given back, since a norm follows that would blow that up in a faint head."""
    assert first.encoding and second.encoding
    shortfall = SHORTFALL * first.encoding.scale * second.encoding.scale
    given_back = ops.filled((1, 1, 1, 1), shortfall, Encoding(shortfall / 2**8, 0))
    return ops.add(ops.matmul(first, second, encoding), given_back, encoding)


def _complement(ops: Ops, shares: Value, encoding: Encoding) -> Value:
    return ops.subtract(ops.filled((1, 1, 1, 1), 1, SHARE), shares, encoding)


def _left_of_past(ops: Ops, losses: Value, position: Value) -> Value:
    """[1, heads, 1, slots]: what is left of each slot's update after the last valid one; nothing for the others."""
    _, heads, _, slots = losses.shape
    # QNN 2.51 miscompiles a join with a constant on the last axis, so the slots go to another.
    losses = ops.transpose(ops.reshape(losses, 1, 1, heads, slots), 2, 3)
    valid = ops.less(torch.arange(slots).view(1, 1, -1, 1), position)
    left = _shifted(ops, ops.where(valid, _complement(ops, losses, SHARE), 1), -1)
    for distance in _doublings(slots):
        left = ops.multiply(left, _shifted(ops, left, -distance), SHARE)
    return ops.reshape(ops.transpose(ops.where(valid, left, 0), 2, 3), 1, heads, 1, slots)


def _decays_between(ops: Ops, decays: Value) -> Value:
    """[1, heads, t, i]: what is left at token t of token i's update; nothing if i comes later."""
    tokens = decays.shape[2]
    ones = torch.ones(1, 1, tokens, tokens)
    left = ops.add(
        ops.multiply(decays, ops.constant(ones.tril(-1), SHARE), SHARE), ops.constant(ones.triu(), SHARE), SHARE
    )
    for distance in _doublings(tokens):
        left = ops.multiply(left, _shifted(ops, left, distance), SHARE)
    return ops.multiply(left, ops.constant(ones.tril(), SHARE), SHARE)


def _solved(ops: Ops, overlaps: Value, wanted: Value) -> Value:
    """The u with u + (the overlaps below the diagonal) @ u = wanted.

    The inverse grows from blocks of one token, doubling. Every entry on the way lies within 1, where the powers of a
    series would outgrow 16 bits. A second solution, for what the first leaves over, takes out the inverse's errors.
    """
    tokens = overlaps.shape[2]
    rows, columns = torch.arange(tokens)[:, None], torch.arange(tokens)

    def only(places: Tensor, matrix: Value) -> Value:
        return ops.multiply(matrix, ops.constant(places[None, None].float(), SHARE), UNIT)

    inverse = ops.constant(torch.eye(tokens)[None, None], DOUBLE)
    for size in _doublings(tokens):
        joining = (rows // size == columns // size + 1) & (columns // size % 2 == 0)
        change = only(joining, overlaps)
        if size > 1:
            change = only(joining, ops.matmul(inverse, only(joining, ops.matmul(change, inverse, UNIT)), UNIT))
        inverse = ops.subtract(inverse, change, DOUBLE)
    updates = ops.matmul(inverse, wanted, UNIT)
    reached = ops.add(updates, _product(ops, only(rows > columns, overlaps), updates, DOUBLE), DOUBLE)
    return ops.add(updates, ops.matmul(inverse, ops.subtract(wanted, reached, REMAINDER), REMAINDER), UNIT)


def _shifted(ops: Ops, shares: Value, distance: int) -> Value:
    """The rows, toward their end or their start, with ones in the gap."""
    _, heads, rows, columns = shares.shape
    gap = ops.filled((1, heads, abs(distance), columns), 1, SHARE)
    kept = ops.slice(shares, 2, max(0, -distance), rows - max(0, distance))
    return ops.join([gap, kept] if distance > 0 else [kept, gap], 2)


def _doublings(limit: int) -> list[int]:
    return [2**power for power in range((limit - 1).bit_length())]
