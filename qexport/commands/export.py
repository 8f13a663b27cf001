"""`qexport export`, and its halves `quantize` and `compile`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from qexport import api
from qexport.api import Quantized
from qexport.batch.chips import MakePlan, chip_names, plan_chips, run_chips
from qexport.bundle.describe import runner_command, size, speed_line, summary_rows, target_line
from qexport.bundle.manifest import Manifest
from qexport.bundle.publishing import check_output
from qexport.commands import output
from qexport.commands.progress import Countdown, duration
from qexport.commands.prompt_flags import MaxPerplexity, MinExact, System, TemplateOption, Tools
from qexport.errors import InputError
from qexport.host.redaction import last_name
from qexport.host.sdk import check_compiler
from qexport.plan.host_needs import host_warnings
from qexport.plan.options import MAX_KL
from qexport.plan.plan import BundlePlan, Plan
from qexport.worker.dry_run import dry_run_warnings

Model = Annotated[str, typer.Argument(help="A short name, a Hub id, a folder or a .pth.", show_default=False)]
Soc = Annotated[str | None, Option(help="The chip, such as SM8550. Required; see `qexport socs`.")]
Socs = Annotated[
    list[str] | None, Option(help="The chip, such as SM8550. Required; see `qexport socs`. A,B writes OUT/A and OUT/B.")
]
Mode = Annotated[str, Option(help="hybrid, kv (no prefill method) or lookahead.")]
Layout = Annotated[str, Option(help="qnn for qnn_llama_runner, or generic for llama_main.")]
Recipe = Annotated[str | None, Option(help="A name, auto, or a YAML file. Default: the chip's.")]
Context = Annotated[int, Option(help="Tokens of prompt and answer together.")]
Prefill = Annotated[int | None, Option(help="Tokens in a prefill call. Default: 128.")]
Calib = Annotated[str | None, Option(help="An lm-eval task, a file, a folder or hf:OWNER/NAME. Default: WikiText.")]
CalibTokens = Annotated[int | None, Option(help="Default: 4096, and up to 16384 for 4-bit weights.")]
EvalText = Annotated[str | None, Option(help="Data to measure quality on, as for --calib. Default: held-out text.")]
EvalTokens = Annotated[int, Option(help="Tokens to measure quality on.")]
Images = Annotated[
    str | None, Option(metavar="FOLDER", help="Export the image encoder too, calibrated on these pictures.")
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the Hub repository.")]
Adapter = Annotated[str | None, Option(help="A PEFT LoRA adapter to merge: a folder, a Hub id, or none.")]
Shards = Annotated[int | None, Option(help="QNN contexts to split into. Default: as few as fit.")]
Runtime = Annotated[str | None, Option(help="The ExecuTorch release on the device. Default: 1.4 or later.")]
Emulator = Annotated[bool, Option("--emulator", help="Write a file that the x86 emulator loads.")]
AttentionSinks = Annotated[
    bool, Option("--attention-sinks", help="Also write evictor.pte, with which the runner goes on past the context.")
]
MaxKl = Annotated[float, Option(help="The highest KL from float. With auto and no size: 0.05.")]
MaxSize = Annotated[str | None, Option(metavar="SIZE", help="The most that may go to the device: 120MB.")]
Device = Annotated[str, Option(help="cpu, cuda or auto: where to quantize and measure.")]
Out = Annotated[str | None, Option(help="The folder to write. Default: named after the model and its settings.")]
Force = Annotated[bool, Option("--force", help="Replace what qexport wrote there before.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the checked plan; read no weights.")]


def export(
    context_: typer.Context,
    model: Model,
    soc: Socs = None,
    mode: Mode = "hybrid",
    layout: Layout = "qnn",
    recipe: Recipe = None,
    context: Context = 1024,
    prefill: Prefill = None,
    calib: Calib = None,
    calib_tokens: CalibTokens = None,
    eval_text: EvalText = None,
    eval_tokens: EvalTokens = 4096,
    images: Images = None,
    revision: Revision = None,
    adapter: Adapter = None,
    shards: Shards = None,
    runtime: Runtime = None,
    emulator: Emulator = False,
    attention_sinks: AttentionSinks = False,
    verify: Annotated[bool, Option(help="Run the emulator check and measure quality.")] = True,
    max_kl: MaxKl = MAX_KL,
    max_size: MaxSize = None,
    system: System = None,
    tools: Tools = None,
    template_option: TemplateOption = None,
    max_perplexity: MaxPerplexity = None,
    min_exact: MinExact = None,
    device: Device = "cpu",
    out: Out = None,
    force: Force = False,
    dry_run: DryRun = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Quantize a model and compile it for a chip. The word `export` may be left out."""
    _run(api.plan_export, context_)


