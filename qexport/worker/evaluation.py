"""The worker's side of using a quantized model or a bundle: its sessions, and `eval`."""

from functools import cached_property
from pathlib import Path
from typing import Any

from qexport.bundle.answer_report import Baseline
from qexport.bundle.manifest import QUANTIZED, QUANTIZED_ENCODER, Manifest, PictureQuality
from qexport.bundle.stored import Backend, EvalRequest, Evaluation, StoredBundle, StoredModel
from qexport.checkpoints.loading import load_model, load_whole
from qexport.checkpoints.processor import ImageProcessor
from qexport.data.eval_set import eval_set_of
from qexport.data.lm_eval_tasks import load_tasks
from qexport.data.reading import Data
from qexport.data.sources import EVALUATION, load_data
from qexport.errors import InputError
from qexport.events import Advance, Listener, Notice, stage
from qexport.files.change_detection import Stamps
from qexport.host.threads import threads_per_op
from qexport.inference.eviction import simulated_evicting_session
from qexport.inference.session import FloatSession, Session, simulated_session
from qexport.quantized.simulation import Simulation
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.upgrade import open_model
from qexport.verify import answers, quality
from qexport.verify.picture_quality import compare_on_pictures


def open_tokenizer(bundle: StoredModel) -> Tokenizer:
    tokenizer = Tokenizer(bundle.path)
    tokenizer.check_fits(bundle.manifest.model.architecture.vocabulary)
    return tokenizer


def open_session(bundle: StoredModel, backend: Backend, evicts: bool = False) -> Session:
    """One that `evicts` goes on past the context. It needs a bundle with attention sinks."""
    manifest = bundle.manifest
    if backend == "float":
        return FloatSession(load_model(manifest.model, manifest.model.adapter), manifest.settings.context)
    if backend == "sim" and evicts and isinstance(manifest, Manifest):
        return simulated_evicting_session(open_model(bundle.path / QUANTIZED), manifest.settings)
    if backend == "sim":
        lookahead = manifest.settings.lookahead if isinstance(manifest, Manifest) else None
        return simulated_session(open_model(bundle.path / QUANTIZED), lookahead=lookahead)
    if backend == "emulator" and isinstance(manifest, Manifest):
        from qexport.worker.emulation import emulator_session  # the others need no ExecuTorch

        return emulator_session(StoredBundle(bundle.path, manifest), evicts)
    raise InputError(f"The backend {backend!r} is unknown. Choose sim, emulator or float.")


def evaluate(bundle: StoredModel, backend: Backend, request: EvalRequest, listener: Listener) -> Evaluation:
    record = bundle.manifest.model
    stamps = Stamps.of(record.files())  # the weights are read from disk as they are used
    data = load_data(request.text, EVALUATION) if request.text else None
    own = _Evaluated(bundle, backend, request, data, listener)
    tasks, result = load_tasks(request.tasks), dict[str, Any]()
    reference = FloatSession(load_model(record, record.adapter), own.context)
    if eval_set := own.eval_set:
        for warning in eval_set.warnings:
            listener(Notice(warning))
        with stage(listener, "Compare with float") as advance:
            if backend == "sim":
                with threads_per_op(1):  # as in the export, whose figures these repeat
                    result["quality"] = quality.compare_simulation(
                        reference, own.simulation, eval_set.passages, eval_set.name, advance
                    )
            else:
                result["quality"] = quality.compare(
                    reference, own.session, eval_set.passages, eval_set.name, backend, advance
                )
    if request.pictures:
        with stage(listener, "Compare on pictures") as advance, threads_per_op(1):
            result["pictures"] = _on_pictures(bundle, own.tokenizer, [*request.pictures], advance)
    if own.questions:
        result["answers"] = answers.report(own.questions, own.texts, own.answered(reference, "float"))
    if request.baseline:
        result["baseline"] = _baseline(
            own, _Evaluated(request.baseline, "sim", request, data, listener, "the baseline")
        )
    if tasks:
        from qexport.inference.harness import SessionLM, run_tasks  # lm-eval is slow to import

        for label, session in {"float": reference, backend: own.session}.items():
            with stage(listener, f"Run tasks on {label}"):
                for task, metrics in run_tasks(
                    SessionLM(session, own.tokenizer, own.stops), tasks, request.limit
                ).items():
                    result.setdefault("tasks", {}).setdefault(task, {})[label] = metrics
    stamps.check()
    return Evaluation(**result)


def _on_pictures(bundle: StoredModel, tokenizer: Tokenizer, files: list[Path], advance: Advance) -> PictureQuality:
    record = bundle.manifest.model
    assert record.architecture.vision
    whole, processor = (
        load_whole(record, record.adapter)[0],
        ImageProcessor(record.folder(), record.architecture.vision),
    )
    encoder, decoder = (open_model(bundle.path / name) for name in (QUANTIZED_ENCODER, QUANTIZED))
    return compare_on_pictures(whole, processor, encoder, decoder, tokenizer, files, advance)


class _Evaluated:
    """A model with the data in its own tokens, after its own system prompt and tools."""

    def __init__(
        self,
        bundle: StoredModel,
        backend: Backend,
        request: EvalRequest,
        data: tuple[str, Data] | None,
        listener: Listener,
        label: str | None = None,
    ) -> None:
        self._bundle, self._backend, self._listener, self._label = bundle, backend, listener, label or backend
        self.tokenizer, self.stops = open_tokenizer(bundle), bundle.manifest.stop_tokens
        self.context = bundle.manifest.settings.context
        self.eval_set, self.questions = None, list[answers.Question]()
        if data is None:
            return
        name, rows = data[0], request.preamble.imposed_on(bundle.preamble.applied_to(data[1]))
        self.eval_set = eval_set_of(name, rows, self.tokenizer, request.tokens, self.context, self.stops)
        if request.answers or (request.baseline and not isinstance(rows, str)):
            self.questions = answers.questions_of(rows[: request.limit], name, self.tokenizer, self.context, self.stops)

    @cached_property
    def simulation(self) -> Simulation:
        return Simulation(open_model(self._bundle.path / QUANTIZED))

    @cached_property
    def session(self) -> Session:
        return open_session(self._bundle, self._backend)

    @cached_property
    def texts(self) -> list[str]:
        return self.answered(self.simulation.resident() if self._backend == "sim" else self.session, self._label)

    def answered(self, model: Simulation | Session, label: str) -> list[str]:
        with stage(self._listener, f"Answer with {label}") as advance, threads_per_op(1):
            return answers.answered(self.questions, answers.writer_of(model, self.stops), self.tokenizer, advance)


def _baseline(new: _Evaluated, old: _Evaluated) -> Baseline:
    assert old.eval_set, "a baseline is compared on data"
    changes = answers.compared(new.questions, new.texts, old.questions, old.texts) if old.questions else {}
    return Baseline(perplexity=quality.perplexity(old.session, old.eval_set.passages), **changes)
