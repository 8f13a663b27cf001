# The models whose image encoder is exported, by the `model_type` of the whole model. Defaults are transformers'.
families:
  idefics3: &smolvlm
    runner: smolvlm
    token: <image>
    opening: <fake_token_around_image><global-img>
    closing: <fake_token_around_image>
    processor_options: {do_image_splitting: false, do_resize: false}
    defaults: {scale_factor: 2}
    tower_defaults: {image_size: 224, patch_size: 32, num_hidden_layers: 12, hidden_size: 1152, intermediate_size: 3072,
      num_attention_heads: 16}
  smolvlm: *smolvlm
  internvl:
    runner: internvl3
    token: <IMG_CONTEXT>
    opening: <img>
    closing: </img>
    processor_options: {crop_to_patches: false, do_resize: false}
    defaults: {downsample_ratio: 0.5}
    tower_defaults: {image_size: 448, patch_size: 14, num_hidden_layers: 24, hidden_size: 1024, intermediate_size: 4096,
      num_attention_heads: 16}

# What is missing for the other vision models whose text model is exported.
lacking:
  gemma3: a picture's rows attend to each other in both directions, and the runner has one mask, which is causal
  gemma4: its decoder needs a second mask and the token ids, and the runner gives it one mask and embeddings
  mistral3: its encoder takes pictures of any size, with rotary positions on two axes, and a static graph takes one size
  llava: qexport has no sections for its CLIP tower, and the runner has no prompt format for it
  qwen3_5: a picture's rows have positions on three axes, and the runner counts positions on one
