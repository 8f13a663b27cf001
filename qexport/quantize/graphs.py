"""Traces each kind of section once."""

import copy
from collections.abc import Hashable, Mapping

from torch import Tensor, nn

from qexport.models.wiring import Wiring, stored_name
from qexport.quantized.encodings import QuantizedWeight
from qexport.quantized.graph import EXAMPLE_SHAPE, FEW_TOKENS, StoredGraph
from qexport.quantized.host_section import HostSection
from qexport.quantized.model import QuantizedSection


class Graphs:
    def __init__(self, wiring: Wiring, kv_bits: int, device: str = "cpu") -> None:
        self.wiring, self.kv_bits, self.device = wiring, kv_bits, device
        self._by_kind: dict[Hashable, tuple[HostSection, StoredGraph]] = {}

    def with_constants(
        self,
        kind: Hashable,
        name: str,
        section: nn.Module,
        weights: dict[str, QuantizedWeight],
        given: Mapping[str, Tensor] = {},
    ) -> tuple[HostSection, QuantizedSection]:
        """A section's graph, and the section with all but its encodings. `given` replaces some of its constants."""
        if kind not in self._by_kind:
            module = section if self.device == "cpu" else copy.deepcopy(section).cpu()
            stored = StoredGraph.record(module, self.wiring, name)
            examples = self.wiring.example_inputs(name, *EXAMPLE_SHAPE)
            self._by_kind[kind] = (
                HostSection(stored.with_vocabulary(FEW_TOKENS).module(), examples, self.kv_bits),
                stored,
            )
        graph, stored = self._by_kind[kind]
        own = {stored_name(key): value for key, value in (*section.named_parameters(), *section.named_buffers())}
        own |= given
        constants = {key: own[key].data if key in own else graph.read(key) for key in graph.constants}
        return graph, QuantizedSection(weights, constants, graph=stored)
