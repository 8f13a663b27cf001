# qexport batch configs/batch-quantize.yaml --out quantized
#
# Only the first half, which needs no QNN. A second file with `command: compile` can start from these folders.
defaults:
  command: quantize
  model: smollm2_135m
jobs:
  - {soc: SM8550, recipe: [16a4w_block, 16a8w]}
