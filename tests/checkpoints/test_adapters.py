"""Adapters as PEFT saves them, against the model that was being trained."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from qexport.checkpoints import loading
from qexport.errors import GateError, InputError

from support.checkpoints import VOCABULARY, edit_json, edit_tensors, make_model, make_tokenizer, save_checkpoint
from support.opening import checked, opened, planned
from support.pipeline import emulate, error, quantize, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied layers

OLD = len(make_tokenizer())
NEW = list(range(OLD, VOCABULARY))
TEXT = [*NEW, *random_tokens(27), *NEW[:5]]
TEMPLATE = "{% for m in messages %}<new0>{{ m.content }}<new1>{% endfor %}"
BOTH = ["embed_tokens", "lm_head"]
# name: (the base model is tied, tokens are added, the adapter's options)
CASES = {
    "plain": (False, False, {}),
    "dora": (False, False, {"use_dora": True}),
    "tied head": (True, False, {"target_modules": ["lm_head"]}),
    "tied embedding": (True, False, {"target_modules": ["embed_tokens"]}),
    "tied both": (True, False, {"target_modules": BOTH}),
    "kept tied": (True, False, {"target_modules": BOTH, "ensure_weight_tying": True}),
    "saved tables": (False, True, {"modules_to_save": BOTH}),
    "saved tied tables": (True, True, {"modules_to_save": BOTH}),
    "saved and kept tied": (True, True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized tied head": (True, True, {"target_modules": ["lm_head"]}),
    "resized only": (False, True, {}),
    "trained rows": (False, True, {"trainable_token_indices": NEW}),
    "trained tied rows": (True, True, {"trainable_token_indices": NEW}),
}


@torch.no_grad()
def train(folder, tied=False, adds_tokens=False, options=None, dtype=torch.float32, **saving):
    """Saves `base` and `adapter` in the folder, and returns the logits of PEFT's model."""
    base = make_model(tie_word_embeddings=tied, vocab_size=OLD if adds_tokens else VOCABULARY).to(dtype)
    model = AutoModelForCausalLM.from_pretrained(save_checkpoint(folder / "base", base), dtype=torch.float32)
    if adds_tokens:
        tokenizer = make_tokenizer(TEMPLATE)
        tokenizer.add_tokens([f"<new{index}>" for index in range(len(NEW))])
        tokenizer.add_special_tokens({"eos_token": "<new1>"})
        tokenizer.save_pretrained(folder / "adapter")
        model.resize_token_embeddings(len(tokenizer))
    options = {"r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "down_proj"]} | (options or {})
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for name, weight in adapted.named_parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight) * (0.03 if "lora_embedding" in name else 0.1))
    adapted.save_pretrained(folder / "adapter", **saving)
    return logits(adapted)


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([TEXT])).logits[0]


def open_both(folder):
    return opened(folder / "base", adapter=folder / "adapter")


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_is_the_trained_one(case, tmp_path):
    expected = train(tmp_path, *CASES[case])
    assert planned(tmp_path / "base", adapter=tmp_path / "adapter").architecture.vocabulary == VOCABULARY
    assert error(logits(checked(open_both(tmp_path))), expected) < 1e-4


@pytest.mark.parametrize("case", ["tied both", "saved tied tables", "trained tied rows"])
def test_the_compiled_file_gives_pefts_logits(case, tmp_path):
    expected = train(tmp_path, *CASES[case])
    session = emulate(quantize(checked(open_both(tmp_path)), "16a16w"), tmp_path)
    session.reset()
    compiled = torch.cat([session.feed(TEXT[:-3]), *(session.feed([token]) for token in TEXT[-3:])])
    assert error(compiled, expected) < 0.04


@pytest.mark.parametrize("saving", [{"save_embedding_layers": False}, {"safe_serialization": False}])
@pytest.mark.parametrize("case", ["trained rows", "saved tied tables"])
def test_new_tokens_on_a_half_precision_model_however_saved(case, saving, tmp_path):
    expected = train(tmp_path, *CASES[case], dtype=torch.bfloat16, **saving)
    assert error(logits(checked(open_both(tmp_path))), expected) < 1e-4


@pytest.mark.parametrize("case", ["plain", "dora"])
def test_a_layer_is_merged_only_in_its_copy(case, tmp_path):
    expected = train(tmp_path, *CASES[case], dtype=torch.bfloat16)
    model = checked(open_both(tmp_path))
    large = [weight for name, weight in model.named_parameters() if weight.dim() == 2 and "lora_" not in name]
    assert {weight.dtype for weight in large} == {torch.bfloat16} and error(logits(model), expected) < 1e-4


