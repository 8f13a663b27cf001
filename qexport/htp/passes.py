"""From a quantized model's stored ops to the templates that a file is emitted from."""

from collections.abc import Callable, Sequence

from qexport.htp import rewrites
from qexport.htp.call_shapes import Method
from qexport.htp.capture import capture
from qexport.htp.delta_layer import around_delta_rule
from qexport.htp.groups import with_query_groups
from qexport.htp.heads import with_heads_apart
from qexport.htp.native_rope import with_native_rope
from qexport.htp.taps import with_taps_together
from qexport.htp.template import Template, Templates
from qexport.models.wiring import MATRIX
from qexport.quantized.model import TABLE, QuantizedModel

Pass = Callable[[Template], Template]
PASSES = (with_heads_apart, with_query_groups, rewrites.with_flat_norms, with_taps_together, with_native_rope)


def templates_of(model: QuantizedModel, method: Method, passes: Sequence[Pass] | None = None) -> Templates:
    templates: dict[str, Template] = {}
    for name, section in model.header.sections.items():
        if section.graph not in templates:
            template = captured(model, name, method)
            # QNN's compiler takes a table with a scale for each row at 8 bits only.
            plain = [rewrites.with_plain_table] if section.bits.get(TABLE) == 16 else []
            for rewrite in (*plain, *(PASSES if passes is None else passes)):
                template = rewrite(template)
            templates[section.graph] = template
    return Templates(methods={method.name: templates})


def captured(model: QuantizedModel, name: str, method: Method) -> Template:
    wiring = model.wiring
    inputs = wiring.example_inputs(name, method.tokens, method.context - method.tokens)
    if any(state.kind == MATRIX for state in wiring.sections[name].state):
        return around_delta_rule(name, model.blank_section(name), inputs, model.kv_bits)
    if wiring.sections[name].kind in ("rope", "layer") or wiring.sections[name].input_shape:
        return capture(name, model.blank_section(name), inputs, model.kv_bits)
    # ExecuTorch's passes would copy the whole table many times. No other size in these sections is the stand-in's.
    widths = {section.width for section in wiring.sections.values() if section.kind == "embedding"}
    stand_in = min(wiring.vocabulary, sum(widths) + method.tokens)
    template = capture(name, model.blank_section(name, stand_in), inputs, model.kv_bits)
    for tensor in template.tensors.values():
        tensor.dims = [wiring.vocabulary if size == stand_in else size for size in tensor.dims]
    return template
