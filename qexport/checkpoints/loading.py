"""Loads a checkpoint into transformers' model, mapped from disk in its stored type, and never runs its code."""

import pickle
import re
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from qexport.checkpoints.adapters import changes_tables, vocabulary_with
from qexport.checkpoints.architecture import model_types
from qexport.checkpoints.contents import check_merged
from qexport.checkpoints.merging import ADAPTER_NAME, merged_outside_the_layers
from qexport.checkpoints.meta import read_params
from qexport.checkpoints.precision import compute_in_float32, let_go, mark_mapped, stored_type
from qexport.checkpoints.source import Adapter, Source
from qexport.checkpoints.weights import read_weights
from qexport.errors import InputError

# With a resized embedding PEFT 0.22 saves these a second time, under names that it does not load.
SPARE = re.compile(r"\.(embed_tokens|lm_head)\.(modules_to_save\.|token_adapter\.trainable_tokens_delta)")


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if config.model_type in model_types().text_models else AutoModelForCausalLM


def load_config(source: Source) -> Any:
    """The config of the whole checkpoint, once transformers has shown that it can build the model."""
    return empty_model(source).config


def empty_model(source: Source) -> Any:
    file, folder = source.meta_file(), source.folder()
    settings = file and read_params(file).config()
    try:
        if settings:
            config = AutoConfig.for_model(**settings)
        else:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            return auto_class(config).from_config(config, trust_remote_code=False)
    except Exception as error:  # transformers validates configs with errors of many types
        raise InputError(
            f"Transformers cannot build a causal language model from the config of {source.location}, and qexport "
            f"never runs a checkpoint's own code: {_brief(error)} `qexport models` lists the families."
        ) from error


def load_model(source: Source, adapter: Source | None = None) -> Any:
    """The float language model, with its adapter. It computes in float32."""
    model = _with_adapter(load_base(source.downloaded()), adapter)
    return _ready(_text_model(model) if model.config.model_type in model_types().text_models else model)


def load_whole(source: Source, adapter: Source | None = None) -> tuple[Any, Any]:
    """A vision model likewise, and the language model inside it."""
    whole = _ready(_with_adapter(load_base(source.downloaded(), sees=True), adapter))
    return whole, _text_model(whole).eval()


def _with_adapter(model: Any, adapter: Source | None) -> Any:
    compute_in_float32(model)
    return _merged(model, Adapter(**dict(adapter)).downloaded()) if adapter else model


def _ready(model: Any) -> Any:
    mark_mapped(model)
    _refuse_non_finite(model)
    return model.eval().requires_grad_(False)


def load_base(source: Source, sees: bool = False) -> Any:
    """Given the tensors and not the folder, transformers reads no other file: above all, no adapter that lies there."""
    empty, tensors = empty_model(source), read_weights(source)
    check_merged(source.location, tensors)
    text_model = text_model_name(empty)
    with stored_type(type(empty), tensors) as dtype:
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict={_placed(name, text_model): tensor for name, tensor in tensors.items()},
            dtype=dtype,
            attn_implementation="eager",  # the only one with soft caps on a CPU
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
        )
    needed = "" if sees or text_model == "model" else (f"{text_model}.", "lm_head.")
    faults = {
        # A text-only fine-tune may be saved without the parts for images and audio, which no text passes through.
        "lacks": [name for name in report["missing_keys"] if name.startswith(needed)],
        "has the unexpected": report["unexpected_keys"],
        "has another shape than its config gives for": [name for name, *_ in report["mismatched_keys"]],
    }
    for fault, names in faults.items():
        _refuse_tensors(source, fault, sorted(names))
    return model


def text_model_name(model: Any) -> str:
    """The name of the module with the embedding and the layers."""
    decoder = model.get_decoder()
    return next(name for name, module in model.named_modules() if module is decoder)


def _placed(name: str, text_model: str) -> str:
    """A text model's tensors may be saved with the config of the multimodal model around it, or the other way round."""
    if text_model == "model":
        return re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name)
    return re.sub(r"^model(?=\.(layers|embed_tokens|norm|per_layer_))", text_model, name)


def _refuse_tensors(source: Source, fault: str, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        raise InputError(
            f"{source.location} {fault} tensors {', '.join(names[:3])}{more}. "
            "Check that its weights and config belong together."
        )


def make_tables_float32(model: Any, adapter: Adapter) -> None:
    """If the adapter changes the embedding or the head, whose weights PEFT reads itself."""
    if changes_tables(adapter):
        model.get_input_embeddings().float()
        model.get_output_embeddings().float()


def _merged(model: Any, adapter: Adapter) -> Any:
    import peft

    make_tables_float32(model, adapter)
    _resize(model, vocabulary_with(adapter, model.config.get_text_config().vocab_size))
    try:
        # Still tied, as in training: what the adapter saved of the embedding then reaches the head too.
        adapted = peft.PeftModel(model, peft.PeftConfig.from_pretrained(adapter.location))
        report = adapted.load_adapter(adapter.location, ADAPTER_NAME, torch_device="cpu")
    except (ValueError, RuntimeError, KeyError, TypeError, IndexError, pickle.UnpicklingError) as error:
        raise InputError(f"The adapter {adapter.location} does not fit this model: {_brief(error)}") from error
    _refuse_tensors(adapter, "lacks", report.missing_keys)
    _refuse_tensors(adapter, "has the unexpected", [key for key in report.unexpected_keys if not SPARE.search(key)])
    try:
        return merged_outside_the_layers(adapted, model.get_decoder().layers)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"The adapter {adapter.location} cannot be merged: {_brief(error)}") from error


def _brief(error: Exception) -> str:
    return f"{error} is missing." if isinstance(error, KeyError) else " ".join(str(error).split())[:300]


@torch.no_grad()
def _resize(model: Any, vocabulary: int) -> None:
    """A new row that the adapter does not bring is the mean of the old ones, which is where transformers starts it."""
    before = model.config.get_text_config().vocab_size
    if vocabulary != before:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for values in layer.parameters():
                values[before:] = values[:before].mean(0)


def _text_model(whole: Any) -> Any:
    config = whole.config.get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.model, model.lm_head = whole.get_decoder(), whole.get_output_embeddings()
    model.config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    return model


def _refuse_non_finite(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if not all(bound.isfinite() for bound in weight.aminmax()):
            raise InputError(f"The tensor {name} holds NaN or infinite weights. Export an earlier checkpoint.")
        let_go(weight)
