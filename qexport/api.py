"""Planning, exporting and using a bundle from Python. The keywords are the commands' flags."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

from qexport.bundle.answer_report import Gates
from qexport.bundle.compile_plan import try_compile_plan
from qexport.bundle.float_model import Name, find_float_model, remember_float_model
from qexport.bundle.manifest import AnyManifest, Manifest, read_manifest
from qexport.bundle.publishing import check_output, staging
from qexport.bundle.stored import Backend, EvalRequest, Evaluation, StoredBundle, StoredModel
from qexport.bundle.verification import Verification
from qexport.data.conversations import Message
from qexport.data.pictures import checked_pictures, pictures_in
from qexport.data.preamble import Preamble, TemplateOptions, Tools, typed_text
from qexport.errors import InputError
from qexport.events import Event, Listener, Notice, ignore
from qexport.files.paths import user_path
from qexport.host import sdk
from qexport.host.isolation import OnStart, new_log, run_in_worker
from qexport.inference.requests import RUNNER_TOP_P, Decoding, Generation, Messages, history_of, request_of
from qexport.plan.host_needs import check_host, host_warnings
from qexport.plan.option_errors import Checks
from qexport.plan.options import MAX_TEXT_TOKENS, ExportOptions
from qexport.plan.plan import BundlePlan, CompilePlan, Plan
from qexport.plan.planning import make_plan
from qexport.plan.texts import checked_data, checked_task
from qexport.worker import calls


class Quantized(StoredModel):
    """A quantized model, in a folder of its own or in a bundle, and what can be done with it on this machine."""

    def generate(self, prompt: str | None = None, **options: Any) -> str:
        """The text of `answer`, which takes the same options."""
        return self.answer(prompt, **options).text

    def answer(
        self,
        prompt: str | None = None,
        *,
        system: str | None = None,
        tools: Tools | None = None,
        template_option: TemplateOptions = (),
        messages: Messages | None = None,
        image: Name | Sequence[Name] = (),
        backend: Backend = "sim",
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_p: float = RUNNER_TOP_P,
        seed: int | None = None,
        chat: bool = True,
        model: Name | None = None,
        adapter: Name | None = None,
        listener: Listener = ignore,
    ) -> Generation:
        """The answer to a prompt, to messages, or to a prompt after messages, with its ids and why it ended.

        `listener` receives it piece by piece.
        """
        decoding = Decoding.checked(seed, max_tokens=max_tokens, temperature=temperature, top_p=top_p)
        pictures, given = self._pictures(image), Preamble.given(system, tools, template_option)
        if pictures and not chat:
            raise InputError("--image needs the chat template. Drop it, or drop --no-chat.")
        request = request_of(prompt, (messages or []) if pictures else messages, chat, given, self.preamble)
        bundle = self._prepared(backend, model, adapter, needs_float=backend == "float")
        work = partial(calls.generate, bundle, backend, request, decoding, chat, pictures)
        return run_in_worker(work, listener, new_log("generate"))

    def chat(
        self,
        turns: Iterable[str],
        *,
        system: str | None = None,
        tools: Tools | None = None,
        template_option: TemplateOptions = (),
        messages: Messages | None = None,
        image: Name | Sequence[Name] = (),
        backend: Backend = "sim",
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = RUNNER_TOP_P,
        seed: int | None = None,
        model: Name | None = None,
        adapter: Name | None = None,
        listener: Listener = ignore,
    ) -> list[Message]:
        """Answer the user's turns with one load of the model, and return the whole conversation.

        A turn is taken from `turns` only once the last has been answered, so they may come from a person.
        """
        decoding = Decoding.checked(seed, max_tokens=max_tokens, temperature=temperature, top_p=top_p)
        start = history_of(messages, Preamble.given(system, tools, template_option), self.preamble)
        if start.messages and start.messages[-1]["role"] == "user":
            raise InputError(
                "The messages end with a turn of the user, and a chat begins with another. Remove that turn."
            )
        bundle = self._prepared(backend, model, adapter, needs_float=backend == "float")
        remaining, log = map(typed_text, [turns] if isinstance(turns, str) else turns), new_log("chat")

        def listen(event: Event | calls.NextTurn) -> str | None:
            if isinstance(event, calls.NextTurn):
                return next(remaining, None)
            listener(event)
            return None

        return run_in_worker(partial(calls.chat, bundle, backend, start, decoding, self._pictures(image)), listen, log)

    def evaluate(
        self,
        *,
        eval_text: Name | None = None,
        eval_tokens: int = 4096,
        images: Name | None = None,
        tasks: Name | Sequence[Name] = (),
        limit: int | None = None,
        answers: bool = False,
        baseline: Name | None = None,
        max_perplexity: float | None = None,
        min_exact: float | str | None = None,
        system: str | None = None,
        tools: Tools | None = None,
        template_option: TemplateOptions = (),
        backend: Backend = "sim",
        model: Name | None = None,
        adapter: Name | None = None,
        listener: Listener = ignore,
    ) -> Evaluation:
        """Compare with the float model on the first `eval_tokens` of some data, on lm-eval tasks, or on pictures.

        With `answers`, also answer the data's conversations. Raises GateError for a figure past its limit.
        """
        gates = Gates.checked(max_perplexity=max_perplexity, min_exact=min_exact)
        if eval_text is None and (answers or baseline or gates != Gates()):
            raise InputError("--answers, --baseline and the gates need data. Give it with --eval-text.")
        if eval_text is None and not tasks and images is None:
            raise InputError("There is nothing to evaluate on. Give --eval-text FILE, --tasks NAME or --images FOLDER.")
        if images is not None and backend != "sim":
            raise InputError("Quality on --images is measured on the simulation. Drop --backend.")
        if not 2 <= eval_tokens <= MAX_TEXT_TOKENS:
            raise InputError(f"{eval_tokens} tokens cannot be evaluated on. Ask for 2 to {MAX_TEXT_TOKENS:,}.")
        source = None if eval_text is None else checked_data(os.fspath(eval_text), "evaluation text")
        names = [checked_task(os.fspath(task)) for task in ([tasks] if isinstance(tasks, str | os.PathLike) else tasks)]
        request = EvalRequest(
            text=source,
            tokens=eval_tokens,
            tasks=names,
            limit=limit,
            answers=answers or min_exact is not None,
            baseline=None if baseline is None else StoredModel.open(baseline),
            preamble=Preamble.given(system, tools, template_option),
            pictures=[] if images is None else self._pictures(pictures_in(user_path(images))[:limit]),
        )
        bundle = self._prepared(backend, model, adapter, needs_float=True)
        result = run_in_worker(partial(calls.evaluate, bundle, backend, request), listener, new_log("evaluate"))
        if quality := result.quality:
            gates.check(quality.text, quality.perplexity, quality.float_perplexity, result.answers)
        return result

    def _pictures(self, names: Name | Sequence[Name]) -> list[Path]:
        if names:
            self.require_encoder()
        return checked_pictures(names)

    def _prepared(self, backend: Backend, model: Name | None, adapter: Name | None, needs_float: bool) -> Self:
        """This folder with its float model found and checked, if that is needed or named."""
        if backend == "emulator":
            read_manifest(self.path)  # which only a bundle passes
            sdk.check_compiler()
        if not needs_float and model is None and adapter is None:
            return self
        record = find_float_model(self.manifest.model, model, adapter)
        return replace(self, manifest=self.manifest.model_copy(update={"model": record}))


class Bundle(Quantized, StoredBundle):
    """A finished bundle."""

    manifest: Manifest

    def verify(self, *, listener: Listener = ignore) -> Verification:
        """Repeat the contract and emulator checks. Raises GateError on a mismatch."""
        sdk.check_compiler()
        return run_in_worker(partial(calls.verify, self), listener, new_log("verify"))


def plan_export(model: Name, soc: str, **options: Any) -> Plan:
    """Check the options and return what an export would do. No weights are read."""
    return make_plan(_options("export", model, soc, options))


def plan_quantize(model: Name, soc: str, **options: Any) -> Plan:
    return make_plan(_options("quantize", model, soc, options))


def plan_compile(model: Name, soc: str, **options: Any) -> CompilePlan:
    checked = _options("compile", model, soc, options)
    plan = try_compile_plan(checked, StoredModel.open(checked.model), Checks(stop_at_first=True))
    assert plan is not None
    return plan


def _options(command: str, model: Name, soc: str, options: dict[str, Any]) -> ExportOptions:
    return ExportOptions.checked(**options | {"command": command, "model": model, "soc": soc})


def export(model: Name, soc: str, *, listener: Listener = ignore, **options: Any) -> Bundle:
    """Quantize a model and compile it for a chip, and return the finished bundle."""
    sdk.check_compiler()
    return cast(Bundle, run_plan(plan_export(model, soc, **options), listener))


def quantize_model(model: Name, soc: str, *, listener: Listener = ignore, **options: Any) -> Quantized:
    """The first half of `export`, with the chip's recipe. It needs neither QNN nor ExecuTorch."""
    return run_plan(plan_quantize(model, soc, **options), listener)


def compile_model(model: Name, soc: str, *, listener: Listener = ignore, **options: Any) -> Bundle:
    """The second half of `export`, from the folder of a quantized model or of any bundle. It needs no checkpoint."""
    sdk.check_compiler()
    return cast(Bundle, run_plan(plan_compile(model, soc, **options), listener))


def run_plan(
    plan: BundlePlan,
    listener: Listener = ignore,
    started: OnStart = lambda worker: None,
    before_publishing: Callable[[Path, AnyManifest], AnyManifest] = lambda folder, manifest: manifest,
) -> Quantized:
    """The result is a `Bundle`, unless the plan only quantizes."""
    if plan.workload.compiles:
        sdk.check_compiler()
    out = Path(plan.out)
    check_output(out, plan.force)
    check_host(plan)
    for warning in host_warnings(plan):
        listener(Notice(warning))
    with staging(out, plan.force) as folder:
        manifest = run_in_worker(partial(calls.run_plan, plan, folder), listener, new_log(plan.command), started)
        manifest = before_publishing(folder, manifest)
        if isinstance(plan, Plan):
            remember_float_model(plan, manifest.model.weights_identity)
    return Bundle(out, manifest) if isinstance(manifest, Manifest) else Quantized(out, manifest)
