"""Runs each stage in forks of the worker, or takes its result from the cache."""

import collections
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from qexport.events import Listener, Progress, Reporter, stage
from qexport.files.schema import Record
from qexport.host.cache import RESULT, Entry, Model, digest
from qexport.host.cores import cores
from qexport.host.gpu import run_on_gpu
from qexport.host.isolation import release_memory, run_in_fork
from qexport.host.memory import free_memory
from qexport.host.system import IS_LINUX
from qexport.host.tasks import Task, needed_for, run_in_turn, run_tasks
from qexport.host.threads import threads_per_op
from qexport.host.versions import code_identity

Result = TypeVar("Result")


class Done(Record):
    """The result of a task that only leaves a file, or passes a check."""


@dataclass(eq=False, kw_only=True)
class Pending(Task, Generic[Model]):
    entry: Entry
    model: type[Model]
    scratch: bool = False  # kept only until what is made of it is in the cache, so that a kill loses none

    def result(self) -> Model:
        result = self.entry.read(RESULT, self.model)
        assert result is not None, "only after `Stages.finish`"
        return result


class Stages:
    def __init__(self, listener: Listener, memory: int = 0, forks: bool = IS_LINUX) -> None:
        """`memory` is what tasks may take side by side. A process that computes with torch has no `forks`."""
        self.listener, self.memory, self.forks = listener, memory, forks
        self.warnings: list[str] = []
        self.seconds: dict[str, float] = {}
        self.entries: list[Entry] = []

    def entry(self, kind: str, *inputs: Any) -> Entry:
        self.entries.append(Entry(kind, digest(code_identity(), inputs)))
        return self.entries[-1]

    def run(self, name: str, work: Callable[[Reporter], Result], device: str = "cpu") -> Result:
        began = time.monotonic()
        with stage(self.listener, name) as advance:
            result = self.aside(f'"{name}"', lambda: _on_device(work, advance, device))
        self._took(name, began)
        return result

    def aside(self, what: str, work: Callable[[], Result]) -> Result:
        """For work that is too short to show as a stage."""
        return run_in_fork(what, work) if self.forks else work()

    def result_of(self, pending: Pending[Model]) -> Model:
        self.finish([pending])
        return pending.result()

    def pending(
        self,
        name: str,
        entry: Entry,
        model: type[Model],
        work: Callable[[Reporter], Model],
        needs: str | None = None,
        device: str = "cpu",
        **scheduling: Any,
    ) -> Pending[Model]:
        """A part of a stage, for `finish`. Its result counts only together with the file that it `needs`."""

        def is_cached() -> bool:
            return entry.has(RESULT) and (needs is None or entry.has(needs))

        def store() -> None:
            with entry.lock:  # another export may be at it
                if not is_cached():
                    entry.write(RESULT, _on_device(work, Reporter(self.listener, name), device))

        return Pending(stage=name, work=store, entry=entry, model=model, done=is_cached(), **scheduling)

    def finish(self, goals: Sequence[Task]) -> None:
        """Do what these need. Where not all fit at once, earlier ones go first."""
        tasks, began = needed_for(goals), dict[str, float]()
        totals = collections.Counter(task.stage for task in tasks)
        for name in dict.fromkeys(goal.stage for goal in goals if goal.stage not in totals):
            self.listener(Progress(name, finished=True, cached=True))
        scratch = _without_spent(_scratch_of(goals), tasks)
        for task in run_tasks(tasks, cores(), min(self.memory, free_memory())) if self.forks else run_in_turn(tasks):
            scratch = _without_spent(scratch, tasks)
            name, done = task.stage, sum(other.done for other in tasks if other.stage == task.stage)
            if name not in began:
                began[name] = time.monotonic()
                self.listener(Progress(name))
            elif done == totals[name]:
                self._took(name, began[name])
                self.listener(Progress(name, finished=True))
            elif task.done:
                self.listener(Progress(name, done, totals[name], uneven=True))

    def _took(self, name: str, began: float) -> None:
        self.seconds[name] = round(self.seconds.get(name, 0) + time.monotonic() - began, 1)


def _scratch_of(goals: Sequence[Task]) -> set[Pending[Any]]:
    earlier = {task for goal in goals for task in goal.after}
    own = {task for task in earlier if isinstance(task, Pending) and task.scratch}
    return own | _scratch_of([*earlier]) if earlier else own


def _without_spent(scratch: set[Pending[Any]], tasks: list[Task]) -> set[Pending[Any]]:
    """Removes those from the disk that no unfinished task reads."""
    spent = scratch.difference(*(task.after for task in tasks if not task.done))
    for task in spent:
        with task.entry.lock:
            task.entry.remove()
    return scratch - spent


def _on_device(work: Callable[[Reporter], Result], reporter: Reporter, device: str) -> Result:
    if device != "cpu":
        return run_on_gpu(work, reporter)
    if not IS_LINUX:
        release_memory()  # an earlier stage's models, which no fork's end has given back
    with threads_per_op(1):  # a stage uses more cores through `in_threads`, or leaves them to other tasks
        return work(reporter)
