"""`--attention-sinks`: what allows it, and how many tokens an eviction drops."""

from collections.abc import Iterator

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.htp.call_shapes import Sinks
from qexport.plan.options import ExportOptions
from qexport.runners.releases import predates
from qexport.runners.target import Target

SINK_TOKENS = 4
# Each eviction rounds the kept keys again. With a quarter of the context as its batch, none goes through more than 4.
BATCHES = 4
PREFILLS = 2 * BATCHES  # in the context by default, which leaves the batch at that quarter


def sinks_of(options: ExportOptions, prefill: int | None) -> Sinks | None:
    """The runner evicts once before a call. After decoding has filled the cache, a prefill needs twice its length."""
    if not options.attention_sinks:
        return None
    return Sinks(tokens=SINK_TOKENS, batch=max(options.context // BATCHES, 2 * (prefill or 1)))


def check_sinks(options: ExportOptions, model: Architecture, prefill: int | None, knows_runtime: bool) -> None:
    if (sinks := sinks_of(options, prefill)) is None:
        return
    if obstacle := _obstacle(model):
        raise InputError(f"The cache of {model.model_type!r} cannot be evicted: {obstacle}. Drop --attention-sinks.")
    program, oldest = options.runner.program, options.runner.evicts_from
    if oldest is None:
        raise InputError(f"{program} takes no evictor. Drop --attention-sinks, or --layout {options.layout}.")
    if knows_runtime and predates(options.runtime, oldest):
        raise InputError(
            f"{program} of {options.runtime} takes no evictor. "
            f"Use --runtime {oldest} or later, or drop --attention-sinks."
        )
    # The runner evicts as soon as fewer than two prefill calls fit.
    if prefill and options.context - 2 * prefill - sinks.batch < sinks.tokens:
        raise InputError(
            f"With a prefill of {prefill} in a context of {options.context}, an eviction would drop the sinks too. Use "
            f"--prefill {(options.context - sinks.tokens) // 4} or less, a longer --context, or --mode kv."
        )


def _obstacle(model: Architecture) -> str | None:
    if not model.tested:
        return "the architecture is untested, and may use positions in more than RoPE"
    if model.has_state:
        return "some of its layers keep a state that later tokens build on"
    if model.family.norm_after_rope:
        return "a norm's gain follows its RoPE, so no rotation moves a key to another position"
    return None


def sink_notes(target: Target) -> Iterator[str]:
    if target.sinks and target.prefill:
        yield (
            f"If an answer ends in the cache's last {target.prefill} slots, the runner loses that part of it when it "
            "reads a further prompt. With --mode kv it loses nothing."
        )
