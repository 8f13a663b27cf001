"""Fits the rotation of the residual stream to the weights, with no data (OptRot, arXiv:2512.24124).

It lowers their fourth powers, which shortens the tails that four bits would have to clip.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from qexport.events import Advance
from qexport.host.matmul import linear, rough
from qexport.host.threads import in_threads
from qexport.models.sections import Decoder
from qexport.models.wiring import layer_index
from qexport.quantize import folds

STEPS, PIECES, PIECE_ROWS = 200, 2, 2048  # each step draws so many pieces of rows
MOMENTUM = 0.9
ANGLE = 1 / 3  # radians by which a step turns a usual row, in the first half; then it falls to nothing
HEAD_STRIDE = 4  # its rows are much alike, and would outweigh the layers'


@torch.no_grad()
def fitted_rotation(decoder: Decoder, advance: Advance) -> Tensor:
    """An orthogonal matrix for rows to be multiplied by."""
    rows = torch.cat([torch.nn.functional.normalize(part).bfloat16() for part in _residual_rows(decoder)])
    identity, generator = torch.eye(decoder.width), torch.Generator().manual_seed(0)
    rotation, direction = folds.spread(identity), torch.zeros_like(identity)

    def gradient(chosen: Tensor) -> Tensor:
        turned = linear(rows[chosen].float(), rough(rotation.T))
        return linear(turned.T, rough(turned.pow(3).T))

    for step in range(STEPS):
        advance(step, STEPS)
        found = torch.stack(in_threads(gradient, torch.randint(len(rows), (PIECES, PIECE_ROWS), generator=generator)))
        direction = MOMENTUM * direction + _unit(found.sum(0) - found.sum(0).T)
        turn = _unit(direction) * (decoder.width**0.5 * ANGLE / 2 * min(1, 2 - 2 * step / STEPS))
        # Cayley's transform, which is orthogonal: (1 - turn) / (1 + turn)
        rotation = 2 * torch.linalg.solve(identity + turn, rotation, left=False) - rotation
    left, _, right = torch.linalg.svd(rotation.double())  # without what rounding has added up
    return (left @ right).float()


def _residual_rows(decoder: Decoder) -> Iterator[Tensor]:
    for name in decoder.section_names:
        if name == "head" or layer_index(name) is not None:
            section = decoder.section(name, slice(None, None, HEAD_STRIDE))
            folds.fold_gains(section)
            yield from folds.residual_rows(section)


def _unit(matrix: Tensor) -> Tensor:
    return matrix / matrix.norm().clamp(min=1e-30)
