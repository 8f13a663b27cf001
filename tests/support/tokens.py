"""What the tiny models are quantized with. Nothing here needs QNN."""

import torch

from qexport.quant_recipes.recipe import Recipe, built_in_recipes

CONTEXT = 64


def quiet(done, total):
    pass


def random_tokens(count, seed=1, vocabulary=300):
    return torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def make_recipe(base, **changes):
    return Recipe(**built_in_recipes()[base].model_dump() | {"kv_bits": 16} | changes)


def calibration_windows(context=CONTEXT):
    return [random_tokens(context, seed) for seed in range(100, 100 + max(1, 512 // context))]
