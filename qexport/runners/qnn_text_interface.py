"""The inputs, outputs and constants of a file for qnn_llama_runner."""

from dataclasses import dataclass
from typing import Any

from qexport.checkpoints.architecture import family_of
from qexport.errors import InputError
from qexport.htp.call_shapes import Method
from qexport.htp.interface import Interface
from qexport.htp.signature import Signature
from qexport.models.wiring import KEYS, LOGITS, MASK, POSITIONS, TOKENS, VALUES, WINDOW_MASK
from qexport.quantized.model import QuantizedModel


class QnnSignature(Signature):
    """`qnn_llama_runner` brings the masks and the cache."""

    def __init__(self, model: QuantizedModel, method: Method, mask_rank: int) -> None:
        super().__init__(model, method)
        wiring, ports = model.wiring, self.ports
        masks = [MASK, WINDOW_MASK] if family_of(model.header.config["model_type"]).window_mask else [MASK]
        ports |= {name: ports[name]._replace(shape=ports[name].shape[-mask_rank:]) for name in masks}
        if WINDOW_MASK not in masks:
            window = min(filter(None, (section.window for section in wiring.sections.values())), default=wiring.context)
            # The plan refuses this too, unless the window is a default that only transformers knows.
            if window < wiring.context:
                raise InputError(
                    f"The runner has no mask for this model's sliding window. Use --context {window} or less, "
                    "or --layout generic."
                )
            ports[WINDOW_MASK] = ports[MASK]
        if len({(state.heads, state.reach) for state in model.wiring.states}) > 1:
            raise InputError(
                "The runner wants one kind of cache, with as many heads in each layer. Use --layout generic."
            )
        caches = [state for kind in (KEYS, VALUES) for state in model.wiring.states if state.kind == kind]
        self.inputs = [ports[name] for name in (TOKENS, *masks, POSITIONS, *(state.past for state in caches))]
        self.inputs += [ports[name] for name in wiring.open_inputs]
        new = (state.new for state in caches if state.new in wiring.producers)
        self.outputs = [ports[name] for name in (LOGITS, *new, *wiring.open_outputs)]


@dataclass(frozen=True, kw_only=True)
class QnnTextInterface(Interface):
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
