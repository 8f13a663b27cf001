"""Joins safetensors files without holding them, which that library cannot do."""

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

LENGTH = struct.Struct("<Q")  # of the header, which it precedes
ALIGNMENT = 8
PIECE_BYTES = 2**24


class _Stored(NamedTuple):
    name: str
    described: dict[str, Any]
    file: Path
    start: int
    size: int


def join_safetensors(files: list[Path], path: Path, metadata: dict[str, str]) -> None:
    # The widest types come first, so that each tensor is aligned for its own. A type's name ends in its bits.
    tensors = [tensor for file in files for tensor in _tensors_in(file)]
    tensors.sort(key=lambda tensor: (-int(tensor.described["dtype"].lstrip("BFIU")), tensor.name))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for tensor in tensors:
        header[tensor.name] = tensor.described | {"data_offsets": [end, end := end + tensor.size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    with path.open("wb") as joined:
        joined.write(LENGTH.pack(len(text)) + text)
        for tensor in tensors:
            with tensor.file.open("rb") as source:
                source.seek(tensor.start)
                for left in range(tensor.size, 0, -PIECE_BYTES):
                    joined.write(source.read(min(left, PIECE_BYTES)))


def _tensors_in(file: Path) -> list[_Stored]:
    with file.open("rb") as source:
        (length,) = LENGTH.unpack(source.read(LENGTH.size))
        header = json.loads(source.read(length))
    header.pop("__metadata__", None)
    spans = ((name, described, *described["data_offsets"]) for name, described in header.items())
    return [_Stored(name, own, file, LENGTH.size + length + start, stop - start) for name, own, start, stop in spans]
