"""Forks side by side."""

import os
import signal
import time

import psutil
import pytest

from qexport.errors import QexportError
from qexport.events import ignore
from qexport.host.stages import Done, Stages
from qexport.host.tasks import Task, needed_for, next_task, run_tasks

from support.processes import wait_for


def task(work=None, **settings):
    return Task(stage="Test", work=work or time.time, **settings)


def test_two_tasks_run_at_once_and_a_third_after_them(tmp_path):
    def meet(own, other):
        (tmp_path / own).touch()
        wait_for((tmp_path / other).exists)
        (tmp_path / f"{own} done").touch()

    pair = [task(lambda: meet("a", "b")), task(lambda: meet("b", "a"))]
    last = task(lambda: (tmp_path / "seen").write_text(str(len(list(tmp_path.iterdir())))), after=pair)
    list(run_tasks(needed_for([last]), cores=3, memory=0))
    assert (tmp_path / "seen").read_text() == "4"


def test_a_task_starts_only_with_a_core_and_its_memory():
    running, large, small, filler = task(memory=6), task(memory=5), task(memory=4), task(memory=1, fills_gaps=True)
    assert next_task([large, small], [running], 2, 10) is small
    assert next_task([large], [running], 2, 10) is None
    assert next_task([small, filler], [running], 1, 10) is filler
    assert next_task([small], [filler], 1, 10) is small
    assert next_task([large], [], 2, 1) is large  # it fits nowhere, and runs alone


def test_a_task_stays_behind_another_only_if_that_is_to_run():
    first = task()
    second = task(behind=[first])
    assert next_task([second, first], [], 4, 0) is first
    assert next_task([second], [first], 4, 0) is None
    assert next_task(needed_for([second]), [], 4, 0) is second


def test_what_only_finished_tasks_wait_for_is_not_run():
    first, shared = task(), task()
    goals = [task(after=[first, shared], done=True), task(after=[shared])]
    assert needed_for(goals) == [shared, goals[1]]


def test_a_crash_ends_the_others():
    before = psutil.Process().children()
    tasks = [task(lambda: time.sleep(600)), task(lambda: os.kill(os.getpid(), signal.SIGKILL))]
    with pytest.raises(QexportError, match="lack of memory"):
        list(run_tasks(tasks, cores=2, memory=0))
    assert psutil.Process().children() == before


def test_a_scratch_result_leaves_the_disk_with_its_last_reader_and_outlasts_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("QEXPORT_CACHE", str(tmp_path))
    stages, ran = Stages(ignore, forks=False), []

    def step(name, *after, scratch=False):
        def work(advance):
            ran.append((name, sorted(file.parent.parent.name for file in tmp_path.glob("stages/*/*/result.json"))))
            if len(ran) == 4:
                raise InterruptedError
            return Done()

        return stages.pending("Test", stages.entry(name), Done, work, after=after, scratch=scratch)

    def goals():
        twin = step("twin", step("shard", scratch=True), scratch=True)
        return [step("check", twin), step("tie", twin), step("report")]

    with pytest.raises(InterruptedError):
        stages.finish(goals())
    stages.finish(goals())
    assert ran == [
        ("shard", []),
        ("twin", ["shard"]),
        ("check", ["twin"]),
        ("tie", ["check", "twin"]),
        ("tie", ["check", "twin"]),
        ("report", ["check", "tie"]),
    ]
