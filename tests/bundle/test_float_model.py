import shutil
from pathlib import Path

import pytest

import qexport
from qexport.bundle.float_model import find_float_model, remember_float_model
from qexport.bundle.manifest import read_manifest
from qexport.host.pruning import prune_cache

FIXTURE = Path(__file__).parents[1] / "fixtures/bundle-format-1"


def test_only_the_exporting_machine_knows_where_the_float_model_is(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_CACHE", str(tmp_path / "cache"))
    copies = [shutil.copytree(checkpoint, tmp_path / name / "tuned") for name in "ab"]
    plans = [qexport.plan_export(copy, "SM8550") for copy in copies]
    identity = plans[0].weights_identity()
    record = read_manifest(FIXTURE).model.model_copy(update={"location": "tuned", "weights_identity": identity})
    monkeypatch.chdir(tmp_path / "a")
    with pytest.raises(qexport.InputError, match=r"model is tuned.*--model"):
        find_float_model(record, None, None)
    assert find_float_model(record, copies[1], None).location == str(copies[1])

    for plan in plans:
        remember_float_model(plan, identity)
    prune_cache()
    for moved, left in (copies, reversed(copies)):
        moved.rename(tmp_path / "away")
        assert find_float_model(record, None, None).location == str(left)
        (tmp_path / "away").rename(moved)
