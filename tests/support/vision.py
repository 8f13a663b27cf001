"""Tiny vision models with their processors, and pictures."""

import json

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from support.checkpoints import TINY, make_tokenizer, randomize, save_checkpoint

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 32, "patch_size": 4}
ROWS = 16
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
FAMILIES = {
    "idefics3": {
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "template": "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
        + "{{ '' if m.content is not string and m.content[0].type == 'image' else ' ' }}"
        + PARTS.replace("PICTURE", "<image>")
        + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}",
        "config": {"scale_factor": 2, "vision_config": TOWER},
        "processor": {"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": 32}},
    },
    "internvl": {
        "tokens": ["<IMG_CONTEXT>", "<img>", "</img>", "<video>"],
        "template": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + PARTS.replace("PICTURE", "<IMG_CONTEXT>\n")
        + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        "config": {"image_seq_length": ROWS, "vision_config": TOWER | {"attention_bias": True}},
        "processor": {"image_processor_type": "GotOcr2ImageProcessor", "size": {"height": 32, "width": 32}},
    },
}
NORMALIZATION = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def save_vision_model(folder, model_type):
    own = FAMILIES[model_type]
    tokenizer = make_tokenizer(own["template"])
    tokenizer.add_special_tokens({"additional_special_tokens": own["tokens"]})
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type,
        text_config=dict(TINY),
        image_token_id=tokenizer.convert_tokens_to_ids(own["tokens"][0]),
        tie_word_embeddings=False,
        **json.loads(json.dumps(own["config"])),
    )
    model = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval())
    save_checkpoint(folder, model, tokenizer)
    (folder / "preprocessor_config.json").write_text(json.dumps(own["processor"] | NORMALIZATION))
    return folder


def blotches(seed, size=(48, 40)):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def save_pictures(folder, count=6):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        blotches(seed).save(folder / f"{seed}.png")
    return folder
