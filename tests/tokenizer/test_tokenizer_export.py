"""Whole exports of checkpoints whose tokenizers the runner cannot take as transformers saves them."""

import shlex

import numpy
import pytest
import tokenizers
import torch
from pytorch_tokenizers import CppHFTokenizer
from transformers import AutoTokenizer

import qexport

from support.checkpoints import make_model, make_tokenizer, save_checkpoint
from support.llama_tokenizer import sentencepiece_folder


def test_a_tokenizer_that_the_runner_cannot_load_fails_the_export(tmp_path, tiny_options):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Nmt()
    checkpoint = save_checkpoint(tmp_path / "model", tokenizer=tokenizer)
    with pytest.raises(qexport.GateError, match=r"runner cannot load the tokenizer.*Nmt"):
        qexport.export(checkpoint, "SM8550", out=tmp_path / "out", **tiny_options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_llama_2_bundle_answers_as_transformers_does(tmp_path, tiny_options):
    source, model = sentencepiece_folder(tmp_path / "model"), make_model()
    model.save_pretrained(source)
    bundle = qexport.export(source, "SM8550", out=tmp_path / "out", recipe="16a8w", mode="kv", **tiny_options)
    readme = (bundle.path / "README.md").read_text(encoding="utf-8")
    command = shlex.split(next(line for line in readme.splitlines() if line.startswith("./qnn_llama_runner")))
    device, original = CppHFTokenizer(), AutoTokenizer.from_pretrained(source)
    device.load(str(bundle.path / command[command.index("--tokenizer_path") + 1]))

    hello = original.apply_chat_template([{"role": "user", "content": "Hello!"}], add_generation_prompt=True)
    example = bundle.path / command[command.index("--tokenized_prompt") + 1]
    assert numpy.fromfile(example, "<u8").tolist() == hello["input_ids"]

    prompt = "the river carries"
    ids = device.encode(prompt, 1, 0)
    assert ids == original.encode(prompt)
    best = int(model(torch.tensor([ids])).logits[0, -1].argmax())
    answer = bundle.generate(prompt, max_tokens=1, chat=False, backend="emulator")
    assert answer.strip() == original.decode([best]).strip() != ""
