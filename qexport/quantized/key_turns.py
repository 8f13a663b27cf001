"""How a cached key changes when its token moves to an earlier position: one orthogonal matrix for each layer.

The matrix is fitted to what the layer's own ops make of the same tokens at both positions. So it follows the layer's
frequencies, the channels that it pairs or leaves alone, and a Hadamard rotation after RoPE, whatever the family.
"""

import torch
from torch import Tensor

from qexport.errors import InputError
from qexport.models.wiring import KEYS, State, layer_name, stored_name
from qexport.quantized.encodings import Encoding
from qexport.quantized.model import QuantizedModel

# With a power of two as its scale, the product's multiplier is one too: 2 ** -15, or 2 ** -7 with an 8-bit cache.
# Every HTP applies those exactly (see `quantize/multipliers.py`).
TURN_ENCODING = Encoding(2.0**-15, 2**15)
TOKENS_PER_CHANNEL = 2
LARGEST_MISFIT = 0.005  # of the keys' norm; the rows of a quantized Hadamard matrix differ by up to 0.05%

Turns = dict[State, Tensor]  # [D, D], to multiply keys [D, tokens] by; a layer without RoPE has none


@torch.no_grad()
def key_turns(model: QuantizedModel, shift: int) -> Turns:
    turns = {}
    for state in (state for state in model.wiring.states if state.kind == KEYS):
        before, after = _keys_at_both_positions(model, state, shift)
        if not torch.equal(before, after):
            turns[state] = TURN_ENCODING.snap(_fitted(before.double(), after.double(), state).float())
    return turns


def _fitted(before: Tensor, after: Tensor, state: State) -> Tensor:
    """The orthogonal Procrustes problem. A trace of the identity keeps the directions that no key has in place."""
    products = after @ before.T
    left, _, right = torch.linalg.svd(products + 1e-12 * products.norm() * torch.eye(state.size))
    turn = left @ right
    if (misfit := float((turn @ before - after).norm() / after.norm())) > LARGEST_MISFIT:
        raise InputError(
            f"The keys of layer {state.layer} depend on the position by more than a rotation (the nearest is off by "
            f"{misfit:.1%}), so they cannot be moved in the cache. Drop --attention-sinks."
        )
    return turn


def _keys_at_both_positions(model: QuantizedModel, state: State, shift: int) -> list[Tensor]:
    """[D, heads * tokens], of random tokens all over the context."""
    wiring, name, tokens = model.wiring, layer_name(state.layer), TOKENS_PER_CHANNEL * state.size
    random, section = torch.Generator().manual_seed(0), wiring.sections[name]
    wires = dict(zip(section.inputs, wiring.example_inputs(name, 2 * tokens, 2), strict=True))
    wires[section.inputs[0]] = torch.randn(1, tokens, section.width, generator=random).repeat(1, 2, 1)
    earlier = torch.randint(1, wiring.context - shift, (1, tokens), generator=random)
    positions = torch.cat([earlier + shift, earlier], 1)
    for wire in wires.keys() & wiring.producers:
        if wiring.sections[producer := wiring.producers[wire]].kind == "rope":
            wires[wire] = _in_float(model, producer, wire, [positions])
    keys = _in_float(model, name, state.new, list(wires.values()))
    return [half[0].transpose(0, 1).flatten(1) for half in keys.chunk(2, state.axis)]


def _in_float(model: QuantizedModel, name: str, wire: str, inputs: list[Tensor]) -> Tensor:
    """One output of a section, by only the ops that it needs, with no activation rounded or clipped."""
    module, stored = model.blank_section(name), model.section(name)
    output = module.graph.output_node()
    output.args = (output.all_input_nodes[model.wiring.sections[name].outputs.index(wire)],)
    module.graph.eliminate_dead_code()
    module.recompile()
    values = {
        node.target: stored.value(stored_name(node.target)).view(module.get_buffer(node.target).shape)
        for node in module.graph.find_nodes(op="get_attr")
    }
    return torch.func.functional_call(module, values, tuple(inputs))
