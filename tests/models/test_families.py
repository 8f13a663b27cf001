"""Each family, with unusual values for its options, against transformers on the emulator."""

import collections

import pytest
import torch
from transformers import AutoConfig

from qexport.checkpoints.architecture import families, read_architecture
from qexport.errors import GateError, InputError
from qexport.htp.passes import captured
from qexport.models.layers import AttentionLayer, Gemma4Layer
from qexport.models.sections import Decoder, projections
from qexport.models.wiring import layer_index, layer_name
from qexport.quantize import folds
from qexport.quantize.quantizer import prepared_for_rounding
from qexport.verify.float_check import check_parity

from support.checkpoints import make_model
from support.families import CASES, remembering
from support.pipeline import CONTEXT, GENERIC, drive, emulate, error, float_logits, make_recipe, quantize

TOLERANCE = 0.04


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
    # A delta head that forgets at once gives next to nothing where a query is at right angles to its own key, and its
    # norm then magnifies the rounding to 16 bits thirty times.
    make = remembering if family == "qwen3_5_text" else make_model
    model = make(family, **options)
    decoder = Decoder(model, CONTEXT)
    quantized = quantize(model, "16a16w")
    session = emulate(quantized, tmp_path, **GENERIC if family == "lfm2" else {})  # test_state.py has its other layout
    drive(session, 5, 0)  # an earlier conversation, which must leave nothing behind
    logits = drive(session)
    assert error(logits, float_logits(model)) < TOLERANCE
    for ablation in ablations:
        other = make(family, **options | (ablation if isinstance(ablation, dict) else {}))
        if callable(ablation):
            ablation(other)
        assert error(logits, float_logits(other)) > 2 * TOLERANCE, ablation

    templates = (captured(quantized, name, session.prefill) for name in decoder.section_names)
    ops = collections.Counter(op.type for template in templates for op in template.ops)
    norms = (name for name, module in model.named_modules() if "RMSNorm" in type(module).__name__)
    if family == "qwen3_5_text":  # each of two linear layers norms one query, one key and two outputs
        norms = [*(name for name in norms if "linear_attn" not in name), *["head"] * 8]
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