def quantize(
    context_: typer.Context,
    model: Model,
    soc: Soc = None,
    recipe: Recipe = None,
    context: Context = 1024,
    calib: Calib = None,
    calib_tokens: CalibTokens = None,
    eval_text: EvalText = None,
    eval_tokens: EvalTokens = 4096,
    images: Images = None,
    revision: Revision = None,
    adapter: Adapter = None,
    verify: Annotated[bool, Option(help="Measure quality.")] = True,
    max_kl: MaxKl = MAX_KL,
    max_size: MaxSize = None,
    mode: Mode = "hybrid",
    layout: Layout = "qnn",
    prefill: Prefill = None,
    system: System = None,
    tools: Tools = None,
    template_option: TemplateOption = None,
    max_perplexity: MaxPerplexity = None,
    min_exact: MinExact = None,
    device: Device = "cpu",
    out: Out = None,
    force: Force = False,
    dry_run: DryRun = False,
    as_json: output.JsonFlag = False,
) -> None:
    """The first half of an export. It needs no QNN. The mode, layout and prefill only guide auto and the estimates."""
    _run(api.plan_quantize, context_, compiles=False)


def compile_(
    context_: typer.Context,
    model: Annotated[str, typer.Argument(metavar="FOLDER", help="A quantized model or a bundle.", show_default=False)],
    soc: Socs = None,
    mode: Mode = "hybrid",
    layout: Layout = "qnn",
    prefill: Prefill = None,
    shards: Shards = None,
    runtime: Runtime = None,
    emulator: Emulator = False,
    attention_sinks: AttentionSinks = False,
    verify: Annotated[bool, Option(help="Run the emulator check.")] = True,
    max_size: MaxSize = None,
    out: Out = None,
    force: Force = False,
    dry_run: DryRun = False,
    as_json: output.JsonFlag = False,
) -> None:
    """The second half of an export: make a bundle for a chip. It needs no checkpoint."""
    _run(api.plan_compile, context_)


def _run(make_plan: MakePlan, context: typer.Context, compiles: bool = True) -> None:
    # What was left out stays so, since one default depends on the recipe.
    given = {name: value for name, value in context.params.items() if _was_given(context, name)}
    dry_run, as_json = given.pop("dry_run", False), given.pop("as_json", False)
    if "soc" not in given:
        raise InputError(
            "--soc is required: a file runs only on the chip it was compiled for. `qexport socs` lists them."
        )
    socs = chip_names(given.pop("soc"))
    if len(socs) > 1 and not compiles:
        raise InputError(
            f"--soc names {len(socs)} chips, and quantize writes one model, with one chip's recipe. "
            "Name the oldest of them, and give them all to `qexport compile`."
        )
    if compiles and not dry_run:
        check_compiler()
    if len(socs) > 1:
        plans = plan_chips(make_plan, socs=socs, **given)
        _show_plans(plans, as_json) if dry_run else _carry_out_all(plans, as_json)
        return
    plan = make_plan(soc=socs[0], **given)
    if dry_run:
        check_output(Path(plan.out), plan.force)
        [shown] = _as_shown([plan])
        output.print_json(shown) if as_json else _print_plan(shown)
    elif as_json:
        output.print_json(_carry_out(plan, summarize=False).manifest)
    else:
        _carry_out(plan, summarize=True)


def _carry_out(plan: BundlePlan, summarize: bool) -> Quantized:
    for note in plan.notes:
        output.print_labelled("Note", "cyan", note)
    for warning in plan.warnings:
        output.warn(warning)
    with output.showing_progress(Countdown(plan.estimates)) as listener:
        result = api.run_plan(plan, listener)
    if summarize:
        _print_summary(result)
    for warning in result.manifest.warnings:
        if warning not in plan.warnings:
            output.warn(warning)
    return result


