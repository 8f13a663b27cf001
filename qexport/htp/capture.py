"""Runs one section through PT2E and ExecuTorch's passes and op builders, and records the result as a template.

The passes rename and copy nodes freely, but they keep each tensor's scale. So every encoding gets a
marker for a scale, by which its tensors are recognised afterwards.
"""

import collections
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import executorch.backends.qualcomm.python.PyQnnManagerAdaptor as adaptor
import numpy as np
import torch
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.builders.node_visitor import dq_ops
from executorch.backends.qualcomm.builders.node_visitor_manager import get_node_visitors
from executorch.backends.qualcomm.partition.utils import get_skip_decomp_table
from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS, QCOM_QUANTIZED_IO
from executorch.exir import EdgeCompileConfig, to_edge
from torch import Tensor, fx
from torch.export import ExportedProgram

from qexport.errors import QexportError
from qexport.host.cache import Entry, digest
from qexport.host.versions import compiler_identity
from qexport.htp.rewrites import with_plain_table
from qexport.htp.template import Op, Parameter, Template, TensorSpec
from qexport.quantized.encodings import Encoding
from qexport.quantized.prepared import PreparedSection, trace

# Far enough apart that no pass takes two markers for one scale.
MARKER_STEP = 2.0**-10


def capture(name: str, section: fx.GraphModule, inputs: tuple[Tensor, ...], kv_bits: int) -> Template:
    """Cached by the ops and shapes, so fine-tunes, chips and weight formats all share a template."""
    shapes = [list(tensor.shape) for tensor in (*inputs, *section.state_dict().values())]
    entry = Entry("template", digest(compiler_identity(), section.code, shapes, kv_bits))
    return entry.remember(Template, lambda: _capture(name, PreparedSection(trace(section, inputs), kv_bits), inputs))


def _capture(name: str, prepared: PreparedSection, inputs: tuple[Tensor, ...]) -> Template:
    names = [*prepared.origins, *prepared.weights]
    markers = {name: (index + 1) * MARKER_STEP for index, name in enumerate(names)}
    graph = prepared.converted({name: Encoding(markers[name], 1) for name in prepared.origins})
    for weight, attribute in prepared.weights.items():
        shape = prepared.read(weight).shape
        freeze_weight(graph, attribute, torch.zeros(shape, dtype=torch.int8), torch.full(shape[:1], markers[weight]))
    program = _run_passes(torch.export.export(graph, inputs, strict=False))
    template = _Recorder(prepared, names).record(name, program)
    # Before 2.48 QNN cannot gather from a table with a scale for each row, and ExecuTorch converts after the gather.
    gathers_first = template.ops[0].type == "Gather" and bool(prepared.weights)
    return with_plain_table(template) if gathers_first else template


def freeze_weight(graph: fx.GraphModule, attribute: str, codes: Tensor, scales: Tensor, bits: int = 8) -> None:
    """Replace a float weight by integer codes and a per-channel dequantize op."""
    (weight,) = graph.graph.find_nodes(op="get_attr", target=attribute)
    parts = {"codes": codes, "scales": scales, "zeros": torch.zeros(len(scales), dtype=torch.int64)}
    with graph.graph.inserting_before(weight):
        for part, value in parts.items():
            graph.register_buffer(f"{weight.name}_{part}", value)
        arguments = [graph.graph.get_attr(f"{weight.name}_{part}") for part in parts]
        limits = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        dequantize = torch.ops.quantized_decomposed.dequantize_per_channel.default
        weight.replace_all_uses_with(graph.graph.call_function(dequantize, (*arguments, 0, *limits, codes.dtype)))
    graph.graph.erase_node(weight)
    owner, _, leaf = attribute.rpartition(".")
    delattr(graph.get_submodule(owner), leaf)
    graph.recompile()


def _run_passes(program: ExportedProgram) -> ExportedProgram:
    """The passes of `to_edge_transform_and_lower_to_qnn`, without its partitioner: nothing may stay on the CPU."""
    passes = get_qnn_pass_manager_cls()()
    program = passes.transform_for_export_pipeline(program)
    config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=get_skip_decomp_table())
    program = to_edge(program, compile_config=config).exported_program()
    program = passes.transform_for_to_edge_pipeline(program)
    for node in program.graph.nodes:  # moves, and the parts of a decomposed op, keep their input's encoding
        if node.op == "call_function" and node.all_input_nodes and node.target not in dq_ops:
            inherited = node.all_input_nodes[0].meta.get(QCOM_QUANT_ATTRS)
            if inherited and not node.meta.get(QCOM_QUANT_ATTRS):
                node.meta[QCOM_QUANT_ATTRS] = inherited
    for node in _arguments(program) + _results(program):
        node.meta[QCOM_QUANTIZED_IO] = True
    passes.transform_for_preprocess_pipeline(program)
    return program


