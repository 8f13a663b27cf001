"""Each check, failing on a planted fault."""

import dataclasses
from functools import partial

import pytest

from qexport.errors import GateError
from qexport.htp.emulator import Emulator
from qexport.plan.emulator_runs import Probe
from qexport.quantized.model import QuantizedModel
from qexport.runners import qnn_text_interface as interfaces
from qexport.verify.comparison import compare
from qexport.verify.distances import LARGEST_ALLOWANCE
from qexport.verify.emulator_check import excerpt_layers

from support.checkpoints import make_model
from support.families import CASES, MIXED
from support.pipeline import (
    GENERIC,
    check_file,
    compile_file,
    interface_for,
    make_target,
    quantize,
    random_tokens,
    tiny,
    verify,
)

pytestmark = pytest.mark.xdist_group("lowering")


@pytest.mark.slow
def test_a_large_model_gets_a_decode_step_and_a_layer_of_each_format(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("qexport.plan.emulator_runs.LARGE_MODEL", 1000)
    model = quantize(
        make_model(num_hidden_layers=5), overrides=[{"layers": "1-2", "projections": "up_proj", "bits": 4}]
    )
    assert excerpt_layers(model) == ["layers.0", "layers.1", "layers.4"]
    target = make_target(model, weight_sharing=True, shards=(2, 3))
    runs = verify(compile_file(model, target, tmp_path), model, target, tokenizer).runs
    calls = [(run.file, run.layers, run.prefill_calls, run.decode_steps) for run in runs]
    assert calls == [("twin", 5, 0, 1), ("excerpt", 3, 1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("shards", [(6,), (3, 3)])
def test_an_excerpt_has_each_kind_of_layer_and_what_they_share(shards, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("qexport.plan.emulator_runs.LARGE_MODEL", 1000)
    six = {"num_hidden_layers": 6, "layer_types": MIXED * 3}
    model = quantize(make_model("gemma4_text", **CASES["gemma4_text"][0] | six))
    assert excerpt_layers(model) == ["layers.0", "layers.1", "layers.4", "layers.5"]
    target = make_target(model, shards=shards)
    assert verify(compile_file(model, target, tmp_path), model, target, tokenizer).runs[1].logits_error < 0.02


def test_swapped_key_and_value_outputs_fail_both_checks(tmp_path, monkeypatch):
    model, target = tiny(), make_target(tiny())

    class Swapped(interfaces.QnnSignature):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            # The runner sees the right shapes, as it would if QNN bound the two in the other order.
            logits, *keys, first, second = self.outputs
            self.outputs = [logits, first, second, *keys]

    with monkeypatch.context() as patch:
        patch.setattr(interfaces, "QnnSignature", Swapped)
        path = compile_file(model, target, tmp_path)
    with pytest.raises(GateError, match="new_keys_0"):
        check_file(path, model, target)

    emulator = Emulator(path, interface_for(model, target))

    def as_the_runner_reads_it(method, wires):
        """It takes each output's bytes for the shape that it expects."""
        ports, results = emulator.interface.signatures[method].outputs, emulator(method, wires)
        return {port.name: results[port.name].reshape(port.shape) for port in ports}

    with pytest.raises(GateError, match="keys of layer 0 in the prefill call"):
        compare(as_the_runner_reads_it, emulator.interface, random_tokens(64), "model.pte")


def with_scale(model, section, name, factor):
    header = model.header.model_copy(deep=True)
    encodings = header.sections[section].encodings
    encodings[name] = encodings[name]._replace(scale=encodings[name].scale * factor)
    return QuantizedModel(model.path, header)


@pytest.mark.parametrize(
    ("section", "name", "factor", "message"),
    [
        ("layers.1", "keys", 1.1, "past_keys_1 of kv_forward must have the encoding"),
        ("layers.0", "mlp.up_proj.out", 0.2, "first to diverge are the keys of layer 1"),
        ("head", "rms_norm.0", 0.25, "the logits in the prefill call"),
    ],
)
def test_a_wrong_encoding_fails_verification(section, name, factor, message, tokenizer, tmp_path):
    target = make_target(tiny())
    path = compile_file(with_scale(tiny(), section, name, factor), target, tmp_path)
    with pytest.raises(GateError, match=message):
        verify(path, tiny(), target, tokenizer)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    target = make_target(tiny())
    return Emulator(compile_file(tiny(), target, tmp_path_factory.mktemp("file")), interface_for(tiny(), target))


PREFILL_FAULTS = {
    "past keys": lambda wires: {"past_keys_1": wires["past_keys_0"]},
    "past values": lambda wires: {"past_values_1": wires["past_values_1"].roll(1, 2)},
    "ignored positions": lambda wires: {"positions": wires["positions"] - wires["positions"][0, 0]},
    "clamped late positions": lambda wires: {"positions": wires["positions"].clamp(max=61)},
}


@pytest.mark.parametrize("fault", PREFILL_FAULTS)
def test_a_fault_that_an_empty_cache_hides_is_found(emulator, fault):
    def faulty(method, wires):
        return emulator(method, wires | PREFILL_FAULTS[fault](wires) if method.tokens > 1 else wires)

    with pytest.raises(GateError, match="in the prefill call at position 47") as caught:
        compare(faulty, emulator.interface, random_tokens(64), "model.pte")
    assert caught.value.figures["error"] > caught.value.figures["allowed"]


def test_a_decode_step_that_sees_unused_slots_is_found(emulator):
    def faulty(method, wires):
        return emulator(method, wires if method.tokens > 1 else wires | {"mask": wires["mask"] * 0})

    with pytest.raises(GateError, match="in the decode step at position 3"):
        compare(faulty, emulator.interface, random_tokens(64), "model.pte")


def test_one_wrong_row_is_found_and_the_allowance_is_recorded(emulator):
    run = compare(emulator, emulator.interface, random_tokens(64), "model.pte")
    assert run.positions == [47, 63, 3]
    assert 0 < run.logits_error < run.logits_allowance < 0.04 and 0 < run.cache_error < run.cache_allowance < 0.04

    def faulty(method, wires):
        results = emulator(method, wires)
        results["logits"][0, 5:6] *= 1.06  # 1.5% of the whole call
        return results

    with pytest.raises(GateError, match=r"logits in the prefill call at position 47: off by 6\.\d% at position 52"):
        compare(faulty, emulator.interface, random_tokens(64), "model.pte")


def test_noise_cannot_excuse_everything(emulator, monkeypatch):
    monkeypatch.setattr(
        "qexport.quantized.simulation._unrounded", lambda name, values, encoding: encoding.clip(values) / 2
    )
    run = compare(emulator, emulator.interface, random_tokens(64), "model.pte")
    assert run.logits_allowance == run.cache_allowance == LARGEST_ALLOWANCE

    with pytest.raises(GateError, match=r"Rounding alone does .* the file may be right"):
        compare(partial(with_scaled, emulator, "logits", 1.2), emulator.interface, random_tokens(64), "model.pte")


def with_scaled(emulator, wire, factor, method, wires):
    results = emulator(method, wires)
    return results | {wire: results[wire] * factor}


def with_coarse_values(factor, folder):
    model = with_scale(tiny(kv_bits=8), "layers.0", "values", factor)
    target = make_target(model)
    return Emulator(compile_file(model, target, folder), interface_for(model, target))


@pytest.fixture(scope="module")
def coarse(tmp_path_factory):
    """Its first layer's values have a few codes each."""
    return with_coarse_values(8, tmp_path_factory.mktemp("file"))


def test_flipped_codes_of_an_8_bit_cache_do_not_count_against_later_layers(coarse, tmp_path):
    """On a slightly other grid, half of the first layer's values are rounded the other way."""
    flipping = with_coarse_values(8.8, tmp_path)
    run = compare(flipping, coarse.interface, random_tokens(64), "model.pte", [Probe(0, prefill=True)])
    assert run.cache_error > 0.05 and run.logits_error < 0.015 < run.logits_allowance < 0.03


@pytest.mark.parametrize("fault", PREFILL_FAULTS)
def test_an_8_bit_cache_hides_no_fault_in_what_a_call_reads(coarse, fault):
    def faulty(method, wires):
        return coarse(method, wires | PREFILL_FAULTS[fault](wires) if method.tokens > 1 else wires)

    with pytest.raises(GateError, match=r"in the prefill call at position 47.*QNN computes this model wrongly"):
        compare(faulty, coarse.interface, random_tokens(64), "model.pte")


@pytest.mark.parametrize(("kind", "layer"), [("keys", 0), ("values", 1)])
def test_the_rows_that_the_simulation_takes_over_are_checked_first(coarse, kind, layer):
    faulty = partial(with_scaled, coarse, f"new_{kind}_{layer}", 1.2)
    with pytest.raises(GateError, match=f"first to diverge are the {kind} of layer {layer}"):
        compare(faulty, coarse.interface, random_tokens(64), "model.pte")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layout"), [("gemma4_text", {}), ("lfm2", GENERIC)])
def test_an_8_bit_cache_that_layers_share_or_the_file_hides_is_verified(family, layout, tokenizer, tmp_path):
    model = quantize(make_model(family, **CASES[family][0]), kv_bits=8)
    target = make_target(model, **layout)
    runs = verify(compile_file(model, target, tmp_path), model, target, tokenizer).runs
    assert 0 < runs[-1].logits_error < runs[-1].logits_allowance < (LARGEST_ALLOWANCE if layout else 0.05)


def test_shared_weights_are_tied_to_the_twin_that_ran(tokenizer, tmp_path):
    class ReversedHead(QuantizedModel):
        def section(self, name):
            section = super().section(name)
            if head := section.weights.get("lm_head"):
                section.weights["lm_head"] = dataclasses.replace(head, codes=head.codes.flip(0))
            return section

    target = make_target(tiny(), weight_sharing=True, emulator=False)
    with pytest.raises(GateError, match="does not hold the weights that were checked"):
        verify(compile_file(ReversedHead(tiny().path), target, tmp_path), tiny(), target, tokenizer)
