"""How far a call's results are from the simulation's, and how far they may be.

The HTP and the simulation round the same tensors, but one flipped rounding changes all that follow. So they may differ
by what rounding activations does to the simulation (the noise), twice over, plus the HTP's own approximations.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qexport.models.wiring import LOGITS
from qexport.quantized.encodings import Encoding
from qexport.quantized.model import QuantizedModel
from qexport.quantized.prepared import OUTPUT

NOISE_FACTOR, TOLERANCE = 2.0, 0.02
# One stale row of the last layer's cache moves the logits by only 2%. Right files pass twice the noise by about 0.2%.
LOGITS_TOLERANCE = 0.015
# A model in which rounding alone moves a row further than this cannot be told from a miscompiled one.
LARGEST_ALLOWANCE = 0.15
# A row may be all zeros, or so faint that it has only a few codes. By its bits, its values count as so many steps at
# least. Otherwise one flipped code would be a large share of it.
FEWEST_STEPS = {8: 7, 16: 100}
LIKELY_TOKENS = 16
KL_TOLERANCE = 0.002


class Measure(NamedTuple):
    tensor: str
    name: str = "norm"
    fault: str = "off by {}"
    is_share: bool = True  # of the row's size

    def shown(self, value: float) -> str:
        return f"{value:.1%}" if self.is_share else f"{value:.3g}"


NORM = Measure(LOGITS)
# One wrong logit among 100,000 hardly moves the norm, and may be all that the model ever says.
ELEMENT = Measure(LOGITS, "element", "one of them is off by {} of the largest")
LIKELY = Measure(LOGITS, "likely", "those of the likeliest tokens move against each other by {}", is_share=False)
TOP_TOKEN = Measure(LOGITS, "top_token", "the likeliest token is one that should trail by {}", is_share=False)
KL = Measure(LOGITS, "kl", "their KL is {}", is_share=False)


class Distance(NamedTuple):
    measure: Measure
    rows: Tensor  # one figure for each token of the call
    sizes: Tensor  # of each row; for what is no share of it, its largest logit

    def allowances(self, noise: Mapping[Measure, float]) -> Tensor:
        if self.measure.is_share:
            tolerance = LOGITS_TOLERANCE if self.measure.tensor == LOGITS else TOLERANCE
            allowed = min(tolerance + NOISE_FACTOR * noise[self.measure], LARGEST_ALLOWANCE)
            return torch.full_like(self.rows, allowed, dtype=torch.float64)
        # Whether noise changes the top token or the KL depends on how close the likely tokens happen to be in a row.
        # How far it moves them does not.
        lead = TOLERANCE * self.sizes + NOISE_FACTOR * noise[LIKELY]
        if self.measure == KL:  # a move of half that gives a KL of at most an eighth of its square
            return KL_TOLERANCE + (lead / 2).square() / 8
        return lead if self.measure == TOP_TOKEN else 2 * lead


def distances(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], model: QuantizedModel
) -> Iterator[Distance]:
    """Of all that `actual` shows, in the order in which it is computed."""
    wiring = model.wiring
    for name in wiring.layers:
        section = wiring.sections[name]
        for state in section.state:
            if state.new in section.outputs and state.new in actual:
                axis = 0 if state.fixed_rows else state.axis
                ours, right = (results[state.new].movedim(axis, 0).flatten(1) for results in (actual, expected))
                yield _norm(Measure(f"{state.kind} of layer {state.layer}"), ours, right, model.state_encoding(state))
        if (hidden := section.outputs[0]) in actual:
            yield _norm(
                Measure(f"outputs of {name}"), actual[hidden][0], expected[hidden][0], model.encoding(name, OUTPUT)
            )
    yield from _of_logits(actual[LOGITS][0], expected[LOGITS][0], model.logits)


def _norm(measure: Measure, actual: Tensor, expected: Tensor, encoding: Encoding) -> Distance:
    sizes = expected.norm(dim=1).clamp(min=FEWEST_STEPS[encoding.bits] * encoding.scale * expected.shape[1] ** 0.5)
    return Distance(measure, (actual - expected).norm(dim=1) / sizes, sizes)


def _of_logits(actual: Tensor, expected: Tensor, encoding: Encoding) -> Iterator[Distance]:
    # Adding one number to a row changes nothing.
    actual, expected = (logits - logits.mean(1, keepdim=True) for logits in (actual, expected))
    errors, peaks = actual - expected, expected.abs().amax(1).clamp(min=FEWEST_STEPS[encoding.bits] * encoding.scale)
    likely = expected.topk(min(LIKELY_TOKENS, expected.shape[1]))
    lowest, highest = errors.gather(1, likely.indices).aminmax(dim=1)
    chosen = expected.gather(1, actual.argmax(1, keepdim=True))[:, 0]
    exact = expected.log_softmax(1)
    yield _norm(NORM, actual, expected, encoding)
    yield Distance(ELEMENT, errors.abs().amax(1) / peaks, peaks)
    yield Distance(TOP_TOKEN, likely.values[:, 0] - chosen, peaks)
    yield Distance(KL, (exact - actual.log_softmax(1)).mul_(exact.exp()).sum(1).clamp(min=0), peaks)
    yield Distance(LIKELY, highest - lowest, peaks)
