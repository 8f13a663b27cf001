"""What `export` and `inspect` print besides their results."""

import json
import shutil
from pathlib import Path

import pytest

from qexport import plan_export

from support.checkpoints import prose
from support.inprocess import run

BUNDLE = Path(__file__).parents[1] / "fixtures/bundle-format-1"
MARKER = "zq7secret"


@pytest.fixture
def private(checkpoint, tmp_path):
    """Options whose paths all lie in a folder with the marker in its name."""
    folder = tmp_path / f"{MARKER} {MARKER}"
    shutil.copytree(checkpoint, folder / "model")
    (folder / "train.txt").write_text(prose() * 4)
    (folder / "test.txt").write_text(prose()[::-1] * 4)
    (folder / "mine.yaml").write_text("weights: {bits: 4, block: 64}")
    names = {"model": "model", "calib": "train.txt", "eval_text": "test.txt", "recipe": "mine.yaml", "out": "bundle"}
    return {key: folder / name for key, name in names.items()} | {"soc": "SM8450", "context": 64, "calib_tokens": 64}


def arguments(options):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if key != "model"]
    return [options["model"], *flags]


def test_a_dry_run_names_no_folder(capsys, private):
    text, document = (run(capsys, *arguments(private), "--dry-run", *more) for more in ([], ["--json"]))
    assert (text.code, document.code) == (0, 0) and "train.txt" in text.out
    assert MARKER not in "".join((text.words + document.words).split())
    shown = json.loads(document.out)
    assert [shown[key] for key in ("model", "calib_file", "eval_text", "out")] == [
        "model",
        "train.txt",
        "test.txt",
        "bundle",
    ]
    assert plan_export(**private).out == str(private["out"])


def test_an_export_prints_its_notes_before_any_work(capsys, private):
    private["out"].mkdir()
    (private["out"] / "keep.txt").touch()
    result, notes = run(capsys, *arguments(private)), plan_export(**private).notes
    assert (result.code, result.out) == (2, "") and notes
    assert result.err.splitlines()[: len(notes)] == [f"Note: {note}" for note in notes]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_inspect_names_no_folder(capsys, tmp_path, flags):
    folder = shutil.copytree(BUNDLE, tmp_path / MARKER / "bundle")
    result = run(capsys, "inspect", folder, *flags)
    assert result.code == 0 and "model.pte" in result.out and MARKER not in "".join(result.words.split())
