"""Runs the delta rule on the emulator over a whole context, where its rounding errors add up.

The other checks give each call a state from the simulation, since the whole model would take the emulator hours. This
one compiles the rule alone, in the file's form and call lengths, and feeds it what the slowest heads get.
"""

import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qexport.bundle.verification import StateRun
from qexport.errors import GateError
from qexport.htp import delta_ops
from qexport.htp.builder import Graph, GraphBuilder
from qexport.htp.call_shapes import Method
from qexport.htp.emulator import Emulator
from qexport.htp.interface import Interface
from qexport.htp.lower import compile_context
from qexport.htp.ops import Ops
from qexport.htp.program import Context, Edges, write_program
from qexport.htp.signature import Port, Signature
from qexport.htp.specs import compile_specs
from qexport.models.delta_rule import decays_of
from qexport.quantized.encodings import SHARE, UNIT, Encoding
from qexport.quantized.model import QuantizedModel
from qexport.quantized.operands import rounded_recurrence
from qexport.quantized.simulation import Simulation
from qexport.runners.target import Target
from qexport.verify.distances import FEWEST_STEPS, LARGEST_ALLOWANCE, NOISE_FACTOR

HEADS, PARTS, TOLERANCE = 2, 4, 0.01
NEXT_TOKENS = 8  # of a second conversation
OPERANDS = {"queries": UNIT, "keys": UNIT, "values": UNIT, "strengths": SHARE, "steps": Encoding.symmetric(64, 16)}
ROWS = dict(zip(delta_ops.Rows._fields, (3, 3, 2), strict=True))  # with the axis of their slots


def check_state(model: QuantizedModel, target: Target, tokens: list[int], folder: Path) -> StateRun:
    """Raises GateError if the outputs move away from float by more than rounding explains."""
    *operands, log_rates = _slowest_heads(model, tokens)
    interface = _RuleInterface(
        model=model, methods=target.file_methods, on_rows=not target.runner.keeps_cache, log_rates=log_rates
    )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        rule = _CompiledRule(interface, target, Path(scratch))
        actual = rule.converse(operands)
        again = rule.converse([part[:, :, :NEXT_TOKENS] for part in operands])
    exact = _in_float64(log_rates, *operands)
    simulated = rounded_recurrence(*[*operands, log_rates, torch.zeros(rule.state["matrix"].shape)]).outputs
    parts = [(actual, own, "") for own in torch.arange(len(tokens)).chunk(PARTS)]
    judged = []
    for outputs, own, when in [*parts, (again, torch.arange(NEXT_TOKENS), " of a second conversation")]:
        errors, noise = (_errors(found[0, :, own], exact[:, own]) for found in (outputs, simulated))
        for error, allowed in zip(errors.tolist(), (TOLERANCE + NOISE_FACTOR * noise).tolist(), strict=True):
            judged.append((error, allowed := min(allowed, LARGEST_ALLOWANCE)))
            if not error <= allowed:
                raise GateError(
                    f"The compiled state drifts from the float model's: at positions {int(own[0])} to {int(own[-1])}"
                    f"{when}, a head's outputs are off by {error:.1%}, where {allowed:.1%} is allowed for rounding. "
                    "Try a shorter --context, or the other --layout.",
                    figures={"error": error, "allowed": allowed, "position": int(own[0])},
                )
    error, allowed = max(judged, key=lambda pair: pair[0] / pair[1])
    return StateRun(tokens=len(tokens), error=error, allowance=allowed)


def _errors(actual: Tensor, exact: Tensor) -> Tensor:
    """Of each head."""
    least = FEWEST_STEPS[UNIT.bits] * UNIT.scale * exact[0].numel() ** 0.5
    return (actual - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2)).clamp(min=least)


def _slowest_heads(model: QuantizedModel, tokens: list[int]) -> list[Tensor]:
    """The operands of the heads that forget least, in whichever layers, and then their rates."""
    calls, chosen = defaultdict[str, list[tuple[Tensor, ...]]](list), list[list[Tensor]]()

    def watch(layer: str, *operands: Tensor) -> None:
        calls[layer].append(operands[: len(OPERANDS)])
        if sum(call[0].shape[2] for call in calls[layer]) == len(tokens):
            whole = [torch.cat(parts, 2) for parts in zip(*calls.pop(layer), strict=True)]
            whole.append(operands[len(OPERANDS)][None])
            chosen.extend([part[:, head, None].clone() for part in whole] for head in range(whole[0].shape[1]))
            chosen[:] = sorted(chosen, key=lambda head: -float(decays_of(*head[-2:]).mean()))[:HEADS]

    Simulation(model).watched(watch).read([tokens])
    *operands, log_rates = (torch.cat(parts, 1) for parts in zip(*(chosen * HEADS)[:HEADS], strict=True))
    return [*(encoding.snap(part) for encoding, part in zip(OPERANDS.values(), operands, strict=True)), log_rates[0]]


