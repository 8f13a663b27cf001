# qexport batch configs/batch-matrix.yaml --out bundles --jobs 2
#
# Lists multiply: the first entry is four jobs. Add --dry-run to see which of them share a quantization.
defaults:
  model: smollm2_135m
  context: 1024
  prefill: 128
jobs:
  - {soc: [SM8450, SM8550], mode: [kv, hybrid]}
  - {soc: SM8650, prefill: 64}
