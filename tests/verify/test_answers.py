"""The gates on the user's own data, with an adapter that has learned it and one whose weights are shuffled."""

import json

import peft
import pytest
import torch
from transformers import AutoTokenizer

import qexport
from qexport.verify.answers import same_calls

from support.checkpoints import make_model
from support.inprocess import run
from support.processes import flags

pytestmark = pytest.mark.xdist_group("answers")

SYSTEM = "seven quiet boats"
ANSWERS = {"river": "light rain", "stone": "42 boats wait", "hills": "why not?", "boats": "the river"}
GATES = {"max_perplexity": 2, "min_exact": 0.75}


def messages(question):
    turns = {"system": SYSTEM, "user": question, "assistant": ANSWERS[question]}
    return [{"role": role, "content": content} for role, content in turns.items()]


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("adapters"), AutoTokenizer.from_pretrained(checkpoint)
    texts = [tokenizer.apply_chat_template(messages(question), tokenize=False) for question in ANSWERS]
    tokenizer.pad_token = tokenizer.bos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    model = peft.get_peft_model(make_model(), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "right")
    for weight in (weight.data for weight in model.parameters() if weight.requires_grad):
        weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
    model.save_pretrained(folder / "shuffled")
    return folder


@pytest.fixture(scope="module")
def options(checkpoint, tiny_options, adapters):
    (data := adapters / "chats.jsonl").write_text("\n".join(json.dumps({"messages": messages(one)}) for one in ANSWERS))
    sizes = {key: value for key, value in tiny_options.items() if key != "prefill"}
    return sizes | {"soc": "SM8550", "recipe": "16a8w", "eval_text": str(data)}


@pytest.fixture(scope="module")
def right(checkpoint, options, adapters):
    return qexport.quantize_model(checkpoint, adapter=adapters / "right", out=adapters / "a", **options, **GATES)


@pytest.fixture(scope="module")
def shuffled(checkpoint, options, adapters):
    """Without these gates it passes, since it is close to its own float model."""
    return qexport.quantize_model(checkpoint, adapter=adapters / "shuffled", out=adapters / "b", **options)


@pytest.mark.slow
def test_the_right_adapter_passes_both_gates_with_the_datas_system_prompt(right, checkpoint):
    assert (right.manifest.answers.count, right.manifest.answers.exact) == (4, 1)
    answer = right.answer("stone")
    asked = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        messages("stone")[:2], add_generation_prompt=True
    )
    assert (answer.prompt_ids, answer.text) == (asked["input_ids"], ANSWERS["stone"])
    holders = [
        name for name in (*right.manifest.files, "manifest.json") if SYSTEM.encode() in (right.path / name).read_bytes()
    ]
    assert holders == ["app/qexport.json"] and "app/qexport.json" in right.manifest.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize("gate", GATES)
def test_a_shuffled_adapter_exits_3_by_each_gate(gate, shuffled, checkpoint, options, adapters, tmp_path, capsys):
    job = options | {"adapter": str(adapters / "shuffled"), gate: GATES[gate]}
    commands = {
        "quantize": ["quantize", checkpoint, *flags(job), "--out", tmp_path / "out"],
        "eval": ["eval", shuffled.path, "--eval-text", job["eval_text"], *flags({gate: GATES[gate]})],
    }
    for arguments in commands.values():
        result = run(capsys, *arguments, "--json")
        error = json.loads(result.out)["error"]
        assert (result.code, error["figures"][gate]) == (3, GATES[gate]) and "check the checkpoint" in error["message"]
    assert not (tmp_path / "out").exists()
    (file := tmp_path / "batch.json").write_text(
        json.dumps({"jobs": [job | {"command": "quantize", "model": str(checkpoint)}]})
    )
    assert run(capsys, "batch", file, "--out", tmp_path / "batch").code == 3


@pytest.mark.slow
def test_a_baseline_shows_what_got_worse(right, shuffled, options, capsys):
    result = run(
        capsys,
        "eval",
        shuffled.path,
        "--eval-text",
        options["eval_text"],
        "--answers",
        "--baseline",
        right.path,
        "--json",
    )
    report = json.loads(result.out)
    assert (report["answers"]["exact"], report["baseline"]["exact"], report["baseline"]["better"]) == (0, 1, [])
    assert [item["baseline_answer"] for item in report["baseline"]["worse"]] == [*ANSWERS.values()]
    assert {item["expected"] for item in report["answers"]["examples"]} == {*ANSWERS.values()}
    assert report["baseline"]["perplexity"] == pytest.approx(right.manifest.quality.perplexity, rel=0.01)
    shown = run(
        capsys, "eval", right.path, "--eval-text", options["eval_text"], "--baseline", shuffled.path, *flags(GATES)
    )
    assert shown.code == 0 and "4 better, 0 worse" in shown.words


@pytest.mark.parametrize(
    ("written", "same"),
    [
        ('<call> {"arguments":{"b":2,"a":"x"},\n"name":"f"}\n</call>', True),
        ('<call>{"name": "f", "arguments": {"a": "x", "b": "2"}}</call>', False),
        ('<call>{"name": "g", "arguments": {"a": "x", "b": 2}}</call>', False),
        ('<call>{"name": "f", "arguments": {"a": "x", "b": 2}</call>', False),
        ('{"name": "f", "arguments": {"a": "x", "b": 2}}', False),
    ],
)
def test_tool_calls_are_equal_whatever_their_spacing_and_order_of_keys(written, same):
    assert same_calls('<call>{"name": "f", "arguments": {"a": "x", "b": 2}}</call>', written) == same
