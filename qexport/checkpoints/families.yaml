# The tested values of `model_type`. Transformers defines each model; a row holds what it cannot tell us.
#   runner: the runner's decoder_model_version, unless another one fits the chat template better
#   window_mask: the runner passes a second mask, for sliding windows, under this version name
#   post_norms: norms follow attention and the MLP, so a rotation cannot be folded through the layer. Such a
#     norm's gain cannot move in front of it, and behind it a rotation would cost a whole matrix more
#   interleaved_rope: RoPE pairs neighbouring channels, not channel i with i + D/2
#   norm_after_rope: keys get a gain after RoPE, so the evictor cannot turn them
#   defaults: transformers' values for keys that a config.json may leave out, where they are not Llama's.
#     The plan reads a config without transformers, which would import torch.
llama:
  runner: llama2
  defaults: {num_hidden_layers: 32, hidden_size: 4096, intermediate_size: 11008, num_attention_heads: 32,
    vocab_size: 32000, max_position_embeddings: 2048}
mistral:
  runner: llama2
  defaults: {intermediate_size: 14336, num_key_value_heads: 8, max_position_embeddings: 131072, sliding_window: 4096}
ministral3:
  runner: llama2
  defaults: {num_hidden_layers: 34, intermediate_size: 14336, num_key_value_heads: 8, head_dim: 128, vocab_size: 131072,
    max_position_embeddings: 262144}
qwen2:
  runner: qwen2_5
  defaults: {intermediate_size: 22016, num_key_value_heads: 32, vocab_size: 151936, max_position_embeddings: 32768,
    sliding_window: 4096, use_sliding_window: false}
qwen3:
  runner: qwen3
  defaults: {intermediate_size: 22016, num_key_value_heads: 32, head_dim: 128, vocab_size: 151936,
    max_position_embeddings: 32768, sliding_window: 4096, use_sliding_window: false}
phi3:
  runner: phi_4_mini
  defaults: {hidden_size: 3072, intermediate_size: 8192, vocab_size: 32064, max_position_embeddings: 4096}
smollm3:
  runner: smollm3
  defaults: {num_hidden_layers: 36, hidden_size: 2048, num_attention_heads: 16, num_key_value_heads: 4,
    vocab_size: 128256, max_position_embeddings: 32768, use_sliding_window: false}
granite:
  runner: granite
granitemoehybrid:  # Granite 4.0, where every layer is attention and there are no experts
  runner: granite
  defaults: {shared_intermediate_size: 1024, num_local_experts: 8, layer_types: [linear_attention],
    position_embedding_type: null}
gemma:
  runner: gemma
  defaults: {num_hidden_layers: 28, hidden_size: 3072, intermediate_size: 24576, num_attention_heads: 16,
    num_key_value_heads: 16, head_dim: 256, vocab_size: 256000, max_position_embeddings: 8192}
gemma2:
  runner: gemma2
  window_mask: true
  post_norms: true
  defaults: {num_hidden_layers: 26, hidden_size: 2304, intermediate_size: 9216, num_attention_heads: 8,
    num_key_value_heads: 4, head_dim: 256, vocab_size: 256000, max_position_embeddings: 8192, sliding_window: 4096}
gemma3_text:
  runner: gemma3
  window_mask: true
  post_norms: true
  defaults: {num_hidden_layers: 26, hidden_size: 2304, intermediate_size: 9216, num_attention_heads: 8,
    num_key_value_heads: 4, head_dim: 256, vocab_size: 262208, max_position_embeddings: 131072, sliding_window: 4096,
    use_bidirectional_attention: false}
glm:
  runner: glm
  interleaved_rope: true
  defaults: {num_hidden_layers: 40, intermediate_size: 13696, num_key_value_heads: 2, head_dim: 128, vocab_size: 151552,
    max_position_embeddings: 131072}
olmo2:
  post_norms: true
  defaults: {vocab_size: 50304}
olmo3:
  post_norms: true
  defaults: {vocab_size: 50304, sliding_window: 4096}
ernie4_5:
  interleaved_rope: true
  defaults: {num_hidden_layers: 18, hidden_size: 1024, intermediate_size: 3072, num_attention_heads: 16,
    num_key_value_heads: 2, head_dim: 128, vocab_size: 103424, max_position_embeddings: 131072}
exaone4:
  post_norms: true
  defaults: {intermediate_size: 16384, num_key_value_heads: 32, vocab_size: 102400, sliding_window: 4096}
hunyuan_v1_dense:
  norm_after_rope: true
  defaults: {vocab_size: 290943}
gemma4_text:
  runner: gemma4
  window_mask: true
  post_norms: true
  defaults: {num_hidden_layers: 30, hidden_size: 2304, intermediate_size: 9216, num_attention_heads: 8,
    num_key_value_heads: 4, head_dim: 256, vocab_size: 262144, max_position_embeddings: 131072, sliding_window: 512,
    use_bidirectional_attention: null, hidden_size_per_layer_input: 256, attention_k_eq_v: false,
    num_kv_shared_layers: 0, use_double_wide_mlp: false, num_experts: null}
qwen3_5_text:
  runner: qwen3
  mixer: linear_attention
  gated_attention: true
  defaults: {intermediate_size: 12288, num_attention_heads: 16, num_key_value_heads: 4, head_dim: 256, vocab_size: 248320,
    max_position_embeddings: 32768, linear_num_key_heads: 16, linear_num_value_heads: 32, linear_key_head_dim: 128,
    linear_value_head_dim: 128}
lfm2:
  mixer: conv
  defaults: {hidden_size: 2560, intermediate_size: 12288, num_key_value_heads: 8, vocab_size: 65536,
    max_position_embeddings: 128000, block_auto_adjust_ff_dim: true, block_multiple_of: 256, block_ffn_dim_multiplier: 1.0}
