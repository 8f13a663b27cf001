"""From templates to a `.pte`: QNN graphs, compiled contexts and the program around them."""

import functools
import itertools
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as adaptor

from qexport.errors import QexportError
from qexport.files.schema import Record
from qexport.host.isolation import release_memory
from qexport.htp.builder import Graph, Weights
from qexport.htp.compile_options import CompileOptions
from qexport.htp.contract import opened_context
from qexport.htp.cycles import watching_compiler
from qexport.htp.interface import Interface
from qexport.htp.program import Context, Edges, write_program
from qexport.htp.qnn_hooks import Function, hook
from qexport.htp.records import CallCost, Compilation
from qexport.htp.specs import compile_specs
from qexport.htp.template import Templates
from qexport.htp.tiles import tile_channels, tiles_of
from qexport.quant_recipes.socs import find_soc
from qexport.quantized.model import QuantizedModel


class Shard(Record):
    """What is known of a compiled context."""

    graphs: dict[str, Edges]
    spill_fill_bytes: int
    compilation: Compilation


def compile_shard(interface: Interface, templates: Templates, options: CompileOptions, index: int, file: Path) -> Shard:
    model, specs, start = interface.model, compile_specs(options), sum(options.shards[:index])
    emitter, weights = interface.emitter, Weights()
    layers = model.wiring.layers[start : start + options.shards[index]]
    graphs = {
        method.name: emitter(signature, templates, weights).emit(layers)
        for method, signature in interface.signatures.items()
    }
    ops, began = sum(len(graph.ops) for graph in graphs.values()), time.monotonic()
    with watching_compiler() as simulated, _tiles(model, options), _freeing(weights, len(graphs)):
        context = compile_context(graphs, specs, options.soc)
    seconds = round(time.monotonic() - began, 1)
    file.write_bytes(context)
    return Shard(
        graphs={name: Edges.of(graph) for name, graph in graphs.items()},
        spill_fill_bytes=_spill_fill_bytes(context, specs) if len(options.shards) > 1 else 0,
        compilation=Compilation(qnn_ops=ops, compiler_seconds=seconds, simulated=simulated),
    )


def link(shards: dict[Path, Shard], interface: Interface, options: CompileOptions, path: Path) -> Compilation:
    """Write the file around the compiled contexts."""
    specs = compile_specs(options, max(shard.spill_fill_bytes for shard in shards.values()))
    write_program([Context(file, shard.graphs) for file, shard in shards.items()], interface, specs, path)
    parts = [shard.compilation for shard in shards.values()]
    return Compilation(
        qnn_ops=sum(part.qnn_ops for part in parts),
        compiler_seconds=round(sum(part.compiler_seconds for part in parts), 1),
        simulated={
            method: functools.reduce(CallCost.plus, (part.simulated[method] for part in parts))
            for method in parts[0].simulated
        },
    )


def _freeing(weights: Weights, graphs: int) -> AbstractContextManager[None]:
    """Lets go of our weights once QNN has finished the last graph. Its peak comes after, as it writes the context."""
    finished = itertools.count(1)

    def finalize_graph(finalize: Function, *arguments: Any) -> int:
        status = finalize(*arguments)
        if next(finished) == graphs:
            weights.clear()
        release_memory()
        return status

    return hook("graphFinalize", finalize_graph)


def _tiles(model: QuantizedModel, options: CompileOptions) -> AbstractContextManager[None]:
    if not options.weight_sharing:
        return nullcontext()
    shapes = {(matrix.rows, matrix.columns) for matrix in model.matrices}
    return tiles_of(tile_channels(shapes, find_soc(options.soc).vtcm_mb))


def compile_context(graphs: dict[str, Graph], specs: list[Any], soc: str) -> bytes:
    manager = adaptor.QnnManager(specs[0].value)
    try:
        if manager.InitBackend().value or manager.InitContext(list(graphs)).value:
            raise QexportError(f"QNN could not start a compilation for {soc}. Run `qexport doctor`.")
        for graph in graphs.values():
            for section, op_type, op in graph.ops:
                if not manager.IsNodeSupportedByBackend([op]):
                    raise QexportError(
                        f"QNN rejects the op {op_type} of {section} on {soc}, and qexport never falls back to the CPU. "
                        "Use `--recipe 16a8w` with the chip's default cache, whose ops every HTP has."
                    )
        release_memory()
        context = manager.Compile(list(graphs), [[op for *_, op in graph.ops] for graph in graphs.values()])
        if not len(context):
            raise QexportError(
                f"QNN's compiler gave up on the graphs for {soc}. "
                "Try a shorter --prefill or --context, or more --shards."
            )
    finally:
        manager.Destroy()
        release_memory()
    return bytes(context)


def _spill_fill_bytes(context: bytes, specs: list[Any]) -> int:
    with opened_context(context, specs[0].value) as manager:
        return int(manager.GetSpillFillBufferSize())
