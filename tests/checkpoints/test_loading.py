import json
import os

import psutil
import pytest
import torch

from qexport.checkpoints import loading
from qexport.checkpoints.architecture import families
from qexport.checkpoints.precision import let_go, mark_mapped
from qexport.checkpoints.reference import reference_model
from qexport.checkpoints.source import Source
from qexport.errors import InputError
from qexport.models.sections import Decoder
from qexport.runners import runner_prompt
from qexport.tokenizer.tokenizer import Tokenizer
from qexport.verify.float_check import check_parity

from support.checkpoints import edit_tensors, make_model, make_tokenizer, save_checkpoint
from support.pipeline import CONTEXT, error, float_logits


def loaded(folder, adapter=None):
    return loading.load_model(Source(location=str(folder)), adapter and Source(location=str(adapter)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("piece", [1000, 10**9], ids=["in pieces", "whole"])
def test_sharded_half_precision_computes_in_float32(dtype, piece, tmp_path, monkeypatch):
    monkeypatch.setattr("qexport.host.matmul.PIECE_WEIGHTS", piece)
    expected = make_model(tie_word_embeddings=True)
    for weight in expected.parameters():
        weight.data = weight.data.to(dtype).float()
    save_checkpoint(tmp_path, make_model(tie_word_embeddings=True).to(dtype), max_shard_size="60KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    model = loaded(tmp_path)
    assert error(float_logits(model), float_logits(expected)) < 1e-5
    assert {weight.dtype for weight in model.parameters() if weight.dim() == 2} == {dtype}
    decoder = Decoder(model, CONTEXT)
    assert check_parity(decoder, decoder.section) < 1e-4


@pytest.mark.parametrize("usual", [torch.bfloat16, torch.float16])
def test_a_few_tensors_of_other_types_are_not_rounded_and_leave_the_rest_mapped(usual, tmp_path):
    mixed = make_model().to(usual)
    mixed.model.layers[1].mlp.up_proj.to(torch.float16 if usual == torch.bfloat16 else torch.bfloat16)
    for name, weight in mixed.named_parameters():
        if "norm" in name or "lm_head" in name:
            weight.data = weight.data.float() * 1.001
    source = Source(location=str(save_checkpoint(tmp_path, mixed)))
    for model in (loading.load_model(source), reference_model(source, None)):
        torch.testing.assert_close(model.state_dict(), mixed.state_dict(), rtol=0, atol=0, check_dtype=False)
        assert model.model.layers[1].mlp.down_proj.weight.dtype == usual


def resident_bytes(file):
    return sum(area.rss for area in psutil.Process().memory_maps() if area.path == str(file))


def test_weights_leave_memory_once_they_are_used(tmp_path):
    file = save_checkpoint(tmp_path, make_model(hidden_size=512, intermediate_size=4096)) / "model.safetensors"
    model = loaded(tmp_path)
    assert torch.equal(float_logits(model), float_logits(model))
    Decoder(model, CONTEXT).section("layers.0")
    assert resident_bytes(file) < 0.3 * file.stat().st_size
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert resident_bytes(file) > 0.9 * file.stat().st_size


def test_a_weight_that_was_changed_in_memory_is_not_read_from_disk_again(checkpoint):
    model = loading.load_base(Source(location=str(checkpoint)))
    model.lm_head.weight.data.fill_(3.0)
    mark_mapped(model)
    for weight in model.parameters():
        let_go(weight)
    assert (model.lm_head.weight == 3.0).all()


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_pytorch_bin_is_read_as_weights_only(tmp_path):
    model = make_model()
    (save_checkpoint(tmp_path, model) / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert error(float_logits(loaded(tmp_path)), float_logits(model)) < 1e-5
    torch.save(model.state_dict() | {"extra": RunsCode(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="would run code"):
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_remote_code_is_never_run(tmp_path):
    save_checkpoint(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="never runs a checkpoint's own code"):
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks tensors {UP}"),
        (lambda tensors: tensors.update(stray=torch.ones(2)), "unexpected tensors stray"),
        (lambda tensors: tensors.update({UP: torch.ones(3, 3)}), f"another shape .* {UP}"),
        (lambda tensors: tensors[UP][2, 3].fill_(torch.nan), f"{UP} holds NaN"),
        (lambda tensors: tensors[UP][2, 3].fill_(-torch.inf), f"{UP} holds NaN or infinite"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, tmp_path):
    edit_tensors(save_checkpoint(tmp_path) / "model.safetensors", change)
    with pytest.raises(InputError, match=message):
        loaded(tmp_path)


def tokenizer_with(template, folder):
    make_tokenizer(template).save_pretrained(folder)
    return Tokenizer(folder)


def test_a_chat_template_runs_in_the_sandbox(tmp_path):
    with pytest.raises(InputError, match=r"chat template .* unsafe"):
        tokenizer_with("{{ messages.__class__.__base__.__subclasses__() }}", tmp_path).prompt("Hi")


TURN = "{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("family", "template", "expected"),
    [
        ("llama", None, ("llama2", True)),
        ("qwen3", None, ("llama2", True)),
        ("qwen2", f"<|im_start|>user\n{TURN}<|im_end|>\n<|im_start|>assistant{{{{ '\n' }}}}", ("smollm3", True)),
        ("qwen3", f"Be brief.<|im_start|>user\n{TURN}<|im_end|>\n<|im_start|>assistant", ("qwen3", False)),
        ("llama", f"<|user|>{TURN}<|end|><|assistant|>", ("llama2", False)),
        ("mistral", f"[INST] {TURN} [/INST]", ("llama2", False)),
        ("gemma3_text", None, ("gemma3", False)),  # only these names pass the second mask
    ],
)
def test_the_runners_version_follows_the_template(family, template, expected, tmp_path):
    assert runner_prompt.choose_version(tokenizer_with(template, tmp_path), families()[family]) == expected
