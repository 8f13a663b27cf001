"""The text model of a multimodal checkpoint, against transformers' whole model."""

import json
import re

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from qexport.checkpoints.architecture import model_types
from qexport.errors import InputError

from support.checkpoints import TINY, edit_tensors, make_tokenizer, randomize, save_checkpoint
from support.families import CASES as FAMILIES
from support.opening import checked, opened, planned
from support.pipeline import drive, emulate, error, float_logits, quantize

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 256}
# The whole model's config decides whether the head is tied, whatever the text model's says.
CASES = {
    "gemma3": ({"head_dim": 32, "sliding_window": 20}, True),
    "gemma4": (
        {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320},
        True,
    ),
    "mistral3": ({"model_type": "ministral3", "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, True),
    "idefics3": ({"tie_word_embeddings": True}, False),
    "smolvlm": ({}, False),
    "llava": ({"model_type": "qwen2"}, False),
    "internvl": ({}, False),
    "qwen3_5": (FAMILIES["qwen3_5_text"][0], True),
}


def make_whole(model_type):
    text, tied = CASES[model_type]
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, text_config=TINY | text, vision_config=dict(VISION), tie_word_embeddings=tied
    )
    return randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval())


@pytest.mark.parametrize("model_type", model_types().text_models)
def test_the_text_model_is_taken_out(model_type, tmp_path):
    whole = make_whole(model_type)
    plan = planned(save_checkpoint(tmp_path, whole))
    assert any("images are left out" in note for note in plan.notes)
    model = checked(opened(tmp_path))
    assert (plan.architecture.model_type, plan.architecture.tested) == (model.config.model_type, True)
    assert error(float_logits(model), float_logits(whole)) < 1e-5


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "idefics3"])
@pytest.mark.parametrize("prefix", [None, "model."])
def test_a_checkpoint_without_its_vision_tensors_gives_the_same_text_model(model_type, prefix, tmp_path):
    def keep_text(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            if "lm_head" in name:
                tensors[name] = tensor
            elif text := re.search(r"(?:language|text)_model\.(?:model\.)?(.+)", name):
                tensors[prefix + text[1] if prefix else name] = tensor

    whole = make_whole(model_type)
    edit_tensors(save_checkpoint(tmp_path, whole) / "model.safetensors", keep_text)
    assert error(float_logits(checked(opened(tmp_path))), float_logits(whole)) < 1e-5
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors.pop(max(tensors)))
    with pytest.raises(InputError, match="lacks tensors"):
        opened(tmp_path).float_model()


def test_a_fine_tuned_text_model_compiles_to_the_whole_models_logits(tmp_path):
    whole = make_whole("idefics3")
    save_checkpoint(tmp_path / "base", whole)
    adapted = peft.get_peft_model(whole, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    model = checked(opened(tmp_path / "base", adapter=tmp_path / "adapter"))
    assert error(drive(emulate(quantize(model, "16a16w"), tmp_path)), float_logits(adapted)) < 0.04


def test_a_processors_template_that_reads_only_parts_keeps_the_prompt(tmp_path):
    save_checkpoint(tmp_path, make_whole("smolvlm"), make_tokenizer(None))
    template = "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert opened(tmp_path).tokenizer().chat_text("Why?") == "user: Why?"


def test_a_short_text_config_takes_its_familys_defaults(tmp_path):
    save_checkpoint(tmp_path)
    short = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": short}))
    read, built = planned(tmp_path).architecture, AutoConfig.from_pretrained(tmp_path).text_config
    assert (read.heads, read.kv_heads, read.head_size) == (8, 4, 256)
    assert (read.vocabulary, read.max_context) == (built.vocab_size, built.max_position_embeddings)
