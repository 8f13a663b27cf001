"""What each format would cost each projection in KL, from one pass forward and one back through the float model.

Near float, KL is half the mean square of (gradient * error), with the gradient taken for tokens that the model
itself draws. Rows are rounded independently, so each row's error is weighted by its own squared gradient.
"""

import functools
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qexport.events import Advance
from qexport.host.isolation import release_memory
from qexport.host.snapshots import Snapshots
from qexport.host.threads import in_threads, threads_per_op
from qexport.models.sections import Decoder, projections, with_rough_products, with_shared_tensors
from qexport.models.wiring import TOKENS
from qexport.plan.memory_needs import GRADIENT_WINDOW, MEASURED_TOKENS
from qexport.plan.stand_in import EMBEDDING_BITS
from qexport.quant_recipes.recipe import HEAD, Recipe
from qexport.quantize.gradients import Meter, head_gradients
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


@dataclass
class _Progress:
    """All that a later run needs to go on."""

    fitted: list[Wires]
    # Rounding looks better on the text that it was fitted to, so these windows are kept apart for the gradients.
    apart: list[Wires]
    gradients: list[Wires]
    rounded: dict[str, _Rounded] = field(default_factory=dict)
    sections: list[dict[str, dict[str, float]]] = field(default_factory=list)  # from the head down
    cache: float = 0.0
    steps: int = 0

    @property
    def scale(self) -> float:
        """From a sum of squares to KL."""
        return 1 / (2 * sum(stream[TOKENS].numel() for stream in self.apart))


