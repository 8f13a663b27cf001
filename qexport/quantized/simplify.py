"""Brings a traced graph into the form in which each node is one HTP op with encoded operands."""

import torch
from torch import Tensor, fx

aten = torch.ops.aten
CHECKS = (aten._assert_tensor_metadata.default, aten._assert_scalar.default)
CONVERSIONS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device)
# In a traced graph, whatever follows an op in place reads that op's result, so it may as well be a new tensor.
NOT_IN_PLACE = {aten.mul_.Tensor: aten.mul.Tensor, aten.add_.Tensor: aten.add.Tensor}
# Ops that may have a number for their second operand, and the form that takes a tensor there.
WITH_TENSOR = {aten.pow.Tensor_Scalar: aten.pow.Tensor_Tensor} | {
    form: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div) for form in (op.Tensor, op.Scalar)
}


def simplify(module: fx.GraphModule) -> fx.GraphModule:
    """Drop checks and conversions that do nothing, and write out SiLU, which the HTP lacks."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target in CHECKS:
            graph.erase_node(node)
        elif node.target in CONVERSIONS and node.meta["val"].dtype == node.args[0].meta["val"].dtype:
            node.replace_all_uses_with(node.args[0])
        elif node.target in NOT_IN_PLACE:
            node.target = NOT_IN_PLACE[node.target]
        elif node.target == aten.silu.default:
            with graph.inserting_before(node):
                gate = graph.call_function(aten.sigmoid.default, node.args)
            gate.meta = dict(node.meta)
            node.target, node.args = aten.mul.Tensor, (*node.args, gate)
    graph.eliminate_dead_code()
    module.recompile()
    return module


def lift_numbers(module: fx.GraphModule) -> fx.GraphModule:
    """Turn numbers into constant tensors, so that they get an encoding like any other operand."""
    operands = [
        (node, index)
        for node in module.graph.nodes
        if node.target in WITH_TENSOR
        for index, operand in enumerate(node.args)
        if isinstance(operand, int | float)
    ]
    for count, (node, index) in enumerate(operands):
        result: Tensor = node.meta["val"]
        name, value = f"_number_{count}", torch.tensor(node.args[index], dtype=result.dtype)
        module.register_buffer(name, value)
        with module.graph.inserting_before(node):
            constant = module.graph.get_attr(name)
        constant.meta["val"] = node.meta["val"].fake_mode.from_tensor(value)
        node.update_arg(index, constant)
        node.target = WITH_TENSOR.get(node.target, node.target)
    module.recompile()
    return module
