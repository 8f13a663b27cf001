"""The way that macOS and Windows take, as far as Linux can show it."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import qexport
from qexport.bundle.manifest import QUANTIZED
from qexport.events import ignore
from qexport.host import isolation, redaction

from support import other_system, workers
from support.processes import flags, have_ended, wait_for

CALLER = """
import sys
from qexport.host.isolation import run_in_worker
from support.workers import start_a_child_and_wait

def listener(processes):
    print(processes, flush=True)
    sys.exit(sys.stdin.readline())

run_in_worker(start_a_child_and_wait, listener, None)
"""


def test_without_forks_the_integers_and_the_quality_are_the_same(cli, checkpoint, tiny_options, tmp_path):
    options = {name: value for name, value in tiny_options.items() if name != "prefill"}
    usual = qexport.quantize_model(checkpoint, "SM8550", out=tmp_path / "usual", **options)
    arguments = "quantize", checkpoint, "--soc", "SM8550", "--out", tmp_path / "other", *flags(options)
    result = cli(*arguments, env=other_system.environment(tmp_path))
    assert result.returncode == 0, result.stderr
    (log,) = (tmp_path / "cache/logs").iterdir()
    assert other_system.NOTICE in log.read_text()
    other = qexport.Quantized.open(tmp_path / "other")
    torch.testing.assert_close(load_file(other.path / QUANTIZED), load_file(usual.path / QUANTIZED), atol=0, rtol=0)
    assert other.manifest.quality == usual.manifest.quality is not None


@pytest.mark.parametrize("killed", [False, True])
def test_without_process_groups_a_worker_ends_with_its_caller(tmp_path, killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CALLER], env=other_system.environment(tmp_path), **pipes) as caller:
        worker, child = map(psutil.Process, json.loads(caller.stdout.readline()))
        if killed:
            caller.kill()
    wait_for(lambda: have_ended([worker] if killed else [worker, child]))
    if killed:
        child.kill()


def test_what_a_worker_prints_or_reads_is_no_message(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('at the start\\nand more', end='', flush=True)")
    for folder in (tmp_path, Path(__file__).parents[1]):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    assert isolation.run_in_worker(workers.print_and_read, ignore, tmp_path / "log") == b""
    assert (tmp_path / "log").read_text() == "from a native library\n"


def test_a_host_without_torch_is_told_where_there_is_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(qexport.QexportError, match=r"needs PyTorch.*Apple silicon"), isolation.importing_libraries():
        pass


@pytest.mark.parametrize(
    "folders", ["C:\\Users\\ann\\", "c:/Users/ann/", "C:\\\\Users\\\\ann\\\\", "\\\\server\\ann\\", "\\\\?\\C:\\ann\\"]
)
def test_a_windows_path_keeps_its_last_name(monkeypatch, folders):
    for name, pattern in zip(("PATH_START", "FOLDER"), redaction.WINDOWS_PATHS, strict=True):
        monkeypatch.setattr(redaction, name, pattern)
    text = "Cannot read '{}a.txt' or \x1b[1m{}b.txt, unlike owner/name, hf:a/b, </s> and https://a.b/c/d."
    assert redaction.without_folders(text.replace("{}", folders)) == text.replace("{}", "")
