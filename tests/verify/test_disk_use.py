"""What verifying keeps on the disk, in whatever order its tasks end."""

import random
import uuid

import pytest

from qexport.host.tasks import needed_for, next_task

from support.pipeline import compiler_for, make_target, tiny

pytestmark = pytest.mark.xdist_group("lowering")


def tasks_of_verifying(monkeypatch):
    def stop(goals):
        raise InterruptedError(needed_for(goals))

    compiler = compiler_for(tiny(), make_target(tiny(), weight_sharing=True, emulator=False))
    monkeypatch.setattr(compiler.stages, "finish", stop)
    with pytest.raises(InterruptedError) as stopped:
        compiler.verify(compiler.program(uuid.uuid4().hex), [1])
    return stopped.value.args[0]


def most_files_at_once(tasks, seed):
    """On any number of cores. Each file has one shard, which is as large as the file."""
    waiting, running, most, chance = list(tasks), [], 0, random.Random(seed)
    while waiting or running:
        while task := next_task(waiting, running, len(tasks), 10**15):
            waiting.remove(task)
            running.append(task)
        in_use = {*running, *(earlier for task in waiting + running for earlier in task.after)}
        files = [task for task in tasks if task.entry.kind in ("shard", "twin", "compiled") and task not in waiting]
        most = max(most, sum(task in in_use or not task.scratch for task in files))
        running.remove(chance.choice(running))
    return most


def test_a_file_and_its_two_twins_never_take_more_than_three_times_the_file(monkeypatch):
    tasks = tasks_of_verifying(monkeypatch)
    assert max(most_files_at_once(tasks, seed) for seed in range(200)) == 3
    for task in tasks:
        task.behind = ()
    assert max(most_files_at_once(tasks, seed) for seed in range(200)) == 6
