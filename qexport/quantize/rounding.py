"""Rounds a weight matrix to integers on the grid that QNN stores.

GPTQ (Frantar et al., arXiv:2210.17323) rounds one column at a time and lets the later columns make up for
the error. It is written in the LDL form of QuIP (arXiv:2307.13304), which needs one Cholesky factor and no
inverse of the Hessian. A row's scale is chosen first. A block's step is chosen when its turn comes, by rounding
it with several, since the errors before it have moved its weights by then.
"""

import torch
from torch import Tensor

from qexport.host.matmul import linear
from qexport.quant_recipes.recipe import WeightFormat
from qexport.quantize.hessian import HessianFactor, inverse_of
from qexport.quantized.encodings import BLOCK_STEPS, LARGEST_OPERAND, QuantizedWeight

PANEL = 128  # columns between two matrix-sized updates
RUN = 32  # columns that are rounded in turn, in a format without blocks
ROWS = 1024  # rows searched at once, so that they stay in the CPU's cache
# Above this ratio of input range to median token norm, the HTP's truncated accumulator adds 50% to the 4-bit error.
WIDEST_INPUT_RANGE = 40
STEP_CHANGES = (1, 0, -1, -2, -3, -4)  # tried on the smallest step that clips nothing


def is_too_coarse(form: WeightFormat, input_range_ratio: float) -> bool:
    """The low bits that the HTP drops from a sum are worth more, the larger a weight's step and the inputs' range."""
    return form.bits == 4 and not form.block and input_range_ratio > WIDEST_INPUT_RANGE


def round_weight(matrix: Tensor, form: WeightFormat, factor: HessianFactor | None = None) -> QuantizedWeight:
    """Round to the nearest code, or with GPTQ if there is `factor`, made for the format's block."""
    form = form.fitted(matrix.shape[1])
    if not factor:
        return round_to_nearest(matrix, form, torch.ones(matrix.shape[1], device=matrix.device))
    scales = torch.cat([_row_scales(rows, form, factor.importance) for rows in matrix.split(ROWS)])
    return _weight(*_gptq(matrix, scales, form, factor), scales, form)


def round_to_nearest(matrix: Tensor, form: WeightFormat, importance: Tensor) -> QuantizedWeight:
    """On the grid that loses least, with each column's error weighted."""
    parts = []
    for rows in matrix.split(ROWS):
        scales, blocks = _row_scales(rows, form, importance), _blocks(rows, form)
        steps = torch.ones_like(scales)[:, None]
        if form.block:
            needed = _unclipped(blocks, 2) / scales[:, None]
            tried = _steps_to_try(needed, _widest(needed))
            steps = (_best(blocks, list(tried * scales[:, None]), importance) / scales[:, None]).round_()
        codes = (blocks / (scales[:, None] * steps)[..., None]).round_().clamp_(*_limits(form)).flatten(1)
        parts.append(_weight(codes, steps, scales, form))
    return QuantizedWeight.stacked(parts)


def round_table(rows: Tensor, bits: int) -> QuantizedWeight:
    """An embedding. No Hessian applies, since a row is looked up whole."""
    if bits != 6:
        return round_weight(rows, WeightFormat(bits=bits))
    widest = _positive(rows.abs().amax(1, keepdim=True) / 31)
    tried = [widest * share for share in torch.linspace(1, 0.7, 7).tolist()]
    scales = _best(rows[:, None], tried, torch.ones_like(rows[0]), (-32, 31))
    return QuantizedWeight((rows / scales).round_().clamp_(-32, 31).to(torch.int8), scales[:, 0], bits)


def _weight(codes: Tensor, steps: Tensor, scales: Tensor, form: WeightFormat) -> QuantizedWeight:
    dtype = torch.int16 if form.bits == 16 else torch.int8
    return QuantizedWeight(codes.to(dtype), scales, form.bits, steps.to(torch.uint8) if form.block else None)


def _limits(form: WeightFormat) -> tuple[int, int]:
    top = min(2 ** (form.bits - 1) - 1, LARGEST_OPERAND)
    return (-8, 7) if form.bits == 4 else (-top, top)


def _blocks(matrix: Tensor, form: WeightFormat) -> Tensor:
    return matrix.unflatten(1, (-1, form.block or matrix.shape[1]))


