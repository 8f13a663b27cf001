"""Runs forks side by side, as far as the cores and the memory allow."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait

import psutil

from qexport.host.isolation import Fork

LOW_PRIORITY = 10


@dataclass(eq=False, kw_only=True)
class Task:
    stage: str
    work: Callable[[], object]  # it leaves its result in the cache
    memory: int = 0
    after: Sequence["Task"] = ()
    behind: Sequence["Task"] = ()  # it reads nothing of theirs, but lets them finish if they are to run
    fills_gaps: bool = False  # it has threads of its own, which take whatever time the others leave
    done: bool = False


def needed_for(goals: Sequence[Task]) -> list[Task]:
    """What is left to do, each after what it waits for."""
    return list(dict.fromkeys(task for goal in goals if not goal.done for task in (*needed_for(goal.after), goal)))


def run_tasks(tasks: list[Task], cores: int, memory: int) -> Iterator[Task]:
    """Yield each task as it starts, and again once it is done. The first that fails ends them all."""
    waiting, running = list(tasks), dict[Fork, Task]()
    try:
        while waiting or running:
            while task := next_task(waiting, list(running.values()), cores, memory):
                waiting.remove(task)
                yield task
                running[Fork(f'"{task.stage}"', partial(_work, task))] = task
            ended = wait([fork.fileno() for fork in running])
            for fork in [fork for fork in running if fork.fileno() in ended]:
                task = running.pop(fork)
                fork.result()
                task.done = True
                yield task
    finally:
        for fork in running:
            fork.end()


def run_in_turn(tasks: list[Task]) -> Iterator[Task]:
    """As `run_tasks`, but one after another in this process."""
    for task in tasks:
        yield task
        task.work()
        task.done = True
        yield task


def next_task(waiting: list[Task], running: list[Task], cores: int, memory: int) -> Task | None:
    """The first that is ready and fits beside the running ones. One that fits nowhere runs alone."""
    free, busy = memory - sum(task.memory for task in running), sum(not task.fills_gaps for task in running)
    unfinished = {*waiting, *running}
    ready = (task for task in waiting if unfinished.isdisjoint([*task.after, *task.behind]))
    return next(
        (task for task in ready if not running or (task.memory <= free and busy < cores + task.fills_gaps)), None
    )


def _work(task: Task) -> None:
    """The export's log gets what it took."""
    import resource  # Windows lacks it, as it does forks

    if task.fills_gaps:
        os.nice(LOW_PRIORITY)
    began, before = time.monotonic(), psutil.Process().memory_info().rss
    task.work()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(f"{task.stage}: {time.monotonic() - began:.0f} s, {grown / 1e9:.2f} GB of {task.memory / 1e9:.2f} planned")
