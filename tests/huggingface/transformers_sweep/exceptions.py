"""What the sweep has to know of single model types."""

_SIX_LAYERS = {"layer_types": ["linear_attention", "full_attention"] * 3}
_SIX_DENSE = {"mlp_layer_types": ["dense"] * 6}
_CODEC = {"upsample_groups": 64}

# Given no `attention_mask`, these decoders make no mask in 5.17, so "eager" sees later tokens.
FORGET_THEIR_MASK = ("Moshi", "KyutaiSpeechToText")

# The fields that the general rules of `configs.py` get wrong.
FIELDS = {
    "autoformer": {"prediction_length": 4},
    "blt": {"encoder_hash_byte_group_vocab": 320},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_ocr2_text": _SIX_DENSE,
    "granitemoehybrid": _SIX_LAYERS,
    "kolibri1_1": {"index_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "llama4_vision_model": {"intermediate_size": 256, "projector_input_dim": 64},
    "mamba2": {"num_heads": 8},
    "mimi": _CODEC,
    "mimi_decoder": _CODEC,
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 2},
    "seggpt": {"merge_index": 0, "image_size": [64, 32], "pretrain_image_size": 32},
    "step3p5": {"sliding_window": 5},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"attention_hidden_size": 128, "mamba_headdim": 16, "n_mamba_heads": 8},
}