def _unclipped(weights: Tensor, axis: int) -> Tensor:
    """The smallest unit with which 4 bits hold them all."""
    return torch.maximum(weights.amax(axis) / 7, weights.amin(axis) / -8)


def _row_scales(matrix: Tensor, form: WeightFormat, importance: Tensor) -> Tensor:
    if form.bits > 4:
        return _positive(matrix.abs().amax(1) / _limits(form)[1])
    widest = _positive(_unclipped(matrix, 1))
    if form.block:
        return widest / BLOCK_STEPS
    tried = [widest[:, None] * share for share in torch.linspace(1, 0.3, 15).tolist()]
    return _best(matrix[:, None], tried, importance)[:, 0]


def _widest(needed: Tensor) -> Tensor:
    """Marks one block in each row."""
    return torch.zeros_like(needed, dtype=torch.bool).scatter_(1, needed.argmax(1, keepdim=True), True)


def _steps_to_try(needed: Tensor, widest: Tensor) -> Tensor:
    tried = torch.stack([needed.ceil() + change for change in STEP_CHANGES]).clamp_(1, BLOCK_STEPS)
    # ExecuTorch derives a row's scale from its largest block, so that one keeps the largest step.
    return tried.masked_fill_(widest, BLOCK_STEPS)


def _positive(scales: Tensor) -> Tensor:
    """A row of zeros still needs a scale."""
    return scales.clamp(min=1e-9)


def _best(blocks: Tensor, candidates: list[Tensor], importance: Tensor, limits: tuple[int, int] = (-8, 7)) -> Tensor:
    """For each block, the candidate unit under which rounding loses least."""
    weights = importance.view(blocks.shape[1:])
    errors = []
    for unit in candidates:
        rounded = (blocks / unit[..., None]).round_().clamp_(*limits).mul_(unit[..., None])
        errors.append(rounded.sub_(blocks).square_().mul_(weights).sum(2))
    return torch.stack(candidates).gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def _gptq(matrix: Tensor, scales: Tensor, form: WeightFormat, factor: HessianFactor) -> tuple[Tensor, Tensor]:
    """The codes, and the blocks' steps."""
    order, carry, size = factor.order, factor.carry, form.block or RUN
    widest = _widest(_unclipped(_blocks(matrix, form), 2)).T
    steps = torch.ones(widest.shape, device=matrix.device)
    importance = factor.importance[order]
    # A column's weights, until it is rounded; then what the rounding lost.
    errors = matrix.T.contiguous()[order].div_(scales)
    codes = torch.empty_like(errors, dtype=torch.int16)
    for start in range(0, len(order), PANEL):
        earlier = carry[start : start + PANEL, :start].contiguous()
        moves = linear(earlier, errors[:start].T) if start else torch.zeros_like(errors[:PANEL])
        for first, move in zip(range(start, start + PANEL, size), moves.split(size), strict=False):
            own = slice(first, first + len(move))
            block = int(order[first]) // form.block if form.block else 0
            inverse = inverse_of(carry[own, own])
            targets = errors[own].addmm(inverse, move.addmm(carry[own, start:first], errors[start:first]))
            tried = _steps_to_try(_unclipped(targets, 0), widest[block]) if form.block else steps
            rounded, lost = _round_in_turn(targets[:, None] / tried, inverse, _limits(form))
            if form.block:
                best = (torch.tensordot(importance[own], lost.square_(), 1) * tried.square()).min(0, True).indices
                steps[block], rounded = tried.gather(0, best)[0], rounded.gather(1, best.expand(len(move), 1, -1))
            codes[own] = rounded[:, 0]
            errors[own].addcmul_(rounded[:, 0], steps[block], value=-1)
    return codes[order.argsort()].T.contiguous(), steps.T.contiguous()


def _round_in_turn(targets: Tensor, inverse: Tensor, limits: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Round [columns, candidates, rows] column by column. Returns the codes, and what each rounding lost."""
    lost = targets.contiguous().flatten(1)
    codes = torch.empty_like(lost)
    for column, (target, code) in enumerate(zip(lost, codes, strict=True)):
        target.addmv_(lost[:column].T, inverse[column, :column], alpha=-1)
        target.sub_(torch.round(target, out=code).clamp_(*limits))
    return codes.view(targets.shape), lost.view(targets.shape)
