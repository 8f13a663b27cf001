"""RoPE as QNN's own op in place of seven.

In the cycle simulation of SmolLM2-135M, it takes 4% off both of the default's calls. With 4 bits per channel
throughout, prefill gains as much, but a decode step takes 8% longer.
"""

import functools

from qexport.host import sdk
from qexport.htp.template import Insertion, Op, Template

NATIVE_ROPE_FROM = [2, 51]  # the oldest QNN that it was checked with


def with_native_rope(layer: Template) -> Template:
    if [*map(int, sdk.qnn_version().split("."))] < NATIVE_ROPE_FROM:
        return layer
    layer = layer.model_copy(deep=True)
    new = Insertion(layer)

    @functools.cache
    def once_for_each_pair(angles: str) -> str:
        *_, tokens, size = layer.tensors[angles].dims
        return new.add("Reshape", [new.slice(angles, 3, 0, size // 2)], angles, [1, tokens, size // 2])

    for op in list(layer.ops):
        if operands := _rope_operands(op, layer):
            op.type, op.inputs = "RotaryEmbedding", [operands[0], *map(once_for_each_pair, operands[1:])]
            new.put_before(op)
    layer.drop_unused_ops()
    return layer


def _rope_operands(op: Op, layer: Template) -> list[str] | None:
    """The head, the cosines and the sines, if the op ends `head * cos + join(-second half, first half) * sin`."""

    def inputs_of(kind: str, key: str) -> list[str]:
        producer = layer.producer(key)
        return producer.inputs if producer and producer.type == kind else []

    def is_part(key: str, whole: str, start: int, stop: int) -> bool:
        producer = layer.producer(key)
        is_slice = producer and (producer.type, producer.inputs) == ("StridedSlice", [whole])
        return bool(producer and is_slice and producer.parameter("ranges")[3] == [start, stop, 1])

    match [inputs_of("ElementWiseMultiply", key) for key in op.inputs if op.type == "ElementWiseAdd"]:
        case [[head, cos], [turned, sin]] if len(halves := inputs_of("Concat", turned)) == 2:
            *_, tokens, size = layer.tensors[head].dims
            is_one_head = all(layer.tensors[key].dims == [1, 1, tokens, size] for key in (head, cos, sin))
            second = [key for key in inputs_of("ElementWiseNeg", halves[0]) if is_one_head]
            if second and is_part(second[0], head, size // 2, size) and is_part(halves[1], head, 0, size // 2):
                return [head, cos, sin]
    return None
