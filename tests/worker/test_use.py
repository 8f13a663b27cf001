"""Generating from, evaluating and verifying a bundle."""

import dataclasses
import json
import math

import pytest
import torch
from lm_eval.api.instance import Instance

from qexport.bundle.stored import EvalRequest
from qexport.commands.output import printable
from qexport.data.chat import Passage
from qexport.data.eval_set import Prompt
from qexport.errors import GateError, QexportError
from qexport.inference.harness import SessionLM
from qexport.inference.requests import Decoding
from qexport.inference.session import FloatSession
from qexport.plan.options import ExportOptions
from qexport.quant_recipes.recipe import find_recipe
from qexport.quant_recipes.socs import find_soc
from qexport.quantized.model import QuantizedModel, read_header
from qexport.quantized.simulation import Simulation
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify import quality
from qexport.verify.advice import advice
from qexport.worker import emulation, evaluation, talk

from support.checkpoints import make_model, prose
from support.pipeline import quantize, quiet, random_tokens
from support.wikitext import local_wikitext

GREEDY = Decoding(max_tokens=24, temperature=0, top_p=1, seed=0)
TASK = """
task: mine
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: "{{ask}}"
doc_to_target: " {{answer}}"
metric_list: [{metric: perplexity}]
"""


def test_figures_agree_with_transformers_and_torch():
    exact, other, windows = make_model(), make_model(rms_norm_eps=0.01), [random_tokens(600), random_tokens(30, 2)]
    passages = [Passage(window, list(range(len(window)))) for window in windows]
    measured = quality.compare(FloatSession(exact, 600), FloatSession(other, 600), passages, "random", "sim", quiet)
    with torch.no_grad():
        ours, theirs = (
            [model(torch.tensor([w]), labels=torch.tensor([w])) for w in windows] for model in (other, exact)
        )
    perplexity, reference = (math.exp((599 * long.loss + 29 * short.loss) / 628) for long, short in (ours, theirs))
    ours, theirs = (torch.cat([result.logits[0] for result in side]).log_softmax(-1) for side in (ours, theirs))
    kl = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)
    assert measured.perplexity == pytest.approx(perplexity, 1e-4)
    assert measured.perplexity_change == pytest.approx(perplexity / reference - 1, abs=1e-4)
    assert measured.kl == pytest.approx(kl.mean().item(), 1e-3)
    assert measured.kl_by_position[1] == pytest.approx(kl[512:600].mean().item(), 1e-3)
    assert measured.top1_agreement == pytest.approx(
        (ours.argmax(1) == theirs.argmax(1)).float().mean().item(), abs=0.005
    )


def judge(bundle, measured, max_kl):
    header = read_header(bundle.path / "quantized.safetensors")
    return quality.judge(measured, max_kl, lambda: advice(header, bundle.manifest.recipe, find_soc("SM8550")))


def test_loops_and_a_kl_over_a_quarter_are_refused_with_advice(bundle):
    assert quality.is_loop([9, 8] + [1, 2, 3, 4] * 3) and quality.is_loop([7] * 12)
    assert not quality.is_loop(list(range(24))) and not quality.is_loop([1, 2, 3] + [7] * 5)
    fine = bundle.manifest.quality.model_copy(update={"loops": False})
    default = ExportOptions(model="any", soc="any").max_kl
    judge(bundle, fine.model_copy(update={"kl": 0.25}), default)
    for change, words in (({"kl": 0.26}, "is 0.26, and --max-kl is 0.25"), ({"loops": True}, "repeats itself")):
        with pytest.raises(GateError, match=rf"{words}.*layers\.1 \(.*better\.yaml"):
            judge(bundle, fine.model_copy(update=change), default)


@pytest.mark.parametrize(("in_float", "quantized", "loops"), [(0, 1, False), (0, 2, True), (2, 3, False), (1, 3, True)])
def test_a_model_loops_if_most_answers_do_where_floats_do_not(
    bundle, tokenizer, monkeypatch, in_float, quantized, loops
):
    written = iter(
        [[7] * 24 if index < count else list(range(24)) for index in range(3)] for count in (in_float, quantized)
    )
    monkeypatch.setattr(quality.samples, "answers", lambda *arguments: next(written))
    models = FloatSession(make_model(), 64), Simulation(QuantizedModel(bundle.path / "quantized.safetensors"))
    report = quality.with_answers(bundle.manifest.quality, *models, tokenizer, [Prompt("", [1, 2])] * 3)
    assert report.loops == loops and all(answer.quantized_cut for answer in report.answers)


