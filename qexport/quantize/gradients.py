"""Squared gradients at the outputs of projections, for tokens that the model itself draws."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qexport.host.threads import in_rounds, in_threads
from qexport.models.layers import AttentionLayer
from qexport.models.sections import Head, projections
from qexport.models.wiring import KEYS, VALUES
from qexport.quant_recipes.recipe import HEAD


class Meter:
    """Sums the squared gradients at the outputs of one section's projections, and at its keys and values."""

    def __init__(self, section: nn.Module, reaches: dict[str, Tensor]) -> None:
        """The hooks stay, so the section is a copy."""
        self.squares: dict[str, Any] = defaultdict(float)
        self.peaks: dict[str, float] = defaultdict(float)
        self._unread = dict(reaches)  # a window takes several calls
        for name, projection in projections(section).items():
            if name in reaches:
                projection.register_forward_hook(functools.partial(self._output, name))
        if isinstance(section, AttentionLayer):
            section.register_forward_hook(self._cache)

    def _output(self, name: str, module: nn.Module, arguments: Any, output: Tensor) -> None:
        reach, self._unread[name] = self._unread[name].tensor_split([output.shape[:-1].numel()])
        output.register_hook(lambda gradient: self._add(name, reach @ gradient.flatten(0, -2).square()))

    def _cache(self, module: nn.Module, arguments: Any, outputs: tuple[Tensor, ...]) -> None:
        for name, states in zip((KEYS, VALUES), outputs[1:], strict=False):
            self.peaks[name] = max(self.peaks[name], float(states.detach().abs().max()))
            states.register_hook(lambda gradient, name=name: self._add(name, gradient.square().sum()))

    def _add(self, name: str, squares: Tensor) -> None:
        self.squares[name] += squares


def head_gradients(pieces: Sequence[Callable[[], Head]], hidden: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the head's input, and the squared ones of its rows. Its `pieces` are never held together."""

    def draw(numbered: tuple[int, Callable[[], Head]]) -> Tensor:
        """The piece's share of the chances as a logarithm, and a token of it for each row."""
        logits = numbered[1]()(hidden)[0][0]
        chance = torch.rand(len(logits), 1, generator=torch.Generator().manual_seed(numbered[0] + 1))
        return torch.stack([logits.logsumexp(-1), _drawn(logits, chance)])

    shares, tokens = torch.stack(in_threads(draw, enumerate(pieces)), -1)
    chosen = _drawn(shares, torch.rand(len(shares), 1, generator=torch.Generator().manual_seed(0)))
    total = shares.logsumexp(-1, keepdim=True)

    @torch.enable_grad()
    def back(index: int) -> tuple[Tensor, Tensor]:
        head, leaf, own = pieces[index](), hidden.detach().requires_grad_(), chosen == index
        meter, logits = Meter(head, {HEAD: reach}), head(leaf)[0][0]
        gradient = (logits.detach() - total).exp_()
        gradient[own, tokens[own, index].long()] -= 1
        return torch.autograd.grad(logits, leaf, gradient)[0], meter.squares[HEAD]

    found, squares = torch.zeros_like(hidden), []
    for some in in_rounds(list(range(len(pieces)))):
        for gradient, rows in in_threads(back, some):
            found += gradient
            squares.append(rows)
    return found, torch.cat(squares)


def _drawn(logits: Tensor, chance: Tensor) -> Tensor:
    return (logits.softmax(-1).cumsum(-1)[:, :-1] < chance.to(logits.device)).sum(-1)