def test_a_layer_that_is_left_unmerged_fails_the_float_check(tmp_path, monkeypatch):
    train(tmp_path)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda self: None)
    with pytest.raises(GateError, match="differs from the original"):
        checked(open_both(tmp_path))


def test_the_tokenizer_and_template_are_the_adapters(tmp_path):
    train(tmp_path, *CASES["saved tables"])
    tokenizer = open_both(tmp_path).tokenizer()
    assert tokenizer.prompt("a") == [NEW[0], *tokenizer.encode("a"), NEW[1]]
    assert tokenizer.stop_tokens() == [2, NEW[1]]
    (tmp_path / "adapter/chat_template.jinja").unlink()
    assert open_both(tmp_path).tokenizer().chat_text("a").startswith("<|im_start|>user")


def test_an_adapter_may_bring_only_a_template(tmp_path):
    train(tmp_path)
    (tmp_path / "adapter/chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert open_both(tmp_path).tokenizer().chat_text("a") == "Q: a"


def test_new_tokens_without_their_rows_are_refused(tmp_path):
    train(tmp_path, *CASES["resized only"], save_embedding_layers=False)
    with pytest.raises(InputError, match="save_embedding_layers=True"):
        open_both(tmp_path)


def merged_into_the_shared_tensor(model, adapter):
    return peft.PeftModel.from_pretrained(model, adapter.location).merge_and_unload()


def wrong_new_row(model, adapter, merged=loading._merged):
    model = merged(model, adapter)
    model.get_input_embeddings().weight.data[NEW[2]] = 1.0
    return model


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        ("tied head", merged_into_the_shared_tensor),
        ("plain", lambda model, adapter: model),
        ("saved tables", wrong_new_row),
    ],
)
def test_a_planted_wrong_merge_fails_the_float_check(case, wrong, tmp_path, monkeypatch):
    train(tmp_path, *CASES[case])
    monkeypatch.setattr(loading, "_merged", wrong)
    with pytest.raises(GateError, match="differs from the original"):
        checked(open_both(tmp_path))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"alora_invocation_tokens": [5, 6]}, "aLoRA"),
        ({"arrow_config": {"top_k": 2}}, "Arrow"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"init_lora_weights": "lora_ga"}, "lora_ga"),
        ({"init_lora_weights": "loftq"}, "LoftQ.*merge_and_unload"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
    ],
)
def test_a_kind_that_cannot_be_merged_is_named_in_the_plan(changes, name, checkpoint, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | changes))
    with pytest.raises(InputError, match=name) as refusal:
        planned(checkpoint, adapter=tmp_path)
    assert refusal.value.key == "adapter"


def test_a_bias_that_the_model_has_no_place_for_is_refused(tmp_path):
    train(tmp_path, options={"lora_bias": True})
    with pytest.raises(InputError, match=r"cannot be merged.*lora_bias"):
        checked(open_both(tmp_path))


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    train(tmp_path)
    with pytest.raises(InputError, match="does not fit this model"):
        other = save_checkpoint(tmp_path / "other", make_model(intermediate_size=32))
        checked(opened(other, adapter=tmp_path / "adapter"))
    edit_tensors(tmp_path / "adapter/adapter_model.safetensors", lambda tensors: tensors.popitem())
    with pytest.raises(InputError, match="lacks tensors"):
        checked(open_both(tmp_path))
    edit_json(tmp_path / "adapter/adapter_config.json", modules_to_save=["lm_head"])
    with pytest.raises(InputError, match=r"does not fit .*lm_head"):
        checked(open_both(tmp_path))


def test_a_base_beside_its_adapter_gets_it_once(tmp_path):
    expected = train(tmp_path)
    folder = shutil.copytree(tmp_path / "base", tmp_path / "adapter", dirs_exist_ok=True)
    assert error(logits(checked(opened(folder, adapter=folder))), expected) < 1e-4


def test_merged_weights_with_their_adapter_beside_them_get_it_once(tmp_path):
    expected = train(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    folder = save_checkpoint(
        tmp_path / "adapter", peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    )
    assert error(logits(checked(opened(folder, adapter="none"))), expected) < 1e-4
    # As an adapter, the same folder gives its LoRA alone, and that is what is hashed.
    before = open_both(tmp_path)
    assert error(logits(checked(before)), expected) < 1e-4
    (folder / "model.safetensors").write_bytes(b"")
    assert open_both(tmp_path).identity == before.identity
    edit_tensors(folder / "adapter_model.safetensors", lambda tensors: tensors[min(tensors)].zero_())
    assert open_both(tmp_path).identity != before.identity
