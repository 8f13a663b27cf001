"""A file as its runner sees it, worked out from the shapes of its methods."""

from typing import Literal

from qexport.device.pte import MethodTypes, Program
from qexport.files.schema import Record
from qexport.runners.target import DECODE, FORWARD, OLDEST_GENERIC_RUNNER, OLDEST_RUNNER, PREFILL, PROGRAMS

PER_HEAD_RUNNER, NEWEST_RANK_3_RUNNER = "1.0", "1.3"


class Layout(Record):
    mode: Literal["hybrid", "kv", "lookahead"]
    context: int
    prefill: int | None
    kv_bits: int | None
    mask_rank: int  # 0 where the file builds its mask itself
    window_mask: bool
    oldest_runner: str
    newest_runner: str | None  # None if the latest release still reads it
    generic: bool = False

    @property
    def program(self) -> str:
        return PROGRAMS["generic" if self.generic else "qnn"]

    @property
    def needs_1_3_on_android(self) -> bool:
        return self.kv_bits == 8 and not self.generic

    @property
    def runners(self) -> str:
        if self.newest_runner == self.oldest_runner:
            return f"{self.oldest_runner} only"
        return (
            f"{self.oldest_runner} to {self.newest_runner}" if self.newest_runner else f"{self.oldest_runner} and later"
        )

    @property
    def android_obstacle(self) -> str | None:
        """The stock module's QNN runner has its mode and its model version built in."""
        if self.generic:
            return None
        if self.mode != "hybrid":
            return f"it always runs in hybrid mode, and this is a {self.mode} file"
        if self.window_mask:
            return "it passes one mask, and this file takes a second one for its sliding window"
        if self.kv_bits == 8 and self.newest_runner == PER_HEAD_RUNNER:
            return "in release 1.0 it takes only a 16-bit cache"
        return None


def read_generic_layout(program: Program) -> Layout | None:
    """None if the file is not one for the generic runner."""
    forward, numbers = program.methods.get(FORWARD), program.numbers
    if forward is None or [item.bits for item in forward.inputs] != [64, 64] or "get_max_seq_len" not in numbers:
        return None
    bits = numbers.get("get_kv_io_bit_width")
    return Layout(
        mode="kv",
        context=int(numbers.get("get_max_context_len", numbers["get_max_seq_len"])),
        prefill=None,
        kv_bits=None if bits is None else int(bits),
        mask_rank=0,
        window_mask=False,
        oldest_runner=OLDEST_GENERIC_RUNNER,
        newest_runner=None,
        generic=True,
    )


def read_layout(methods: dict[str, MethodTypes]) -> Layout | None:
    """None if the file is not one for qnn_llama_runner."""
    decode, prefill = methods.get(DECODE), methods.get(PREFILL)
    if decode is None or "get_n_layers" not in methods or len(decode.outputs) < 3:
        return None
    if not all(_takes_mask(method) for method in (decode, prefill) if method):
        return None
    mask, key = decode.inputs[1].shape, decode.outputs[1]
    step, context = mask[-2:]
    chunk = prefill.inputs[1].shape[-2] if prefill else None
    newest: str | None
    if len(key.shape) == 3:  # a cache tensor for each head
        oldest = newest = PER_HEAD_RUNNER
    elif len(mask) == 3:
        oldest, newest = OLDEST_RUNNER[3], NEWEST_RANK_3_RUNNER
    else:
        # 1.4 finds the caches by a size that is wrong for these two shapes.
        beyond_1_4 = chunk is not None and (chunk == context or step > chunk)
        head_shapes = {frozenset(cache.shape[2:]) for cache in decode.outputs[1:]}
        beyond_1_4 |= "get_n_self_layers" in methods or len(head_shapes) > 1  # as in Gemma 4
        oldest, newest = "1.5" if beyond_1_4 else OLDEST_RUNNER[4], None
    return Layout(
        mode="lookahead" if step > 1 else "hybrid" if prefill else "kv",
        context=context,
        prefill=chunk,
        kv_bits=key.bits,
        mask_rank=len(mask),
        window_mask=len(decode.inputs) > 2 and decode.inputs[2].shape == mask,
        oldest_runner=oldest,
        newest_runner=newest,
    )


def _takes_mask(method: MethodTypes) -> bool:
    return len(method.inputs) > 1 and len(method.inputs[1].shape) in OLDEST_RUNNER
