"""The command line. Each command parses its flags, calls one library function and prints."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from qexport.cli import batch, cache, device, export, output, tables, use
from qexport.errors import QexportError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
COMMANDS: dict[str, Callable[..., None]] = {
    "export": export.export,
    "batch": batch.batch,
    "generate": use.generate,
    "eval": use.evaluate,
    "verify": use.verify,
    "inspect": device.inspect,
    "deploy": device.deploy,
    "explain": device.explain,
    "doctor": device.doctor,
    "socs": tables.socs,
    "models": tables.models,
    "recipes": tables.recipes,
    "cache": cache.cache,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print qexport's version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback with an error. Allowed anywhere.")] = False,
) -> None:
    """Export a Hugging Face LLM for Qualcomm's NPU: qexport smollm2_135m --soc SM8550"""
    if version:
        print(metadata.version("qexport"))


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    if arguments and arguments[0] not in (*COMMANDS, "--help", "--version"):
        arguments.insert(0, "export")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Leave through `finally` blocks, as on Ctrl-C, so that workers stop and nothing half-written stays.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(arguments, prog_name="qexport")
    except (QexportError, OSError) as error:
        if "--debug" in sys.argv:
            traceback.print_exc()
        output.print_labelled("Error", "bold red", str(error))
        if log := getattr(error, "log", None):
            output.print_labelled("Log", "dim", str(log))
        sys.exit(getattr(error, "exit_code", 1))
