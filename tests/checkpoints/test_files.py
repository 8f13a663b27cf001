"""Which files of a checkpoint are loaded, hashed and watched, and what a path is taken for."""

import json
import os
import re
import shutil

import pytest
import torch

from qexport.batch.file_transfer import Parcel, local_inputs, with_inputs
from qexport.checkpoints import loading, weights
from qexport.errors import GateError, InputError, QexportError

from support.checkpoints import VOCABULARY, edit_json, edit_tensors, make_model, make_tokenizer, save_checkpoint
from support.opening import checked, opened, planned
from support.pipeline import error, float_logits


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def holds(folder, model):
    return error(float_logits(checked(opened(folder))), float_logits(model)) < 1e-5


def identity(folder):
    return planned(folder).weights_identity()


def test_shards_are_those_that_the_index_names(tmp_path):
    index = save_checkpoint(tmp_path, max_shard_size="100KB") / "model.safetensors.index.json"
    for shard in list(tmp_path.glob("model-*")):
        shard.rename(tmp_path / f"ft-{shard.name}")
    index.write_text(index.read_text().replace('"model-', '"ft-model-'))
    assert holds(tmp_path, make_model())
    before = identity(tmp_path)
    (tmp_path / "model-00001-of-00009.safetensors").write_bytes(b"left from an earlier save")
    assert identity(tmp_path) == before

    min(tmp_path.glob("ft-*")).unlink()
    with pytest.raises(InputError, match=r"ft-model-00001.* is missing"):
        planned(tmp_path)
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../model.safetensors"}}))
    with pytest.raises(InputError, match="outside its folder"):
        planned(tmp_path)


def test_of_weights_in_two_forms_the_one_that_is_loaded_is_hashed(folder):
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")  # a variant, which transformers ignores
    identities = set()
    for seed in (1, 2):
        torch.save(make_model(seed=seed).state_dict(), folder / "pytorch_model.bin")
        assert holds(folder, make_model(seed=seed))
        identities.add(identity(folder))
    assert len(identities) == 2
    (folder / "model.fp16.safetensors").rename(folder / "model.safetensors")
    with pytest.raises(InputError, match=r"two different saves.*model\.safetensors and pytorch_model\.bin"):
        opened(folder)
    torch.save(make_model().bfloat16().state_dict(), folder / "pytorch_model.bin")
    assert holds(folder, make_model())
    (folder / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1")
    assert holds(folder, make_model())


def test_an_earlier_save_is_never_read_in_the_place_of_the_last(folder):
    make_model(seed=1).save_pretrained(folder, max_shard_size="100KB")
    with pytest.raises(InputError, match=r"two saves.*Remove the older"):
        planned(folder)
    index = (folder / "model.safetensors.index.json").read_text()
    make_model(seed=2).save_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text(index)  # its shards are gone
    assert holds(folder, make_model(seed=2))


def rename_tensors(folder, rename):
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: tensors.update({rename(name): tensors.pop(name) for name in list(tensors)}),
    )


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "_orig_mod.module.{}".format,
        "base_model.model.{}".format,
        "pretrained_model.{}".format,
        "_forward_module.model.{}".format,
        lambda name: re.sub(r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module._orig_mod.", name),
        "language_model.{}".format,
        lambda name: name.replace("model.", "model.language_model."),
    ],
)
def test_what_a_trainers_wrappers_add_to_the_tensors_is_passed_over(rename, folder):
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({"v_head.summary.bias": torch.ones(1)}))
    rename_tensors(folder, lambda name: name if name.startswith("v_head") else rename(name))
    assert holds(folder, make_model())


def test_a_planted_wrong_renaming_fails_the_float_check(folder, monkeypatch):
    rename_tensors(folder, "_orig_mod.{}".format)
    swap = str.maketrans("01", "10")
    monkeypatch.setattr(weights, "_unwrapped", lambda name: name.removeprefix("_orig_mod.").translate(swap))
    with pytest.raises(GateError, match="differs from the original"):
        checked(opened(folder))


