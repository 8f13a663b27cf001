"""The same quantized model through ExecuTorch's ordinary whole-graph lowering, to compare the fast path with."""

import torch
from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn
from executorch.runtime import Runtime

from qexport.htp.call_shapes import Method
from qexport.htp.capture import freeze_weight
from qexport.htp.specs import compile_specs
from qexport.quantized.prepared import PreparedSection, trace
from qexport.runners.qnn_text_interface import QnnSignature


def freeze_block_weight(graph, attribute, weight, shape):
    """As convert_pt2e leaves a weight with blocks: ExecuTorch's builder then derives the LPBQ scales itself."""
    (node,) = graph.graph.find_nodes(op="get_attr", target=attribute)
    scales = (weight.scales[:, None] * weight.block_steps)[:, :, None, None]
    parts = {"codes": weight.codes.view(shape), "scales": scales, "zeros": torch.zeros(scales.shape, dtype=torch.int8)}
    for part, value in parts.items():
        graph.register_buffer(f"{node.name}_{part}", value)
    with graph.graph.inserting_before(node):
        codes, *grid = (graph.graph.get_attr(f"{node.name}_{part}") for part in parts)
        block = (1, shape[1] // scales.shape[1], 1, 1)
        dequantize = torch.ops.torchao.dequantize_affine.default
        node.replace_all_uses_with(graph.graph.call_function(dequantize, (codes, block, *grid, torch.int8, -8, 7)))
    graph.graph.erase_node(node)
    graph.recompile()


def qdq_section(model, name, tokens, inputs):
    section = model.section(name)
    examples = model.wiring.example_inputs(name, tokens, model.wiring.context - tokens)
    prepared = PreparedSection(trace(model.blank_section(name), examples), model.kv_bits, tap_moves=True)
    prepared.load(section.constants)
    graph = prepared.converted(section.encodings | inputs)
    for key, attribute in prepared.weights.items():
        weight, shape = section.weights[key], prepared.read(key).shape
        if weight.block_steps is None:
            freeze_weight(graph, attribute, weight.codes.view(shape), weight.scales, weight.bits)
        else:
            freeze_block_weight(graph, attribute, weight, shape)
    return graph


class WholeModel(torch.nn.Module):
    def __init__(self, model, tokens):
        super().__init__()
        self.embedding, self.rope = (qdq_section(model, name, tokens, {}) for name in ("embedding", "rope"))
        rope, previous = model.encoding("rope", "output"), "embedding"
        self.sections = torch.nn.ModuleList()
        for name in list(model.wiring.sections)[2:]:
            inputs = {"hidden": model.encoding(previous, "output"), "mask": model.mask, "cos": rope, "sin": rope}
            self.sections.append(qdq_section(model, name, tokens, inputs))
            previous = name

    def forward(self, tokens, mask, positions, *past):
        (hidden,), rope = self.embedding(tokens), self.rope(positions)
        depth, keys, values = len(past) // 2, [], []
        for index, layer in enumerate(self.sections[:-1]):
            hidden, key, value = layer(hidden, mask, *rope, past[index], past[depth + index])
            keys.append(key)
            values.append(value)
        return *self.sections[-1](hidden), *keys, *values


def lower_whole(model, target, tokens):
    """A call for RunnerSession. The file takes and gives floats, which QNN quantizes at its edges."""
    signature = QnnSignature(model, Method("forward", tokens, model.wiring.context), 4)
    ports = signature.inputs
    examples = tuple(port.zeros().float() if port.encoding else port.zeros() for port in ports)
    program = torch.export.export(WholeModel(model, tokens), examples, strict=False)
    buffer = (
        to_edge_transform_and_lower_to_qnn(program, None, compile_specs(target.compile_options)).to_executorch().buffer
    )
    loaded = Runtime.get().load_program(buffer)
    method = loaded.load_method("forward")

    def call(_, wires, keep_alive=(buffer, loaded)):
        inputs = [
            (port.encoding.clip(wires[port.name]) if port.encoding else wires[port.name]).contiguous() for port in ports
        ]
        return {
            port.name: output.clone() for port, output in zip(signature.outputs, method.execute(inputs), strict=True)
        }

    return call
