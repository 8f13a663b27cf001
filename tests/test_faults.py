"""Signals, crashes and full disks leave no half bundle, no orphan and no poisoned cache."""

import contextlib
import resource
import signal
import subprocess
import sys

import psutil
import pytest

import qexport
from qexport.events import ignore
from qexport.host.stages import Stages
from qexport.quantize.preparation import prepare
from qexport.verify import float_check
from qexport.worker import emulation

from support.opening import opened, planned
from support.processes import flags, have_ended, heed_ctrl_c, wait_for


@pytest.fixture
def arguments(bundle, checkpoint, tiny_options, tmp_path):
    """An export whose quantization is cached, and whose compilation takes a while."""
    options = tiny_options | {"soc": "SM8650", "mode": "kv", "out": tmp_path / "out"}
    return [checkpoint, *map(str, flags(options)), "--no-verify"]


def compiling(process):
    """The worker and its fork, once the fork has loaded QNN."""
    assert process.poll() is None, process.stderr.read()
    children = process.children(recursive=True)
    with contextlib.suppress(psutil.Error):
        if len(children) > 1 and any("libQnnHtp" in region.path for region in children[1].memory_maps()):
            return children[:2]


@pytest.mark.slow
def test_an_export_survives_each_fault_and_then_finishes(cli, arguments, tmp_path):
    faults = [
        ("command", signal.SIGINT, 130, ""),
        ("command", signal.SIGTERM, 143, ""),
        ("command", signal.SIGKILL, -9, ""),
        ("compiler", signal.SIGSEGV, 1, '"Compile for SM8650" process crashed (Segmentation fault)'),
        ("compiler", signal.SIGKILL, 1, "lack of memory"),
    ]
    for victim, number, code, message in faults:
        process = psutil.Popen(
            [sys.executable, "-m", "qexport", *arguments],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=heed_ctrl_c,
        )
        children = wait_for(lambda process=process: compiling(process))
        (process if victim == "command" else children[1]).send_signal(number)
        errors = process.communicate()[1]
        assert (process.returncode, message in errors, "Traceback" in errors) == (code, True, False), errors
        wait_for(lambda children=children: have_ended(children))
        assert not list(tmp_path.iterdir())

    # A limit on the size of files fails a write in the middle, as a full disk does.
    full = cli(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert (full.returncode, "disk is full" in full.stderr) == (1, True), full.stderr
    assert not list(tmp_path.iterdir())
    assert cli(*arguments).returncode == 0
    assert emulation.verify(qexport.Bundle.open(tmp_path / "out"), print).runs[0].file == "model.pte"


class KilledError(Exception):
    pass


@pytest.mark.slow
def test_a_kill_while_compiling_loses_no_finished_shard(bundle, checkpoint, tiny_options, tmp_path):
    options, stage, events = tiny_options | {"mode": "kv", "shards": 2, "verify": False}, "Compile for SM8750", []

    def kill_after_one_shard(event):
        if getattr(event, "stage", "") == stage and event.total - event.done == 2:  # a shard and linking are left
            raise KilledError

    with pytest.raises(KilledError):
        qexport.export(checkpoint, "SM8750", out=tmp_path / "out", listener=kill_after_one_shard, **options)
    again = qexport.export(checkpoint, "SM8750", out=tmp_path / "out", listener=events.append, **options)
    assert {event.total for event in events if getattr(event, "stage", "") == stage} == {0, 2}
    assert again.verify().runs[0].layers == 2


def test_only_a_float_check_that_passed_is_skipped_the_next_time(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_CACHE", str(tmp_path))
    stages, loaded = Stages(ignore, forks=False), opened(checkpoint)
    rotation = prepare(stages, planned(checkpoint), loaded)
    monkeypatch.setattr(float_check, "TOLERANCE", -1)
    assert prepare(stages, planned(checkpoint), loaded) == rotation and rotation.is_file()
    for _ in range(2):
        with pytest.raises(qexport.GateError, match="differs from the original"):
            prepare(stages, planned(checkpoint, recipe="16a8w"), loaded)
