"""A file as its runner sees it: the methods, their signatures and the constants."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from qexport.htp.signature import GenericSignature, QnnSignature, Signature
from qexport.quantized.model import QuantizedModel
from qexport.runners.target import Lookahead, Method, RunnerLayout, Target


@dataclass(frozen=True)
class Interface:
    """Lowering, the contract check, the emulator and the session are all given this one description."""

    model: QuantizedModel
    methods: list[Method]  # the one that generates comes first, and the one that reads a prompt last
    layout: RunnerLayout = "qnn"
    mask_rank: int = 4
    stop_tokens: Sequence[int] = ()  # only the generic runner reads them from the file
    lookahead: Lookahead | None = None
    open_state: bool = False  # of a generic file's twin

    @classmethod
    def of(cls, model: QuantizedModel, target: Target, stop_tokens: Sequence[int] = ()) -> Self:
        return cls(model, target.file_methods, target.layout, target.mask_rank, stop_tokens, target.lookahead)

    @functools.cached_property
    def signatures(self) -> dict[Method, Signature]:
        if self.layout == "generic":
            return {method: GenericSignature(self.model, method, self.open_state) for method in self.methods}
        return {method: QnnSignature(self.model, method, self.mask_rank) for method in self.methods}

    @property
    def constants(self) -> dict[str, Any]:
        model, wiring = self.model, self.model.wiring
        constants: dict[str, Any] = {
            "get_n_layers": len(wiring.layers),
            "get_kv_io_bit_width": model.kv_bits,
            "get_vocab_size": wiring.vocabulary,
            "get_max_seq_len": wiring.context,
            "get_max_context_len": wiring.context,
        }
        if self.layout == "generic":
            stops = {"get_eos_ids": list(self.stop_tokens)} if self.stop_tokens else {}
            return constants | stops | {"use_kv_cache": True, "enable_dynamic_shape": False}
        constants |= {"get_logits_scale": model.logits.scale, "get_logits_zero_point": model.logits.zero_point}
        if wiring.window:
            constants["get_sliding_window"] = min(wiring.window, wiring.context)
        if (owners := len({state.layer for state in model.wiring.states})) < len(wiring.layers):
            constants["get_n_self_layers"] = owners
        return constants
