"""The gated delta rule (Yang et al., arXiv:2412.06464), as one op of a stored graph.

Each head keeps a matrix. A token lets it decay, reads what it holds for the token's key, and writes the difference to
the token's value. Runners keep that state in different ways, so lowering chooses the HTP's ops (`htp/delta_ops.py`).

Tensors are [1, heads, tokens, size]. Queries and keys have length 1, and values are already times their strengths.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MIXED = "mixed"  # the name of the op's results among a section's encodings

# Is given each tensor that the HTP would round.
Fit = Callable[[Tensor], Tensor]


class Result(NamedTuple):
    """After the outputs come the layer's new states, in the order in which its section lists them."""

    outputs: Tensor
    matrix: Tensor  # [1, heads, key size, value size]
    keys: Tensor
    losses: Tensor  # 1 - decay
    updates: Tensor  # with the keys and the losses, all that a token does to the matrix


def _unchanged(values: Tensor) -> Tensor:
    return values


class Fits(NamedTuple):
    state: Fit = _unchanged  # whatever follows the values in size
    read: Fit = _unchanged  # a product with the matrix
    unit: Fit = _unchanged  # whatever lies within 1
    steps: Fit = _unchanged


IN_FLOAT = Fits()


def decays_of(steps: Tensor, log_rates: Tensor) -> Tensor:
    """`log_rates` has one number for each head."""
    return (-log_rates.exp().view(-1, 1, 1) * torch.nn.functional.softplus(steps)).exp()


def recurrence(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    strengths: Tensor,
    steps: Tensor,
    log_rates: Tensor,
    matrix: Tensor,
    fits: Fits = IN_FLOAT,
) -> Result:
    """A token at a time."""
    fit = fits.state
    queries, keys, losses = fits.unit(queries), fits.unit(keys), fits.unit(1 - decays_of(fits.steps(steps), log_rates))
    outputs, updates = [], []
    for query, key, value, strength, loss in zip(
        *(tensor.split(1, 2) for tensor in (queries, keys, values, strengths, losses)), strict=True
    ):
        read = fit(fits.read(torch.cat([key, query], 2) @ matrix) * (1 - loss))
        updates.append(fit(value - fit(read[:, :, :1] * strength)))
        outputs.append(fit(read[:, :, 1:] + fit(updates[-1] * fits.unit(query @ key.mT))))
        matrix = _written(matrix, key, loss, updates[-1], fit)
    return Result(torch.cat(outputs, 2), matrix, keys, losses, torch.cat(updates, 2))


def replayed(matrix: Tensor, keys: Tensor, losses: Tensor, updates: Tensor, fit: Fit) -> Tensor:
    """The matrix after tokens whose updates are known."""
    for index in range(keys.shape[2]):
        matrix = _written(matrix, keys[:, :, index, None], losses[:, :, index, None], updates[:, :, index, None], fit)
    return matrix


def _written(matrix: Tensor, key: Tensor, loss: Tensor, update: Tensor, fit: Fit) -> Tensor:
    return fit(fit(matrix * (1 - loss)) + key.mT * update)


@torch.library.custom_op("qexport::delta_rule", mutates_args=())
def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, steps: Tensor, log_rates: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return recurrence(queries, keys, values, strengths, steps, log_rates, matrix)


@delta_rule.register_fake
def _shapes(
    queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, steps: Tensor, log_rates: Tensor, matrix: Tensor
) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(like.shape) for like in (values, matrix, keys, steps, values))


DELTA_RULE = torch.ops.qexport.delta_rule.default
