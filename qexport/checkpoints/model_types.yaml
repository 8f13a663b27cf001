# Every other `model_type` of which transformers builds a causal language model, and what a plan makes of it.
# Asking transformers would import torch, so the answers are kept here; a test holds them to the installed release.

# The text model inside is exported. With each is the type that a `text_config` has unless it names one.
text_models: {gemma3: gemma3_text, gemma4: gemma4_text, mistral3: mistral, idefics3: llama, smolvlm: llama, llava: llama,
  qwen3_5: qwen3_5_text, internvl: qwen2}

# A tiny one passes the float check.
untested:
  [apertus, apertus1p5_text, arcee, bitnet, cwm, exaone, glm4, helium, hyperclovax, internlm3, iquestcoder, jais2,
   ministral, nemotron, seed_oss, stablelm, starcoder2, vaultgemma]

refused:
  is a mixture of experts, whose routing a static graph cannot hold:
    [afmoe, aria_text, axk1, axk2, bailing_hybrid, beam, cohere2_moe, dbrx, deepseek_v2, deepseek_v3, deepseek_v32,
     deepseek_v4, dots1, dots3_note, dots3_note_text, ergo, ernie4_5_moe, exaone_moe, flex_olmo, flint, glm4_moe,
     glm4_moe_lite, glm_moe_dsa, gpt_oss, granitemoe, granitemoe_swa, granitemoeshared, hunyuan_v1_moe, hy_v3, hy_v4,
     inkling2_loop_text, inkling2_text, inkling_text, jamba, jetmoe, kimi_linear, kolibri1, kolibri1_1, laguna,
     lara_mini, lfm2_moe, llama4, llama4_text, longcat_flash, mellum, mimo_v2_flash, minicpm5_moe, minimax,
     minimax_m2, minimax_m3_vl_text, mixtral, nemotron_h, olmoe, param2moe, phimoe, qwen2_moe, qwen3_5_moe,
     qwen3_5_moe_text, qwen3_moe, qwen3_next, qwen4_exp, qwen4_exp_text, qwen4_moe, qwen4_moe_text, sarvam_mla,
     sarvam_moe, solar_open, zaya]
  has state-space or recurrent layers of another make than Qwen3.5's, which are the only ones that qexport exports:
    [bamba, falcon_h1, falcon_mamba, mamba, mamba2, olmo_hybrid, qwen4, qwen4_text,
     recurrent_gemma, rwkv, xlstm, zamba, zamba2]
  has convolution layers of another make than LFM2's, which are the only ones that qexport exports:
    [lfm3]
  has heads whose size differs by layer, which qexport handles for gemma4_text only:
    [gemma4_unified, gemma4_unified_text]
  passes several hidden states from layer to layer, where qexport's sections pass one:
    [gemma3n, gemma3n_text]
  has latent attention, whose keys and values do not fit the runner's cache:
    [minicpm3, youtu]
  is an encoder-decoder model:
    [bart, bigbird_pegasus, blenderbot, blenderbot-small, marian, mbart, musicgen, musicgen_melody, mvp, pegasus,
     plbart, prophetnet, whisper]
  is an encoder, made to attend in both directions:
    [bert, bert-generation, big_bird, camembert, data2vec-text, electra, ernie, megatron-bert, rembert, roberta,
     roberta-prelayernorm, roc_bert, roformer, xlm-roberta, xlm-roberta-xl, xmod]
  is a vision or audio model whose text model qexport cannot take out:
    [emu3, fuyu, git, got_ocr2, mllama, moshi, moss_transcribe_diarize, phi4_multimodal, trocr]
  drafts tokens for another model, and cannot run alone:
    [gemma4_assistant, gemma4_unified_assistant]
  has no rotary positions, which are the only kind that qexport exports:
    [biogpt, bloom, cpmant, ctrl, gpt-sw3, gpt2, gpt_bigcode, gpt_neo, mpt, openai-gpt, opt, reformer, xglm, xlm,
     xlnet]
  is not built of Llama's parts in transformers (embed_tokens, layers with self_attn, norm), where qexport cuts a model:
    [blt, codegen, falcon, gpt_neox, gpt_neox_japanese, gptj, hrm_text, modernbert-decoder, persimmon, phi]
  has a kind of attention that qexport's static attention does not reproduce:
    [diffllama, doge, dory, granite_swa]
  has norms without weights, which qexport's sections do not reproduce:
    [nanochat, olmo]
  scales its logits by logit_scale, which qexport's head does not:
    [cohere, cohere2, cohere_compass_text]
