"""Layers with a state in QNN's cycle simulation, with random weights at `16a8w`. No time is a device's.

python benchmarks/state_speed.py CALIBRATION.txt WORK_DIR [qwen] [lfm2]

Each model is exported in the generic layout, under a memory limit, and then compiled again for hybrid mode.
"""

import math
import sys
from pathlib import Path

from measuring import run
from shapes import LFM2_350M, QWEN_3_5_0_8B, save_random

import qexport
from qexport.plan.estimates import sizes_of
from qexport.plan.speed import speed_table
from qexport.runners.records import DECODE, PREFILL

QEXPORT = [sys.executable, "-m", "qexport"]
SOC, PROMPT_TOKENS = "SA8255", 512
SHAPES = {"qwen": QWEN_3_5_0_8B, "lfm2": LFM2_350M}


def measure(name, calibration, work):
    checkpoint, generic, hybrid = (work / f"{name}-{part}" for part in ("checkpoint", "generic", "hybrid"))
    save_random(SHAPES[name], checkpoint)
    flags = ["--soc", SOC, "--layout", "generic", "--recipe", "16a8w", "--calib", calibration]
    flags += ["--calib-tokens", 1024, "--eval-tokens", 256, "--out", generic, "--force"]
    cost = run([*QEXPORT, checkpoint, *flags], work, name, {"QEXPORT_MEMORY": "10GB"})
    plan = qexport.plan_export(checkpoint, SOC, layout="generic", recipe="16a8w")
    sizes = sizes_of(plan.architecture, plan.recipe_details, plan)
    limit = (sizes.bytes_per_token + sizes.cache_bytes) / 1e6 * speed_table().rates[SOC].byte
    (step,) = (call.microseconds for call in qexport.Bundle.open(generic).manifest.compilation.simulated.values())
    print(f"{name}, generic: {cost}; a step takes {step} us, {step / limit:.2f} of reading its bytes", flush=True)

    command = [*QEXPORT, "compile", generic, "--soc", SOC, "--mode", "hybrid", "--layout", "qnn", "--out", hybrid]
    cost = run([*command, "--force"], work, name, {"QEXPORT_MEMORY": "10GB"})
    manifest = qexport.Bundle.open(hybrid).manifest
    calls = manifest.compilation.simulated
    prompt = math.ceil(PROMPT_TOKENS / manifest.settings.prefill) * calls[PREFILL].microseconds
    print(
        f"{name}, hybrid: {cost}; a step takes {calls[DECODE].microseconds} us, and a prompt of {PROMPT_TOKENS} "
        f"tokens {prompt} us, {prompt / (PROMPT_TOKENS * step):.3f} of the generic layout's time",
        flush=True,
    )


if __name__ == "__main__":
    calibration, work, *names = sys.argv[1:]
    Path(work).mkdir(parents=True, exist_ok=True)
    for name in names or SHAPES:
        measure(name, Path(calibration).resolve(), Path(work).resolve())
