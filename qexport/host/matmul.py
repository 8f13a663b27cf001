"""Matrix products on the host: with the CPU's fastest library, and a large matrix in pieces."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from qexport.host.threads import in_threads

PIECE_WEIGHTS = 2**21
# MKL, which torch calls by itself, uses AVX-512 on Intel's CPUs only. On an AMD that has it, oneDNN is up to twice as
# fast; on one that has not, a sixth slower.
CPU = torch.cpu.get_capabilities()
USE_ONEDNN = "AMD" in str(CPU.get("cpu_name")) and bool(CPU.get("avx512_f")) and torch.backends.mkldnn.is_available()
HAS_BFLOAT16 = bool(CPU.get("avx512_bf16")) and torch.backends.mkldnn.is_available()


def rough(matrix: Tensor) -> Tensor:
    """For products that only feed statistics. Where the CPU has bfloat16, they take half the time or less."""
    return matrix.bfloat16() if HAS_BFLOAT16 and matrix.is_cpu else matrix


def linear(states: Tensor, matrix: Tensor) -> Tensor:
    if matrix.dtype == torch.bfloat16:
        return nn.functional.linear(states.bfloat16(), matrix).float()
    if USE_ONEDNN and states.is_cpu and not (states.requires_grad or matrix.requires_grad):
        return torch.ops.mkldnn._linear_pointwise(states, _dense(matrix), None, "none", [], "")
    return nn.functional.linear(states, matrix)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """As `left @ right`, which is what a trace records."""
    if not torch.compiler.is_exporting() and right.shape[:-2] == (1, 1) and left.dim() == right.dim():
        return linear(left, right[0, 0].T)
    return left @ right


def _dense(matrix: Tensor) -> Tensor:
    """For a view with gaps, oneDNN silently takes its reference kernel, which is hundreds of times slower."""
    return matrix.T.contiguous().T if matrix.stride(0) < matrix.stride(1) else matrix.contiguous()


def add_matmul(total: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> None:
    """Add the outer products of their rows."""
    if USE_ONEDNN and total.is_cpu:
        total.add_(linear(left.T.contiguous(), right.T), alpha=sign)
    else:
        total.addmm_(left.T, right, alpha=sign)


def row_pieces(rows: int, columns: int) -> list[slice]:
    step = max(1, PIECE_WEIGHTS // columns)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def linear_in_pieces(states: Tensor, outputs: int, rows_of: Callable[[slice], Tensor]) -> Tensor:
    """The product with a matrix that need never be whole in float32: `rows_of` gives any of its rows."""
    pieces = row_pieces(outputs, states.shape[-1])
    if len(pieces) == 1:
        return linear(states, rows_of(pieces[0]))
    if not states.is_cpu or (states.requires_grad and torch.is_grad_enabled()):
        return torch.cat([linear(states, rows_of(piece)) for piece in pieces], -1)
    result = states.new_empty(*states.shape[:-1], outputs)
    in_threads(lambda piece: result[..., piece].copy_(linear(states, rows_of(piece))), pieces)
    return result
