"""Whole exports of a tiny checkpoint, and the bundles that they write."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import qexport
from qexport.bundle.manifest import QUANTIZED, read_manifest
from qexport.bundle.publishing import seal
from qexport.host.cache import Entry, cache_root
from qexport.quantized.model import read_header
from qexport.tokenizer.tokenizer import Tokenizer

from support.checkpoints import make_model, save_checkpoint
from support.inprocess import as_process, run
from support.processes import cache_with_templates, flags

FIXTURE = Path(__file__).parent / "fixtures/bundle-format-1"


def test_a_bundle_holds_what_it_promises(bundle):
    manifest = bundle.manifest
    names = {"model.pte", QUANTIZED, "README.md", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    names |= {"tokenizer_android.json", "templates.json", "recipe.yaml", "app/qexport.json", "app/Conversation.kt"}
    found = {path.relative_to(bundle.path).as_posix() for path in bundle.path.rglob("*") if path.is_file()}
    assert set(manifest.files) == names == found - {"manifest.json"}
    assert qexport.Bundle.open(bundle.path) == bundle
    assert [(run.file, run.prefill_calls, run.decode_steps) for run in manifest.verification.runs] == [("twin", 1, 2)]
    assert 0 < manifest.quality.kl < 0.05 and manifest.quality.text == "a held-out part of prose.txt"
    assert manifest.versions["qnn"].encode() in (bundle.path / "model.pte").read_bytes()


@given(text=st.text(), kl=st.floats(allow_nan=False))
def test_a_manifest_round_trips(tmp_path_factory, text, kl):
    folder, stored = tmp_path_factory.mktemp("manifest"), read_manifest(FIXTURE)
    quality = stored.quality.model_copy(update={"kl": kl, "text": text})
    (folder / "model.pte").write_text(text, encoding="utf-8")
    written = seal(folder, stored.model_copy(update={"warnings": [text], "quality": quality}))
    assert read_manifest(folder) == written and written.quality == quality


def test_the_file_has_the_runners_methods_and_tensors(bundle):
    plans = {
        plan.name: plan
        for plan in deserialize_pte_binary((bundle.path / "model.pte").read_bytes()).program.execution_plan
    }
    assert {"get_n_layers", "get_kv_io_bit_width", "get_logits_scale", "get_logits_zero_point"} < set(plans)
    for name, tokens in (("kv_forward", 1), ("prefill_forward", 16)):
        plan, slots = plans[name], 64 - tokens
        inputs, outputs = ([plan.values[i].val.sizes for i in side] for side in (plan.inputs, plan.outputs))
        assert inputs == [
            [1, tokens],
            [1, 1, tokens, 64],
            [1, tokens],
            *[[1, 1, 32, slots]] * 2,
            *[[1, 1, slots, 32]] * 2,
        ]
        assert outputs == [[1, tokens, 320], *[[1, 1, 32, tokens]] * 2, *[[1, 1, tokens, 32]] * 2]


def test_the_readmes_snippet_writes_a_tokenized_prompt(bundle, tmp_path):
    shutil.copytree(bundle.path, tmp_path / "copy")
    snippet = (bundle.path / "README.md").read_text().split("```python")[1].split("```")[0]
    subprocess.run([sys.executable, "-c", snippet], cwd=tmp_path / "copy", check=True)
    assert numpy.fromfile(tmp_path / "copy/prompt.bin", "<u8").tolist() == Tokenizer(bundle.path).prompt("Hello!")


def device_files(bundle):
    names = ("model.pte", *bundle.manifest.runner.device_files(bundle.manifest.files))
    return {name: (bundle.path / name).stat().st_size for name in names}


def test_a_bundle_one_byte_over_its_budget_exits_3(capsys, bundle, checkpoint, tiny_options, tmp_path):
    files = device_files(bundle)
    size = sum(files.values())
    options = tiny_options | {"soc": "SM8550", "max_size": size - 1, "out": tmp_path}
    options["recipe"] = bundle.path / "recipe.yaml"  # the default would choose a smaller mix
    result = run(capsys, checkpoint, *flags(options), "--json")
    error = json.loads(result.out)["error"]
    assert (result.code, error["kind"]) == (3, "gate"), result.err
    assert error["figures"] == {"size_bytes": size, "max_size": size - 1, "files": files}
    assert (cache_root() / error["log"]).is_file() and not list(tmp_path.iterdir())


def test_the_command_prints_a_calm_summary_from_the_cache(cli, bundle, checkpoint, tiny_options, tmp_path):
    options = tiny_options | {"soc": "sm8550", "max_size": sum(device_files(bundle).values())}  # to the byte
    result = cli(checkpoint, *flags(options), cwd=tmp_path, env=os.environ | {"COLUMNS": "250"})
    assert result.returncode == 0, result.stderr
    assert "Quantize  cached" in result.stderr and len(result.stderr.splitlines()) < 12
    for words in ("tiny [modèle]", "16a4w_block", "the twin of model.pte", "KL 0.0", "./qnn_llama_runner --model_path"):
        assert words in result.stdout
    (again,) = tmp_path.iterdir()
    assert qexport.Bundle.open(again).manifest.files == bundle.manifest.files


@pytest.mark.parametrize(("command", "rows"), [("socs", 42), ("recipes", 4), ("models", 19)])
def test_the_tables_print(capsys, command, rows):
    listed = json.loads(run(capsys, command, "--json").out)
    assert len(listed["names"] if command == "models" else listed) == rows
    assert len(run(capsys, command).out.splitlines()) > rows


def test_a_dry_run_prints_the_plan_and_writes_nothing(capsys, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = json.loads(run(capsys, "export", checkpoint, "--soc", "SM8550", "--dry-run", "--json").out)
    expected = {
        "model": checkpoint.name,
        "soc": "SM8550",
        "htp": 73,
        "mode": "hybrid",
        "recipe": "16a4w_block",
        "kv_bits": 16,
    }
    assert expected.items() <= plan.items() and not list(tmp_path.iterdir())


def test_a_broken_model_exits_3_and_keeps_the_bundle_it_was_to_replace(cli, bundle, checkpoint, tiny_options, tmp_path):
    old = shutil.copytree(bundle.path, tmp_path / "out")
    result = cli(checkpoint, "--soc", "SM8550", *flags(tiny_options), "--max-kl", 1e-6, "--out", old, "--force")
    assert result.returncode == 3
    assert all(words in result.stderr for words in ("--max-kl is 1e-06", "layers.0 (", "better.yaml"))
    assert list(tmp_path.iterdir()) == [old] and qexport.Bundle.open(old).manifest == bundle.manifest


@pytest.mark.slow
def test_a_cold_export_repeats_itself_and_leaves_the_caller_alone(
    bundle, checkpoint, tiny_options, tmp_path, common_folder, monkeypatch, capfd
):
    monkeypatch.setenv("QEXPORT_CACHE", cache_with_templates(tmp_path / "cache", common_folder))

    def settings():
        return dict(os.environ), list(logging.root.handlers), logging.root.level, torch.backends.mkldnn.enabled

    (here := tmp_path / "here").mkdir(mode=0o750)
    monkeypatch.chdir(here)
    before = settings()
    capfd.readouterr()
    cold = qexport.export(checkpoint, "SM8650", **tiny_options | {"mode": "kv", "verify": False, "out": "."})
    assert Path("model.pte").is_file() and here.stat().st_mode & 0o777 == 0o750
    assert settings() == before and capfd.readouterr() == ("", "")
    assert "Quantize" in cold.manifest.seconds
    assert read_header(cold.path / QUANTIZED) == read_header(bundle.path / QUANTIZED)
    torch.testing.assert_close(load_file(cold.path / QUANTIZED), load_file(bundle.path / QUANTIZED), atol=0, rtol=0)


def test_whatever_changes_the_integers_changes_the_cache_key(checkpoint, tiny_options, tmp_path):
    def key(model=checkpoint, soc="SM8550", **changes):
        plan = qexport.plan_export(model, soc, **tiny_options | changes)
        return plan.quantization_identity(plan.weights_identity())

    model = make_model()
    model.lm_head.weight.data[5, 5] += 1e-3
    text = Path(tiny_options["calib"]).read_bytes()
    (tmp_path / "prose.txt").write_bytes(text[:-2] + b"!\n")
    (tmp_path / "recipe.yaml").write_text("base: 16a4w_block\nrotate: no")
    others = [
        key(save_checkpoint(tmp_path / "model", model)),
        key(calib=tmp_path / "prose.txt"),
        key(recipe=tmp_path / "recipe.yaml"),
        key(context=128),
        key(calib_tokens=64),
        key(soc="SM8850"),  # whose speeds give another mix
    ]
    assert len({key(), *others}) == 7
    assert key() == key(shutil.copytree(checkpoint, tmp_path / "copy"), "SM8650", mode="kv", shards=2)
    assert key(recipe="16a4w") == key(soc="SM8850", recipe="16a4w")


def test_a_damaged_cache_entry_is_built_again(bundle):
    entry, quality, built = Entry("test", "damaged"), bundle.manifest.quality, []

    def remember():
        return entry.remember(type(quality), lambda: built.append(1) or quality)

    assert remember() == remember() == quality and len(built) == 1
    file = entry.folder / "result.json"
    file.write_text(file.read_text().replace('"tokens":128', '"tokens":129'))
    assert remember() == quality and len(built) == 2


def edit_manifest(folder, **changes):
    (folder / "manifest.json").write_text(json.dumps(json.loads((folder / "manifest.json").read_text()) | changes))


def link_outside(folder):
    (folder / "model.pte").rename(folder.parent / "model.pte")
    (folder / "model.pte").symlink_to(folder.parent / "model.pte")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer.json is missing or does not match"),
        (lambda folder: edit_manifest(folder, files={"../x": {"bytes": 0, "sha256": ""}}), "inside the bundle"),
        (lambda folder: edit_manifest(folder, files={}), "no checksum for"),
        (lambda folder: edit_manifest(folder, format_version=2, versions={"qexport": "3.1"}), "needs qexport 3.1"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "not a qexport manifest"),
        (link_outside, "leaves the bundle"),
    ],
)
def test_a_bundle_is_checked_before_use(capsys, bundle, tmp_path, damage, message):
    damage(shutil.copytree(bundle.path, tmp_path / "copy"))
    result = as_process(capsys, "generate", tmp_path / "copy", "--prompt", "Hi")
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_bundle_of_format_1_opens_whole_and_still_matches_its_simulation():
    old = qexport.Bundle.open(FIXTURE)
    assert old.manifest.model_dump(mode="json", exclude_unset=True) == json.loads(
        (FIXTURE / "manifest.json").read_text()
    )
    assert old.verify().runs[0].logits_error < 0.02
