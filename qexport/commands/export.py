"""`qexport export`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from qexport import api
from qexport.api import Bundle
from qexport.bundle.describe import runner_command, size, speed_line, summary_rows, target_line
from qexport.bundle.publishing import check_output
from qexport.commands import output
from qexport.commands.progress import duration
from qexport.errors import InputError
from qexport.host.redaction import last_name
from qexport.host.sdk import check_host
from qexport.plan.host import host_warnings
from qexport.plan.options import MAX_KL
from qexport.plan.plan import Plan


def export(
    context_: typer.Context,
    model: Annotated[str, typer.Argument(help="A short name, a Hub id, a folder or a .pth.", show_default=False)],
    soc: Annotated[str | None, Option(help="The chip, such as SM8550. Required; see `qexport socs`.")] = None,
    mode: Annotated[str, Option(help="hybrid, kv (no prefill method) or lookahead.")] = "hybrid",
    layout: Annotated[str, Option(help="qnn for qnn_llama_runner, or generic for llama_main.")] = "qnn",
    recipe: Annotated[str | None, Option(help="A name, auto, or a YAML file. Default: the chip's.")] = None,
    context: Annotated[int, Option(help="Tokens of prompt and answer together.")] = 1024,
    prefill: Annotated[int | None, Option(help="Tokens in a prefill call. Default: 128.")] = None,
    calib: Annotated[str | None, Option(help="An lm-eval task, a file or hf:OWNER/NAME. Default: WikiText.")] = None,
    calib_tokens: Annotated[int | None, Option(help="Default: 4096, and up to 16384 for 4-bit weights.")] = None,
    eval_text: Annotated[
        str | None, Option(help="A file or hf:OWNER/NAME to measure quality on. Default: held-out text.")
    ] = None,
    eval_tokens: Annotated[int, Option(help="Tokens to measure quality on.")] = 4096,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the Hub repository.")] = None,
    adapter: Annotated[str | None, Option(help="A PEFT LoRA adapter to merge: a folder or a Hub id.")] = None,
    shards: Annotated[int | None, Option(help="QNN contexts to split into. Default: as few as fit.")] = None,
    runtime: Annotated[str | None, Option(help="The ExecuTorch release on the device. Default: 1.4 or later.")] = None,
    emulator: Annotated[bool, Option("--emulator", help="Write a file that the x86 emulator loads.")] = False,
    verify: Annotated[bool, Option(help="Run the emulator check and measure quality.")] = True,
    max_kl: Annotated[float, Option(help="The highest KL from float. With auto and no size: 0.05.")] = MAX_KL,
    max_size: Annotated[str | None, Option(metavar="SIZE", help="The most that may go to the device: 120MB.")] = None,
    tune: Annotated[int | None, Option(metavar="TOKENS", help="Distil from the float model on so many.")] = None,
    device: Annotated[str, Option(help="cpu, cuda or auto: where to quantize and measure.")] = "cpu",
    out: Annotated[str | None, Option(help="The bundle's folder. Default: named after the export.")] = None,
    force: Annotated[bool, Option("--force", help="Replace a bundle that is already there.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the checked plan; read no weights.")] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Export a model for a chip. The word `export` may be left out."""
    if soc is None:
        raise InputError(
            "--soc is required: a file runs only on the chip it was compiled for. `qexport socs` lists them."
        )
    if not dry_run:
        check_host()
    # What was left out stays so, since one default depends on the recipe.
    given = {name: value for name, value in context_.params.items() if _was_given(context_, name)}
    plan = api.plan_export(**{name: value for name, value in given.items() if name not in ("dry_run", "as_json")})
    if dry_run:
        check_output(Path(plan.out), plan.force)
        plan = plan.model_copy(update={"warnings": plan.warnings + host_warnings(plan)})
        shown = Plan.model_validate(_without_folders(plan.model_dump()))
        output.print_json(shown) if as_json else _print_plan(shown)
        return
    for note in plan.notes:
        output.print_labelled("Note", "cyan", note)
    for warning in plan.warnings:
        output.warn(warning)
    with output.showing_progress() as listener:
        bundle = api.run_plan(plan, listener)
    output.print_json(bundle.manifest) if as_json else _print_summary(bundle)
    for warning in bundle.manifest.warnings:
        if warning not in plan.warnings:
            output.warn(warning)


def _was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _without_folders(value: Any) -> Any:
    """Output gets pasted and logged, so it has only the last name of each local path, which a plan holds absolute."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    return last_name(value) if isinstance(value, str) else value


def _print_plan(plan: Plan) -> None:
    model, estimates, recipe = plan.architecture, plan.estimates, plan.recipe_details
    output.print_fields(
        {
            "Model": f"{plan.model} ({model.model_type}, {model.layers} layers)",
            "Target": target_line(plan, plan.htp),
            "Recipe": f"{plan.recipe}: {recipe.description if plan.chooses_mix else recipe.summary}.",
            "Calibration": f"{plan.calib_tokens:,} tokens of {plan.calib_file or plan.calib_task or 'wikitext'}",
            "File": f"about {size(estimates.file_bytes)}; a token reads {size(estimates.bytes_per_token)} of weights",
            "Cache": f"{plan.kv_bits}-bit, {size(estimates.cache_bytes)}",
            "Predicted speed": speed_line(plan.speed),
            "Device memory": f"about {size(estimates.device_memory_bytes)}",
            "Host": f"about {size(estimates.host_memory_bytes)} of memory, {size(estimates.disk_bytes)} of disk",
            "Time": f"about {duration(estimates.seconds)} on this host's CPU, from an empty cache",
            "Bundle": plan.out,
        }
        | ({"Notes": "\n".join(plan.notes)} if plan.notes else {})
    )
    for warning in plan.warnings:
        output.warn(warning)


def _print_summary(bundle: Bundle) -> None:
    manifest = bundle.manifest
    output.out.print()
    output.print_fields({"Bundle": bundle.path.name} | summary_rows(manifest))
    if manifest.quality and manifest.quality.answers:
        output.out.print()
        answers = ((item.prompt, item.float_answer, item.quantized_answer) for item in manifest.quality.answers)
        output.print_table(
            ("Prompt", "Float", "Quantized"), ([" ".join(text.split()) for text in row] for row in answers)
        )
    output.out.print(f"\nOn the device, in the bundle's folder:\n{runner_command(manifest)}", soft_wrap=True)
