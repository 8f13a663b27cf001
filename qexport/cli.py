"""The entry point of the command line. It imports nothing slow until its signal handlers are in place."""

import io
import os
import signal
import sys
from collections.abc import Callable


def main() -> None:
    # An exception in the middle of an import may be swallowed or wrapped, so a signal waits for the imports to end.
    early: list[int] = []
    _on_stop(lambda number, frame: early.append(number))
    if os.name == "nt":
        _use_utf8()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from qexport.commands.dispatch import dispatch, reporting_failures, stop

    with reporting_failures(as_json="--json" in sys.argv, debug="--debug" in sys.argv):
        _on_stop(stop)
        if early:
            stop(early[0], None)
        code = dispatch([argument for argument in sys.argv[1:] if argument != "--debug"])
    sys.exit(code)


def _use_utf8() -> None:
    """Windows gives a pipe or a file its code page, which cannot hold most of what a model may say."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def _on_stop(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # a shell's background jobs are meant to ignore Ctrl-C
            signal.signal(number, handler)
