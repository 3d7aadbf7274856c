"""A tiny model with seeded random weights for each architecture in Hugging Face transformers.

Each is its class's default config, shrunk by rules on the names of the fields. It keeps one layer
of each kind, and its weights are drawn so that a fault in any of them shows in the outputs.
"""

import dataclasses
import math
import re

import torch
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

MAX_PARAMETERS = 20_000_000
VOCABULARY = 128

# The auto mappings of each task. A model type's most natural task is the first that has it.
TASKS = {
    "automatic-speech-recognition": ["FOR_CTC", "FOR_SPEECH_SEQ_2_SEQ"],
    "text2text-generation": ["FOR_SEQ_TO_SEQ_CAUSAL_LM"],
    "fill-mask": ["FOR_MASKED_LM"],
    "text-generation": ["FOR_CAUSAL_LM"],
    "object-detection": ["FOR_OBJECT_DETECTION"],
    "image-classification": ["FOR_IMAGE_CLASSIFICATION"],
    "audio-classification": ["FOR_AUDIO_CLASSIFICATION"],
    "text-classification": ["FOR_SEQUENCE_CLASSIFICATION"],
    "token-classification": ["FOR_TOKEN_CLASSIFICATION"],
    "question-answering": ["FOR_QUESTION_ANSWERING"],
    "feature-extraction": ["FOR_IMAGE", "FOR_TEXT_ENCODING"],
}

LAYERS = (
    r"(\w+_)?(num_hidden|num|n|encoder|decoder)_layers?|num_(encoder|decoder|adapter)_layers"
    r"|num_(blocks|layers_per_stack|self_attends_per_block|(spatial|temporal|global)_layers)|depth"
    r"|num_sparse_(en|de)coder_layers"
)

# The most that an integer field may be, by the first pattern that matches its whole name.
LIMITS = {
    LAYERS: 1,
    r"word_(boundary|timestamp)_layer": 0,
    r"(\w+_)?vocab_size(_\w+)?|encoder_hash_byte_group_vocab|num_hash_buckets": VOCABULARY,
    r"max_(\w+_)?position(_embedding)?s|n_positions|n_ctx|max_seq_len|context_length": 64,
    r"original_max_position_embeddings|model_max_length|image_size|pretrain_image_size": 64,
    r"\w*(key_value|kv|linear_num_key)_heads|num_query_groups": 2,
    r"mamba_(n_heads|num_heads|d_head)|d_head|dim_head": 8,
    r"\w*_heads?|num_attention_heads_per_layer|num_conv_pos_embedding_groups": 4,
    r"qk_head_dim": 16,
    r"\w*head_(dim|size)|d_kv|kv_channels|query_pre_attn_scalar": 8,
    r"\w*(d_state|state_size|_rank|lowrank)|d_rel|hidden_size_per_layer_input": 8,
    r"sliding_window(_size)?|(attention_|mamba_)?chunk_size|(attention|keep)_window(_size)?": 8,
    r"local_attention|local_radius|index_topk|indexer_budget|num_conv_pos_embeddings": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|n_group|num_expert_group|zero_expert_num": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|n_groups|mamba_n_groups": 1,
    r"(num|num_local|n_routed|moe_num)_experts|rotary_dim|num_groups|num_filters": 4,
    r"num_queries|num_detection_tokens|two_stage_num_proposals|num_denoising|num_latents": 6,
    r"(moe|\w*experts?)_(\w+_)?(intermediate|ffn_hidden)_size": 16,
    r"\w*intermediate_size\w*|\w*(ffn|mlp)_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner": 64,
    r"feed_forward_size|ngram_vocab_size_base|mamba_d_ssm": 64,
    r"\w*(hidden|embed|emb|embedding|projection|proj|output|codevector)_(size|dim)": 32,
    r"d_model|n_embd|dim|d_latents|lru_width|\w*conv_channels|(en|de)coder_in_channels": 32,
    r"num_mel_bins|input_feat_per_channel|patch_size|conv_dim|tdnn_dim|groups_width": 16,
    r"stage_(in|out)_channels|output_channels|x4_feat_dim|adapter_(in_dim|out_dim|input_size)": 32,
    r"stage_mid_channels|context_size|(local|lsh)_attn_chunk_length": 8,
    r"depths|c2f_num_blocks|num_feedforward_networks|group_detr|num_block_repeats": 1,
    r"n_attn_blocks|block_sizes|stage_num_blocks|stage_numb_of_layers": 1,
}

