"""`generate` and `chat`."""

import collections
import io
import json
import sys

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from qexport.data.conversations import Conversation
from qexport.events import Generated, Notice, ignore
from qexport.inference.generator import Generator, sample
from qexport.inference.requests import Decoding
from qexport.inference.session import FloatSession
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.worker import talk

from support.checkpoints import make_model
from support.inprocess import run

IM_START, IM_END = 1, 2


def decoding(max_tokens=8, temperature=0.0, top_p=0.9, seed=0):
    return Decoding(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)


class Scripted:
    """A session whose likeliest tokens are given."""

    stride = 1

    def __init__(self, script, context=64):
        self.script, self.context = iter(script), context

    def reset(self):
        pass

    def feed(self, tokens):
        return torch.nn.functional.one_hot(torch.tensor([next(self.script)]), 320).float()


def test_sampling_has_the_distribution_of_transformers():
    logits, random = torch.tensor([0.0, 2.0, 1.0, 1.5, -1.0]), torch.Generator().manual_seed(0)
    expected = TopPLogitsWarper(0.8)(None, TemperatureLogitsWarper(0.7)(None, logits[None]))[0].softmax(-1)
    settings = decoding(temperature=0.7, top_p=0.8)
    counts = collections.Counter(sample(logits, settings, random) for _ in range(3000))
    assert set(counts) == {1, 3}
    assert [counts[token] / 3000 for token in range(5)] == pytest.approx(expected.tolist(), abs=0.03)


def test_special_tokens_are_shown_and_the_end_is_the_runners(checkpoint):
    tokenizer = Tokenizer(checkpoint)
    stone = tokenizer.encode("石")  # three tokens, none of which is a character

    def answer(script, context=64):
        events = []
        result = Generator(Scripted(script, context), tokenizer, {IM_END}, decoding()).answer([5, 6], events.append)
        assert "".join(event.text for event in events) == result.text
        return result.text, result.stop_reason, result.stop_id

    assert answer([IM_START, *stone, IM_END]) == ("<|im_start|>石", "stop_token", IM_END)
    assert answer([IM_END, *stone, IM_END]) == ("<|im_end|>石", "stop_token", IM_END)
    assert answer([IM_START] * 9) == ("<|im_start|>" * 8, "max_tokens", None)
    assert answer(stone * 3, context=5) == ("石", "context", None)


def test_the_stop_tokens_are_the_runners_and_not_the_generation_configs(bundle):
    tokenizer = Tokenizer(bundle.path)
    assert bundle.manifest.settings.runner.stops(bundle.manifest.runner, tokenizer) == {IM_END}
    # An older manifest does not record them.
    as_llama = bundle.manifest.runner.model_copy(update={"decoder_model_version": "llama3", "runner_stops": None})
    assert bundle.manifest.settings.runner.stops(as_llama, tokenizer) == {IM_END, *tokenizer.encode("<")}


def test_a_later_prompt_reads_only_what_is_new_and_gets_transformers_answer(checkpoint):
    model, fed = make_model(), []
    session = FloatSession(model, 64)
    feed = session.feed
    session.feed = lambda tokens: fed.append(len(tokens)) or feed(tokens)
    generator = Generator(session, Tokenizer(checkpoint), set(), decoding(4))
    first = generator.answer([5, 6, 7], ignore)
    for prompt, read in (([5, 6, 7, *first.ids, 8, 9], 3), ([5, 9, 7], 3)):
        fed.clear()
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
        assert generator.answer(prompt, ignore).ids == expected.tolist() and fed[0] == read


def test_generate_takes_messages_and_repeats_a_seed(bundle, tmp_path, capsys):
    (tmp_path / "m.json").write_text(json.dumps([{"role": "user", "content": "rain"}]), encoding="utf-8-sig")
    flags = [
        "--messages",
        tmp_path / "m.json",
        "--system",
        "wait",
        "--temperature",
        1.5,
        "--top-p",
        1,
        "--max-tokens",
        8,
    ]
    result = json.loads(run(capsys, "generate", bundle.path, *flags, "--backend", "float", "--json").out)
    text = "<|im_start|>system\nwait<|im_end|>\n<|im_start|>user\nrain<|im_end|>\n<|im_start|>assistant\n"
    assert result["prompt_ids"] == Tokenizer(bundle.path).encode(text)
    again, other = (
        talk.generate(bundle, "float", text, decoding(8, 1.5, 1, seed), False, [], ignore).model_dump()
        for seed in (result["seed"], result["seed"] + 1)
    )
    assert again == result and other["ids"] != result["ids"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "nothing to answer"),
        (["--prompt", "a", "--temperature", "nan"], "temperature"),
        (["--prompt", "a", "--top-p", 0], "top_p"),
        (["--prompt", "a", "--system", "b", "--no-chat"], "need the chat template"),
        (["--prompt", "caf\udce9"], "is not UTF-8"),
        (["--messages", "absent.json"], "No such file"),
    ],
)
def test_a_wrong_request_is_refused(bundle, capsys, flags, words):
    result = run(capsys, "generate", bundle.path, *flags)
    assert result.code == 2 and words in result.words


def test_chat_answers_each_turn_in_one_worker(bundle, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"rain\n\n{'x' * 70_000}\nboats\n"))
    result = run(capsys, "chat", bundle.path, "--backend", "float", "--max-tokens", 1, "--json")
    messages = json.loads(result.out)["messages"]
    assert [message["content"] for message in messages[::2]] == ["rain", "boats"] and "was left out" in result.words
    for turn in (1, 3):
        alone = talk.generate(bundle, "float", Conversation(messages=messages[:turn]), decoding(1), True, [], ignore)
        assert messages[turn] == {"role": "assistant", "content": alone.text}


def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt(bundle):
    events, start = [], Conversation(messages=[{"role": "system", "content": "wait"}])
    transcript = talk.chat(bundle, "float", start, ["rain", "boats"], decoding(4), [], events.append)
    alone = talk.generate(
        bundle, "float", Conversation(messages=[transcript[0], transcript[3]]), decoding(4), True, [], ignore
    )
    assert len(transcript) == 5 and transcript[4]["content"] == alone.text
    assert Notice("A prompt may have 48 tokens, so the oldest turns were dropped.") in events
    assert "".join(event.text for event in events if isinstance(event, Generated)).endswith(alone.text)
