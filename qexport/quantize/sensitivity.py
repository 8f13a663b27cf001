"""What each format would cost each projection in KL, from one pass forward and one back through the float model.

Near float, KL is half the mean square of (gradient * error), with the gradient taken for tokens that the model
itself draws. Rows are rounded independently, so each row's error is weighted by its own squared gradient.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qexport.data.calibration import short_windows
from qexport.events import Advance
from qexport.host.threads import in_rounds, in_threads, threads_per_op
from qexport.models.layers import AttentionLayer
from qexport.models.sections import Decoder, Head, projections, with_rough_products, with_shared_tensors
from qexport.models.wiring import KEYS, TOKENS, VALUES
from qexport.plan.memory_needs import MEASURED_TOKENS
from qexport.plan.stand_in import EMBEDDING_BITS
from qexport.quant_recipes.recipe import HEAD, Recipe
from qexport.quantize.mix import Sensitivities, formats_for
from qexport.quantize.quantizer import SectionQuantizer
from qexport.quantize.rounding import is_too_coarse, round_table, round_to_nearest
from qexport.quantize.statistics import Statistics
from qexport.quantized.graph import FEW_TOKENS

SAMPLED_ROWS = 128  # of a matrix, that are rounded; the others lose the same share of their squares
RANGE_MARGIN = 1.25  # calibration reads more text, and finds wider ranges

Wires = dict[str, Tensor]


class _Rounded(NamedTuple):
    """What the pass forward learns about a section. It is small, unlike the Hessians."""

    statistics: Statistics
    errors: dict[str, dict[str, Tensor]]  # projection -> format -> each row's squared error, on calibration text
    reaches: list[dict[str, Tensor]]  # for each window apart: projection -> each token's share of that error


@torch.no_grad()
@threads_per_op(1)
def measure_sensitivities(
    decoder: Decoder,
    windows: list[list[int]],
    recipe: Recipe,
    advance: Advance,
    device: str = "cpu",
    rotation: Tensor | None = None,
) -> Sensitivities:
    pieces = short_windows(windows)
    length = len(pieces[0])
    decoder = Decoder(decoder.model, length)
    quantizer = SectionQuantizer(decoder, recipe.model_copy(update={"kv_bits": 8}), device, rotation)
    names = [name for name in decoder.section_names if name not in decoder.ropes]
    streams = [{TOKENS: torch.tensor([piece], device=device)} for piece in pieces[: MEASURED_TOKENS // length]]
    # Rounding looks better on the text that it was fitted to, so a third is kept apart for the gradients.
    apart = streams[-math.ceil(len(streams) / 3) :]
    fitted, rounded = streams[: -len(apart)] or [dict(apart[0])], {}
    for step, name in enumerate(names):
        advance(step, 2 * len(names))
        if name.startswith("embedding"):
            for stream in (*fitted, *apart):
                (wire,) = quantizer.wiring.sections[name].outputs
                stream[wire] = quantizer.float_section(name, stream[TOKENS][0].cpu()).table[None]
        else:
            rounded[name] = _forward(quantizer, name, fitted, apart)

    gradients: list[Wires] = [{} for _ in apart]
    sections, cache, scale = [], 0.0, 1 / (2 * len(apart) * length)
    for step, name in enumerate(reversed(rounded)):
        advance(len(names) + step, 2 * len(names))
        squares, peaks = _backward(quantizer, name, rounded[name], apart, gradients)
        costs = rounded[name].errors.items()
        sections.append(
            {role: {form: scale * float(rows @ squares[role]) for form, rows in own.items()} for role, own in costs}
        )
        # An error that is uniform over one step has a twelfth of its square for a variance.
        cache += scale * sum((peak / 127) ** 2 / 12 * float(squares[store]) for store, peak in peaks.items())
    embedding = {bits: scale * _embedding_cost(quantizer, bits, apart, gradients) for bits in EMBEDDING_BITS}
    return Sensitivities(sections=sections[::-1], cache=cache, embedding=embedding)


def _forward(quantizer: SectionQuantizer, name: str, fitted: list[Wires], apart: list[Wires]) -> _Rounded:
    """The windows `apart` keep every section's input, for the way back."""
    section = quantizer.float_section(name, slice(FEW_TOKENS))
    statistics = quantizer.observe(name, section, fitted, advances=True)
    for stream in fitted:
        for wire in stream.keys() - quantizer.wiring.read_after(name):
            del stream[wire]
    readers = list(dict.fromkeys(statistics.reads_like.values()))
    factors = dict(zip(readers, in_threads(statistics.take_factor, readers), strict=True))

    def errors(role: str) -> dict[str, Tensor]:
        importance = factors[statistics.reads_like[role]].importance
        if role == HEAD:
            pieces = (quantizer.float_section(name, piece) for piece in quantizer.decoder.vocabulary_pieces)
            parts = [_errors(piece.lm_head.matrix, importance, 0) for piece in pieces]
            return {form: torch.cat([part[form] for part in parts]) for form in parts[0]}
        return _errors(projections(section)[role].matrix, importance, RANGE_MARGIN * statistics.input_range_ratio(role))

    def reach(stream: Wires) -> dict[str, Tensor]:
        own, found = with_shared_tensors(section), defaultdict(list)
        for reader in readers:
            projections(own)[reader].register_forward_pre_hook(
                lambda _, given, reader=reader: found[reader].append(given[0].flatten(0, -2))
            )
        stream |= quantizer.run(name, own, stream, quantizer.wiring.read_after(name))
        reaches = {reader: factors[reader].reach(torch.cat(rows)) for reader, rows in found.items()}
        return {role: reaches[reader] for role, reader in statistics.reads_like.items()}

    lost = dict(zip(statistics.reads_like, in_threads(errors, statistics.reads_like), strict=True))
    section = with_rough_products(section)
    return _Rounded(statistics, lost, in_threads(reach, apart))


