"""`quantize` and `compile`, with the quantized model between them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qexport
from qexport.bundle.manifest import QUANTIZED, TEMPLATES
from qexport.events import ignore
from qexport.host import sdk
from qexport.htp import passes
from qexport.worker import emulation

from support.checkpoints import edit_json, make_model, save_checkpoint
from support.families import CASES
from support.inprocess import run
from support.processes import flags

pytestmark = pytest.mark.xdist_group("halves")


@pytest.fixture(scope="module")
def quantized(bundle, checkpoint, tiny_options, tmp_path_factory):
    """Of a checkpoint that is gone."""
    folder = tmp_path_factory.mktemp("halves")
    copy = shutil.copytree(checkpoint, folder / "checkpoint")
    result = qexport.quantize_model(copy, "SM8550", out=folder / "quantized", **tiny_options)
    shutil.rmtree(copy)
    return result


def test_the_first_half_writes_a_measured_model_that_no_device_loads(quantized, bundle):
    manifest = quantized.manifest
    assert qexport.Quantized.open(quantized.path) == quantized and manifest.quality == bundle.manifest.quality
    assert {QUANTIZED, "tokenizer.json"} < manifest.files.keys() and "model.pte" not in manifest.files
    assert not {"qnn", "executorch"} & manifest.versions.keys() and manifest.stop_tokens == bundle.manifest.stop_tokens
    with pytest.raises(qexport.InputError, match="qexport compile"):
        qexport.Bundle.open(quantized.path)
    with pytest.raises(qexport.InputError, match="qexport compile"):
        quantized.generate("Hi", backend="emulator")


def test_figures_that_were_edited_reach_no_bundle(quantized, tmp_path):
    copy = shutil.copytree(quantized.path, tmp_path / "copy")
    edit_json(copy / "manifest.json", quality=quantized.manifest.quality.model_dump() | {"kl": 0.0})
    with pytest.raises(qexport.InputError, match="was edited"):
        qexport.plan_compile(copy, "SM8550", out=tmp_path / "out")


@pytest.mark.slow
def test_two_chips_get_verified_bundles_with_the_integers_of_an_export(quantized, bundle, tmp_path, capsys):
    same = run(capsys, "compile", quantized.path, "--soc", "SM8550", "--prefill", 16, "--out", tmp_path / "a", "--json")
    assert same.code == 0, same.err
    assert json.loads(same.out)["files"]["model.pte"] == bundle.manifest.files["model.pte"].model_dump()
    other = qexport.compile_model(tmp_path / "a", "SM8750", mode="kv", out=tmp_path / "b")
    for made in (qexport.Bundle.open(tmp_path / "a"), other):
        assert made.manifest.verification.runs and made.manifest.quality == bundle.manifest.quality
        torch.testing.assert_close(load_file(made.path / QUANTIZED), load_file(bundle.path / QUANTIZED), atol=0, rtol=0)
    assert other.manifest.settings.htp == 79 and not other.manifest.settings.weight_sharing
    assert other.answer("Hi", max_tokens=6).ids == quantized.answer("Hi", max_tokens=6).ids


def other_qnn(folder):
    """The installed libraries under the next version number."""
    (libraries := folder / sdk.SDK_LAYOUT).mkdir(parents=True)
    major, minor, patch = sdk.qnn_version().split(".")
    old, new = (f"v{major}.{number}.{patch}.".encode() for number in (minor, int(minor) + 1))
    for file in sdk.library_folder().glob("*.so*"):
        if file.name in sdk.LIBRARIES:
            (libraries / file.name).write_bytes(file.read_bytes().replace(old, new))
        else:
            (libraries / file.name).symlink_to(file)
    needed = sdk.library_folder().with_suffix(".libs")  # where the wheel's libraries look for libc++
    (libraries.parent / needed.name).symlink_to(needed)
    return str(folder)


@pytest.mark.slow
def test_another_chip_mode_or_qnn_quantizes_nothing_again(bundle, checkpoint, tiny_options, tmp_path, monkeypatch):
    def stages_run(soc, **changes):
        options = tiny_options | {"verify": False, "force": True} | changes
        return qexport.export(checkpoint, soc, out=tmp_path / "out", **options).manifest.seconds.keys()

    runs = [stages_run("SM8845"), stages_run("SM8845", mode="kv")]
    monkeypatch.setenv("QNN_SDK_ROOT", other_qnn(tmp_path / "sdk"))
    runs += [stages_run("SM8845", mode="kv"), stages_run("SM8845", mode="kv", calib_tokens=192)]
    assert [("Quantize" in names, "Compile for SM8845" in names) for names in runs] == [(False, True)] * 3 + [
        (True, True)
    ]


@pytest.mark.slow
def test_a_bundles_twin_comes_from_its_own_templates(bundle, monkeypatch):
    assert TEMPLATES in bundle.manifest.files
    monkeypatch.setattr(passes, "capture", None)
    assert emulation.verify(bundle, ignore).summary == bundle.manifest.verification.summary


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"soc": "SM8450"}, "Quantize the checkpoint with --soc SM8450"),
        ({"soc": "SM8650", "prefill": 64}, "not shorter than the context 64"),
        ({"soc": "SM8650", "max_size": "1KB"}, "--max-size is 1,000"),
        ({"soc": "SM8650", "recipe": "16a8w"}, "No such option"),
    ],
)
def test_what_cannot_be_compiled_is_refused_by_the_plan(quantized, options, words, capsys):
    result = run(capsys, "compile", quantized.path, *flags(options), "--dry-run")
    assert result.code == 2 and words in result.words


def test_each_half_refuses_the_others_keywords(quantized, checkpoint):
    with pytest.raises(qexport.InputError, match="compile has no use for it"):
        qexport.plan_compile(quantized.path, "SM8650", context=128)
    with pytest.raises(qexport.InputError, match="quantize has no use for it"):
        qexport.plan_quantize(checkpoint, "SM8650", shards=2)


def test_a_later_chip_shares_the_weights_of_a_model_that_was_quantized_for_an_earlier_one(capsys):
    stored = Path(__file__).parent / "fixtures/bundles-0.1.0/gemma2-SM8450-hybrid"
    plan = json.loads(run(capsys, "compile", stored, "--soc", "SM8750", "--dry-run", "--json").out)
    assert (plan["weight_sharing"], plan["kv_bits"], plan["recipe"]) == (True, 8, "16a8w")
    assert plan["out"] == "gemma2-SM8750-16a8w-hybrid"


def test_a_model_for_the_generic_runner_is_quantized_without_naming_it(tmp_path):
    folder = save_checkpoint(tmp_path / "lfm2", make_model("lfm2", **CASES["lfm2"][0]))
    assert qexport.plan_quantize(folder, "SM8450").layout == "generic"
    with pytest.raises(qexport.InputError, match="--layout generic"):
        qexport.plan_export(folder, "SM8450")
