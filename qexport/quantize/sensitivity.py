"""What each format would cost each projection in KL, from one pass forward and one back through the float model.

Near float, KL is half the mean square of (gradient * error), with the gradient taken for tokens that the model
itself draws. Rows are rounded independently, so each row's error is weighted by its own squared gradient.
"""

import functools
import itertools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from qexport.data.calibration import short_windows
from qexport.events import Advance
from qexport.host.threads import in_threads, threads_per_op
from qexport.models.htp_modules import Projection
from qexport.models.kv_buffer import head_call
from qexport.models.layers import AttentionLayer
from qexport.models.sections import Decoder, projections, with_shared_tensors
from qexport.models.wiring import KEYS, TOKENS, VALUES, layer_index
from qexport.plan.stand_in import EMBEDDING_BITS
from qexport.quant_recipes.recipe import HEAD, Recipe
from qexport.quantize.mix import Sensitivities, formats_for
from qexport.quantize.quantizer import SectionQuantizer
from qexport.quantize.rounding import ROWS, HessianFactor, is_too_coarse, round_table, round_to_nearest
from qexport.quantize.statistics import Statistics

# Rounding looks better on the text that it was fitted to, so a third of these is kept apart for the gradients.
MOST_TOKENS = 12_288

Wires = dict[str, Tensor]


