"""The pipeline's steps. Each looks in the stage cache, and otherwise does its work in a fork of the worker."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from qexport.artifact import QuantizedModel, read_header
from qexport.cache import RESULT, Entry, Model, digest
from qexport.errors import QexportError
from qexport.events import Advance, Listener, Notice, Progress, stage
from qexport.htp import sdk
from qexport.htp.contract import check_contract
from qexport.htp.lower import lower
from qexport.isolation import run_in_fork
from qexport.manifest import PROGRAM, QUANTIZED, Calibration, Compilation, Quality, Verification
from qexport.models import runner_prompt
from qexport.models.load import load_config, load_model
from qexport.models.parity import check_parity
from qexport.models.source import Source
from qexport.models.stages import Decoder
from qexport.models.tokenizer import Tokenizer
from qexport.plan import Plan
from qexport.quantize.sampling import sample_windows
from qexport.quantize.stagewise import prepared_for_rounding, quantize_model
from qexport.quantize.text import HELD_OUT_TOKENS, Corpus, corpus_from_text, evaluation_windows
from qexport.runtime import quality
from qexport.runtime.session import FloatSession
from qexport.runtime.simulation import Simulation
from qexport.runtime.verify import verify
from qexport.tasks import DownloadError, task_text
from qexport.textfile import read_corpus
from qexport.versions import code_identity

Result = TypeVar("Result")
DEFAULT_TASK = "wikitext"
SAMPLED = "text that the model sampled itself"
CHARACTERS_PER_TOKEN = 16  # more than any tokenizer packs into one


class Steps:
    def __init__(self, plan: Plan, listener: Listener) -> None:
        self.plan, self.listener = plan, listener
        self.warnings = list(plan.warnings)
        self.seconds: dict[str, float] = {}
        self.entries: list[Entry] = []
        self.weights, self._local = self._run("Fetch the checkpoint", lambda advance: self._fetch())

    def calibration_text(self) -> Corpus:
        plan = self.plan
        key = digest(self.weights, plan.text_identity())
        try:
            corpus = self._cached("Read the calibration text", self._entry("text", key), Corpus, self._read_text)
        except DownloadError as error:
            if plan.calib_task:
                raise DownloadError(f"{error} Check the network, or give a text file with --calib.") from error
            self.listener(Notice(f"WikiText could not be downloaded, so calibration uses {SAMPLED}."))
            corpus = self._cached("Sample calibration text", self._entry("sampled", key), Corpus, self._sample_text)
        if corpus.calibration.tokens < plan.calib_tokens:
            self.warnings.append(
                f"The calibration text gave {corpus.calibration.tokens} of the {plan.calib_tokens} tokens wanted."
            )
        return corpus

    def quantize(self, corpus: Corpus) -> Entry:
        plan = self.plan
        entry = self._entry("quantized", plan.quantization_identity(self.weights), corpus.windows)

        def work(advance: Advance) -> None:
            sdk.activate()
            decoder = Decoder(self._float_model(), plan.context)
            check_parity(decoder, lambda name: prepared_for_rounding(decoder, name, plan.recipe_details))
            quantize_model(decoder, corpus.windows, plan.recipe_details, entry, advance)

        with entry.lock:
            if entry.has(QUANTIZED):
                self.listener(Progress("Quantize", finished=True, cached=True))
            else:
                self._run("Quantize", work)
        return entry

    def lower(self, quantized: Entry) -> tuple[Entry, Compilation]:
        target = self.plan.only_target()
        entry = self._entry("compiled", quantized.key, target.model_dump())

        def work(advance: Advance) -> Compilation:
            model = _open(quantized)
            with entry.writing(PROGRAM) as path:
                compilation = lower(model, target, path, advance)
                check_contract(path, model, target)
            return compilation

        return entry, self._cached(f"Compile for {target.soc}", entry, Compilation, work, needs=PROGRAM)

    def verify(self, quantized: Entry, compiled: Entry) -> Verification:
        def work(advance: Advance) -> Verification:
            return verify(compiled.folder / PROGRAM, _open(quantized), self.plan, self._tokenizer(), advance)

        return self._cached("Verify on the emulator", self._entry("verified", compiled.key), Verification, work)

    def measure(self, quantized: Entry, corpus: Corpus) -> Quality:
        plan = self.plan

        def work(advance: Advance) -> Quality:
            tokenizer, model = self._tokenizer(), self._float_model()
            reference, simulation = FloatSession(model, plan.context), Simulation(_open(quantized))
            name, windows = self._unseen_text(corpus, model, tokenizer)
            measured = quality.compare(reference, simulation.session(), windows, name, "sim", advance)
            return quality.with_answers(measured, reference, simulation.session(quality.ANSWER_CONTEXT), tokenizer)

        entry = self._entry("quality", quantized.key, plan.evaluation_identity(), corpus.held_out)
        measured = self._cached("Measure quality", entry, Quality, work)
        self.warnings += quality.judge(measured, read_header(quantized.folder / QUANTIZED), plan.max_kl)
        return measured

    def ship_tokenizer(self, folder: Path) -> tuple[str, bool, list[int]]:
        """Save the tokenizer. Returns the runner's version name, whether its template is the model's, and the stops."""

        def work(advance: Advance) -> tuple[str, bool, list[int]]:
            tokenizer = self._tokenizer()
            tokenizer.inner.save_pretrained(folder)
            return *runner_prompt.choose_version(tokenizer, self.plan.architecture.family), tokenizer.stop_tokens()

        version, matches, stops = self._run("Check the tokenizer", work)
        if not matches:
            self.warnings.append(
                f"The runner's built-in {version} template is not the model's. The bundle's README shows how to "
                "pass a tokenized prompt."
            )
        try:  # apart, since native code may crash on a tokenizer, and that is no reason to refuse the model
            self.warnings += run_in_fork(
                "tokenizer", lambda: runner_prompt.differences(self._tokenizer(), folder, version)
            )
        except QexportError as error:
            self.warnings.append(f"The runtime's tokenizer library cannot use this tokenizer: {error}")
        return version, matches, stops

    def _fetch(self) -> tuple[str, Source]:
        """The identity of the weights, and their folder, so that no later step asks the network for them."""
        plan = self.plan
        tokenizer = Tokenizer(plan.source.folder())
        tokenizer.check_fits(load_config(tokenizer.folder).vocab_size)
        if plan.eval_text:
            evaluation_windows(Path(plan.eval_text), tokenizer, plan.eval_tokens, plan.context)
        return plan.weights_identity(), Source(location=str(tokenizer.folder))

    def _read_text(self, advance: Advance) -> Corpus:
        plan = self.plan
        sizes = self._tokenizer(), plan.calib_tokens, plan.context
        if plan.calib_file:
            file = Path(plan.calib_file)
            return corpus_from_text(read_corpus(file, "calibration text"), "file", file.name, *sizes)
        task = plan.calib_task or DEFAULT_TASK
        return corpus_from_text(
            task_text(task, CHARACTERS_PER_TOKEN * (plan.calib_tokens + HELD_OUT_TOKENS)), "task", task, *sizes
        )

    def _sample_text(self, advance: Advance) -> Corpus:
        plan, tokenizer = self.plan, self._tokenizer()
        calibration = Calibration(
            source="sampled",
            name=SAMPLED,
            tokens=plan.calib_tokens,
            chat_turns=tokenizer.has_chat,
            fallback_reason=f"{DEFAULT_TASK} could not be downloaded",
        )
        windows = sample_windows(self._float_model(), tokenizer, plan.calib_tokens, plan.context, False, advance)
        return Corpus(calibration=calibration, windows=windows)

    def _unseen_text(self, corpus: Corpus, model: Any, tokenizer: Tokenizer) -> tuple[str, list[list[int]]]:
        plan = self.plan
        if plan.eval_text:
            file = Path(plan.eval_text)
            return file.name, evaluation_windows(file, tokenizer, plan.eval_tokens, plan.context)
        name = f"a held-out part of {corpus.calibration.name}"
        if corpus.calibration.source == "sampled":
            return name, sample_windows(
                model, tokenizer, plan.eval_tokens, plan.context, True, lambda done, total: None
            )
        return name, tokenizer.windows(corpus.held_out[: plan.eval_tokens], plan.context)

    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._local.folder())

    def _float_model(self) -> Any:
        return load_model(self._local, self.plan.adapter)

    def _entry(self, kind: str, *inputs: Any) -> Entry:
        self.entries.append(Entry(kind, digest(code_identity(), inputs)))
        return self.entries[-1]

    def _cached(
        self, name: str, entry: Entry, model: type[Model], work: Callable[[Advance], Model], needs: str | None = None
    ) -> Model:
        with entry.lock:
            result = entry.read(RESULT, model) if needs is None or entry.has(needs) else None
            if result is None:
                result = self._run(name, work)
                entry.write(RESULT, result)
            else:
                self.listener(Progress(name, finished=True, cached=True))
            return result

    def _run(self, name: str, work: Callable[[Advance], Result]) -> Result:
        began = time.monotonic()
        with stage(self.listener, name) as advance:
            result = run_in_fork(f'"{name}"', lambda: work(advance))
        self.seconds[name] = round(time.monotonic() - began, 1)
        return result


def _open(quantized: Entry) -> QuantizedModel:
    sdk.activate()
    return QuantizedModel(quantized.folder / QUANTIZED)
