"""What a config.json says about a model, read without torch so that a plan is quick."""

import functools
import re
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, PositiveInt, ValidationError

from qexport.checkpoints.layer_shapes import READERS, LayerShape
from qexport.checkpoints.vision import Vision
from qexport.errors import InputError
from qexport.files.schema import Record, Settings, is_none, problems
from qexport.files.yamlfile import read_table

ADVICE = "qexport exports dense decoder-only language models; `qexport models` lists the families."
WRAPPED = "is a vision or audio model whose text model qexport cannot take out"
# Keys of a config that mark a kind of model which cannot be exported.
UNSUPPORTED = {
    "is an encoder-decoder model": ("is_encoder_decoder",),
    WRAPPED: ("vision_config", "audio_config", "image_size"),
    "is a mixture of experts, whose routing a static graph cannot hold": (
        "num_local_experts",
        "num_experts",
        "n_routed_experts",
        "moe_num_experts",
    ),
    "attends in both directions": ("use_bidirectional_attention",),
}
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
RECURRENT_LAYERS = {"linear_attention", "mamba"}
BARE_MODEL = re.compile(r"(?<!LMHead)Model\b")
OTHER_HEADS = re.compile(r"For(Sequence|Token)Classification|ForQuestionAnswering|ForMultipleChoice|Reward|ValueHead")


class Family(Settings):
    runner: str = "llama2"
    window_mask: bool = False
    post_norms: bool = False
    interleaved_rope: bool = False
    norm_after_rope: bool = False
    gated_attention: bool = False
    mixer: str | None = None
    defaults: dict[str, Any] = {}


@functools.cache
def families() -> dict[str, Family]:
    return {name: Family(**row) for name, row in read_table(Path(__file__).with_name("families.yaml")).items()}


def can_rotate(model_type: str) -> bool:
    """Whether a rotation of the residual stream folds into the weights."""
    return model_type in families() and not families()[model_type].post_norms


def family_of(model_type: str) -> Family:
    return families().get(model_type, Family())


class ModelTypes(Settings):
    text_models: dict[str, str]  # of the multimodal types
    untested: list[str]
    refused: dict[str, list[str]]  # by the reason


@functools.cache
def model_types() -> ModelTypes:
    return ModelTypes(**read_table(Path(__file__).with_name("model_types.yaml")))


class _Config(Record):
    num_hidden_layers: PositiveInt = Field(validation_alias=AliasChoices("num_hidden_layers", "num_layers"))
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    shared_intermediate_size: PositiveInt | None = None  # the MLP of a Granite 4.0 without experts
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt | None = None
    original_max_position_embeddings: PositiveInt | None = None
    sliding_window: int | None = None
    use_sliding_window: bool = True
    layer_types: list[str] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class Architecture(Record):
    model_type: str
    tested: bool
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_context: int | None
    window: int | None
    rope_switch: int | None  # the length past which LongRoPE changes its frequencies
    layer_shapes: list[LayerShape] = []  # empty where all layers are alike
    vision: Vision | None = Field(None, exclude_if=is_none)  # if its image encoder is exported

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    def shape_of(self, layer: int) -> LayerShape:
        if self.layer_shapes:
            return self.layer_shapes[layer]
        return LayerShape(mlp_width=self.mlp_width, kv_heads=self.kv_heads, head_size=self.head_size)

    @property
    def has_state(self) -> bool:
        """Whether some layers remember by other means than attention."""
        return not all(shape.attends for shape in self.layer_shapes)

    def projections_of(self, layer: int) -> dict[str, tuple[int, int]]:
        """The rows and columns of each projection in a layer."""
        shape, width = self.shape_of(layer), self.width
        queries, keys = self.heads * shape.head_size, shape.kv_heads * shape.head_size
        if shape.mixer == "convolution":
            queries = keys = width
        found = {"q_proj": (queries * (1 + self.family.gated_attention), width)}
        if shape.mixer != "shared":
            found |= {"k_proj": (keys, width), "v_proj": (keys, width)}
        if delta := shape.delta:
            keys, queries = delta.key_heads * delta.key_size, delta.heads * delta.value_size
            rows = {"q_proj": keys, "k_proj": keys, "v_proj": queries, "z_proj": queries}
            rows |= {"strength_proj": delta.heads, "decay_proj": delta.heads}
            found = {name: (count, width) for name, count in rows.items()}
        found |= {
            "o_proj": (width, queries),
            "gate_proj": (shape.mlp_width, width),
            "up_proj": (shape.mlp_width, width),
            "down_proj": (width, shape.mlp_width),
        }
        if shape.token_input:
            found |= {
                "per_layer_input_gate": (shape.token_input, width),
                "per_layer_projection": (width, shape.token_input),
            }
        return found

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        return self.projections_of(0)

    @property
    def layer_weights(self) -> int:
        """The mean over the layers."""
        shapes = (shape for layer in range(self.layers) for shape in self.projections_of(layer).values())
        return sum(rows * columns for rows, columns in shapes) // self.layers

    @property
    def weights(self) -> int:
        """How many weights a token is multiplied by."""
        return self.layers * self.layer_weights + self.vocabulary * self.width


