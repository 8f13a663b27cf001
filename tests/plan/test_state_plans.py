"""Plans for layers with a state, in the shapes of Qwen3.5-0.8B and LFM2-350M."""

import json
import shutil

import pytest

from qexport import plan_export
from qexport.errors import InputError

QWEN = {"model_type": "qwen3_5_text", "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
QWEN |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
LFM2 = {"model_type": "lfm2", "hidden_size": 1024, "block_ff_dim": 6656, "num_hidden_layers": 16}
LFM2 |= {"num_attention_heads": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}


@pytest.fixture
def folder_of(checkpoint, tmp_path):
    def write(config):
        folder = shutil.copytree(checkpoint, tmp_path / "model", dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


def test_the_plan_counts_the_state_in_each_layout(folder_of):
    generic, rows = (plan_export(folder_of(QWEN), "SM8750", layout=layout) for layout in ("generic", "qnn"))
    attention = 6 * 2 * 2 * 256 * 1024 * 2
    assert generic.architecture.weights == pytest.approx(752e6, rel=0.005)
    assert generic.estimates.cache_bytes == attention + 18 * 16 * 128 * 128 * 2
    # A row has 2,048 keys, as many updates, 16 losses and 1,024 inputs, filled up to whole tiles.
    assert rows.estimates.cache_bytes == attention + 18 * 5248 * 1024 * 2
    assert rows.speed.decode_tokens_per_second < 0.85 * generic.speed.decode_tokens_per_second
    assert rows.speed.prefill_tokens_per_second > 5 * generic.speed.prefill_tokens_per_second


def test_rows_of_the_keys_own_size_suit_an_older_runner(folder_of):
    assert plan_export(folder_of(LFM2), "SM8550", runtime="1.4").prefill == 128
    with pytest.raises(InputError, match=r"--runtime 1\.5 or later"):
        plan_export(folder_of(LFM2 | {"hidden_size": 2048, "num_attention_heads": 32}), "SM8550", runtime="1.4")


@pytest.mark.parametrize(
    ("config", "soc", "options", "message"),
    [
        (QWEN, "SM8450", {"layout": "generic"}, "V73 and later"),
        (QWEN, "SM8550", {"runtime": "1.4"}, "one size for the rows"),
        (QWEN, "SM8550", {"mode": "lookahead"}, "several guesses"),
        (QWEN, "SM8550", {"attention_sinks": True}, "keep a state"),
        (LFM2, "SM8450", {}, "needs 16 bits"),
        (QWEN | {"linear_num_value_heads": 24}, "SM8550", {}, "multiple of its key heads"),
    ],
)
def test_what_cannot_carry_a_state_is_refused(config, soc, options, message, folder_of):
    with pytest.raises(InputError, match=message):
        plan_export(folder_of(config), soc, **options)


def test_the_predicted_times_are_near_qnns_simulation_of_that_shape(folder_of):
    """Microseconds of benchmarks/state_speed.py."""
    folder = folder_of(QWEN)
    generic, rows = (plan_export(folder, "SA8255", recipe="16a8w", layout=name).speed for name in ("generic", "qnn"))
    assert 1e6 / generic.decode_tokens_per_second == pytest.approx(21_170, rel=0.15)
    assert 1e6 / rows.decode_tokens_per_second == pytest.approx(41_640, rel=0.15)
    assert 1e6 * rows.first_token_seconds == pytest.approx(198_300, rel=0.15)
