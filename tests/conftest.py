import gc
import os
import subprocess
import sys

import pytest
from hypothesis import settings

from support.phone import Phone

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Tiny tensors gain nothing from threads, and the test processes share two cores.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """As in qexport's worker: each compilation collects garbage, which takes a second among the libraries' objects."""
    gc.freeze()


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """One folder for all test processes."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def offline_with_common_cache(common_folder):
    """No test reaches the network, and all share a stage cache, so each template is traced once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QEXPORT_CACHE", str(common_folder / "cache"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_DATASETS_CACHE", str(common_folder / "datasets"))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from support.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("checkpoints") / "tiny [modèle]")


@pytest.fixture(scope="session")
def tiny_options(tmp_path_factory):
    """Export options that suit the tiny checkpoint."""
    from support.checkpoints import prose

    text = tmp_path_factory.mktemp("texts") / "prose.txt"
    text.write_text(prose(), encoding="utf-8")
    return {"context": 64, "prefill": 16, "calib": str(text), "calib_tokens": 512, "eval_tokens": 128}


@pytest.fixture(scope="session")
def bundle(checkpoint, tiny_options, tmp_path_factory, offline_with_common_cache):
    """A verified hybrid bundle for SM8550. Copy it before changing it."""
    import qexport

    return qexport.export(checkpoint, "SM8550", out=tmp_path_factory.mktemp("bundles") / "tiny", **tiny_options)


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in a process of its own."""

    def run(*arguments, timeout=600, **settings):
        command = [sys.executable, "-m", "qexport", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **settings)

    return run


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    from qexport.tokenizer.tokenizer import Tokenizer

    return Tokenizer(checkpoint)


@pytest.fixture
def phone(tmp_path, monkeypatch):
    phone = Phone(tmp_path)
    monkeypatch.setenv("PATH", f"{phone.host_bin}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    return phone
