"""One section, traced and prepared by PT2E, with a stable name for every encoding.

ExecuTorch's stock annotation lets calibration decide which tensors share an encoding, so two layers could
lower to different ops. Here the graph's structure alone decides. The same names then hold for every layer
of a kind and for every call length, and one prepared graph calibrates, simulates and lowers them all.
"""

import collections
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor, fx, nn
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from qexport.errors import GateError
from qexport.models.delta_rule import MIXED
from qexport.models.wiring import HISTORY, KEYS, VALUES, stored_name
from qexport.quantized.encodings import Encoding
from qexport.quantized.simplify import lift_numbers, simplify

# Ops that only move values: their output shares the encoding of their inputs.
MOVES = {
    *("alias", "clone", "contiguous", "to", "embedding", "expand", "repeat_interleave", "permute", "transpose"),
    *("flatten", "reshape", "squeeze", "unsqueeze", "view"),
    *("cat", "stack", "chunk", "getitem", "narrow", "select", "slice", "split", "split_with_sizes"),
}
OUTPUT = "output"
CACHE = (KEYS, VALUES, HISTORY)


@dataclass(frozen=True)
class Origin:
    """What produces the values of an encoding."""

    op: str  # an ATen op's name, or "input", "constant", "cache" or "masked"
    scores: str | None = None  # for "masked": the encoding of the attention scores before the mask
    feeds_gelu: bool = False  # and nothing else


class MatMul(NamedTuple):
    """A convolution or matrix product, by the names of its encodings. A convolution's second is its weight's name."""

    first: str
    second: str
    output: str


class Tap(ObserverBase):
    """PT2E's observer for one named encoding."""

    def __init__(self, name: str, dtype: torch.dtype, quant_min: int, quant_max: int, **kwargs: Any) -> None:
        super().__init__(dtype=dtype)
        self.name, self.quant_min, self.quant_max = name, quant_min, quant_max
        self.qscheme = torch.per_tensor_affine
        self.encoding = Encoding(1.0, 0)

    def forward(self, values: Tensor) -> Tensor:
        return values

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return torch.tensor([self.encoding.scale]), torch.tensor([self.encoding.zero_point])


def _op(node: fx.Node) -> str:
    if node.op != "call_function":
        return {"placeholder": "input", "get_attr": "constant"}.get(node.op, node.op)
    return getattr(node.target, "__name__", "").split(".")[0]


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(first := value[0] if isinstance(value, list | tuple) else value, Tensor) and (
        first.is_floating_point()
    )


def _is_weight(node: fx.Node) -> bool:
    """Whether a constant is a matrix with encodings of its own for each row."""
    return node.op == "get_attr" and (node.target == "table" or any(_op(user) == "conv2d" for user in node.users))


def _attended(nodes: list[fx.Node]) -> dict[fx.Node, str]:
    """The keys and values of a layer without a cache. As second operands of products, they are encoded as one."""
    found = {}
    for product in (node for node in nodes if _op(node) == "matmul"):
        first, operand = product.all_input_nodes
        while _op(operand) == "slice":
            operand = operand.all_input_nodes[0]
        found[operand] = VALUES if _op(first) == "softmax" else KEYS
    return found


def _stored_name(node: fx.Node) -> str:
    return stored_name(str(node.target))


