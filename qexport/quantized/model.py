"""`quantized.safetensors`: each section's ops, integers and encodings. It is simulated and lowered from these."""

import copy
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, fx

from qexport.errors import InputError
from qexport.files.joining import join_safetensors
from qexport.files.schema import Record, is_none, problems
from qexport.models.wiring import MATRIX, WRITES, Section, State, Wiring, layer_name
from qexport.quantized.encodings import UNIT, Encoding, QuantizedWeight
from qexport.quantized.graph import EXAMPLE_SHAPE, FEW_TOKENS, StoredGraph
from qexport.quantized.host_section import HostSection
from qexport.quantized.prepared import OUTPUT

FORMAT_VERSION = 2
R3_WEIGHT, TABLE = "self_attn.rotate_queries", "table"


class Matrix(Record):
    """The shape and format of a projection or a table."""

    rows: int
    columns: int
    bits: int
    block: int | None = None


class SectionHeader(Section):
    graph: str  # a key of the file's graphs
    projections: dict[str, Matrix]
    constants: list[str]
    encodings: dict[str, Encoding]
    mask_depth: float = 0.0  # what a mask must subtract to hide any of this section's scores
    loss: float = 0.0  # relative error of the section's output on calibration text

    @property
    def bits(self) -> dict[str, int]:
        return {name: matrix.bits for name, matrix in self.projections.items()}


class Header(Record):
    # A config may hold an infinity, which must come back as a number.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]  # transformers', as a record: no model is built from it
    context: int
    window: int | None
    kv_bits: int
    sections: dict[str, SectionHeader]
    graphs: dict[str, StoredGraph]
    first_token_scale: dict[str, float] | None = None  # likewise a record: the graphs apply it
    pixels: Encoding | None = Field(None, exclude_if=is_none)  # of an image encoder's input


@dataclass
class QuantizedSection:
    weights: dict[str, QuantizedWeight] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    encodings: dict[str, Encoding] = field(default_factory=dict)
    mask_depth: float = 0.0
    loss: float = 0.0
    graph: StoredGraph | None = None

    def value(self, name: str) -> Tensor:
        return self.constants[name] if name in self.constants else self.weights[name].dequantize()

    def tensors(self, name: str) -> dict[str, Tensor]:
        """As the file holds them."""
        tensors = {f"{name}/{key}": value.contiguous().clone() for key, value in self.constants.items()}
        for key, weight in self.weights.items():
            tensors[f"{name}/{key}/codes"] = (_pack(weight.codes) if weight.bits == 4 else weight.codes).contiguous()
            tensors[f"{name}/{key}/scales"] = weight.scales
            if weight.block_steps is not None:
                tensors[f"{name}/{key}/block_steps"] = weight.block_steps
        return {key: tensor.cpu() for key, tensor in tensors.items()}

    def save(self, name: str, described: Section, path: Path) -> None:
        assert self.graph
        header = SectionHeader(
            **dict(described),
            graph=self.graph.key,
            projections={key: _matrix(weight) for key, weight in self.weights.items()},
            constants=list(self.constants),
            encodings=self.encodings,
            mask_depth=self.mask_depth,
            loss=self.loss,
        )
        metadata = {"section": header.model_dump_json(), "graph": self.graph.model_dump_json()}
        save_file(self.tensors(name), path, metadata)


def _matrix(weight: QuantizedWeight) -> Matrix:
    rows, columns = weight.codes.shape
    block = None if weight.block_steps is None else columns // weight.block_steps.shape[1]
    return Matrix(rows=rows, columns=columns, bits=weight.bits, block=block)


def _pack(codes: Tensor) -> Tensor:
    """Two 4-bit codes a byte: the first half of the columns in the low bits, the second half in the high ones."""
    if codes.shape[1] % 2:
        raise InputError(
            f"A matrix has an odd number of inputs ({codes.shape[1]}), which 4 bits cannot pack. Use 16a8w."
        )
    low, high = codes.chunk(2, dim=1)
    return (low & 15) | (high << 4)


def _unpack(packed: Tensor) -> Tensor:
    codes = packed.repeat(1, 2)
    codes[:, : packed.shape[1]] <<= 4
    return codes.bitwise_right_shift_(4)


