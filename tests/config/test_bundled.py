"""Every shipped recipe and preset works."""

import json
import math
import re
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator
from safetensors.numpy import load_file
from transformers import AutoConfig

from ftpipe.backends.model_job import Setup
from ftpipe.cli.main import main
from ftpipe.config import CONF, RECIPES
from ftpipe.config.schema import recipe_schema
from ftpipe.estimate import estimate_memory
from ftpipe.hardware.selection import Device
from ftpipe.models.loading import empty_model
from ftpipe.models.parameter_counts import ModelStats
from tests.data.labelling import tokenizer_for, trl_template
from tests.exporters.gguf_support import save_model
from tests.exporters.test_scaled_bases import MXFP4, twins
from tests.families import FAMILIES, WITH_EXPERTS
from tests.support import chat_rows, pair_rows, tiny_model, write_rows
from tests.vision import vision_model, write_pictures

RECIPE_FILES = {path.stem: path for path in sorted(RECIPES.rglob("*")) if path.suffix in (".yaml", ".yml")}
# What a recipe needs typed.
NEEDS = {"persona": ["vars.user_name=Ada"]}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
# Each model's architecture, its family's chat template, its sizes, its vocabulary, and whether its head is tied.
MODELS = {
    "Llama-3.1-8B-Instruct": ("llama", "llama3_1", (4096, 14336, 32, 32, 8, 128), 128256, False),
    "Llama-3.3-70B-Instruct": ("llama", "llama3_1", (8192, 28672, 80, 64, 8, 128), 128256, False),
    "Qwen2.5-7B-Instruct": ("qwen2", "qwen2_5", (3584, 18944, 28, 28, 4, 128), 152064, False),
    "Qwen2.5-1.5B-Instruct": ("qwen2", "qwen2_5", (1536, 8960, 28, 12, 2, 128), 151936, True),
    "Qwen3-4B": ("qwen3", "qwen3", (2560, 9728, 36, 32, 8, 128), 151936, True),
    "gemma-3-1b-it": ("gemma3_text", "gemma3", (1152, 6912, 26, 4, 1, 256), 262144, True),
    "Mistral-7B-Instruct-v0.3": ("mistral", "mistral_v3", (4096, 14336, 32, 32, 8, 128), 32768, False),
    "Phi-4-mini-instruct": ("phi3", "phi3", (3072, 8192, 32, 24, 8, 128), 200064, True),
    "SmolLM2-135M-Instruct": ("llama", "smollm2", (576, 1536, 30, 9, 3, 64), 49152, True),
    "SmolLM2-360M": ("llama", "smollm2", (960, 2560, 32, 15, 5, 64), 49152, True),
    "Qwen3.5-4B": ("qwen3_5", "qwen3_5_think", (2560, 9216, 32, 16, 4, 256), 248320, True),
    "Qwen3-30B-A3B": ("qwen3_moe", "qwen3", (2048, 6144, 48, 32, 4, 128), 151936, False),
    "gemma-4-E4B-it": ("gemma4", "gemma4_v5", (2560, 10240, 42, 8, 2, 256), 262144, True),
    "SmolVLM-256M-Instruct": ("idefics3", "idefics3", (576, 1536, 30, 9, 3, 64), 49280, False),
    "gpt-oss-20b": ("gpt_oss", "gptoss", (2880, 2880, 24, 64, 8, 64), 201088, False),
}
# What else differs from an architecture's defaults: in the real model, and in the tiny one.
OPTIONS = {
    "qwen3_5": ({}, FAMILIES["qwen3_5_text"]),
    "qwen3_moe": ({"norm_topk_prob": True}, {**FAMILIES["qwen3_moe"], "norm_topk_prob": True}),
    "gemma4": (
        {"num_kv_shared_layers": 18},
        {
            **FAMILIES["gemma4_text"],
            "num_hidden_layers": 4,
            "layer_types": FAMILIES["gemma4_text"]["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "final_logit_softcapping": 30.0,
            "pad_token_id": 0,
        },
    ),
    "gpt_oss": ({"num_local_experts": 32}, {}),
}
TOWERS = {
    "qwen3_5": {
        "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
    },
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "idefics3": {"vision_config": {"hidden_size": 768, "image_size": 512, "patch_size": 16}, "scale_factor": 4},
}
CALL = {"type": "function", "function": {"name": "find", "arguments": {"item": 1}}}
TOOL = {"type": "function", "function": {"name": "find", "description": "Find it.", "parameters": {"type": "object"}}}


def rows_for(name, wanted):
    rows = chat_rows(24)
    if wanted.objective.name == "dpo":
        return pair_rows(24)
    if name == "grpo_times":
        return [{"prompt": row["question"], "completion": "9am"} for row in rows]
    if name == "dials":
        return [{**row, "image": f"pictures/{at % 3}.png"} for at, row in enumerate(rows)]
    if name == "smollm_pretrain":
        return [{"text": row["answer"]} for row in rows]
    if name == "qwen_tools":
        asked = ({"role": "user", "content": row["question"]} for row in rows)
        return [{"messages": [each, {"role": "assistant", "tool_calls": [CALL]}], "tools": [TOOL]} for each in asked]
    return (
        [{**row, "reasoning": "Let me look."} for row in rows] if name in ("qwen_reasoning", "gpt_oss_qlora") else rows
    )


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", RECIPE_FILES)
def test_a_recipe_trains_a_step_on_a_tiny_model_of_its_architecture(pipeline, config, name):
    typed = [f"+recipe={name}", *NEEDS.get(name, [])]
    wanted = config(*typed, "data.path=mine.jsonl")
    architecture, template, _, _, is_tied = MODELS[wanted.model.name.rpartition("/")[2]]
    tokenizer = tokenizer_for(trl_template(template))
    if architecture == "gpt_oss":
        tokenizer.save_pretrained(twins(Path(), architecture, MXFP4)[0].rename("tiny"))
    elif architecture == "idefics3":
        vision_model(Path("tiny"), architecture)
        write_pictures(Path())
    elif architecture in OPTIONS:
        own = {"vocab_size": 384, "tie_word_embeddings": is_tied, **OPTIONS[architecture][1]}
        save_model("tiny", tokenizer, architecture, **own)
    else:
        tiny_model("tiny", architecture, head_dim=8, tie_word_embeddings=is_tied)
        tokenizer.save_pretrained("tiny")
    write_rows(pipeline.data, rows_for(name, wanted))
    here = "model.name=tiny", "train.max_steps=1"
    if wanted.objective.name == "grpo":
        here += "objective.max_new_tokens=8", "objective.samples=2"
    if wanted.engine.is_distributed:
        here += ("engine.nodes=1",)
        done = pipeline.command(*pipeline.overrides(*typed, *here))
        assert done.returncode == 0, done.stderr
    run = pipeline.run(*typed, *here)
    training = run.record["training"]
    assert training["engine"] == wanted.engine.name and "chunked loss" in training["fast_paths"]
    assert "packing" in training["fast_paths"] or training["static_shapes"]
    if architecture in OPTIONS:
        assert {"packing", "chunked loss", "fused layers"} <= {*training["fast_paths"]}
        adapted = load_file(run.path / "adapter/adapter_model.safetensors")
        assert any(".experts." in name for name in adapted) == (architecture in WITH_EXPERTS)
    assert run.path.name.startswith(f"{name}-") and run.record["status"] == "done" and len(run.losses) == 1
    assert yaml.safe_load((run.path / "config.yaml").read_text())["method"]["name"] == wanted.method.name
    if wanted.method.has_adapter:
        assert json.loads((run.path / "adapter/adapter_config.json").read_text())["r"] == wanted.method.rank


@pytest.mark.parametrize("name", RECIPE_FILES)
def test_a_recipe_states_the_least_memory_that_plan_finds_for_its_longest_rows(config, name):
    wanted = config(f"+recipe={name}", *NEEDS.get(name, []))
    architecture, _, sizes, vocabulary, is_tied = MODELS[wanted.model.name.rpartition("/")[2]]
    sized = dict(zip(SIZES, sizes, strict=True), vocab_size=vocabulary, tie_word_embeddings=is_tied, dtype="bfloat16")
    sized |= OPTIONS.get(architecture, [{}])[0]
    if architecture in TOWERS:
        sized = {"text_config": sized, **TOWERS[architecture], "tie_word_embeddings": is_tied, "dtype": "bfloat16"}
    whole = AutoConfig.for_model(architecture, **deepcopy(sized))
    stats = ModelStats.of_model(empty_model(name, whole, False), sized)
    about = yaml.safe_load(RECIPE_FILES[name].read_text(encoding="utf-8"))["about"]
    ranks, stated = re.fullmatch(r"(?:(\d+) × )?(\d+) GB", about["memory"]).groups("1")
    device = Device("hpu" if wanted.device.kind == "hpu" else "cuda", "bf16")
    longest = (wanted.device.max_tokens or wanted.data.max_length or 2048) * (1 + (wanted.objective.name == "dpo"))
    longest += wanted.objective.max_new_tokens or 0
    setup = Setup(
        method=wanted.method,
        training=wanted.train,
        device=device,
        settings=wanted.device,
        engine=wanted.engine,
        longest=longest,
    )
    if "on a CPU" in about["purpose"]:
        # All of a step's short rows in one pass.
        setup = replace(setup, device=Device("cpu", "fp32"), longest=1000)
    least = estimate_memory(setup, stats, [], int(ranks), None if "on a CPU" in about["purpose"] else 1).peak / 1e9
    assert int(stated) == math.ceil(least)


def test_the_list_shows_every_recipe_with_the_users_own(write, capsys):
    write("recipes/mine.yaml", "# Answers tickets. It is long.\nseed: 1")
    write("recipes/broken.yaml", "seed: [")
    assert main(["recipes"]) == 0
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines()}
    assert len(RECIPE_FILES) >= 12 and all(re.match(r"[\d ×]+ GB \w", lines[name]) for name in RECIPE_FILES)
    assert lines["mine"].startswith("? Answers tickets [") and "not valid YAML" in lines["broken"]


