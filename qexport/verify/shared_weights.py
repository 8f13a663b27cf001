"""Ties a file with shared weights, which the emulator cannot run, to the twin that it did run.

Two compilations never give the same bytes, but QNN lays a weight out the same way in each: in aligned tiles.
"""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from qexport.errors import GateError
from qexport.htp.stored_program import StoredProgram

# A context ends with its shared weights, in pools of at most 1 GiB. Each starts on a page with this mark and the
# length of its own description, in units of 64 bytes. A graph's own pool differs in that it describes its extents.
# ExecuTorch puts a header of its own before the context.
POOL_MARK, PAGE, HEADER = 0x71C43C9B, 4096, 256
POOL_START = struct.Struct("<II4xI")  # the mark, the lengths and the number of extents
PIECE = 128  # bytes: one HVX vector, to which all constants are aligned
# A block's scales are a byte for each channel of the tile, and a twin's tiles may be narrower: any multiple of this.
SCALES_PIECE, LARGEST_SCALE = 32, 16

Pieces = dict[int, np.ndarray]  # their sorted hashes, by their bytes


def check_same_weights(program: Path, twin: Path, prefill_twin: Callable[[int], bytes] | None = None) -> None:
    """Raise unless every piece of the shared weights is in the twin too.

    QNN may also pool a few constants that only the prefill call uses. For a twin without that method, `prefill_twin`
    compiles the context that has them.
    """
    ours, theirs = StoredProgram(program), StoredProgram(twin)
    for index, (shipped, emulated) in enumerate(zip(ours.delegates, theirs.delegates, strict=True)):
        pieces = pooled_pieces(ours.context(shipped))
        missing = not_in(theirs.context(emulated), pieces)
        if count(missing) and prefill_twin:
            missing = not_in(prefill_twin(index), missing)
        if strange := count(missing):
            raise GateError(
                f"model.pte does not hold the weights that were checked: {strange:,} of the {count(pieces):,} pieces "
                f"of its context {index} are not in the quantized model. Export the bundle again.",
                figures={"differing_pieces": strange, "pieces": count(pieces)},
            )


def pooled_pieces(context: bytes) -> Pieces:
    weights, scales = [], []
    for pool in _shared_pools(context):
        rows = _rows(pool, PIECE)
        are_scales = rows.max(axis=1) <= LARGEST_SCALE
        weights.append(_hashes(rows)[~are_scales])
        scales.append(_hashes(rows[are_scales].reshape(-1, SCALES_PIECE)))
    return {PIECE: np.sort(np.concatenate(weights)), SCALES_PIECE: np.sort(np.concatenate(scales))}


def not_in(context: bytes, pieces: Pieces) -> Pieces:
    missing = {}
    for size, own in pieces.items():
        known = _hashes(_rows(memoryview(context)[HEADER:], size))
        known.sort()
        missing[size] = own[known[np.searchsorted(known, own) % len(known)] != own]
    return missing


def count(pieces: Pieces) -> int:
    return sum(map(len, pieces.values()))


def _shared_pools(context: bytes) -> list[memoryview]:
    pools, end = [], len(context)
    for start in reversed(range(HEADER, end - POOL_START.size, PAGE)):
        mark, lengths, extents = POOL_START.unpack_from(context, start)
        if mark == POOL_MARK and not extents:
            description = 64 * (lengths & 0xFFFFFF)
            pools.append(memoryview(context)[start + -(-description // PAGE) * PAGE : end])
            end = start
    if not pools:
        raise GateError("model.pte has no shared weights, although it is said to. Export the bundle again.")
    return pools


def _rows(data: memoryview, size: int) -> np.ndarray:
    return np.frombuffer(data, np.uint8, len(data) // size * size).reshape(-1, size)


def _hashes(rows: np.ndarray) -> np.ndarray:
    words = rows.view(np.uint64)
    return words @ (np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64) * 2 + 1)
