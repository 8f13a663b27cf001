"""The smallest real export: a tiny random model, by way of the worker and its forks, onto the emulator."""

import os

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from qexport.bundle.manifest import QUANTIZED
from qexport.checkpoints.architecture import read_architecture
from qexport.events import Advance, Listener
from qexport.host.cache import Entry, digest
from qexport.host.forking import only_forks_compute
from qexport.host.stages import Stages
from qexport.models.sections import Decoder
from qexport.quant_recipes.recipe import built_in_recipes
from qexport.quantize.quantizer import quantize_model
from qexport.quantized.model import QuantizedModel
from qexport.runners.target import Target
from qexport.verify.compilation import Compiler

CONTEXT = 16
SHAPE = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 32,
}


def compile_and_run(soc: str, listener: Listener) -> None:
    target = Target(
        soc=soc, mode="kv", context=CONTEXT, prefill=None, weight_sharing=False, emulator=True, shards=(1,), mask_rank=4
    )
    tokens, recipe = list(range(CONTEXT)), built_in_recipes()["16a8w"].model_copy(update={"kv_bits": 16})

    def quantize(advance: Advance) -> None:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPE)).eval()
        quantize_model(Decoder(model, CONTEXT), [tokens], recipe, entry, advance)

    stages, entry = Stages(listener), Entry("probe", digest(os.urandom(16).hex()))
    try:
        with only_forks_compute():
            stages.run("Quantize", quantize)
            model, architecture = QuantizedModel(entry.folder / QUANTIZED), read_architecture(SHAPE, "probe")
            compiler = Compiler(stages, model, target, [], architecture, recipe)
            compiler.verify(compiler.program(entry.key), tokens)
    finally:
        for made in (entry, *stages.entries):
            made.remove()
