# qexport smollm2_135m --soc SM8550 --recipe configs/recipe-smallest.yaml
description: Every layer at 4 bits, with an 8-bit cache
weights: {bits: 4, block: 32}
kv_bits: 8
