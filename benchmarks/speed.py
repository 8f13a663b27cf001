"""The time and memory figures of docs/performance.md. Run it on an otherwise idle machine.

python benchmarks/speed.py CALIBRATION.txt WORK_DIR [peer] [chips] [sizes]

peer:  qexport and ExecuTorch's exporter on the same work, and qexport's whole default export
chips: four chips in one batch, and that batch again
sizes: SmolLM2 at 135M, 360M and 1.7B

Every export starts from an empty stage cache, with its checkpoint already downloaded.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import qexport

QEXPORT = [sys.executable, "-m", "qexport"]
PEER = [sys.executable, Path(__file__).with_name("executorch_exporter.py")]
CHIPS = ["SM8550", "SM8650", "SM8750", "SM8850"]


@dataclass
class Cost:
    seconds: float
    peak_bytes: int

    def __str__(self):
        return f"{self.seconds:.0f} s, {self.peak_bytes / 1e9:.2f} GB"


def tree_bytes(root):
    """Resident memory of all processes. Pages that forks share are counted once for each, against qexport."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def run(command, work, cache):
    environment = os.environ | {"QEXPORT_CACHE": str(work / f"{cache}-cache")}
    with (work / f"{cache}.log").open("a") as log:
        began, peak = time.monotonic(), 0
        process = psutil.Popen([*map(str, command)], env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, tree_bytes(process))
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{cache} failed: see {log.name}")
    return Cost(time.monotonic() - began, peak)


def export(name, model, flags, calibration, work):
    qexport.plan_export(model, "SM8550").source.folder()
    cost = run([*QEXPORT, model, "--soc", "SM8550", "--calib", calibration, *flags, "--out", work / name], work, name)
    manifest = qexport.Bundle.open(work / name).manifest
    size, ops = manifest.files["model.pte"].bytes, manifest.compilation.qnn_ops
    print(f"{name}: {cost}, file {size / 1e6:.1f} MB, {ops} QNN ops; stages {manifest.seconds}", flush=True)
    return cost, manifest


def peer(calibration, work):
    same_work = ["--recipe", "16a8w", "--no-verify", "--calib-tokens", 2048]
    ours, _ = export("same-work", "smollm2_135m", same_work, calibration, work)
    default, _ = export("default", "smollm2_135m", [], calibration, work)
    folder = work / "executorch"
    subprocess.run([*PEER, "prepare", folder], check=True, capture_output=True)
    theirs = run([*PEER, "export", folder, calibration], work, "executorch")
    size, ops = next(folder.glob("*.pte")).stat().st_size, (folder / "qnn_ops.json").read_text()
    print(f"executorch: {theirs}, file {size / 1e6:.1f} MB, {ops} QNN ops")
    print(f"same work: time {ours.seconds / theirs.seconds:.2f}, memory {ours.peak_bytes / theirs.peak_bytes:.2f}")
    print(f"default export: time {default.seconds / theirs.seconds:.2f}", flush=True)


def chips(calibration, work):
    """One job at a time, so that the gap between two bundles is what a chip adds."""
    job = {"model": "smollm2_135m", "soc": CHIPS, "calib": str(calibration), "calib_tokens": 2048}
    (work / "chips.json").write_text(json.dumps({"jobs": [job]}))
    command = [*QEXPORT, "batch", work / "chips.json", "--out", work / "chips", "--no-verify", "--jobs", 1]
    print(f"chips: {run(command, work, 'chips')}")
    files = sorted((work / "chips").glob("*/manifest.json"), key=lambda file: file.stat().st_mtime)
    manifests = [qexport.Bundle.open(file.parent).manifest for file in files]
    print(f"quantized {sum('Quantize' in manifest.seconds for manifest in manifests)} time(s)")
    for before, file, manifest in zip(files, files[1:], manifests[1:], strict=False):
        added, compiler = file.stat().st_mtime - before.stat().st_mtime, manifest.compilation.compiler_seconds
        print(f"{manifest.settings.soc}: adds {added:.0f} s, {added / compiler:.2f} times the compiler's {compiler} s")
    print(f"rerun: {run(command, work, 'chips')}", flush=True)


def sizes(calibration, work):
    first = None
    for model in ("smollm2_135m", "smollm2_360m", "smollm2_1_7b"):
        plan = qexport.plan_export(model, "SM8550", calib_tokens=4096)
        cost, manifest = export(model, model, ["--no-verify", "--calib-tokens", 4096], calibration, work)
        first = first or (cost, plan.architecture.weights)
        print(
            f"  to the first: weights {plan.architecture.weights / first[1]:.1f}, "
            f"time {cost.seconds / first[0].seconds:.1f}, "
            f"memory {cost.peak_bytes / first[0].peak_bytes:.1f}; predicted to measured: "
            f"file {plan.estimates.file_bytes / manifest.files['model.pte'].bytes:.3f}, "
            f"memory {plan.estimates.host_memory_bytes / cost.peak_bytes:.2f}",
            flush=True,
        )


def main():
    parts = {"peer": peer, "chips": chips, "sizes": sizes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True)
    for name in arguments.parts:
        parts[name](arguments.calibration.resolve(), arguments.work.resolve())


if __name__ == "__main__":
    main()
