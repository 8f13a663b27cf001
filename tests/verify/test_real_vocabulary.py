"""Faults that a norm over 49,152 logits would hide, or that the first layer alone would not show."""

import dataclasses
import functools

import pytest
import torch

from qexport.errors import GateError
from qexport.htp.emit import Emitter
from qexport.htp.emulator import Emulator
from qexport.quantized.model import QuantizedModel
from qexport.verify import distances

from support.checkpoints import make_model
from support.pipeline import compile_file, make_target, quantize, tiny, verify

pytestmark = pytest.mark.xdist_group("lowering")
KV = {"mode": "kv", "prefill": None}


@functools.cache
def wide():
    return quantize(make_model(vocab_size=49_152, num_hidden_layers=3), rounding="nearest")


def with_weight(section_name, key, change):
    class Changed(QuantizedModel):
        def section(self, name):
            section = super().section(name)
            if name == section_name:
                section.weights[key] = dataclasses.replace(section.weights[key], **change(section.weights[key]))
            return section

    return Changed(wide().path)


def refusal(compiled, tokenizer, folder, **changes):
    target = make_target(wide(), **changes)
    with pytest.raises(GateError, match="QNN computes this model wrongly") as caught:
        verify(compile_file(compiled, target, folder), wide(), target, tokenizer)
    assert caught.value.exit_code == 3
    return caught.value


def test_one_saturated_logit(tokenizer, tmp_path):
    faulty = with_weight("head", "lm_head", lambda head: {"scales": head.scales.index_fill(0, torch.tensor(16), 1e-9)})
    assert refusal(faulty, tokenizer, tmp_path, **KV).figures["measure"] in ("norm", "element")


def test_two_swapped_rows(tokenizer, tmp_path):
    order = torch.arange(49_152)
    order[[100, 40_000]] = order[[40_000, 100]]
    faulty = with_weight("head", "lm_head", lambda head: {"codes": head.codes[order], "scales": head.scales[order]})
    assert refusal(faulty, tokenizer, tmp_path, **KV).figures["measure"] == "element"


@pytest.mark.slow
@pytest.mark.parametrize("large", [False, True])
def test_a_wrong_scale_in_the_last_layers_prefill(large, tokenizer, tmp_path, monkeypatch):
    faulty, original = (
        with_weight("layers.2", "mlp.down_proj", lambda down: {"scales": down.scales * 1.25}),
        Emitter._section,
    )

    def wrong_in_prefill(self, name, exposed):
        right = self.model
        if name == "layers.2" and self.signature.method.tokens > 1:
            self.model = faulty.excerpt(right.wiring.layers)
        original(self, name, exposed)
        self.model = right

    monkeypatch.setattr(Emitter, "_section", wrong_in_prefill)
    monkeypatch.setattr("qexport.plan.emulator_runs.LARGE_MODEL", 1000 if large else 10**9)
    assert "the logits in the prefill call" in str(refusal(wide(), tokenizer, tmp_path))


@pytest.mark.slow
def test_a_stale_cache_row(tokenizer, tmp_path, monkeypatch):
    original = Emulator.__call__

    def reads_an_earlier_row(self, method, wires):
        newest, values = int(wires["positions"][0, 0]) - 1, wires["past_values_2"].clone()
        values[:, :, newest] = values[:, :, newest - 1]
        return original(self, method, wires | {"past_values_2": values})

    monkeypatch.setattr(Emulator, "__call__", reads_an_earlier_row)
    assert "the logits in the decode step" in str(refusal(wide(), tokenizer, tmp_path, **KV))


def test_the_right_file_passes(tokenizer, tmp_path):
    target = make_target(wide(), **KV)
    (run,) = verify(compile_file(wide(), target, tmp_path), wide(), target, tokenizer).runs
    assert 0 < run.largest_logit_error < run.largest_logit_allowance < 0.03 and run.kl < run.kl_allowance < 0.005


@pytest.mark.parametrize(
    ("likeliest", "moves", "expected"),
    [
        ([20, 19.5], [0, 0], set()),
        ([20, 19.5], [-0.28, 0.28], {"top_token", "kl"}),
        ([20, 19.9], [0.25, -0.25], {"kl"}),
    ],
)
def test_small_moves_of_the_likeliest_tokens_count_for_what_they_change(likeliest, moves, expected):
    logits = torch.randn(1, 1, 49_152, generator=torch.Generator().manual_seed(0))
    logits[0, 0, :2] = torch.tensor(likeliest)
    moved = logits.clone()
    moved[0, 0, :2] += torch.tensor(moves)
    found = list(distances.distances({"logits": moved}, {"logits": logits}, tiny()))
    quiet = {distance.measure: 0.0 for distance in found}
    assert {one.measure.name for one in found if (one.rows > one.allowances(quiet)).any()} == expected
