"""Tiny models through the real compiler and emulator."""

import pytest
import torch

from qexport.errors import GateError, QexportError
from qexport.htp import passes
from qexport.htp.capture import MARKER_STEP, capture, marked_name
from qexport.htp.groups import with_query_groups
from qexport.htp.native_rope import with_native_rope
from qexport.inference.session import RunnerSession, simulated_session
from qexport.quant_recipes.socs import all_socs
from qexport.quantized.prepared import trace

from support.checkpoints import make_model
from support.oracle import lower_whole
from support.pipeline import (
    PREFILL,
    check_file,
    compile_file,
    compiler_for,
    drive,
    emulate,
    error,
    float_logits,
    make_target,
    quantize,
    stored,
    tiny,
    verify,
)

pytestmark = pytest.mark.xdist_group("lowering")
KV = {"mode": "kv", "prefill": None}
AGREEMENT = 0.02  # between the emulator and the simulation, in the worst row


@pytest.mark.parametrize("recipe", ["16a4w_block", "16a8w", "16a4w", "16a16w"])
@pytest.mark.parametrize("mode", [{}, KV], ids=["hybrid", "kv"])
def test_each_recipe_runs_as_simulated(recipe, mode, tmp_path):
    model = tiny(recipe)
    assert error(drive(emulate(model, tmp_path, **mode)), drive(simulated_session(model))) < AGREEMENT


@pytest.mark.parametrize(("soc", "recipe"), [("SA8295", "16a8w"), ("SM8450", "16a4w_block"), ("SM8750", "16a8w")])
def test_the_8_bit_cache_with_r3_runs_as_simulated(soc, recipe, tokenizer, tmp_path):
    model = tiny(recipe, kv_bits=8)
    target = make_target(model, soc=soc, emulator=False)
    (run,) = verify(compile_file(model, target, tmp_path), model, target, tokenizer).runs
    assert (run.file, run.prefill_calls, run.decode_steps) == ("model.pte", 1, 2)
    assert run.logits_error < AGREEMENT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SA8295", "SM8450", "SM7635", "SM8650", "SM8750", "SM8850"])
def test_each_htp_version_compiles_with_its_defaults(name, tmp_path):
    soc = all_socs()[name]
    model = tiny(soc.default_recipe, soc.kv_bits, depth=1)
    target = make_target(model, soc=name, emulator=False, weight_sharing=soc.shares_weights)
    check_file(compile_file(model, target, tmp_path), model, target)


@pytest.mark.slow
def test_v69_multiplies_as_exactly_as_later_chips(tmp_path):
    """Layer 0 shows its 11-bit multipliers, and the logits its miscompiled slices of a single query row."""
    model = tiny("16a8w", kv_bits=8)
    old, new = (emulate(model, tmp_path, soc=soc, **KV) for soc in ("SM8450", "SM8550"))
    assert error(drive(old, 8, 0), drive(new, 8, 0)) < 0.05
    assert (old.caches[1].rows(0, 8) != new.caches[1].rows(0, 8)).float().mean() < 0.02


@pytest.mark.slow
def test_the_fast_path_equals_the_whole_graph_path(tmp_path, monkeypatch):
    # These two move some roundings, which the tests of the speed passes bound.
    moving = with_query_groups, with_native_rope
    monkeypatch.setattr(passes, "PASSES", [one for one in passes.PASSES if one not in moving])
    model = tiny("16a4w_block")
    ranges = [model.encoding(name, "mlp.down_proj.out").span for name in ("layers.0", "layers.1")]
    assert ranges[1] > 2 * ranges[0]
    oracle = RunnerSession(lower_whole(model, make_target(model), PREFILL), model, make_target(model).file_methods)
    fast = emulate(model, tmp_path)
    assert error(drive(fast, steps=0), drive(oracle, steps=0)) < 1e-4
    for ours, theirs in zip(fast.caches, oracle.caches, strict=True):
        torch.testing.assert_close(ours.rows(0, 37), theirs.rows(0, 37))


@pytest.mark.slow
def test_rope_rows_are_right_at_the_shapes_where_a_gather_is_miscompiled(tmp_path):
    """Three heads of 64 and 128 rows on SM8550, in a last layer, whose keys feed an output."""
    options = {"num_hidden_layers": 1, "hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 3}
    model = quantize(make_model(**options), context=256)
    emulated, simulated = emulate(model, tmp_path, prefill=128), simulated_session(model)
    assert error(drive(emulated, 256, 0), drive(simulated, 256, 0)) < AGREEMENT
    assert error(emulated.caches[0].rows(0, 256).mT, simulated.caches[0].rows(0, 256).mT) < 0.002


@pytest.mark.slow
def test_three_uneven_shards_give_the_logits_of_one(tokenizer, tmp_path):
    model = tiny(depth=4)
    assert error(drive(emulate(model, tmp_path, shards=(1, 2, 1))), drive(emulate(model, tmp_path))) < 1e-4
    target = make_target(model, shards=(1, 2, 1), weight_sharing=True, emulator=False)
    (run,) = verify(compile_file(model, target, tmp_path), model, target, tokenizer).runs
    assert (run.file, run.layers) == ("twin", 4)


def test_both_mask_layouts_give_the_same_logits(tmp_path):
    old = make_target(tiny(), mask_rank=3)
    path = compile_file(tiny(), old, tmp_path)
    check_file(path, tiny(), old)
    logits = drive(compiler_for(tiny(), old).emulator_session(stored(path, tiny(), old)))
    assert torch.equal(logits, drive(emulate(tiny(), tmp_path)))
    with pytest.raises(GateError, match=r"mask of kv_forward must be torch.uint16 \[1, 1, 1, 64\]"):
        check_file(path, tiny(), make_target(tiny()))


def test_an_op_that_qnn_rejects_is_named_with_its_layer_and_cure(tmp_path):
    with pytest.raises(QexportError, match=r"rejects the op MatMul of layers\.0 on SM8450.*--recipe 16a8w"):
        compile_file(tiny(), make_target(tiny(), soc="SM8450", **KV), tmp_path)  # a 16-bit cache on V69


def test_an_op_that_qnn_lacks_is_named():
    class Erfinv(torch.nn.Module):
        def forward(self, hidden):
            return (hidden.erfinv(),)

    with pytest.raises(QexportError, match=r"no op for aten\.erfinv.*layers\.7"):
        capture("layers.7", trace(Erfinv(), inputs := (torch.zeros(1, 4, 8),)), inputs, 16)


@pytest.mark.slow
def test_scores_far_apart_stay_masked(tmp_path):
    """With scores in the thousands, a mask of fixed depth would let stale cache slots through."""
    model = make_model(num_hidden_layers=1, attention_bias=True)
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.data[15], attention.k_proj.bias.data[15] = 40.0, -40.0  # RoPE hardly turns this channel
    quantized = quantize(model, "16a16w")
    assert quantized.mask.span > 255
    assert error(drive(emulate(quantized, tmp_path)), float_logits(model)) < 0.04


@pytest.mark.parametrize("scale", [0.0, 1 / 65535, 1.3 * MARKER_STEP, 3 * MARKER_STEP, 1.0])
def test_only_a_marker_names_an_encoding(scale):
    assert marked_name(2 * MARKER_STEP, ["first", "second"]) == "second"
    with pytest.raises(QexportError, match="calibration knows nothing of"):
        marked_name(scale, ["first", "second"])
