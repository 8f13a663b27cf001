# qexport batch configs/batch-chips.yaml --out bundles --no-verify
#
# One model for four generations of Snapdragon. They share a recipe, so it is quantized once.
jobs:
  - model: smollm2_135m
    soc: [SM8550, SM8650, SM8750, SM8850]
