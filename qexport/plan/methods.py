"""The file's methods: their lengths, and what the model and the runner allow."""

import contextlib
from typing import get_args

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.plan.options import ExportOptions
from qexport.runners.target import (
    OLDEST_BY_MODEL_VERSION,
    OLDEST_GENERIC_RUNNER,
    Lookahead,
    RunnerLayout,
    Target,
    predates,
)

PREFILL = 128
# The cheapest for each token of a chat answer; benchmarks/lookahead.py compares it with other shapes.
LOOKAHEAD = Lookahead(window=4, ngram=3, guesses=4)


def check_layout(options: ExportOptions, model: Architecture) -> None:
    if options.layout == "qnn":
        if obstacle := model.qnn_runner_obstacle:
            raise InputError(f"qnn_llama_runner has no place for {obstacle}. Use --layout generic.")
        oldest = OLDEST_BY_MODEL_VERSION.get(model.family.runner)
        if oldest and predates(options.runtime, oldest):
            raise InputError(
                f"qnn_llama_runner of {options.runtime} aborts on {model.family.runner} models. "
                f"Use --runtime {oldest} or later, or --layout generic."
            )
    elif options.mode == "lookahead":
        raise InputError("The generic runner takes one token a call. Drop --mode lookahead, or --layout generic.")
    elif predates(options.runtime, OLDEST_GENERIC_RUNNER):
        raise InputError(f"--layout generic needs ExecuTorch {OLDEST_GENERIC_RUNNER} or later. Use a newer one.")


def check_context(options: ExportOptions, model: Architecture) -> None:
    limits = [
        (model.max_context, "the model was trained for", ""),
        (model.rope_switch, "the model's LongRoPE keeps one set of frequencies, as a static table must, for", ""),
    ]
    if options.layout == "qnn" and not model.family.window_mask:
        limits.append(
            (model.window, "the runner has no mask for this model's sliding window of", ", or --layout generic")
        )
    if broken := [(limit, reason, more) for limit, reason, more in limits if limit and options.context > limit]:
        limit, reason, more = min(broken)
        raise InputError(
            f"The context {options.context} is too long: {reason} {limit} tokens. Use --context {limit} or less{more}."
        )


def with_fitting_layout(options: ExportOptions, model: Architecture) -> ExportOptions:
    """A quantized model is for no runner yet, so it is planned for the first that can run it."""
    for layout in get_args(RunnerLayout):
        with contextlib.suppress(InputError):
            check_layout(changed := options.model_copy(update={"layout": layout}), model)
            check_context(changed, model)
            return changed
    return options


def choose_prefill(options: ExportOptions, model: Architecture) -> int | None:
    if options.file_mode == "kv":
        return None
    window = model.window or options.context
    prefill = options.prefill or min(PREFILL, options.context // 4, window)
    if prefill >= options.context:
        raise InputError(
            f"The prefill {prefill} is not shorter than the context {options.context}, so no prompt would fit. "
            f"Use --prefill {min(PREFILL, options.context // 4)}, or a longer context."
        )
    if prefill > window:
        raise InputError(
            f"The prefill {prefill} is longer than the model's sliding window, which the runner does not "
            f"apply inside a call. Use --prefill {window} or less."
        )
    if options.mode == "lookahead" and prefill < LOOKAHEAD.tokens:
        raise InputError(
            f"The prefill {prefill} is shorter than a lookahead call, which the runner of 1.4 cannot load. "
            f"Use --prefill {LOOKAHEAD.tokens} or more, or --mode hybrid."
        )
    return prefill


def method_notes(target: Target) -> list[str]:
    if target.layout == "generic":
        return ["The generic runner reads a prompt a token at a time, so no faster than it writes."]
    if target.lookahead:
        return ["Android's stock module cannot load a lookahead file."]
    return []
