"""Runs `evictor.pte` on the emulator, and compares it with its simulation and with the model's own layers.

The layers are the reference that shares no code with it: a moved key must be what its layer makes at the new position.
"""

from pathlib import Path

import torch
from torch import Tensor

from qexport.bundle.verification import EvictorRun
from qexport.errors import GateError
from qexport.htp.call_shapes import Method, Sinks
from qexport.htp.emulator import Emulator
from qexport.htp.evictor import EvictorInterface
from qexport.inference.eviction import SimulatedEvictor
from qexport.models.kv_buffer import run_section
from qexport.models.wiring import KEYS, State, layer_name
from qexport.quantized.encodings import Encoding
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Simulation, Wires

REAL_TOKENS = 32
# How far a turned key's element may be from the simulation's, by the cache's bits. All else must be equal.
TURNED_STEPS = {8: 1, 16: 4}
# A typical moved key may be as far from what its layer computes, and this share of its size further, since
# the layer's activations may have wider steps than a 16-bit cache.
ROUNDING_SHARE = 0.002


@torch.no_grad()
def check_evictor(file: Path, interface: EvictorInterface, tokens: list[int]) -> EvictorRun:
    """Raises GateError for the first cache that differs."""
    model, sinks = interface.model, interface.sinks
    emulated, simulated = Emulator(file, interface), SimulatedEvictor(model, sinks)
    first = sinks.tokens + sinks.batch
    count = min(REAL_TOKENS, *(method.slots - first for method in interface.methods))
    real, steps, errors = _keys_before_and_after(model, sinks, tokens[: sinks.tokens + count]), [0], [(0.0, 1.0)]
    for method in interface.methods:
        caches = _random_caches(interface, method)
        for state, (before, _) in real.items():
            caches[state.past][..., first : first + count] = before
        actual, expected = emulated(method, caches), simulated(method, caches)
        for state in model.wiring.states:
            encoding, result = model.encoding(layer_name(state.layer), state.kind), actual.pop(state.past)
            allowed = torch.zeros(method.slots)
            if state in simulated.turns:
                allowed[sinks.tokens : method.slots - sinks.batch] = TURNED_STEPS[encoding.bits]
            apart = (result - expected.pop(state.past)).div_(encoding.scale).abs_().round_()
            steps.append(_judge_slots(apart.movedim(state.axis, 0).flatten(1).amax(1), allowed, state, method))
            if state in real:
                moved = result[..., sinks.tokens : sinks.tokens + count]
                errors.append(_judge_keys(moved, real[state][1], encoding, state, method))
    error, allowance = max(errors, key=lambda pair: pair[0] / pair[1])
    return EvictorRun(calls=len(interface.methods), largest_steps=max(steps), key_steps=error, key_allowance=allowance)


def _random_caches(interface: EvictorInterface, method: Method) -> Wires:
    """Over the whole range, so that no two slots are alike and many turned keys saturate."""
    random, ports = torch.Generator().manual_seed(0), interface.signatures[method].inputs
    return {
        port.name: port.decode(torch.randint(2**interface.model.kv_bits, port.shape, generator=random))
        for port in ports
    }


def _keys_before_and_after(model: QuantizedModel, sinks: Sinks, tokens: list[int]) -> dict[State, list[Tensor]]:
    """What each layer makes of the tokens after the sinks: a batch later, and where they are."""
    wiring, simulation, keys = model.wiring, Simulation(model), {}
    (wires,) = simulation.read([tokens], keep={wire for wire in wiring.producers if not wire.startswith("new_")})
    wires = {wire: rows[:, sinks.tokens :].repeat(1, 2, 1) for wire, rows in wires.items()}
    after = torch.arange(sinks.tokens, len(tokens))
    for name, section in wiring.sections.items():
        if section.kind == "rope":
            wires |= zip(
                section.outputs, simulation.section(name)(torch.cat([after + sinks.batch, after])[None]), strict=True
            )
    for state in (state for state in wiring.states if state.kind == KEYS):
        name = layer_name(state.layer)
        keys[state] = list(run_section(simulation.section(name), wiring, name, wires)[state.new].chunk(2, state.axis))
    return keys


def _judge_slots(apart: Tensor, allowed: Tensor, state: State, method: Method) -> int:
    slot = int((apart - allowed).argmax())
    if apart[slot] > allowed[slot]:
        raise _mismatch(f"its simulation in slot {slot}", float(apart[slot]), float(allowed[slot]), state, method)
    return int(apart.max())


def _judge_keys(
    moved: Tensor, computed: Tensor, encoding: Encoding, state: State, method: Method
) -> tuple[float, float]:
    """In steps, for the median key of the worst head, since a few were clipped before they were moved."""
    moved, computed = moved / encoding.scale, computed / encoding.scale
    error, size = (keys.square().mean(2).sqrt().median(-1).values[0] for keys in (moved - computed, computed))
    allowed = TURNED_STEPS[encoding.bits] + ROUNDING_SHARE * size
    head = int((error / allowed).argmax())
    found = float(error[head]), float(allowed[head])
    if error[head] > allowed[head]:
        raise _mismatch("what the layer computes at the new positions", *found, state, method)
    return found


def _mismatch(reference: str, error: float, allowed: float, state: State, method: Method) -> GateError:
    return GateError(
        f"The evictor is wrong: after {method.name}, the {state.kind} of layer {state.layer} differ from {reference} "
        f"by {error:.3g} steps, where {allowed:.3g} are allowed for rounding. Another --prefill or --context makes QNN "
        "choose other kernels, or drop --attention-sinks.",
        figures={"measure": "evictor", "error": error, "allowed": allowed, "layer": state.layer},
    )
