"""A bundle that is opened later: by another release, or after its checkpoint has moved."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

import qexport
from qexport.bundle.float_model import find_float_model
from qexport.checkpoints.source import Adapter

from support.inprocess import run

FIXTURE = Path(__file__).parent.parent / "fixtures/bundle-format-1"


def edited(source, folder, change):
    shutil.copytree(source, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_keys_of_a_later_release_are_passed_over_at_any_depth(tmp_path):
    def add_keys(value, name=""):
        if isinstance(value, dict | list):
            for key, inner in list(value.items() if isinstance(value, dict) else enumerate(value)):
                add_keys(inner, key)
        if isinstance(value, dict) and name not in ("versions", "seconds", "files"):  # their keys are data
            value["later"] = {"x": [1]}

    assert (
        qexport.Bundle.open(edited(FIXTURE, tmp_path / "b", add_keys)).manifest == qexport.Bundle.open(FIXTURE).manifest
    )


def test_eval_finds_a_moved_checkpoint_by_its_content(bundle, checkpoint, tiny_options, tmp_path, capsys):
    moved = edited(
        bundle.path, tmp_path / "b", lambda manifest: manifest["model"].update(location=str(tmp_path / "old"))
    )
    command = ["eval", moved, "--eval-text", tiny_options["calib"], "--eval-tokens", 32]
    lost = run(capsys, *command)
    assert lost.code == 2 and "old, which is not there. Say where it is now with --model" in lost.words

    copy = shutil.copytree(checkpoint, tmp_path / "new")
    found = run(capsys, *command, "--model", copy, "--backend", "float", "--json")
    assert json.loads(found.out)["quality"]["kl"] == 0

    weights = (copy / "model.safetensors").read_bytes()
    (copy / "model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    for arguments in (command, ["generate", moved, "--prompt", "Hi"]):
        other = run(capsys, *arguments, "--model", copy)
        assert other.code == 2 and "is not this bundle's float model" in other.words


def test_a_record_of_the_first_release_finds_its_moved_model_and_adapter(checkpoint, tmp_path):
    def digest(*parts):
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    def identity(folder):
        return digest({path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()})

    (lora := tmp_path / "lora").mkdir()
    (lora / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    shutil.copy(checkpoint / "model.safetensors", lora / "adapter_model.safetensors")
    plain = qexport.Bundle.open(FIXTURE).manifest.model
    changes = {"adapter": Adapter(location="/gone"), "weights_identity": digest(identity(checkpoint), identity(lora))}
    record = plain.model_copy(update=changes)
    found = find_float_model(record, checkpoint, lora)
    assert (found.location, found.adapter.location) == (str(checkpoint), str(lora))
    with pytest.raises(qexport.InputError, match=r"adapter was exported from /gone.*--adapter"):
        find_float_model(record, checkpoint, None)
    with pytest.raises(qexport.InputError, match="without an adapter"):
        find_float_model(plain, checkpoint, lora)
    with pytest.raises(qexport.InputError, match="on the Hub"):
        find_float_model(plain.model_copy(update={"location": "owner/name", "revision": "0" * 40}), checkpoint, None)
    (lora / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 1}')
    with pytest.raises(qexport.InputError, match="is not this bundle's float model"):
        find_float_model(record, checkpoint, lora)


@pytest.mark.parametrize("flag", ["--calib", "--eval-text"])
@pytest.mark.parametrize(("make", "words"), [(os.mkdir, "is a folder without data files"), (os.mkfifo, "is a pipe")])
def test_a_pipe_or_an_empty_folder_is_no_text(checkpoint, tmp_path, monkeypatch, capsys, flag, make, words):
    monkeypatch.chdir(tmp_path)
    make("texts")
    result = run(capsys, checkpoint, "--soc", "SM8550", flag, "texts", "--dry-run")
    assert result.code == 2 and words in result.words


def test_the_home_of_an_unknown_user_is_a_path_like_any_other(checkpoint, capsys):
    for arguments in (
        ["verify", "~nobody-here/x"],
        ["eval", FIXTURE, "--eval-text", "~nobody-here/x"],
        [checkpoint, "--soc", "SM8550", "--calib", "~nobody-here/x"],
    ):
        result = run(capsys, *arguments)
        assert result.code == 2 and "~nobody-here/x" in result.words
