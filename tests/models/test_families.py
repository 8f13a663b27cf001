"""Each family, with unusual values for its options, against transformers on the emulator."""

import collections

import pytest
import torch
from transformers import AutoConfig

from qexport.checkpoints.architecture import families, read_architecture
from qexport.errors import GateError, InputError
from qexport.htp.lower import captured
from qexport.models.layers import AttentionLayer, Gemma4Layer
from qexport.models.parity import check_parity
from qexport.models.sections import Decoder, layer_index, layer_name, projections
from qexport.quantize import folds
from qexport.quantize.quantizer import prepared_for_rounding

from support.checkpoints import make_model
from support.pipeline import CONTEXT, GENERIC, drive, emulate, error, float_logits, make_recipe, quantize

TOLERANCE = 0.04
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
    for layer in model.model.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()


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
        if name.endswith("conv.conv.weight"):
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
    "lfm2": (
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
        | {"block_multiple_of": 32},
        [only_the_newest_tap, zero("conv.conv.bias"), flatten_gains("k_layernorm")],
    ),
}


def test_every_listed_family_has_a_case():
    assert set(CASES) == set(families())


@pytest.mark.parametrize("family", CASES)
def test_family_passes_the_float_check_with_its_folds(family):
    decoder, recipe = Decoder(make_model(family, **CASES[family][0]), CONTEXT), make_recipe("16a16w")

    def folded(name, *tokens):
        section = prepared_for_rounding(decoder, name, *tokens, recipe=recipe)
        if isinstance(section, AttentionLayer) and not isinstance(section, Gemma4Layer):
            kv_heads, size = decoder.head_shape(layer_index(name))
            heads = (decoder.config.num_attention_heads, kv_heads, kv_heads)
            queries, keys, values = (torch.rand(count, size) + 0.1 for count in heads)
            rotary = decoder.section(decoder.ropes[0]).angles.shape[1] // 2
            assert folds.balance_keys(section, queries, keys, rotary, families()[family].interleaved_rope).std() > 0.05
            folds.balance_values(section, values)
        return section

    assert check_parity(decoder, folded) < 1e-4


# Each family's layers are traced anew, which takes long, so the quick suite leaves these to the float check.
QUICK = {"llama", "gemma3_text"}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in CASES]
)
def test_family_matches_transformers_on_the_emulator(family, tmp_path):
    options, ablations = CASES[family]
    model = make_model(family, **options)
    decoder = Decoder(model, CONTEXT)
    quantized = quantize(model, "16a16w")
    session = emulate(quantized, tmp_path, **GENERIC if family == "lfm2" else {})
    drive(session, 5, 0)  # an earlier conversation, which must leave nothing behind
    logits = drive(session)
    assert error(logits, float_logits(model)) < TOLERANCE
    for ablation in ablations:
        other = make_model(family, **options | (ablation if isinstance(ablation, dict) else {}))
        if callable(ablation):
            ablation(other)
        assert error(logits, float_logits(other)) > 2 * TOLERANCE, ablation

    templates = (captured(quantized, quantized.kind(name), session.stride) for name in decoder.section_names)
    ops = collections.Counter(op.type for template in templates for op in template.ops)
    norms = (name for name, module in model.named_modules() if "RMSNorm" in type(module).__name__)
    assert ops["RmsNorm"] == sum("per_layer_projection" not in name for name in norms)  # that one is in the tables
    attending = sum(hasattr(layer, "self_attn") for layer in model.model.layers)
    assert ops["Softmax"] == attending * model.config.num_attention_heads


@pytest.mark.parametrize("family", CASES)
def test_the_plan_reads_a_config_as_transformers_does(family):
    model = make_model(family, **CASES[family][0])
    decoder, read = Decoder(model, CONTEXT), read_architecture(model.config.to_diff_dict(), "tiny")
    for layer in range(decoder.depth):
        parts = projections(decoder.section(layer_name(layer)))
        assert read.projections_of(layer) == {name: tuple(part.matrix.shape) for name, part in parts.items()}
    assert read.window == decoder.window_of(0)


GRANITE_4_DENSE = ("layer_types", "position_embedding_type", "num_local_experts")
OPTIONAL = ("num_key_value_heads", "head_dim", "sliding_window")


@pytest.mark.parametrize("family", CASES)
def test_listed_defaults_are_those_of_transformers(family):
    needed = {key: value for key, value in CASES[family][0].items() if key in GRANITE_4_DENSE}
    short = {"model_type": family} | (needed if family == "granitemoehybrid" else {})
    whole = AutoConfig.for_model(family).to_dict() | short
    assert read_architecture(short, "short") == read_architecture(dict.fromkeys(OPTIONAL) | whole, "whole")


def test_an_unlisted_dense_decoder_goes_ahead(tmp_path):
    model = make_model("glm4", head_dim=32)  # norms both precede and follow its attention
    decoder = Decoder(model, CONTEXT)
    assert check_parity(decoder, decoder.section) < 1e-4
    logits = drive(emulate(quantize(model, "16a16w"), tmp_path, mode="kv", prefill=None), prompt=6)
    assert error(logits, float_logits(model, prompt=6)) < TOLERANCE


def test_a_window_without_a_mask_is_never_compiled(tmp_path):
    with pytest.raises(InputError, match="--context 20"):
        emulate(quantize(make_model("mistral", **CASES["mistral"][0] | {"sliding_window": 20})), tmp_path)


def test_a_model_that_the_wrapper_gets_wrong_is_stopped():
    decoder = Decoder(make_model("cohere", logit_scale=0.25), CONTEXT)
    with pytest.raises(GateError, match="differs from the original"):
        check_parity(decoder, decoder.section)


def test_the_float_comparison_reaches_late_positions():
    decoder = Decoder(make_model(), 1024)

    def with_wrong_last_angles(name, *tokens):
        section = decoder.section(name, *tokens)
        if name == "rope":
            section.angles[1000:] = section.angles[:24]
        return section

    with pytest.raises(GateError, match=r"at position 10\d\d"):
        check_parity(decoder, with_wrong_last_angles)
