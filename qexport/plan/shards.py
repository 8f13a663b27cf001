"""How the layers are split into QNN contexts. Each one more costs the device time, so there are as few as will do."""

import itertools
from collections.abc import Iterator

from qexport.checkpoints.architecture import Architecture
from qexport.host.memory import allowed_memory
from qexport.plan.chip_limits import SAFE_SHARE, shard_demand
from qexport.plan.estimates import section_bytes, sizes_of
from qexport.plan.memory_needs import FORK_BYTES, WORKER_BYTES, by_shard, compiler_bytes
from qexport.quant_recipes.recipe import Recipe
from qexport.quant_recipes.socs import find_soc
from qexport.runners.target import Target


def with_shards(target: Target, model: Architecture, recipe: Recipe, count: int | None, fewest: int = 1) -> Target:
    """In `count` shards, or else in as few, from `fewest` on, as the chip can load and this host can compile."""
    sizes, soc, estimates = (section_bytes(model, recipe), find_soc(target.soc), sizes_of(model, recipe, target))
    (_, demand, limit), allowed = shard_demand(target, soc, estimates), allowed_memory()

    def memory(split: tuple[int, ...]) -> list[int]:
        return compiler_bytes(model, recipe, target.model_copy(update={"shards": split}), len(target.methods))

    def crowding(split: tuple[int, ...]) -> tuple[float, float]:
        """On the chip and on the host; 1 for whatever fits."""
        largest, needed = max(by_shard(sizes, split)) / sum(sizes), WORKER_BYTES + max(memory(split))
        return max(1, largest * demand / (SAFE_SHARE * limit)), max(1, needed / allowed)

    # Four bits halve a layer's bytes, but not what the compiler takes for it.
    each_layer = [size - FORK_BYTES for size in memory((1,) * model.layers)]
    pairs = zip(balanced_splits(each_layer), balanced_splits(sizes), strict=True)
    tried = []
    for pair in itertools.islice(pairs, (count or fewest) - 1, count):
        tried.append(min(pair, key=crowding))
        if crowding(tried[-1]) == (1, 1):
            break
    return target.model_copy(update={"shards": min(tried, key=crowding)})


def balanced_splits(sizes: list[int]) -> Iterator[tuple[int, ...]]:
    """The number of layers in each shard, for one shard, two and so on, such that the largest is as small as can be."""
    depth, before = len(sizes), [0, *itertools.accumulate(sizes)]
    # best[n]: the split of the first n layers into the shards so far, as (their bytes, largest first; their lengths)
    best = {stop: ([before[stop]], [stop]) for stop in range(1, depth + 1)}
    for shards in range(2, depth + 2):
        yield tuple(best[depth][1])
        best = {
            stop: min(
                (sorted([*best[cut][0], before[stop] - before[cut]], reverse=True), [*best[cut][1], stop - cut])
                for cut in range(shards - 1, stop)
            )
            for stop in range(shards, depth + 1)
        }
