"""Compares calls of compiled graphs with the simulation, row by row."""

from collections import defaultdict
from itertools import starmap

import torch
from torch import Tensor

from qexport.bundle.verification import EmulatorRun
from qexport.errors import GateError
from qexport.host.isolation import release_memory
from qexport.htp.call_shapes import Method
from qexport.htp.interface import Interface
from qexport.htp.shard_emulator import ShardEmulator
from qexport.inference.session import Call, RunnerSession
from qexport.models.picture_rows import PictureRows
from qexport.models.wiring import ROWS
from qexport.plan.emulator_runs import Probe, RunFile, probes_of
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Simulation, Wires
from qexport.runners.records import PREFILL
from qexport.verify.distances import ELEMENT, KL, NOISE_FACTOR, NORM, Distance, Measure, distances

# A few decode steps say little about what rounding does, so the simulation also runs a call of so many tokens.
NOISE_TOKENS = 32


def read_ahead(model: QuantizedModel, tokens: list[int], picture: Tensor | None = None) -> Wires:
    """What the layers keep of the `tokens`, from which each call gets its cache. A `picture` comes late among them."""
    wires = {} if picture is None else {ROWS: picture.contiguous()}
    new = [state.new for state in model.wiring.states]
    (stream,) = Simulation(model).read([tokens[:-1]], keep=new, pictures=_shown(wires, tokens))
    return wires | {wire: stream[wire].contiguous() for wire in new}


def _shown(earlier: Wires, tokens: list[int]) -> list[PictureRows]:
    rows = earlier.get(ROWS)
    return [] if rows is None else [PictureRows(torch.arange(-len(rows), 0) + len(tokens) - 2, rows)]


def compare(
    compiled: Call,
    interface: Interface,
    tokens: list[int],
    file: RunFile,
    probes: list[Probe] | None = None,
    only: list[Probe] | None = None,
    earlier: Wires | None = None,
) -> EmulatorRun:
    """`tokens` fill the context. Raises GateError for the first tensor that diverges.

    All `probes` set the tolerance, even if `only` some of them are run. `earlier` is from `read_ahead`.
    """
    model, probes = interface.model, probes or probes_of(interface.methods)
    simulation, chosen = Simulation(model), only or probes
    calls = _calls(interface, tokens, probes, earlier or read_ahead(model.whole(), tokens))
    # One flipped code of an 8-bit cache can move a row as far as a fault does. So each layer's new keys and values
    # are compared, and then both sides go on with the same ones. A file that keeps its cache returns none.
    returned = {port.name for port in interface.signatures[interface.methods[0]].outputs}
    shared = [state.new for state in model.wiring.states if model.kv_bits == 8 and state.new in returned]

    def following(by: Simulation, others: dict[Probe, Wires]) -> dict[Probe, Wires]:
        inputs = [calls[probe][1] | {wire: other[wire] for wire in shared} for probe, other in others.items()]
        return dict(zip(others, by.calls(inputs), strict=True))

    expected = dict(zip(calls, simulation.calls([inputs for _, inputs in calls.values()]), strict=True))
    noise: dict[Measure, float] = defaultdict(float)
    for probe, unrounded in following(simulation.unrounded(), expected).items():
        for distance in distances(unrounded, expected[probe], model):
            noise[distance.measure] = max(noise[distance.measure], float(distance.rows.max()))
    calls = {probe: calls[probe] for probe in chosen}
    release_memory()
    made = compiled.calls(calls.values()) if isinstance(compiled, ShardEmulator) else starmap(compiled, calls.values())
    actual = dict(zip(calls, made, strict=True))
    expected = following(simulation, actual) if shared else expected
    worst: dict[Measure, tuple[float, float]] = {}
    for probe in chosen:
        for distance in distances(actual[probe], expected[probe], model):
            found = _judge(distance, probe, noise)
            worst[distance.measure] = max(found, worst.get(distance.measure, found))
    caches = [pair for measure, pair in worst.items() if measure.tensor != NORM.tensor]
    return EmulatorRun(
        file=file,
        layers=len(model.wiring.layers),
        prefill_calls=sum(probe.prefill for probe in chosen),
        decode_steps=sum(not probe.prefill for probe in chosen),
        first_position=chosen[0].position,
        positions=[probe.position for probe in chosen],
        logits_error=worst[NORM][0],
        logits_allowance=worst[NORM][1],
        largest_logit_error=worst[ELEMENT][0],
        largest_logit_allowance=worst[ELEMENT][1],
        kl=worst[KL][0],
        kl_allowance=worst[KL][1],
        cache_error=max((error for error, _ in caches), default=0.0),
        cache_allowance=max((allowed for _, allowed in caches), default=None),
    )


def _calls(
    interface: Interface, tokens: list[int], probes: list[Probe], earlier: Wires
) -> dict[Probe, tuple[Method, Wires]]:
    """Each on a cache that the simulation has filled. An excerpt also gets what the layers that it lacks compute."""
    whole, methods = interface.model.whole(), interface.methods
    if len(methods) == 1:
        methods = [*methods, Method(PREFILL, min(NOISE_TOKENS, methods[0].context // 4), methods[0].context)]
        probes = [*probes, Probe(0, prefill=True), Probe(methods[1].context - methods[1].tokens, prefill=True)]
    simulation, shown = Simulation(whole), _shown(earlier, tokens)
    calls = {}
    for probe in probes:
        session = RunnerSession(simulation, whole, methods, interface.lookahead)
        session.pictures = shown[0] if shown else None
        session.keep(earlier, range(probe.position))
        method = session.prefill if probe.prefill else session.decode
        parents = session.lookahead.parents if session.lookahead and not probe.prefill else None
        calls[probe] = method, session.inputs(method, tokens[probe.position : probe.position + method.tokens], parents)
    if lacking := interface.model.wiring.open_inputs:
        given = [inputs for _, inputs in calls.values()]
        for inputs, results in zip(given, simulation.calls(given, keep=lacking), strict=True):
            inputs |= {wire: results[wire] for wire in lacking}
    return calls


def _judge(distance: Distance, probe: Probe, noise: dict[Measure, float]) -> tuple[float, float]:
    """The error and the allowance of the row that comes nearest to its allowance."""
    allowances = distance.allowances(noise)
    row = int((distance.rows / allowances).nan_to_num(float("inf")).argmax())
    error, allowed, position = float(distance.rows[row]), float(allowances[row]), probe.position + row
    if error <= allowed:
        return error, allowed
    measure = distance.measure
    may_be_noise = error <= NOISE_FACTOR * noise[measure]
    figures = {"measure": measure.name, "error": error, "allowed": allowed, "position": position}
    verdict = (
        f"Rounding alone does {measure.shown(noise[measure])}, so the file may be right, but it cannot be told from a "
        "wrong one. A recipe with `kv_bits: 16` or more bits in its weights has less noise, if the chip runs it."
        if may_be_noise
        else "QNN computes this model wrongly. Another --recipe, --prefill or --context makes it choose other kernels."
    )
    raise GateError(
        f"The compiled model does not match the simulation. The first to diverge are the {measure.tensor} in {probe}: "
        f"{measure.fault.format(measure.shown(error))} at position {position}, where {measure.shown(allowed)} is "
        f"allowed for rounding. {verdict}",
        figures=figures | {"may_be_noise": may_be_noise},
    )
