"""A file as its runner sees it: the methods, their signatures and the constants."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from qexport.htp.call_shapes import Lookahead, Method
from qexport.htp.emit import Emitter
from qexport.htp.signature import Signature
from qexport.quantized.model import QuantizedModel


@dataclass(frozen=True, kw_only=True)
class Interface(ABC):
    """Lowering, the contract check and the emulator know a runner only by this description."""

    emitter: ClassVar[type[Emitter]] = Emitter
    file_name: ClassVar[str] = "model.pte"
    plans_io: ClassVar[bool]  # whether the program, and not the runner, has the memory of its inputs and outputs

    model: QuantizedModel
    methods: list[Method]  # the one that generates comes first, and the one that reads a prompt last
    lookahead: Lookahead | None = None
    open_state: bool = False  # a cache that the file would keep to itself is among its inputs and outputs

    @abstractmethod
    def signature_of(self, method: Method) -> Signature: ...

    @functools.cached_property
    def signatures(self) -> dict[Method, Signature]:
        return {method: self.signature_of(method) for method in self.methods}

    @property
    def constants(self) -> dict[str, Any]:
        """What the constant methods return. Every runner's file has these."""
        wiring = self.model.wiring
        return {
            "get_n_layers": len(wiring.layers),
            "get_kv_io_bit_width": self.model.kv_bits,
            "get_vocab_size": wiring.vocabulary,
            "get_max_seq_len": wiring.context,
            "get_max_context_len": wiring.context,
        }
