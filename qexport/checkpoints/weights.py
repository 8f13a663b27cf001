"""A checkpoint's tensors, mapped from disk, under the names and in the order that transformers uses."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from qexport.checkpoints import contents, meta
from qexport.checkpoints.source import Source
from qexport.errors import InputError

META_NAMES = {
    r"tok_embeddings\.weight": "model.embed_tokens.weight",
    r"norm\.weight": "model.norm.weight",
    r"output\.weight": "lm_head.weight",
    r"(layers\.\d+)\.attention\.w([qkvo])\.weight": r"model.\1.self_attn.\2_proj.weight",
    r"(layers\.\d+)\.feed_forward\.w1\.weight": r"model.\1.mlp.gate_proj.weight",
    r"(layers\.\d+)\.feed_forward\.w2\.weight": r"model.\1.mlp.down_proj.weight",
    r"(layers\.\d+)\.feed_forward\.w3\.weight": r"model.\1.mlp.up_proj.weight",
    r"(layers\.\d+)\.attention_norm\.weight": r"model.\1.input_layernorm.weight",
    r"(layers\.\d+)\.ffn_norm\.weight": r"model.\1.post_attention_layernorm.weight",
}
META_TABLES = ("rope.freqs", "attention.mask")  # computed from the settings, and saved by some
# What torch.compile, DDP, FSDP, activation checkpointing, Lightning, PEFT and TRL add to a tensor's name.
INNER_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
VALUE_HEAD = "v_head."  # TRL's, which only training reads
SAMPLE_VALUES = 4096


def read_weights(source: Source) -> dict[str, Tensor]:
    if file := source.meta_file():
        return _from_meta(meta.tensors_in(_read_file(file)), meta.read_params(file))
    return _read_files(source, source.weights())


def check_forms_agree(source: Source) -> None:
    """Weights in a second form are a copy, or else another save, and then nothing says which one is meant."""
    read, *others = source.weight_forms()
    for other in others:
        try:
            copy = _read_files(source, contents.weight_files(other))
        except InputError:  # an index whose shards are gone, or a pointer that was never pulled
            continue
        tensors = read_weights(source)
        for name in sorted(tensors.keys() & copy.keys()):
            if not _is_copy(tensors[name], copy[name]):
                raise InputError(
                    f"{source.location} holds two different saves of its weights: {read.name} and {other.name} "
                    f"differ in {name}. Remove the one that you do not want."
                )


def _is_copy(first: Tensor, second: Tensor) -> bool:
    """Whether one is the other, perhaps rounded. Training shows in a sample; new tokens are at a table's end."""
    if first.shape != second.shape:
        return False
    starts = (0, first.numel() // 2, max(0, first.numel() - SAMPLE_VALUES))
    one, other = (torch.cat([x.flatten()[at : at + SAMPLE_VALUES] for at in starts]) for x in (first, second))
    return torch.equal(one.to(other.dtype), other) or torch.equal(other.to(one.dtype), one)


def _read_files(source: Source, files: list[Path]) -> dict[str, Tensor]:
    stored = {name: tensor for file in files for name, tensor in _read_file(file).items()}
    tensors = {_unwrapped(name): tensor for name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise InputError(f"{source.location} holds tensors twice, with and without a prefix. Save one model alone.")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(VALUE_HEAD)}


def _unwrapped(name: str) -> str:
    return OUTER_WRAPPERS.sub("", ".".join(part for part in name.split(".") if part not in INNER_WRAPPERS))


def _read_file(file: Path) -> dict[str, Any]:
    if file.suffix == ".safetensors":
        return load_file(file)
    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"The weights in {file} hold more than tensors, and loading them would run code. Save the state_dict alone."
        ) from error


def _from_meta(tensors: dict[str, Any], params: meta.Params) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        if name.endswith(META_TABLES) or not isinstance(tensor, Tensor):
            continue
        rotated = name.endswith(("wq.weight", "wk.weight")) and not params.use_hf_rope
        renamed[_transformers_name(name)] = _pairs_apart(tensor, params.head_size) if rotated else tensor
    return renamed


def _transformers_name(name: str) -> str:
    for pattern, replacement in META_NAMES.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(replacement)
    return name  # and the loader reports it as unexpected


def _pairs_apart(matrix: Tensor, head_size: int) -> Tensor:
    """Meta's RoPE turns channels 2i and 2i + 1 of a head together, and transformers' turns i and i + D/2."""
    heads = matrix.split(head_size)
    return torch.cat([rows for head in heads for rows in (head[0::2], head[1::2])])
