"""Checkpoints with random weights in the shapes of models that CI cannot download, and SmolLM2's tokenizer."""

import itertools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

LLAMA_3_1_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
LLAMA_3_2_3B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262_144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}
QWEN_3_5_0_8B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_value_heads": 16,
}
LFM2_350M = {
    "model_type": "lfm2",
    "vocab_size": 65_536,
    "hidden_size": 1024,
    "block_ff_dim": 6656,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_random(shape, folder):
    _in_own_process(_save, shape, folder)


def save_random_adapter(checkpoint, folder):
    """A LoRA of rank 16 on every projection."""
    _in_own_process(_save_adapter, checkpoint, folder)


def _in_own_process(work, *arguments):
    """Which gives its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(work, *arguments).result()


def _save(shape, folder):
    """A file for each layer, so that the model need not fit in memory."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = AutoConfig.for_model(**{"tie_word_embeddings": True} | shape, eos_token_id=tokenizer.eos_token_id)
    with torch.device("meta"):
        model, files = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), {}
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    owners = [name.split(".")[:-1] for name, _ in model.named_parameters()]
    paths = [path for path, _ in itertools.groupby(".".join(owner[:3]) for owner in owners)]
    for number, path in enumerate(paths, 1):
        part = model.get_submodule(path).to_empty(device="cpu").apply(model._init_weights)
        tensors, file = part.state_dict(prefix=f"{path}."), f"model-{number:05}-of-{len(paths):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
        part.to("meta")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _save_adapter(checkpoint, folder):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(checkpoint), peft.LoraConfig(r=16, target_modules="all-linear")
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # it starts as zeros
            torch.nn.init.normal_(weight, std=0.01)
    model.save_pretrained(folder)
