"""Compares calls of compiled graphs with the simulation, row by row."""

from collections import defaultdict

import torch
from torch import Tensor

from qexport.bundle.verification import EmulatorRun
from qexport.errors import GateError
from qexport.host.isolation import release_memory
from qexport.htp.interface import Interface
from qexport.models.wiring import LOGITS, Store
from qexport.plan.checks import Probe, RunFile, probes_of
from qexport.runner import Method
from qexport.runtime.session import Call, RunnerSession
from qexport.runtime.simulation import Simulation, Wires

# The HTP and the simulation round the same tensors, but one flipped rounding changes all that follow. So they
# may differ by what rounding activations does to the simulation, twice over, plus the HTP's own approximations.
NOISE_FACTOR, TOLERANCE = 2.0, 0.02
# A model in which rounding alone moves a row further than this cannot be told from a miscompiled one.
LARGEST_ALLOWANCE = 0.15


def compare(
    compiled: Call,
    interface: Interface,
    tokens: list[int],
    file: RunFile,
    probes: list[Probe] | None = None,
    only: list[Probe] | None = None,
) -> EmulatorRun:
    """`tokens` fill the context. Raises GateError for the first tensor that diverges.

    All `probes` set the tolerance, even if `only` some of them are run.
    """
    model, probes = interface.model, probes or probes_of(interface.methods)
    simulation, chosen = Simulation(model), only or probes
    stores, before = model.wiring.stores, max(1, *(probe.position for probe in probes))
    (earlier,) = simulation.read([tokens[:before]], keep=[store.new for store in stores])
    calls = {probe: _call(RunnerSession(compiled, interface), earlier, tokens, probe) for probe in probes}

    # One flipped code of an 8-bit cache can move a row as far as a fault does. So each layer's new keys and values
    # are compared, and then both sides go on with the same ones. A generic file does not show them all.
    shared = [store.new for store in stores] if model.kv_bits == 8 and interface.layout != "generic" else []

    def following(by: Simulation, others: dict[Probe, Wires]) -> dict[Probe, Wires]:
        inputs = [calls[probe][1] | {wire: other[wire] for wire in shared} for probe, other in others.items()]
        return dict(zip(others, by.calls(inputs), strict=True))

    expected = dict(zip(probes, simulation.calls([inputs for _, inputs in calls.values()]), strict=True))
    noise = _noise(expected, following(simulation.unrounded(), expected), stores)
    allowed = {name: min(TOLERANCE + NOISE_FACTOR * value, LARGEST_ALLOWANCE) for name, value in noise.items()}
    calls = {probe: calls[probe] for probe in chosen}
    release_memory()

    actual = {probe: compiled(*call) for probe, call in calls.items()}
    expected = following(simulation, actual) if shared else expected
    worst: dict[str, float] = defaultdict(float)
    for probe in chosen:
        for name, errors in _errors(actual[probe], expected[probe], stores).items():
            worst[name] = max(worst[name], _check(name, probe, errors, allowed[name], noise[name]))
    return EmulatorRun(
        file=file,
        layers=model.decoder.depth,
        prefill_calls=sum(probe.prefill for probe in chosen),
        decode_steps=sum(not probe.prefill for probe in chosen),
        first_position=chosen[0].position,
        positions=[probe.position for probe in chosen],
        logits_error=worst.pop(LOGITS),
        logits_allowance=allowed.pop(LOGITS),
        cache_error=max(worst.values(), default=0.0),
        cache_allowance=max((allowed[name] for name in worst), default=None),
    )


def _call(
    session: RunnerSession, earlier: dict[str, Tensor], tokens: list[int], probe: Probe
) -> tuple[Method, dict[str, Tensor]]:
    session.keep(earlier, range(probe.position))
    method = session.prefill if probe.prefill else session.decode
    parents = session.lookahead.parents if session.lookahead and not probe.prefill else None
    return method, session.inputs(method, tokens[probe.position : probe.position + method.tokens], parents)


def _rows(results: dict[str, Tensor], stores: list[Store]) -> dict[str, Tensor]:
    """What a call gave, in the order in which it is computed, with a row for each token."""
    rows = {
        f"{store.kind} of layer {store.layer}": results[store.new].movedim(store.axis, 0).flatten(1)
        for store in stores
        if store.new in results
    }
    logits = results[LOGITS][0]
    return rows | {LOGITS: logits - logits.mean(-1, keepdim=True)}  # adding one number to a row changes nothing


def _errors(actual: Wires, expected: Wires, stores: list[Store]) -> dict[str, Tensor]:
    """The relative error of each row."""
    right = _rows(expected, stores)
    return {
        name: (rows - right[name]).norm(dim=1) / right[name].norm(dim=1).clamp(min=torch.finfo().tiny)
        for name, rows in _rows(actual, stores).items()
    }


def _noise(rounded: dict[Probe, Wires], unrounded: dict[Probe, Wires], stores: list[Store]) -> dict[str, float]:
    noise: dict[str, float] = defaultdict(float)
    for probe, results in unrounded.items():
        for name, errors in _errors(results, rounded[probe], stores).items():
            noise[name] = max(noise[name], float(errors.max()))
    return noise


def _check(name: str, probe: Probe, errors: Tensor, allowed: float, noise: float) -> float:
    error, position = float(errors.max()), probe.position + int(errors.argmax())
    if not error <= allowed:
        verdict = (
            f"Rounding alone moves them by {noise:.1%}, so the file may be right, but it cannot be told from a wrong "
            "one. A recipe with `kv_bits: 16` or more bits in its weights has less noise, if the chip runs it."
            if error <= NOISE_FACTOR * noise
            else "QNN computes this model wrongly, so --no-verify would ship a broken file. "
            "--recipe 16a8w, or another --prefill or --context, makes it choose other kernels."
        )
        raise GateError(
            f"The compiled model does not match the simulation. The first to diverge are the {name} in {probe}: "
            f"off by {error:.1%} at position {position}, where {allowed:.1%} is allowed for rounding. {verdict}",
            figures={"error": error, "allowed": allowed, "position": position},
        )
    return error
