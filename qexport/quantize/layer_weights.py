"""Rounds all of a layer's projections, in pieces that the cores share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from qexport.host.threads import in_threads
from qexport.models.htp_modules import Projection
from qexport.models.wiring import stored_name
from qexport.quant_recipes.recipe import EIGHT_BITS, WeightFormat
from qexport.quantize.rounding import is_too_coarse, round_weight
from qexport.quantize.statistics import Statistics
from qexport.quantized.encodings import QuantizedWeight

PIECE_ROWS = 2048


class _Matrix(NamedTuple):
    values: Tensor
    form: WeightFormat
    reader: str | None  # whose Hessian it is rounded by


def round_projections(
    layer: nn.Module, statistics: Statistics, format_of: Callable[[str], WeightFormat]
) -> dict[str, QuantizedWeight]:
    """The Hessians are gone after it."""
    matrices = {
        stored_name(path): _matrix(path.split(".")[-1], module.matrix, statistics, format_of)
        for path, module in layer.named_modules()
        if isinstance(module, Projection)
    }
    kinds = {(reader, form.block) for _, form, reader in matrices.values()}
    factors = {(reader, block): statistics.factor(reader, block) for reader, block in kinds if reader}
    statistics.hessians.clear()

    def round_piece(piece: tuple[int, str]) -> QuantizedWeight:
        start, (values, form, reader) = piece[0], matrices[piece[1]]
        return round_weight(values[start : start + PIECE_ROWS], form, factors[reader, form.block] if reader else None)

    starts = {name: range(0, len(matrix.values), PIECE_ROWS) for name, matrix in matrices.items()}
    pieces = [(start, name) for name in matrices for start in starts[name]]
    pieces.sort(key=lambda piece: -matrices[piece[1]].values.shape[1])  # the slowest first
    rounded = dict(zip(pieces, in_threads(round_piece, pieces), strict=True))
    return {name: QuantizedWeight.stacked([rounded[start, name] for start in starts[name]]) for name in matrices}


def _matrix(role: str, values: Tensor, statistics: Statistics, format_of: Callable[[str], WeightFormat]) -> _Matrix:
    # Hadamard's entries are exact at 8 bits.
    form = EIGHT_BITS if role.startswith("rotate_") else format_of(role).fitted(values.shape[1])
    reader = statistics.reads_like.get(role)
    if reader and is_too_coarse(form, statistics.input_range_ratio(role)):
        form = EIGHT_BITS
    return _Matrix(values, form, reader if statistics.with_hessians else None)