def test_the_state_of_an_unmerged_peft_model_is_named(folder):
    rename_tensors(folder, lambda name: "base_model.model." + name.replace("q_proj", "q_proj.base_layer"))
    with pytest.raises(InputError, match=r"not merged.*merge_and_unload"):
        planned(folder)


def test_a_config_may_name_the_weights(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert holds(folder, make_model())


def test_a_stale_type_in_the_config_rounds_no_weight(folder):
    edit_json(folder / "config.json", dtype="bfloat16")
    assert holds(folder, make_model())


def test_every_template_counts_and_travels_and_a_trainers_log_does_not(folder):
    before = identity(folder)
    (folder / "trainer_state.json").write_text("{}")
    assert identity(folder) == before
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert identity(folder) != before
    assert opened(folder).tokenizer().inner.chat_template["tool_use"] == "tools"
    plan = planned(folder)
    assert with_inputs(plan, map(Parcel.of_input, local_inputs(plan).values())).weights_identity() == identity(folder)


def save_over(folder):
    make_model(seed=1).save_pretrained(folder)


def write_in_place_and_restore_the_time(folder):
    file = folder / "model.safetensors"
    status = file.stat()
    with file.open("r+b") as content:
        content.seek(-4, os.SEEK_END)
        content.write(bytes(4))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        save_over,
        write_in_place_and_restore_the_time,
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: (folder / "added_tokens.json").write_text("{}"),
    ],
)
def test_a_checkpoint_that_changes_after_it_was_hashed_is_noticed(change, folder):
    checkpoint = opened(folder)
    (folder / "trainer_state.json").write_text("{}")
    checkpoint.check_unchanged()
    change(folder)
    for use in (checkpoint.check_unchanged, checkpoint.float_model, checkpoint.tokenizer):
        with pytest.raises(QexportError, match=r"changed while|appeared during"):
            use()


def test_a_planted_wrong_load_fails_the_float_check(folder, monkeypatch):
    def with_layers_swapped(source, read=loading.read_weights):
        tensors, (first, second) = read(source), (f"model.layers.{index}.mlp.up_proj.weight" for index in (0, 1))
        return tensors | {first: tensors[second], second: tensors[first]}

    monkeypatch.setattr(loading, "read_weights", with_layers_swapped)
    with pytest.raises(GateError, match="differs from the original"):
        checked(opened(folder))


def test_a_special_token_past_the_embedding_is_an_error_only_where_it_is_used(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"<spare{index}>" for index in range(VOCABULARY - len(tokenizer))])
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    checkpoint = opened(save_checkpoint(tmp_path, tokenizer=tokenizer))
    checked(checkpoint)
    assert checkpoint.tokenizer().encode("<spare7>") == [VOCABULARY - 1]
    with pytest.raises(InputError, match="<image_soft_token>"):
        checkpoint.tokenizer().encode("see <image_soft_token>")
    tokenizer.eos_token = "<image_soft_token>"
    with pytest.raises(InputError, match=f"{VOCABULARY + 1} tokens"):
        opened(save_checkpoint(tmp_path, tokenizer=tokenizer))


@pytest.mark.parametrize(
    ("name", "as_model", "as_adapter"),
    [
        ("x/tuned.pth", "not a Llama in Meta's format", "is a file"),
        ("x/absent.pth", "does not exist", "does not exist"),
        ("x/notes.txt", "is a file", "is a file"),
        ("~nobody-at-all/x", "is not a folder", "is not a folder"),
    ],
)
def test_a_path_is_not_taken_for_a_hub_id(name, as_model, as_adapter, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x").mkdir()
    torch.save(make_model().state_dict(), "x/tuned.pth")
    (tmp_path / "x/notes.txt").write_text("notes")
    with pytest.raises(InputError, match=as_model):
        planned(name)
    with pytest.raises(InputError, match=as_adapter):
        planned(checkpoint, adapter=name)
