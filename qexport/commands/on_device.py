"""`qexport inspect`, `deploy`, `explain` and `doctor`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from qexport import device
from qexport.bundle.describe import predicted_rates, size
from qexport.commands import output
from qexport.commands.prompt_flags import Image, System, TemplateOption, Tools
from qexport.commands.use import BundleArgument
from qexport.device.logs import printable, read_log
from qexport.errors import GateError, InputError, QexportError
from qexport.files.paths import user_path
from qexport.runners.invocation import EXAMPLE_PROMPT
from qexport.runners.table import RUNNERS


def inspect(
    path: Annotated[Path, Argument(help="A bundle, or a .pte from any exporter.", show_default=False)],
    soc: Annotated[str | None, Option(help="The device's chip.")] = None,
    qnn_version: Annotated[str | None, Option(help="The QNN runtime on the device, such as 2.37.")] = None,
    runtime: Annotated[str | None, Option(help="The ExecuTorch release on the device, such as 1.2.")] = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Describe a file, and say whether it runs on a given target."""
    found = device.inspect(path, soc=soc, qnn_version=qnn_version, runtime=runtime)
    found = found.model_copy(update={"path": Path(found.path.name)})  # the report gets pasted, and folders are private
    if as_json:
        output.print_json(found)
    else:
        output.print_fields(_inspection_rows(found))
        if found.checks:
            output.out.print()
            _print_checks(found.checks)
    if not found.runs:
        raise Exit(GateError.exit_code)


def _inspection_rows(found: device.Inspection) -> dict[str, str]:
    rows = {"File": str(found.path), "Backend": ", ".join(found.backends) or "none: portable CPU kernels"}
    if chip := found.chip:
        rows["SoC"] = f"{chip.soc} (HTP V{chip.htp}, {chip.vtcm_mb} MB of VTCM)"
        rows["QNN"] = f"{found.qnn_version}; an older runtime refuses it" if found.qnn_version else "unknown"
        rows["Shards"] = f"{found.shards}, weights {'shared' if chip.weight_sharing else 'not shared'} between methods"
    rows["Methods"] = ", ".join(found.methods)
    if found.cpu_operators:
        rows["On the CPU"] = ", ".join(found.cpu_operators)
    if layout := found.layout:
        rows["Mode"] = f"{layout.kind}, context {layout.context}" + (
            f", prefill {layout.prefill}" if layout.prefill else ""
        )
        rows["Cache"] = f"{layout.kv_bits}-bit" if layout.kv_bits else "of an unknown type"
    if found.recipe:
        rows["Recipe"] = f"{found.recipe.name}: " + found.recipe.summary.replace("; ", "\n")
    rows["Runner"] = (
        f"{layout.program} of ExecuTorch {layout.runners}"
        if layout
        else f"not a file for {' or '.join(runner.program for runner in RUNNERS.values())}"
    )
    if found.android_obstacle:
        rows["Android"] = f"the stock module cannot load it: {found.android_obstacle}"
    else:
        rows["Android"] = "the stock module loads it" + (
            ", from 1.3 on" if layout and layout.needs_1_3_on_android else ""
        )
    shares = [f"{size(count)} ({count / found.file_bytes:.1%}) {name}" for name, count in found.bytes.items()]
    rows["Size"] = "\n  ".join([size(found.file_bytes), *shares])
    if found.projection_bytes:
        rows["Weights"] = f"about {size(found.projection_bytes)} for each copy of the layers and the head"
    return rows


def _print_checks(checks: Iterable[device.Check]) -> None:
    rows = ((check.name, check.status, check.detail + (f"\nFix: {check.fix}" if check.fix else "")) for check in checks)
    output.print_table(("Check", "Result", "Detail"), rows)


def deploy(
    bundle: BundleArgument,
    runner: Annotated[Path | None, Option(help="The bundle's runner, built for Android.")] = None,
    qnn_libs: Annotated[Path | None, Option(help="A QNN SDK, or a folder of its device libraries.")] = None,
    serial: Annotated[str | None, Option(help="The device, if there are several.")] = None,
    prompt: Annotated[str, Option(help="The user's turn.")] = EXAMPLE_PROMPT,
    image: Image = None,
    system: System = None,
    tools: Tools = None,
    template_option: TemplateOption = None,
    temperature: Annotated[
        float, Option(help="As in transformers; 0 is greedy. It is converted for the runner.")
    ] = 0.0,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the adb commands; ask no device.")] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Push a bundle to a device over adb, and run a prompt there."""
    options: dict[str, Any] = {
        "runner": runner,
        "qnn_libs": qnn_libs,
        "serial": serial,
        "prompt": prompt,
        "image": image or (),
        "system": system,
        "tools": tools,
        "template_option": template_option or (),
        "temperature": temperature,
    }
    if dry_run:
        with output.showing_progress() as listener:
            commands = device.deploy_commands(bundle, listener=listener, **options)
        if as_json:
            output.print_json(commands)
        else:
            print("\n".join(commands))
        return
    if runner is None or qnn_libs is None:
        raise InputError("deploy needs --runner and --qnn-libs. Without them, --dry-run shows what it would do.")
    with output.showing_progress() as listener:
        run = device.deploy(bundle, listener=listener, **options)
    if as_json:
        output.print_json(run)
        return
    print(printable(run.text), end="\n\n")
    predicted = predicted_rates(run.predicted) if run.predicted else {}
    output.print_fields(
        {
            "Prefill": _speed(run.prompt_tokens, run.prefill_tokens_per_second, predicted.get("prefill")),
            "Decode": _speed(run.generated_tokens, run.decode_tokens_per_second, predicted.get("decode")),
        }
    )


def _speed(tokens: int, rate: float | None, predicted: str | None) -> str:
    measured = f"{tokens} tokens" + (f", {rate:.1f} tokens/s" if rate else "")
    return f"{measured}; predicted: {predicted}" if predicted else measured


def explain(
    log: Annotated[
        str, Argument(help="A runner's log or a logcat. Default: standard input.", show_default=False)
    ] = "-",
    as_json: output.JsonFlag = False,
) -> None:
    """Find the cause of a failure in a log."""
    if log != "-":
        try:
            with user_path(log).open("rb") as file:
                text = read_log(file, log)
        except OSError as error:
            raise InputError(f"Cannot read the log {log}: {error.strerror}. Check the path.") from error
    elif sys.stdin.isatty():
        raise InputError("There is no log to read. Name a file, or pipe one in: `adb logcat -d | qexport explain`.")
    else:
        text = read_log(sys.stdin.buffer, "on standard input")
    explanation = device.explain(text)
    if as_json:
        output.print_json(explanation)
    else:
        print(explanation)


def doctor(as_json: output.JsonFlag = False) -> None:
    """Check that this machine can export and deploy."""
    with output.showing_progress() as listener:
        checks = device.doctor(listener=listener)
    if as_json:
        output.print_json(checks)
    else:
        _print_checks(checks)
    if any(check.status == "failed" for check in checks):
        raise Exit(QexportError.exit_code)
