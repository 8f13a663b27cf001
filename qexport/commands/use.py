"""`qexport generate`, `chat`, `eval` and `verify`."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qexport.api import Bundle, Quantized
from qexport.bundle.answer_report import AnswerExample, Changed
from qexport.bundle.describe import answers_line, picture_quality_line, quality_line
from qexport.bundle.stored import Backend
from qexport.commands import output
from qexport.commands.prompt_flags import Image, MaxPerplexity, MinExact, System, TemplateOption, Tools
from qexport.events import Event, Generated, Notice
from qexport.inference.requests import RUNNER_TOP_P
from qexport.plan.options import MAX_TEXT_TOKENS
from qexport.plan.texts import is_task_file

BundleArgument = Annotated[Path, Argument(help="A folder that qexport wrote.", show_default=False)]
BackendOption = Annotated[
    Backend, Option(case_sensitive=False, help="The quantized simulation, the HTP emulator (slow) or the float model.")
]
ModelOption = Annotated[str | None, Option(help="Where the float model is now. Default: where it was exported from.")]
AdapterOption = Annotated[str | None, Option(help="Where its adapter is now.")]
MessagesOption = Annotated[Path | None, Option(help="A JSON file with the conversation so far, and any tools.")]
MaxTokensOption = Annotated[int, Option(min=1, help="The longest answer.")]
TemperatureOption = Annotated[float, Option(help="0 gives the likeliest token each time.")]
TopPOption = Annotated[float, Option(help="Sample among the likeliest tokens that have this probability together.")]
SeedOption = Annotated[int | None, Option(help="Repeat a sampled answer. Default: a new seed each time.")]


def generate(
    bundle: BundleArgument,
    prompt: Annotated[str | None, Option(help="The user's turn.", show_default=False)] = None,
    system: System = None,
    tools: Tools = None,
    template_option: TemplateOption = None,
    messages: MessagesOption = None,
    image: Image = None,
    backend: BackendOption = "sim",
    max_tokens: MaxTokensOption = 128,
    temperature: TemperatureOption = 0.0,
    top_p: TopPOption = RUNNER_TOP_P,
    seed: SeedOption = None,
    chat: Annotated[bool, Option(help="Put the prompt into the model's chat template.")] = True,
    model: ModelOption = None,
    adapter: AdapterOption = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Stream a bundle's answer on this machine."""
    stream = AnswerStream(shows_text=not as_json)
    generation = Quantized.open(bundle).answer(
        prompt,
        system=system,
        tools=tools,
        template_option=template_option or (),
        messages=messages,
        image=image or (),
        backend=backend,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        chat=chat,
        model=model,
        adapter=adapter,
        listener=stream.show,
    )
    stream.end_line()
    if as_json:
        output.print_json(generation)


