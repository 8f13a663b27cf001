"""Turns what earlier releases stored into the newest format. No other module knows an older one.

Format 1 of `quantized.safetensors` has the same tensors. Its header lacks the sections' description and some or all of
their ops, which came from transformers when the file was read. Its bundles keep no templates.
"""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig

from qexport.bundle.manifest import TEMPLATES, Manifest
from qexport.errors import InputError
from qexport.htp.template import Templates
from qexport.models.first_token_scale import FirstTokenScale
from qexport.models.sections import Decoder
from qexport.quantize.multipliers import raise_faint_rows
from qexport.quantized.graph import EXAMPLE_SHAPE, FEW_TOKENS, StoredGraph
from qexport.quantized.model import (
    FORMAT_VERSION,
    R3_WEIGHT,
    Header,
    Matrix,
    QuantizedModel,
    SectionHeader,
    stored_header,
    write_model,
)
from qexport.quantized.prepared import PreparedSection, trace

NEUTRAL_OPERAND = {"aten.mul.Tensor": 1, "aten.div.Tensor": 1, "aten.add.Tensor": 0, "aten.sub.Tensor": 0}
PASSES_OF_REVISION_2 = 3


def is_newest(path: Path) -> bool:
    with stored_header(path) as content:
        return bool(content["format_version"] >= FORMAT_VERSION)


def open_model(path: Path) -> QuantizedModel:
    """Of any release. It may trace, so the worker calls it in a fork."""
    with stored_header(path) as content:
        header = _from_format_1(content, path) if content["format_version"] == 1 else None
    return QuantizedModel(path, header)


def write_newest(older: Path, path: Path) -> None:
    """Format 1 may hold rows that are too faint for the HTP, which a file for another chip must not have."""
    model, tensors = open_model(older), dict[str, Tensor]()
    for name in model.wiring.sections:
        section = model.section(name)
        raise_faint_rows(section, model.host_section(name).matmuls, model.input_encodings(name))
        tensors |= section.tensors(name)
    write_model(model.header, tensors, path)


def templates_in(folder: Path, manifest: Manifest, model: QuantizedModel) -> Templates:
    """Those that the bundle's file was emitted from. The first release had no passes."""
    if TEMPLATES in manifest.files:
        return Templates.model_validate_json((folder / TEMPLATES).read_bytes())
    from qexport.htp.passes import PASSES, templates_of  # a host without ExecuTorch still opens the model

    passes = PASSES[:PASSES_OF_REVISION_2] if manifest.settings.graph_revision == 2 else ()
    return Templates.joined(templates_of(model, method, passes) for method in manifest.settings.file_methods)


def _from_format_1(old: dict[str, Any], path: Path) -> Header:
    sink = old.get("sink") and FirstTokenScale(**old["sink"])
    decoder = Decoder.without_weights(AutoConfig.for_model(**old["config"]), old["context"], sink)
    stored = {key: StoredGraph(**graph) for key, graph in old.get("graphs", {}).items()}
    traced: dict[object, StoredGraph] = {}
    sections, graphs = {}, {}
    with safe_open(path, "pt") as file:
        for name, described in decoder.wiring.sections.items():
            own = old["stages"][name]
            kind = decoder.kinds[name], R3_WEIGHT in own["bits"]
            if not own.get("graph") and kind not in traced:
                constants = {key: file.get_tensor(f"{name}/{key}") for key in own["constants"]}
                traced[kind] = _recovered_graph(decoder, name, own, constants, path)
            graph = stored[own["graph"]] if own.get("graph") else traced[kind]
            graphs[graph.key] = graph
            projections = {key: _matrix(file, f"{name}/{key}", bits) for key, bits in own["bits"].items()}
            sections[name] = SectionHeader(**own | dict(described) | {"graph": graph.key, "projections": projections})
    return Header(
        config=old["config"],
        context=old["context"],
        window=decoder.window,
        kv_bits=old["kv_bits"],
        sections=sections,
        graphs=graphs,
        first_token_scale=old.get("sink"),
    )


def _matrix(file: Any, name: str, bits: int) -> Matrix:
    rows, columns = file.get_slice(f"{name}/codes").get_shape()
    columns *= 2 if bits == 4 else 1
    blocks = file.get_slice(steps).get_shape()[1] if (steps := f"{name}/block_steps") in file.keys() else 0  # noqa: SIM118
    return Matrix(rows=rows, columns=columns, bits=bits, block=columns // blocks if blocks else None)


def _recovered_graph(
    decoder: Decoder, name: str, stored: dict[str, Any], constants: Mapping[str, Tensor], path: Path
) -> StoredGraph:
    """The ops that the encodings were measured on, from the installed transformers.

    When transformers gives a layer a new setting, its default leaves the model as it was: a factor of one, say.
    """
    section, wiring = decoder.section(name, slice(FEW_TOKENS)), decoder.wiring
    if R3_WEIGHT in stored["bits"]:
        section.use_r3(True)
    traced, examples = StoredGraph.record(section, wiring, name), wiring.example_inputs(name, *EXAMPLE_SHAPE)
    if name not in wiring.layers:  # qexport's own code
        return traced
    for graph in (traced, _without_neutral_ops(traced)):
        if _fits(graph, examples, stored["encodings"], constants):
            return graph
    raise InputError(
        f"The encodings of {name} in {path} were measured on other ops than the installed transformers has. "
        "Install the version that the bundle's manifest names, or export again."
    )


def _fits(
    graph: StoredGraph, examples: tuple[Tensor, ...], encodings: Collection[str], constants: Mapping[str, Tensor]
) -> bool:
    prepared = PreparedSection(trace(graph.module(), examples), kv_bits=16)
    if prepared.encoding_names != set(encodings) or set(prepared.constants) != set(constants):
        return False
    numbers = (name for name, attribute in prepared.constants.items() if attribute not in graph.tensors)
    return all(torch.allclose(prepared.read(name), constants[name]) for name in numbers)


def _without_neutral_ops(graph: StoredGraph) -> StoredGraph:
    calls = [
        call.model_copy(update={"op": "aten.alias.default", "args": call.args[:1]})
        if call.args[1:] == [NEUTRAL_OPERAND.get(call.op, math.nan)]
        else call
        for call in graph.calls
    ]
    return graph.model_copy(update={"calls": calls})
