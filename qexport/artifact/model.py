"""`quantized.safetensors`: a model's integers and encodings, from which it is simulated and lowered."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig

from qexport.artifact.encodings import Encoding, QuantizedWeight
from qexport.artifact.graph import StoredGraph
from qexport.artifact.host import HostSection
from qexport.artifact.prepared import OUTPUT
from qexport.artifact.recovery import recover_graph
from qexport.errors import InputError
from qexport.files.schema import Record, problems
from qexport.host.cache import digest
from qexport.models.layers import Layer
from qexport.models.sections import Decoder, layer_index
from qexport.models.sink import Sink
from qexport.models.wiring import Wiring

FORMAT_VERSION = 1
EXAMPLE_SHAPE = 5, 7  # tokens and slots
FEW_TOKENS = 2  # of the vocabulary, for a trace
R3_WEIGHT = "self_attn.rotate_queries"


class SectionHeader(Record):
    bits: dict[str, int]  # of each weight
    constants: list[str]
    encodings: dict[str, Encoding]
    mask_depth: float = 0.0  # what a mask must subtract to hide any of this section's scores
    loss: float = 0.0  # relative error of the section's output on calibration text
    graph: str | None = None  # of a layer: a key of the file's graphs


class Header(Record):
    # A config may hold an infinity, which must come back as a number.
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True, ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]
    context: int
    kv_bits: int
    sections: dict[str, SectionHeader] = Field(alias="stages")
    graphs: dict[str, StoredGraph] = {}  # empty in files of qexport 0.1
    sink: Sink | None = None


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

    def to(self, device: str) -> Self:
        weights = {key: weight.to(device) for key, weight in self.weights.items()}
        return replace(self, weights=weights, constants={key: part.to(device) for key, part in self.constants.items()})

    def tensors(self, name: str) -> dict[str, Tensor]:
        """As the file holds them."""
        tensors = {f"{name}/{key}": value.contiguous().clone() for key, value in self.constants.items()}
        for key, weight in self.weights.items():
            tensors[f"{name}/{key}/codes"] = (_pack(weight.codes) if weight.bits == 4 else weight.codes).contiguous()
            tensors[f"{name}/{key}/scales"] = weight.scales
            if weight.block_steps is not None:
                tensors[f"{name}/{key}/block_steps"] = weight.block_steps
        return {key: tensor.cpu() for key, tensor in tensors.items()}

    def save(self, name: str, path: Path) -> None:
        header = SectionHeader(
            bits={key: weight.bits for key, weight in self.weights.items()},
            constants=list(self.constants),
            encodings=self.encodings,
            mask_depth=self.mask_depth,
            loss=self.loss,
            graph=digest(self.graph.model_dump()) if self.graph else None,
        )
        metadata = {"section": header.model_dump_json(), "graph": self.graph.model_dump_json() if self.graph else ""}
        save_file(self.tensors(name), path, metadata)


def _pack(codes: Tensor) -> Tensor:
    """Two 4-bit codes a byte: the first half of the columns in the low bits, the second half in the high ones."""
    if codes.shape[1] % 2:
        raise InputError(
            f"A matrix has an odd number of inputs ({codes.shape[1]}), which 4 bits cannot pack. Use 16a8w."
        )
    low, high = codes.chunk(2, dim=1)
    return (low & 15) | (high << 4)


def _unpack(packed: Tensor) -> Tensor:
    return torch.cat([(packed << 4) >> 4, packed >> 4], dim=1)


def read_header(path: Path) -> Header:
    try:
        content = json.loads(safe_open(path, "pt").metadata()["qexport"])
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}; this qexport reads up to {FORMAT_VERSION}. Upgrade qexport."
            )
        return Header.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {next(problems(error))[1]} Export the bundle again.") from error
    except (SafetensorError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not a quantized model of qexport ({error!r}). Export the bundle again.") from error


def join_sections(files: dict[str, Path], decoder: Decoder, kv_bits: int, path: Path) -> None:
    config = decoder.config.to_dict()
    for key in ("_name_or_path", "auto_map"):  # neither says anything about the model itself
        config.pop(key, None)
    headers, graphs = {}, {}
    for name, file in files.items():
        metadata = safe_open(file, "pt").metadata()
        headers[name] = SectionHeader.model_validate_json(metadata["section"])
        if graph := headers[name].graph:
            graphs[graph] = StoredGraph.model_validate_json(metadata["graph"])
    header = Header(
        config=config, context=decoder.context, kv_bits=kv_bits, sections=headers, graphs=graphs, sink=decoder.sink
    )
    tensors = {key: value for file in files.values() for key, value in load_file(file).items()}
    save_file(tensors, path, {"qexport": header.model_dump_json()})


def record_layer(wiring: Wiring, name: str, layer: Layer) -> StoredGraph:
    examples = wiring.example_inputs(name, *EXAMPLE_SHAPE)
    # Two sets of examples differ in just the axes that count tokens or slots.
    longer = wiring.example_inputs(name, *(size + 1 for size in EXAMPLE_SHAPE))
    varying = [
        tuple(axis for axis in range(short.dim()) if short.shape[axis] != long.shape[axis])
        for short, long in zip(examples, longer, strict=True)
    ]
    return StoredGraph.record(layer, examples, varying)


class QuantizedModel:
    """Reads the file a section at a time."""

    def __init__(self, path: Path, header: Header | None = None, depth: int | None = None) -> None:
        self.path = path
        self.header = header or read_header(path)
        self.kv_bits = self.header.kv_bits
        config = AutoConfig.for_model(**self.header.config)
        self.decoder = Decoder.without_weights(config, self.header.context, depth, self.header.sink)
        self.wiring = Wiring(self.decoder)
        # The runner writes 65535 for a visible column and 0 for a hidden one.
        self.mask = Encoding.spanning(-max(section.mask_depth for section in self.header.sections.values()), 0.0)
        self._recovered: dict[str, StoredGraph] = {}
        self._host_sections: dict[str, HostSection] = {}
        self.logits = self.encoding("head", OUTPUT)
        self.weights = sum(weight.numel() for weight in self.decoder.model.parameters())

    def first_layers(self, count: int) -> "QuantizedModel":
        """The model with its head straight after its first layers."""
        return QuantizedModel(self.path, self.header, count)

    def encoding(self, section: str, name: str) -> Encoding:
        return self.header.sections[section].encodings[name]

    def input_encodings(self, name: str) -> dict[str, Encoding]:
        """That of the hidden state which a layer or the head reads, under its argument's name."""
        producer = self.wiring.producers.get(self.wiring.sections[name].inputs[0])
        return {"hidden": self.encoding(producer, OUTPUT)} if producer else {}

    def section(self, name: str) -> QuantizedSection:
        header = self.header.sections[name]
        with safe_open(self.path, "pt") as file:
            stored = set(file.keys())
            weights = {}
            for key, bits in header.bits.items():
                codes, scales, steps = (
                    file.get_tensor(path) if (path := f"{name}/{key}/{part}") in stored else None
                    for part in ("codes", "scales", "block_steps")
                )
                assert codes is not None and scales is not None
                weights[key] = QuantizedWeight(_unpack(codes) if bits == 4 else codes, scales, bits, steps)
            constants = {key: file.get_tensor(f"{name}/{key}") for key in header.constants}
        return QuantizedSection(weights, constants, header.encodings)

    def kind(self, name: str) -> str:
        """The name of the first section that runs the same ops as this one."""
        return next(other for other in self.decoder.section_names if self._ops(other) == self._ops(name))

    def blank_section(self, name: str, vocabulary: int | None = None) -> torch.nn.Module:
        """The section's module without its values, for tracing. A smaller `vocabulary` gives the same ops."""
        if layer_index(name) is None:  # qexport's own code
            return self.decoder.section(name, slice(vocabulary))
        key = self.header.sections[name].graph
        return (self.header.graphs[key] if key else self._recover_graph(name)).module()

    def host_section(self, name: str) -> HostSection:
        """One for all sections of a kind."""
        kind = self.kind(name)
        if kind not in self._host_sections:
            examples = self.wiring.example_inputs(kind, *EXAMPLE_SHAPE)
            self._host_sections[kind] = HostSection(self.blank_section(kind, FEW_TOKENS), examples, self.kv_bits)
        return self._host_sections[kind]

    def _recover_graph(self, name: str) -> StoredGraph:
        if name not in self._recovered:
            layer, stored = self.decoder.section(name), self.section(name)
            layer.use_r3(R3_WEIGHT in stored.weights)
            traced, examples = (
                record_layer(self.wiring, name, layer),
                self.wiring.example_inputs(name, *EXAMPLE_SHAPE),
            )
            graph = recover_graph(traced, examples, stored.encodings, stored.constants)
            if graph is None:
                raise InputError(
                    f"The encodings of {name} in {self.path} were measured on other ops than the installed "
                    "transformers has. Install the version that the bundle's manifest names, or export again."
                )
            self._recovered[name] = graph
        return self._recovered[name]

    def _ops(self, name: str) -> Hashable:
        header = self.header.sections[name]
        return header.graph or (self.decoder.kinds[name], R3_WEIGHT in header.bits)
