"""The quality table of docs/measurements.md, and further rows: key outliers, a long context and larger models.

python benchmarks/quality.py CALIBRATION.txt EVALUATION.txt WORK_DIR [ROW ...]

A row whose bundle or result is already in WORK_DIR is not made again. WORK_DIR/quality.svg plots the rows.
"""

import argparse
import json
from pathlib import Path

import qexport

EVALUATION_TOKENS, EMULATOR_TOKENS, OTHER_TOKENS = 8192, 768, 2048
OTHER_TEXTS = {"chat": Path(__file__).with_name("chat.txt"), "code": Path(argparse.__file__)}
OUTLIER = 100
GRANITE, SMOLVLM = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolVLM-256M-Instruct"
SHORTER = {"mode": "kv", "calib_tokens": 4096, "eval_tokens": 4096}
SIMULATED = {"soc": "SA8255"}  # it has the HTP of SM8550, and QNN simulates its speed
PLOTTED = ("16a8w", "default", "auto-120MB", "auto-kl", "16a4w")
# ExecuTorch's file: its size and decode step as device_speed.py finds them on SA8255, and KL on the emulator.
PEER = {"bytes": 207.6e6, "speed": 1e6 / 5259, "evaluation": {"kl": 0.012}}

# name: (export options, the extra measurements)
ROWS = {
    "default": (SIMULATED, {"emulator", "other texts"}),
    "16a8w": (SIMULATED | {"recipe": "16a8w"}, {"emulator"}),
    "v69": ({"soc": "SM8450"}, {"emulator"}),
    "auto-120MB": ({"recipe": "auto", "max_size": "120MB"}, {"emulator", "other texts"}),
    "auto-kl": (SIMULATED | {"recipe": "auto", "max_kl": 0.06}, {"emulator"}),
    "16a4w": (SIMULATED | {"recipe": "16a4w"}, {"emulator"}),
    "16a16w": ({"recipe": "16a16w", "verify": False}, set()),
    "offline": ({"calib": None}, {"other texts"}),
    "outliers": ({"model": "outliers", "soc": "SM8450", "mode": "kv", "calib_tokens": 2048, "verify": False}, set()),
    "context-4096": ({"context": 4096, "calib_tokens": 8192, "mode": "kv", "verify": False}, set()),
    "360m": ({"model": "smollm2_360m", "calib_tokens": 4096}, {"other texts"}),
    "1.7b": ({"model": "smollm2_1_7b", "calib_tokens": 4096, "eval_tokens": 2048}, set()),
    "360m-kv": (SHORTER | {"model": "smollm2_360m"}, set()),
    "360m-auto": (SHORTER | {"model": "smollm2_360m", "recipe": "auto", "max_size": 324_356_626}, set()),
    "granite": (SHORTER | {"model": GRANITE}, set()),
    "granite-auto": (SHORTER | {"model": GRANITE, "recipe": "auto", "max_size": 389_286_003}, set()),
    "granite-16a8w": (SHORTER | {"model": GRANITE, "recipe": "16a8w"}, set()),
    "smolvlm": (SHORTER | {"model": SMOLVLM}, set()),
    "smolvlm-16a8w": (SHORTER | {"model": SMOLVLM, "recipe": "16a8w"}, set()),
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
    options = {"model": "smollm2_135m", "soc": "SM8550", "calib": calibration, "eval_tokens": EVALUATION_TOKENS}
    options |= changes
    if (work / name).exists():
        bundle = qexport.Bundle.open(work / name)
    else:
        if options["model"] == "outliers":
            options["model"] = save_model_with_key_outliers(work / "checkpoint-with-outliers")
        bundle = qexport.export(**options, eval_text=evaluation, out=work / name)

    quality = bundle.manifest.quality
    if quality is None or (quality.text, quality.tokens) != (evaluation.name, options["eval_tokens"]):
        quality = bundle.evaluate(eval_text=evaluation, eval_tokens=options["eval_tokens"]).quality
    results = {"evaluation": quality}
    for label, text in OTHER_TEXTS.items() if "other texts" in extras else ():
        results[label] = bundle.evaluate(eval_text=text, eval_tokens=OTHER_TOKENS).quality
    for backend in ("sim", "emulator") if "emulator" in extras else ():
        results[backend] = bundle.evaluate(eval_text=evaluation, eval_tokens=EMULATOR_TOKENS, backend=backend).quality
    facts = {"bytes": bundle.manifest.files["model.pte"].bytes, "speed": bundle.manifest.speed.decode_tokens_per_second}
    return facts | {key: got.model_dump() for key, got in results.items()}


def table_row(name, result):
    main = result["evaluation"]
    cells = [
        name,
        f"{result['bytes'] / 1e6:.0f} MB",
        f"{main['perplexity_change']:+.1%} ± {main['perplexity_change_error']:.1%}",
        f"{main['kl']:.4f}",
        f"{main['top1_agreement']:.1%}",
        *(f"{result[key]['kl']:.4f}" if key in result else "" for key in ("chat", "code", "sim", "emulator")),
    ]
    return f"| {' | '.join(cells)} |"


def plot(results, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (by_size, by_speed) = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for number, (name, result) in enumerate((results | {"ExecuTorch": PEER}).items()):
        for axes, place in ((by_size, result["bytes"] / 1e6), (by_speed, result["speed"])):
            point = place, result["evaluation"]["kl"]
            axes.plot(*point, "sk" if result is PEER else "oC0")
            axes.annotate(name, point, xytext=(0, 6 if number % 2 else -14), textcoords="offset points", ha="center")
            axes.margins(0.25, 0.12)
    by_size.set(xlabel="model.pte, MB", ylabel="KL from float", yscale="log")
    by_speed.set(xlabel="Predicted decode on SM8550's HTP, tokens/s")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("calibration", "evaluation", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    print("| Row | File | Perplexity | KL | Top-1 | KL, chat | KL, code | KL, 768 simulated | KL, 768 emulated |")
    print("|---" * 9 + "|")
    for name in arguments.rows:
        file = arguments.work / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(name, arguments.calibration, arguments.evaluation, arguments.work)))
        print(table_row(name, json.loads(file.read_text())), flush=True)
    files = {name: arguments.work / f"{name}.json" for name in PLOTTED}
    plot(
        {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()},
        arguments.work / "quality.svg",
    )


if __name__ == "__main__":
    main()
