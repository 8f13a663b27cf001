"""A quantized model with gradients: for each row's scale in the layers and, if asked, for their 4-bit codes.

Any scale is on QNN's grid, and a code is rounded whenever it is used, so what is tuned is what is compiled.
"""

import dataclasses
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qexport.models.kv_buffer import first_call_inputs
from qexport.models.wiring import LOGITS, POSITIONS, TOKENS, layer_index
from qexport.quantize.multipliers import fit_multipliers
from qexport.quantized.encodings import Encoding, QuantizedWeight
from qexport.quantized.host_section import Operand, Rounding
from qexport.quantized.model import QuantizedModel, QuantizedSection

CODE_RANGE = -8.49, 7.49  # all that rounds to 4 bits

Place = tuple[str, str]  # a section, and a weight's name in it


def round_coarse(name: str, values: Tensor, encoding: Encoding) -> Tensor:
    """Only an 8-bit cache is coarse enough to matter. The gradient passes as if it were not rounded."""
    if encoding.bits > 8:
        return values
    return round_all(name, values.detach(), encoding) + (values - values.detach())


def round_all(name: str, values: Tensor, encoding: Encoding) -> Tensor:
    """`Encoding.snap` works in place, for which vmap has no fast way."""
    return encoding.clip((values / encoding.scale).round() * encoding.scale)


def movable_codes(model: QuantizedModel) -> int:
    matrices = (matrix for name in model.wiring.layers for matrix in model.header.sections[name].projections.values())
    return sum(matrix.rows * matrix.columns for matrix in matrices if matrix.bits == 4)


class Student:
    def __init__(self, model: QuantizedModel, device: str, moves_codes: bool) -> None:
        self.model, self.device = model, device
        self._sections = {name: model.section(name) for name in model.wiring.sections}
        self._graphs = {name: model.host_section(name) for name in self._sections}
        if moves_codes:  # then there is room for the whole model
            self._sections = {name: section.to(device) for name, section in self._sections.items()}
        weights = {
            (name, key): weight
            for name, section in self._sections.items()
            for key, weight in section.weights.items()
            if layer_index(name) is not None and ".rotate_" not in key
        }
        # The logarithm of a factor on each scale, and each code as a real number.
        self.changes = {place: torch.zeros(len(weight.scales), device=device) for place, weight in weights.items()}
        self.codes = {place: own.codes.float() for place, own in weights.items() if moves_codes and own.bits == 4}
        for parameter in self.parameters():
            parameter.requires_grad_()

    def parameters(self) -> list[Tensor]:
        return [*self.changes.values(), *self.codes.values()]

    @torch.no_grad()
    def keep_codes_in_range(self) -> None:
        for codes in self.codes.values():
            codes.clamp_(*CODE_RANGE)

    def logits(self, windows: Tensor, rounding: Rounding) -> Tensor:
        """A section is run again for its gradient, so that only one at a time is held in float."""
        wiring, (count, length) = self.model.wiring, windows.shape
        positions = torch.arange(length, device=self.device).expand(count, -1)
        wires = {TOKENS: windows.int()[:, None], POSITIONS: positions.int()[:, None]}
        for name, section in wiring.sections.items():
            inputs = {wire: wires[wire] for wire in section.inputs if wire in wires}
            outputs = checkpoint(self._run, name, inputs, length, rounding, use_reentrant=False)
            wires |= zip(section.outputs, outputs, strict=True)
        return wires[LOGITS][:, 0]

    def _run(self, name: str, inputs: dict[str, Tensor], length: int, rounding: Rounding) -> tuple[Tensor, ...]:
        """Each input has one more axis in front, for the windows. The graph itself takes one sequence."""
        section, wiring = self._sections[name].to(self.device), self.model.wiring
        operands: dict[str, Operand] = dict(section.constants)
        for key, weight in section.weights.items():
            if key == "table":
                operands[key] = weight.look_up
            else:
                operands[key] = partial(nn.functional.linear, weight=self._tuned((name, key), weight).dequantize())
        common = first_call_inputs(wiring, name, length, self.device)

        def one_window(own: dict[str, Tensor]) -> tuple[Tensor, ...]:
            arguments = tuple((common | own)[wire] for wire in wiring.sections[name].inputs)
            return self._graphs[name].simulate(arguments, operands, section.encodings, rounding)

        return torch.vmap(one_window)(inputs)

    def _tuned(self, place: Place, weight: QuantizedWeight) -> QuantizedWeight:
        if place in self.changes:
            weight = dataclasses.replace(weight, scales=weight.scales * self.changes[place].exp())
        if place in self.codes:  # the gradient passes as if they were not rounded
            codes = self.codes[place]
            weight = dataclasses.replace(weight, codes=codes.detach().round() + (codes - codes.detach()))
        return weight

    @torch.no_grad()
    def changed_codes(self) -> int:
        return sum(
            int((codes.round() != self._sections[name].weights[key].codes).sum())
            for (name, key), codes in self.codes.items()
        )

    @torch.no_grad()
    def save(self, path: Path) -> None:
        tensors = load_file(self.model.path)
        for name in dict.fromkeys(name for name, _ in self.changes):
            section, weights = self._sections[name].to(self.device), {}
            for key, weight in section.weights.items():
                tuned = self._tuned((name, key), weight)
                weights[key] = dataclasses.replace(tuned, codes=tuned.codes.to(weight.codes.dtype)).to("cpu")
            result = QuantizedSection(weights, encodings=dict(section.encodings))
            fit_multipliers(result, self._graphs[name].matmuls, self.model.input_encodings(name))
            tensors |= result.tensors(name)
        save_file(tensors, path, safe_open(self.model.path, "pt").metadata())
