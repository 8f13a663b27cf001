"""What an export asks of this machine, and whether it has that."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.host.cache import cache_root
from qexport.host.cores import cores
from qexport.host.memory import LIMIT_VARIABLE, allowed_memory, free_memory, total_memory
from qexport.host.pruning import cache_contents
from qexport.plan import memory_needs
from qexport.plan.duration import durations
from qexport.plan.emulator_runs import planned_checks
from qexport.plan.estimates import Estimates, section_bytes, sizes_of
from qexport.plan.memory_needs import WORKER_BYTES, Workload
from qexport.plan.plan import BundlePlan
from qexport.plan.shards import with_shards
from qexport.quant_recipes.recipe import Recipe
from qexport.runners.target import Target

SHORT_CONTEXT = 1024
SMALL_FILES_BYTES = 30_000_000  # tokenizers and templates
# What each core's task may take: this share of the largest, since most have one method where that has two.
ROOM_PER_CORE, LEAST_ROOM_PER_CORE = 0.55, 850_000_000


def estimate(model: Architecture, recipe: Recipe, target: Target, work: Workload) -> Estimates:
    sizes, tasks = sizes_of(model, recipe, target), _tasks(model, recipe, target, work)
    least = _least_memory(model, recipe, target, work)
    report = memory_needs.report_bytes(model, work) * work.measures
    room = max(int(ROOM_PER_CORE * max(report, *tasks)), LEAST_ROOM_PER_CORE)
    wanted = min(room * cores(), report + sum(sorted(tasks)[-cores() :]))
    peak = max(least, min(WORKER_BYTES + wanted, allowed_memory()))
    side_by_side = max(1, (peak - WORKER_BYTES) * sum(tasks) / sum(task**2 for task in tasks))
    return Estimates(
        **dict(sizes),
        host_memory_bytes=peak,
        least_memory_bytes=least,
        compiler_memory_bytes=max(memory_needs.compiler_bytes(model, recipe, target, len(target.methods))),
        disk_bytes=_disk_bytes(model, recipe, target, work),
        **durations(model, recipe, target, work, cores(), side_by_side)._asdict(),
    )


def _disk_bytes(model: Architecture, recipe: Recipe, target: Target, work: Workload) -> int:
    """In the end each file is there twice: in the cache and in the bundle."""
    weights = sum(section_bytes(model, recipe.model_copy(update={"embedding_bits": max(8, recipe.embedding_bits)})))
    file = sizes_of(model, recipe, target).file_bytes * work.compiles
    verifying = _verifying_bytes(model, recipe, target, work, file) if work.compiles and work.verify else 0
    return weights + max(weights + 2 * file, verifying) + SMALL_FILES_BYTES


def _verifying_bytes(model: Architecture, recipe: Recipe, target: Target, work: Workload, file: int) -> int:
    """The most of three steps: a twin is linked, the file's shards are compiled, and the file is linked."""
    twins = [
        (check, sum(memory_needs.context_bytes(model, recipe, check.target.twin(), len(check.methods))))
        for check in planned_checks(target, model, recipe, work.chooses_mix)
        if check.file != "model.pte"
    ]
    sizes = [size for _, size in twins]
    kept = [size for check, size in twins if check.ties_weights] or sizes
    steps = sum(sizes) + max(sizes, default=0) + file * work.tries_sizes, sum(sizes) + file, sum(kept) + 2 * file
    return max(steps) + memory_needs.float_cache_bytes(model, target.context)


def _tasks(model: Architecture, recipe: Recipe, target: Target, work: Workload) -> list[int]:
    """The memory of each task of compiling and verifying."""
    if not work.compiles:
        return [memory_needs.FORK_BYTES]
    tasks = [
        memory_needs.tracing_bytes(model),
        *memory_needs.compiler_bytes(model, recipe, target, len(target.methods)),
        *([memory_needs.evictor_bytes(model, target)] if target.sinks else []),
        *([memory_needs.encoder_bytes(model), memory_needs.picture_report_bytes(model)] if model.vision else []),
    ]
    if not work.verify:
        return tasks
    tasks.append(memory_needs.reading_bytes(model, target))
    for check in planned_checks(target, model, recipe, work.chooses_mix):
        twin = (
            []
            if check.file == "model.pte"
            else memory_needs.compiler_bytes(model, recipe, check.target.twin(), len(check.methods))
        )
        tasks += [*twin, memory_needs.check_bytes(model, recipe, check)]
    return tasks