# What a field is where the default config leaves it open.
UNSET = {"vocab_size": VOCABULARY, "head_dim": 8, "num_key_value_heads": 2}

WINDOWED = ["sliding_attention", "full_attention"]
MOE = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
MOE |= {"first_k_dense_replace": 1, "num_hidden_layers": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
SWIN = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4, "image_size": 32}
DETR_VIT = {"num_hidden_layers": 2, "out_indices": [1, 2]}
# These tie each decoder layer's heads to the first's, which fails with one layer.
TIED_HEADS = {"decoder_layers": 2}

# These do not support grouped-query attention.
UNGROUPED = """
    esmc granite_speech5_encoder moonshine_streaming moonshine_streaming_encoder
    nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp
    nemotron3_diarization_audio
""".split()

# What the rules get wrong. A dict for a sub-config corrects that one.
CORRECTIONS = {
    "audio-spectrogram-transformer": {"max_length": 64, "num_mel_bins": 32},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": MROPE}},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [16, 24, 32], "num_heads": [1, 2, 4]},
    "d_fine": TIED_HEADS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v2": MOE,
    "deepseek_v4": {"head_dim": 16, "o_groups": 2, "hc_sinkhorn_iters": 2}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
    "deformable_detr": TIED_HEADS,
    "deimv2": TIED_HEADS,
    "donut-swin": SWIN,
    "dory": {"num_hidden_layers": 3, "layer_types": [*WINDOWED, "sliding_attention"]}
    | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots1": MOE,
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 1.0, "hidden_dim": 128},
    "ernie4_5_moe": {"num_hidden_layers": 2, "moe_layer_end_index": 1},
    "esm": {"mask_token_id": 3, "position_embedding_type": "rotary"},
    "focalnet": {"embed_dim": 16, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 8}},
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "hgnet_v2": {"stem_channels": [3, 16, 32], "hidden_sizes": [32] * 4},
    "hiera": {"embed_dim": 8},
    "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 1, "L_bp_cycles": [1]},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_hidden_layers": 2, "head_dim": 16, "index_num_heads": 2}
    | {"layer_types": ["sliding_attention", "indexed_attention"], "kv_source_layers": [0, 1]}
    | {"index_layers": [1], "mlp_only_layers": [0]},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "input_size": 32},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 48, "channel_shrink_ratio": 2},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "lw_detr_vit": DETR_VIT | {"window_block_indices": [0], "num_windows": 4},
    "mamba2": {"num_heads": 8},
    "markuplm": {"max_depth": 2},
    "mimi": {"upsample_groups": 32},
    "mobilenet_v1": {"depth_multiplier": 0.125},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevit": {"neck_hidden_sizes": [8, 8, 16, 16, 24, 24, 32], "patch_size": 2},
    "mobilevitv2": {"width_multiplier": 0.125},
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "neomme": {"head_dim": 16},
    "nllb-moe": {"encoder_sparse_step": 1, "decoder_sparse_step": 2, "decoder_layers": 2},
    "pp_lcnet": {"scale": 0.25},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 2, "block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_shape": [8, 8], "axial_pos_embds_dim": [8, 24], "hash_seed": 0},
    "rf_detr_dinov2": DETR_VIT | {"num_windows": 2},
    "rt_detr_resnet": {"hidden_sizes": [32] * 4},
    "rt_detr_v2": TIED_HEADS,
    "rwkv": {"num_hidden_layers": 2},
    "segformer": {"num_attention_heads": [1, 2, 4, 4]},
    "swin": SWIN,
    "swin2sr": SWIN | {"depths": [2], "num_heads": [2]},
    "swinv2": SWIN,
    "switch_transformers": {"num_decoder_layers": 2},
    "textnet": {"stem_out_channels": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "attention_hidden_size": None, "attention_head_dim": None}
    | {"layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
}


def architectures() -> list[tuple[str, str]]:
    """Every model type once, with its most natural task."""
    natural = {"vision-encoder-decoder": "image-to-text"}
    for task, mappings in TASKS.items():
        for mapping in mappings:
            for model_type in getattr(modeling_auto, f"MODEL_{mapping}_MAPPING_NAMES"):
                natural.setdefault(model_type, task)
    return sorted(natural.items())


