"""Distillation: of scales that were put wrong, and of 4-bit codes."""

import functools

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from qexport.bundle.manifest import QUANTIZED
from qexport.checkpoints.architecture import read_architecture
from qexport.data.chat import Passage
from qexport.events import Notice, Progress, Reporter
from qexport.host.cache import Entry
from qexport.inference.session import simulated_session
from qexport.quantize import tuning
from qexport.quantize.gpu_budget import GpuBudget, budget_within, bytes_to_move_codes
from qexport.quantize.own_text import PROMPT_TOKENS, write_windows
from qexport.quantize.student import Student, movable_codes, round_all
from qexport.quantized.model import QuantizedModel
from qexport.quantized.simulation import Simulation

from support.checkpoints import make_model
from support.families import CASES
from support.pipeline import drive, emulate, error, kl_from_float, quantize, tiny
from support.tokens import CONTEXT, calibration_windows, random_tokens

pytestmark = pytest.mark.xdist_group("lowering")
STEPS = 24
SCALES_ONLY, WITH_CODES = GpuBudget(), GpuBudget(True, 8, 200)


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    tensors, path = load_file(tiny().path), tmp_path_factory.mktemp("spoilt") / QUANTIZED
    tensors |= {key: 1.02 * scales for key, scales in tensors.items() if key.endswith("_proj/scales")}
    save_file(tensors, path, safe_open(tiny().path, "pt").metadata())
    return QuantizedModel(path)


def tune(model, name, listener=lambda event: None, budget=SCALES_ONLY, steps=STEPS):
    entry, held_out = Entry("test", name), [Passage(random_tokens(40), list(range(10, 40)))]
    tuner = tuning.Tuner(model, make_model(), "cpu", budget)
    result = tuner.tune(calibration_windows(), held_out, steps * CONTEXT, entry, Reporter(listener, "Tune"))
    return result, QuantizedModel(entry.folder / QUANTIZED)


def stopping_at(done, total):
    def listener(event):
        if event == Progress("Tune", done, total):
            raise KeyboardInterrupt

    return listener


def test_it_moves_toward_float_keeps_the_codes_and_resumes(spoilt, tmp_path):
    events = []
    result, tuned = tune(spoilt, "tuned", events.append)
    assert result.kept and result.tokens == STEPS * CONTEXT
    assert kl_from_float(tuned, make_model()) < 0.6 * kl_from_float(spoilt, make_model())
    assert sum("KL is" in event.text for event in events if isinstance(event, Notice)) == tuning.REPORTS
    before, after = load_file(spoilt.path), load_file(tuned.path)
    assert all(key.endswith("/scales") for key in before if not torch.equal(before[key], after[key]))
    assert error(drive(emulate(tuned, tmp_path)), drive(simulated_session(tuned))) < 0.01

    with pytest.raises(KeyboardInterrupt):
        tune(spoilt, "tuned-in-two-runs", stopping_at(STEPS - 2, STEPS))
    events.clear()
    again, resumed = tune(spoilt, "tuned-in-two-runs", events.append)
    assert [event.done for event in events if isinstance(event, Progress)] == [STEPS - 2, STEPS - 1]
    assert again == result and resumed.path.read_bytes() == tuned.path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["16a4w", "16a4w_block"])
def test_codes_get_closer_than_scales_alone_and_are_what_the_emulator_runs(recipe, tmp_path, monkeypatch):
    result, tuned = tune(tiny(recipe), f"{recipe}-codes", budget=WITH_CODES, steps=8 * 200)
    monkeypatch.setattr(tuning, "CODE_TRAVEL", 0)
    _, scaled = tune(tiny(recipe), f"{recipe}-scales", budget=WITH_CODES, steps=8 * 200)
    assert kl_from_float(tuned, make_model()) < 0.95 * kl_from_float(scaled, make_model())

    sections = [(tiny(recipe).section(name), tuned.section(name)) for name in tuned.wiring.sections]
    pairs = [(old.weights[key].codes, new.weights[key].codes) for old, new in sections for key in old.weights]
    assert result.changed_codes == sum(int((old != new).sum()) for old, new in pairs) > 0
    assert error(drive(emulate(tuned, tmp_path)), drive(simulated_session(tuned))) < 0.01


