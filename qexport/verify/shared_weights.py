"""Ties a file with shared weights, which the emulator cannot run, to the twin that it did run.

Two compilations never give the same bytes, but QNN lays a weight out the same way in each: in aligned tiles.
"""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from qexport.errors import GateError
from qexport.htp.stored_program import StoredProgram

# A context ends with its pool of shared weights. That starts on a page with this mark and the length of its own
# description, in units of 64 bytes. ExecuTorch puts a header of its own before the context.
POOL_MARK, PAGE, HEADER = 0x71C43C9B, 4096, 256
PIECE_WORDS = 16  # 128 bytes: one HVX vector, to which all constants are aligned


def check_same_weights(program: Path, twin: Path, prefill_twin: Callable[[int], bytes] | None = None) -> None:
    """Raise unless every piece of the shared weights is in the twin too.

    QNN may also pool a few constants that only the prefill call uses. For a twin without that method, `prefill_twin`
    compiles the context that has them.
    """
    ours, theirs = StoredProgram(program), StoredProgram(twin)
    for index, (shipped, emulated) in enumerate(zip(ours.delegates, theirs.delegates, strict=True)):
        pieces = _pooled_pieces(ours.context(shipped))
        missing = _not_in(theirs.context(emulated), pieces)
        if len(missing) and prefill_twin:
            missing = _not_in(prefill_twin(index), missing)
        if strange := len(missing):
            raise GateError(
                f"model.pte does not hold the weights that were checked: {strange:,} of the {len(pieces):,} pieces "
                f"of its context {index} are not in the quantized model. Export the bundle again.",
                figures={"differing_pieces": strange, "pieces": len(pieces)},
            )


def _pooled_pieces(context: bytes) -> np.ndarray:
    return np.sort(_hashes(context, _pool_start(context)))


def _not_in(context: bytes, pieces: np.ndarray) -> np.ndarray:
    known = np.sort(_hashes(context, HEADER))
    return pieces[known[np.searchsorted(known, pieces) % len(known)] != pieces]


def _pool_start(context: bytes) -> int:
    for start in reversed(range(HEADER, len(context) - 8, PAGE)):  # a graph may have a pool of its own
        mark, lengths = struct.unpack_from("<II", context, start)
        if mark == POOL_MARK:
            description = 64 * (lengths & 0xFFFFFF)
            return start + -(-description // PAGE) * PAGE
    raise GateError("model.pte has no shared weights, although it is said to. Export the bundle again.")


def _hashes(context: bytes, start: int) -> np.ndarray:
    words = (len(context) - start) // (8 * PIECE_WORDS) * PIECE_WORDS
    factors = np.random.default_rng(0).integers(2**63, size=PIECE_WORDS, dtype=np.uint64) * 2 + 1
    return np.frombuffer(context, np.uint64, words, start).reshape(-1, PIECE_WORDS) @ factors
