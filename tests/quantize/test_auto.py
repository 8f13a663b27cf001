"""Whole exports with a chosen mix, and through the processes that a GPU gets."""

import os
from functools import partial
from pathlib import Path

import pytest

import qexport
import qexport.device
from qexport.events import Progress, ignore
from qexport.host.isolation import run_in_worker
from qexport.host.stages import Stages
from qexport.quantize import auto
from qexport.quantize.mix import Mix

from support.gpus import visible_here_and_in_a_gpu_stage

pytestmark = pytest.mark.slow

# The stages take the GPU's way, through pickles and fresh processes, and compute on the CPU.
WITHOUT_FORKS = """
import pathlib, sys
if "qexport.host.isolation" in " ".join(sys.orig_argv):
    from qexport.host import stages
    run, fresh, on_gpu = stages._on_device, stages.run_on_gpu, ("Quantize", "Measure quality")
    stages._on_device = lambda work, to, device: run(work, to, "cuda" if to.stage in on_gpu else device)
    stages.run_on_gpu = lambda work, to: pathlib.Path(__file__).with_name(to.stage).touch() or fresh(work, to)
"""


def device_bytes(manifest):
    return sum(manifest.files[name].bytes for name in ("model.pte", *manifest.runner.device_files(manifest.files)))


def test_a_budget_is_met_and_its_recipe_gives_the_same_file(bundle, checkpoint, tiny_options, tmp_path):
    export = partial(qexport.export, checkpoint, "SM8550", **tiny_options)
    budget = device_bytes(bundle.manifest) - 1
    chosen = export(max_size=budget, out=tmp_path / "chosen").manifest
    assert device_bytes(chosen) <= budget and "recipe.yaml" not in chosen.tokenizer_files
    assert f"{budget:,} bytes" in chosen.mix.aim and bundle.manifest.quality.kl < chosen.quality.kl < 0.01
    assert qexport.device.inspect(tmp_path / "chosen").recipe == chosen.recipe
    assert "| Layer | q_proj |" in (tmp_path / "chosen/README.md").read_text()

    again = export(recipe=tmp_path / "chosen/recipe.yaml", out=tmp_path / "again", verify=False).manifest
    assert again.files["model.pte"] == chosen.files["model.pte"] and again.mix is None

    events = []
    fast = export(recipe="auto", max_kl=0.01, mode="kv", out=tmp_path / "fast", listener=events.append).manifest
    assert Progress("Measure sensitivities", finished=True, cached=True) in events
    assert 0.003 < fast.quality.kl <= 0.01 and any(form.bits == 4 for form in fast.recipe.formats)


def test_a_miss_is_followed_by_a_tighter_aim_until_nothing_is_left():
    stages, aims = Stages(ignore), []
    stages.run = lambda name, work: work(None)

    def choose(aim):
        aims.append(aim)
        return Mix(None, max(aim, 0.01))

    def twice_the_prediction(mix):
        return mix.predicted_kl, 2 * mix.predicted_kl

    assert auto._settle(stages, choose, twice_the_prediction, 0.1, 0.9).predicted_kl == pytest.approx(0.045)
    aims.clear()
    assert auto._settle(stages, choose, twice_the_prediction, 0.01, 0.9).predicted_kl == 0.01 and len(aims) == 2


def test_a_file_that_follows_its_prediction_by_a_third_still_comes_to_fit():
    stages = Stages(ignore)
    stages.run = lambda name, work: work(None)

    def sizes(mix):
        return mix.recipe, 210_000 + mix.recipe / 3

    mix = auto._settle(stages, lambda aim: Mix(aim, 0), sizes, 297_600, 0.998)
    assert 290_000 < sizes(mix)[1] <= 297_600


def test_stages_in_fresh_processes_quantize_and_measure(checkpoint, tiny_options, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_FORKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    options = tiny_options | {"calib_tokens": 256, "recipe": "16a4w", "mode": "kv"}
    events = []
    made = qexport.export(checkpoint, "SM8550", out=tmp_path / "made", listener=events.append, **options)
    assert all((tmp_path / stage).exists() for stage in ("Quantize", "Measure quality"))
    assert Progress("Quantize", 2, 5) in events and made.manifest.verification

    monkeypatch.setenv("QEXPORT_CACHE", str(tmp_path / "another cache"))
    (tmp_path / "sitecustomize.py").unlink()
    forked = qexport.quantize_model(checkpoint, "SM8550", out=tmp_path / "forked", **options).manifest
    assert made.manifest.quality.kl == pytest.approx(forked.quality.kl, rel=1e-3)


def test_cuda_without_a_gpu_is_refused_before_any_work(checkpoint, tiny_options, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    events = []
    with pytest.raises(qexport.InputError, match="finds no GPU"):
        qexport.export(checkpoint, "SM8550", device="CUDA", out=tmp_path / "x", listener=events.append, **tiny_options)
    assert not any(isinstance(event, Progress) for event in events)


@pytest.mark.parametrize("users", [None, "", "2,3"])
def test_a_gpu_stage_sees_the_gpus_that_the_user_allowed(users, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if users is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", users)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    assert run_in_worker(visible_here_and_in_a_gpu_stage, ignore, None) == ("", users)