def test_with_codes_it_resumes_while_writing_and_while_tuning(monkeypatch):
    monkeypatch.setattr(tuning, "STEPS_A_SAVE", 4)
    monkeypatch.setattr(tuning, "FASTEST_CODES", 0.2)
    run = functools.partial(tune, tiny("16a4w"), budget=GpuBudget(True, 5, 30), steps=8 * 10)
    result, tuned = run("codes-in-one-run")
    for stop in (stopping_at(38, 80), stopping_at(9, 10)):
        with pytest.raises(KeyboardInterrupt):
            run("codes-in-three-runs", stop)
    events = []
    monkeypatch.setattr(tuning, "write_windows", None)  # all of the text is stored by now
    again, resumed = run("codes-in-three-runs", events.append)
    assert [event.done for event in events if isinstance(event, Progress) and event.total == 10] == [8, 9]
    assert again == result and result.changed_codes and resumed.path.read_bytes() == tuned.path.read_bytes()
    assert not list(resumed.path.parent.glob("*.pt*"))


def test_a_run_too_short_to_judge_a_code_changes_none():
    assert not tune(tiny("16a4w"), "short", budget=WITH_CODES, steps=8 * 8)[0].changed_codes


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "lfm2", "qwen3_5_text"])
def test_windows_side_by_side_get_the_simulations_logits(family):
    model, windows = quantize(make_model(family, **CASES[family][0]), "16a4w"), calibration_windows()[:2]
    with torch.no_grad():
        actual = Student(model, "cpu", True).logits(torch.tensor(windows), round_all)
    for logits, window in zip(actual, windows, strict=True):
        session = simulated_session(model)
        session.call = Simulation(model).unrounded()
        assert error(logits, session.feed(window)) < 0.02


def test_own_text_goes_on_from_the_examples_with_tokens_that_the_model_finds_likely(monkeypatch):
    monkeypatch.setattr("qexport.quantize.own_text.PASSAGE_TOKENS", 72)
    model, examples = make_model(), torch.tensor(calibration_windows(100))
    written = write_windows(model, examples, 40, seed=1)
    assert written.shape == (40, 100) and len(written.unique(dim=0)) == 40
    prompts = examples.unfold(1, PROMPT_TOKENS, 1)
    assert all(row[:PROMPT_TOKENS].tolist() in prompts[:, 0].tolist() for row in written[::2])
    assert all(row[72:].tolist() in prompts[..., :28].flatten(0, 1).tolist() for row in written)

    chances = model(written[:, :71]).logits[:, PROMPT_TOKENS - 1 :].log_softmax(-1).detach()
    drawn, expected = chances.gather(2, written[:, PROMPT_TOKENS:72, None]), (chances.exp() * chances).sum(-1)
    assert abs(drawn.mean() - expected.mean()) < 0.1  # tokens at random would be lower by 1


def test_codes_move_only_where_there_are_some_and_they_fit():
    model, codes = read_architecture(make_model().config.to_diff_dict(), "tiny"), movable_codes(tiny("16a4w"))
    assert codes == model.layers * model.layer_weights and not movable_codes(tiny())
    least = bytes_to_move_codes(model, codes, CONTEXT)
    assert budget_within(least - 1, model, codes, CONTEXT) == budget_within(10**12, model, 0, CONTEXT) == GpuBudget()
    assert budget_within(least, model, codes, CONTEXT)[:2] == (True, 1)
    assert budget_within(10 * least, model, codes, CONTEXT).windows_at_once >= 8


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (64, 4)])
def test_a_step_has_four_threads_but_no_more_than_there_are_cores(cores, threads, monkeypatch):
    monkeypatch.setattr(tuning, "cores", lambda: cores)
    tuner, seen = tuning.Tuner(tiny(), make_model(), "cpu", SCALES_ONLY), []
    tuner.teacher.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    held_out = [Passage(random_tokens(8), [7])]
    tuner.tune(calibration_windows(), held_out, 1, Entry("test", f"{cores}-cores"), Reporter(lambda event: None, ""))
    assert seen[1] == threads  # between the two held-out passes
