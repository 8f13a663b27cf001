"""The table of commands."""

from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from qexport.commands import batch, cache_upkeep, export, on_device, publish, tables, use
from qexport.commands.repeated_options import SingleValueCommand

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
COMMANDS: dict[str, Callable[..., None]] = {
    "export": export.export,
    "quantize": export.quantize,
    "compile": export.compile_,
    "batch": batch.batch,
    "generate": use.generate,
    "chat": use.chat,
    "eval": use.evaluate,
    "verify": use.verify,
    "publish": publish.publish,
    "inspect": on_device.inspect,
    "deploy": on_device.deploy,
    "explain": on_device.explain,
    "doctor": on_device.doctor,
    "socs": tables.socs,
    "models": tables.models,
    "recipes": tables.recipes,
    "cache": cache_upkeep.cache,
}
for name, command in COMMANDS.items():
    app.command(name, cls=SingleValueCommand)(command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print qexport's version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback with an error. Allowed anywhere.")] = False,
) -> None:
    """Export a Hugging Face LLM for Qualcomm's NPU: qexport smollm2_135m --soc SM8550"""
    if version:
        print(metadata.version("qexport"))