@torch.no_grad()
@threads_per_op(1)
def measure_sensitivities(
    decoder: Decoder,
    windows: list[list[int]],
    recipe: Recipe,
    advance: Advance,
    device: str = "cpu",
    rotation: Tensor | None = None,
    snapshots: Snapshots | None = None,
) -> Sensitivities:
    pieces = _short_windows(windows)
    decoder = Decoder(decoder.model, len(pieces[0]))
    quantizer = SectionQuantizer(decoder, recipe.model_copy(update={"kv_bits": 8}), device, rotation)
    names = [name for name in decoder.section_names if name not in decoder.ropes]
    steps = [(_embed if name.startswith("embedding") else _go_forward, name) for name in names]
    steps += [(_go_back, name) for name in reversed(names) if not name.startswith("embedding")]
    progress = (snapshots and snapshots.latest()) or _begun(pieces[: MEASURED_TOKENS // decoder.context], device)
    for step, name in steps[progress.steps :]:
        advance(progress.steps, len(steps))
        step(quantizer, name, progress)
        progress.steps += 1
        release_memory()
        if snapshots:
            snapshots.offer(progress)
    embedding = {bits: _embedding_cost(quantizer, bits, progress) for bits in EMBEDDING_BITS}
    return Sensitivities(sections=progress.sections[::-1], cache=progress.cache, embedding=embedding)


def _short_windows(windows: list[list[int]]) -> list[list[int]]:
    """A gradient needs a whole window's activations at once, so long ones are cut. Their starts come first."""
    length = min(len(windows[0]), GRADIENT_WINDOW)
    return [window[stop - length : stop] for stop in range(length, len(windows[0]) + 1, length) for window in windows]


def _begun(pieces: list[list[int]], device: str) -> _Progress:
    streams = [{TOKENS: torch.tensor([piece], device=device)} for piece in pieces]
    apart = streams[-math.ceil(len(streams) / 3) :]
    return _Progress(streams[: -len(apart)] or [dict(apart[0])], apart, [{} for _ in apart])


def _embed(quantizer: SectionQuantizer, name: str, progress: _Progress) -> None:
    (wire,) = quantizer.wiring.sections[name].outputs
    for stream in (*progress.fitted, *progress.apart):
        stream[wire] = quantizer.float_section(name, stream[TOKENS][0].cpu()).table[None]


def _go_back(quantizer: SectionQuantizer, name: str, progress: _Progress) -> None:
    rounded, scale = progress.rounded.pop(name), progress.scale
    squares, peaks = _backward(quantizer, name, rounded, progress.apart, progress.gradients)
    errors = rounded.errors.items()
    progress.sections.append(
        {role: {form: scale * float(rows @ squares[role]) for form, rows in own.items()} for role, own in errors}
    )
    # An error that is uniform over one step has a twelfth of its square for a variance.
    progress.cache += scale * sum((peak / 127) ** 2 / 12 * float(squares[store]) for store, peak in peaks.items())


def _go_forward(quantizer: SectionQuantizer, name: str, progress: _Progress) -> None:
    """The windows `apart` keep every section's input, for the way back."""
    section = quantizer.float_section(name, slice(FEW_TOKENS))
    statistics = quantizer.observe(name, section, progress.fitted, advances=True)
    for stream in progress.fitted:
        for wire in stream.keys() - quantizer.wiring.read_after(name):
            del stream[wire]
    readers = list(dict.fromkeys(statistics.reads_like.values()))
    factors = {reader: statistics.take_factor(reader) for reader in readers}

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
    progress.rounded[name] = _Rounded(statistics, lost, in_threads(reach, progress.apart))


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
    """Turns the `gradients` of a section's outputs into those of its inputs. Returns what a `Meter` sums and finds."""
    if name == "head":
        (wire,) = quantizer.wiring.sections[name].inputs
        head = [
            functools.partial(quantizer.float_section, name, piece) for piece in quantizer.decoder.vocabulary_pieces
        ]
        hidden = torch.cat([stream[wire] for stream in apart], 1)
        found, squares = head_gradients(head, hidden, torch.cat([reach[HEAD] for reach in rounded.reaches]))
        for known, own in zip(gradients, found.chunk(len(apart), 1), strict=True):
            known[wire] = own
        return {HEAD: squares}, {}
    section = quantizer.float_section(name)
    quantizer.fold(name, section, rounded.statistics)
    section = with_rough_products(section)

    @torch.enable_grad()
    def run(window: tuple[Wires, Wires, dict[str, Tensor]]) -> Meter:
        (stream, known, reach), own = window, with_shared_tensors(section)
        meter, wires = Meter(own, reach), stream.keys() & quantizer.wiring.sections[name].inputs
        leaves = {wire: stream[wire].detach().requires_grad_() for wire in wires}
        outputs = quantizer.run(name, own, leaves, known)
        torch.autograd.backward(list(outputs.values()), [known.pop(wire) for wire in outputs])
        known |= {wire: leaf.grad + known.get(wire, 0) for wire, leaf in leaves.items() if leaf.grad is not None}
        return meter

    meters = in_threads(run, zip(apart, gradients, rounded.reaches, strict=True))
    peaks = {store: max(meter.peaks[store] for meter in meters) for store in meters[0].peaks}
    return {key: sum(meter.squares[key] for meter in meters) for key in meters[0].squares}, peaks


def _embedding_cost(quantizer: SectionQuantizer, bits: int, progress: _Progress) -> float:
    """A token's row has the same error wherever it occurs, so its gradients add up before they are squared."""
    recipe, total = quantizer.recipe.model_copy(update={"embedding_bits": bits}), 0.0
    wires = [section.outputs[0] for section in quantizer.wiring.sections.values() if section.kind == "embedding"]
    for (stream, known), wire in itertools.product(zip(progress.apart, progress.gradients, strict=True), wires):
        rows, gradient = stream[wire][0], known[wire][0]
        errors = round_table(rows, recipe.table_bits(rows.shape[1])).dequantize() - rows
        _, kinds = stream[TOKENS][0].unique(return_inverse=True)
        summed = torch.zeros_like(gradient).index_add_(0, kinds, gradient)
        total += float((summed[kinds] * gradient * errors.square()).sum())
    return progress.scale * total
