"""A file as the generic runner sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qexport.htp.call_shapes import Method
from qexport.htp.interface import Interface
from qexport.htp.signature import Signature
from qexport.runners.generic_emitter import GenericEmitter
from qexport.runners.generic_signature import GenericSignature


@dataclass(frozen=True, kw_only=True)
class GenericInterface(Interface):
    emitter = GenericEmitter
    plans_io = True  # the runner brings no buffers

    stop_tokens: Sequence[int]

    def signature_of(self, method: Method) -> Signature:
        return GenericSignature(self.model, method, self.open_state)

    @property
    def constants(self) -> dict[str, Any]:
        stops = {"get_eos_ids": list(self.stop_tokens)} if self.stop_tokens else {}
        return super().constants | stops | {"use_kv_cache": True, "enable_dynamic_shape": False}
