"""The worker's side of using a finished bundle: its sessions, `eval` and `verify`."""

from qexport.artifact.model import QuantizedModel
from qexport.bundle.manifest import PROGRAM, QUANTIZED
from qexport.bundle.stored import Backend, Evaluation, StoredBundle
from qexport.bundle.verification import Verification
from qexport.checkpoints.stamps import Stamps
from qexport.errors import InputError, QexportError
from qexport.events import Listener, Notice, stage
from qexport.host import sdk
from qexport.models.load import load_model
from qexport.models.threads import threads_per_op
from qexport.models.tokenizer import Tokenizer
from qexport.quantize.sources import EVALUATION, load_data
from qexport.quantize.tasks import load_tasks
from qexport.quantize.unseen import unseen_data
from qexport.runner import version_tuple
from qexport.runtime import quality
from qexport.runtime import verify as verification
from qexport.runtime.session import FloatSession, Session
from qexport.runtime.simulation import Simulation


def open_tokenizer(bundle: StoredBundle) -> Tokenizer:
    tokenizer = Tokenizer(bundle.path)
    tokenizer.check_fits(bundle.manifest.model.architecture.vocabulary)
    return tokenizer


def open_session(bundle: StoredBundle, backend: Backend) -> Session:
    record, settings = bundle.manifest.model, bundle.manifest.settings
    if backend == "float":
        return FloatSession(load_model(record, record.adapter), settings.context)
    sdk.activate()
    model = QuantizedModel(bundle.path / QUANTIZED)
    if backend == "sim":
        return Simulation(model).session(lookahead=settings.lookahead)
    if backend == "emulator":
        _require_its_qnn(bundle)
        return verification.emulator_session(bundle.path / PROGRAM, model, settings)
    raise InputError(f"The backend {backend!r} is unknown. Choose sim, emulator or float.")


def evaluate(
    bundle: StoredBundle,
    backend: Backend,
    text: str | None,
    tokens: int,
    names: list[str],
    limit: int | None,
    listener: Listener,
) -> Evaluation:
    tokenizer, record = open_tokenizer(bundle), bundle.manifest.model
    stamps = Stamps.of(record.files())  # the weights are read from disk as they are used
    context, stops = bundle.manifest.settings.context, bundle.manifest.runner.stop_tokens
    unseen = unseen_data(*load_data(text, EVALUATION), tokenizer, tokens, context, stops) if text else None
    tasks = load_tasks(names)
    measured, scores = None, dict[str, dict[str, dict[str, float]]]()
    reference, other = FloatSession(load_model(record, record.adapter), context), None
    if unseen:
        for warning in unseen.warnings:
            listener(Notice(warning))
        with stage(listener, "Compare with float") as advance:
            if backend == "sim":
                simulation = Simulation(QuantizedModel(bundle.path / QUANTIZED))
                with threads_per_op(1):  # as in the export, whose figures these repeat
                    measured = quality.compare_simulation(reference, simulation, unseen.passages, unseen.name, advance)
            else:
                other = open_session(bundle, backend)
                measured = quality.compare(reference, other, unseen.passages, unseen.name, backend, advance)
    if tasks:
        from qexport.runtime.harness import SessionLM, run_tasks  # lm-eval is slow to import

        for label, session in {"float": reference, backend: other or open_session(bundle, backend)}.items():
            with stage(listener, f"Run tasks on {label}"):
                for task, metrics in run_tasks(SessionLM(session, tokenizer, stops), tasks, limit).items():
                    scores.setdefault(task, {})[label] = metrics
    stamps.check()
    return Evaluation(quality=measured, tasks=scores)


def verify(bundle: StoredBundle, listener: Listener) -> Verification:
    _require_its_qnn(bundle)
    sdk.activate()
    model, manifest = QuantizedModel(bundle.path / QUANTIZED), bundle.manifest
    with stage(listener, "Verify on the emulator") as advance:
        return verification.verify(
            bundle.path / PROGRAM,
            model,
            manifest.settings,
            Tokenizer(bundle.path),
            advance,
            manifest.runner.stop_tokens,
        )


def _require_its_qnn(bundle: StoredBundle) -> None:
    compiler, installed = bundle.manifest.versions["qnn"], sdk.qnn_version()
    if version_tuple(installed) < version_tuple(compiler):
        raise QexportError(
            f"QNN {compiler} compiled this bundle, and the QNN {installed} in use here refuses a newer file. "
            "Upgrade onnxruntime-qnn, or point QNN_SDK_ROOT at a newer SDK."
        )
