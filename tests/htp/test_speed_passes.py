"""What makes a file faster leaves its numbers alone."""

import uuid

import pytest

from qexport.htp import lower, passes
from qexport.htp.call_shapes import Method
from qexport.htp.tiles import tile_channels

from support.checkpoints import make_model
from support.pipeline import compiler_for, drive, emulate, error, make_target, quantize, tiny

pytestmark = pytest.mark.xdist_group("lowering")


def simulated(model, **changes):
    """Cycles that QNN counts, which no load on the host changes."""
    target = make_target(model, **{"soc": "SA8255"} | changes)
    compiler = compiler_for(model, target)
    return compiler.compile(compiler.program(uuid.uuid4().hex)).simulated


@pytest.mark.slow
def test_heads_apart_and_in_groups_give_the_same_logits(tmp_path, monkeypatch):
    model = quantize(make_model("qwen3", num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2))
    tuned = drive(emulate(model, tmp_path))
    monkeypatch.setattr(passes, "PASSES", ())
    assert error(tuned, drive(emulate(model, tmp_path))) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "softmaxes"), [(1, 1), (16, 1), (65, 2)])
def test_only_a_short_call_attends_in_groups(tokens, softmaxes):
    templates = passes.templates_of(tiny(), Method("any", tokens, 128))
    template = templates.methods["any"][tiny().header.sections["layers.0"].graph]
    assert sum(op.type == "Softmax" for op in template.ops) == softmaxes


@pytest.mark.slow
def test_the_native_rope_makes_both_methods_faster(monkeypatch):
    model = quantize(make_model(num_hidden_layers=4, hidden_size=256, num_attention_heads=4, head_dim=64))
    native = simulated(model)
    monkeypatch.setattr(passes, "PASSES", passes.PASSES[:-1])
    assert all(native[name].microseconds < cost.microseconds for name, cost in simulated(model).items())


@pytest.mark.slow
def test_the_simulation_is_read_for_each_method_and_summed_over_shards():
    whole, split = simulated(tiny()), simulated(tiny(), shards=(1, 1))
    assert set(whole) == {"kv_forward", "prefill_forward"}
    for name, cost in whole.items():
        assert 0 < cost.least_microseconds <= cost.microseconds <= cost.most_microseconds
        assert split[name].read_bytes == pytest.approx(cost.read_bytes, rel=0.25)
    assert not simulated(tiny(), soc="SM8550")


@pytest.mark.slow
def test_the_compiler_takes_the_tile_size(monkeypatch):
    """Its key is not documented, so a QNN that drops it would go unnoticed."""
    model = quantize(make_model(num_hidden_layers=1, hidden_size=512, intermediate_size=2048), rounding="nearest")
    sharing = {"weight_sharing": True, "emulator": False}
    wide = simulated(model, **sharing)["kv_forward"]
    monkeypatch.setattr(lower, "tile_channels", lambda shapes, vtcm_mb: 64)
    assert wide.microseconds < 0.95 * simulated(model, **sharing)["kv_forward"].microseconds


@pytest.mark.parametrize(
    ("shapes", "vtcm_mb", "expected"),
    [
        ([(1536, 576), (49152, 576)], 8, 2048),
        ([(8192, 2048), (2048, 8192)], 8, 256),
        ([(8192, 3072), (3072, 8192)], 8, 128),
        ([(2048, 16384)], 2, 64),
    ],
)
def test_a_tile_fits_the_on_chip_memory(shapes, vtcm_mb, expected):
    assert tile_channels(shapes, vtcm_mb) == expected
