"""Predicted KL against the KL that transformers' model and the simulation show."""

import pytest

from qexport.host import snapshots
from qexport.host.cache import Entry
from qexport.models.sections import Decoder
from qexport.quant_recipes.recipe import find_recipe
from qexport.quantize.sensitivity import measure_sensitivities

from support.checkpoints import make_model
from support.families import remembering
from support.pipeline import CONTEXT, kl_from_float, quantize, quiet, random_tokens

WINDOWS = [random_tokens(CONTEXT, seed) for seed in range(100, 132)]
PER_CHANNEL = "4-bit per channel"


def measure(model, advance=quiet, **options):
    return measure_sensitivities(Decoder(model, CONTEXT), WINDOWS, find_recipe("auto"), advance, **options)


def test_a_run_that_is_killed_at_every_step_goes_on_to_the_same_figures(monkeypatch):
    monkeypatch.setattr(snapshots, "EVERY_SECONDS", 0)
    model, stored, begun = make_model(), snapshots.Snapshots(Entry("test", "snapshots"), lambda: None), []

    def kill_at_each_new_step(done, total):
        begun.append(done)
        if begun.count(done) == 1:
            raise InterruptedError

    for _ in range(7):
        with pytest.raises(InterruptedError):
            measure(model, kill_at_each_new_step, snapshots=stored)
    assert measure(model, kill_at_each_new_step, snapshots=stored) == measure(model)
    assert begun == sorted([*range(7)] * 2)


def test_it_predicts_what_each_choice_adds_to_kl():
    model = make_model()
    found, floor = measure(model), kl_from_float(quantize(model, "16a16w"), model)
    cases = [
        (
            {"overrides": [{"projections": "v_proj", "layers": "0", "bits": 4}]},
            found.sections[0]["v_proj"][PER_CHANNEL],
        ),
        (
            {"overrides": [{"projections": "down_proj", "layers": "1", "bits": 4, "block": 16}]},
            found.sections[1]["down_proj"]["4-bit in blocks of 16"],
        ),
        ({"head": {"bits": 4}}, found.sections[2]["lm_head"][PER_CHANNEL]),
        ({"kv_bits": 8}, found.cache),
        ({"embedding_bits": 4}, found.embedding[4]),
    ]
    for changes, predicted in cases:
        added = kl_from_float(quantize(model, "16a16w", rounding="gptq", **changes), model) - floor
        assert added == pytest.approx(predicted, rel=0.35), changes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi3", {}),
        pytest.param("gemma2", {"head_dim": 32, "sliding_window": 16}, marks=pytest.mark.slow),
        pytest.param("lfm2", {"layer_types": ["conv", "full_attention"]}, marks=pytest.mark.slow),
    ],
)
def test_every_projection_of_other_kinds_of_layer_is_measured(family, options):
    *layers, head = measure(make_model(family, **options)).sections
    assert [len(layer) for layer in layers] == [7, 7]
    for section in (*layers, head):
        assert all(0 < costs["8-bit per channel"] < costs[PER_CHANNEL] / 50 for costs in section.values())


@pytest.mark.slow
def test_the_projections_of_a_delta_rule_are_measured():
    linear = measure(remembering("qwen3_5_text")).sections[0]
    assert linear.keys() > {"q_proj", "k_proj", "v_proj", "z_proj", "o_proj"}
    assert all(0 < costs["8-bit per channel"] < costs[PER_CHANNEL] / 50 for costs in linear.values())
