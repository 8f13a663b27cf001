# qexport smollm2_135m --soc SM8550 --recipe configs/recipe-sensitive-layers.yaml
description: 4-bit blocks, with the first two and the last two layers wholly at 8 bits
base: 16a4w_block
overrides: # these replace the base's; the last one that covers a projection wins
  - {projections: [k_proj, v_proj, down_proj], bits: 8}
  - {layers: [0-1, last 2], bits: 8}