def tiny_model(model_type: str, task: str, seed: int = 0, **overrides) -> PreTrainedModel:
    """A float32 model in eval mode. `overrides` are config values, or dicts for sub-configs."""
    model_class = _model_class(model_type, task)
    config = _tiny_config(model_type, task, overrides)
    if model_class.config_class is type(getattr(config, "text_config", None)):
        config = config.text_config
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            size = model_class(config).num_parameters()
        if size > MAX_PARAMETERS:
            raise ValueError(f"{model_type} still has {size:,} parameters after shrinking")
        torch.manual_seed(seed)
        model = model_class(config).float().eval()
        _randomize(model)
        if model.main_input_name == "pixel_values":
            _calibrate_batch_norms(model)
    return model


def _model_class(model_type, task):
    mappings = {**TASKS, "feature-extraction": [], "image-to-text": ["FOR_IMAGE_TEXT_TO_TEXT"]}
    names = [f"MODEL_{mapping}_MAPPING" for mapping in mappings[task]] or ["MODEL_MAPPING"]
    for name in names:
        if model_type in getattr(modeling_auto, f"{name}_NAMES"):
            found = getattr(modeling_auto, name)[CONFIG_MAPPING[model_type]]
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"{model_type} has no model for {task}")


def _tiny_config(model_type, task, overrides):
    config_class = CONFIG_MAPPING[model_type]
    if model_type == "vision-encoder-decoder":
        encoder = _shrink(CONFIG_MAPPING["vit"](), overrides.pop("encoder", {}))
        decoder = _shrink(CONFIG_MAPPING["trocr"](), overrides.pop("decoder", {}))
        tokens = {"pad_token_id": decoder.pad_token_id, "decoder_start_token_id": 2}
        return config_class.from_encoder_decoder_configs(encoder, decoder, **tokens | overrides)
    default = config_class()
    if task == "text-generation" and hasattr(default, "is_decoder"):
        overrides = {"is_decoder": True} | overrides
    return _shrink(default, overrides)


def _shrink(default, overrides):
    """A config of the same class, with small values and then the corrections and `overrides`."""
    given = CORRECTIONS.get(default.model_type, {}) | overrides
    given = {default.attribute_map.get(name, name): value for name, value in given.items()}
    stored = default.to_dict()
    names = [field.name for field in dataclasses.fields(default)]
    names = [default.attribute_map.get(name, name) for name in names]
    values = {name: _shrink_field(name, stored[name]) for name in names if name in stored}
    values |= _one_layer_of_each_kind(default, values, given, stored.get("per_layer_config"))
    # Latent attention expands its keys and values to every head.
    if "qk_nope_head_dim" in values or default.model_type in UNGROUPED:
        values["num_key_value_heads"] = values["num_attention_heads"]
    if len(stored.get("out_indices") or ()) > 1 and "num_hidden_layers" not in values:
        values["out_indices"] = stored["out_indices"]
    values |= _special_tokens(values | given)
    for name in default.sub_configs:
        part = getattr(default, name, None)
        if getattr(part, "model_type", None) == "timm_backbone":
            stages = [2, 3, 4] if values.get("num_feature_levels", 1) > 1 else [4]
            part = CONFIG_MAPPING["resnet"](out_indices=stages)
        if isinstance(part, PreTrainedConfig) and isinstance(given.get(name, {}), dict):
            values[name] = _shrink(part, given.pop(name, {}))
    if "num_labels" in given or default.num_labels > 8:
        values |= {"id2label": None, "label2id": None, "num_labels": 3}
    return type(default)(**values | given)


def _shrink_field(name, value):
    if isinstance(value, dict):
        return {key: _shrink_field(str(key), item) for key, item in value.items()}
    if value is None:
        return UNSET.get(name)
    if name in ("logit_scale", "logits_mup_width_multiplier"):
        return 1.5
    if name in ("hidden_sizes", "embed_dims") and value:
        return [16 + 8 * stage for stage in range(len(value))]
    limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), None)
    if limit is None:
        return value
    if isinstance(value, list | tuple):
        return [_shrink_field(name, item) for item in value]
    return min(value, limit) if type(value) is int else value


