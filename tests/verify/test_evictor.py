"""The evictor through the real compiler and emulator."""

import dataclasses
import functools

import pytest
import torch

from qexport.errors import GateError, InputError
from qexport.htp import evictor
from qexport.htp.call_shapes import Sinks
from qexport.htp.contract import check_contract
from qexport.htp.evictor import QNN_CALLS, EvictorInterface, write_evictor
from qexport.htp.pte import read_program
from qexport.htp.stored_program import StoredProgram
from qexport.inference import eviction
from qexport.quantized.key_turns import key_turns
from qexport.verify.evictor_check import check_evictor

from support.checkpoints import make_model
from support.families import CASES
from support.pipeline import make_target, quantize, tiny
from support.tokens import CONTEXT, random_tokens

SINKS = Sinks(tokens=4, batch=16)


def written(model, folder, sinks=SINKS, **changes):
    target = make_target(model, prefill=8, sinks=sinks, emulator=False, **changes)
    interface = EvictorInterface(model=model, methods=target.file_methods, sinks=sinks)
    write_evictor(interface, target.compile_options, folder / "evictor.pte")
    return folder / "evictor.pte", interface


def checked(file, interface):
    check_contract(file, interface, QNN_CALLS)
    return check_evictor(file, interface, random_tokens(CONTEXT))


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """An 8-bit cache with R3, on the oldest HTP."""
    return written(tiny(kv_bits=8), tmp_path_factory.mktemp("evictor"), soc="SM8350")


def test_an_8_bit_cache_is_evicted_as_the_simulation_and_the_layers_say(narrow):
    run = checked(*narrow)
    assert run.calls == 2 and 0 < run.key_steps < run.key_allowance


def test_a_16_bit_cache_is_too(tmp_path):
    assert checked(*written(tiny(), tmp_path)).calls == 2


def test_the_signature_is_what_the_runner_binds(narrow):
    """From attention_sink_rope_runner.cpp, prompt_processor.cpp and token_generator.cpp of ExecuTorch 1.2 to 1.4.

    Each of the model's methods is loaded by its name. `cache_inputs_`, every layer's keys and then every layer's
    values, are the inputs, and `set_output` makes them the outputs too, which needs outputs that are not planned.
    """
    program, stored = read_program(narrow[0]), StoredProgram(narrow[0])
    assert stored.methods["get_eviction_batch_size"].values[0].val.int_val == 16
    for name, slots in {"kv_forward": CONTEXT - 1, "prefill_forward": CONTEXT - 8}.items():
        method, plan = program.methods[name], stored.methods[name]
        caches = [((1, 2, 32, slots), 8)] * 2 + [((1, 2, slots, 32), 8)] * 2
        assert [(tensor.shape, tensor.bits) for tensor in method.inputs] == caches and method.outputs == method.inputs
        assert not any(plan.values[index].val.allocation_info for index in [*plan.inputs, *plan.outputs])
        assert not method.cpu_operators
        for call in plan.chains[0].instructions:  # none may read and write one buffer
            assert {*call.instr_args.args}.isdisjoint(plan.inputs) or {*call.instr_args.args}.isdisjoint(plan.outputs)


def test_a_file_that_drops_another_batch_fails_both_checks(narrow):
    file, interface = narrow
    other = dataclasses.replace(interface, sinks=Sinks(tokens=4, batch=17))
    with pytest.raises(GateError, match=r"evictor\.pte breaks .* get_eviction_batch_size must return 17"):
        check_contract(file, other, QNN_CALLS)
    with pytest.raises(GateError, match="keys of layer 0 differ from its simulation"):
        check_evictor(file, other, random_tokens(CONTEXT))


def test_a_file_that_moves_a_sink_fails(narrow):
    file, interface = narrow
    with pytest.raises(GateError, match="differ from its simulation in slot 4"):
        check_evictor(file, dataclasses.replace(interface, sinks=Sinks(tokens=5, batch=16)), random_tokens(CONTEXT))


def test_keys_that_file_and_simulation_both_turn_one_position_too_far_fail(tmp_path, monkeypatch):
    for module in (evictor, eviction):
        monkeypatch.setattr(module, "key_turns", lambda model, shift: key_turns(model, shift + 1))
    with pytest.raises(GateError, match="differ from what the layer computes at the new positions"):
        checked(*written(tiny(kv_bits=8), tmp_path))


@functools.cache
def of_family(family):
    return quantize(make_model(family, **CASES[family][0]), kv_bits=16)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "phi3", "smollm3", "glm", "olmo3", "ministral3", "gemma4_text"])
def test_each_kind_of_rope_is_turned_right(family, tmp_path):
    checked(*written(of_family(family), tmp_path))


@pytest.mark.slow
def test_a_layer_without_rope_is_not_rounded_again():
    turns = key_turns(of_family("smollm3"), 16)
    assert [state.layer for state in turns] == [0]
    assert not torch.allclose(*turns.values(), torch.eye(32), atol=0.1)


@pytest.mark.slow
def test_keys_that_no_rotation_moves_are_refused():
    with pytest.raises(InputError, match="layer 0 depend on the position by more than a rotation"):
        key_turns(of_family("hunyuan_v1_dense"), 16)
