"""Bundles that earlier releases wrote of tiny random models, and the ids that they generated from them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qexport
from qexport import upgrade
from qexport.events import ignore
from qexport.inference.session import greedy
from qexport.quantized.model import QuantizedModel
from qexport.worker import emulation, evaluation

FIXTURES = Path(__file__).parent / "fixtures"
IDS = {
    f"{file.parent.name}/{name}": ids
    for file in sorted(FIXTURES.glob("bundles-*/ids.json"))
    for name, ids in json.loads(file.read_text()).items()
}
PROMPT = list(range(5, 30))
OTHER_CHIP = {"SM8550": "SM8750", "SM8450": "SM8650"}


def generated(bundle, count):
    return list(greedy(evaluation.open_session(bundle, "sim"), PROMPT, count, set()))


@pytest.mark.parametrize("name", [*IDS, "bundle-format-1"])
def test_it_opens_whole(name):
    stored = json.loads((FIXTURES / name / "manifest.json").read_text())
    assert qexport.Bundle.open(FIXTURES / name).manifest.model_dump(mode="json", exclude_unset=True) == stored


@pytest.mark.slow
@pytest.mark.parametrize("name", IDS)
def test_it_generates_the_same_ids_and_verifies(name):
    bundle = qexport.Bundle.open(FIXTURES / name)
    assert generated(bundle, len(IDS[name])) == IDS[name]
    runs, stored = emulation.verify(bundle, ignore).runs, bundle.manifest.verification
    assert runs[-1].layers == bundle.manifest.model.architecture.layers and runs[-1].decode_steps
    if stored:  # some were exported with --no-verify
        assert [(run.file, run.layers) for run in runs] == [(run.file, run.layers) for run in stored.runs]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bundles-0.1.0/gemma2-SM8450-hybrid", "bundles-0.2.0/lfm2-SM8450-generic"])
def test_it_compiles_for_another_chip(name, tmp_path):
    old = qexport.Bundle.open(FIXTURES / name)
    settings = old.manifest.settings
    new = qexport.compile_model(old.path, OTHER_CHIP[settings.soc], layout=settings.layout, out=tmp_path / "new")
    assert new.manifest.verification and new.manifest.quality == old.manifest.quality
    assert generated(new, len(IDS[name])) == IDS[name]
    assert "/models" not in (new.path / "manifest.json").read_text()
    torch.testing.assert_close(*(load_file(one.path / "quantized.safetensors") for one in (old, new)), atol=0, rtol=0)


def test_a_row_that_was_too_faint_for_the_htp_is_raised(tmp_path):
    stored = FIXTURES / "bundles-0.1.0/phi3-SM8550-kv/quantized.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(stored).items()}
    tensors["head/lm_head/scales"][16] = 1e-9
    save_file(tensors, tmp_path / "old", safe_open(stored, "pt").metadata())
    upgrade.write_newest(tmp_path / "old", tmp_path / "new")
    head = QuantizedModel(tmp_path / "new").section("head").weights["lm_head"]
    assert (head.scales != tensors["head/lm_head/scales"]).nonzero().tolist() == [[16]] and head.scales[16] > 1e-8
