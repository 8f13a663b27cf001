"""Reading FlatBuffers that may be damaged. ExecuTorch's own readers import torch, and trust every offset."""

import mmap
import struct
from dataclasses import dataclass

# Offsets may point at the same table again and again, so a small file can describe an endless amount of work.
MAX_READS = 2_000_000
MAX_TEXT_BYTES = 200


class DamagedError(Exception):
    """The bytes do not hold what their offsets promise."""


class Buffer:
    def __init__(self, content: bytes | mmap.mmap) -> None:
        self.content, self._reads = content, 0

    def span(self, start: int, length: int) -> range:
        if start < 0 or start + length > len(self.content):
            raise DamagedError(f"it refers to byte {start + length:,}, and has {len(self.content):,}")
        return range(start, start + length)

    def number(self, code: str, position: int) -> int:
        """A little-endian integer, by its `struct` code."""
        self._reads += 1
        if self._reads > MAX_READS:
            raise DamagedError(f"its description takes more than {MAX_READS:,} reads")
        self.span(position, struct.calcsize(code))
        return int(struct.unpack_from(f"<{code}", self.content, position)[0])

    def follow(self, position: int) -> int:
        return position + self.number("I", position)

    def table(self, pointer: int) -> "Table":
        return Table(self, self.follow(pointer))


@dataclass(frozen=True)
class Table:
    """Fields go by their position in the schema. A union takes two: its type, then its value."""

    buffer: Buffer
    position: int

    def _find(self, field: int) -> int | None:
        vtable = self.position - self.buffer.number("i", self.position)
        entry = 4 + 2 * field
        offset = self.buffer.number("H", vtable + entry) if entry < self.buffer.number("H", vtable) else 0
        return self.position + offset if offset else None

    def number(self, field: int, code: str) -> int:
        found = self._find(field)
        return 0 if found is None else self.buffer.number(code, found)

    def double(self, field: int) -> float:
        return float(struct.unpack("<d", struct.pack("<Q", self.number(field, "Q")))[0])

    def table(self, field: int) -> "Table":
        found = self._find(field)
        if found is None:
            raise DamagedError("a required table is missing")
        return self.buffer.table(found)

    def vector(self, field: int, width: int = 1) -> range:
        """The position of each element."""
        found = self._find(field)
        if found is None:
            return range(0)
        start = self.buffer.follow(found)
        return self.buffer.span(start + 4, width * self.buffer.number("I", start))[::width]

    def integers(self, field: int) -> list[int]:
        return [self.buffer.number("i", position) for position in self.vector(field, 4)]

    def tables(self, field: int) -> list["Table"]:
        return [self.buffer.table(position) for position in self.vector(field, 4)]

    def element(self, field: int, index: int) -> "Table":
        positions = self.vector(field, 4)
        if not 0 <= index < len(positions):
            raise DamagedError(f"it refers to item {index} of a list of {len(positions)}")
        return self.buffer.table(positions[index])

    def data(self, field: int, limit: int) -> bytes:
        span = self.vector(field)[:limit]
        return self.buffer.content[span.start : span.stop]

    def text(self, field: int) -> str:
        text = self.data(field, MAX_TEXT_BYTES).decode(errors="replace")
        if not text.isprintable():
            raise DamagedError("a name holds control characters")
        return text
