"""Weights that are zero, faint or huge, on the real compiler and emulator.

For a longer search: QEXPORT_TEST_DRAWS=200 pytest -n 0 tests/quantize/test_degenerate_weights.py -k any
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, event, given, settings
from hypothesis import strategies as st

from qexport.errors import GateError
from qexport.quant_recipes.recipe import built_in_recipes
from qexport.quant_recipes.socs import find_soc
from qexport.quantize import multipliers, rounding

from support.checkpoints import make_model
from support.pipeline import (
    compile_file,
    drive,
    emulate,
    error,
    float_logits,
    kl_from_float,
    make_target,
    quantize,
    verify,
)

pytestmark = pytest.mark.xdist_group("lowering")
SOCS = ["SA8295", "SM8450", "SM8550", "SM8750"]  # V68, V69, V73 and V79
PARTS = ["lm_head", "embed_tokens", "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "norm"]
FAINT = [0.0, 1e-30, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3]


def scaled(changes, family="llama"):
    """Each change is the name of some weights, the share of their rows, and a factor for those."""
    model = make_model(family, num_hidden_layers=1, head_dim=32)
    for part, share, factor in changes:
        for name, weight in model.named_parameters():
            if part in name:
                order = torch.randperm(len(weight), generator=torch.Generator().manual_seed(0))
                weight.data[order[: max(1, int(share * len(weight)))]] *= factor
    return model


def verified(model, soc, recipe, tokenizer, folder, **changes):
    quantized = quantize(model, recipe, kv_bits=find_soc(soc).kv_bits)
    target = make_target(quantized, soc=soc, **changes)
    return quantized, verify(compile_file(quantized, target, folder), quantized, target, tokenizer).runs[0]


@pytest.mark.parametrize(("soc", "factor"), [("SM8450", 0.0), ("SM8550", 1e-6)])
def test_a_mostly_empty_head_and_dead_neurons_saturate_nothing(soc, factor, tokenizer, tmp_path, monkeypatch):
    model = scaled([("lm_head", 0.8, factor), ("gate_proj", 0.1, factor), ("up_proj", 0.1, factor)])
    quantized, run = verified(model, soc, "16a8w", tokenizer, tmp_path, mode="kv", prefill=None)
    assert run.logits_error < 0.02 and kl_from_float(quantized, model) < 0.002

    monkeypatch.setattr(multipliers, "raise_faint_rows", lambda *arguments: None)
    with pytest.raises(GateError, match="does not match the simulation"):
        verified(model, soc, "16a8w", tokenizer, tmp_path, mode="kv", prefill=None)


@pytest.mark.slow
def test_16_bit_weights_do_not_saturate(tokenizer, tmp_path, monkeypatch):
    """A huge row's largest weight shows it."""
    model, errors = scaled([("down_proj", 0.01, 100)]), []
    for largest in (rounding.LARGEST_OPERAND, 2**15 - 1):
        monkeypatch.setattr(rounding, "LARGEST_OPERAND", largest)
        errors.append(verified(model, "SM8750", "16a16w", tokenizer, tmp_path)[1].logits_error)
    assert errors[0] < errors[1] / 2


@st.composite
def chips_with_recipes(draw):
    soc = draw(st.sampled_from(SOCS))
    legal = [name for name, recipe in built_in_recipes().items() if not recipe.obstacle(find_soc(soc))]
    return soc, draw(st.sampled_from(legal))


faint = st.tuples(st.sampled_from(PARTS), st.sampled_from([0.01, 0.2, 0.9, 1.0]), st.sampled_from(FAINT))
huge = st.tuples(st.sampled_from(PARTS), st.sampled_from([0.01, 0.2, 1.0]), st.sampled_from([1e1, 1e2, 1e4, 1e6]))


@settings(
    max_examples=int(os.environ.get("QEXPORT_TEST_DRAWS", "3")),
    phases=[Phase.generate],  # an example takes too long for shrinking
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    family=st.sampled_from(["llama", "gemma", "olmo2"]),
    changes=st.lists(faint | huge, min_size=1, max_size=3),
    chip_and_recipe=chips_with_recipes(),
)
def test_any_weights_run_as_simulated(family, changes, chip_and_recipe, tokenizer, tmp_path):
    try:
        _, run = verified(scaled(changes, family), *chip_and_recipe, tokenizer, tmp_path)
    except GateError as error:
        # A few huge values can leave the others no codes. Then two simulations differ as much, and it is refused.
        event("too noisy to compare")
        assume(not error.figures["may_be_noise"])
        raise
    assert run.largest_logit_error <= run.largest_logit_allowance


@pytest.mark.slow
def test_neurons_far_below_a_gelus_zero_stay_silent_on_the_htp(tmp_path):
    model = make_model(num_hidden_layers=1, hidden_act="gelu_pytorch_tanh", mlp_bias=True)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.bias.data[8:], mlp.up_proj.bias.data[8:] = -100.0, 20.0
    quantized = quantize(model, "16a16w")
    assert error(drive(emulate(quantized, tmp_path, mode="kv", prefill=None), 5), float_logits(model, prompt=5)) < 0.01