def test_the_lm_eval_model_scores_and_generates_as_transformers_does(checkpoint):
    model, tokenizer = make_model(), Tokenizer(checkpoint)
    harness = SessionLM(FloatSession(model, 64), tokenizer, stops=[])
    prompt, whole = (torch.tensor([tokenizer.encode(text)]) for text in ("the river", "the river carries light"))
    labels = whole.masked_fill(torch.arange(whole.shape[1]) < prompt.shape[1], -100)
    ((score, _),) = harness.loglikelihood([Instance("loglikelihood", {}, ("the river", " carries light"), 0)])
    assert score == pytest.approx(-model(whole, labels=labels).loss.item() * (labels >= 0).sum().item(), 1e-4)

    text = tokenizer.decode(model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :].tolist())
    end = [letter for letter in text if letter.isascii()][-1]
    requests = [
        Instance("generate_until", {}, ("the river", {"max_gen_toks": 12, "until": until}), 0) for until in ([], end)
    ]
    assert harness.generate_until(requests) == [text, text.partition(end)[0]]


@pytest.mark.parametrize("key", ["max_gen_toks", "max_new_tokens", "max_tokens"])
def test_a_task_gets_the_special_tokens_and_the_length_that_generate_gives(checkpoint, key):
    model, tokenizer = make_model(), Tokenizer(checkpoint)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.index_fill(-1, torch.tensor(1), 1e4))
    harness = SessionLM(FloatSession(model, 64), tokenizer, stops=[2])
    requests = [Instance("generate_until", {}, ("the river", {key: count}), 0) for count in (1, 40)]
    assert harness.generate_until(requests) == ["<|im_start|>", "<|im_start|>" * 40]


def test_generate_streams_the_answer_of_the_report(cli, bundle):
    answer = bundle.manifest.quality.answers[0]
    result = cli("generate", bundle.path, "--prompt", answer.prompt, "--max-tokens", 24)
    assert result.stdout.split() == printable(answer.quantized_answer).split(), result.stderr
    assert talk.generate(bundle, "float", answer.prompt, GREEDY, True, [], print).text == answer.float_answer


@pytest.mark.slow
def test_eval_on_the_emulator_gives_the_simulations_kl(cli, bundle, tmp_path, monkeypatch):
    (tmp_path / "other.txt").write_text(prose(seed=5), encoding="utf-8")
    local_wikitext(tmp_path, monkeypatch, [{"page": "unused"}])
    (tmp_path / "rows.jsonl").write_text(json.dumps({"ask": "the river", "answer": "carries light"}))
    (tmp_path / "my task.yaml").write_text(TASK)
    flags = [
        "--eval-text",
        "other.txt",
        "--eval-tokens",
        128,
        "--tasks",
        "wikitext,my task.yaml",
        "--limit",
        1,
        "--json",
    ]
    result = cli("eval", bundle.path, *flags, "--backend", "emulator")
    assert result.returncode == 0, result.stderr
    emulated = json.loads(result.stdout)
    simulated = evaluation.evaluate(bundle, "sim", EvalRequest(str(tmp_path / "other.txt"), 128, []), print)
    assert emulated["quality"]["kl"] == pytest.approx(simulated.quality.kl, 0.15)
    exact, rounded = (emulated["tasks"]["wikitext"][name]["bits_per_byte"] for name in ("float", "emulator"))
    assert rounded == pytest.approx(exact, 0.05) and rounded != exact
    prompt, whole = (Tokenizer(bundle.path).encode(text) for text in ("the river", "the river carries light"))
    labels = torch.tensor([[-100] * len(prompt) + whole[len(prompt) :]])
    loss = make_model()(torch.tensor([whole]), labels=labels).loss.item() * (len(whole) - len(prompt))
    assert emulated["tasks"]["mine"]["float"]["perplexity"] == pytest.approx(math.exp(loss), 1e-3)


def test_a_bundle_from_a_newer_qnn_is_not_given_to_the_emulator(bundle):
    newer = dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update={"versions": {"qnn": "2.999.0"}}))
    with pytest.raises(QexportError, match=r"QNN 2\.999\.0 compiled this bundle.*Upgrade"):
        emulation.verify(newer, print)
    with pytest.raises(QexportError, match=r"QNN 2\.999\.0"):
        evaluation.open_session(newer, "emulator")


def test_a_long_template_still_gets_answers(bundle, checkpoint):
    model, tokenizer = make_model(), Tokenizer(checkpoint)
    simulation, before = Simulation(quantize(model, context=160)), bundle.manifest.quality
    prompts = [Prompt("fits", random_tokens(130)), Prompt("too long", random_tokens(150))]
    after = quality.with_answers(before, FloatSession(model, 160), simulation, tokenizer, prompts)
    assert [answer.prompt for answer in after.answers if answer.quantized_answer] == ["fits", "too long"]


def test_the_gate_carries_its_figures(bundle):
    measured = bundle.manifest.quality
    with pytest.raises(GateError) as failure:
        judge(bundle, measured, 1e-9)
    assert (failure.value.figures["kl"], failure.value.figures["max_kl"]) == (measured.kl, 1e-9)
    assert find_recipe(failure.value.figures["recipe_file"]).name == "16a4w_block-better"
