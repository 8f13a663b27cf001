"""A tiny model of each family, with unusual values for its options."""

import torch

from support.checkpoints import make_model
from support.tokens import CONTEXT

MIXED = ["sliding_attention", "full_attention"]
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
LLAMA3_ROPE = PLAIN_ROPE | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONG_ROPE = PLAIN_ROPE | {"rope_type": "longrope", "partial_rotary_factor": 0.5, "long_factor": [9.0] * 8}
YARN = PLAIN_ROPE | {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.4, "attention_multiplier": 0.3, "logits_scaling": 3.0}
GEMMA3_ROPE = {"full_attention": PLAIN_ROPE | {"rope_type": "linear", "factor": 4.0}, "sliding_attention": PLAIN_ROPE}


def zero(part):
    def change(model):
        for name, weight in model.named_parameters():
            if part in name:
                weight.data.zero_()

    return change


def remove_qk_norm(model):
    for attention in (layer.self_attn for layer in model.model.layers if hasattr(layer, "self_attn")):
        attention.q_norm = attention.k_norm = torch.nn.Identity()


def flatten_gains(part):
    def change(model):
        for name, weight in model.named_parameters():
            if part in name:
                weight.data.fill_(1.0)

    return change


def llama_rope(model):
    """The same weights in Llama's attention, which pairs other channels."""
    same = {key: getattr(model.config, key) for key in ("head_dim", "rope_parameters", "rms_norm_eps")}
    llama = make_model(attention_bias=True, mlp_bias=True, **same).model
    llama.load_state_dict(model.model.state_dict())
    model.model = llama


def only_the_newest_tap(model):
    for name, weight in model.named_parameters():
        if name.endswith(("conv.conv.weight", "conv1d.weight")):
            weight.data[..., :-1] = 0


def unscale_embedding(model):
    model.model.embed_tokens.embed_scale.fill_(1.0)


# family: (options, each way of dropping one special feature: other options, or a change to the model)
CASES = {
    "llama": (
        {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        [{"rope_parameters": PLAIN_ROPE}, zero("mlp.down_proj.bias")],
    ),
    "mistral": (
        {"head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": CONTEXT},
        [{"sliding_window": 20}, {"rope_parameters": PLAIN_ROPE}],
    ),
    "qwen2": ({"rope_parameters": PLAIN_ROPE}, [zero("k_proj.bias"), zero("v_proj.bias")]),
    "qwen3": ({"head_dim": 48}, [remove_qk_norm]),
    "phi3": (
        {"rope_parameters": LONG_ROPE | {"short_factor": [2.0] * 8}, "original_max_position_embeddings": CONTEXT},
        [{"rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.5}}, {"rope_parameters": PLAIN_ROPE}],
    ),
    "smollm3": ({"no_rope_layers": [1, 0]}, [{"no_rope_layers": [1, 1]}]),
    "granite": (
        GRANITE,
        [
            {"embedding_multiplier": 1.0},
            {"residual_multiplier": 1},
            {"attention_multiplier": 0.18},
            {"logits_scaling": 1},
        ],
    ),
    "gemma": ({"head_dim": 16, "tie_word_embeddings": True}, [unscale_embedding]),
    "gemma2": (
        {"head_dim": 32, "sliding_window": 20, "layer_types": MIXED, "query_pre_attn_scalar": 12}
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0},
        [{"sliding_window": 64}, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}],
    ),
    "gemma3_text": (
        {"head_dim": 32, "sliding_window": 20, "layer_types": MIXED, "query_pre_attn_scalar": 24}
        | {"rope_parameters": GEMMA3_ROPE},
        [{"sliding_window": 64}, {"rope_parameters": dict.fromkeys(MIXED, PLAIN_ROPE)}, remove_qk_norm],
    ),
    "glm": (
        {"head_dim": 32},
        [{"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 1.0}}, zero("q_proj.bias")],
    ),
    "granitemoehybrid": (
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "shared_intermediate_size": 80},
        [{"position_embedding_type": "nope"}, {"embedding_multiplier": 1.0}, {"residual_multiplier": 1.0}],
    ),
    "olmo2": (
        {"num_attention_heads": 4, "num_key_value_heads": 2},
        [remove_qk_norm, flatten_gains("post_feedforward")],
    ),
    "olmo3": (
        {"layer_types": MIXED, "sliding_window": CONTEXT}
        | {"rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN_ROPE}},
        [{"rope_parameters": dict.fromkeys(MIXED, PLAIN_ROPE)}, {"rope_parameters": dict.fromkeys(MIXED, YARN)}],
    ),
    "ernie4_5": ({"head_dim": 48, "use_bias": True, "tie_word_embeddings": True}, [llama_rope, zero("o_proj.bias")]),
    "exaone4": (  # its full layers have no RoPE if others slide
        {"layer_types": MIXED, "sliding_window": CONTEXT},
        [{"layer_types": ["sliding_attention"] * 2}, remove_qk_norm],
    ),
    "hunyuan_v1_dense": (  # its norms follow RoPE
        {"head_dim": 32, "rope_parameters": PLAIN_ROPE | {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
        [{"rope_parameters": PLAIN_ROPE}, flatten_gains("key_layernorm")],
    ),
    "ministral3": (
        {"head_dim": 32, "max_position_embeddings": 128, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
        [{"rope_parameters": YARN | {"llama_4_scaling_beta": 0.0}}],
    ),
    "gemma4_text": (
        {"num_hidden_layers": 4, "layer_types": MIXED * 2, "sliding_window": 20, "head_dim": 16, "global_head_dim": 32}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 2.0}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320},
        [
            {"sliding_window": 64},
            zero("embed_tokens_per_layer"),
            zero("per_layer_model_projection"),
            zero("1.self_attn.v_proj"),
        ],
    ),
    "qwen3_5_text": (
        {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"head_dim": 32, "num_key_value_heads": 2, "rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.25}}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 32},
        [only_the_newest_tap, zero("dt_bias"), zero("in_proj_b"), zero("in_proj_a"), remove_qk_norm],
    ),
    "lfm2": (
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
        | {"block_multiple_of": 32},
        [only_the_newest_tap, zero("conv.conv.bias"), flatten_gains("k_layernorm")],
    ),
}


def remembering(family, **options):
    """Random weights forget within a few tokens. Here one head remembers for ten and one for hundreds."""
    model = make_model(family, **CASES[family][0] | options)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.tensor([-2.0, -6.0])
    return model
