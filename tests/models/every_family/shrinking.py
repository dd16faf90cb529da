"""A tiny random model of any family, made by shrinking its default config by what each key means."""

import inspect
import re
from copy import deepcopy

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ftpipe.models.loading import auto_class
from tests.models.every_family.exceptions import PARTS, SETTINGS, STARTS
from tests.support import tiny_tokenizer

MOST_PARAMETERS = 30_000_000
_VOCABULARY, _WIDTH, _HEADS, _LAYERS = 384, 32, 4, 2
_DEPTH = r"(\w+_)?num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth|num_blocks"
# The first pattern that matches a whole key gives its value.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base|encoder_hash_byte_group_vocab": _VOCABULARY,
    _DEPTH: _LAYERS,
    r"hidden_size_per_layer_input|(ssm_)?state_size|mamba_d_state|\w*_rank|hc_lowrank": 8,
    r"(mamba_)?d_inner|mamba_d_ssm|attention_hidden_size": 2 * _WIDTH,
    r"\w*(moe|expert)\w*_(intermediate|hidden)_size": 16,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_?ff|dim_ff|feed_forward_size|mlp_dim|n_inner": 2 * _WIDTH,
    r"\w*hidden_size(_global)?|d_model|n_embd|emb_dim|\w*embed(ding)?_(size|dim)|word_embed_proj_dim|lru_width": _WIDTH,
    r"index\w*_head_dim|qk_head_dim|global_head_dim": 16,
    r"\w*head_?dim|\w*d_head|dim_head|d_kv|kv_channels|attention_head_size": 8,
    r"rotary_dim": 4,
    # With fewer, many tokens score zero, and which of them are picked is chance.
    r"index(er)?_n_heads": 32,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"\w*(key_value|kv|key)_heads|kv_n_heads|num_query_groups": 2,
    r"\w*heads|n_head": _HEADS,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"(mamba_)?n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|o_groups": 1,
    r"attn_layer_period": 2,
    r"attn_layer_offset": 1,
    r"(mamba_)?chunk_size": 16,
    # Shorter than the rows, so that it matters, and longer than the self-check's, as in a real model.
    r"sliding_window(_size)?|attention_chunk_size|(attention_)?window_size|index_topk|indexer_budget": 24,
}
# These sizes are often left for a checkpoint to give.
_NEEDED = re.compile(
    r"head_dim|num_experts_per_tok|num_(local_)?experts|n_routed_experts|n_group|topk_group|vocab_size"
)


def tiny_config(family, **more):
    kind = CONFIG_MAPPING[f"{family}_{PARTS[family]}" if family in PARTS else family]
    shrunk = _shrunk(kind(**deepcopy(STARTS.get(family, {}))))
    return kind(**_merged(shrunk, deepcopy({**SETTINGS.get(family, {}), **more})))


def save_tiny(folder, family, **more):
    """Save the model with a ChatML tokenizer, and return its folder. A multimodal one is saved whole."""
    config = tiny_config(family, **more)
    causal = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
    build = causal if family in PARTS else auto_class(config).from_config
    with torch.device("meta"):
        size = build(deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = build(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # A matrix or a gate that starts at zero would hide all that lies behind it.
            if parameter.is_floating_point() and "bias" not in name and not parameter.any():
                parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def _shrunk(config):
    """Return the settings that make this config tiny. What it derives from them is left for it to derive again."""
    stated = inspect.signature(type(config).__init__).parameters
    held = {key: config.attribute_map.get(key, key) for key in stated}
    values = {key: vars(config)[name] for key, name in held.items() if name in vars(config)}
    settings = {}
    for key, value in values.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, PreTrainedConfig):
            settings[key] = {"model_type": value.model_type, **_shrunk(value)}
        elif size and ((type(value) is int and value > 0) or (value is None and _NEEDED.fullmatch(key))):
            settings[key] = size
        elif re.search(r"_token_(id|index)$", key) and value is not None:
            settings[key] = {"pad": 0, "eos": 2, "bos": 1}.get(key[:3], _VOCABULARY - 1 - len(settings) % 8)
        elif key in ("initializer_range", "init_std"):
            settings[key] = 0.1
    if values.get("num_key_value_heads") in (None, values.get("num_attention_heads")) or "kv_lora_rank" in values:
        settings |= {"num_key_value_heads": _HEADS} if "num_key_value_heads" in values else {}
    if rope := values.get("rope_parameters"):
        settings["rope_parameters"] = rope
    return settings | _fewer_layers(values)


def _fewer_layers(values):
    """Keep one layer of each kind, in the lists that describe the layers."""
    depth = next((key for key, value in values.items() if re.fullmatch(_DEPTH, key) and value), None)
    lists = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == values.get(depth)}
    if not lists:
        return {}
    kinds = list(zip(*lists.values(), strict=True))
    kept = sorted({*map(kinds.index, kinds)})[:4]
    kept += [len(kinds) - 1] * (len(kept) < _LAYERS)
    shortened = {key: [value[at] for at in kept] for key, value in lists.items()}
    return {depth: len(kept), **shortened}


def _merged(settings, more):
    nested = {key: _merged(settings[key], value) for key, value in more.items() if _both_nested(key, settings, value)}
    return {**settings, **more, **nested}


def _both_nested(key, settings, value):
    return key.endswith("config") and isinstance(value, dict) and key in settings
