"""The speed that a plan predicts."""

import json

import pytest

from qexport import plan_export
from qexport.htp.records import CallCost
from qexport.plan.speed import simulated_speed
from qexport.quant_recipes.socs import all_socs

SMOLLM2_135M = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SMOLLM2_135M |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
SIMULATED = [  # by QNN, in benchmarks/device_speed.py
    ("SA8255", "16a4w_block", 3884, 10565),
    ("SA8255", "16a8w", 3606, 10008),
    ("SA8797", "16a4w_block", 1964, 5142),
    ("SA8797", "16a8w", 2437, 4723),
]


@pytest.fixture
def smollm2(configured):
    return configured(**SMOLLM2_135M)


@pytest.mark.parametrize(("soc", "recipe", "decode", "prefill"), SIMULATED)
def test_the_plan_is_near_the_microseconds_that_qnn_simulates(smollm2, soc, recipe, decode, prefill):
    speed = plan_export(smollm2, soc, recipe=recipe).speed
    assert 1e6 / speed.decode_tokens_per_second == pytest.approx(decode, rel=0.2)
    assert 128e6 / speed.prefill_tokens_per_second == pytest.approx(prefill, rel=0.2)
    assert 1e6 * speed.first_token_seconds == pytest.approx(prefill, rel=0.2)


def test_every_chip_has_a_range_and_says_what_it_rests_on(smollm2):
    for soc in all_socs():
        speed = json.loads(plan_export(smollm2, soc).model_dump_json())["speed"]
        for kind in ("decode", "prefill"):
            low, usual, high = (speed[f"{kind}_tokens_per_second{end}"] for end in ("_low", "", "_high"))
            assert 0 < low < usual < high
        assert speed["source"] == "model" and speed["basis"]


def test_without_a_prefill_method_a_prompt_is_read_at_decode_speed(smollm2):
    speed = plan_export(smollm2, "SM8550", layout="generic").speed
    assert speed.prefill_tokens_per_second == speed.decode_tokens_per_second
    assert speed.first_token_seconds == pytest.approx(128 / speed.decode_tokens_per_second, rel=1e-3)


def test_the_plan_names_the_recipes_that_are_faster(smollm2):
    assert any("--recipe 16a4w is predicted to decode" in note for note in plan_export(smollm2, "SM8550").notes)
    assert not plan_export(smollm2, "SM8550", recipe="16a4w").notes


def test_a_simulation_becomes_tokens_a_second(smollm2):
    plan = plan_export(smollm2, "SA8255", prefill=64)
    costs = {
        "kv_forward": CallCost(microseconds=4000, least_microseconds=2000, most_microseconds=5000),
        "prefill_forward": CallCost(microseconds=8000, least_microseconds=8000, most_microseconds=8000),
    }
    speed = simulated_speed(plan, costs)
    assert (speed.decode_tokens_per_second_low, speed.decode_tokens_per_second_high) == (200, 500)
    assert (speed.decode_tokens_per_second, speed.prefill_tokens_per_second) == (250, 8000)
    assert (speed.first_token_seconds, speed.source) == (0.016, "simulation")
    assert simulated_speed(plan, {}) is None
