import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ftpipe import InputError
from ftpipe.backends.mlx.architectures import DEFAULTS
from tests.backends.loaded import assert_same, check
from tests.backends.mlx.opened import answer, disturb, edit_config, load, plain_answer, plain_model, rows, with_adapter
from tests.planning import greedy
from tests.support import tiny_model

FULL = {"name": "full"}
MIXED = {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5, 2.0], "long_factor": [9.0, 30.0]}
ORIGINAL = {"original_max_position_embeddings": 64}


def rope(theta=500.0, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


# No value here is mlx-lm's default, so that one that it passes over shows.
CONFIGS = {
    "cohere": {"logit_scale": 0.5, **rope()},
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **rope()},
    "gemma3_text": {
        **MIXED,
        "query_pre_attn_scalar": 8,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {**LINEAR, "rope_theta": 900.0},
        },
    },
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, **rope()},
    "llama": {"tie_word_embeddings": True, "attention_bias": True, **rope(**LLAMA3, **ORIGINAL)},
    "mistral": {"sliding_window": 12, **rope()},
    "olmo2": rope(rope_type="dynamic", factor=2.0),
    "phi": rope(partial_rotary_factor=0.75),
    "phi3": {"sliding_window": 12, **ORIGINAL, **rope(**LONGROPE, partial_rotary_factor=0.5)},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1, **rope()},
    "qwen3": {"head_dim": 16, **rope(rope_type="yarn", factor=64.0, **ORIGINAL)},
    "smollm3": {"no_rope_layer_interval": 2, **rope()},
}


@pytest.mark.parametrize("kind", DEFAULTS)
def test_every_accepted_architecture_gives_transformers_loss_gradients_and_answers(tmp_path, kind):
    folder = tiny_model(tmp_path, kind, **CONFIGS[kind])
    backend, plain = load(folder, FULL), plain_model(folder)
    assert check(backend) == {}
    assert_same(answer(backend, rows()), plain_answer(plain, rows()))
    prompt = rows()[1][0][:10].tolist()
    ids = torch.tensor([prompt])
    expected = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False)
    assert greedy(backend, [prompt[3:], prompt, prompt[:4]], 8)[1] == expected[0, 10:].tolist()


@pytest.mark.parametrize("kind", DEFAULTS)
def test_defaults_are_those_of_transformers(kind):
    from transformers import AutoConfig

    config = AutoConfig.for_model(kind).to_dict()
    config |= config["rope_parameters"].get("full_attention", config["rope_parameters"])
    ours = {key: value for key, value in DEFAULTS[kind].items() if key != "hidden_act" or "gemma" not in kind}
    assert ours == {key: config[key] for key in ours}


@pytest.mark.parametrize(
    ("kind", "older"),
    [
        ("llama", {"rope_theta": 300.0, "rope_scaling": {**LLAMA3, **ORIGINAL}}),
        ("gemma2", {}),
        ("gemma3_text", {"rope_local_base_freq": 50.0, "rope_scaling": LINEAR, "sliding_window_pattern": 2}),
        ("qwen2", {"rope_theta": 300.0}),
    ],
)
def test_configs_written_by_transformers_4_mean_the_same(tmp_path, kind, older):
    folder = tiny_model(tmp_path, kind, **CONFIGS[kind])
    edit_config(folder, without=("rope_parameters", "layer_types", "_sliding_window_pattern"), **older)
    assert_same(answer(load(folder, FULL), rows()), plain_answer(plain_model(folder), rows()))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_multimodal_checkpoint_trains_on_text(tmp_path, method):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = json.loads((tiny_model(tmp_path / "text", "gemma3_text", **MIXED) / "config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=text, vision_config={**vision, "image_size": 32}, mm_tokens_per_image=4)
    torch.manual_seed(0)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "model", max_shard_size="50KB")
    backend, plain = load(tmp_path / "model", {"name": method}), plain_model(tmp_path / "model")
    if method == "lora":
        disturb(backend, tmp_path / "checkpoint")
        plain = with_adapter(plain, backend, tmp_path / "adapter")
        assert not any(each.requires_grad for name, each in plain.named_parameters() if "vision" in name)
    assert_same(answer(backend, rows()), plain_answer(plain, rows()))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"model_type": "opt"}, "of the type opt, which device=mlx cannot train"),
        ("llama", {"model_type": "qwen3_moe"}, "of the type qwen3_moe, which device=mlx cannot train"),
        ("llama", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("llama", {"intermediate_size": 48}, "its config.json implies"),
        ("llama", {"attention_bias": False}, "has the weight model.layers.0.self_attn.k_proj.bias"),
        ("llama", {"tie_word_embeddings": False}, "lacks the weight lm_head.weight"),
        ("llama", rope(rope_type="proportional"), "the position encoding proportional"),
        ("qwen3", rope(rope_type="yarn", factor=2.0, attention_factor=1.5), "YaRN"),
        ("gemma3_text", {"final_logit_softcapping": 2.0}, "final_logit_softcapping=2.0"),
        ("phi3", {"original_max_position_embeddings": 32}, "Use data.max_length=32"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(InputError, match=message):
        load(edit_config(tiny_model(tmp_path, kind, **CONFIGS[kind]), **changes))


def test_a_damaged_weight_file_is_explained(tmp_path):
    file = tiny_model(tmp_path) / "model.safetensors"
    whole = file.read_bytes()
    for size in (20, len(whole) - 100):
        file.write_bytes(whole[:size])
        with pytest.raises(InputError, match="cannot be loaded"):
            load(tmp_path)


def test_a_stored_copy_of_tied_embeddings_stays_tied(tmp_path):
    file = tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(file).items()}
    save_file({**weights, "lm_head.weight": weights["model.embed_tokens.weight"].clone()}, file, {"format": "pt"})
    assert_same(answer(load(tmp_path, FULL), rows()), plain_answer(plain_model(tmp_path), rows()))
