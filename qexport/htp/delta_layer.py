"""The template of a layer with a delta rule. ExecuTorch knows no such op, so the layer is captured around it."""

from typing import Any

import torch
from torch import Tensor, fx

from qexport.htp.capture import capture
from qexport.htp.template import Op, Template
from qexport.models.delta_rule import DELTA_RULE, MIXED
from qexport.models.wiring import stored_name

DELTA_RULE_OP = "DeltaRule"  # which the emitter replaces


def around_delta_rule(name: str, layer: fx.GraphModule, inputs: tuple[Tensor, ...], kv_bits: int) -> Template:
    """The template has the layer's first two outputs, and ignores its matrix. The op is named after its rates."""
    hidden, history, matrix = inputs
    mixed = torch.zeros(1, matrix.shape[1], hidden.shape[1], matrix.shape[3])
    rates = _cut(layer)
    template = capture(name, layer, (hidden, history, mixed), kv_bits)
    result, operands = template.inputs.pop(), template.outputs[2:]
    assert result
    later, before, after = {result}, list[Op](), list[Op]()
    for op in template.ops:
        follows = bool(later.intersection(op.inputs))
        (after if follows else before).append(op)
        later.update(op.outputs if follows else ())
    ops = [*before, Op(name=rates, type=DELTA_RULE_OP, inputs=operands, outputs=[result]), *after]
    wires = {"inputs": [*template.inputs, None], "outputs": template.outputs[:2]}
    return template.model_copy(update={"ops": ops, "encodings": [*template.encodings, rates], **wires})


def _cut(layer: fx.GraphModule) -> str:
    """Its operands become the last outputs, and its result an input in the matrix's place. Returns the rates' name."""
    graph = layer.graph
    (op,) = graph.find_nodes(op="call_function", target=DELTA_RULE)
    *operands, rates, matrix = op.args
    with graph.inserting_after(matrix):
        mixed = graph.placeholder(MIXED)
    next(user for user in op.users if user.args[1] == 0).replace_all_uses_with(mixed)
    results: Any = graph.output_node().args[0]
    graph.output_node().args = ((*results[:2], *operands),)
    graph.eliminate_dead_code()
    graph.erase_node(matrix)
    layer.recompile()
    return stored_name(rates.target)
