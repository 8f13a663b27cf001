"""Recognizes, from the names of its files, a folder or repository that is not a transformers or PEFT checkpoint.

A description is what follows the name in a message: what it is, and the way forward.
"""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from qexport.checkpoints.contents import ADAPTER_CONFIG, BASE_MODEL_KEY, CONFIG, MODEL_WEIGHTS

GGUF = (
    "is in llama.cpp's GGUF format. Export the transformers checkpoint that it was converted from, which its model "
    "card names as the base model. If there is none, load it with transformers' from_pretrained(folder, "
    "gguf_file=name), and export what save_pretrained writes."
)
GGUF_ADAPTER = "is in llama.cpp's GGUF format. Give the PEFT adapter that it was converted from."
MLX_ADAPTER = (
    "is an mlx-lm adapter, not a PEFT one. Merge it with `mlx_lm.fuse --model BASE --adapter-path ADAPTER "
    "--dequantize`, and export the folder that this writes."
)
MLX_ADAPTER_WEIGHTS = ("adapters.safetensors", "adapters.npz")
SENTENCE_TRANSFORMERS_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
# The files of PEFT, mlx-lm and torchtune.
ADAPTER_FILE = re.compile(r"adapter_config\.json|(adapter_model|adapters|adapter_\d+)\.(safetensors|bin|pt|npz)")
SHARD = re.compile(r"[^/]+-\d+-of-\d+\.(safetensors|bin)")
SAVE_AGAIN = "Load it into its transformers model, and export the folder that save_pretrained writes."
# By a pattern for the name of a file. The first that matches counts.
OTHER_WEIGHTS = {
    r"consolidated\.safetensors": "is in Mistral's own format. Export the model's transformers form.",
    r"consolidated\.00\.pth": (
        "holds weights in Meta's format. Download them with their params.json and tokenizer.model, "
        "and give the path of consolidated.00.pth."
    ),
    r"(pytorch_)?model\.\w+\.(safetensors|bin)": (
        "holds only a variant of the weights, {file}. Rename that file without the variant's name."
    ),
    r".*\.gguf": GGUF,
    r".*\.distcp": (
        "is a distributed checkpoint of FSDP. Join it with `accelerate merge-weights`, "
        "and put the result beside the model's config and tokenizer."
    ),
    r"zero_to_fp32\.py": (
        "is a DeepSpeed ZeRO checkpoint. Join it with its zero_to_fp32.py, "
        "and put the result beside the model's config and tokenizer."
    ),
    r".*\.(onnx|pte|tflite|litertlm|task)|openvino_model\.xml": (
        "is already exported for a runtime ({file}). Export the transformers checkpoint that it was made from."
    ),
    r"tf_model.*\.h5|flax_model.*\.msgpack|.*\.(nemo|ckpt)": "holds another framework's weights ({file}). "
    + SAVE_AGAIN,
}


def adapter_folders(names: Collection[str]) -> list[str]:
    """Where there are adapters: "." for the top, which comes first, and the subfolders of PEFT's named adapters."""
    paths = (PurePosixPath(name) for name in names)
    folders = {str(path.parent) for path in paths if len(path.parts) <= 2 and ADAPTER_FILE.fullmatch(path.name)}
    return sorted(folders, key=lambda folder: (folder != ".", folder))


def is_mlx_adapter(config: dict[str, Any]) -> bool:
    """Its config has the same name as PEFT's."""
    return "peft_type" not in config and bool(config.keys() & {"lora_parameters", "fine_tune_type", "lora_layers"})


def adapter_as_model(config: dict[str, Any]) -> str:
    if is_mlx_adapter(config):
        return MLX_ADAPTER
    base = f" ({config[BASE_MODEL_KEY]})" if config.get(BASE_MODEL_KEY) else ""
    return f"is a PEFT adapter, without the model's weights. Pass its base model{base}, and this as --adapter."


def embedding_model(names: Collection[str]) -> str | None:
    """Its config may well be a causal language model's, but it was not trained to write."""
    found = [name for name in SENTENCE_TRANSFORMERS_FILES if name in names]
    if not found:
        return None
    return (
        "is a sentence-transformers model, which gives embeddings or scores and no text. Export the language model "
        f"that it was trained from. If this one does write text, export a copy without {', '.join(found)}."
    )


def instead_of_weights(names: Collection[str]) -> str | None:
    """For a model that has none of the files in which transformers looks for weights."""
    if shards := sorted(filter(SHARD.fullmatch, names)):
        index = "pytorch_model.bin" if shards[0].endswith(".bin") else "model.safetensors"
        return (
            f"has shards such as {shards[0]}, but not their index, {index}.index.json. "
            "Copy or download it from where the shards came from, or save the model again."
        )
    if any(name in names for name in MLX_ADAPTER_WEIGHTS):
        return MLX_ADAPTER
    if "." in adapter_folders(names):
        return adapter_as_model({})
    for pattern, description in OTHER_WEIGHTS.items():
        if files := sorted(name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)):
            return description.format(file=files[0])
    return None


def instead_of_config(names: Collection[str], config: str) -> str:
    """For a model without CONFIG, or an adapter without ADAPTER_CONFIG."""
    if config != CONFIG:
        found = _instead_of_adapter(names)
    elif any(name in MODEL_WEIGHTS or SHARD.fullmatch(name) for name in names):
        return f"has no {CONFIG} beside its weights. Copy there the model's own."
    else:
        found = instead_of_weights(names)
    if inner := sorted(name.removesuffix(f"/{config}") for name in names if name.endswith(f"/{config}")):
        found = found or f"has no {config}, but its subfolder {inner[-1]} has. Give the path of such a folder."
    return found or f"has no {config}. Use a folder that save_pretrained wrote."


def _instead_of_adapter(names: Collection[str]) -> str | None:
    if any(name in names for name in MLX_ADAPTER_WEIGHTS):
        return MLX_ADAPTER
    if any(name.lower().endswith(".gguf") for name in names):
        return GGUF_ADAPTER
    if CONFIG in names and not adapter_folders(names):
        return f"is a whole model, with no {ADAPTER_CONFIG}. Export it as the model, without --adapter."
    return None
