"""In a call of one token, a short convolution is one product and one sum.

The HTP pads each row to a whole tile, so a product for each tap takes it several times as long.
"""

from qexport.htp.template import Insertion, Op, Parameter, Template, integers

KEEP_AXIS = Parameter(name="keep_dims", dtype="QNN_DATATYPE_BOOL_8", numpy_dtype="bool", dims=None, data=[True])


def with_taps_together(layer: Template) -> Template:
    layer = layer.model_copy(deep=True)
    for total in [op for op in layer.ops if op.type == "ElementWiseAdd"]:
        products = _terms(total, layer)
        # QNN stores rows in pairs, and fills an odd one's partner with whatever its memory held.
        if len(products) % 2 == 0 and (rows := _convolved_rows(products, layer)):
            _sum_at_once(rows, products, total, layer)
    layer.drop_unused_ops()
    return layer


def _terms(op: Op | None, layer: Template) -> list[Op | None]:
    if op is None or op.type != "ElementWiseAdd":
        return [op]
    return [term for key in op.inputs for term in _terms(layer.producer(key), layer)]


def _convolved_rows(products: list[Op | None], layer: Template) -> str | None:
    """The tensor [1, taps, width] whose rows these multiply in turn, each by a constant."""
    sources = set()
    for row, product in enumerate(products):
        if not product or product.type != "ElementWiseMultiply" or not _is_constant(product.inputs[1], layer):
            return None
        cut = layer.producer(product.inputs[0])
        if not cut or cut.type != "StridedSlice":
            return None
        width = layer.tensors[cut.inputs[0]].dims[-1]
        if cut.parameter("ranges") != [[0, 1, 1], [row, row + 1, 1], [0, width, 1]]:
            return None
        sources.add(cut.inputs[0])
    source, *others = sources
    return source if not others and layer.tensors[source].dims[1] == len(products) else None


def _is_constant(key: str, layer: Template) -> bool:
    op = layer.producer(key)
    return layer.tensors[op.inputs[0] if op and op.type == "Reshape" else key].kind == "constant"


def _sum_at_once(rows: str, products: list[Op | None], total: Op, layer: Template) -> None:
    new, dims = Insertion(layer), layer.tensors[rows].dims
    taps, results = zip(*((op.inputs[1], op.outputs[0]) for op in products if op), strict=True)
    any_tap, any_result = _covering(taps, layer), _covering(results, layer)
    joined = new.join([new.add("Convert", [tap], any_tap, [1, 1, dims[2]]) for tap in taps], 1)
    weighted = new.add("ElementWiseMultiply", [rows, joined], any_result, dims)
    new.put_before(total)
    total.type, total.inputs, total.parameters = "ReduceSum", [weighted], [integers("axes", [1]), KEEP_AXIS]


def _covering(keys: tuple[str, ...], layer: Template) -> str:
    return layer.add_tensor(keys[0], kind="activation", also_covers=[layer.tensors[key].encoding for key in keys[1:]])
