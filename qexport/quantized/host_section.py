"""A prepared section as the host runs it: for any number of tokens and slots, and with any section's weights."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from qexport.host.matmul import matmul
from qexport.models.delta_rule import DELTA_RULE, MIXED, recurrence
from qexport.quantized.encodings import Encoding
from qexport.quantized.prepared import CACHE, PreparedSection, require_same_encodings

# A constant; or for a weight, the function that multiplies by it or looks its rows up.
Operand = Tensor | Callable[[Tensor], Tensor]
Operands = Mapping[str, Any]
Rounding = Callable[[str, Tensor, Encoding], Tensor]
# The HTP's softmax rounds down. Attention that is spread over 1,024 slots so loses 0.7% of its weight.
ROUNDED_DOWN = "softmax."
NEW_ROWS = "new rows {}"  # of a layer's nth store, as the layer itself reads them


def snapped(name: str, values: Tensor, encoding: Encoding) -> Tensor:
    return encoding.snap_down(values) if name.startswith(ROUNDED_DOWN) else encoding.snap(values)


class HostSection(PreparedSection):
    """It hands each newly encoded tensor to a callback. It keeps no state, so threads can share it."""

    def __init__(self, section: fx.GraphModule, inputs: tuple[Tensor, ...], kv_bits: int) -> None:
        # Tracing a stored graph again, to learn its shapes, would fix its number of tokens.
        FakeTensorProp(section, FakeTensorMode(allow_non_fake_inputs=True)).propagate(*inputs)
        super().__init__(section, kv_bits)
        graph, self._own = self.graph.graph, self.encoding_names
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            visit = graph.placeholder("visit")
        with graph.inserting_after(visit):
            operands = graph.placeholder("operands")
        for node in graph.find_nodes(op="call_module"):
            name = self.graph.get_submodule(node.target).name
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_method("__call__", (visit, name, node.args[0])))
            graph.erase_node(node)
        results: Any = graph.output_node().args[0]
        for index, node in enumerate(results[1:] if self.origins.keys() & CACHE else ()):
            with graph.inserting_after(node):
                read = graph.call_method("__call__", (visit, NEW_ROWS.format(index), node))
            for user in set(node.users) - {read, graph.output_node()}:
                user.replace_input_with(node, read)
        names = {attribute: name for name, attribute in (self.weights | self.constants).items()}
        for node in list(graph.nodes):
            if node.op == "get_attr" and node.target in names:
                with graph.inserting_before(node.next if node.next.op != "placeholder" else operands.next):
                    node.replace_all_uses_with(graph.call_function(operator.getitem, (operands, names[node.target])))
                graph.erase_node(node)
            elif node.target is torch.ops.aten.conv2d.default:
                node.target = _pointwise
            elif node.target is DELTA_RULE:
                node.target, node.args = _mix, (operands, *node.args)
            elif node.target is torch.ops.aten.matmul.default:
                node.target = matmul
            elif node.target is torch.ops.aten.embedding.default and self.weights:
                node.target = operator.call
        graph.set_codegen(fx.CodeGen())
        self.graph.recompile()

    def run(
        self, inputs: tuple[Tensor, ...], operands: Operands, visit: Callable[[str, Tensor], Tensor]
    ) -> tuple[Tensor, ...]:
        return self.graph.forward(*inputs, visit, operands)

    def simulate(
        self,
        inputs: tuple[Tensor, ...],
        operands: Operands,
        encodings: Mapping[str, Encoding],
        rounding: Rounding = snapped,
        new_rows: Sequence[Tensor] = (),
    ) -> tuple[Tensor, ...]:
        """Run as the HTP does. Inputs that another section made are on its grid already, and have no encoding here.

        With `new_rows`, a layer returns its own new keys and values, but attends to those.
        """
        own, given = self._own, {NEW_ROWS.format(index): rows for index, rows in enumerate(new_rows)}
        require_same_encodings(own, encodings)

        def visit(name: str, values: Tensor) -> Tensor:
            return rounding(name, values, encodings[name]) if name in own else given.get(name, values)

        return self.run(inputs, operands, visit)


def _mix(operands: Operands, *inputs: Tensor) -> Any:
    """In float, unless the operands say how."""
    return operands.get(MIXED, recurrence)(*inputs)


def _pointwise(image: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    """A 1x1 convolution as one matrix product, which spares the host two copies."""
    return multiply(image.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
