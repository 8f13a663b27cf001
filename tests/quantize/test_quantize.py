import pytest
import torch
from safetensors.torch import load_file

from qexport.bundle.manifest import QUANTIZED
from qexport.host.cache import Entry
from qexport.host.threads import threads_per_op
from qexport.inference.session import simulated_session
from qexport.models.sections import Decoder
from qexport.quantize.hessian import HessianFactor
from qexport.quantize.quantizer import quantize_model
from qexport.quantize.statistics import Observation, Statistics
from qexport.quantized.model import R3_WEIGHT, read_header

from support.checkpoints import make_model
from support.pipeline import (
    CONTEXT,
    calibration_windows,
    drive,
    error,
    float_logits,
    make_recipe,
    quantize,
    quiet,
)


def simulated_error(model, *recipe, **changes):
    return error(drive(simulated_session(quantize(model, *recipe, **changes))), float_logits(model))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_large_key_channels_cost_an_8_bit_cache_nothing(family):
    plain, skewed = (make_model(family, head_dim=32, num_hidden_layers=1) for _ in range(2))
    attention = skewed.model.layers[0].self_attn
    keys, queries = (attention.k_norm, attention.q_norm) if family == "qwen3" else (attention.k_proj, attention.q_proj)
    for module, factor in ((keys, 100), (queries, 0.01)):
        module.weight.data.unflatten(0, (-1, 32))[:, [3, 19]] *= factor
    assert error(float_logits(skewed), float_logits(plain)) < 1e-4
    assert simulated_error(skewed, kv_bits=8) < 1.2 * simulated_error(plain, kv_bits=8) < 0.08


def test_the_first_token_weighs_most_where_keys_and_values_are_made():
    statistics, seen, rows = Statistics(with_hessians=True), Observation(1024), torch.eye(4)[None]
    for _ in range(2):  # two calls of one window
        seen.add_input("q_proj", rows.clone())
        seen.add_input("gate_proj", rows.clone())
    statistics.add([seen])
    assert statistics.hessians["q_proj"].diagonal().tolist() == [257, 2, 2, 2]
    assert statistics.hessians["gate_proj"].diagonal().tolist() == [17, 2, 2, 2]


def test_r3_is_chosen_from_the_measured_keys():
    model = make_model(attention_bias=True)
    attention = model.model.layers[1].self_attn
    attention.k_proj.bias.data[15] = attention.q_proj.bias.data[15] = 30.0  # large in both, so no scaling helps
    sections = quantize(model, kv_bits=8).header.sections
    assert [R3_WEIGHT in sections[name].bits for name in ("layers.0", "layers.1")] == [False, True]


def test_a_recipe_sets_bits_by_projection_and_layer():
    overrides = [{"layers": "last 1", "bits": 8}, {"projections": "Q_proj", "layers": "0-1", "bits": 4, "block": 32}]
    model = quantize(make_model(), "16a4w", overrides=overrides)
    first, last = (model.section(name).weights for name in ("layers.0", "layers.1"))
    assert {weight.bits for weight in first.values()} == {4}
    assert [name for name, weight in last.items() if weight.bits == 4] == ["self_attn.q_proj"]
    assert [name for name, weight in first.items() if weight.block_steps is not None] == ["self_attn.q_proj"]


def test_an_interrupted_run_goes_on_from_its_last_layer_with_the_same_result():
    decoder, recipe, started = Decoder(make_model(), CONTEXT), make_recipe("16a4w_block"), []
    whole, resumed = Entry("test", "whole"), Entry("test", "resumed")

    def stop_at_second_layer(done, total):
        if done == 3:
            raise KeyboardInterrupt

    quantize_model(decoder, calibration_windows(), recipe, whole, quiet)
    with pytest.raises(KeyboardInterrupt):
        quantize_model(decoder, calibration_windows(), recipe, resumed, stop_at_second_layer)
    quantize_model(decoder, calibration_windows(), recipe, resumed, lambda done, total: started.append(done))
    assert started == [3, 4]
    assert read_header(resumed.folder / QUANTIZED) == read_header(whole.folder / QUANTIZED)
    torch.testing.assert_close(*(load_file(entry.folder / QUANTIZED) for entry in (resumed, whole)), atol=0, rtol=0)
    assert sorted(path.name for path in resumed.folder.iterdir()) == [QUANTIZED, f"{QUANTIZED}.sha256"]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("qexport.host.matmul.PIECE_WEIGHTS", 4000)
    monkeypatch.setattr("qexport.quantize.layer_weights.PIECE_ROWS", 40)
    monkeypatch.setattr("qexport.quantize.hessian.PANEL_ROWS", 24)


def test_the_result_is_the_same_on_any_number_of_cores(small_pieces, monkeypatch):
    model, files = make_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=1), []
    for count in (1, 3):
        monkeypatch.setenv("OMP_NUM_THREADS", str(count))
        with threads_per_op(count):
            files.append(quantize(model, "16a4w", context=256).path.read_bytes())
    assert files[0] == files[1]


@pytest.mark.parametrize("onednn", [False, True])
def test_a_model_in_pieces_is_as_close_to_float_with_either_library(onednn, request, monkeypatch):
    model = make_model(num_hidden_layers=1)
    whole = simulated_error(model, "16a16w")
    request.getfixturevalue("small_pieces")
    monkeypatch.setattr("qexport.host.matmul.USE_ONEDNN", onednn)
    assert len(Decoder(model, CONTEXT).vocabulary_pieces) == 6
    assert simulated_error(model, "16a16w") < 1.2 * whole < 0.01


@pytest.mark.parametrize("onednn", [False, True])
def test_a_hessian_from_panels_is_the_plain_product(onednn, small_pieces, monkeypatch):
    monkeypatch.setattr("qexport.host.matmul.USE_ONEDNN", onednn)
    rows, statistics, seen = torch.randn(1, 200, 60), Statistics(with_hessians=True), Observation(0)
    seen.add_input("o_proj", rows)
    statistics.add([seen, seen])
    expected = HessianFactor.from_hessian(2 * rows[0].T @ rows[0])
    torch.testing.assert_close(statistics.factor("o_proj").carry, expected.carry, atol=1e-4, rtol=0)


def test_a_projection_with_a_huge_input_gets_8_bits_in_place_of_4_per_channel():
    model = make_model()
    mlp, token = model.model.layers[0].mlp, calibration_windows()[0][0]
    direction = model.model.embed_tokens.weight.data[token].zero_()
    direction[0] = 1000.0  # only this token has much of channel 0 after the norm
    mlp.gate_proj.weight.data[0].zero_()[0], mlp.up_proj.weight.data[0].zero_()[0] = 1.0, 1.0
    for part in (mlp.gate_proj, mlp.up_proj):
        part.weight.data[1:] *= 0.1
    sections = quantize(model, "16a4w").header.sections
    wide = [(name, key) for name in ("layers.0", "layers.1") for key, bits in sections[name].bits.items() if bits == 8]
    assert wide == [("layers.0", "mlp.down_proj")]
