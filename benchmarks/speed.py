"""The time and memory figures of docs/measurements.md. Run it on an otherwise idle machine.

python benchmarks/speed.py CALIBRATION.txt EVALUATION.txt WORK_DIR [PART ...]

peer:     ExecuTorch's exporter, and qexport on the same work and on its default export
auto:     `--recipe auto --max-size 120MB`, against the default export
1.7b:     the default export of SmolLM2-1.7B in 6 GB
kill:     the same, killed half-way and run again
lora:     the same, with an adapter
llama-8b, llama-3b, gemma-1b, gemma-1b-v69: random weights in those shapes, under a memory limit
chips:    four chips in one batch, and that batch again

Every export starts from an empty stage cache, with its checkpoint already on disk.
"""

import argparse
import functools
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

from measuring import run
from shapes import GEMMA_3_1B, LLAMA_3_1_8B, LLAMA_3_2_3B, save_random, save_random_adapter

import qexport

QEXPORT = [sys.executable, "-m", "qexport"]
PEER = [sys.executable, Path(__file__).with_name("executorch_exporter.py")]
CHIPS = ["SM8550", "SM8650", "SM8750", "SM8850"]
# Random weights have no quality to measure, and neither stage that reads text sets the peak.
SHORT_TEXTS = ["--calib-tokens", 1024, "--eval-tokens", 256]
SMALL_HOST = {"QEXPORT_MEMORY": "6GB"}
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
            f"{name}: {cost}; file {manifest.files['model.pte'].bytes / 1e6:.1f} MB, "
            f"shards {manifest.settings.shards}, KL {manifest.quality and round(manifest.quality.kl, 4)}\n"
            f"  stages {manifest.seconds}; in QNN's compiler {manifest.compilation.compiler_seconds} s\n"
            f"  plan to measured: time {estimates['seconds'] / cost.seconds:.2f}, "
            f"memory {estimates['host_memory_bytes'] / cost.peak_bytes:.2f}, "
            f"disk {estimates['disk_bytes'] / cost.disk_bytes:.2f}, "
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

    def auto(self):
        cost = self.export("auto", [*self.small, "--recipe", "auto", "--max-size", "120MB"])
        print(f"auto to the default: time {cost.seconds / self.default.seconds:.1f}", flush=True)

    @functools.cached_property
    def large(self):
        qexport.plan_export("smollm2_1_7b", "SM8550").source.folder()
        return self.export("1.7b", ["smollm2_1_7b", *self.small[1:]], **SMALL_HOST)

    def kill(self):
        """What is repeated is what the two runs take together beyond the whole export."""
        whole, command = self.large.seconds, [*QEXPORT, "smollm2_1_7b", *self.small[1:], "--out", self.work / "killed"]
        total = sum(run(command, self.work, "killed", SMALL_HOST, limit).seconds for limit in (whole / 2, math.inf))
        files = (qexport.Bundle.open(self.work / name).manifest.files for name in ("1.7b", "killed"))
        same = len({own["quantized.safetensors"].sha256 for own in files}) == 1
        print(f"kill: {total:.0f} s, so it repeats {total / whole - 1:.2f}; the same integers: {same}", flush=True)

    def lora(self):
        plain, adapter = self.large, self.work / "adapter"
        save_random_adapter(qexport.plan_export("smollm2_1_7b", "SM8550").source.folder(), adapter)
        cost = self.export("lora", ["smollm2_1_7b", *self.small[1:], "--adapter", adapter], **SMALL_HOST)
        print(f"lora to 1.7b: memory {cost.peak_bytes / plain.peak_bytes:.2f}", flush=True)

    def shape(self, name, shape, soc, limit):
        folder = self.work / f"{name}-checkpoint"
        save_random(shape, folder)
        self.export(name, [folder, "--soc", soc, "--calib", self.calibration, *SHORT_TEXTS], QEXPORT_MEMORY=limit)
        for large in (folder, self.work / f"{name}-cache" / "stages"):
            shutil.rmtree(large)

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
    "auto": Benchmark.auto,
    "1.7b": lambda benchmark: benchmark.large,
    "kill": Benchmark.kill,
    "lora": Benchmark.lora,
    "llama-8b": lambda benchmark: benchmark.shape("llama-8b", LLAMA_3_1_8B, "SM8750", "16GB"),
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
