"""The time and memory figures of docs/measurements.md. Run it on an otherwise idle machine.

python benchmarks/speed.py CALIBRATION.txt EVALUATION.txt WORK_DIR [PART ...]

peer:     ExecuTorch's exporter, and qexport on the same work and on its default export
kills:    the default export, killed once as it rounds and once as it compiles
auto:     `--recipe auto --max-size 120MB`, against the default export
1.7b:     the default export of SmolLM2-1.7B, against that of the 135M
llama-3b, gemma-1b, gemma-1b-v69: random weights in those shapes, under a memory limit
chips:    four chips in one batch, and that batch again

Every export starts from an empty stage cache, with its checkpoint already on disk.
"""

import argparse
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

from measuring import run
from shapes import GEMMA_3_1B, LLAMA_3_2_3B, save_random

import qexport

QEXPORT = [sys.executable, "-m", "qexport"]
PEER = [sys.executable, Path(__file__).with_name("executorch_exporter.py")]
CHIPS = ["SM8550", "SM8650", "SM8750", "SM8850"]
# Random weights have no quality to measure, and neither stage that reads text sets the peak.
SHORT_TEXTS = ["--calib-tokens", 1024, "--eval-tokens", 256]
SAME_WORK = ["--recipe", "16a8w", "--no-verify", "--calib-tokens", 2048]


class Benchmark:
    def __init__(self, calibration, evaluation, work):
        self.calibration, self.evaluation, self.work = calibration, evaluation, work
        self.small = ["smollm2_135m", "--soc", "SM8550", "--calib", calibration]

    def export(self, name, flags, **environment):
        command = [*QEXPORT, *flags, "--out", self.work / name]
        run([*command, "--dry-run", "--json"], self.work, f"{name}-plan", environment)
        plan = json.loads((self.work / f"{name}-plan.log").read_text())
        cost = run(command, self.work, name, environment)
        manifest, estimates = qexport.Bundle.open(self.work / name).manifest, plan["estimates"]
        print(
            f"{name}: {cost}; file {manifest.files['model.pte'].bytes / 1e6:.1f} MB, shards {plan['shards']}, "
            f"{manifest.compilation.qnn_ops} QNN ops\n"
            f"  stages {manifest.seconds}; in QNN's compiler {manifest.compilation.compiler_seconds} s\n"
            f"  plan to measured: time {estimates['seconds'] / cost.seconds:.2f}, "
            f"memory {estimates['host_memory_bytes'] / cost.peak_bytes:.2f}, "
            f"file {estimates['file_bytes'] / manifest.files['model.pte'].bytes:.3f}",
            flush=True,
        )
        return cost

    @functools.cached_property
    def default(self):
        qexport.plan_export("smollm2_135m", "SM8550").source.folder()
        return self.export("default", self.small)

    def peer(self):
        ours = {
            "default": self.default,
            "same-work": self.export("same-work", [*self.small, *SAME_WORK]),
        }
        folder = self.work / "executorch"
        subprocess.run([*PEER, "prepare", folder], check=True, capture_output=True)
        # For the chip with SM8550's HTP whose cycles QNN counts, so that quality.py needs no second run.
        theirs = run([*PEER, "export", folder, self.calibration, "SA8255"], self.work, "executorch")
        print(f"executorch: {theirs}; {(folder / 'file.json').read_text()}")
        for name, cost in ours.items():
            time, memory, resident = (mine / other for mine, other in zip(cost[:3], theirs[:3], strict=True))
            print(f"{name} to it: time {time:.3f}, memory {memory:.2f} (resident sizes {resident:.2f})", flush=True)

    def kills(self):
        """Each kill costs what the runs take together beyond the whole export."""
        whole, stages = self.default.seconds, qexport.Bundle.open(self.work / "default").manifest.seconds
        command, half = [*QEXPORT, *self.small, "--out", self.work / "killed"], stages["Quantize"] / 2
        rounding = run(command, self.work, "killed", kill=("✓ Read the calibration text", half))
        compiling = run(command, self.work, "killed", kill=("✓ Quantize", stages["Compile for SM8550"] / 2))
        total = rounding.seconds + compiling.seconds + run(command, self.work, "killed").seconds
        print(f"two kills: {total:.0f} s, so each costs {(total - whole) / 2 / whole:.2f} of the export", flush=True)

    def auto(self):
        cost = self.export("auto", [*self.small, "--recipe", "auto", "--max-size", "120MB"])
        print(f"auto to the default: time {cost.seconds / self.default.seconds:.1f}", flush=True)

    def large(self):
        qexport.plan_export("smollm2_1_7b", "SM8550").source.folder()
        cost = self.export("1.7b", ["smollm2_1_7b", *self.small[1:]])
        print(f"1.7b to the 135M: time {cost.seconds / self.default.seconds:.1f}", flush=True)

    def shape(self, name, shape, soc, limit):
        folder = self.work / f"{name}-checkpoint"
        save_random(shape, folder)
        self.export(name, [folder, "--soc", soc, "--calib", self.calibration, *SHORT_TEXTS], QEXPORT_MEMORY=limit)
        shutil.rmtree(folder)

    def chips(self):
        """One job at a time, so that the gap between two bundles is what a chip adds."""
        job = {"model": "smollm2_135m", "soc": CHIPS, "calib": str(self.calibration), "calib_tokens": 2048}
        (self.work / "chips.json").write_text(json.dumps({"jobs": [job]}))
        command = [
            *QEXPORT,
            "batch",
            self.work / "chips.json",
            "--out",
            self.work / "chips",
            "--no-verify",
            "--jobs",
            1,
        ]
        print(f"chips: {run(command, self.work, 'chips')}")
        files = sorted((self.work / "chips").glob("*/manifest.json"), key=lambda file: file.stat().st_mtime)
        manifests = [qexport.Bundle.open(file.parent).manifest for file in files]
        print(f"quantized {sum('Quantize' in manifest.seconds for manifest in manifests)} time(s)")
        for before, file, manifest in zip(files, files[1:], manifests[1:], strict=False):
            added, compiler = file.stat().st_mtime - before.stat().st_mtime, manifest.compilation.compiler_seconds
            print(f"{manifest.settings.soc}: adds {added:.0f} s, {added / compiler:.2f} of the compiler's {compiler} s")
        print(f"rerun: {run(command, self.work, 'chips')}", flush=True)


PARTS = {
    "peer": Benchmark.peer,
    "kills": Benchmark.kills,
    "auto": Benchmark.auto,
    "1.7b": Benchmark.large,
    "llama-3b": lambda benchmark: benchmark.shape("llama-3b", LLAMA_3_2_3B, "SM8750", "8GB"),
    "gemma-1b": lambda benchmark: benchmark.shape("gemma-1b", GEMMA_3_1B, "SM8750", "8GB"),
    "gemma-1b-v69": lambda benchmark: benchmark.shape("gemma-1b-v69", GEMMA_3_1B, "SM8450", "10GB"),
    "chips": Benchmark.chips,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("evaluation", type=Path)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True)
    benchmark = Benchmark(*(path.resolve() for path in (arguments.calibration, arguments.evaluation, arguments.work)))
    for name in arguments.parts:
        PARTS[name](benchmark)


if __name__ == "__main__":
    main()
