"""A finished file, read without holding its contexts: together they may be larger than the host's memory."""

import weakref
from pathlib import Path
from typing import Any

from executorch.exir._serialize._program import _flatbuffer_to_program, _get_extended_header

HEADER_BYTES = 64


class StoredProgram:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")  # it may lose its name while it is in use
        weakref.finalize(self, self._file.close)
        self._header = _get_extended_header(self._read(0, HEADER_BYTES))
        self.program = _flatbuffer_to_program(self._read(0, self._header.program_size))
        self.methods: dict[str, Any] = {plan.name: plan for plan in self.program.execution_plan}

    @property
    def delegates(self) -> list[Any]:
        """One for each shard, in order. Every method runs on the same contexts."""
        return next(plan.delegates for plan in self.methods.values() if plan.delegates)

    def context(self, delegate: Any) -> bytes:
        segment = self.program.segments[delegate.processed.index]
        return self._read(self._header.segment_base_offset + segment.offset, segment.size)

    def _read(self, start: int, length: int) -> bytes:
        self._file.seek(start)
        return self._file.read(length)
