"""lm-eval's tasks, by name or from a user's task file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from yaml import YAMLError

from qexport.data.sources import data_set_errors
from qexport.errors import InputError
from qexport.files.textfile import read_text
from qexport.files.yamlfile import MAX_CHARACTERS


def load_tasks(names: list[str]) -> dict[str, Any]:
    """The tasks with their data. A group's name stands for all its tasks, and an absolute path for a task file."""
    tasks: dict[str, Any] = {}
    if known := [name for name in names if not Path(name).is_absolute()]:
        tasks |= _named_tasks(known)
    for name in names:
        if name not in known:
            tasks |= _file_tasks(Path(name))
    return tasks


def _named_tasks(names: list[str]) -> dict[str, Any]:
    import lm_eval.tasks

    # Indexing all of lm-eval's thousands of tasks is slow, and most lie in a folder of their own name.
    folders = [Path(lm_eval.tasks.__file__).parent / name for name in names if name.isidentifier()]
    manager = lm_eval.tasks.TaskManager(
        include_path=[path for path in folders if path.is_dir()], include_defaults=False
    )
    if not set(names) <= set(manager.all_tasks):
        manager = lm_eval.tasks.TaskManager()
    for name in names:
        if name not in manager.all_tasks:
            raise InputError(f"{name!r} is neither a file nor an lm-eval task. `lm-eval ls tasks` lists the tasks.")
    with data_set_errors(", ".join(names)):
        return dict(manager.load(names)["tasks"])


def _file_tasks(file: Path) -> dict[str, Any]:
    import httpx2
    from lm_eval.tasks import TaskManager

    is_group = re.search(r"^group\s*:", read_text(file, "task file", MAX_CHARACTERS), re.MULTILINE)
    # A group's members are lm-eval's own, or lie beside it.
    manager = TaskManager(include_path=file.parent) if is_group else TaskManager(include_defaults=False)
    with data_set_errors(file.name), _private_files():
        try:
            return dict(manager.load([str(file)])["tasks"])
        except (ConnectionError, TimeoutError, httpx2.HTTPError, RuntimeError):
            raise
        except Exception as error:  # lm-eval checks a task by using it, with errors of many types
            about_the_task = isinstance(error, OSError | TypeError | TemplateError | YAMLError)  # others may quote data
            reason = f": {' '.join(str(error).split())[:300]}" if about_the_task else ""
            raise InputError(
                f"lm-eval cannot load the task file {file} ({type(error).__name__}{reason}). Check its `task`, "
                "the columns that it names, and its data files, whose paths start at the current folder."
            ) from None


@contextmanager
def _private_files() -> Iterator[None]:
    """`datasets` copies a task's data files into its own cache."""
    previous = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(previous)


def task_text(name: str, characters: int) -> str:
    """The start of a task's train split, or of its few-shot examples if it has none: questions with their answers."""
    parts, size = [], 0
    for task in load_tasks([name]).values():
        for document in task.training_docs() if task.has_training_docs() else task.fewshot_docs():
            question, answer = task.doc_to_text(document), task.doc_to_target(document)
            if isinstance(answer, int) and task.config.doc_to_choice is not None:
                answer = task.doc_to_choice(document)[answer]
            parts.append(" ".join(part for part in (question, answer) if isinstance(part, str)).strip())
            size += len(parts[-1])
            if size >= characters:
                return "\n\n".join(parts)
    return "\n\n".join(parts)
