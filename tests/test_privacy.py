"""A marker in a user's texts and folder names reaches nothing that is passed on."""

import json
import os
import shutil

import peft
import pytest

import qexport

from support.checkpoints import make_model, prose, save_checkpoint
from support.processes import cache_with_templates, flags

MARKER = "zebra7731"
SIZES = {"soc": "SM8550", "mode": "kv", "context": 64, "calib_tokens": 256, "eval_tokens": 64}


def write_conversations(file, words):
    turns = (
        [
            {"role": "user", "content": f"{MARKER} {words[index]}"},
            {"role": "assistant", "content": " ".join([*words[index : index + 4], MARKER])},
        ]
        for index in range(60)
    )
    file.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return file


def add_keys(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | keys))


@pytest.mark.slow
def test_no_text_and_no_folder_of_the_user_leaves(cli, bundle, checkpoint, common_folder, tmp_path, monkeypatch):
    def place(kind, name):
        (folder := tmp_path / f"my {MARKER} {kind}").mkdir(exist_ok=True)
        return folder / name

    cache = place("home", "cache")
    monkeypatch.setenv("QEXPORT_CACHE", cache_with_templates(cache, common_folder))
    model, adapter = shutil.copytree(checkpoint, place("models", "base")), place("adapters", "lora")
    add_keys(model / "tokenizer_config.json", vocab_file=f"{model}/vocab.json", trained_in=str(model))
    add_keys(model / "config.json", _name_or_path=str(model), base_model_name_or_path=str(model))
    peft.get_peft_model(make_model(), peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(adapter)
    broken = make_model()
    broken.model.layers[1].mlp.up_proj.weight.data[3, 5] = float("nan")
    (recipe := place("recipes", "mine.yaml")).write_text("base: 16a8w")
    words = prose().split()
    calib = write_conversations(place("data", "calib.jsonl"), words)
    unseen = write_conversations(place("data", "unseen.jsonl"), words[100:])
    job = SIZES | {"adapter": str(adapter), "recipe": str(recipe), "calib": str(calib)}
    single, many = place("out", "single"), place("out", "many")
    jobs = [
        job | {"model": str(model), "eval_text": str(unseen), "out": "good"},
        SIZES | {"model": str(save_checkpoint(place("models", "nan"), broken)), "calib": str(calib), "out": "bad"},
        job | {"command": "quantize", "model": str(model)},
        {"command": "compile", "model": str(single), "soc": SIZES["soc"], "mode": SIZES["mode"]},
    ]
    (file := place("batches", "batch.yaml")).write_text(json.dumps({"jobs": jobs}))

    commands = [
        (0, model, *flags(job), "--out", single),
        (0, model, *flags(job), "--out", single, "--dry-run", "--force"),
        (0, "batch", file, "--out", many, "--dry-run", "--json"),
        (1, "batch", file, "--out", many, "--json"),
        (0, "eval", many / "good", "--eval-text", unseen, "--eval-tokens", 32, "--json"),
    ]
    outputs = {}
    for code, *arguments in commands:
        result = cli(*arguments, umask=0o022, env=os.environ | {"COLUMNS": "400"})
        assert result.returncode == code, result.stderr
        outputs[f"stdout {len(outputs)}"] = result.stdout.encode()
    logs = list((cache / "logs").iterdir())
    outputs |= {str(path): path.read_bytes() for path in (*single.parent.rglob("*"), *logs) if path.is_file()}
    assert [name for name, content in outputs.items() if MARKER.encode() in content] == []

    good, bad, *halves = json.loads((many / "summary.json").read_bytes())["jobs"]
    assert [half["status"] for half in halves] == ["exported"] * 2
    assert "NaN" in (cache / bad["log"]).read_text()
    assert (good["settings"]["model"], good["settings"]["adapter"]) == ("base", "lora")
    assert qexport.Bundle.open(many / good["bundle"]).manifest.model.adapter.location == "lora"
    assert {path.stat().st_mode & 0o777 for path in (single, *single.iterdir())} == {0o755, 0o644}
    assert cache.stat().st_mode & 0o777 == 0o700
