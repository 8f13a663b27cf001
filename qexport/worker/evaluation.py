"""The worker's side of using a quantized model or a bundle: its sessions, and `eval`."""

from qexport.bundle.manifest import QUANTIZED, Manifest
from qexport.bundle.stored import Backend, Evaluation, StoredBundle, StoredModel
from qexport.checkpoints.loading import load_model
from qexport.data.eval_set import eval_set_of
from qexport.data.lm_eval_tasks import load_tasks
from qexport.data.sources import EVALUATION, load_data
from qexport.errors import InputError
from qexport.events import Listener, Notice, stage
from qexport.files.change_detection import Stamps
from qexport.host.threads import threads_per_op
from qexport.inference.session import FloatSession, Session, simulated_session
from qexport.quantized.simulation import Simulation
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.upgrade import open_model
from qexport.verify import quality


def open_tokenizer(bundle: StoredModel) -> Tokenizer:
    tokenizer = Tokenizer(bundle.path)
    tokenizer.check_fits(bundle.manifest.model.architecture.vocabulary)
    return tokenizer


def open_session(bundle: StoredModel, backend: Backend) -> Session:
    manifest = bundle.manifest
    if backend == "float":
        return FloatSession(load_model(manifest.model, manifest.model.adapter), manifest.settings.context)
    if backend == "sim":
        lookahead = manifest.settings.lookahead if isinstance(manifest, Manifest) else None
        return simulated_session(open_model(bundle.path / QUANTIZED), lookahead=lookahead)
    if backend == "emulator" and isinstance(manifest, Manifest):
        from qexport.worker.emulation import emulator_session  # the others need no ExecuTorch

        return emulator_session(StoredBundle(bundle.path, manifest))
    raise InputError(f"The backend {backend!r} is unknown. Choose sim, emulator or float.")


def evaluate(
    bundle: StoredModel,
    backend: Backend,
    text: str | None,
    tokens: int,
    names: list[str],
    limit: int | None,
    listener: Listener,
) -> Evaluation:
    tokenizer, record = open_tokenizer(bundle), bundle.manifest.model
    stamps = Stamps.of(record.files())  # the weights are read from disk as they are used
    context, stops = bundle.manifest.settings.context, bundle.manifest.stop_tokens
    unseen = eval_set_of(*load_data(text, EVALUATION), tokenizer, tokens, context, stops) if text else None
    tasks = load_tasks(names)
    measured, scores = None, dict[str, dict[str, dict[str, float]]]()
    reference, other = FloatSession(load_model(record, record.adapter), context), None
    if unseen:
        for warning in unseen.warnings:
            listener(Notice(warning))
        with stage(listener, "Compare with float") as advance:
            if backend == "sim":
                simulation = Simulation(open_model(bundle.path / QUANTIZED))
                with threads_per_op(1):  # as in the export, whose figures these repeat
                    measured = quality.compare_simulation(reference, simulation, unseen.passages, unseen.name, advance)
            else:
                other = open_session(bundle, backend)
                measured = quality.compare(reference, other, unseen.passages, unseen.name, backend, advance)
    if tasks:
        from qexport.inference.harness import (
            SessionLM,  # lm-eval is slow to import
            run_tasks,  # lm-eval is slow to import
        )

        for label, session in {"float": reference, backend: other or open_session(bundle, backend)}.items():
            with stage(listener, f"Run tasks on {label}"):
                for task, metrics in run_tasks(SessionLM(session, tokenizer, stops), tasks, limit).items():
                    scores.setdefault(task, {})[label] = metrics
    stamps.check()
    return Evaluation(quality=measured, tasks=scores)
