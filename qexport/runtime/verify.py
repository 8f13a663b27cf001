"""Runs compiled graphs on the emulator and compares them with the simulation."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from qexport.artifact.model import QuantizedModel
from qexport.bundle.manifest import PROGRAM
from qexport.bundle.verification import EmulatorRun, Verification
from qexport.errors import InputError
from qexport.events import Advance
from qexport.host.cache import Entry, digest
from qexport.host.isolation import release_memory
from qexport.htp.contract import check_contract
from qexport.htp.emulator import Emulator
from qexport.htp.interface import Interface
from qexport.htp.lower import compile_shard, lower
from qexport.htp.shared_weights import check_same_weights
from qexport.models.tokenizer import Tokenizer
from qexport.plan.checks import Check, checks_of
from qexport.runner import GRAPH_REVISION, Target
from qexport.runtime.comparison import compare
from qexport.runtime.session import RunnerSession

TEXT = (
    "Rivers carry sand from the mountains to the sea, and over 10,000 years they build deltas hundreds of "
    "kilometres wide. Explain why the Nile's delta is shrinking today, and list three things that could be done. "
)


def verify(
    program: Path,
    model: QuantizedModel,
    target: Target,
    tokenizer: Tokenizer,
    advance: Advance,
    stop_tokens: Sequence[int] = (),
) -> Verification:
    """One check after another, in this process."""
    check_contract(program, Interface.of(model, target, stop_tokens), len(target.shards))
    checks, runs = checks_of(target, model.weights), []
    for done, check in enumerate(checks):
        advance(done, len(checks))
        with nullcontext(program) if check.file == PROGRAM else _twin(interface_of(check, model), check.target) as file:
            runs.append(run_check(check, file, program, model, tokenizer))
        release_memory()  # the emulator holds several times its file
    return verification_of(runs, target)


def interface_of(check: Check, model: QuantizedModel) -> Interface:
    """That of the file on which the check runs."""
    if check.file == PROGRAM:
        return Interface.of(model, check.target)
    own = model.first_layers(sum(check.target.shards)) if check.file == "excerpt" else model
    return replace(Interface.of(own, check.target), methods=[check.method], open_state=True)


def run_check(check: Check, file: Path, shipped: Path, model: QuantizedModel, tokenizer: Tokenizer) -> EmulatorRun:
    if check.ties_weights:
        check_same_weights(shipped, file, partial(_prefill_twin, check, model, file.parent))
    interface, context = interface_of(check, model), check.target.context
    tokens = (tokenizer.prompt(TEXT) + tokenizer.encode(TEXT) * context)[:context]
    every_method = replace(interface, methods=check.target.file_methods)
    return compare(Emulator(file, interface), every_method, tokens, check.file, check.probes, check.own_probes)


def _prefill_twin(check: Check, model: QuantizedModel, folder: Path, shard: int) -> bytes:
    interface = interface_of(check._replace(method=check.target.file_methods[-1]), model)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        compile_shard(interface, check.target.twin(), shard, Path(file.name))
        return file.read()


def verification_of(checked: list[EmulatorRun], target: Target) -> Verification:
    runs = [_joined(list(parts)) for _, parts in itertools.groupby(checked, lambda run: run.file)]
    return Verification(summary="; ".join(_describe(run, target) for run in runs), runs=runs)


def _joined(parts: list[EmulatorRun]) -> EmulatorRun:
    """The checks of one file have the same allowances."""
    return parts[0].model_copy(
        update={
            "prefill_calls": sum(part.prefill_calls for part in parts),
            "decode_steps": sum(part.decode_steps for part in parts),
            "positions": [position for part in parts for position in part.positions],
            "logits_error": max(part.logits_error for part in parts),
            "cache_error": max(part.cache_error for part in parts),
        }
    )


def emulator_session(program: Path, model: QuantizedModel, target: Target) -> RunnerSession:
    """On the file itself, or on its twin where it shares weights, which the emulator cannot load."""
    interface = Interface.of(model, target)
    if not target.weight_sharing:
        return RunnerSession(Emulator(program, interface), interface)
    with _twin(interface, target) as file:
        check_same_weights(program, file)
        return RunnerSession(Emulator(file, interface), interface)  # it is mapped, and outlives its name


@contextmanager
def _twin(interface: Interface, target: Target) -> Iterator[Path]:
    if target.graph_revision > GRAPH_REVISION:
        raise InputError("A later qexport compiled this bundle, and this one cannot build its twin. Upgrade qexport.")
    entry = Entry("twin", digest(str(interface.model.path), target.twin().model_dump()))
    with entry.lock:
        try:
            entry.folder.mkdir(exist_ok=True)
            lower(interface, target.twin(), entry.folder / PROGRAM, lambda done, total: None)
            release_memory()
            yield entry.folder / PROGRAM
        finally:
            entry.remove()


def _describe(run: EmulatorRun, target: Target) -> str:
    steps = "1 decode step" if run.decode_steps == 1 else f"{run.decode_steps} decode steps"
    if target.lookahead:
        steps += f" of {target.lookahead.tokens} tokens in a tree"
    calls = f"1 prefill call and {steps}" if run.prefill_calls else steps
    difference = "its cache open to the check" if target.layout == "generic" else "no weights shared"
    subject = {
        PROGRAM: "model.pte itself",
        "twin": f"the twin of model.pte (the same ops and weights, with {difference})",
        "excerpt": f"an excerpt (the embedding, the first {run.layers} of the layers and the head)",
    }
    return f"{calls} of {subject[run.file]} matched the simulation on the HTP emulator"
