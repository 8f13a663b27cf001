# The built-in recipes, in the format of a recipe file. Activations are always 16-bit.
# By name, the first measures the model for a better mix than its own. As a file's `base`, it is these formats.
- name: 16a4w_block
  description: 4-bit weights, in blocks or per channel, with 8 bits where the model is most sensitive
  weights: {bits: 4, block: 16}
  overrides:
    - {projections: [k_proj, v_proj, down_proj], bits: 8}
- name: 16a8w
  description: 8-bit weights per channel; closest to float for their size
  weights: {bits: 8}
- name: 16a4w
  description: 4-bit weights per channel; the smallest file, and the least accurate
  weights: {bits: 4}
- name: 16a16w
  description: 16-bit weights per channel; for finding out what weight rounding costs
  weights: {bits: 16}
  head: {bits: 16}
  embedding_bits: 16
  rounding: nearest
