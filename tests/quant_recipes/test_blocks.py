import pytest

from qexport.inference.session import simulated_session

from support.checkpoints import make_model
from support.pipeline import drive, emulate, error, quantize


@pytest.mark.slow
def test_a_recipe_with_large_blocks_runs_at_widths_where_they_crash_the_emulator(tmp_path):
    model = make_model(num_hidden_layers=1, hidden_size=512, intermediate_size=1024)
    overrides = [{"projections": ["down_proj"], "bits": 4, "block": 128}]
    quantized = quantize(model, weights={"bits": 4, "block": 64}, overrides=overrides, rounding="nearest")
    on_emulator = drive(emulate(quantized, tmp_path, mode="kv", prefill=None), prompt=2, steps=1)
    assert error(on_emulator, drive(simulated_session(quantized), prompt=2, steps=1)) < 0.02
