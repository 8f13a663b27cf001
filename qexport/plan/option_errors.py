"""Checks that go on after a mistake, and that name the option at fault."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from qexport.errors import InputError
from qexport.plan.options import ExportOptions

Result = TypeVar("Result")


class Checks:
    """A single export stops at its first mistake. A batch file's are reported together."""

    def __init__(self, stop_at_first: bool) -> None:
        self._stop_at_first = stop_at_first
        self.mistakes: list[InputError] = []

    def run(self, key: str, check: Callable[..., Result], *arguments: Any) -> Result | None:
        """The check's result, or None after a mistake, which is blamed on `key` unless it names its own."""
        try:
            return check(*arguments)
        except InputError as error:
            error.key = error.key or key
            if self._stop_at_first:
                raise
            self.mistakes.append(error)
            return None

    def run_on(self, options: ExportOptions, key: str, check: Callable[[ExportOptions], Result]) -> Result | None:
        """For a check of several options: one that is wrong and may be left out is, so that the others are judged."""
        result = self.run(key, check, options)
        if result is not None:
            return result
        wrong = self.mistakes[-1].key
        if wrong in ("adapter", "calib", "eval_text") and getattr(options, wrong):
            return self.run_on(options.model_copy(update={wrong: None}), key, check)
        return None


@contextmanager
def blaming(option: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.key = error.key or option
        raise
