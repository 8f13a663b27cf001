"""The terminal: progress on stderr, results on stdout. No text is read as markup or as a control sequence."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pydantic_core import to_jsonable_python
from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qexport.commands.progress import Countdown, Pace
from qexport.errors import QexportError
from qexport.events import Event, Listener, Notice, Progress
from qexport.files.printable import printable
from qexport.host.redaction import redacted

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


out = _PlainConsole(markup=False, emoji=False, highlight=False)
err = _PlainConsole(markup=False, emoji=False, highlight=False, stderr=True)


def print_json(value: Any) -> None:
    # JSON has no NaN or Infinity, so they become strings, as in the manifest.
    strict = json.loads(json.dumps(to_jsonable_python(value)), parse_constant=str)
    if isinstance(strict, dict) and "error" in strict:  # stdout is kept and passed on; stderr has the full paths
        strict["error"] = redacted(strict["error"])
    print(json.dumps(strict, indent=2))


def print_fields(rows: Mapping[str, str]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows.items():
        grid.add_row(Text(printable(name)), Text(printable(value)))
    out.print(grid)


def make_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    return table


def print_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    out.print(make_table(headers, rows))


def print_labelled(label: str, style: str, text: str) -> None:
    err.print(Text.assemble((f"{printable(label)}: ", style), printable(text)), soft_wrap=True)


def warn(text: str) -> None:
    print_labelled("Warning", "yellow", text)


def print_error(error: QexportError) -> None:
    print_labelled("Error", "bold red", str(error))
    if error.log:
        print_labelled("Log", "dim", str(error.log))


def can_redraw() -> bool:
    return err.is_terminal and not err.is_dumb_terminal


@contextmanager
def showing_progress(whole: Countdown | None = None) -> Iterator[Listener]:
    """Each running stage with its time left, as a bar or now and then as a line, and a line for each finished one."""
    bar = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=err,
        transient=True,
        disable=not can_redraw(),
        refresh_per_second=4,
    )
    starting = bar.add_task("Starting", total=None, status="")
    if whole:  # which is turned into text at each redraw
        bar.add_task("Export", total=None, status=whole)
    running: dict[str, tuple[progress.TaskID, Pace]] = {}

    def listen(event: Event) -> None:
        if isinstance(event, Notice):
            print_labelled("Note", "cyan", event.text)
        if not isinstance(event, Progress):
            return
        if event.stage not in running:
            bar.update(starting, visible=False)
            running[event.stage] = bar.add_task(printable(event.stage), total=None, status=""), Pace(event)
        task, pace = running[event.stage]
        if not event.finished:
            pace.follow(event)
        if whole:
            whole.follow(pace, event)
        if event.finished:
            bar.remove_task(running.pop(event.stage)[0])
            took = "cached" if event.cached else f"{pace.seconds:.0f} s"
            err.print(Text.assemble(("✓ ", "green"), printable(event.stage), (f"  {took}", "dim")))
            return
        bar.update(task, completed=event.done, total=event.total or None, status=pace.status)
        if not can_redraw() and (line := pace.line_for_log()):
            err.print(f"  {line}. {whole}" if whole else f"  {line}", soft_wrap=True)

    with bar:
        yield listen
