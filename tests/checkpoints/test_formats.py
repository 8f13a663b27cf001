"""What users have on disk in the place of a plain checkpoint, and what the plan tells them."""

import json
import shutil

import pytest
import torch

from qexport.checkpoints.adapters import check_shapes
from qexport.checkpoints.architecture import read_architecture
from qexport.checkpoints.base_model import is_same_name
from qexport.checkpoints.source import Adapter
from qexport.errors import InputError

from support.checkpoints import edit_json, make_model, save_checkpoint
from support.families import CASES
from support.opening import planned

LORA = {"peft_type": "LORA", "base_model_name_or_path": "org/base"}
MLX = {"adapter_config.json": {"fine_tune_type": "lora", "lora_parameters": {"rank": 8}}, "adapters.safetensors": ""}
PEFT = {"adapter_config.json": LORA, "adapter_model.safetensors": ""}
CONFIG = {"config.json": {"model_type": "llama"}}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (PEFT, r"a PEFT adapter.*\(org/base\).*--adapter"),
        (PEFT | CONFIG, r"a PEFT adapter.*\(org/base\).*--adapter"),
        (MLX, "mlx-lm adapter.*mlx_lm.fuse"),
        (CONFIG | {"model-00001-of-00002.safetensors": ""}, "not their index, model.safetensors.index.json"),
        (CONFIG | {"pytorch_model-00001-of-00002.bin": ""}, "not their index, pytorch_model.bin.index.json"),
        ({"tiny-Q4_K_M.gguf": ""}, "GGUF.*converted from"),
        (CONFIG | {"Q8_0/tiny-00001-of-00002.gguf": ""}, "GGUF.*converted from"),
        (CONFIG | {"model.safetensors": "", "modules.json": []}, "sentence-transformers.*trained from"),
        ({"config.json": {"model_type": "bert"}, "modules.json": []}, "sentence-transformers"),
        (CONFIG | {"onnx/model.onnx": ""}, "already exported"),
        (CONFIG | {"model.fp16.safetensors": ""}, "variant.*Rename"),
        ({"consolidated.safetensors": "", "params.json": {}}, "Mistral's own format"),
        ({"pytorch_model_fsdp_0/__0_0.distcp": ""}, "FSDP.*merge-weights"),
        ({"checkpoint-500/config.json": {}}, "subfolder checkpoint-500"),
        ({"model.safetensors": "", "tiny.gguf": ""}, "has no config.json"),
    ],
)
def test_another_format_as_the_model_is_named(files, message, tmp_path):
    with pytest.raises(InputError, match=message) as refusal:
        planned(write(tmp_path, files))
    assert refusal.value.key == "model"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (MLX, "mlx-lm adapter.*mlx_lm.fuse"),
        ({"adapters.npz": ""}, "mlx-lm adapter"),
        ({"lora.gguf": ""}, "GGUF.*PEFT adapter"),
        (CONFIG | {"model.safetensors": ""}, "a whole model"),
        ({"support/adapter_config.json": LORA}, "subfolder support"),
        (PEFT | {"trainable_params.bin": ""}, "more trained weights in trainable_params.bin"),
    ],
)
def test_another_format_as_the_adapter_is_named(files, message, checkpoint, tmp_path):
    with pytest.raises(InputError, match=message) as refusal:
        planned(checkpoint, adapter=write(tmp_path, files))
    assert refusal.value.key == "adapter"


def test_a_gguf_file_is_named(tmp_path):
    with pytest.raises(InputError, match="GGUF"):
        planned(write(tmp_path, {"tiny.gguf": ""}) / "tiny.gguf")


@pytest.mark.parametrize(
    "files", [PEFT, MLX, {"adapter_model.bin": ""}, {"adapter_0.pt": ""}, {"support/adapter_config.json": LORA}]
)
def test_no_adapter_beside_a_model_is_dropped_unasked(files, checkpoint, tmp_path):
    folder = write(shutil.copytree(checkpoint, tmp_path / "model"), files)
    with pytest.raises(InputError, match=f"merged into them.*--adapter {folder}.*--adapter none"):
        planned(folder)
    assert planned(folder, adapter="None").adapter is None


