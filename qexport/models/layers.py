"""Transformers' decoder layers, with all that they remember of earlier tokens as inputs and outputs.

The names of a layer's arguments name its inputs' encodings.
"""

from typing import Any

from torch import Tensor, nn

from qexport.models import query_scale
from qexport.models.attention import StaticLayerCache, whole_history
from qexport.models.htp_modules import Projection, hadamard
from qexport.models.mixers import Remembered


class Layer(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer


class AttentionLayer(Layer):
    def __init__(self, layer: Any, head_size: int) -> None:
        super().__init__(layer)
        self.head_size = head_size
        self.use_r3(False)

    def use_r3(self, enabled: bool) -> None:
        """Rotate queries and new keys by a Hadamard matrix after RoPE, which leaves their products as they are."""
        attention = self.layer.self_attn
        attention.rotate_queries = Projection(hadamard(self.head_size)) if enabled else nn.Identity()
        if not getattr(attention, "is_kv_shared_layer", False):
            attention.rotate_keys = Projection(hadamard(self.head_size)) if enabled else nn.Identity()

    def forward(
        self, hidden: Tensor, mask: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, ...]:
        cache = StaticLayerCache(keys, values, self.layer.self_attn.rotate_keys)
        positional = query_scale.layer_arguments(cos, sin, self.head_size)
        hidden = self.layer(hidden, attention_mask=mask, cache=cache, **positional)
        return hidden, cache.new_keys, cache.new_values


class Gemma4Layer(AttentionLayer):
    def forward(
        self, hidden: Tensor, mask: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, *more: Tensor
    ) -> tuple[Tensor, ...]:
        """`more` has the new keys and values, if they are an earlier layer's, and then the layer's own embedding."""
        attention = self.layer.self_attn
        arguments = {"attention_mask": mask, "position_embeddings": (cos, sin)}
        own = more[-1] if self.layer.hidden_size_per_layer_input else None
        if attention.is_kv_shared_layer:
            shared = {attention.layer_type: whole_history(keys, values, *more[:2])}
            return (self.layer(hidden, own, shared_kv_states=shared, **arguments),)
        cache = StaticLayerCache(keys, values, attention.rotate_keys)
        hidden = self.layer(hidden, own, shared_kv_states={}, cache=cache, **arguments)
        return hidden, cache.new_keys, cache.new_values


class ConvolutionLayer(Layer):
    def forward(self, hidden: Tensor, history: Tensor) -> tuple[Tensor, ...]:
        cache = Remembered(history)
        return self.layer(hidden, cache=cache), *cache.new


class DeltaLayer(Layer):
    def forward(self, hidden: Tensor, history: Tensor, matrix: Tensor) -> tuple[Tensor, ...]:
        cache = Remembered(history, matrix)
        return self.layer(hidden, position_embeddings=None, cache=cache), *cache.new
