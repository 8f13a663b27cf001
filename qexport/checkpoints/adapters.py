"""What a PEFT adapter's files say: whether it can be merged, and how many tokens the model has with it."""

import re
from typing import Any

from qexport.checkpoints.architecture import Architecture
from qexport.checkpoints.contents import ADAPTER_CONFIG, BASE_MODEL_KEY, TOKENIZER_CONFIG, VOCABULARIES, read_json
from qexport.checkpoints.outline import Shape, read_outline
from qexport.checkpoints.source import Adapter
from qexport.errors import InputError

# Keys of a LoRA config that mark a variant which no fixed set of the base model's weights can stand for.
UNMERGEABLE = {
    "alora_invocation_tokens": "is an activated LoRA (aLoRA), which acts only after its invocation tokens",
    "arrow_config": "is an Arrow router, which picks among adapters for each token",
    "use_qalora": "is a QA-LoRA, which belongs to a quantized base model",
    "layer_replication": "repeats layers of its base model (layer_replication)",
}
# These changed the base model's weights before training, in a way that loading the adapter does not repeat.
UNREPEATABLE_STARTS = ("pissa_niter", "corda", "astra", "lora_ga")
# LLaVA's and LongLoRA's trainers save here what they trained beside the LoRA. PEFT does not read these files.
SIDE_WEIGHTS = ("non_lora_trainables.bin", "trainable_params.bin")
LORA_MATRIX = re.compile(r"\.layers\.(?P<layer>\d+)\.(?:\w+\.)*?(?P<module>\w+)\.lora_(?P<side>[AB])\.weight$")
TABLE = re.compile(r"\.(?:embed_tokens|lm_head)\.(.+)")
TABLE_WITH_WIDTH = re.compile(r"\.(embed_tokens|lm_head)\.((base_layer\.|lora_A\.)?weight|lora_embedding_B)$")
PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
NOT_TEXT = re.compile(r"vision|audio|encoder|connector")


def check_adapter(adapter: Adapter, config: dict[str, Any]) -> None:
    name, kind, start = adapter.location, config.get("peft_type"), str(config.get("init_lora_weights"))
    if kind != "LORA":
        raise InputError(
            f"The adapter {name} is of the type {kind}, and qexport merges only LoRA. "
            "If PEFT can merge it, export the model that merge_and_unload gives."
        )
    for key, reason in UNMERGEABLE.items():
        if config.get(key):
            raise InputError(f"The adapter {name} {reason}, so it cannot be merged. Train a plain LoRA.")
    if start.startswith(UNREPEATABLE_STARTS):
        raise InputError(
            f"The adapter {name} was started with {start}, which changed its base model, so it cannot be merged. "
            "Save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion."
        )
    if start == "loftq":
        raise InputError(
            f"The adapter {name} was started with LoftQ (loftq), so it belongs to a quantized copy of its base model "
            "and cannot be merged into the float one. Load it with PEFT where it was trained, and export the float "
            "model that merge_and_unload gives."
        )
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(f"The adapter {name} is for the task {config['task_type']}. Use one for CAUSAL_LM.")
    files = set(adapter.file_names())
    if side := files.intersection(SIDE_WEIGHTS):
        raise InputError(
            f"The adapter {name} has more trained weights in {min(side)}, which PEFT does not load. "
            "Merge it with its trainer's own script, and export the result."
        )
    if files.intersection(VOCABULARIES) and TOKENIZER_CONFIG not in files:
        raise InputError(
            f"The adapter {name} has a tokenizer without its {TOKENIZER_CONFIG}, which names the special tokens. "
            "Save the tokenizer there with save_pretrained."
        )


def check_shapes(adapter: Adapter, config: dict[str, Any], model: Architecture) -> None:
    """Refuse a tensor that has no place in the model. The load checks those that a config does not describe."""
    if config.get("use_bdlora"):  # its matrices hold only their diagonal blocks
        return
    (file,) = adapter.weights()
    for name, shape in read_outline(file).items():
        if isinstance(shape, Shape) and (misfit := _misfit(name, shape, model)):
            base = f", {config[BASE_MODEL_KEY]}" if config.get(BASE_MODEL_KEY) else ""
            raise InputError(
                f"The adapter {adapter.location} does not fit this model: its tensor {name} {misfit}. "
                f"Pass the model that it was trained on{base}."
            )


def _misfit(name: str, shape: Shape, model: Architecture) -> str | None:
    if NOT_TEXT.search(name):
        return None
    if TABLE_WITH_WIDTH.search(name) and model.width not in shape:
        return f"has the shape {list(shape)}, and the model's width is {model.width}"
    if not (match := LORA_MATRIX.search(name)):
        return None
    layer = int(match["layer"])
    if layer >= model.layers:
        return f"is for layer {layer}, and the model has {model.layers} layers"
    projections = model.projections_of(layer) if model.tested else {}
    for packed, parts in PACKED.items():
        if all(part in projections for part in parts):
            projections[packed] = (sum(projections[part][0] for part in parts), model.width)
    if match["module"] not in projections:
        return None
    outputs, inputs = projections[match["module"]]
    found, needed, what = (shape[1:], inputs, "inputs") if match["side"] == "A" else (shape[:1], outputs, "outputs")
    return None if found == (needed,) else f"has the shape {list(shape)}, and that projection has {needed} {what}"


def changes_tables(adapter: Adapter) -> bool:
    (file,) = adapter.weights()
    return any(TABLE.search(name) for name in read_outline(file))


def vocabulary_with(adapter: Adapter, vocabulary: int) -> int:
    """The rows that the embedding had in training. PEFT records a resizing only in the shapes that it saves."""
    (file,) = adapter.weights()
    sizes = [_rows(name, shape) for name, shape in read_outline(file).items() if isinstance(shape, Shape)]
    if any(sizes):
        return max(sizes)
    trained = read_json(file.with_name(ADAPTER_CONFIG)).get("trainable_token_indices") or []
    groups = trained.values() if isinstance(trained, dict) else [trained]
    if not all(isinstance(group, list) and all(isinstance(index, int) for index in group) for group in groups):
        raise InputError(f"The trainable_token_indices of {adapter.location} are not token ids. Save it again.")
    return max([vocabulary, *(index + 1 for group in groups for index in group)])


def _rows(name: str, shape: Shape) -> int:
    """The size of the vocabulary, or 0 for a tensor that does not show it."""
    match = TABLE.search(name)
    if not match or len(shape) != 2 or match[1] in ("lora_A.weight", "lora_embedding_B"):
        return 0
    if match[1] == "lora_embedding_A":
        return shape[1]
    return shape[0] if match[1].endswith("weight") else 0
