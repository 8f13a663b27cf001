"""The quality table of docs/measurements.md and its plot, and further rows: key outliers, a long context and more.

python benchmarks/quality.py CALIBRATION.txt EVALUATION.txt WORK_DIR [ROW ...]

A row whose bundle or result is already in WORK_DIR is not made again, nor is ExecuTorch's file if speed.py left it
there. WORK_DIR/quality.svg plots the rows.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import qexport
from qexport.runners.records import DECODE, PREFILL

PEER = [sys.executable, Path(__file__).with_name("executorch_exporter.py")]
PEER_KL = 0.012  # of its file without shared weights, on the emulator, over the first 768 tokens
EVALUATION_TOKENS, EMULATOR_TOKENS, OTHER_TOKENS = 8192, 768, 2048
OTHER_TEXTS = {"chat": Path(__file__).with_name("chat.txt"), "code": Path(argparse.__file__)}
OUTLIER = 100
SOC = "SA8255"  # it has the HTP of SM8550, and QNN simulates its speed
LARGER = {"model": "smollm2_360m", "eval_tokens": 4096}
UNVERIFIED = {"verify": False}  # the integers are the same, and speed.py verifies the default
PLOTTED = {
    "default": "default",
    "16a8w": "16a8w",
    "16a4w": "16a4w",
    "120MB": "--max-size 120MB",
    "auto-kl": "auto --max-kl 0.035",
}

# name: (export options, the extra measurements)
ROWS = {
    "default": (UNVERIFIED, {"other texts"}),
    "16a8w": (UNVERIFIED | {"recipe": "16a8w"}, set()),
    "16a4w": (UNVERIFIED | {"recipe": "16a4w"}, set()),
    "120MB": (UNVERIFIED | {"max_size": "120MB"}, set()),
    "auto-kl": (UNVERIFIED | {"recipe": "auto", "max_kl": 0.035}, set()),
    "360m": (LARGER | {"calib_tokens": 13_312}, set()),
    "360m-auto-size": (LARGER | UNVERIFIED | {"recipe": "auto", "max_size": "318MB"}, set()),
    "360m-auto-kl": (LARGER | UNVERIFIED | {"recipe": "auto", "max_kl": 0.025}, set()),
    "granite": ({"model": "ibm-granite/granite-4.0-350m", "calib_tokens": 10_240, "eval_tokens": 4096}, set()),
    "emulated": ({}, {"emulator"}),
    "v69": ({"soc": "SM8450"}, set()),
    "offline": ({"calib": None}, {"other texts"}),
    "outliers": (UNVERIFIED | {"model": "outliers", "soc": "SM8450", "mode": "kv", "calib_tokens": 2048}, set()),
    "context-4096": (UNVERIFIED | {"context": 4096, "mode": "kv"}, set()),
    "1.7b": ({"model": "smollm2_1_7b", "calib_tokens": 4096, "eval_tokens": 2048}, set()),
}


def save_model_with_key_outliers(folder):
    """SmolLM2-135M with one RoPE pair of every key head larger, and of every query head smaller: the same in float."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    size = model.config.head_dim
    for layer in model.model.layers:
        for projection, factor in ((layer.self_attn.k_proj, OUTLIER), (layer.self_attn.q_proj, 1 / OUTLIER)):
            projection.weight.data.view(-1, size, model.config.hidden_size)[:, [5, 5 + size // 2]] *= factor
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def measure(name, calibration, evaluation, work):
    changes, extras = ROWS[name]
    options = {"model": "smollm2_135m", "soc": SOC, "calib": calibration, "eval_tokens": EVALUATION_TOKENS}
    options |= changes
    folder = work / f"{name}-bundle"
    if folder.exists():
        bundle = qexport.Bundle.open(folder)
    else:
        if options["model"] == "outliers":
            options["model"] = save_model_with_key_outliers(work / "checkpoint-with-outliers")
        bundle = qexport.export(**options, eval_text=evaluation, out=folder)

    quality = bundle.manifest.quality
    if quality is None or (quality.text, quality.tokens) != (evaluation.name, options["eval_tokens"]):
        quality = bundle.evaluate(eval_text=evaluation, eval_tokens=options["eval_tokens"]).quality
    results = {"evaluation": quality}
    for label, text in OTHER_TEXTS.items() if "other texts" in extras else ():
        results[label] = bundle.evaluate(eval_text=text, eval_tokens=OTHER_TOKENS).quality
    for backend in ("sim", "emulator") if "emulator" in extras else ():
        results[backend] = bundle.evaluate(eval_text=evaluation, eval_tokens=EMULATOR_TOKENS, backend=backend).quality
    facts = {
        "bytes": bundle.manifest.files["model.pte"].bytes,
    }
    facts |= {method: cost.microseconds for method, cost in bundle.manifest.compilation.simulated.items()}
    return facts | {key: got.model_dump() for key, got in results.items()}


def peer_result(calibration, work):
    folder = work / "executorch"
    if not (folder / "file.json").exists():
        for command in (["prepare", folder], ["export", folder, calibration, SOC]):
            subprocess.run([*PEER, *command], check=True, capture_output=True)
    return json.loads((folder / "file.json").read_text()) | {"evaluation": {"kl": PEER_KL}}


def table_row(name, result):
    main = result["evaluation"]
    cells = [
        name,
        f"{result['bytes'] / 1e6:.0f} MB",
        f"{main['perplexity_change']:+.1%} ± {main['perplexity_change_error']:.1%}",
        f"{main['kl']:.4f}",
        f"{main['top1_agreement']:.1%}",
        *(f"{result[method] / 1e3:.2f} ms" if method in result else "" for method in (DECODE, PREFILL)),
        *(f"{result[key]['kl']:.4f}" if key in result else "" for key in ("chat", "code", "sim", "emulator")),
    ]
    return f"| {' | '.join(cells)} |"


def plot(results, peer, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for label, result in (results | {"ExecuTorch": peer}).items():
        point, on_left = (result[DECODE] / 1e3, result["evaluation"]["kl"]), result is peer or label.startswith("auto")
        axes.plot(*point, "sk" if result is peer else "oC3" if label == "default" else "oC0")
        text, side = f"{label}\n{result['bytes'] / 1e6:.0f} MB", "right" if on_left else "left"
        shift = (-7 if on_left else 7, -9 if label == "default" else 0)
        axes.annotate(text, point, xytext=shift, textcoords="offset points", ha=side, va="center")
    axes.set(xlabel="Predicted time of a decode step on SM8550's HTP, ms", ylabel="KL from float", yscale="log")
    axes.margins(0.1, 0.12)
    axes.set_xlim(left=1.5)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("calibration", "evaluation", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    print("| Row | File | Perplexity | KL | Top-1 | Decode | Prefill | KL: chat | code | 768 simulated | emulated |")
    print("|---" * 11 + "|")
    for name in arguments.rows:
        file = arguments.work / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(name, arguments.calibration, arguments.evaluation, arguments.work)))
        print(table_row(name, json.loads(file.read_text())), flush=True)
    if set(PLOTTED) <= set(arguments.rows):
        peer = peer_result(arguments.calibration, arguments.work)
        results = {label: json.loads((arguments.work / f"{name}.json").read_text()) for name, label in PLOTTED.items()}
        for label, result in results.items():
            print(
                f"{label} to ExecuTorch's:", *(f"{name} {result[name] / peer[name]:.3f}" for name in (DECODE, PREFILL))
            )
        plot(results, peer, arguments.work / "quality.svg")


if __name__ == "__main__":
    main()
