"""`adapter` and `merged` give the same ids and logits in the real transformers 4.57, and in the pinned version."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import transformers
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from ftpipe.data.tokenizer import CHATML, use_template
from ftpipe.exporters.merged import write_merged
from ftpipe.exporters.transformers_4_compat import write_tokenizer
from tests.exporters import in_transformers
from tests.exporters.gguf_support import byte_level, edit_json, sentencepiece
from tests.exporters.in_transformers import logits_of, read, tokenizer_facts
from tests.exporters.measuring import BOTH, as_trained
from tests.exporters.test_exports import base_model_without_chat_tokens
from tests.support import Pipeline, Recorder, inside, tiny_model, tiny_tokenizer
from tests.tiny_multimodal import tiny_multimodal

pytestmark = pytest.mark.xdist_group("transformers 4")


def with_prefix_space():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return tokenizer


def pieces():
    return sentencepiece("first")


LISTED, NAMED = {"extra_special_tokens": ["<|im_start|>", "<tool>"]}, {"image_token": "<image>"}
# For each: the base's tokenizer, its model's family, and changes to its tokenizer_config.json.
TOKENIZERS = {
    "plain": (tiny_tokenizer, "llama", {}),
    "listed special tokens": (tiny_tokenizer, "llama", LISTED),
    "listed and named special tokens": (tiny_tokenizer, "llama", LISTED | NAMED),
    "a prefix space": (with_prefix_space, "llama", {}),
    "a first token": (lambda: byte_level(adds_bos=True), "mistral", {}),
    "Llama": (pieces, "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True}),
    "Llama without a first token": (
        lambda: without_first_token(pieces()),
        "llama",
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": False},
    ),
    "CodeLlama": (pieces, "llama", {"tokenizer_class": "CodeLlamaTokenizer"}),
    "Gemma": (lambda: sentencepiece("never"), "gemma3_text", {"tokenizer_class": "GemmaTokenizer", **NAMED}),
    "GPT-2": (byte_level, "gpt2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "GPT-NeoX": (lambda: byte_level(adds_bos=True), "gpt_neox", {"tokenizer_class": "GPTNeoXTokenizer"}),
    "Cohere": (byte_level, "cohere", {"tokenizer_class": "CohereTokenizer"}),
    "Qwen 2": (byte_level, "qwen2", {"tokenizer_class": "Qwen2Tokenizer", **LISTED}),
    "a class that version 4 lacks": (byte_level, "qwen3", {"tokenizer_class": "Qwen3_5Tokenizer"}),
}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 2.0], "long_factor": [3.0, 5.0], "partial_rotary_factor": 0.5}
SHORT, THETA = {"original_max_position_embeddings": 16}, {"rope_theta": 50.0}
PER_LAYER = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, **THETA},
    "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
}
MAMBA = {"mamba_n_heads": 8, "mamba_chunk_size": 8, "mamba_d_state": 8}
MODELS = {
    "llama": {"rope_parameters": LLAMA_3 | SHORT | THETA},
    "qwen2": {"rope_parameters": {"rope_type": "yarn", "factor": 256.0} | SHORT | THETA},
    "qwen3_moe": {"rope_parameters": dict(THETA), "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "phi3": {"rope_parameters": LONG | THETA, **SHORT},
    "gpt_neox": {"rope_parameters": {"partial_rotary_factor": 0.5} | THETA},
    "gemma3_text": {"rope_parameters": PER_LAYER, "layer_types": [*PER_LAYER], "head_dim": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], **MAMBA},
    # Its config holds an infinite number.
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8, "state_size": 8},
}
OF_A_RUN = ["a run's adapter", "a run's merged"]


def without_first_token(tokenizer):
    tokenizer.add_bos_token = False
    return tokenizer


def tokenizer_case(folder, tokenizer, family):
    """Export it from where the tokenize stage would store it. In `merged`, a config.json has a say in its class."""
    tokenizer.save_pretrained(folder / "stored")
    write_tokenizer(folder / "stored", folder / "export")
    (folder / "export/config.json").write_text(json.dumps({"model_type": family}))
    return "tokenizer", folder / "export", tokenizer_facts(tokenizer)


def tokenizer_cases(root):
    for name, (make, family, changes) in TOKENIZERS.items():
        make().save_pretrained(base := root / name / "base")
        edit_json(base / "tokenizer_config.json", **changes)
        (base / "config.json").write_text(json.dumps({"model_type": family}))
        tokenizer = AutoTokenizer.from_pretrained(base)
        assert changes.get("tokenizer_class", "TokenizersBackend").startswith(type(tokenizer).__name__)
        use_template(tokenizer, CHATML)
        yield name, tokenizer_case(root / name, tokenizer, family)
    yield (
        "SmolLM2",
        tokenizer_case(root / "SmolLM2", AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), "llama"),
    )


def model_case(base, kind, loader):
    save_file({}, weights := base.parent / "nothing.safetensors")
    write_merged(as_trained(base, weights), base.parent / "merged", Recorder())
    return kind, base.parent / "merged", logits_of(loader.from_pretrained(base))


def model_cases(root):
    for family, options in MODELS.items():
        yield family, model_case(tiny_model(root / family / "base", family, **options), "model", AutoModelForCausalLM)
    for family in ("mistral3", "qwen2_vl"):
        base = tiny_multimodal(root / family / "base", family)
        config = json.loads((base / "config.json").read_text())
        config["text_config"]["rope_parameters"] |= THETA
        edit_json(base / "config.json", **config)
        yield family, model_case(base, "multimodal", AutoModelForImageTextToText)


def cases_of_a_run(root):
    pipeline = Pipeline(root, base_model_without_chat_tokens(root / "base", tied=True))
    settings = "model.chat_template=chatml", "train.lr=1e-2", "device.fast_paths=false", "train.show_answers=0"
    with inside(root):
        run = pipeline.run(*settings, BOTH, f"cache={root}/cache", f"output={root}/run")
    trained_with = tokenizer_facts(AutoTokenizer.from_pretrained(run.path / "tokenizer"))
    tuned = read("adapter", run.path / "adapter")
    assert run.record["training"]["trained_token_rows"] == ["<|im_start|>", "<|im_end|>"]
    for name, kind in {"adapter": "adapter", "merged": "model"}.items():
        yield f"a run's {name}", (kind, run.path / name, tuned)
        yield f"a run's {name}'s tokenizer", ("tokenizer", run.path / name, trained_with)
    # The run's own tokenizer/ is in later runs' keys, and stays as transformers 5 saved it.
    assert "TokenizersBackend" in (run.path / "tokenizer/tokenizer_config.json").read_text()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """For each name: how to read it, its folder, and what was true before the export."""
    makers = tokenizer_cases, model_cases, cases_of_a_run
    # A run sets the thread variables.
    with patch.dict(os.environ):
        return {name: case for make in makers for name, case in make(tmp_path_factory.mktemp(make.__name__))}


@pytest.fixture(scope="module")
def in_version_4(transformers_4, cases, tmp_path_factory):
    path = tmp_path_factory.mktemp("version-4") / "cases.json"
    path.write_text(json.dumps({name: [kind, str(folder)] for name, (kind, folder, _) in cases.items()}))
    environment = {**os.environ, "PYTHONPATH": str(transformers_4), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, in_transformers.__file__, path], env=environment, check=True, timeout=600)
    answers = json.loads(path.read_text())
    assert answers["version"].startswith("4.57.") and transformers.__version__.startswith("5.")
    return answers


@pytest.mark.parametrize("name", [*TOKENIZERS, "SmolLM2", *(f"{each}'s tokenizer" for each in OF_A_RUN)])
def test_both_versions_give_trainings_ids(cases, in_version_4, name):
    kind, folder, expected = cases[name]
    assert in_version_4[name] == expected
    assert read(kind, folder) == expected


@pytest.mark.parametrize("name", [*MODELS, "mistral3", "qwen2_vl", *OF_A_RUN])
def test_both_versions_give_the_same_logits(cases, in_version_4, name):
    kind, folder, expected = cases[name]
    assert in_version_4[name] == pytest.approx(expected, abs=1e-4)
    assert read(kind, folder) == pytest.approx(expected, abs=1e-4)
