"""A finished export in words: the runner's command, the summary's rows and the bundle's README."""

import re
import shlex
from pathlib import Path

import jinja2

from qexport import runners
from qexport.bundle.answer_report import AnswerShares
from qexport.bundle.manifest import (
    PROGRAM,
    RECIPE,
    AnyManifest,
    Manifest,
    PictureQuality,
    Pictures,
    Quality,
    Tuning,
)
from qexport.files.printable import printable
from qexport.host.redaction import last_name
from qexport.plan.speed import PROMPT_TOKENS, Speed
from qexport.runners import android
from qexport.runners.invocation import PROMPT_FILE
from qexport.runners.records import runner_temperature
from qexport.runners.target import Target

USUAL_TEMPERATURE = 0.8
CONTRACT_ONLY = "the runner's contract only (--no-verify)"
PIPE = "\0"  # stands for `|` in a code span; no text can hold it, since control characters are written out


def runner_command(manifest: Manifest, *prompt: str) -> str:
    runner, setup = manifest.settings.runner, manifest.runner
    arguments = runner.arguments(manifest.settings, setup)
    return shlex.join([f"./{runner.program}", *arguments, *(prompt or runner.greeting(setup))])


def runner_files(manifest: Manifest) -> list[str]:
    """The bundle's files that go to a device for the command-line runner."""
    return [PROGRAM, *manifest.runner.runner_files(manifest.files)]


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def quality_line(quality: Quality) -> str:
    return (
        f"perplexity {quality.perplexity_change:+.1%} ± {quality.perplexity_change_error:.1%}, KL {quality.kl:.4f}, "
        f"top-1 agreement {quality.top1_agreement:.1%}, on {quality.tokens:,} tokens of {quality.text}"
    )


def picture_quality_line(quality: PictureQuality) -> str:
    return (
        f"KL {quality.kl:.4f}, top-1 agreement {quality.top1_agreement:.1%}, "
        f"on {quality.tokens:,} tokens of answers about {quality.pictures} pictures"
    )


def pictures_line(pictures: Pictures) -> str:
    unseen = f"; {picture_quality_line(pictures.quality)} that were held out" if pictures.quality else ""
    return f"{pictures.format.side} x {pictures.format.side} pixels, calibrated on {pictures.calibration}{unseen}"


def answers_line(answers: AnswerShares) -> str:
    calls = "" if answers.tool_calls is None else f"{answers.tool_calls:.1%} of the tool calls equal, "
    return (
        f"of {answers.count}, {answers.exact:.1%} exact (float: {answers.float_exact:.1%}), {calls}"
        f"{answers.same_as_float:.1%} the same as float's"
    )


def tuning_line(tuning: Tuning) -> str:
    line = f"{tuning.tokens:,} tokens took the held-out KL from {tuning.kl_before:.4f} to {tuning.kl_after:.4f}"
    if tuning.changed_codes:
        line += f" with {tuning.changed_codes:,} codes changed"
    return line if tuning.kept else f"{line}, so the untuned model was kept"


def bits_table(manifest: Manifest) -> list[list[str]]:
    """A header and then a row for each layer. 4/16 stands for 4 bits in blocks of 16."""
    model = manifest.model.architecture
    names = list(dict.fromkeys(name for layer in range(model.layers) for name in model.projections_of(layer)))
    rows = [["Layer", *names]]
    for layer in range(model.layers):
        forms = {name: manifest.recipe.format_of(name, layer, model.layers) for name in model.projections_of(layer)}
        cells = {name: f"{form.bits}/{form.block}" if form.block else str(form.bits) for name, form in forms.items()}
        rows.append([str(layer), *(cells.get(name, "") for name in names)])
    return rows


def predicted_rates(speed: Speed) -> dict[str, str]:
    """For `decode` and `prefill`."""
    return {
        kind: "{:,.0f} tokens/s ({:,.0f} to {:,.0f})".format(
            *(getattr(speed, f"{kind}_tokens_per_second{end}") for end in ("", "_low", "_high"))
        )
        for kind in ("decode", "prefill")
    }


