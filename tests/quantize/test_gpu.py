"""What runs on a GPU, beside the same work on the CPU. Without one these are skipped. They need no QNN."""

import uuid

import pytest
import torch

from qexport.bundle.manifest import QUANTIZED
from qexport.checkpoints import placement
from qexport.checkpoints.precision import compute_in_float32
from qexport.data.chat import Passage
from qexport.host.cache import Entry
from qexport.inference.session import FloatSession
from qexport.models.sections import Decoder
from qexport.quantize.quantizer import quantize_model
from qexport.quantize.sensitivity import measure_sensitivities
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Simulation
from qexport.verify import quality, samples

from support.checkpoints import make_model
from support.families import CASES
from support.tokens import CONTEXT, calibration_windows, make_recipe, quiet, random_tokens

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
GPU = "cuda"
PASSAGES = [Passage(random_tokens(CONTEXT, seed), list(range(CONTEXT))) for seed in range(8)]


def float_model(family, device="cpu"):
    model = make_model(family, **CASES[family][0]).requires_grad_(False)
    compute_in_float32(model)
    return placement.placed(model, device)


def quantized(family, device, recipe="16a4w_block", **changes):
    entry, decoder = Entry("test", uuid.uuid4().hex), Decoder(float_model(family), CONTEXT)
    quantize_model(decoder, calibration_windows(), make_recipe(recipe, **changes), entry, quiet, device)
    return QuantizedModel(entry.folder / QUANTIZED)


def report(family, model, device):
    reference, simulation = FloatSession(float_model(family, device), CONTEXT, device), Simulation(model, device)
    prompts = [random_tokens(5), random_tokens(9)]
    steps = samples.float_steps(reference, prompts), samples.simulated_steps(simulation, prompts)
    return quality.compare_simulation(reference, simulation, PASSAGES, "", quiet).kl, [step(prompts) for step in steps]


@pytest.mark.parametrize("family", CASES)
def test_each_family_is_rounded_and_measured_as_on_the_cpu(family):
    on_cpu, on_gpu = quantized(family, "cpu"), quantized(family, GPU)
    kl, answers = report(family, on_gpu, "cpu")
    assert kl == pytest.approx(report(family, on_cpu, "cpu")[0], rel=0.2)  # other codes, which are as good
    assert report(family, on_gpu, GPU) == (pytest.approx(kl, rel=0.01), answers)


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_an_8_bit_cache_with_r3(family):
    on_cpu, on_gpu = (quantized(family, device, "16a4w", kv_bits=8, r3=True) for device in ("cpu", GPU))
    assert report(family, on_gpu, GPU)[0] == pytest.approx(report(family, on_cpu, "cpu")[0], rel=0.2)


@pytest.mark.parametrize("family", ["llama", "lfm2", "gemma4_text"])
def test_sensitivities_are_the_cpus(family):
    decoder, recipe = Decoder(float_model(family), CONTEXT), make_recipe("16a8w")
    expected, actual = (
        measure_sensitivities(decoder, calibration_windows(), recipe, quiet, device) for device in ("cpu", GPU)
    )
    assert actual.cache == pytest.approx(expected.cache, rel=0.02)
    for ours, theirs in zip(actual.sections, expected.sections, strict=True):
        assert ours == {role: pytest.approx(costs, rel=0.02) for role, costs in theirs.items()}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_float_model_that_does_not_fit_gives_the_same(family, monkeypatch):
    model = quantized(family, "cpu")
    kl, answers = report(family, model, GPU)
    monkeypatch.setattr(placement, "FREE_SHARE", 0)
    assert not any(weight.is_cuda for weight in float_model(family, GPU).parameters())
    assert report(family, model, GPU) == (pytest.approx(kl, rel=1e-3), answers)
