"""Many more architectures from transformers, each shrunk from its default config by one rule."""

import functools

import pytest
import torch
import transformers as hf
from torch.testing import assert_close
from transformers.models.mt5 import modeling_mt5

import poptorch_like as poptorch
from tests.architectures import test_transformers as few

pytestmark = pytest.mark.slow

_NAMES_BY_SIZE = {
    few.VOCABULARY: "vocab_size decoder_vocab_size",
    32: "hidden_size d_model n_embd embedding_size word_embed_proj_dim attention_hidden_size "
    "max_position_embeddings n_positions image_size pooler_hidden_size",
    48: "intermediate_size ffn_dim d_ff dff d_inner n_inner encoder_ffn_dim decoder_ffn_dim "
    "intermediate_size_mlp",
    16: "head_dim d_kv d_head projection_dim qk_rope_head_dim moe_intermediate_size "
    "shared_expert_intermediate_size",
    8: "patch_size rotary_dim kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim",
    4: "num_experts num_local_experts n_routed_experts sliding_window state_size",
    2: "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads num_hidden_layers n_layer n_layers num_layers num_experts_per_tok",
    1: "encoder_layers decoder_layers num_encoder_layers num_decoder_layers n_group topk_group "
    "first_k_dense_replace decoder_start_token_id",
    0.0: "mask_time_prob router_jitter_noise input_jitter_noise",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
PYRAMID = STAGES | {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2]}
SOUND = {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [5, 3]} | {
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
# What the rule cannot guess. None keeps the default.
SPECIAL = {
    "convnextv2": STAGES | {"num_stages": 2, "patch_size": 4},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c"], "position_buckets": 8},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.2, "hidden_dim": 320},
    "focalnet": STAGES | {"patch_size": 2, "embed_dim": 8, "focal_levels": [2, 2]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "llama4_text": dict.fromkeys(("layer_types", "no_rope_layers", "moe_layers")),
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 4},
    "poolformer": PYRAMID | {"padding": [2, 1]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]}
    | dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8)
    | dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "regnet": STAGES | {"embedding_size": 8, "groups_width": 4},
    "segformer": PYRAMID
    | {"sr_ratios": [2, 1], "num_attention_heads": [1, 2], "decoder_hidden_size": 8},
    "swinv2": {"patch_size": 2, "embed_dim": 8, "window_size": 4, "depths": [2, 1]}
    | {"num_heads": [2, 2], "hidden_size": None, "num_layers": None},
    **dict.fromkeys(("hubert", "wavlm", "wav2vec2-conformer"), SOUND),
}
# Their scores are so large that eager's own float32 run leaves its float64 one.
IN_FLOAT64 = {"clip", "mt5"}
# A layer norm would amplify the rounding of their embeddings, which start at or near zero.
REDRAWN = {"deit", "rwkv"}


def tiny(kind):
    """The arguments that shrink a kind of config and turn its dropout off."""
    default, changes = kind(), {}
    for key, value in default.to_dict().items():
        if isinstance(part := getattr(default, key, None), hf.PretrainedConfig):
            changes[key] = tiny(type(part))
        elif key in SIZES and isinstance(value, int | float | None):
            changes[key] = SIZES[key]
        elif "drop" in key and isinstance(value, float):
            changes[key] = 0.0
        elif key.endswith("token_id") and isinstance(value, int) and value >= few.VOCABULARY:
            changes[key] = 1
    if default.is_encoder_decoder:
        changes["decoder_start_token_id"] = 1
    return {k: v for k, v in (changes | SPECIAL.get(kind.model_type, {})).items() if v is not None}


def images():
    return {"pixel_values": torch.randn(3, 3, 32, 32)}


TASKS = {
    hf.AutoModelForMaskedLM: (
        few.text_to_itself,
        "albert big_bird convbert deberta deberta-v2 electra modernbert mpnet nystromformer "
        "roformer squeezebert fnet",
    ),
    hf.AutoModelForCausalLM: (
        few.text_to_itself,
        "bloom cohere ctrl deepseek_v3 falcon gemma gemma2 gemma3_text gpt_bigcode gpt_neo "
        "gpt_neox gpt_oss gptj granitemoe jamba lfm2 mamba mamba2 mpt olmoe opt phi phi3 qwen2 "
        "qwen2_moe qwen3 qwen3_moe qwen3_next rwkv xglm deepseek_v2 llama4_text",
    ),
    hf.AutoModelForSeq2SeqLM: (
        few.text_to_text,
        "longt5 m2m_100 marian mbart mt5 pegasus prophetnet switch_transformers",
    ),
    hf.AutoModelForImageClassification: (
        lambda: images() | few.classes(),
        "beit convnextv2 deit dinov2 efficientnet focalnet poolformer regnet swinv2",
    ),
    hf.AutoModelForSemanticSegmentation: (
        lambda: images() | {"labels": torch.randint(2, (3, 32, 32))},
        "segformer",
    ),
    hf.AutoModelForAudioClassification: (few.sound_to_class, "hubert wav2vec2-conformer wavlm"),
    hf.AutoModel: (lambda: images() | few.text() | {"return_loss": True}, "clip siglip"),
}
MODELS = {name: (auto, batch) for auto, (batch, names) in TASKS.items() for name in names.split()}


def batch_in(dtype, make_batch):
    def convert(x):
        return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x

    return {key: convert(x) for key, x in make_batch().items()}


@pytest.mark.parametrize("name", MODELS)
def test_trains_and_infers_as_eager(name, monkeypatch):
    (auto, make_batch), kind = MODELS[name], hf.CONFIG_MAPPING[name]
    dtype = torch.float64 if name in IN_FLOAT64 else torch.float32
    # mt5's own norm rounds to float32 even in a float64 model.
    monkeypatch.setattr(modeling_mt5, "MT5LayerNorm", torch.nn.RMSNorm)
    model = auto.from_config(kind(**tiny(kind))).to(dtype)
    for weight in model.base_model.embeddings.parameters() if name in REDRAWN else ():
        torch.nn.init.normal_(weight)
    make_batch = functools.partial(batch_in, dtype, make_batch)
    few.assert_follows_eager(model, make_batch)
    batch = make_batch()
    result = poptorch.inferenceModel(model.eval())(**batch)
    assert_close(few.loss_and_scores(result), few.loss_and_scores(model(**batch)))
