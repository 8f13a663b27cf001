"""The README's export, on the real checkpoint. Run it with `pytest -m real_model -n 0`."""

import json
import os

import pytest


@pytest.mark.real_model
def test_smollm2_exports_verified_and_answers(cli, tmp_path):
    online = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "OMP_NUM_THREADS")}
    flags = ["--soc", "SM8550", "--mode", "hybrid", "--out", tmp_path / "bundle", "--json"]
    result = cli("smollm2_135m", *flags, env=online, timeout=3600)
    assert result.returncode == 0, result.stderr
    manifest = json.loads(result.stdout)
    assert manifest["files"]["model.pte"]["bytes"] <= 160e6 and manifest["compilation"]["qnn_ops"] <= 19_402
    assert [(run["file"], run["layers"]) for run in manifest["verification"]["runs"]] == [("twin", 30)]
    assert manifest["quality"]["kl"] <= 0.06
    assert "Paris" in manifest["quality"]["answers"][0]["quantized_answer"]
