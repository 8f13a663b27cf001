"""The Hessian of a projection's inputs, and the factor of it that GPTQ works with.

It is symmetric, so only the panels of its lower triangle are computed. They are the pieces that the cores share.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from qexport.host.matmul import add_matmul, linear
from qexport.host.threads import in_threads

DAMPING = 0.01  # of the Hessian's mean diagonal
PANEL_ROWS = 256
FACTORED_PANELS = 2  # in one step


def panels(rows: int, together: int = 1) -> list[slice]:
    """The last first: it is the widest in a lower triangle."""
    step = together * PANEL_ROWS
    return [slice(start, min(start + step, rows)) for start in reversed(range(0, rows, step))]


def add_to_panel(lower: Tensor, panel: slice, rows: Tensor, sign: int = 1) -> None:
    """Add the outer products of `rows`."""
    add_matmul(lower[panel, : panel.stop], rows[:, panel], rows[:, : panel.stop], sign)


def mirror(lower: Tensor) -> Tensor:
    """Fill in the upper triangle."""
    in_threads(lambda own: lower[: own.start, own].copy_(lower[own, : own.start].T.contiguous()), panels(len(lower)))
    return lower


@dataclass(frozen=True)
class HessianFactor:
    """What GPTQ needs to know about a projection's inputs."""

    importance: Tensor  # [columns]: the mean square of what the later inputs do not explain of each
    order: Tensor  # the loudest first; a block's columns stay together
    carry: Tensor  # [columns, columns], in that order: row j says how earlier columns' errors move column j

    @classmethod
    def from_hessian(cls, hessian: Tensor, block: int | None = None, damping: float = DAMPING) -> Self:
        energy = hessian.diagonal() + damping * hessian.diagonal().mean() + 1e-20
        reverse = energy.argsort(stable=True)
        if block:
            places = energy.view(-1, block).sum(1).argsort(stable=True).argsort()
            reverse = reverse[places[reverse // block].argsort(stable=True)]
        order = reverse.flip(0)
        factor = _reordered(hessian, order)
        factor.diagonal().copy_(energy[order])
        if not _factor(factor):  # rounding in float32 can outweigh the damping when a few inputs dominate
            return cls.from_hessian(hessian, block, 4 * damping)
        pivots = factor.diagonal().clone()
        return cls(pivots.square()[order.argsort()], order, factor.div_(pivots[:, None]))

    def reach(self, inputs: Tensor) -> Tensor:
        """For each row of `inputs`, its share of the squared error that rounding leaves on the calibration text."""
        rest = inputs[:, self.order]
        for own in panels(len(self.order)):
            rest[:, own] = linear(rest[:, own].contiguous(), inverse_of(self.carry[own, own]).T)
            if own.start:
                rest[:, : own.start] -= linear(rest[:, own].contiguous(), self.carry[own, : own.start].T)
        return rest.square_().sum(1) / self.importance.sum()


def inverse_of(lower: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower), device=lower.device), upper=False)


def _reordered(hessian: Tensor, order: Tensor) -> Tensor:
    lower = torch.zeros_like(hessian)

    def copy(own: slice) -> None:
        rows = hessian.index_select(0, order[own])
        lower[own, : own.stop] = rows.gather(1, order[: own.stop].expand(len(rows), -1))

    in_threads(copy, panels(len(order)))
    return lower


def _factor(lower: Tensor) -> bool:
    """Turn H into the triangle L with H = L.T @ L, if there is one.

    Torch's Cholesky would hold several copies, and on an AMD CPU take three times as long on each core.
    """
    for own in panels(len(lower), FACTORED_PANELS):
        corner, failed = torch.linalg.cholesky_ex(lower[own, own].flip(0, 1), upper=True)
        if failed:
            return False
        lower[own, own] = corner = corner.flip(0, 1)
        if own.start:
            lower[own, : own.start] = rows = linear(inverse_of(corner).T.contiguous(), lower[own, : own.start].T)
            in_threads(partial(add_to_panel, lower, rows=rows, sign=-1), panels(own.start))
    return True
