"""The tutorial's own commands. On the real model: `pytest tests/test_tutorial.py -m by_hand -n 0 -s`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from support.phone import Phone

ROOT = Path(__file__).parent.parent
INSTALLATION, _, STEPS = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8").partition("\n## 1. ")
NEW_TOKEN = "<|handoff|>"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", STEPS, re.DOTALL)


def follow_tutorial(model, folder, environment):
    """Runs every step, checks what holds for any model, and returns the answer of `generate`."""
    here, phone = shutil.copytree(ROOT / "examples", folder / "help-desk"), Phone(folder)
    phone.set_chip("SM7550", "QTI")
    path = os.pathsep.join([str(phone.host_bin), str(Path(sys.executable).parent), environment["PATH"]])
    names = {"PATH": path, "MODEL": str(model), "RUNNER": str(phone.runner), "QNN_LIBS": str(phone.sdk)}
    (workflow,) = map(yaml.safe_load, blocks("yaml"))
    ci = [step["run"] for step in workflow["jobs"]["export"]["steps"] if step.get("run", "").startswith("qexport")]

    printed = ""
    for script in [*blocks("sh"), *ci]:
        result = subprocess.run(
            ["bash", "-eu", "-c", script], cwd=here, env=environment | names, stdout=subprocess.PIPE, text=True
        )
        print(result.stdout)
        assert result.returncode == 0, script
        printed += result.stdout

    jobs = json.loads((here / "result.json").read_text())["jobs"]
    assert [(job["name"], job["status"]) for job in jobs] == [
        (name, "up_to_date") for name in ("flagship", "mid-range", "older")
    ]
    for job in jobs:
        assert job["quality"]["text"] == "the assistant's turns in support-test.jsonl"
        assert job["quality"]["answers"] and "my money" not in json.dumps(job)
    assert len(AutoTokenizer.from_pretrained(here / "bundles/older").encode(NEW_TOKEN, add_special_tokens=False)) == 1
    assert phone.files["model.pte"].read_bytes() == (here / "bundles/mid-range/model.pte").read_bytes()
    index = json.loads((here / "release/index.json").read_bytes())
    published = {file["name"]: here / "release" / file["path"] for file in index["chips"]["SM7550"]["files"]}
    assert published["model.pte"].read_bytes() == phone.files["model.pte"].read_bytes()
    assert "help desk" in published["app/qexport.json"].read_text(encoding="utf-8")
    return json.JSONDecoder().raw_decode(printed, printed.index('{\n  "text"'))[0]


@pytest.mark.slow
def test_the_tutorial_runs_on_a_tiny_model(checkpoint, tmp_path):
    answer = follow_tutorial(checkpoint, tmp_path, os.environ | {"MAX_PERPLEXITY": "10000"})
    assert "help desk.<|im_end|>" in AutoTokenizer.from_pretrained(checkpoint).decode(answer["prompt_ids"])


@pytest.mark.by_hand
def test_the_tutorial_runs_on_its_own_model(tmp_path):
    online = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "OMP_NUM_THREADS")}
    online |= dict(re.findall(r"([A-Z_]+)=(\S+)", INSTALLATION))
    answer = follow_tutorial(online["MODEL"], tmp_path, online)
    assert answer["text"].startswith(NEW_TOKEN) and answer["stop_reason"] == "stop_token"
