"""A host with a GPU, and the rule that only the worker's forks compute."""

import json
import os
from pathlib import Path

import pytest
import torch

from qexport.events import ignore
from qexport.host.forking import only_forks_compute
from qexport.host.isolation import run_in_fork, run_in_worker

from support.gpus import finds_triton

# What torch does where there is a GPU, unless CUDA_VISIBLE_DEVICES hides it: it is available, and once a process
# has asked, its forks cannot start CUDA.
PRETEND_GPU = """
import os, sys
if "qexport" in " ".join(sys.orig_argv[:4]) and "-c" in sys.orig_argv:
    import torch
    first = os.getpid()
    torch.cuda.is_available = lambda: os.getpid() != first and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    torch.cuda._is_in_bad_fork = lambda: os.getpid() != first
"""


@pytest.mark.slow
def test_doctor_exports_on_a_host_with_a_gpu(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PRETEND_GPU)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = {name: value for name, value in os.environ.items() if name != "QNN_SDK_ROOT"}
    result = cli("doctor", "--json", env=environment | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "0"})
    status = {check["name"]: check["status"] for check in json.loads(result.stdout)}
    assert result.returncode == 0, result.stdout
    assert list(status) == ["Platform", "Packages", "QNN libraries", "Compiler", "Memory", "Disk", "adb"]
    assert status["Packages"] == status["QNN libraries"] == status["Compiler"] == "ok"


def test_the_worker_may_not_compute_and_its_forks_may(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with only_forks_compute():
        assert run_in_fork("sum", lambda: int(torch.ones(3).sum())) == 3
        with pytest.raises(RuntimeError, match="Only its forks may compute"):
            torch.ones(3)
    assert torch.ones(3).sum() == 3


def test_a_worker_that_sees_a_gpu_does_not_fork(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match="can see a GPU"), only_forks_compute():
        pass


@pytest.mark.parametrize("with_gpus", [False, True])
def test_only_a_gpu_stage_finds_the_compiler_of_gpu_kernels(with_gpus, monkeypatch, tmp_path):
    (tmp_path / "triton.py").touch()
    for folder in (tmp_path, Path(__file__).parents[1]):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    assert run_in_worker(finds_triton, ignore, None, with_gpus=with_gpus) == with_gpus