def is_multimodal(raw: dict[str, Any]) -> bool:
    return str(raw.get("model_type")) in model_types().text_models


def _text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """The language model's config, with the type and the defaults that transformers will give it."""
    text = raw
    if is_multimodal(raw) and isinstance(raw.get("text_config"), dict):
        text = {"model_type": model_types().text_models[raw["model_type"]]} | raw["text_config"]
    model_type = str(text.get("model_type"))
    if raw.get("model_type") == "mistral" and "layer_types" in raw:
        model_type = "ministral"
    defaults = families()["llama"].defaults | families()[model_type].defaults if model_type in families() else {}
    return defaults | text | {"model_type": model_type}


def _obstacle(raw: dict[str, Any], text: dict[str, Any]) -> str | None:
    """Why the model cannot be exported, if its kind says so."""
    model_type, types = text["model_type"], model_types()
    if raw.get("model_type") is None:
        return "has no model_type in its config, so transformers cannot tell what to build"
    if model_type in types.text_models:
        return "is a vision model with no text_config that describes its text model"
    for reason, refused in types.refused.items():
        if model_type in refused:
            return reason
    if any(config.get(key) for config in (raw, text) for key in ("quantization_config", "quantization")):
        return "is already quantized; export the float checkpoint it was made from"
    if head := OTHER_HEADS.search(str(raw.get("architectures"))):
        return f"is a classifier or a reward model ({head[0]}), which has no head that predicts tokens"
    if text.get("text_config"):
        return WRAPPED
    for reason, keys in UNSUPPORTED.items():
        # Transformers passes over a key that a family does not have.
        read = (key for key in keys if model_type not in families() or key in family_of(model_type).defaults)
        if any(text.get(key) not in (None, False, 0, "vision") for key in read):  # only images attend both ways
            return reason
    if model_type not in (*families(), *types.untested):
        return "is no causal language model that transformers can build, and qexport never runs a checkpoint's own code"
    if BARE_MODEL.search(str(raw.get("architectures"))) and raw.get("tie_word_embeddings") is False:
        return "was saved without its head that predicts tokens; save it from AutoModelForCausalLM"
    return None


def _layer_obstacle(config: _Config, text: dict[str, Any]) -> str | None:
    layer_types = config.layer_types or family_of(text["model_type"]).defaults.get("layer_types", ())
    others = set(layer_types) - ATTENTION_LAYERS - {family_of(text["model_type"]).mixer}
    if others & RECURRENT_LAYERS:
        return (
            f"has state-space layers ({min(others)!r}). qexport carries a state for LFM2's convolutions and Qwen3.5's "
            "delta rule, and lacks Mamba2's mixer, its norm across heads, and attention without rotary positions"
        )
    if others:
        return f"has layers of the type {min(others)!r}"
    if (
        "position_embedding_type" in family_of(text["model_type"]).defaults
        and text["position_embedding_type"] != "rope"
    ):
        return "has no rotary positions, which are the only kind that qexport exports"
    return None


def read_architecture(raw: dict[str, Any], model: str) -> Architecture:
    text = _text_config(raw)
    model_type = text["model_type"]
    if reason := _obstacle(raw, text):
        raise InputError(f"{model} ({model_type}) is not a supported architecture: it {reason}. {ADVICE}")
    try:
        config = _Config.model_validate(text)
    except ValidationError as error:
        _, problem = next(problems(error))
        raise InputError(
            f"{model} ({model_type}) is not a supported architecture: in its config, {problem} {ADVICE}"
        ) from error
    if reason := _layer_obstacle(config, text):
        raise InputError(f"{model} ({model_type}) is not a supported architecture: it {reason}. {ADVICE}")

    rope = config.rope_scaling or config.rope_parameters or {}
    long_rope = rope.get("rope_type", rope.get("type")) in ("longrope", "su") or "long_factor" in rope
    switch = config.original_max_position_embeddings or rope.get("original_max_position_embeddings")
    slides = "sliding_attention" in config.layer_types if config.layer_types else config.use_sliding_window
    found = Architecture(
        model_type=model_type,
        tested=model_type in families(),
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=config.shared_intermediate_size or config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=config.head_dim or config.hidden_size // config.num_attention_heads,
        vocabulary=config.vocab_size,
        max_context=config.max_position_embeddings,
        window=(config.sliding_window or None) if slides else None,
        rope_switch=switch if long_rope else None,
    )
    if model_type not in READERS:
        return found
    try:
        return found.model_copy(update={"layer_shapes": READERS[model_type](text, found.shape_of(0))})
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{model} ({model_type}) has a config whose layers cannot be read: {error!r}.") from error