def _carry_out_all(plans: list[BundlePlan], as_json: bool) -> None:
    def carry_out(plan: BundlePlan) -> Quantized:
        output.print_labelled("Chip", "bold", plan.soc)
        return _carry_out(plan, summarize=not as_json)

    results = run_chips(plans, carry_out)
    error = results.error
    if as_json:
        manifests = {soc: bundle.manifest for soc, bundle in results.bundles.items()}
        output.print_json({"bundles": manifests} | ({"error": error.details()} if error else {}))
    if error:  # raising it would print a second JSON document
        output.print_error(error)
        raise typer.Exit(error.exit_code)


def _show_plans(plans: list[BundlePlan], as_json: bool) -> None:
    shown = _as_shown(plans)
    if as_json:
        output.print_json({"plans": {plan.soc: plan for plan in shown}})
        return
    for index, plan in enumerate(shown):
        if index:
            output.out.print()
        _print_plan(plan)


def _as_shown(plans: list[BundlePlan]) -> list[BundlePlan]:
    """For a dry run: with the warnings that a run would add, and without folders."""
    about_data = iter(dry_run_warnings([plan for plan in plans if isinstance(plan, Plan)]))
    warned = (
        plan.model_copy(update={"warnings": plan.warnings + host_warnings(plan) + next(about_data, [])})
        for plan in plans
    )
    return [plan.model_validate(_without_folders(plan.model_dump())) for plan in warned]


def _was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _without_folders(value: Any) -> Any:
    """Output gets pasted and logged, so it has only the last name of each local path, which a plan holds absolute."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    return last_name(value) if isinstance(value, str) else value


def _print_plan(plan: BundlePlan) -> None:
    model, estimates, recipe = plan.architecture, plan.estimates, plan.recipe_details
    calibration = {}
    if isinstance(plan, Plan):
        text = plan.calib_file or plan.calib_task or "wikitext"
        calibration = {"Calibration": f"{plan.calib_tokens:,} tokens of {text}"}
        if vision := model.vision:
            calibration["Pictures"] = f"{len(plan.picture_identity)} are used; each takes {vision.rows} tokens"
    output.print_fields(
        {
            "Model": f"{plan.model} ({model.model_type}, {model.layers} layers)",
            "Target": target_line(plan, plan.htp),
            "Recipe": f"{plan.recipe}: {recipe.description if plan.workload.chooses_mix else recipe.summary}.",
            **calibration,
            "File": f"about {size(estimates.file_bytes)}; a token reads {size(estimates.bytes_per_token)} of weights",
            "Cache": f"{plan.kv_bits}-bit, {size(estimates.cache_bytes)}",
            "Predicted speed": speed_line(plan.speed),
            "Device memory": f"about {size(estimates.device_memory_bytes)}",
            "Host": f"about {size(estimates.host_memory_bytes)} of memory, {size(estimates.disk_bytes)} of disk",
            "Time": f"about {duration(estimates.seconds)} on this host's CPU, from an empty cache",
            "Bundle" if plan.workload.compiles else "Folder": plan.out,
        }
        | ({"Notes": "\n".join(plan.notes)} if plan.notes else {})
    )
    for warning in plan.warnings:
        output.warn(warning)


def _print_summary(result: Quantized) -> None:
    manifest = result.manifest
    output.out.print()
    output.print_fields(
        {"Bundle" if isinstance(manifest, Manifest) else "Folder": result.path.name} | summary_rows(manifest)
    )
    if manifest.quality and manifest.quality.answers:
        output.out.print()
        answers = ((item.prompt, item.float_answer, item.quantized_answer) for item in manifest.quality.answers)
        output.print_table(
            ("Prompt", "Float", "Quantized"), ([" ".join(text.split()) for text in row] for row in answers)
        )
    if isinstance(manifest, Manifest):
        output.out.print(f"\nOn the device, in the bundle's folder:\n{runner_command(manifest)}", soft_wrap=True)
    else:
        output.out.print("\nMake a bundle of it with `qexport compile`, on Linux x86-64.", soft_wrap=True)
