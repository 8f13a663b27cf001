"""Runs a compiled file, its twin or an excerpt on the emulator, and compares it with the simulation."""

import itertools
from dataclasses import replace
from pathlib import Path

from qexport.bundle.manifest import PROGRAM
from qexport.bundle.verification import EmulatorRun, EncoderRun, EvictorRun, StateRun, Verification
from qexport.host.snapshots import Snapshots
from qexport.htp.emulator import Emulator
from qexport.htp.interface import Interface
from qexport.htp.shard_emulator import ShardEmulator
from qexport.plan.emulator_runs import Check, covering_layers, runs_by_shard
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Wires
from qexport.runners.target import Target
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify.comparison import compare

TEXT = (
    "Rivers carry sand from the mountains to the sea, and over 10,000 years they build deltas hundreds of "
    "kilometres wide. Explain why the Nile's delta is shrinking today, and list three things that could be done. "
)


def probe_tokens(tokenizer: Tokenizer, context: int) -> list[int]:
    return (tokenizer.prompt(TEXT) + tokenizer.encode(TEXT) * context)[:context]


def excerpt_layers(model: QuantizedModel) -> list[str]:
    """Between them they have each kind of layer, with each of its projections in every format that occurs."""
    layers = [model.header.sections[name] for name in model.wiring.layers]
    traits = [{(layer.graph, layer.window, *item) for item in layer.projections.items()} for layer in layers]
    return [model.wiring.layers[index] for index in covering_layers(traits)]


def interface_of(check: Check, model: QuantizedModel) -> Interface:
    """That of the file on which the check runs."""
    if check.file == PROGRAM:
        return check.target.runner.interface(check.target, model)
    own = model.excerpt(excerpt_layers(model)) if check.file == "excerpt" else model
    return replace(check.target.runner.interface(check.target, own), methods=check.methods, open_state=True)


def emulator_for(
    file: Path, interface: Interface, shards: int, snapshots: Snapshots | None = None
) -> Emulator | ShardEmulator:
    by_shard = runs_by_shard(file.stat().st_size, shards)
    return ShardEmulator(file, interface, snapshots) if by_shard else Emulator(file, interface)


def run_check(
    check: Check, file: Path, model: QuantizedModel, tokens: list[int], earlier: Wires, snapshots: Snapshots
) -> EmulatorRun:
    interface = interface_of(check, model)
    every_method = replace(interface, methods=check.target.file_methods)
    compiled = emulator_for(file, interface, len(check.target.shards), snapshots)
    return compare(compiled, every_method, tokens, check.file, check.probes, check.own_probes, earlier)


def verification_of(
    checked: list[EmulatorRun],
    target: Target,
    evictor: EvictorRun | None = None,
    state: StateRun | None = None,
    encoder: EncoderRun | None = None,
) -> Verification:
    runs = [_joined(list(parts)) for _, parts in itertools.groupby(checked, lambda run: run.file)]
    parts = [_describe(run, target) for run in runs]
    if evictor:
        parts.append("evictor.pte matched its simulation and the layers' own keys")
    if state:
        parts.append(f"the state of the slowest heads followed float over {state.tokens} tokens and a new conversation")
    if encoder:
        parts.append("encoder.pte matched its simulation on a picture, and embedding.pte the table on every token")
    return Verification(summary="; ".join(parts), runs=runs, evictor=evictor, state=state, encoder=encoder)


def _joined(parts: list[EmulatorRun]) -> EmulatorRun:
    largest = [key for key in EmulatorRun.model_fields if key.endswith(("error", "allowance", "kl"))]
    return parts[0].model_copy(
        update={key: max(getattr(part, key) or 0.0 for part in parts) for key in largest}
        | {key: sum(getattr(part, key) for part in parts) for key in ("prefill_calls", "decode_steps")}
        | {"positions": [position for part in parts for position in part.positions]}
    )


def _describe(run: EmulatorRun, target: Target) -> str:
    steps = "1 decode step" if run.decode_steps == 1 else f"{run.decode_steps} decode steps"
    if target.lookahead:
        steps += f" of {target.lookahead.tokens} tokens in a tree"
    calls = f"1 prefill call and {steps}" if run.prefill_calls else steps
    difference = "its cache open to the check" if target.runner.keeps_cache else "no weights shared"
    subject = {
        PROGRAM: "model.pte itself",
        "twin": f"the twin of model.pte (the same ops and weights, with {difference})",
        "excerpt": f"an excerpt (the embedding, the head and {run.layers} layers with every kind and format)",
    }
    return f"{calls} of {subject[run.file]} matched the simulation on the HTP emulator"