def _one_layer_of_each_kind(default, values, given, per_layer):
    """The number of layers, and each list with an entry for every layer cut to those kept."""
    field = default.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    count = getattr(default, field, None)
    if type(count) is not int or not re.fullmatch(LAYERS, field):
        return {}
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple)
        and len(value) == count
        and (count > 8 or "layer" in name)
    }
    kinds = [
        {
            (name, value[layer])
            for name, value in lists.items()
            if isinstance(value[layer], str) or value[layer] in (0, 1)
        }
        for layer in range(count)
    ]
    kept, missing = [], set().union(*kinds)
    while missing or not kept:
        kept.append(max(range(count), key=lambda layer: len(kinds[layer] & missing)))
        missing -= kinds[kept[-1]]
    least = 2 if values.get("first_k_dense_replace") else 1
    count = given.get(field, max(len(kept), least))
    kept = (sorted(kept) * count)[:count]
    cut = {name: [value[layer] for layer in kept] for name, value in lists.items()}
    if per_layer:
        per_layer = {int(layer): _shrink_field("", part) for layer, part in per_layer.items()}
        cut["per_layer_config"] = {i: per_layer[at] for i, at in enumerate(kept) if at in per_layer}
    return cut | ({field: count} if field in values else {})


def _special_tokens(values):
    """Ids that lay outside the vocabulary move to its end, and stay distinct."""
    size = values.get("vocab_size") or VOCABULARY
    moved = {}

    def inside(token):
        if isinstance(token, list | tuple):
            return [inside(item) for item in token]
        if type(token) is not int or token < size:
            return token
        return moved.setdefault(token, size - 1 - len(moved))

    tokens = {
        name: inside(value)
        for name, value in values.items()
        if re.search(r"token_(ids?|index)$|suppress_tokens$", name)
    }
    if "vocab_size" in values and tokens.get("pad_token_id") in (None, -1):
        tokens["pad_token_id"] = 0
    return tokens


@torch.no_grad()
def _randomize(model):
    """Draws weights in place, which keeps them tied, so that activations are of order 1."""
    for path, module in model.named_modules():
        if re.search("Sinusoid|Rotary", type(module).__name__):
            continue
        for name, weight in module.named_parameters(recurse=False):
            if weight.is_floating_point() and weight.numel():
                weight.copy_(_draw(module, f"{path}.{name}", weight))
        for name, buffer in module.named_buffers(recurse=False):
            if name in module._non_persistent_buffers_set or not buffer.is_floating_point():
                continue
            if ((buffer == 0).all() or (buffer == 1).all()) and "mask" not in name:
                buffer.add_(0.1 * torch.randn_like(buffer))


def _draw(module, name, weight):
    noise = torch.randn_like(weight)
    if re.search(r"(layer_?scale\w*|lambda_?\d|gamma(_\d)?)(\.weight)?$", name):
        return 0.7 + 0.1 * noise
    if weight.squeeze().ndim < 2 and not isinstance(module, nn.Linear | nn.Embedding):
        # The default stays the centre: a norm may scale by `weight` or by `1 + weight`.
        is_norm = isinstance(module, nn.LayerNorm | nn.BatchNorm2d | nn.GroupNorm)
        plain = is_norm and type(module).__module__.startswith("torch") and name.endswith("weight")
        return (1 if plain else weight) + 0.1 * noise
    if name.endswith(("bias", "A_log")) or "Norm" in type(module).__name__:
        return weight + 0.1 * noise
    if type(module).__name__ == "Conv1D":
        fan_in = weight.shape[0]
    elif "conv" in name.lower() or isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        fan_in = weight[0].numel()
    else:
        fan_in = weight.shape[-1]
    return noise / math.sqrt(fan_in)


@torch.no_grad()
def _calibrate_batch_norms(model):
    """Takes the statistics from random images, or the input fades away in a deep conv net."""
    norms = [part for part in model.modules() if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d)]
    if not norms:
        return
    size = getattr(model.config, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else size
    shape = (8, getattr(model.config, "num_channels", 3))
    images = torch.randn(*shape, *size) + 0.5 * torch.randn(*shape, 1, 1)
    for norm in norms:
        norm.train().momentum = 1.0
    model(pixel_values=images)
    for norm in norms:
        norm.eval().momentum = 0.1
        # A channel that hardly varied would otherwise amplify rounding noise.
        norm.running_var += 0.1 * norm.running_var.mean()
