"""Several chips in one command."""

import json
import shutil
from pathlib import Path

import pytest

import qexport
from qexport import api

from support.inprocess import run

STORED = Path(__file__).parents[1] / "fixtures/bundle-format-1"


@pytest.mark.parametrize("socs", [["SM8450,SM8650"], ["sm8450", "SM8650"], ["SM8450, SM8650", "sm8450"]])
def test_a_dry_run_plans_each_chip_once(capsys, checkpoint, tmp_path, socs):
    arguments = checkpoint, *(f"--soc={soc}" for soc in socs), "--out", tmp_path / "out", "--dry-run"
    plans = json.loads(run(capsys, *arguments, "--json").out)["plans"]
    assert [(soc, plan["recipe"], plan["out"]) for soc, plan in plans.items()] == [
        ("SM8450", "16a8w", "SM8450"),
        ("SM8650", "16a4w_block", "SM8650"),
    ]
    text = run(capsys, *arguments).words
    assert "Bundle SM8450" in text and "Bundle SM8650" in text and not (tmp_path / "out").exists()


def test_without_out_each_bundle_is_named_as_a_single_one(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plans = json.loads(run(capsys, "compile", STORED, "--soc=SM8650,SM8750", "--dry-run", "--json").out)["plans"]
    assert [plan["out"] for plan in plans.values()] == [f"tiny-{soc}-16a4w_block-hybrid" for soc in plans]


def test_the_mistakes_of_all_chips_are_refused_before_any_work(capsys, checkpoint, tmp_path):
    (tmp_path / "SM8750").write_text("mine")
    flags = "--soc=SM8550,SM8350,SM9999,SM8750", "--recipe=16a4w_block", "--out", tmp_path
    result = run(capsys, checkpoint, *flags)
    assert result.code == 2 and [path.name for path in tmp_path.iterdir()] == ["SM8750"]
    for text in ("SM8350: SM8350 (HTP V68) cannot run", "SM9999: The SoC 'SM9999'", "SM8750: The output"):
        assert text in result.words
    assert run(capsys, checkpoint, "--soc=SM8550,SM8650", "--context=1").words.count("context is '1'") == 1


def test_what_several_chips_cannot_do(capsys, checkpoint, tmp_path):
    result = run(capsys, "quantize", checkpoint, "--soc=SM8550,SM8650")
    assert result.code == 2 and "quantize writes one model" in result.words
    stored = shutil.copytree(STORED, tmp_path / "stored")
    for socs, out, message in [("SM8550,SM8650", stored, "do not nest"), ([], None, "empty"), ("SM8550", "", "empty")]:
        with pytest.raises(qexport.InputError, match=message):
            qexport.compile_for_chips(stored, socs, out=out, force=True)


def test_a_chip_that_fails_stops_no_other_and_gives_the_exit_code(capsys, tmp_path, monkeypatch):
    ran = []

    def run_plan(plan, listener):
        ran.append(plan.soc)
        if plan.soc == "SM8650":
            raise qexport.GateError("Too far.", figures={"kl": 2})
        return qexport.Bundle.open(STORED)

    monkeypatch.setattr(api, "run_plan", run_plan)
    source = shutil.copytree(STORED, tmp_path / "SM8550")
    result = run(capsys, "compile", source, "--soc=SM8550,SM8650,SM8750", "--out", tmp_path, "--force", "--json")
    assert ran == ["SM8650", "SM8750", "SM8550"]  # the folder that all are compiled from is replaced last
    document = json.loads(result.out)
    assert (result.code, document["error"]["kind"], document["error"]["figures"]) == (3, "gate", {"kl": 2})
    assert document["bundles"].keys() == {"SM8550", "SM8750"} and "SM8650: Too far." in result.err
    with pytest.raises(qexport.GateError, match=r"1 of 2 chips failed\.\nSM8650: Too far\.\nFinished: SM8750"):
        qexport.compile_for_chips(source, ["SM8650", "SM8750"], out=tmp_path)


@pytest.mark.slow
def test_chips_with_one_recipe_quantize_once(checkpoint, tiny_options, tmp_path):
    quantizations = []

    def listen(soc, event):
        if isinstance(event, qexport.Progress) and event.stage == "Quantize" and event.finished:
            quantizations.append((soc, event.cached))

    text = tmp_path / "own.txt"  # so that no other test has filled the cache
    text.write_text("For two chips. " + Path(tiny_options["calib"]).read_text(encoding="utf-8"), encoding="utf-8")
    options = tiny_options | {"calib": text, "mode": "kv", "verify": False, "out": tmp_path / "out"}
    bundles = qexport.export_for_chips(checkpoint, ["SM8550", "SM8650"], listener=listen, **options)
    assert quantizations == [("SM8550", False), ("SM8650", True)]
    for soc in ("SM8550", "SM8650"):
        assert bundles[soc] == qexport.Bundle.open(tmp_path / "out" / soc)
        assert bundles[soc].manifest.settings.soc == soc
