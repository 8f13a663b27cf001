"""`qexport batch`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text
from typer import Option

from qexport.batch.jobs import BatchPlan, Job, plan_batch, with_data_warnings
from qexport.batch.local import START
from qexport.batch.run import run_batch
from qexport.batch.summary import SUMMARY, BatchListener, BatchSummary, JobResult, check_summary
from qexport.bundle.answer_report import Gates
from qexport.bundle.describe import size
from qexport.commands import output
from qexport.commands.progress import Pace, duration
from qexport.errors import GateError, QexportError
from qexport.events import Event, Notice, Progress
from qexport.host.redaction import last_name, redacted, without_folders

LOG_WIDTH = 250  # so that a job's name stays on one line, where it can be searched for


def batch(
    file: Annotated[str, typer.Argument(help="A YAML file with `defaults` and `jobs`.", show_default=False)],
    out: Annotated[str | None, Option(help="The folder for the bundles. Default: named after the file.")] = None,
    jobs: Annotated[int, Option(min=1, help="Jobs to run at once, as far as memory allows.")] = 1,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT or auto.")] = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Skip every job's emulator and quality checks.")] = False,
    force: Annotated[bool, Option("--force", help="Run every job again, over edited bundles too.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the jobs and the work they share.")] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Export, quantize or compile a matrix of models and chips. A rerun does only what is missing or has changed."""
    if not output.out.is_terminal:
        output.out.width = LOG_WIDTH
    plan = plan_batch(file, out, verify=not no_verify, force=force)
    if dry_run:
        check_summary(Path(plan.out))
        plan = with_data_warnings(plan)
        output.print_json(redacted(plan.model_dump(mode="json"))) if as_json else _print_plan(plan)
        return
    with _showing_jobs(len(plan.jobs)) as listener:
        summary = run_batch(plan, jobs, ray, listener)
    output.print_json(summary.without_folders()) if as_json else _print_summary(summary)
    if summary.error:  # which the JSON above holds already
        output.print_error(QexportError(summary.error["message"]))
        at_a_gate = any(Gates.model_fields.keys() & (job.figures or {}) for job in summary.failed)
        raise typer.Exit((GateError if at_a_gate else QexportError).exit_code)


def _print_plan(plan: BatchPlan) -> None:
    headers = "Job", "Command", "Chip", "Recipe", "Quantization", "File", "Decode", "Memory", "Time"
    output.print_table(headers, map(_planned_row, plan.jobs))
    totals = f"Jobs: {len(plan.jobs)}. Quantizations: {plan.quantizations}. Out: {last_name(plan.out)}"
    output.out.print("\nDecode is predicted, and each time is for this host's CPU and an empty cache.", soft_wrap=True)
    output.out.print(totals, soft_wrap=True)
    for job in plan.jobs:
        for note in job.plan.notes if job.plan else ():
            output.out.print(f"Note: {job.name}: {without_folders(note)}", soft_wrap=True)
        for warning in job.plan.warnings if job.plan else [str(job.error)]:
            output.warn(f"{job.name}: {warning}")


def _planned_row(job: Job) -> tuple[object, ...]:
    if job.plan is None:
        return job.name, job.settings.command, job.settings.soc, last_name(job.settings.recipe or ""), "will fail"
    estimates, decode = job.plan.estimates, f"{job.plan.speed.decode_tokens_per_second:,.0f} tokens/s"
    costs = size(estimates.file_bytes), decode, size(job.memory_bytes), duration(estimates.seconds)
    return job.name, job.plan.command, job.plan.soc, job.plan.recipe, job.quantization or "stored", *costs


def _print_summary(summary: BatchSummary) -> None:
    output.print_table(
        ("Job", "Status", "Size", "Time", "KL"),
        (
            (
                job.name,
                _status(job),
                size(job.size_bytes) if job.size_bytes else "",
                f"{job.seconds:.0f} s" if job.seconds else "",
                f"{job.quality.kl:.4f}" if job.quality else "",
            )
            for job in summary.jobs
        ),
    )
    output.out.print(f"\nSummary: {SUMMARY} in {last_name(summary.out)}", soft_wrap=True)


def _status(job: JobResult) -> str:
    return job.status.replace("_", " ")


@contextmanager
def _showing_jobs(total: int) -> Iterator[BatchListener]:
    """A line for each finished job. Running ones are a live table on a terminal, and elsewhere a line per stage."""
    running: dict[str, dict[str, Pace]] = {}  # by job and stage
    ended: Counter[str] = Counter()
    is_live = output.can_redraw()
    live = Live(console=output.err, transient=True, refresh_per_second=4, redirect_stdout=False)

    def listen(name: str, event: Event | JobResult) -> None:
        if isinstance(event, JobResult):
            running.pop(name, None)
            ended[_status(event)] += 1
            output.print_labelled(name, "red" if event.error else "green", _status(event))
            for note in event.notes if event.status == "exported" else ():
                output.print_labelled("Note", "cyan", f"{name}: {note}")
            for warning in event.warnings if event.status == "exported" else ():
                output.warn(f"{name}: {warning}")
        elif isinstance(event, Notice):
            output.print_labelled(name, "cyan", event.text)
        elif isinstance(event, Progress):
            stages = running.setdefault(name, {})
            stages.pop(START, None)
            is_new, pace = event.stage not in stages, stages.setdefault(event.stage, Pace(event))
            pace.follow(event)
            line = event.stage + (" (cached)" if event.cached else "") if is_new else pace.line_for_log()
            if event.finished:
                del stages[event.stage]
            if line and not is_live:
                output.print_labelled(name, "bold", line)
        if is_live:
            rows = ((job, stage, pace.status) for job, stages in running.items() for stage, pace in stages.items())
            counts = ended + Counter(running=len(running), waiting=total - ended.total() - len(running))
            tally = Text(", ".join(f"{count} {status}" for status, count in counts.items()), "dim")
            live.update(Group(output.make_table(("Job", "Stage", ""), rows), tally))

    try:
        if is_live:
            live.start()
        yield listen
    finally:
        live.stop()
