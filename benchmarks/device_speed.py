"""The simulated times of docs/measurements.md: qexport's files beside ExecuTorch's. None comes from a device.

python benchmarks/device_speed.py CALIBRATION.txt EVALUATION.txt WORK_DIR [135m] [1b] [3b]

QNN counts cycles, so the host and its load do not matter, and a result that is in WORK_DIR is not made again.

`1b` and `3b` are two random layers as wide as Llama 3.2's. Their decode steps are within 3% of the time that their
bytes take at the simulated memory rate, which is 46 GB/s on SA8255 and 67 GB/s on SA8797. Microseconds a call:

                  SA8255 decode  prefill  SA8797 decode  prefill
1b  16a4w_block           2,371    3,920          1,571    1,947
    16a8w                 3,129    4,143          2,110    2,269
    16a4w                 1,817    3,279          1,221    1,505
3b  16a4w_block           3,922    5,701          2,577    2,865
    16a8w                 5,129    5,862          3,465    3,547
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import qexport
from qexport.plan.speed import LOOKAHEAD_TOKENS, speed_table
from qexport.runners.records import DECODE, PREFILL

PEER = [sys.executable, Path(__file__).with_name("executorch_exporter.py")]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOCS = ["SA8255", "SA8797"]
# Random layers as wide as those of Llama 3.2. The vocabulary is small, so that the head does not hide them.
LAYERS, VOCABULARY, EVALUATION_TOKENS = 2, 8192, 8192
WIDTHS = {
    "1b": {"hidden_size": 2048, "num_attention_heads": 32},
    "3b": {"hidden_size": 3072, "num_attention_heads": 24},
}
FILES = {"16a4w_block": {"recipe": "16a4w_block"}, "16a8w": {"recipe": "16a8w"}}
LOOKAHEAD = {"lookahead": {"recipe": "16a8w", "mode": "lookahead"}}
MORE_FILES = {"135m": LOOKAHEAD, "1b": LOOKAHEAD | {"16a4w": {"recipe": "16a4w"}}}


def checkpoint_of(model, calibration, work):
    if model not in WIDTHS:
        return REAL_MODEL
    folder = work / f"{model}-checkpoint"
    if not folder.exists():
        from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

        sizes = {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "intermediate_size": 8192}
        LlamaForCausalLM(LlamaConfig(**sizes, **WIDTHS[model], num_key_value_heads=8)).save_pretrained(folder)
        texts = [calibration.read_text(encoding="utf-8")]
        AutoTokenizer.from_pretrained(REAL_MODEL).train_new_from_iterator(texts, VOCABULARY).save_pretrained(folder)
    return folder


def export_options(model, options, calibration, work):
    options = options | {"model": checkpoint_of(model, calibration, work), "calib": calibration}
    if model in WIDTHS:  # the weights' values do not change the cycles, so they are rounded the quick way
        recipe = work / f"{options['recipe']}.yaml"
        recipe.write_text(f"base: {options['recipe']}\nrounding: nearest\n")
        options |= {"recipe": recipe, "calib_tokens": 1024}
    return options


def our_result(name, soc, options, evaluation, work):
    file = work / f"{name}-{soc}.json"
    if not file.exists():
        bundle = qexport.export(**options, soc=soc, verify=False, out=work / f"{name}-{soc}", force=True)
        manifest = bundle.manifest
        result = manifest.model_dump(mode="json", include={"settings", "recipe"})
        result |= manifest.compilation.model_dump()["simulated"] | {"bytes": manifest.files["model.pte"].bytes}
        result["architecture"] = manifest.model.architecture.model_dump(mode="json")
        if options["model"] == REAL_MODEL and soc == SOCS[0] and "mode" not in options:
            result["kl"] = bundle.evaluate(eval_text=evaluation, eval_tokens=EVALUATION_TOKENS).quality.kl
        file.write_text(json.dumps(result))
        shutil.rmtree(bundle.path)
    return json.loads(file.read_text())


def peer_results(model, calibration, work):
    folder = work / f"{model}-executorch"
    if not (folder / "simulated.json").exists():
        checkpoint = [checkpoint_of(model, calibration, work)] if model in WIDTHS else []
        with (work / f"{model}-executorch.log").open("w") as log:
            subprocess.run([*PEER, "prepare", folder, *checkpoint], check=True, stdout=log, stderr=log)
            subprocess.run([*PEER, "simulate", folder, calibration, *SOCS], check=True, stdout=log, stderr=log)
    return json.loads((folder / "simulated.json").read_text())


def table_row(label, soc, result, peer, predicted=None):
    """A lookahead call counts as the tokens that it gives in chat answers."""
    tokens = LOOKAHEAD_TOKENS[0] if result.get("settings", {}).get("lookahead") else 1
    limit = result[DECODE]["read_bytes"] / 1e6 * speed_table().rates[soc].byte
    cells = [label, soc, f"{result['bytes'] / 1e6:.1f} MB"]
    for method, count in ((DECODE, tokens), (PREFILL, 1)):
        time = result[method]["microseconds"] / count
        cells += [f"{time:,.0f}", f"{time / peer[method]['microseconds']:.2f}"]
    cells.append(f"{result[DECODE]['microseconds'] / limit:.2f}")
    if predicted:
        errors = [1e6 * tokens / predicted.decode_tokens_per_second / result[DECODE]["microseconds"] - 1]
        errors.append(1e6 * predicted.first_token_seconds / result[PREFILL]["microseconds"] - 1)
        cells += [", ".join(f"{error:+.0%}" for error in errors), f"{result['kl']:.4f}" if "kl" in result else ""]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("calibration", "evaluation", "work"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("models", nargs="*", default=["135m", *WIDTHS])
    arguments = parser.parse_args()
    calibration, work = arguments.calibration, arguments.work
    work.mkdir(parents=True, exist_ok=True)
    print("| File | Chip | Size | Decode | Ratio | Prefill | Ratio | To the limit | Error of the plan | KL |")
    print("|---" * 10 + "|")
    for model in arguments.models:
        peers = peer_results(model, calibration, work)
        for soc in SOCS:
            print(table_row(f"{model}, ExecuTorch", soc, peers[soc], peers[soc]), flush=True)
            for name, options in (FILES | MORE_FILES.get(model, {})).items():
                options = export_options(model, options, calibration, work)
                result = our_result(f"{model}-{name}", soc, options, arguments.evaluation, work)
                predicted = qexport.plan_export(**options, soc=soc).speed
                print(table_row(f"{model}, {name}", soc, result, peers[soc], predicted), flush=True)


if __name__ == "__main__":
    main()
