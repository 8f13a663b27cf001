"""How long an export from an empty cache takes on this host's CPU. docs/measurements.md says how well it fits."""

import functools
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.plan.emulator_runs import Check, planned_checks
from qexport.plan.memory_needs import Workload, shard_weights
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.target import Target

# Seconds of one core on the host that they were fitted on. The probes say how this one compares.
PRODUCT_PROBE, CODE_PROBE = 0.002, 0.002
STARTUP_SECONDS = 22
TRACE_SECONDS_PER_METHOD = 9
PER_PRODUCT = 2.4e-11  # of a weight and a token
PER_SCORE = 1.2e-8  # of attention, with its two products
PER_ROUNDED_WEIGHT = 1.5e-7
PER_DEQUANTIZED_WEIGHT = 4e-9
PER_COMPILED_WEIGHT, PER_COMPILED_HEAD = 5e-8, 0.015
PER_EMULATED_WEIGHT, PER_EMULATED_PRODUCT = 6e-8, 1.6e-9
ANSWER_PASSES = 2 * 24
THREAD_SHARE = 0.75  # of each further core, that quantizing turns into speed
MIX_FACTOR, TUNING_PASSES = 2, 4


class Slowness(NamedTuple):
    products: float
    code: float


@functools.cache
def slowness() -> Slowness:
    """Measured in a few hundredths of a second."""
    import numpy as np

    square = np.ones((64, 64), np.float32)  # small enough for one thread
    return Slowness(
        _seconds(lambda: square @ square, 300) / PRODUCT_PROBE,
        _seconds(lambda: sorted(map(str, range(2000))), 10) / CODE_PROBE,
    )


def _seconds(work: Callable[[], object], times: int) -> float:
    return min(timeit.repeat(work, timer=time.perf_counter, number=times, repeat=15))


def export_seconds(
    model: Architecture, recipe: Recipe, target: Target, work: Workload, cores: int, side_by_side: float
) -> int:
    """`side_by_side` is how many of the compiler's and the emulator's tasks the memory holds at once."""
    host = slowness()
    methods, report = len(target.methods), host.products * _report(model, work) if work.measures else 0
    first = quantizing_seconds(model, work, cores)
    if not work.compiles:
        return _rounded(host.code * STARTUP_SECONDS + first + report / cores)
    tasks = [methods * seconds for seconds in _compiling(model, target)]
    for check in planned_checks(target, model, recipe) if work.verify else ():
        twin = [] if check.file == "model.pte" else _compiling(model, check.target)
        tasks += [*(len(check.methods) * seconds for seconds in twin), _checking(model, check)]
    alone = host.code * max(max(tasks), sum(tasks) / min(cores, side_by_side))
    later = max(alone, (host.code * sum(tasks) + report) / cores)
    seconds = host.code * (STARTUP_SECONDS + TRACE_SECONDS_PER_METHOD * methods / min(methods, cores)) + later
    return _rounded(first + seconds)


def quantizing_seconds(model: Architecture, work: Workload, cores: int) -> float:
    threads = 1 + THREAD_SHARE * (cores - 1)
    return slowness().products * _quantizing(model, work) / threads if work.quantizes else 0


def _rounded(seconds: float) -> int:
    return int(float(f"{seconds:.2g}"))


def _pass(model: Architecture, tokens: int, context: int) -> float:
    """Through the layers."""
    return model.layers * tokens * (PER_PRODUCT * model.layer_weights + PER_SCORE * model.heads * context / 2)


def _quantizing(model: Architecture, work: Workload) -> float:
    hessians = PER_PRODUCT * model.layers * work.calib_tokens * (3 * model.width**2 + model.mlp_width**2) / 2
    head = PER_PRODUCT * model.vocabulary * model.width * min(work.calib_tokens, 4 * work.context)
    once = 2 * _pass(model, work.calib_tokens, work.context) + hessians + head + PER_ROUNDED_WEIGHT * model.weights
    tuning = TUNING_PASSES * _pass(model, work.tune or 0, work.context)
    return once * (MIX_FACTOR if work.chooses_mix else 1) + tuning


def _report(model: Architecture, work: Workload) -> float:
    head = PER_PRODUCT * model.vocabulary * model.width * work.eval_tokens
    passes = 2 * (_pass(model, work.eval_tokens, work.context) + head)
    return passes + ANSWER_PASSES * PER_DEQUANTIZED_WEIGHT * model.weights


def _compiling(model: Architecture, target: Target) -> list[float]:
    """One method of each shard."""
    shards = zip(target.shards, shard_weights(model, target), strict=True)
    return [PER_COMPILED_WEIGHT * weights + PER_COMPILED_HEAD * layers * model.heads for layers, weights in shards]


def _checking(model: Architecture, check: Check) -> float:
    own = model.model_copy(update={"layers": sum(check.target.shards)})
    tokens = sum(check.methods[-1 if probe.prefill else 0].tokens for probe in check.own_probes)
    calls = own.weights * (PER_EMULATED_WEIGHT * len(check.own_probes) + PER_EMULATED_PRODUCT * tokens)
    return calls + _pass(model, check.target.context, check.target.context)