def chat(
    bundle: BundleArgument,
    system: System = None,
    tools: Tools = None,
    template_option: TemplateOption = None,
    messages: MessagesOption = None,
    image: Image = None,
    backend: BackendOption = "sim",
    max_tokens: MaxTokensOption = 256,
    temperature: TemperatureOption = 0.0,
    top_p: TopPOption = RUNNER_TOP_P,
    seed: SeedOption = None,
    model: ModelOption = None,
    adapter: AdapterOption = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Hold a conversation with a bundle, a line a turn. Ctrl-D ends it (on Windows, Ctrl-Z and Enter)."""
    stream = AnswerStream(shows_text=not as_json)

    def turns() -> Iterator[str]:
        while True:
            stream.end_line()
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):
                return
            if turn := line.removeprefix("\ufeff").strip():
                yield turn

    transcript = Quantized.open(bundle).chat(
        turns(),
        system=system,
        tools=tools,
        template_option=template_option or (),
        messages=messages,
        image=image or (),
        backend=backend,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        model=model,
        adapter=adapter,
        listener=stream.show,
    )
    if as_json:
        output.print_json({"messages": transcript})


@dataclass
class AnswerStream:
    """Answers go to stdout as they are written, and notes to stderr on lines of their own."""

    shows_text: bool
    in_line: bool = False

    def show(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.end_line()
            output.print_labelled("Note", "cyan", event.text)
        elif isinstance(event, Generated) and self.shows_text:
            print(output.printable(event.text), end="", flush=True)
            self.in_line = True

    def end_line(self) -> None:
        if self.in_line:
            print(flush=True)
        self.in_line = False


def evaluate(
    bundle: BundleArgument,
    eval_text: Annotated[str | None, Option(help="A file of text or conversations, or hf:OWNER/NAME.")] = None,
    eval_tokens: Annotated[int, Option(min=2, max=MAX_TEXT_TOKENS, help="Tokens to take from it.")] = 4096,
    images: Annotated[Path | None, Option(metavar="FOLDER", help="Pictures to compare the answers about.")] = None,
    tasks: Annotated[str, Option(help="lm-eval tasks or task files, separated by commas.")] = "",
    limit: Annotated[
        int | None, Option(min=1, help="Examples to take from each task, conversations to answer, and pictures.")
    ] = None,
    answers: Annotated[bool, Option("--answers", help="Answer the conversations, and compare with the data.")] = False,
    baseline: Annotated[Path | None, Option(metavar="BUNDLE", help="An earlier release to compare with.")] = None,
    max_perplexity: MaxPerplexity = None,
    min_exact: MinExact = None,
    system: System = None,
    tools: Tools = None,
    template_option: TemplateOption = None,
    backend: BackendOption = "sim",
    model: ModelOption = None,
    adapter: AdapterOption = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Compare a bundle with its float model."""
    # Names may also be separated by spaces, which a file's path may hold.
    parts = [part.strip() for part in tasks.split(",")]
    names = [name for part in parts for name in ([part] if is_task_file(part) else part.split())]
    with output.showing_progress() as listener:
        result = Quantized.open(bundle).evaluate(
            eval_text=eval_text,
            eval_tokens=eval_tokens,
            images=images,
            tasks=names,
            limit=limit,
            answers=answers,
            baseline=baseline,
            max_perplexity=max_perplexity,
            min_exact=min_exact,
            system=system,
            tools=tools,
            template_option=template_option or (),
            backend=backend,
            model=model,
            adapter=adapter,
            listener=listener,
        )
    if as_json:
        output.print_json(result)
        return
    if result.quality:
        absolute = f"{result.quality.perplexity:.4g} (float: {result.quality.float_perplexity:.4g})"
        output.print_fields({backend: quality_line(result.quality), "Perplexity": absolute})
    if result.pictures:
        output.print_fields({"Pictures": picture_quality_line(result.pictures)})
    if found := result.answers:
        output.print_fields({"Answers": answers_line(found)})
        _print_examples("Answers that differ", "Float", [(item, item.float_answer) for item in found.examples])
    if old := result.baseline:
        exact = (
            ""
            if old.exact is None
            else f", {old.exact:.1%} exact; now {len(old.better)} better, {len(old.worse)} worse"
        )
        output.print_fields({"Baseline": f"perplexity {old.perplexity:.4g}{exact}"})
        for title, changes in (("Worse", old.worse), ("Better", old.better)):
            _print_examples(title, "Baseline", [(item, item.baseline_answer) for item in changes])
    if result.tasks:
        output.print_table(
            ("Task", "Metric", "float", backend),
            (
                (task, metric, f"{value:.4f}", f"{scores[backend][metric]:.4f}")
                for task, scores in result.tasks.items()
                for metric, value in scores["float"].items()
            ),
        )


def _print_examples(title: str, other: str, examples: Sequence[tuple[AnswerExample | Changed, str]]) -> None:
    if examples:
        output.out.print(f"\n{title}:")
        rows = ((item.place, item.request, item.expected, item.answer, text) for item, text in examples)
        output.print_table(("Where", "Request", "Expected", "Answer", other), rows)


def verify(bundle: BundleArgument, as_json: output.JsonFlag = False) -> None:
    """Repeat a bundle's check on the HTP emulator."""
    with output.showing_progress() as listener:
        result = Bundle.open(bundle).verify(listener=listener)
    if as_json:
        output.print_json(result)
    else:
        output.print_fields({"Verified": result.summary})