class _Annotator(Quantizer):
    """Annotations for the HTP that follow from the graph's structure."""

    def __init__(self, kv_bits: int, tap_moves: bool) -> None:
        super().__init__()
        self.kv_bits, self.tap_moves = kv_bits, tap_moves
        self.origins: dict[str, Origin] = {}
        self.weights: dict[str, str] = {}  # stored name -> attribute of the graph
        self.constants: dict[str, str] = {}
        self.matmuls: list[MatMul] = []
        self.constant_encodings: dict[str, str] = {}

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        return lift_numbers(simplify(model))

    def validate(self, model: fx.GraphModule) -> None:
        """QNN itself validates each op when it is compiled."""

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        results: Any = model.graph.output_node().args[0]
        states = [node.name for node in model.graph.find_nodes(op="placeholder") if node.name in CACHE]
        new_cache = dict(zip(results[1:], states, strict=False))  # a layer that shares a cache adds nothing to it
        nodes = [node for node in model.graph.nodes if node.op != "output" and _is_float(node)]
        new_cache = new_cache if states else _attended(nodes)
        self.weights = {_stored_name(node): str(node.target) for node in nodes if _is_weight(node)}
        nodes = [node for node in nodes if not _is_weight(node)]
        own_names = self._own_names(nodes)
        names = self._shared_names(nodes, own_names | new_cache, results[0])

        for node in nodes:
            name = names[node]
            if name not in self.origins:
                self.origins[name] = self._origin(node, names)
            if node.op == "get_attr":
                self.constants[own_names[node]] = str(node.target)
                self.constant_encodings[own_names[node]] = name
            if _op(node) in ("conv2d", "matmul"):
                first, second = node.all_input_nodes
                self.matmuls.append(MatMul(names[first], names.get(second) or _stored_name(second), name))
            moves = _op(node) in MOVES - {"embedding"} and not new_cache.keys() & {node, *node.users}
            tapped = isinstance(node.meta["val"], Tensor) and (self.tap_moves or not moves)
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(
                # New keys and values are converted to the cache's encoding on their way into their last transpose.
                input_qspec_map={node.args[0]: self._spec(name)} if node in new_cache else {},
                output_qspec=self._spec(name) if tapped else None,
                allow_implicit_sharing=False,
                _annotated=True,
            )
        return model

    def _own_names(self, nodes: list[fx.Node]) -> dict[fx.Node, str]:
        """Names that do not depend on the call's length: moves, which do, are not counted."""
        counts: collections.Counter[str] = collections.Counter()
        names = {}
        for node in nodes:
            op = _op(node)
            if op == "input":
                names[node] = node.name
            elif op == "delta_rule":
                names[node] = MIXED
            elif op == "constant" and not str(node.target).startswith("_"):
                names[node] = _stored_name(node)
            elif op in ("conv2d", "embedding") and (weights := list(filter(_is_weight, node.all_input_nodes))):
                names[node] = f"{_stored_name(weights[0])}.out"
            elif op not in MOVES:
                names[node] = f"{op}.{counts[op]}"
                counts[op] += 1
        return names

    def _shared_names(self, nodes: list[fx.Node], own: dict[fx.Node, str], result: fx.Node) -> dict[fx.Node, str]:
        """Each node's encoding: the first name in the group of tensors that moves connect it to."""
        groups = DisjointSet(nodes)
        for node in nodes:
            if node not in own:
                for source in filter(_is_float, node.all_input_nodes):
                    groups.merge(node, source)
        by_group = {groups[result]: OUTPUT}
        for node, name in own.items():
            by_group.setdefault(groups[node], name)
        return {node: by_group[groups[node]] for node in nodes}

    def _origin(self, node: fx.Node, names: dict[fx.Node, str]) -> Origin:
        if names[node] in CACHE:
            return Origin("cache")
        if names[node] == MIXED:  # on the op's own grid, whatever calibration sees
            return Origin("input")
        if _op(node) == "add" and any(_op(user) == "softmax" for user in node.users):
            return Origin("masked", scores=names[node.all_input_nodes[0]])
        views = {other for other, name in names.items() if name == names[node]}
        readers = {_op(user) for view in views for user in view.users if user not in views}
        return Origin(_op(node), feeds_gelu=readers == {"gelu"})

    def _spec(self, name: str) -> QuantizationSpec:
        bits = self.kv_bits if name in (KEYS, VALUES) else 16
        return QuantizationSpec(
            dtype=torch.uint8 if bits == 8 else torch.int32,  # PT2E has no uint16
            quant_min=0,
            quant_max=2**bits - 1,
            qscheme=torch.per_tensor_affine,
            observer_or_fake_quant_ctr=Tap.with_args(name=name),
        )


def trace(section: nn.Module, inputs: tuple[Tensor, ...]) -> fx.GraphModule:
    return torch.export.export(section, inputs, strict=False).module(check_guards=False)


class PreparedSection:
    """A section's graph for one shape of its inputs.

    A move changes no value, so it gets no observer, which nearly halves the graph. ExecuTorch's ordinary
    lowering needs one on every node: `tap_moves` is for that.
    """

    def __init__(self, traced: fx.GraphModule, kv_bits: int, tap_moves: bool = False) -> None:
        annotator = _Annotator(kv_bits, tap_moves)
        self.graph = prepare_pt2e(traced, annotator)
        self.origins = annotator.origins
        self.matmuls = annotator.matmuls
        self.weights = annotator.weights
        self.constants = annotator.constants
        self.constant_encodings = annotator.constant_encodings

    @property
    def encoding_names(self) -> set[str]:
        """All but the inputs', whose encodings belong to the sections that make them."""
        return {name for name, origin in self.origins.items() if origin.op != "input"}

    def read(self, name: str) -> Tensor:
        return operator.attrgetter((self.weights | self.constants)[name])(self.graph)

    def load(self, values: Mapping[str, Tensor]) -> None:
        """Put another section's weights and constants into the graph."""
        for name, value in values.items():
            owner, _, attribute = (self.weights | self.constants)[name].rpartition(".")
            module = self.graph.get_submodule(owner)
            old = getattr(module, attribute)
            value = value.view(old.shape)
            setattr(module, attribute, nn.Parameter(value, False) if isinstance(old, nn.Parameter) else value)

    def converted(self, encodings: Mapping[str, Encoding]) -> fx.GraphModule:
        """The graph with quantize and dequantize ops on every activation and constant. Weights are left as floats."""
        for tap in self.graph.modules():
            if isinstance(tap, Tap):
                tap.encoding = encodings[tap.name]
        return convert_pt2e(self.graph)


def require_same_encodings(needed: Iterable[str], stored: Iterable[str]) -> None:
    if odd := sorted(set(needed) ^ set(stored)):
        raise GateError(
            f"The quantized model's encodings do not fit its ops: only one of the two has {', '.join(odd[:3])}. "
            "Export the model again."
        )
