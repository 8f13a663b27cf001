# What qnn_llama_runner makes of `--prompt P` without a system prompt, for each decoder_model_version, and the
# string whose first token stops generation besides the tokenizer's EOS. Versions with `window_mask` pass two masks.
llama2: {text: "{prompt}"}
qwen2_5: {text: "{prompt}"}
codegen: {text: "{prompt}", stop: "<|endoftext|>"}
llama3:
  text: "<|start_header_id|>user<|end_header_id|>\n\n{prompt}<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
  stop: "<|eot_id|>"
smollm3: {text: "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n", stop: "<|im_end|>"}
smollm2_135m: {text: "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n\n", stop: "<|im_end|>"}
qwen3: {text: "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant", stop: "<|im_end|>"}
gemma: &gemma {text: "<start_of_turn>user\n{prompt}<end_of_turn>\n<start_of_turn>model\n", stop: "<end_of_turn>"}
gemma2: {<<: *gemma, window_mask: true}
gemma3: {<<: *gemma, window_mask: true}
phi_4_mini: {text: "<|user|>{prompt}<|end|><|assistant|>", stop: "<|end|>"}
granite:
  text: "<|start_of_role|>user<|end_of_role|>{prompt}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
glm: {text: "<|user|>\n{prompt}<|assistant|>\n", stop: "<|user|>"}
gemma4: {text: "<bos><|turn>user\n{prompt}<turn|>\n<|turn>model\n", stop: "<turn|>", window_mask: true}
