"""Shapes that QNN is known to miscompile, and a search for more.

For a longer search: QEXPORT_TEST_SHAPES=200 pytest -m slow -n 0 tests/htp/test_shapes.py
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from qexport.htp.emulator import Emulator
from qexport.quant_recipes.socs import find_soc
from qexport.verify.comparison import compare

from support.checkpoints import make_model
from support.pipeline import compile_file, interface_for, make_target, quantize, random_tokens

BLOCKS_OF_80 = {"hidden_size": 110, "head_dim": 80, "intermediate_size": 75, "vocab_size": 333}
WEIGHTS = [{"bits": 8}, {"bits": 4}, *({"bits": 4, "block": block} for block in (16, 32, 64))]


@st.composite
def shapes(draw):
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    heads = kv_heads * group
    return {
        "hidden_size": heads * draw(st.integers(8, 64)),
        "intermediate_size": draw(st.integers(17, 200) | st.sampled_from([48, 96, 128, 176])),
        "head_dim": draw(st.sampled_from([16, 24, 32, 48, 64, 80, 96])),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": draw(st.integers(300, 420)),
    }


def run_as_simulated(family, shape, soc, prefill, folder, **recipe):
    model = quantize(make_model(family, num_hidden_layers=1, **shape), "16a4w_block", **recipe)
    target = make_target(model, soc=soc, prefill=prefill)
    emulator = Emulator(compile_file(model, target, folder), interface_for(model, target))
    return compare(emulator, emulator.interface, random_tokens(64), "model.pte")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shape"),
    [("qwen3", BLOCKS_OF_80 | {"num_attention_heads": 1}), ("hunyuan_v1_dense", {"head_dim": 32})],
    ids=["blocks of 16 in 80 inputs", "a norm after RoPE"],
)
def test_what_qnn_miscompiles_is_avoided(family, shape, tmp_path):
    assert run_as_simulated(family, shape, "SM8550", 16, tmp_path).logits_error < 0.02


@pytest.mark.slow
@settings(
    max_examples=int(os.environ.get("QEXPORT_TEST_SHAPES", "3")),
    phases=[Phase.generate],  # an example takes too long for shrinking
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    family=st.sampled_from(["llama", "qwen2", "qwen3", "gemma", "hunyuan_v1_dense"]),
    shape=shapes(),
    soc=st.sampled_from(["SM8550", "SM8450", "SM8650", "SM8750", "SM8850", "SSG2115P"]),
    prefill=st.integers(2, 40),
    formats=st.fixed_dictionaries({"weights": st.sampled_from(WEIGHTS), "head": st.sampled_from(WEIGHTS)}),
    narrow_cache=st.booleans(),
    r3=st.booleans(),
)
def test_any_shape_and_recipe_runs_as_simulated(family, shape, soc, prefill, formats, narrow_cache, r3, tmp_path):
    kv_bits = 8 if narrow_cache else find_soc(soc).kv_bits
    run = run_as_simulated(family, shape, soc, prefill, tmp_path, **formats, overrides=[], kv_bits=kv_bits, r3=r3)
    print("\nran", family, shape, soc, prefill, formats, kv_bits, r3, f"{run.logits_error:.4f}", flush=True)
    assert run.logits_error <= run.logits_allowance
