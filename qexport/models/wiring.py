"""A decoder as typed sections, and the named tensors (wires) between them.

Calibration, the simulation and lowering all follow this one description. It is plain data, which a quantized model
stores, so that nothing after quantization asks transformers what the model is.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from qexport.files.schema import Record, is_none

TOKENS, POSITIONS, LOGITS = "tokens", "positions", "logits"
EMBEDDED, PIXELS, ROWS = "embedded", "pixels", "rows"
PATCHES = "patches"  # an image encoder's first section
MASK, WINDOW_MASK = "mask", "window_mask"
KEYS, VALUES, HISTORY, MATRIX = "keys", "values", "history", "matrix"
# What each token does to a matrix. No layer reads them, but they stand in for it where a runner keeps only rows.
WRITES = DELTA_KEYS, LOSSES, UPDATES = "delta_keys", "losses", "updates"


class State(NamedTuple):
    """What a layer remembers: a row for each token, or a matrix that each token changes.

    Keys and values have the cache's bits, and a mask hides what an earlier conversation left of them. The other kinds
    have 16 bits, and a conversation must find them at zero.
    """

    kind: str
    layer: int  # that computes it; later layers may read it too
    heads: int
    size: int
    reach: int | None = None  # how many tokens back the layer reads; None: all
    fixed_rows: int | None = None  # of a matrix

    @property
    def past(self) -> str:
        return f"past_{self.kind}_{self.layer}"

    @property
    def new(self) -> str:
        return f"new_{self.kind}_{self.layer}"

    @property
    def axis(self) -> int:
        """That of the tokens. Keys are stored transposed."""
        return 3 if self.kind == KEYS else 2

    @property
    def starts_at_zero(self) -> bool:
        return self.kind in (HISTORY, MATRIX)

    def shape(self, tokens: int) -> tuple[int, ...]:
        rows = self.fixed_rows or tokens
        return (1, self.heads, self.size, rows) if self.kind == KEYS else (1, self.heads, rows, self.size)


class Section(Record):
    kind: Literal["embedding", "rope", "layer", "head"]
    inputs: list[str]  # in the order of its arguments
    outputs: list[str]
    width: int  # of its outputs, those of its state aside
    state: list[State] = []  # that it reads or writes
    window: int | None = None  # of sliding attention
    input_shape: list[int] | None = Field(None, exclude_if=is_none)  # in an image encoder, whose shapes are fixed

    @property
    def is_lookup(self) -> bool:
        """Whether it only gathers rows by token or position, which any shard can do again."""
        return self.kind in ("embedding", "rope")


class Wiring:
    def __init__(self, sections: Mapping[str, Section], context: int, window: int | None) -> None:
        """`sections` are in the order in which they run. `window` is that of the window mask."""
        self.sections, self.context, self.window = dict(sections), context, window
        self.producers = {wire: name for name, section in sections.items() for wire in section.outputs}
        self.layers = [name for name, section in sections.items() if section.kind == "layer"]
        self.vocabulary = sections["head"].width

    @functools.cached_property
    def states(self) -> list[State]:
        """In the order in which they are computed."""
        return list(dict.fromkeys(state for section in self.sections.values() for state in section.state))

    def writes_to(self, matrix: State) -> list[State]:
        return [state for state in self.sections[layer_name(matrix.layer)].state if state.kind in WRITES]

    def read_after(self, section: str) -> set[str]:
        names = list(self.sections)
        return {wire for name in names[names.index(section) + 1 :] for wire in self.sections[name].inputs}

    def excerpt(self, layers: Collection[str]) -> "Wiring":
        """Only these layers, with their lookups and the head. What the others would give them is an input."""
        read = {wire for name in layers for wire in self.sections[name].inputs}
        kept = {
            name: section
            for name, section in self.sections.items()
            if name in layers or section.kind == "head" or (section.is_lookup and read.intersection(section.outputs))
        }
        return Wiring(kept, self.context, self.window)

    @property
    def open_inputs(self) -> list[str]:
        """What an excerpt reads of the layers that it lacks."""
        given = {TOKENS, POSITIONS, MASK, WINDOW_MASK, *(state.past for state in self.states), *self.producers}
        read = (wire for section in self.sections.values() for wire in section.inputs)
        return [wire for wire in dict.fromkeys(read) if wire not in given]

    @property
    def open_outputs(self) -> list[str]:
        """The hidden states that an excerpt computes for the layers that it lacks."""
        hidden = {name: self.sections[name].outputs[0] for name in self.layers}
        return [wire for name, wire in hidden.items() if wire not in self.read_after(name)]

    def example_inputs(self, name: str, tokens: int, cached: int) -> tuple[Tensor, ...]:
        section = self.sections[name]
        if section.input_shape:
            return (torch.zeros(section.input_shape),)
        if section.is_lookup:
            return (torch.zeros(1, tokens, dtype=torch.int32),)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys((MASK, WINDOW_MASK), (1, 1, tokens, cached + tokens))
        for state in section.state:
            shapes |= {state.past: state.shape(state.reach or cached), state.new: state.shape(tokens)}
        return tuple(
            torch.zeros(shapes.get(wire) or (1, tokens, self.sections[self.producers[wire]].width))
            for wire in section.inputs
        )


def layer_name(index: int) -> str:
    return f"layers.{index}"


def layer_index(name: str) -> int | None:
    return int(name.removeprefix("layers.")) if name.startswith("layers.") else None


def hidden_after(layer: int) -> str:
    return f"hidden_{layer}" if layer >= 0 else EMBEDDED


def stored_name(attribute: str) -> str:
    """What a section's weight or constant is called once quantized, such as `mlp.up_proj`."""
    return attribute.removeprefix("layer.").removesuffix(".weight")
