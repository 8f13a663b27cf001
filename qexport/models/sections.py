"""A transformers decoder cut into static sections: embedding, RoPE tables, layers and head.

Each section is traced, quantized and lowered by itself.
"""

import copy
import functools
from collections.abc import Hashable
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from qexport.checkpoints.merging import merge_waiting
from qexport.checkpoints.precision import float_rows, let_go, look_up
from qexport.errors import InputError
from qexport.host.matmul import rough, row_pieces
from qexport.models import query_scale
from qexport.models.attention import IMPLEMENTATION
from qexport.models.first_token_scale import FirstTokenScale, ScaledLayer
from qexport.models.htp_modules import Norm, Projection, use_htp_modules
from qexport.models.layers import AttentionLayer, ConvolutionLayer, DeltaLayer, Gemma4Layer, Layer
from qexport.models.mixers import use_static_mixer
from qexport.models.wiring import (
    DELTA_KEYS,
    HISTORY,
    KEYS,
    LOGITS,
    LOSSES,
    MASK,
    MATRIX,
    POSITIONS,
    TOKENS,
    UPDATES,
    VALUES,
    WINDOW_MASK,
    WRITES,
    Section,
    State,
    Wiring,
    hidden_after,
    layer_index,
    layer_name,
)

FULL, SLIDING, CONVOLUTION, LINEAR = "full_attention", "sliding_attention", "conv", "linear_attention"
SCALED_ROPE = "rope.scaled"


class Embedding(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table)

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        return (torch.embedding(self.table, tokens),)


class Rope(nn.Module):
    """Looks up precomputed cosines and sines."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        # QNN 2.51 miscompiles rows that go from a gather straight into a product, at some shapes.
        # One joint table, sliced after the gather, is compiled correctly.
        self.angles = nn.Buffer(torch.cat([cos, sin], -1))

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.embedding(self.angles, positions)
        half = rows.shape[-1] // 2
        return rows[..., :half], rows[..., half:]


class Head(nn.Module):
    def __init__(self, norm: nn.Module, lm_head: Projection, softcap: float | None) -> None:
        super().__init__()
        self.norm, self.lm_head, self.softcap = norm, lm_head, softcap

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        logits = self.lm_head(self.norm(hidden))
        return (logits.tanh() * self.softcap if self.softcap else logits,)


def projections(section: nn.Module) -> dict[str, Projection]:
    """A section's projections by their last name, such as `q_proj`."""
    return {path.split(".")[-1]: part for path, part in section.named_modules() if isinstance(part, Projection)}