@contextmanager
def stored_header(path: Path) -> Iterator[dict[str, Any]]:
    """The header as JSON, in whichever format. What is wrong with it, in the block too, becomes a message."""
    try:
        yield json.loads(safe_open(path, "np").metadata()["qexport"])
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {next(problems(error))[1]} Export the model again.") from error
    except (SafetensorError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not a quantized model of qexport ({error!r}). Export the model again.") from error


def read_header(path: Path) -> Header:
    """Of the newest format. `qexport.upgrade` opens the others."""
    with stored_header(path) as content:
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}; this qexport reads up to {FORMAT_VERSION}. Upgrade qexport."
            )
        return Header.model_validate(content)


def write_model(header: Header, tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, {"qexport": header.model_dump_json()})


def saved_section(file: Path) -> SectionHeader:
    return SectionHeader.model_validate_json(safe_open(file, "pt").metadata()["section"])


def join_sections(files: dict[str, Path], path: Path, **fields: Any) -> None:
    """`files` are those of `QuantizedSection.save`, and `fields` the rest of the header."""
    sections, graphs = {}, {}
    for name, file in files.items():
        sections[name] = saved_section(file)
        graphs[sections[name].graph] = StoredGraph.model_validate_json(safe_open(file, "pt").metadata()["graph"])
    header = Header(sections=sections, graphs=graphs, **fields)
    join_safetensors([*files.values()], path, {"qexport": header.model_dump_json()})


class QuantizedModel:
    """Reads the file a section at a time. Opening it computes nothing, so the worker may do that before it forks."""

    def __init__(self, path: Path, header: Header | None = None) -> None:
        self.path, self.header = path, header or read_header(path)
        self.kv_bits, sections = self.header.kv_bits, self.header.sections
        self.wiring = self._whole = Wiring(sections, self.header.context, self.header.window)
        # The runner writes 65535 for a visible column and 0 for a hidden one.
        self.mask = Encoding.spanning(-max(section.mask_depth for section in sections.values()), 0.0)
        self.logits = self.encoding("head", OUTPUT)
        self._host_sections: dict[str, HostSection] = {}

    @property
    def matrices(self) -> list[Matrix]:
        """The checkpoint's projections that a token is multiplied by."""
        named = (item for section in self.header.sections.values() for item in section.projections.items())
        return [matrix for name, matrix in named if name != TABLE and ".rotate_" not in name]

    @property
    def weights(self) -> int:
        return sum(matrix.rows * matrix.columns for matrix in self.matrices)

    def excerpt(self, layers: Collection[str]) -> Self:
        return self._wired(self.wiring.excerpt(layers))

    def whole(self) -> Self:
        """The model that this is an excerpt of."""
        return self._wired(self._whole)

    def _wired(self, wiring: Wiring) -> Self:
        other = copy.copy(self)
        other.wiring = wiring
        return other

    def encoding(self, section: str, name: str) -> Encoding:
        return self.header.sections[section].encodings[name]

    def state_encoding(self, state: State) -> Encoding:
        return UNIT if state.kind in (MATRIX, *WRITES) else self.encoding(layer_name(state.layer), state.kind)

    def input_encodings(self, name: str) -> dict[str, Encoding]:
        """That of the hidden state which a layer or the head reads, under its argument's name."""
        producer = self._whole.producers.get(self.header.sections[name].inputs[0])
        encoding = self.encoding(producer, OUTPUT) if producer else self.header.pixels
        return {"hidden": encoding} if encoding else {}

    def section(self, name: str) -> QuantizedSection:
        header = self.header.sections[name]
        with safe_open(self.path, "pt") as file:
            weights = {}
            for key, matrix in header.projections.items():
                codes, scales = (file.get_tensor(f"{name}/{key}/{part}") for part in ("codes", "scales"))
                steps = file.get_tensor(f"{name}/{key}/block_steps") if matrix.block else None
                weights[key] = QuantizedWeight(
                    _unpack(codes) if matrix.bits == 4 else codes, scales, matrix.bits, steps
                )
            constants = {key: file.get_tensor(f"{name}/{key}") for key in header.constants}
        return QuantizedSection(weights, constants, header.encodings)

    def blank_section(self, name: str, vocabulary: int | None = None) -> fx.GraphModule:
        """The section's ops without its values, for tracing. A smaller `vocabulary` gives the same ops."""
        graph = self.header.graphs[self.header.sections[name].graph]
        return graph.with_vocabulary(vocabulary or self.wiring.vocabulary).module()

    def host_section(self, name: str) -> HostSection:
        """One for all sections with the same ops."""
        key = self.header.sections[name].graph
        if key not in self._host_sections:
            examples = self._whole.example_inputs(name, *EXAMPLE_SHAPE)
            self._host_sections[key] = HostSection(self.blank_section(name, FEW_TOKENS), examples, self.kv_bits)
        return self._host_sections[key]