def _in_float64(log_rates: Tensor, *operands: Tensor) -> Tensor:
    """[heads, tokens, size], as the paper writes it: S = d * (I - b * k k') S + k v'."""
    queries, keys, values, strengths, steps = (part[0].double().transpose(0, 1)[..., None] for part in operands)
    decays = (1 + steps.exp()) ** -log_rates.double().exp().view(-1, 1, 1)
    identity, outputs = torch.eye(keys.shape[2]), []
    matrix = torch.zeros(keys.shape[1], keys.shape[2], values.shape[2], dtype=torch.float64)
    for query, key, value, strength, decay in zip(queries, keys, values, strengths, decays, strict=True):
        matrix = decay * (identity - strength * key @ key.mT) @ matrix + key @ value.mT
        outputs.append(query.mT @ matrix)
    return torch.cat(outputs, 1)


class _RuleSignature(Signature):
    def __init__(self, model: QuantizedModel, method: Method, on_rows: bool) -> None:
        super().__init__(model, method)
        matrix = next(state for state in model.wiring.states if state.fixed_rows)
        keys, values, tokens, slots = matrix.fixed_rows or 0, matrix.size, method.tokens, method.slots

        def port(name: str, rows: int, columns: int) -> Port:
            return Port(name, (1, HEADS, rows, columns), OPERANDS.get(name, UNIT))

        self.inputs = [
            port(name, tokens, size) for name, size in zip(OPERANDS, (keys, keys, values, 1, 1), strict=True)
        ]
        self.inputs.append(Port("position", (1, 1)))
        self.outputs = [port("mixed", tokens, values)]
        if on_rows:
            self.inputs += [port("past_keys", keys, slots), port("past_losses", 1, slots)]
            self.inputs.append(port("past_updates", slots, values))
            self.outputs += [
                port(f"new_{name}", tokens, size) for name, size in zip(ROWS, (keys, 1, values), strict=True)
            ]
        else:
            self.inputs.append(port("matrix", keys, values))
            self.outputs.append(port("next", keys, values))


@dataclass(frozen=True, kw_only=True)
class _RuleInterface(Interface):
    plans_io = False

    on_rows: bool
    log_rates: Tensor

    def signature_of(self, method: Method) -> Signature:
        return _RuleSignature(self.model, method, self.on_rows)

    def graph_of(self, method: Method) -> Graph:
        builder, signature = GraphBuilder(), self.signatures[method]
        ops, inputs = Ops(builder, "rule"), [builder.input(port) for port in signature.inputs]
        given, (position, *past) = (
            delta_ops.with_decays(ops, inputs[: len(OPERANDS)], self.log_rates),
            inputs[len(OPERANDS) :],
        )
        if self.on_rows:
            outputs, rows = delta_ops.on_rows(ops, given, delta_ops.Rows(*past), position)
            results = [outputs, *rows]
        else:
            results = [*delta_ops.on_matrix(ops, given, past[0], position)]
        for value, port in zip(results, signature.outputs, strict=True):
            ops.output(value, port)
        return builder.graph


class _CompiledRule:
    """Driven as the runner drives the file: its state starts with any codes, and outlives a conversation."""

    def __init__(self, interface: _RuleInterface, target: Target, folder: Path) -> None:
        specs = compile_specs(target.twin().compile_options._replace(shards=(1,)))
        graphs = {method.name: interface.graph_of(method) for method in interface.methods}
        context = Context(folder / "context", {name: Edges.of(graph) for name, graph in graphs.items()})
        context.file.write_bytes(compile_context(graphs, specs, target.soc))
        write_program([context], interface, specs, folder / "rule.pte")
        self.call, self.decode, self.prefill = Emulator(folder / "rule.pte", interface), *(interface.methods * 2)[:2]
        keys, values = (port.shape[3] for port in interface.signatures[self.decode].inputs[1:3])
        shapes = {"keys": (keys, target.context), "losses": (1, target.context), "updates": (target.context, values)}
        shapes["matrix"] = keys, values
        self.state = {name: torch.full((1, HEADS, *shape), 0.5) for name, shape in shapes.items()}

    def converse(self, operands: list[Tensor]) -> Tensor:
        """Two prompts that each end inside a call, with an answer after each."""
        length, outputs, position = operands[0].shape[2], [], 0
        last_prompt = min(length * 7 // 8, self.prefill.slots)
        turns = (length // 3, self.prefill), (length // 3 + 3, self.decode), (last_prompt, self.prefill)
        for end, method in (*turns, (length, self.decode)):
            while position < end:
                count = min(method.tokens, end - position)
                outputs.append(
                    self._step(method, [part[:, :, position : position + count] for part in operands], position)
                )
                position += count
        return torch.cat(outputs, 2)

    def _step(self, method: Method, operands: list[Tensor], position: int) -> Tensor:
        count = operands[0].shape[2]
        padded = torch.arange(method.tokens) % count
        wires = {name: part[:, :, padded] for name, part in zip(OPERANDS, operands, strict=True)}
        wires |= {f"past_{name}": self.state[name].narrow(axis, 0, method.slots) for name, axis in ROWS.items()}
        results = self.call(method, wires | {"position": torch.tensor([position]), "matrix": self.state["matrix"]})
        self.state["matrix"] = results.get("next", self.state["matrix"])
        for name, axis in ROWS.items():
            if (rows := results.get(f"new_{name}")) is not None:
                self.state[name].narrow(axis, position, count).copy_(rows[:, :, :count].transpose(2, axis))
        return results["mixed"][:, :, :count]