def _least_memory(model: Architecture, recipe: Recipe, target: Target, work: Workload) -> int:
    report = memory_needs.report_bytes(model, work) * work.measures
    return WORKER_BYTES + max(
        memory_needs.quantizing_bytes(model, work) * work.quantizes, report, *_tasks(model, recipe, target, work)
    )


def check_host(plan: BundlePlan) -> None:
    if problem := _too_large(plan) or _disk_shortage(plan, may_be_cached=True):
        raise InputError(problem)


def host_warnings(plan: BundlePlan) -> list[str]:
    """What this machine lacks, right now, for the plan."""
    warnings = []
    needed, free = plan.estimates.least_memory_bytes, free_memory()
    if problem := _too_large(plan):
        warnings.append(problem)
    elif needed > free:
        warnings.append(f"The export needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free.")
    return [*warnings, *filter(None, [_disk_shortage(plan, may_be_cached=False)])]


def _disk_shortage(plan: BundlePlan, may_be_cached: bool) -> str | None:
    """An export that was killed needs less, by at most what the cache holds."""
    weights = sum(section_bytes(plan.architecture, plan.recipe_details))
    bundle = weights + plan.estimates.file_bytes * plan.workload.compiles
    for needed, folder, reuses, fix in (
        (plan.estimates.disk_bytes, cache_root(), may_be_cached, "Run `qexport cache prune`, or set QEXPORT_CACHE."),
        (bundle, Path(plan.out), False, "Choose an --out on another disk."),
    ):
        free = shutil.disk_usage(next(filter(os.path.exists, (folder, *folder.parents)))).free
        if needed > free and not (reuses and needed <= free + cache_contents().total.bytes):
            return f"The export needs about {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB are free. {fix}"
    return None


def _too_large(plan: BundlePlan) -> str | None:
    needed, total = plan.estimates.least_memory_bytes, total_memory()
    if needed <= total:
        return None
    fitting = next((text for text, size in _smaller_exports(plan) if size <= total), None)
    return (
        f"The export needs about {needed / 1e9:.1f} GB of memory, and this host allows {total / 1e9:.1f} GB. "
        + (
            f"It would fit with {fitting}."
            if fitting
            else "No flag makes it fit: use a larger host or a smaller model."
        )
        + f" To try it anyway, set {LIMIT_VARIABLE}={needed // 10**9 + 1}GB."
    )


class _Change(NamedTuple):
    text: str
    target: dict[str, object]
    work: dict[str, object]


def _smaller_exports(plan: BundlePlan) -> Iterator[tuple[str, int]]:
    """Sets of flags with the memory that they need, from the one that gives up least."""
    changes = list(_changes(plan))
    for picks in range(2 ** len(changes)):
        chosen = [change for index, change in enumerate(changes) if picks >> index & 1]
        target, work = plan.only_target(), plan.workload
        for change in chosen:
            target, work = target.model_copy(update=change.target), work._replace(**change.work)  # type: ignore[arg-type]
        target = with_shards(target, plan.architecture, plan.recipe_details, None)
        shards = [f"--shards {len(target.shards)}"] if len(target.shards) > len(plan.shards) else []
        flags = " ".join([*shards, *(change.text for change in chosen)])
        if flags:
            yield flags, _least_memory(plan.architecture, plan.recipe_details, target, work)


def _changes(plan: BundlePlan) -> Iterator[_Change]:
    work = plan.workload
    if work.calib_tokens > 4 * SHORT_CONTEXT >= plan.context:
        yield _Change(f"--calib-tokens {4 * SHORT_CONTEXT}", {}, {"calib_tokens": 4 * SHORT_CONTEXT})
    if work.adapts_tables:
        yield _Change("the adapter merged into the checkpoint beforehand", {}, {"adapts_tables": False})
    if work.quantizes and plan.context > SHORT_CONTEXT:
        tokens = min(work.calib_tokens, 16 * SHORT_CONTEXT)
        shorter: dict[str, object] = {"context": SHORT_CONTEXT}
        yield _Change(f"--context {SHORT_CONTEXT}", shorter, shorter | {"calib_tokens": tokens})
    if work.compiles and plan.prefill:
        yield _Change("--mode kv", {"mode": "kv", "prefill": None, "lookahead": None, "weight_sharing": False}, {})
    if plan.verify and plan.architecture.tested:
        yield _Change("--no-verify", {}, {"verify": False})
