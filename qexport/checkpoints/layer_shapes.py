"""The families whose layers differ from each other, read from a config as transformers reads it."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from qexport.files.schema import Record, is_none


class DeltaShape(Record):
    """Of a gated delta rule."""

    key_heads: PositiveInt
    heads: PositiveInt
    key_size: PositiveInt
    value_size: PositiveInt


class LayerShape(Record):
    # How it mixes tokens. "shared" attends to the keys and values of an earlier layer.
    mixer: Literal["attention", "shared", "convolution", "delta"] = "attention"
    mlp_width: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    token_input: NonNegativeInt = 0  # the width of an embedding of the layer's own
    delta: DeltaShape | None = Field(None, exclude_if=is_none)

    @property
    def attends(self) -> bool:
        return self.mixer in ("attention", "shared")


def _gemma4(config: dict[str, Any], usual: LayerShape) -> list[LayerShape]:
    depth = config["num_hidden_layers"]
    types = config.get("layer_types") or [
        "sliding_attention" if (i + 1) % 6 else "full_attention" for i in range(depth)
    ]
    wide = {"head_dim": config.get("global_head_dim", 512)}
    if config["attention_k_eq_v"] and config.get("num_global_key_value_heads"):
        wide["num_key_value_heads"] = config["num_global_key_value_heads"]
    own = {i: wide for i in range(depth) if types[i] == "full_attention" or i == depth - 1}
    if "per_layer_config" in config:
        own = {int(i): changes for i, changes in (config["per_layer_config"] or {}).items()}
    first_shared = depth - config["num_kv_shared_layers"]
    return [
        LayerShape(
            mixer="shared" if i >= first_shared else "attention",
            mlp_width=usual.mlp_width * (2 if i >= first_shared and config["use_double_wide_mlp"] else 1),
            kv_heads=own.get(i, {}).get("num_key_value_heads", usual.kv_heads),
            head_size=own.get(i, {}).get("head_dim", usual.head_size),
            token_input=config["hidden_size_per_layer_input"] or 0,
        )
        for i in range(depth)
    ]


def _lfm2(config: dict[str, Any], usual: LayerShape) -> list[LayerShape]:
    layers, width = range(config["num_hidden_layers"]), config.get("block_ff_dim", usual.mlp_width)
    if config["block_auto_adjust_ff_dim"]:
        width, step = 2 * width // 3, config["block_multiple_of"]
        if config["block_ffn_dim_multiplier"] is not None:
            width = -(-int(config["block_ffn_dim_multiplier"] * width) // step) * step
    attending = layers if config.get("full_attn_idxs") is None else config["full_attn_idxs"]
    types = config.get("layer_types") or ["full_attention" if i in attending else "conv" for i in layers]
    changes = [{"mixer": "convolution" if types[i] == "conv" else "attention", "mlp_width": width} for i in layers]
    return [LayerShape(**dict(usual) | change) for change in changes]


def _qwen3_5(config: dict[str, Any], usual: LayerShape) -> list[LayerShape]:
    layers, interval = range(config["num_hidden_layers"]), config.get("full_attention_interval", 4)
    types = config.get("layer_types") or [
        "linear_attention" if (i + 1) % interval else "full_attention" for i in layers
    ]
    delta = DeltaShape(
        key_heads=config["linear_num_key_heads"],
        heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
    )
    if delta.heads % delta.key_heads or config.get("hidden_act", "silu") != "silu":
        raise ValueError("its value heads must be a multiple of its key heads, and its activation SiLU")
    linear = usual.model_copy(update={"mixer": "delta", "delta": delta})
    return [linear if types[i] == "linear_attention" else usual for i in layers]


READERS: dict[str, Callable[[dict[str, Any], LayerShape], list[LayerShape]]] = {
    "gemma4_text": _gemma4,
    "lfm2": _lfm2,
    "qwen3_5_text": _qwen3_5,
}
