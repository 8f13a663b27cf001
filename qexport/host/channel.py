"""Messages between a caller and its worker. They use the worker's stdin and stdout, which every system hands on."""

import contextlib
import os
import pickle
from typing import IO, Any, Self

GREETING = b"qexport's worker is ready\n"


class Channel:
    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    def to_caller(cls) -> Self:
        """Take over stdin and stdout. From here on libraries read nothing, and what they print goes to stderr."""
        channel = cls(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
        with open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        channel._write(GREETING)
        return channel

    def wait_for_worker(self) -> None:
        """Pass over whatever its interpreter printed as it started."""
        for line in self._reader:
            if line.endswith(GREETING):
                return

    def send(self, message: object) -> None:
        self._write(pickle.dumps(message))

    def recv(self) -> Any:
        """Raises EOFError once the other side has ended."""
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError as error:  # it ended in the middle of a message
            raise EOFError from error

    def close(self) -> None:
        self._reader.close()
        with contextlib.suppress(OSError):  # what the other side did not live to read
            self._writer.close()

    def _write(self, content: bytes) -> None:
        """In one piece: the worker's forks share the pipe, which keeps writes of up to 4 KB apart."""
        self._writer.write(content)
        self._writer.flush()
