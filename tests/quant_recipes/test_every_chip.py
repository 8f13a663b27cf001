"""Each chip of the table, with its defaults, on the real compiler and emulator.

CI runs one of each HTP version and memory size. For all: pytest -m "slow or by_hand" tests/quant_recipes
"""

import functools

import pytest

from qexport.device import inspect
from qexport.quant_recipes.socs import all_socs
from qexport.tokenizer.tokenizer import Tokenizer

from support.checkpoints import make_model
from support.pipeline import compile_file, make_target, quantize, verify


@functools.cache
def tiny(recipe, kv_bits):
    return quantize(make_model(num_hidden_layers=1), recipe, kv_bits=kv_bits)


def cases():
    chosen = {(soc.htp, soc.vtcm_mb): soc for soc in all_socs().values()}.values()
    for name, soc in all_socs().items():
        yield pytest.param(soc, id=name, marks=pytest.mark.slow if soc in chosen else pytest.mark.by_hand)


@pytest.mark.parametrize("soc", list(cases()))
def test_every_chip_compiles_and_verifies_a_tiny_model(soc, checkpoint, tmp_path):
    model = tiny(soc.default_recipe, soc.kv_bits)
    target = make_target(model, soc=soc.name, emulator=False, weight_sharing=soc.shares_weights)
    program = compile_file(model, target, tmp_path)
    chip = inspect(program).chip
    assert (chip.soc, chip.htp, chip.vtcm_mb) == (soc.name, soc.htp, soc.vtcm_mb)
    runs = verify(program, model, target, Tokenizer(checkpoint)).runs  # raises if the emulator disagrees
    assert runs and all(run.prefill_calls and run.decode_steps for run in runs)
