"""A file as qnn_llama_runner sees it."""

from dataclasses import dataclass
from typing import Any

from qexport.htp.call_shapes import Method
from qexport.htp.interface import Interface
from qexport.htp.signature import Signature
from qexport.runners.qnn_text_emitter import QnnEmitter
from qexport.runners.qnn_text_signature import QnnSignature


@dataclass(frozen=True, kw_only=True)
class QnnTextInterface(Interface):
    emitter = QnnEmitter
    plans_io = False  # the runner brings its own buffers, and aborts if the program has planned them

    mask_rank: int

    def signature_of(self, method: Method) -> Signature:
        return QnnSignature(self.model, method, self.mask_rank)

    @property
    def constants(self) -> dict[str, Any]:
        logits, wiring = self.model.logits, self.model.wiring
        constants = super().constants | {"get_logits_scale": logits.scale, "get_logits_zero_point": logits.zero_point}
        if wiring.window:
            constants["get_sliding_window"] = min(wiring.window, wiring.context)
        if (owners := len({state.layer for state in wiring.states})) < len(wiring.layers):
            constants["get_n_self_layers"] = owners
        return constants