def test_the_schema_takes_every_recipe_and_finds_mistakes(capsys):
    assert main(["recipes", "--schema"]) == 0
    Draft7Validator.check_schema(schema := json.loads(capsys.readouterr().out))
    validator = Draft7Validator(schema)
    assert schema == recipe_schema()
    for text in [*(path.read_text(encoding="utf-8") for path in RECIPE_FILES.values()), "train.lr: 1e-4\nmethod: full"]:
        validator.validate(yaml.safe_load(text))
    mistakes = (
        "output: x",
        "train: {lr: 0}",
        "train: {learning_rate: 1}",
        "method.rank: high",
        "data: {path: [{weight: 1}]}",
    )
    for text in (*mistakes, "export: {formats: [onnx]}", "model: {trust_remote_code: true}", "defaults: [{nope: a}]"):
        assert not validator.is_valid(yaml.safe_load(text)), text


def test_the_recipes_hold_what_they_promise(config):
    qlora, persona = config("+recipe=llama_qlora"), config("+recipe=persona", "vars.user_name=Ada", "data.path=mine")
    assert (qlora.method.name, qlora.method.rank, qlora.method.double_quant) == ("qlora", 16, True)
    assert (persona.method.name, persona.method.rank) == ("lora", 8)
    for name, method in (("hpu_sft", "full"), ("hpu_osft", "osft")):
        gaudi = config(f"+recipe={name}")
        assert (gaudi.device.kind, gaudi.engine.name, gaudi.method.name) == ("hpu", "fsdp", method)


@pytest.mark.parametrize("path", sorted(CONF.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_a_preset_reaches_the_config(config, path):
    section = getattr(config(f"{path.parent.name}={path.stem}"), path.parent.name)
    # null leaves a setting unset, and its value may then follow from others.
    values = {name: value for name, value in yaml.safe_load(path.read_bytes()).items() if value is not None}
    assert values and {name: getattr(section, name) for name in values} == values
