"""A quantized section's weights and constants, in the form in which the host computes with them."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from qexport.host.matmul import linear_in_pieces
from qexport.models.delta_rule import MIXED, Fits, recurrence
from qexport.quantized.encodings import DOUBLE, DROPPED_BITS, STEPS, UNIT, Encoding, QuantizedWeight
from qexport.quantized.host_section import Operand, Operands
from qexport.quantized.model import QuantizedSection
from qexport.quantized.prepared import MatMul

Multiply = Callable[[Tensor], Tensor]
Grids = dict[str, tuple[Tensor, Tensor]]  # by weight

rounded_recurrence = partial(recurrence, fits=Fits(UNIT.snap, DOUBLE.snap, UNIT.snap, STEPS.snap))


def exact_operands(
    section: QuantizedSection, device: str, held_as: Callable[[Tensor], Tensor] | None = None
) -> dict[str, Operand]:
    """Weights stay integers, and each product dequantizes a few rows at a time. For many calls, a layer's can be
    `held_as` floats."""
    operands: dict[str, Operand] = {name: value.to(device) for name, value in section.constants.items()}
    for name, stored in section.weights.items():
        weight = stored.to(device)
        if name == "table":
            operands[name] = weight.look_up
        else:
            rows_of = held_as(weight.dequantize()).__getitem__ if held_as and name != "lm_head" else weight.dequantize
            operands[name] = partial(linear_in_pieces, outputs=len(weight.scales), rows_of=rows_of)
    return operands


def sum_grids(section: QuantizedSection, matmuls: list[MatMul], inputs: Mapping[str, Encoding]) -> Grids:
    """`inputs` has the encodings that belong to earlier sections."""
    weights, encodings = section.weights, {**inputs, **section.encodings}
    return {
        name: _grid(weights[name], encodings[source])
        for source, name, _ in matmuls
        if name in weights and weights[name].bits < 16
    }


def with_truncation(operands: Operands, grids: Grids) -> Operands:
    """The products as the HTP sums them, and the delta rule as it rounds that."""
    products = {name: partial(_truncated, operands[name], *grid) for name, grid in grids.items()}
    return {**operands, **products, MIXED: rounded_recurrence}


def _grid(weight: QuantizedWeight, source: Encoding) -> tuple[Tensor, Tensor]:
    """For each row, the size of a step of the sum, and where in a step its zero lies.

    The sum of codes times weights is rounded down. The zero point's share is rounded by itself, and taken off after.
    """
    step = 2**DROPPED_BITS
    share = (source.zero_point * weight.row_sums() + step // 2) % step - step // 2
    return weight.scales * (step * source.scale), (share + 0.5) / step  # the half keeps float's errors off the edges


def _truncated(multiply: Multiply, steps: Tensor, phases: Tensor, states: Tensor) -> Tensor:
    steps = steps.to(states.device)
    return multiply(states).div_(steps).add_(phases.to(states.device)).floor_().mul_(steps)
