"""The functions that callers hand to `run_in_worker`. Each imports its heavy half only once it runs there."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from qexport.bundle.manifest import AnyManifest
from qexport.bundle.stored import Backend, EvalRequest, Evaluation, StoredBundle, StoredModel
from qexport.bundle.verification import Verification
from qexport.data.conversations import Conversation, Message
from qexport.events import Event, Listener
from qexport.host.cache import Entry
from qexport.host.isolation import Request, importing_libraries
from qexport.inference.requests import Decoding, Generation
from qexport.plan.plan import BundlePlan, Plan


class NextTurn(Request):
    """The worker is ready for the user's turn. None ends the conversation."""


def run_plan(plan: BundlePlan, folder: Path, listener: Listener) -> AnyManifest:
    work: Callable[[Any, Path, Listener], AnyManifest]
    with importing_libraries():
        from qexport.host.forking import only_forks_compute

        if plan.command == "quantize":
            from qexport.quantize.first_half import quantize as work
        elif plan.command == "compile":
            from qexport.compile import compile_model as work
        else:
            from qexport.compile import export as work
    with only_forks_compute():
        return work(plan, folder, listener)


def shared_stages(plan: Plan, listener: Listener) -> list[Entry]:
    with importing_libraries():
        from qexport.host.forking import only_forks_compute
        from qexport.quantize.first_half import shared_stages

    with only_forks_compute():
        return shared_stages(plan, listener)


def probe(soc: str, listener: Listener) -> None:
    with importing_libraries():
        from qexport.worker.probe import compile_and_run
    compile_and_run(soc, listener)


def generate(
    bundle: StoredModel,
    backend: Backend,
    request: str | Conversation,
    decoding: Decoding,
    templated: bool,
    pictures: list[Path],
    listener: Listener,
) -> Generation:
    with importing_libraries():
        from qexport.worker.talk import generate
    return generate(bundle, backend, request, decoding, templated, pictures, listener)


def chat(
    bundle: StoredModel,
    backend: Backend,
    start: Conversation,
    decoding: Decoding,
    pictures: list[Path],
    listener: Callable[[Event | NextTurn], Any],
) -> list[Message]:
    with importing_libraries():
        from qexport.worker.talk import chat
    return chat(bundle, backend, start, iter(lambda: listener(NextTurn()), None), decoding, pictures, listener)


def evaluate(
    bundle: StoredModel,
    backend: Backend,
    request: EvalRequest,
    listener: Listener,
) -> Evaluation:
    with importing_libraries():
        from qexport.worker.evaluation import evaluate
    return evaluate(bundle, backend, request, listener)


def verify(bundle: StoredBundle, listener: Listener) -> Verification:
    with importing_libraries():
        from qexport.host.forking import only_forks_compute
        from qexport.worker.emulation import verify
    with only_forks_compute():
        return verify(bundle, listener)


def check_data(plans: list[Plan], listener: Listener) -> list[list[str]]:
    with importing_libraries():
        from qexport.worker.data_check import check_data
    return check_data(plans)
