"""How long an export from an empty cache takes on this host's CPU. docs/measurements.md says how well it fits."""

import functools
import math
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.data.pictures import HELD_OUT_SHARE, MOST
from qexport.plan.emulator_runs import Check, planned_checks
from qexport.plan.memory_needs import (
    GRADIENT_WINDOW,
    MEASURED_TOKENS,
    Workload,
    fits_rotation,
    rule_heads,
    rule_heads_on_rows,
    shard_weights,
)
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.target import Target

# Seconds of one core on the host that they were fitted on. The probes say how this one compares.
PRODUCT_PROBE, CODE_PROBE = 0.002, 0.002
STARTUP_SECONDS = 18
TRACE_SECONDS_PER_METHOD = 9
PER_PRODUCT = 2.4e-11  # of a weight and a token
PER_SCORE = 1.2e-8  # of attention, with its two products
PER_ROUNDED_WEIGHT = 1.5e-7
PER_DEQUANTIZED_WEIGHT = 4e-9
PER_COMPILED_WEIGHT, PER_COMPILED_HEAD = 5e-8, 0.015
PER_RULE_HEAD_ON_ROWS, TRACE_SECONDS_PER_RULE_HEAD = 0.4, 2.5
PER_EMULATED_WEIGHT, PER_EMULATED_PRODUCT = 9e-8, 2.4e-9
ANSWER_PASSES = 2 * 24
THREAD_SHARE = 0.75  # of each further core, that quantizing turns into speed
QUANTIZING_PASSES, MEASURING_PASSES = 1.1, 2.5
ROTATION_ROWS = 3_000_000  # that are multiplied by a rotation as it is fitted, or cost as much
FLOAT_CHECK_PICTURES, ENCODER_COMPILING, ENCODER_CHECKING = 4, 10, 50  # in passes of a picture on the host


class Durations(NamedTuple):
    seconds: int
    quantizing_seconds: int
    finishing_seconds: int


@functools.cache
def slowness() -> float:
    """Measured in a few hundredths of a second. One figure for all work, so that its noise changes no proportion."""
    import numpy as np

    square = np.ones((64, 64), np.float32)  # small enough for one thread
    products = _seconds(lambda: square @ square, 300) / PRODUCT_PROBE
    return math.sqrt(products * _seconds(lambda: sorted(map(str, range(2000))), 10) / CODE_PROBE)


def _seconds(work: Callable[[], object], times: int) -> float:
    return min(timeit.repeat(work, timer=time.perf_counter, number=times, repeat=15))


def durations(
    model: Architecture, recipe: Recipe, target: Target, work: Workload, cores: int, side_by_side: float
) -> Durations:
    """`side_by_side` is how many of the compiler's and the emulator's tasks the memory holds at once."""
    threads = 1 + THREAD_SHARE * (cores - 1)
    once = _quantizing(model, work) / threads if work.quantizes else 0
    seeing = (MOST + FLOAT_CHECK_PICTURES) * _picture(model) if work.quantizes else 0
    first = once + (seeing + _preparing(model, recipe, work)) / threads
    last = _finishing(model, recipe, target, work, cores, side_by_side)
    return Durations(
        _rounded(slowness() * (STARTUP_SECONDS + first + last)), *(round(slowness() * part) for part in (once, last))
    )


def _finishing(
    model: Architecture, recipe: Recipe, target: Target, work: Workload, cores: int, side_by_side: float
) -> float:
    methods, report = len(target.methods), _report(model, work) if work.measures else 0
    if not work.compiles:
        return report / cores
    tasks = [methods * seconds for seconds in _compiling(model, target)]
    for check in planned_checks(target, model, recipe, work.chooses_mix) if work.verify else ():
        twin = [] if check.file == "model.pte" else _compiling(model, check.target)
        tasks += [*(len(check.methods) * seconds for seconds in twin), _checking(model, check)]
    if model.vision:
        tasks.append(_picture(model) * (ENCODER_COMPILING + ENCODER_CHECKING * work.verify))
    alone = max(max(tasks), sum(tasks) / min(cores, side_by_side))
    tracing = TRACE_SECONDS_PER_METHOD + TRACE_SECONDS_PER_RULE_HEAD * max(rule_heads(model), default=0)
    return tracing * methods / min(methods, cores) + max(alone, (sum(tasks) + report) / cores)


def _rounded(seconds: float) -> int:
    return int(float(f"{seconds:.2g}"))


def _pass(model: Architecture, tokens: int, context: int) -> float:
    """Through the layers."""
    return model.layers * tokens * (PER_PRODUCT * model.layer_weights + PER_SCORE * model.heads * context / 2)


def _quantizing(model: Architecture, work: Workload) -> float:
    hessians = PER_PRODUCT * model.layers * work.calib_tokens * (3 * model.width**2 + model.mlp_width**2) / 2
    head = PER_PRODUCT * model.vocabulary * model.width * min(work.calib_tokens, 4 * work.context)
    passes = QUANTIZING_PASSES * _pass(model, work.calib_tokens, work.context)
    return passes + hessians + head + PER_ROUNDED_WEIGHT * model.weights


def _preparing(model: Architecture, recipe: Recipe, work: Workload) -> float:
    """Fitting the rotation, and measuring for a mix."""
    fitting = PER_PRODUCT * ROTATION_ROWS * model.width**2 * fits_rotation(model, recipe, work.chooses_mix)
    measuring = MEASURING_PASSES * _pass(model, min(work.calib_tokens, MEASURED_TOKENS), GRADIENT_WINDOW)
    return fitting * work.quantizes + measuring * work.chooses_mix


def _picture(model: Architecture) -> float:
    """Through the encoder, if there is one."""
    if not (vision := model.vision):
        return 0
    scores = PER_SCORE * vision.heads * vision.patches
    return vision.layers * vision.patches * (PER_PRODUCT * vision.layer_weights + scores)


def _report(model: Architecture, work: Workload) -> float:
    head = PER_PRODUCT * model.vocabulary * model.width * work.eval_tokens
    passes = 2 * (_pass(model, work.eval_tokens, work.context) + head)
    pictures = 3 * (MOST // HELD_OUT_SHARE) * _picture(model)
    return passes + pictures + ANSWER_PASSES * PER_DEQUANTIZED_WEIGHT * model.weights


def _compiling(model: Architecture, target: Target) -> list[float]:
    """One method of each shard."""
    shards = zip(target.shards, shard_weights(model, target), strict=True)
    rules = PER_RULE_HEAD_ON_ROWS * rule_heads_on_rows(model, target)
    return [
        PER_COMPILED_WEIGHT * weights + layers * (PER_COMPILED_HEAD * model.heads + rules) for layers, weights in shards
    ]


def _checking(model: Architecture, check: Check) -> float:
    own = model.model_copy(update={"layers": sum(check.target.shards)})
    tokens = sum(check.methods[-1 if probe.prefill else 0].tokens for probe in check.own_probes)
    calls = own.weights * (PER_EMULATED_WEIGHT * len(check.own_probes) + PER_EMULATED_PRODUCT * tokens)
    return calls + _pass(model, check.target.context, check.target.context)
