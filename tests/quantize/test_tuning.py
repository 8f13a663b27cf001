"""Distillation, on a model whose scales were put wrong."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from qexport.artifact.model import QuantizedModel
from qexport.bundle.manifest import QUANTIZED
from qexport.events import Notice, Progress, Reporter
from qexport.host.cache import Entry
from qexport.models.chat import Passage
from qexport.quantize import tuning
from qexport.quantize.effort import Effort
from qexport.runtime.simulation import Simulation

from support.checkpoints import make_model
from support.pipeline import CONTEXT, calibration_windows, drive, emulate, error, kl_from_float, random_tokens, tiny

pytestmark = pytest.mark.xdist_group("lowering")
STEPS = 24
SCALES_ONLY, WITH_CODES = Effort(), Effort(True, 3, 200)


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    tensors, path = load_file(tiny().path), tmp_path_factory.mktemp("spoilt") / QUANTIZED
    tensors |= {key: 1.02 * scales for key, scales in tensors.items() if key.endswith("_proj/scales")}
    save_file(tensors, path, safe_open(tiny().path, "pt").metadata())
    return QuantizedModel(path)


def tune(model, name, listener=lambda event: None, effort=SCALES_ONLY, steps=STEPS):
    entry, held_out = Entry("test", name), [Passage(random_tokens(40), list(range(10, 40)))]
    tuner = tuning.Tuner(model, make_model(), "cpu", effort)
    result = tuner.tune(calibration_windows(), held_out, steps * CONTEXT, entry, Reporter(listener, "Tune"))
    return result, QuantizedModel(entry.folder / QUANTIZED)


def test_it_moves_toward_float_keeps_the_codes_and_resumes(spoilt, tmp_path):
    events = []
    result, tuned = tune(spoilt, "tuned", events.append)
    assert result.kept and result.tokens == STEPS * CONTEXT
    assert kl_from_float(tuned, make_model()) < 0.6 * kl_from_float(spoilt, make_model())
    assert sum("KL is" in event.text for event in events if isinstance(event, Notice)) == tuning.REPORTS
    before, after = load_file(spoilt.path), load_file(tuned.path)
    assert all(key.endswith("/scales") for key in before if not torch.equal(before[key], after[key]))
    assert error(drive(emulate(tuned, tmp_path)), drive(Simulation(tuned).session())) < 0.01

    def stop_near_the_end(event):
        if event == Progress("Tune", STEPS - 2, STEPS):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(spoilt, "tuned-in-two-runs", stop_near_the_end)
    events.clear()
    again, resumed = tune(spoilt, "tuned-in-two-runs", events.append)
    assert [event.done for event in events if isinstance(event, Progress)] == [STEPS - 2, STEPS - 1]
    assert again == result and resumed.path.read_bytes() == tuned.path.read_bytes()
