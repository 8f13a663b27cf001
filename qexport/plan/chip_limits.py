"""What the chip and its runtime will make of a plan."""

import math
from collections.abc import Iterator

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.plan.estimates import Sizes
from qexport.quant_recipes.recipe import Recipe
from qexport.quant_recipes.socs import Soc
from qexport.runners.releases import LAST_RELEASE_ON_OLD_QNN, OLD_QNN, version_tuple
from qexport.runners.target import Target

CONTEXT_BYTES = 4_000_000_000  # what one QNN context may take of the DSP's memory
# The estimates leave out the compiler's scratch memory, so a limit may be reached from this share of it on.
SAFE_SHARE = 0.75
LARGEST_KNOWN_BYTES = 4_500_000_000  # the largest file that ExecuTorch's own tests run on a phone


def device_warnings(
    target: Target, soc: Soc, model: Architecture, recipe: Recipe, runtime: str | None, estimates: Sizes
) -> Iterator[str]:
    """Raises InputError for a plan that is certainly over one of the chip's limits."""
    if not model.tested:
        yield f"The architecture {model.model_type!r} is untested. It must pass the float and emulator checks."
    yield from _memory_warnings(target, soc, model.layers, estimates)
    if target.prefill and not target.weight_sharing:
        yield (
            f"{_who_does_not_share(target, soc)} does not share weights between methods, so the file holds them twice. "
            "--layout generic halves it, and so does --mode kv, which Android's stock module cannot load. "
            "Both read a prompt a token at a time."
        )
    if target.weight_sharing and not soc.shares_weights:
        yield f"The recipe shares weights, which is not documented to work on HTP V{soc.htp}."
    if runtime and version_tuple(runtime) <= LAST_RELEASE_ON_OLD_QNN:
        yield (
            f"ExecuTorch {runtime} ships with QNN {OLD_QNN}, which refuses a file from a newer compiler. "
            "Put a QNN runtime as new as the compiler in the app."
        )
    for override in recipe.overrides:
        if not any(
            override.covers(name, layer, model.layers)
            for layer in range(model.layers)
            for name in model.projections_of(layer)
        ):
            names = [*override.projections, *(f"layer {text}" for text in override.layers)]
            yield f"The recipe's override for {', '.join(names)} covers nothing in the model's {model.layers} layers."


def _who_does_not_share(target: Target, soc: Soc) -> str:
    if target.emulator:
        return "The emulator"
    return "This recipe" if soc.shares_weights else soc.name


def shard_demand(target: Target, soc: Soc, estimates: Sizes) -> tuple[str, int, int]:
    """The tighter of the chip's two limits: what it is on, the bytes of all shards together, and the limit for one."""
    copies = 1 if target.weight_sharing else len(target.methods)
    buffers = estimates.device_memory_bytes - estimates.file_bytes
    demands = [
        ("graph", estimates.file_bytes // copies + buffers, soc.graph_mib * 2**20),
        ("context", estimates.file_bytes, CONTEXT_BYTES),
    ]
    return max(demands, key=lambda demand: demand[1] / demand[2])


def _memory_warnings(target: Target, soc: Soc, layers: int, estimates: Sizes) -> Iterator[str]:
    """Shards are judged by their mean size, which the largest is never below."""
    what, total, limit = shard_demand(target, soc, estimates)
    each, enough = total / len(target.shards), math.ceil(total / (SAFE_SHARE * limit))
    facts = f"A shard's {what} needs about {each / 1e9:.2f} GB, and {soc.name} allows {limit / 1e9:.2f} GB"
    fix = (
        f"Use --shards {enough} or more." if enough <= layers else "Use fewer bits, less --context or a smaller model."
    )
    if each > limit:
        raise InputError(f"{facts}. {fix}", key="shards")
    if each > SAFE_SHARE * limit:
        yield f"{facts}, scratch memory included, so it may not compile or load. {fix}"
    if estimates.device_memory_bytes > LARGEST_KNOWN_BYTES:
        yield (
            f"The model needs about {estimates.device_memory_bytes / 1e9:.1f} GB of the device's memory, and the "
            f"largest known to run on a phone has {LARGEST_KNOWN_BYTES / 1e9:.1f} GB. More shards do not lower this: "
            "use fewer bits, less --context or a smaller model."
        )