class Decoder:
    """Builds float32 sections from a transformers model, one at a time, and leaves the model as it is."""

    def __init__(self, model: Any, context: int, first_token: FirstTokenScale | None = None) -> None:
        self.model, self.config, self.context, self.first_token = model, model.config, context, first_token
        self.body = model.base_model
        self._final_norm: Any = getattr(self.body, "norm", getattr(self.body, "embedding_norm", None))
        has_parts = all(hasattr(self.body, part) for part in ("embed_tokens", "layers", "rotary_emb"))
        if (
            not has_parts
            or self._final_norm is None
            or not any(hasattr(layer, "self_attn") for layer in self.body.layers)
        ):
            raise InputError(
                f"The architecture {self.config.model_type!r} is not supported: it is not a stack of "
                "self-attention layers with rotary positions. `qexport models` lists the families."
            )
        self.depth = len(self.body.layers)
        self.width = self.config.hidden_size
        self.token_input_width: int = getattr(self.config, "hidden_size_per_layer_input", None) or 0
        self.vocabulary = self.config.vocab_size
        self.window: int | None = getattr(self.config, "sliding_window", None)
        default_type = SLIDING if self.window else FULL
        self.layer_types: list[str] = getattr(self.config, "layer_types", None) or [default_type] * self.depth
        self._rotary = type(self.body.rotary_emb)(self.config)
        self._rope_by_type = isinstance(self._rotary.rope_type, dict)

    @classmethod
    def without_weights(cls, config: Any, context: int, first_token: FirstTokenScale | None = None) -> Self:
        """A decoder whose sections have the right shapes and hold zeros."""
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        return cls(model.eval(), context, first_token)

    def head_shape(self, index: int) -> tuple[int, int]:
        """A layer's number of key heads, and their size."""
        config = self.config.per_layer_config[index] if self.config.is_heterogeneous else self.config
        heads = config.num_attention_heads
        return getattr(config, "num_key_value_heads", None) or heads, getattr(
            config, "head_dim", None
        ) or self.width // heads

    def cache_owner(self, index: int) -> int:
        """The layer whose keys and values this one attends to: itself, or the last of its type that has any."""
        owners = len(self.body.layers) - getattr(self.config, "num_kv_shared_layers", 0)
        return max(i for i in range(min(index + 1, owners)) if self.layer_types[i] == self.layer_types[index])

    def _mixer_states(self, index: int) -> list[State]:
        """None for a layer that attends."""
        config, layer_type = self.config, self.layer_types[index]
        if layer_type == CONVOLUTION:
            return [State(HISTORY, index, 1, self.width, config.conv_L_cache - 1)]
        if layer_type != LINEAR:
            return []
        heads, keys, values = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        return [
            State(HISTORY, index, 1, self.width, config.linear_conv_kernel_dim - 1),
            State(MATRIX, index, heads, values, fixed_rows=keys),
            *(State(kind, index, heads, size) for kind, size in ((DELTA_KEYS, keys), (LOSSES, 1), (UPDATES, values))),
        ]

    def window_of(self, index: int) -> int | None:
        return self.window if self.layer_types[index] == SLIDING else None

    def rope_of(self, index: int) -> str:
        """The name of the RoPE section that feeds a layer."""
        if self.first_token and index >= self.first_token.layer:
            return SCALED_ROPE
        return f"rope.{self.layer_types[index]}" if self._rope_by_type else "rope"

    @property
    def ropes(self) -> list[str]:
        return sorted({self.rope_of(index) for index in range(self.depth)})

    @property
    def section_names(self) -> list[str]:
        names = ["embedding", *self.ropes]
        for index in range(self.depth):
            names += [token_input_name(index), layer_name(index)] if self.token_input_width else [layer_name(index)]
        return [*names, "head"]

    @functools.cached_property
    def wiring(self) -> Wiring:
        return Wiring({name: self._described(name) for name in self.section_names}, self.context, self.window)

    def _described(self, name: str) -> Section:
        if (index := layer_index(name)) is not None:
            return self._described_layer(index)
        if name == "embedding":
            return Section(kind="embedding", inputs=[TOKENS], outputs=[hidden_after(-1)], width=self.width)
        if name.startswith("embedding."):
            return Section(kind="embedding", inputs=[TOKENS], outputs=[name], width=self.token_input_width)
        if name == "head":
            return Section(kind="head", inputs=[hidden_after(self.depth - 1)], outputs=[LOGITS], width=self.vocabulary)
        width = self._rope(name).angles.shape[1] // 2
        return Section(kind="rope", inputs=[POSITIONS], outputs=[f"{name}.cos", f"{name}.sin"], width=width)

    def _described_layer(self, index: int) -> Section:
        inputs, rope, window = [hidden_after(index - 1)], self.rope_of(index), self.window_of(index)
        if not (states := self._mixer_states(index)):
            states = [State(kind, self.cache_owner(index), *self.head_shape(index)) for kind in (KEYS, VALUES)]
            inputs += [WINDOW_MASK if window else MASK, f"{rope}.cos", f"{rope}.sin"]
        inputs += [state.past for state in states if state.kind not in WRITES]
        inputs += [state.new for state in states if state.layer != index]
        if self.token_input_width:
            inputs.append(token_input_name(index))
        outputs = [hidden_after(index), *(state.new for state in states if state.layer == index)]
        return Section(kind="layer", inputs=inputs, outputs=outputs, width=self.width, state=states, window=window)

    @functools.cached_property
    def kinds(self) -> dict[str, Hashable]:
        """Equal for sections that run the same ops on the same shapes."""
        return {name: self._kind(name) for name in self.section_names}

    def _kind(self, name: str) -> Hashable:
        index = layer_index(name)
        if index is None:
            return name.rstrip("0123456789")
        layer = self.body.layers[index]
        settings = [
            (path, key, value)
            for path, module in layer.named_modules()
            for key, value in vars(module).items()
            if isinstance(value, bool | int | float | str) and key != "layer_idx" and not key.startswith("_")
        ]
        scales_first = self.first_token is not None and index == self.first_token.layer
        return (self.rope_of(index), scales_first, *settings, *(weight.shape for weight in layer.parameters()))

    @property
    def vocabulary_pieces(self) -> list[slice]:
        """A table in float32 is larger than any layer, so the embedding and the head are made a piece at a time."""
        return row_pieces(self.vocabulary, self.width)

    @torch.no_grad()
    def section(self, name: str, tokens: slice | Tensor = slice(None)) -> Any:
        """An embedding or the head has a row for each of `tokens`."""
        index = layer_index(name)
        if index is not None:
            return self._layer(index)
        if name == "embedding":
            return self._embedding(torch.arange(self.vocabulary)[tokens])
        if name.startswith("embedding."):
            return self._token_input(int(name.removeprefix("embedding.")), torch.arange(self.vocabulary)[tokens])
        return self._head(tokens) if name == "head" else self._rope(name)

    def _layer(self, index: int) -> Layer:
        layer, (_, size) = self._copy(self.body.layers[index]), self.head_shape(index)
        if self._mixer_states(index):
            use_static_mixer(layer)
            use_htp_modules(layer, self.config, size)
            return (DeltaLayer if self.layer_types[index] == LINEAR else ConvolutionLayer)(layer).eval()
        layer.self_attn.config._attn_implementation = IMPLEMENTATION
        query_scale.take_out_of(layer)
        use_htp_modules(layer, self.config, size)
        if self.first_token and index >= self.first_token.layer:
            return ScaledLayer(layer, size, index == self.first_token.layer).eval()
        return (Gemma4Layer if self.config.model_type == "gemma4_text" else AttentionLayer)(layer, size).eval()

    def _embedding(self, tokens: Tensor) -> Embedding:
        if self.body.embed_tokens.weight.is_meta:
            return Embedding(torch.zeros(len(tokens), self.width))
        return Embedding(look_up(self.body.embed_tokens, tokens) * getattr(self.config, "embedding_multiplier", 1.0))

    def _token_input(self, index: int, tokens: Tensor) -> Embedding:
        """Gemma 4 projects the embedding for each layer, and adds another. That depends on the token alone."""
        body, width = self.body, self.token_input_width
        if body.embed_tokens.weight.is_meta:
            return Embedding(torch.zeros(len(tokens), width))
        own, tables = slice(index * width, (index + 1) * width), body.embed_tokens_per_layer
        projection = body.per_layer_model_projection.weight[own].float() * body.per_layer_model_projection_scale
        projected = look_up(body.embed_tokens, tokens) @ projection.T
        table = tables.weight[tokens, own].float() * tables.embed_scale
        let_go(tables.weight)
        return Embedding((self._copy(body.per_layer_projection_norm)(projected) + table) * body.per_layer_input_scale)

    def _rope(self, name: str) -> Rope:
        layer_type = name.split(".")[1:] if self._rope_by_type else []
        cos, sin = self._rotary(torch.zeros(1), torch.arange(self.context)[None], *layer_type)
        tables = query_scale.with_scales(cos[0], sin[0], self.config)
        return (
            Rope(*map(self.first_token.with_gains, tables))
            if self.first_token and name == SCALED_ROPE
            else Rope(*tables)
        )

    def _head(self, tokens: slice | Tensor) -> Head:
        norm, linear = self._copy(self._final_norm), self.model.get_output_embeddings()
        softcap = getattr(self.config, "final_logit_softcapping", None)
        divisor = getattr(self.config, "logits_scaling", 1.0) * (softcap or 1.0)
        parts = (float_rows(part, tokens).div_(divisor) for part in (linear.weight, linear.bias) if part is not None)
        lm_head = Projection(*parts)
        return Head(Norm(norm) if type(norm).__name__.endswith("RMSNorm") else norm, lm_head, softcap)

    def _copy(self, original: nn.Module) -> Any:
        floats = {
            id(weight): nn.Parameter(weight.detach().to(torch.float32, copy=True), False)
            for weight in original.parameters()
        }
        for weight in original.parameters():
            let_go(weight)
        module = copy.deepcopy(original, floats)
        if next(module.parameters()).is_meta:
            for tensor in module.to_empty(device="cpu").state_dict().values():
                tensor.zero_()
        merge_waiting(module.float())
        return module


def token_input_name(index: int) -> str:
    return f"embedding.{index}"


def with_shared_tensors(section: nn.Module) -> Any:
    """A copy for one thread's hooks."""
    tensors = (*section.parameters(), *section.buffers())
    return copy.deepcopy(section, {id(tensor): tensor for tensor in tensors})


def with_rough_products(section: nn.Module) -> Any:
    own = with_shared_tensors(section)
    for projection in projections(own).values():
        projection.weight = nn.Buffer(rough(projection.weight))
    return own
