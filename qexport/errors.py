"""The exceptions that qexport raises, each with the exit code of the command line."""

from pathlib import Path


class QexportError(Exception):
    """The work failed, for a reason other than the user's input."""

    exit_code = 1
    log: Path | None = None  # the worker's output, if the work had started


class InputError(QexportError):
    """A setting or an input file is wrong. The message gives the value, the reason and the fix."""

    exit_code = 2


class GateError(QexportError):
    """A verification or quality check failed."""

    exit_code = 3