def _errors(matrix: Tensor, importance: Tensor, input_range_ratio: float) -> dict[str, Tensor]:
    sizes, step, errors = matrix.square() @ importance, math.ceil(len(matrix) / SAMPLED_ROWS), {}
    for form in formats_for(matrix.shape[1]):
        if not is_too_coarse(form, input_range_ratio):
            lost = (round_to_nearest(matrix[::step], form, importance).dequantize() - matrix[::step]).square_()
            errors[str(form)] = sizes * (lost @ importance / sizes[::step]).nanmean().nan_to_num()
    return errors


def _backward(
    quantizer: SectionQuantizer, name: str, rounded: _Rounded, apart: list[Wires], gradients: list[Wires]
) -> tuple[dict[str, Any], dict[str, float]]:
    """Turns the `gradients` of a section's outputs into those of its inputs. Returns what a `_Meter` sums and finds."""
    if name == "head":
        (wire,) = quantizer.wiring.sections[name].inputs
        head = [
            functools.partial(quantizer.float_section, name, piece) for piece in quantizer.decoder.vocabulary_pieces
        ]
        hidden = torch.cat([stream[wire] for stream in apart], 1)
        found, squares = _start(head, hidden, torch.cat([reach[HEAD] for reach in rounded.reaches]))
        for known, own in zip(gradients, found.chunk(len(apart), 1), strict=True):
            known[wire] = own
        return {HEAD: squares}, {}
    section = quantizer.float_section(name)
    quantizer.fold(name, section, rounded.statistics)
    section = with_rough_products(section)

    @torch.enable_grad()
    def run(window: tuple[Wires, Wires, dict[str, Tensor]]) -> _Meter:
        (stream, known, reach), own = window, with_shared_tensors(section)
        meter, wires = _Meter(own, reach), stream.keys() & quantizer.wiring.sections[name].inputs
        leaves = {wire: stream[wire].detach().requires_grad_() for wire in wires}
        outputs = quantizer.run(name, own, leaves, known)
        torch.autograd.backward(list(outputs.values()), [known.pop(wire) for wire in outputs])
        known |= {wire: leaf.grad + known.get(wire, 0) for wire, leaf in leaves.items() if leaf.grad is not None}
        return meter

    meters = in_threads(run, zip(apart, gradients, rounded.reaches, strict=True))
    peaks = {store: max(meter.peaks[store] for meter in meters) for store in meters[0].peaks}
    return {key: sum(meter.squares[key] for meter in meters) for key in meters[0].squares}, peaks


def _start(pieces: Sequence[Callable[[], Head]], hidden: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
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
        meter, logits = _Meter(head, {HEAD: reach}), head(leaf)[0][0]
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


def _embedding_cost(quantizer: SectionQuantizer, bits: int, streams: list[Wires], gradients: list[Wires]) -> float:
    """A token's row has the same error wherever it occurs, so its gradients add up before they are squared."""
    recipe, total = quantizer.recipe.model_copy(update={"embedding_bits": bits}), 0.0
    wires = [section.outputs[0] for section in quantizer.wiring.sections.values() if section.kind == "embedding"]
    for (stream, known), wire in itertools.product(zip(streams, gradients, strict=True), wires):
        rows, gradient = stream[wire][0], known[wire][0]
        errors = round_table(rows, recipe.table_bits(rows.shape[1])).dequantize() - rows
        _, kinds = stream[TOKENS][0].unique(return_inverse=True)
        summed = torch.zeros_like(gradient).index_add_(0, kinds, gradient)
        total += float((summed[kinds] * gradient * errors.square()).sum())
    return total


class _Meter:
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
