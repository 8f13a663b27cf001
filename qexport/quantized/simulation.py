"""The quantized model on the host: PT2E's graphs, with every activation and the cache snapped to its encoding.

Whatever is given to it at once goes through one section before any of it goes through the next, so a pass
reads each section once, and holds one at a time.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from qexport.host.threads import in_threads
from qexport.models.delta_rule import MIXED
from qexport.models.kv_buffer import KVBuffer, empty_caches, run_section
from qexport.models.picture_rows import PictureRows
from qexport.models.wiring import EMBEDDED, PIXELS, POSITIONS, ROWS, TOKENS
from qexport.quantized.encodings import Encoding
from qexport.quantized.host_section import ROUNDED_DOWN, Operands, snapped
from qexport.quantized.model import QuantizedModel
from qexport.quantized.operands import Grids, exact_operands, sum_grids, with_truncation
from qexport.quantized.prepared import OUTPUT

# A session goes through the whole model for each token, so it keeps one of up to this many weights in float32.
RESIDENT_WEIGHTS = 700_000_000

Wires = dict[str, Tensor]
Section = Callable[..., tuple[Tensor, ...]]


class Memory:
    """What the layers keep of a sequence, so that a later pass can go on with it."""

    def __init__(self, model: QuantizedModel, length: int, device: str) -> None:
        self.length = 0
        self.caches = {name: empty_caches(model.wiring, name, length, device) for name in model.wiring.sections}


class Simulation:
    def __init__(self, model: QuantizedModel, device: str = "cpu") -> None:
        self.model, self.device = model, device
        self._graphs = {name: model.host_section(name) for name in model.wiring.sections}
        self._rounds, self._grids = True, dict[str, Grids]()
        self._resident: dict[str, Section] | None = None
        self._watch: Callable[..., None] | None = None

    def resident(self) -> Self:
        """For calls of a token each. It keeps the weights in float32, unless the model is large."""
        other = copy.copy(self)
        other._resident = {} if self.model.weights <= RESIDENT_WEIGHTS else None
        return other

    def unrounded(self) -> Self:
        """With activations and sums in float. Its distance from this one is what rounding alone does."""
        other = copy.copy(self)
        other._rounds = False
        return other

    def watched(self, watch: Callable[..., None]) -> Self:
        """`watch` gets the layer's name and the operands of each delta rule."""
        other = copy.copy(self)
        other._watch = watch
        return other

    def __call__(self, method: object, inputs: Mapping[str, Tensor]) -> Wires:
        return self.calls([inputs])[0]

    def calls(self, inputs: Sequence[Mapping[str, Tensor]], keep: Collection[str] = ()) -> list[Wires]:
        """Calls as the runner makes them, of any methods.

        A call whose inputs hold the states' new rows goes on with those, and still returns its own.
        """
        wiring = self.model.wiring
        calls = [{name: tensor.to(self.device) for name, tensor in given.items()} for given in inputs]
        results: list[Wires] = [{} for _ in calls]
        for name, section in wiring.sections.items():
            run = partial(_call, self.section(name), section.inputs, section.outputs)
            for own, outputs in zip(results, in_threads(run, zip(calls, results, strict=True)), strict=True):
                own.update(zip(section.outputs, outputs, strict=True))
        new = (state.new for state in wiring.states if state.new in wiring.producers)
        returned = (*wiring.sections["head"].outputs, *new, *wiring.open_outputs, *keep)
        return [{wire: own[wire].cpu() for wire in returned} for own in results]

    def see(self, pictures: Sequence[Tensor]) -> list[Tensor]:
        """An image encoder's rows for each picture's pixels."""
        assert self.model.header.pixels
        return [own[ROWS][0] for own in self.calls([{PIXELS: self.model.header.pixels.snap(own)} for own in pictures])]

    def read(
        self,
        sequences: list[list[int]],
        keep: Collection[str] = (),
        memories: Sequence[Memory] = (),
        pictures: Sequence[PictureRows] = (),
    ) -> list[Wires]:
        """For each sequence, the head's input and the wires to `keep`. With `memories`, each goes on with its own."""
        wiring, streams = self.model.wiring, []
        for index, tokens in enumerate(sequences):
            positions = torch.arange(len(tokens), device=self.device) + (memories[index].length if memories else 0)
            streams.append({TOKENS: torch.tensor([tokens], device=self.device), POSITIONS: positions[None]})
        *body, _ = wiring.sections
        for name in body:
            caches = [memory.caches[name] for memory in memories] or [[]] * len(streams)
            run = partial(self._read, name, self.section(name), wiring.read_after(name).union(keep))
            streams = in_threads(run, zip(streams, caches, strict=True))
            for stream, shown in zip(streams, pictures if name == "embedding" else (), strict=False):
                stream[EMBEDDED] = self.model.encoding(name, OUTPUT).snap(shown.over(stream[EMBEDDED]))
        for memory, tokens in zip(memories, sequences, strict=False):
            memory.length += len(tokens)
        return streams

    def _read(self, name: str, section: Section, wanted: set[str], item: tuple[Wires, list[KVBuffer]]) -> Wires:
        stream, caches = item
        outputs = run_section(section, self.model.wiring, name, stream, wanted, caches)
        return {wire: rows for wire, rows in (stream | outputs).items() if wire in wanted}

    def section(self, name: str) -> Section:
        """A function from the section's inputs to its outputs, which holds its weights."""
        if self._resident is not None and name in self._resident:
            return self._resident[name]
        graph, stored = self._graphs[name], self.model.section(name)
        operands: Operands = exact_operands(stored, self.device, None if self._resident is None else Tensor.float)
        if self._rounds:
            if name not in self._grids:
                self._grids[name] = sum_grids(stored, graph.matmuls, self.model.input_encodings(name))
            operands = with_truncation(operands, self._grids[name])
        if self._watch:
            operands = {**operands, MIXED: partial(_watched, partial(self._watch, name), operands[MIXED])}
        encodings, rounding = stored.encodings, snapped if self._rounds else _unrounded

        def section(*inputs: Tensor, new_rows: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
            return graph.simulate(inputs, operands, encodings, rounding, new_rows)

        if self._resident is not None:
            self._resident[name] = section
        return section


def _call(section: Section, reads: list[str], writes: list[str], call: tuple[Wires, Wires]) -> tuple[Tensor, ...]:
    given, own = call
    wires = own | given
    return section(*(wires[wire] for wire in reads), new_rows=[given[wire] for wire in writes if wire in given])


def _watched(watch: Callable[..., None], mix: Section, *operands: Tensor) -> tuple[Tensor, ...]:
    watch(*operands)
    return mix(*operands)


def _unrounded(name: str, values: Tensor, encoding: Encoding) -> Tensor:
    """Saturation is no noise, and the mask is only deep enough with it. Nor is the softmax's known bias."""
    return snapped(name, values, encoding) if name.startswith(ROUNDED_DOWN) else encoding.clip(values)