@torch.no_grad()
@threads_per_op(1)
def measure_sensitivities(
    decoder: Decoder, windows: list[list[int]], recipe: Recipe, advance: Advance, device: str = "cpu"
) -> Sensitivities:
    pieces = short_windows(windows)
    length = len(pieces[0])
    decoder = Decoder(decoder.model, length)
    quantizer = SectionQuantizer(decoder, recipe.model_copy(update={"kv_bits": 8}), device)
    *body, head = [name for name in decoder.section_names if name not in decoder.ropes]
    backward = [head, *(name for name in reversed(body) if layer_index(name) is not None)]
    steps = len(body) + 3 * len(backward)

    streams = [{TOKENS: torch.tensor([piece])} for piece in pieces[: MOST_TOKENS // length]]
    for step, name in enumerate(body):
        advance(step, steps)
        in_threads(functools.partial(_forward, quantizer, name, quantizer.float_section(name)), streams)

    apart = math.ceil(len(streams) / 3)
    gradients: list[Wires] = [{} for _ in range(apart)]
    sections, cache, tokens = [], 0.0, apart * length
    for step, name in enumerate(backward):
        advance(len(body) + 3 * step, steps)
        section = quantizer.float_section(name)
        inputs = [_inputs(quantizer, name, stream) for stream in streams]
        statistics = quantizer.observe(name, section, inputs[:-apart] or inputs)
        readers = list(dict.fromkeys(statistics.reads_like.values()))
        by_reader = dict(zip(readers, in_threads(statistics.factor, readers), strict=True))
        factor = {role: by_reader[reader] for role, reader in statistics.reads_like.items()}
        run = functools.partial(_backward, quantizer, name, section, factor)
        meters = in_threads(run, zip(range(apart), inputs[-apart:], gradients, strict=True))
        squares = {key: sum(meter.squares[key] for meter in meters) / 2 / tokens for key in meters[0].squares}
        costs = functools.partial(_costs, projections(section), statistics, factor, squares)
        sections.append(dict(zip(factor, in_threads(costs, factor), strict=True)))
        # An error that is uniform over one step has a twelfth of its square for a variance.
        for store in meters[0].peaks:
            cache += (max(meter.peaks[store] for meter in meters) / 127) ** 2 / 12 * float(squares[store])
    embedding = {
        bits: _embedding_cost(quantizer, bits, streams[-apart:], gradients) / 2 / tokens for bits in EMBEDDING_BITS
    }
    return Sensitivities(sections=sections[::-1], cache=cache, embedding=embedding)


def _embedding_cost(quantizer: SectionQuantizer, bits: int, streams: list[Wires], gradients: list[Wires]) -> float:
    """A token's row has the same error wherever it occurs, so its gradients add up before they are squared."""
    recipe, total = quantizer.recipe.model_copy(update={"embedding_bits": bits}), 0.0
    wires = [section.outputs[0] for section in quantizer.wiring.sections.values() if section.kind == "embedding"]
    for (stream, known), wire in itertools.product(zip(streams, gradients, strict=True), wires):
        rows, gradient = stream[wire][0], known[wire][0].cpu()
        errors = round_table(rows, recipe.table_bits(rows.shape[1])).dequantize() - rows
        _, kinds = stream[TOKENS][0].unique(return_inverse=True)
        summed = torch.zeros_like(gradient).index_add_(0, kinds, gradient)
        total += float((summed[kinds] * gradient * errors.square()).sum())
    return total


def _forward(quantizer: SectionQuantizer, name: str, section: nn.Module, stream: Wires) -> None:
    inputs, wanted = _inputs(quantizer, name, stream), quantizer.wiring.read_after(name)
    stream |= {
        wire: rows.cpu() for wire, rows in quantizer.run(name, with_shared_tensors(section), inputs, wanted).items()
    }


@torch.enable_grad()
def _backward(
    quantizer: SectionQuantizer,
    name: str,
    original: nn.Module,
    factor: dict[str, HessianFactor],
    window: tuple[int, Wires, Wires],
) -> "_Meter":
    """Takes the gradients of a window's outputs from those that are known, and adds those of its inputs."""
    (seed, given, known), section = window, with_shared_tensors(original)
    meter, leaves = _Meter(section, factor), {wire: rows.detach().requires_grad_() for wire, rows in given.items()}
    if name == "head":
        step = head_call(quantizer.decoder.vocabulary)
        _draw_tokens(section, next(iter(leaves.values())), step, torch.Generator().manual_seed(seed))
    else:
        outputs = quantizer.run(name, section, leaves, known)
        torch.autograd.backward(list(outputs.values()), [known.pop(wire) for wire in outputs])
    known |= {wire: leaf.grad + known.get(wire, 0) for wire, leaf in leaves.items() if leaf.grad is not None}
    return meter


def _costs(
    parts: dict[str, Projection],
    statistics: Statistics,
    factor: dict[str, HessianFactor],
    squares: dict[str, Any],
    role: str,
) -> dict[str, float]:
    matrix, importance, costs = parts[role].matrix, factor[role].importance, {}
    for form in formats_for(matrix.shape[1]):
        if role == HEAD or not is_too_coarse(form, statistics.input_range_ratio(role)):
            errors = [
                round_to_nearest(rows, form, importance).dequantize().sub_(rows).square_() @ importance
                for rows in matrix.split(ROWS)
            ]
            costs[str(form)] = float((torch.cat(errors) * squares[role]).sum())
    return costs


def _inputs(quantizer: SectionQuantizer, name: str, stream: Wires) -> Wires:
    wires = quantizer.wiring.sections[name].inputs
    return {wire: stream[wire].to(quantizer.device) for wire in wires if wire in stream}


def _draw_tokens(head: nn.Module, hidden: Tensor, step: int, generator: torch.Generator) -> None:
    """Start the gradients, with a few rows of logits at a time."""
    for start in range(0, hidden.shape[1], step):
        logits = head(hidden[:, start : start + step])[0][0]
        chance = torch.rand(len(logits), 1, generator=generator).to(logits.device)
        drawn = (logits.detach().softmax(-1).cumsum(-1)[:, :-1] < chance).sum(-1)
        nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()


class _Meter:
    """Sums the squared gradients at the outputs of one section's projections, and at its keys and values."""

    def __init__(self, section: nn.Module, factor: dict[str, HessianFactor]) -> None:
        """The hooks stay, so the section is a copy."""
        self.squares: dict[str, Any] = defaultdict(float)
        self.peaks: dict[str, float] = defaultdict(float)
        for name, projection in projections(section).items():
            if name in factor:
                projection.register_forward_hook(functools.partial(self._output, name, factor[name]))
        if isinstance(section, AttentionLayer):
            section.register_forward_hook(self._cache)

    def _output(
        self, name: str, factor: HessianFactor, module: nn.Module, arguments: tuple[Tensor], output: Tensor
    ) -> None:
        reach = factor.reach(arguments[0].detach().flatten(0, -2))
        output.register_hook(lambda gradient: self._add(name, reach @ gradient.flatten(0, -2).square()))

    def _cache(self, module: nn.Module, arguments: Any, outputs: tuple[Tensor, ...]) -> None:
        for name, states in zip((KEYS, VALUES), outputs[1:], strict=False):
            self.peaks[name] = max(self.peaks[name], float(states.detach().abs().max()))
            states.register_hook(lambda gradient, name=name: self._add(name, gradient.square().sum()))

    def _add(self, name: str, squares: Tensor) -> None:
        self.squares[name] += squares
