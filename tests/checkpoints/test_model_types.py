"""The plan's verdict on a config, held to what transformers builds."""

import pytest
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from qexport.checkpoints.architecture import families, model_types, read_architecture
from qexport.errors import InputError
from qexport.models.sections import Decoder
from qexport.verify.float_check import check_parity

from support.checkpoints import TINY, make_model

GRANITE_4 = {"model_type": "granitemoehybrid", "num_local_experts": 0, "mamba_d_state": 256}
GRANITE_4 |= {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}


def test_each_of_transformers_causal_models_has_one_verdict():
    types = model_types()
    listed = [*families(), *types.untested, *(name for names in types.refused.values() for name in names)]
    assert sorted(listed) == sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - types.text_models.keys())


@pytest.mark.parametrize("model_type", model_types().untested)
def test_a_type_that_goes_ahead_untested_passes_the_float_check(model_type):
    model = make_model(model_type, **{"head_dim": 32} if hasattr(AutoConfig.for_model(model_type), "head_dim") else {})
    assert not read_architecture(model.config.to_dict(), "tiny").tested
    decoder = Decoder(model, 64)
    assert check_parity(decoder, decoder.section) < 1e-4


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "minicpm"}, "no causal language model that transformers can build"),
        ({"model_type": "mimo"}, "no causal language model that transformers can build"),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "reward model"),
        ({"model_type": "qwen2", "architectures": ["Qwen2ForRewardModel"]}, "reward model"),
        ({"architectures": ["LlamaModel"]}, "saved without its head"),
        ({"model_type": "gemma4_text", "enable_moe_block": True, "num_experts": 128}, "mixture of experts"),
        ({"model_type": "gemma4_unified_text"}, "heads whose size differs by layer"),
        ({"model_type": "lfm3"}, "convolution layers"),
        ({"model_type": "gpt2"}, "no rotary positions"),
        ({"model_type": "qwen2_vl", "vision_config": {"depth": 2}}, "text model qexport cannot take out"),
        ({"model_type": "gemma3"}, "no text_config"),
        ({"model_type": "ministral3", "text_config": {"hidden_size": 64}}, "cannot take out"),
        ({"model_type": "llava", "text_config": {"model_type": "mixtral"}}, "mixture of experts"),
        ({"model_type": "mistral3", "text_config": {}, "quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "both directions"),
        (GRANITE_4 | {"layer_types": ["attention", "mamba"]}, "state-space"),
        (GRANITE_4 | {"layer_types": None}, "state-space"),
        (GRANITE_4 | {"num_local_experts": 64}, "mixture of experts"),
        (GRANITE_4 | {"position_embedding_type": "nope"}, "no rotary positions"),
    ],
)
def test_a_refusal_gives_the_true_reason(changes, reason):
    with pytest.raises(InputError, match=reason):
        read_architecture({"model_type": "llama"} | TINY | changes, "tiny")


@pytest.mark.parametrize(
    "changes",
    [
        GRANITE_4,
        {"model_type": "hunyuan_v1_dense", "num_experts": 1},
        {"model_type": "qwen3", "architectures": ["Qwen3Model"], "tie_word_embeddings": True},
    ],
)
def test_a_key_that_changes_nothing_in_transformers_is_no_reason(changes):
    assert read_architecture(TINY | changes, "tiny").tested
