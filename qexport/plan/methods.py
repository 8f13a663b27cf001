"""The file's methods: their lengths, and what the model and the runner allow."""

import contextlib

from qexport.checkpoints.architecture import Architecture
from qexport.errors import InputError
from qexport.htp.call_shapes import Lookahead
from qexport.plan.options import ExportOptions
from qexport.plan.sinks import PREFILLS
from qexport.runners.table import RUNNERS

PREFILL = 128
# The cheapest for each token of a chat answer; benchmarks/lookahead.py compares it with other shapes.
LOOKAHEAD = Lookahead(window=4, ngram=3, guesses=4)


def check_layout(options: ExportOptions, model: Architecture, kv_bits: int = 16) -> None:
    options.runner.check(model, options.mode, options.runtime, kv_bits)


def check_context(options: ExportOptions, model: Architecture) -> None:
    limits = [
        (model.max_context, "the model was trained for", ""),
        (model.rope_switch, "the model's LongRoPE keeps one set of frequencies, as a static table must, for", ""),
        (
            options.runner.unmasked_window(model),
            "the runner has no mask for this model's sliding window of",
            ", or --layout generic",
        ),
    ]
    if broken := [(limit, reason, more) for limit, reason, more in limits if limit and options.context > limit]:
        limit, reason, more = min(broken)
        raise InputError(
            f"The context {options.context} is too long: {reason} {limit} tokens. Use --context {limit} or less{more}."
        )


def with_fitting_layout(options: ExportOptions, model: Architecture, kv_bits: int) -> ExportOptions:
    """A quantized model is for no runner yet, so it is planned for the first that can run it."""
    for layout in RUNNERS:
        with contextlib.suppress(InputError):
            check_layout(changed := options.model_copy(update={"layout": layout}), model, kv_bits)
            check_context(changed, model)
            return changed
    return options


def choose_prefill(options: ExportOptions, model: Architecture) -> int | None:
    if options.file_mode == "kv":
        return None
    window = model.window or options.context
    usual = min(PREFILL, options.context // (PREFILLS if options.attention_sinks else 4))
    prefill = options.prefill or min(usual, window)
    if prefill >= options.context:
        raise InputError(
            f"The prefill {prefill} is not shorter than the context {options.context}, so no prompt would fit. "
            f"Use --prefill {usual}, or a longer context."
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


def with_layout_for_pictures(options: ExportOptions, sees: bool) -> ExportOptions:
    """Only one runner takes pictures. It is a form of Qualcomm's, so that layout may be named too."""
    if not sees:
        return options
    seeing = next(runner for runner in RUNNERS.values() if runner.sees)
    if not isinstance(seeing, type(options.runner)):
        raise InputError(
            f"{options.runner.program} takes no pictures. Drop --layout {options.layout}, or the pictures."
        )
    return options.model_copy(update={"layout": seeing.layout})
