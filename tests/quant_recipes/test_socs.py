import json

import pytest
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table

from qexport import InputError, plan_export
from qexport.quant_recipes.socs import all_socs, find_soc

from support.checkpoints import make_tokenizer
from support.inprocess import run

QWEN3_1_7B = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
QWEN3_8B = QWEN3_1_7B | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}


def test_the_table_agrees_with_executorchs():
    for chip, info in _soc_info_table.items():
        soc = all_socs()[chip.name]
        assert (soc.qnn_id, soc.htp, soc.vtcm_mb) == (chip.value, info.htp_info.htp_arch, info.htp_info.vtcm_size_in_mb)


def test_every_name_and_id_belongs_to_one_chip():
    for soc in all_socs().values():
        assert {find_soc(name).name for name in (soc.name, *soc.variants, *soc.sold_as)} == {soc.name}
    assert len({soc.qnn_id for soc in all_socs().values()}) == len(all_socs())


@pytest.mark.parametrize(
    ("name", "chip", "htp"),
    [
        ("SM8750P", "SM8750", 79),
        ("cq8750s\r\n", "SM8750", 79),
        ("QCS8550", "QCS8550", 73),
        ("QCS6490", "QCM6490", 68),
        ("SA8295P", "SA8295", 68),
        ("Qualcomm® Snapdragon™ 8 gen3", "SM8650", 75),
        ("Snapdragon 8s Gen 3", "SM8635", 73),
        ("Snapdragon 8+ Gen 1", "SM8475", 69),
        ("SM8735", "SM8735", 73),
        ("SM8650-AC", "SM8650", 75),
        ("sm8750-ab", "SM8750", 79),
        ("SM8550-AB", "SM8550", 73),
        ("SM8750-3-AB", "SM8750", 79),
        ("SM8550P-AC", "SM8550", 73),
        ("Snapdragon X Plus", "SC8380XP", 73),
        ("SM7450-AB", "SM7450", 69),
        ("SM6450", "SM6450", 73),
        ("SM7350", "SM7350", 68),
        ("QCS8625", "QCS8625", 75),
        ("QCS6690", "QCM6690", 73),
    ],
)
def test_names_as_devices_and_shops_give_them(checkpoint, name, chip, htp):
    plan = plan_export(checkpoint, name)
    assert (plan.soc, plan.htp) == (chip, htp)


@pytest.mark.parametrize(
    "name",
    ["SM8750X", "SM875", "Snapdragon 8", "Snapdragon 8 Gen 4", "Qualcomm", "", "SM8250-AC", "SM8650-", "SM8650-SM8750"],
)
def test_a_similar_name_is_not_guessed(name):
    with pytest.raises(InputError, match="is unknown"):
        find_soc(name)


def test_socs_shows_the_other_names(capsys):
    rows = {row["name"]: row for row in json.loads(run(capsys, "socs", "--json").out)}
    assert "CQ8750S" in rows["SM8750"]["variants"] and rows["SM8650"]["sold_as"] == ["Snapdragon 8 Gen 3"]
    assert "CQ8750S" in run(capsys, "socs").out


@pytest.fixture
def plan(checkpoint, tmp_path):
    def call(config, soc, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors").write_bytes((checkpoint / "model.safetensors").read_bytes())
        make_tokenizer().save_pretrained(tmp_path)
        return plan_export(tmp_path, soc, **options)

    return call


def test_a_shard_over_the_chips_limit_is_refused_with_a_count_that_fits(plan):
    with pytest.raises(InputError, match=r"SA8295 allows.*--shards 2 or more"):
        plan(QWEN3_1_7B, "SA8295", shards=1)
    assert not [warning for warning in plan(QWEN3_1_7B, "SA8295", shards=2).warnings if "shard" in warning]
    with pytest.raises(InputError, match=r"SM8750 allows.*--shards 3 or more"):
        plan(QWEN3_8B, "SM8750", shards=1)


def test_a_graph_near_the_limit_gets_a_warning_on_that_chip_only(plan):
    options = {"shards": 1, "mode": "kv", "recipe": "16a8w", "context": 256}
    (warning,) = plan(QWEN3_1_7B, "SA8295", **options).warnings
    assert "graph needs about 2.0" in warning and "allows 2.15 GB" in warning
    assert plan(QWEN3_1_7B, "SM8550", **options).warnings == []


def test_more_memory_than_a_phone_has_gets_a_warning(plan):
    memory, twice = plan(QWEN3_8B, "SM8450").warnings
    assert "GB of the device's memory" in memory
    assert "--mode kv" in twice and "Android's stock module cannot load" in twice