def speed_line(speed: Speed) -> str:
    rates = ", ".join(f"{kind} {rate}" for kind, rate in predicted_rates(speed).items())
    first = f"first token {1000 * speed.first_token_seconds:,.0f} ms after a prompt of {PROMPT_TOKENS}"
    picture = f", {1000 * speed.encoder_seconds:,.0f} ms to encode a picture" if speed.encoder_seconds else ""
    return f"{rates}, {first}{picture}. From {speed.basis}"


def target_line(target: Target, htp: int) -> str:
    prefill = f", prefill {target.prefill}" if target.prefill else ""
    shards = f", {len(target.shards)} shards" if len(target.shards) > 1 else ""
    return f"{target.soc} (HTP V{htp}), {target.kind}, context {target.context}{prefill}{shards}"


def summary_rows(manifest: AnyManifest) -> dict[str, str]:
    model, settings, calibration = manifest.model, manifest.settings, manifest.calibration
    bundle = manifest if isinstance(manifest, Manifest) else None
    rows = {
        "Model": last_name(model.location) + ("" if model.architecture.tested else " (untested architecture)"),
        "Adapter": model.adapter and last_name(model.adapter.location),
        "Target": target_line(bundle.settings, bundle.settings.htp) if bundle else f"context {settings.context}",
        "Recipe": f"{manifest.recipe.name}, {settings.kv_bits}-bit cache"
        + (f"; {manifest.mix.aim}, as in {RECIPE}" if manifest.mix else ""),
        "Size": size(manifest.model_bytes),
        "Calibration": f"{calibration.tokens:,} tokens of {calibration.name}",
        "Tuning": manifest.tuning and tuning_line(manifest.tuning),
        "Verified": bundle and (bundle.verification.summary if bundle.verification else CONTRACT_ONLY),
        "Quality": quality_line(manifest.quality) if manifest.quality else "not measured (--no-verify)",
        "Pictures": manifest.pictures and pictures_line(manifest.pictures),
        "Answers": manifest.answers and answers_line(manifest.answers),
        "Predicted speed": bundle and bundle.speed and speed_line(bundle.speed),
    }
    return {name: str(value) for name, value in rows.items() if value}


def code_span(text: str) -> str:
    """Text that stays text in Markdown, once `with_pipes` has seen the line that it stands in."""
    text = " ".join(printable(text).split()).replace("|", PIPE)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def with_pipes(page: str) -> str:
    """A code span's `|` needs a backslash in a table's row. Anywhere else the backslash would show."""
    return "\n".join(line.replace(PIPE, "\\|" if line.startswith("|") else "|") for line in page.split("\n"))


def readme_of(manifest: AnyManifest) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, *runners.__path__]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["code"] = code_span
    if not isinstance(manifest, Manifest):
        template = environment.get_template("quantized.md.jinja")
        return with_pipes(template.render(**dict(manifest), rows=summary_rows(manifest)))
    settings, scale = manifest.settings, manifest.runner.logits_scale
    page = environment.get_template("readme.md.jinja").render(
        **dict(manifest),
        rows=summary_rows(manifest),
        bits=bits_table(manifest) if manifest.mix else [],
        command=runner_command(manifest),
        tokenized_command=runner_command(manifest, "--tokenized_prompt", PROMPT_FILE),
        chat_template=any(name.startswith(("chat_template", "additional_chat")) for name in manifest.files),
        runner_files=runner_files(manifest),
        newest_runner=settings.runner.newest_release(settings),
        longest_prompt=settings.longest_runner_prompt,
        usual_temperature=USUAL_TEMPERATURE,
        temperature=scale and runner_temperature(USUAL_TEMPERATURE, scale),
        android_obstacle=settings.runner.android_obstacle(settings, manifest.model.architecture),
        maven_executorch=android.EXECUTORCH_BY_MASK_RANK[settings.mask_rank],
        maven_qnn=android.qnn_runtime(manifest.versions["qnn"]),
    )
    return with_pipes(page)