def test_a_folder_named_none_is_an_adapter(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert planned(checkpoint, adapter=save_adapter(tmp_path / "none", None).name).adapter is not None


def save_adapter(folder, base, module="model.layers.1.mlp.down_proj", inputs=96, outputs=64):
    write(folder, {"adapter_config.json": LORA | {"base_model_name_or_path": base and str(base)}})
    shapes = {"A": (4, inputs), "B": (outputs, 4)}
    tensors = {f"base_model.model.{module}.lora_{side}.weight": torch.ones(shape) for side, shape in shapes.items()}
    torch.save(tensors, folder / "adapter_model.bin")
    return folder


def test_a_second_adapter_does_not_drop_the_models_own(checkpoint, tmp_path):
    folder = save_adapter(shutil.copytree(checkpoint, tmp_path / "model"), None)
    with pytest.raises(InputError, match="an adapter of its own"):
        planned(folder, adapter=save_adapter(tmp_path / "other", None))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"inputs": 128}, "has 96 inputs"),
        ({"outputs": 32}, "has 64 outputs"),
        ({"module": "lm_head"}, "width is 64"),
        ({"module": "model.layers.2.mlp.down_proj"}, "the model has 2 layers"),
        ({"module": "model.layers.0.self_attn.qkv_proj", "inputs": 64, "outputs": 192}, "has 128 outputs"),
    ],
)
def test_an_adapter_of_other_shapes_is_refused_by_the_plan(shape, message, checkpoint, tmp_path):
    with pytest.raises(InputError, match=f"does not fit.*{message}.*org/larger"):
        planned(checkpoint, adapter=save_adapter(tmp_path, "org/larger", **shape))


@pytest.mark.parametrize("family", CASES)
def test_a_lora_on_every_linear_layer_fits_its_own_model(family, tmp_path):
    model = make_model(family, **CASES[family][0])
    tensors = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            tensors[f"base_model.model.{name}.lora_A.weight"] = torch.ones(4, layer.in_features)
            tensors[f"base_model.model.{name}.lora_B.weight"] = torch.ones(layer.out_features, 4)
    torch.save(tensors, tmp_path / "adapter_model.bin")
    adapter, architecture = Adapter(location=str(tmp_path)), read_architecture(model.config.to_dict(), family)
    check_shapes(adapter, {}, architecture)
    with pytest.raises(InputError, match="does not fit"):
        check_shapes(adapter, {}, architecture.model_copy(update={"heads": 7}))


@pytest.mark.parametrize(
    ("base", "model", "same"),
    [
        ("unsloth/Qwen2.5-3B-Instruct-unsloth-bnb-4bit", "Qwen/Qwen2.5-3B-Instruct", True),
        ("unsloth/gemma-4-e2b-it-unsloth-bnb-4bit", "google/gemma-4-E2B-it", True),
        ("unsloth/Meta-Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B-Instruct", True),
        ("unsloth/tinyllama-chat-bnb-4bit", "TinyLlama/TinyLlama-1.1B-Chat-v1.0", True),
        ("TheBloke/Llama-2-7B-Chat-GPTQ", "meta-llama/Llama-2-7b-chat-hf", True),
        ("Qwen/Qwen2.5-0.5B", "Qwen--Qwen2_5-0_5B", True),
        ("Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B", False),
        ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base", False),
        ("unsloth/Qwen2.5-Coder-1.5B-Instruct-bnb-4bit", "Qwen/Qwen2.5-1.5B-Instruct", False),
        ("unsloth/llama-3-8b-bnb-4bit", "meta-llama/Llama-3.1-8B", False),
        ("mistralai/Mistral-7B-Instruct-v0.1", "mistralai/Mistral-7B-Instruct-v0.2", False),
        ("google/gemma-3-1b-pt", "google/gemma-3-1b-it", False),
    ],
)
def test_mirrors_and_quantized_uploads_have_their_originals_name(base, model, same):
    assert is_same_name(base, model) == same


def test_an_adapter_of_another_base_is_refused_and_one_of_a_copy_is_not(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "Tiny-Instruct")
    adapter = save_adapter(tmp_path / "adapter", None)

    def notes_with(base):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=base and str(base))
        return [note for note in planned(model, adapter=adapter).notes if "adapter" in note]

    for base in (model, checkpoint, "unsloth/tiny-instruct-bnb-4bit", "/elsewhere/Tiny-Instruct"):
        assert notes_with(base) == []
    for base in (None, "/elsewhere/private/base", "models/base"):
        (note,) = notes_with(base)
        assert "does not show that this is its base" in note and "/" not in note
    retrained = save_checkpoint(tmp_path / "retrained", make_model(seed=1))
    for base in ("org/Tiny", "/elsewhere/hub/models--org--Tiny/snapshots/abc", retrained):
        with pytest.raises(InputError, match=r"was trained on (org/Tiny|.*retrained), .* to null"):
            notes_with(base)
