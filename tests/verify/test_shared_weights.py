"""The tie between shared weights and a twin, on the layouts that only large models get."""

import pytest

from qexport.htp.stored_program import StoredProgram
from qexport.verify.shared_weights import HEADER, PAGE, PIECE, POOL_MARK, count, not_in, pooled_pieces

from support.checkpoints import make_model
from support.pipeline import compile_file, make_target, quantize, tiny

pytestmark = pytest.mark.xdist_group("lowering")


def contexts(model, folder, **changes):
    """Of the shipped file, and of its twin."""
    target = make_target(model, weight_sharing=True, emulator=False, **changes)
    programs = (StoredProgram(compile_file(model, own, folder)) for own in (target, target.twin()))
    return [program.context(program.delegates[0]) for program in programs]


def differing(shipped, twin):
    return count(not_in(twin, pooled_pieces(bytes(shipped))))


def last_pool(context):
    return context.rindex(POOL_MARK.to_bytes(4, "little"))


def test_a_wrong_weight_is_found_in_either_of_two_pools(tmp_path):
    shipped, twin = contexts(tiny(), tmp_path)
    first = last_pool(shipped)
    second = first + (len(shipped) - first) // 2 // PAGE * PAGE
    # As QNN starts another after 1 GiB.
    split = shipped[:second] + shipped[first : first + PAGE] + shipped[second:]
    assert differing(split, twin) == 0
    for pool in (first, second):
        damaged = bytearray(split)
        damaged[pool + PAGE + 5] ^= 0xA5
        assert differing(damaged, twin) == 1


@pytest.mark.slow
def test_block_scales_are_tied_to_a_twin_with_narrower_tiles(tmp_path):
    wide = make_model(num_hidden_layers=1, hidden_size=256, intermediate_size=14336)  # as Llama 3.1 8B's MLP
    model = quantize(wide, "16a4w", weights={"bits": 4, "block": 32}, rounding="nearest")
    shipped, twin = contexts(model, tmp_path, soc="SM8750")
    whole = {twin[start : start + PIECE] for start in range(HEADER, len(twin), PIECE)}
    starts = range(last_pool(shipped) + PAGE, len(shipped) - PIECE, PIECE)
    rearranged = [start for start in starts if shipped[start : start + PIECE] not in whole]
    assert rearranged and differing(shipped, twin) == 0
    damaged = bytearray(shipped)
    damaged[rearranged[0]] = damaged[rearranged[0]] % 16 + 1
    assert differing(damaged, twin) == 1
