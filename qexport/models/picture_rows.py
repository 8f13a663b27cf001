"""An encoder's rows in the places that a prompt keeps for them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class PictureRows(NamedTuple):
    positions: Tensor
    rows: Tensor  # [positions, width]

    @classmethod
    def placed(cls, tokens: list[int], picture_token: int, rows: Tensor) -> Self:
        """Rows for which the tokens have no place are left out."""
        positions = (torch.tensor(tokens) == picture_token).nonzero()[: len(rows), 0]
        return cls(positions, rows[: len(positions)])

    def over(self, embedded: Tensor, start: int = 0) -> Tensor:
        """`embedded` is [1, tokens, width], from the position `start` on."""
        inside = (self.positions >= start) & (self.positions < start + embedded.shape[1])
        places, rows = (self.positions[inside] - start).to(embedded.device), self.rows[inside].to(embedded)
        return embedded.index_copy(1, places, rows[None])