def _arguments(program: ExportedProgram) -> list[fx.Node]:
    user_inputs = program.graph_signature.user_inputs
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in user_inputs]


def _results(program: ExportedProgram) -> list[fx.Node]:
    results: Any = program.graph.output_node().args[0]
    return list(results)


class _RecordedOp:
    """Takes the calls that op builders make on a PyQnnOpWrapper."""

    def __init__(self, name: str, package: str, op_type: str) -> None:
        self.op = Op(name=name, package=package, type=op_type)

    def AddInputTensors(self, tensors: list[str]) -> None:
        self.op.inputs = list(tensors)

    def AddOutputTensors(self, tensors: list[str]) -> None:
        self.op.outputs = list(tensors)

    def AddTensorParam(self, name: str, dtype: Any, rank: int, dims: list[int] | None, data: Any, copy: bool) -> None:
        array = np.asarray(data)
        self.op.parameters.append(
            Parameter(name=name, dtype=dtype.name, numpy_dtype=array.dtype.name, dims=dims, data=array.tolist())
        )

    def AddScalarParam(self, name: str, dtype: Any, value: dict[str, Any]) -> None:
        self.AddTensorParam(name, dtype, 0, None, value["data"], True)


class _Recorder:
    def __init__(self, prepared: PreparedSection, names: list[str]) -> None:
        self.prepared, self.names = prepared, names
        self.tensors: dict[str, TensorSpec] = {}

    def record(self, section: str, program: ExportedProgram) -> Template:
        builders = get_node_visitors(program)
        built: dict[str, dict[int, str]] = collections.defaultdict(dict)
        ops = []
        with self._listening():
            for node in program.graph.nodes:
                if node.op != "call_function":
                    continue
                op = node.target.__name__
                if op not in builders:
                    raise QexportError(
                        f"QNN has no op for {op}, which {section} uses, and qexport never falls back to the CPU. "
                        "Use a model of a family that `qexport models` lists."
                    )
                result = builders[op].define_node(node, built) or []
                ops += [recorded.op for recorded in (result if isinstance(result, list) else [result])]
        return Template(
            tensors=self.tensors,
            ops=ops,
            inputs=[built[node.name].get(0) for node in _arguments(program)],
            outputs=[built[node.name][0] for node in _results(program)],
            encodings=sorted(self.prepared.encoding_names),
        )

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """The builders create QNN's wrappers directly, and those cannot be read back or copied."""
        originals = adaptor.TensorWrapper, adaptor.PyQnnOpWrapper
        adaptor.TensorWrapper, adaptor.PyQnnOpWrapper = self._tensor, _RecordedOp
        try:
            yield
        finally:
            adaptor.TensorWrapper, adaptor.PyQnnOpWrapper = originals

    def _tensor(
        self, name: str, role: Any, dtype: Any, scheme: Any, config: dict[str, Any], rank: int, *rest: Any
    ) -> str:
        dims, _, data, is_static = rest
        spec = TensorSpec(dtype=dtype.name, dims=list(dims))
        if "scale_offset" in config:
            spec.kind, spec.stored_as = "weight", self._marked(config["scale_offset"][0]["scale"])
        elif config:
            spec.encoding = self._marked(config["scale"])
        if is_static and spec.kind != "weight":
            constants = [key for key, shared in self.prepared.constant_encodings.items() if shared == spec.encoding]
            if constants:
                spec.kind, (spec.stored_as,) = "constant", constants
            else:
                spec.kind, spec.data, spec.numpy_dtype = "literal", data.flatten().tolist(), data.dtype.name
        # The runtime gives meaning to words such as "input_" in a name, so none of the builders' names is kept.
        key = f"t{len(self.tensors)}"
        self.tensors[key] = spec
        return key

    def _marked(self, scale: float) -> str:
        return marked_name(scale, self.names)


def marked_name(scale: float, names: list[str]) -> str:
    number = round(scale / MARKER_STEP)
    if not 1 <= number <= len(names) or not math.isclose(scale, number * MARKER_STEP, rel_tol=1e-6):
        raise QexportError(
            f"ExecuTorch's passes gave a tensor the scale {scale:g}, which calibration knows nothing of. "
            "Use a model of a family that `qexport models` lists."
        )
    return names[number - 1]
