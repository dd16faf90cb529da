"""Configs of Axolotl, LLaMA-Factory and TRL on tiny models, and the recording of what the first two train with them.

python -m tests.importers.peer_cases axolotl ITS_VENV/bin/python

That writes the peer's file in `recorded/`. FTPIPE_PEER_TOKENIZER names a model whose tokenizer to use instead.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support import chat_rows, tiny_model, tiny_tokenizer, write_rows

RECORDED = Path(__file__).parent / "recorded"
_LLAMA_3 = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
_GEMMA = ["<start_of_turn>", "<end_of_turn>"]
_TOOL = {"name": "find", "description": "Find an item.", "parameters": {"type": "object", "properties": {}}}
# It labels the role's name too.
_MARKED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ 'assistant: ' + m.content + eos_token }}"
    "{% endgeneration %}{% else %}{{ m.role + ': ' + m.content + eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.01}


def _files(path, kind, **more):
    return {"datasets": [{"path": f"{path}.jsonl", "type": kind, **more}]}


_LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
_NO_KERNELS = {"lora_mlp_kernel": False, "lora_qkv_kernel": False, "lora_o_kernel": False}
_FIELDS = {"field_instruction": "instruction", "field_output": "output"}
_SHAREGPT = {"field_messages": "conversations", "message_property_mappings": {"role": "from", "content": "value"}}
_AXOLOTL = {"base_model": "chat", "learning_rate": 1e-3, "micro_batch_size": 2, "gradient_accumulation_steps": 2,
            "bf16": False, **_LORA, **_NO_KERNELS}  # fmt: skip
AXOLOTL = {
    "alpaca": _files("alpaca", "alpaca") | {"base_model": "base", "warmup_ratio": 0.25, "num_epochs": 2},
    "alpaca_whole_batch": _files("alpaca", "alpaca") | {
        "adapter": None, "micro_batch_size": 12, "gradient_accumulation_steps": 1, "num_epochs": 5, "warmup_steps": 1,
        "weight_decay": 0.1, "adam_beta2": 0.95, "cosine_min_lr_ratio": 0.1},
    "alpaca_inputs_dropped": _files("alpaca", "alpaca") | {"train_on_inputs": True, "sequence_len": 160},
    "alpaca_chat_style": _files("alpaca", "alpaca:chat") | {"special_tokens": {"eos_token": "<|endoftext|>"}},
    "mapped": _files("systems", _FIELDS) | {"base_model": "base"},
    "format": _files("alpaca", _FIELDS | {
        "format": "[INST] {instruction}\n{input} [/INST]", "no_input_format": "[INST] {instruction} [/INST]",
        "system_prompt": "Be brief.", "system_format": "<<{system}>>\n"}) | {"lr_scheduler": "linear"},
    "chat": _files("chats", "chat_template") | {"num_epochs": 12},
    "chat_system_and_tools": _files("tools", "chat_template", field_messages="turns") | {
        "base_model": "qwen3", "sequence_len": 1024},
    "chat_unshown_tools": _files("tools", "chat_template", field_messages="turns"),
    "chat_inputs": _files("chats", "chat_template") | {"train_on_inputs": True},
    "chat_truncated": _files("chats", "chat_template") | {"sequence_len": 80, "excess_length_strategy": "truncate"},
    "chatml_tokens": _files("sharegpt", "chat_template", **_SHAREGPT) | {
        "chat_template": "chatml", "default_system_message": "Be brief.", "tokens": ["<yes>", " is"], "adapter": None},
    "llama3_other_eos": _files("chats", "chat_template") | {"base_model": "base", "chat_template": "llama3"},
    "llama3_end_token": _files("chats", "chat_template") | {
        "base_model": "base", "chat_template": "llama3", "eot_tokens": ["<|eot_id|>"]},
    "jinja": _files("chats", "chat_template") | {"chat_template": "jinja", "chat_template_jinja": (
        "{% for m in messages %}{{ m.role + ':\n' + m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}")},
    "completion": _files("texts", "completion", field="body") | {"base_model": "base", "sequence_len": 32},
    "packing": _files("many", "alpaca") | {"sample_packing": True, "sequence_len": 1024, "max_steps": 4},
    "dpo": _files("pairs", "chat_template.default", field_messages="prompt") | {"rl": "dpo"},
    "dpo_llama3": _files("pairs", "chat_template.default", field_messages="prompt") | {
        "rl": "dpo", "base_model": "base", "chat_template": "llama3"},
    "kto_format": _files("rated", {"field_prompt": "prompt", "prompt_format": "Q: {prompt}\nA:"}) | {
        "rl": "kto", "remove_unused_columns": False},
    "dpo_format": _files("plain_pairs", {"field_prompt": "prompt", "prompt_format": "Q: {prompt}\nA: "}) | {
        "rl": "dpo", "base_model": "base"},
    "experts": _files("alpaca", "alpaca") | {"base_model": "experts"},
    "experts_named": _files("alpaca", "alpaca") | {
        "base_model": "experts", "lora_target_linear": False, "lora_target_modules": ["q_proj"],
        "lora_target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
}  # fmt: skip

_REGISTRY = {
    "alpaca": {},
    "many": {},
    "systems": {"columns": {"prompt": "instruction", "query": "input", "response": "output", "system": "system"}},
    "histories": {
        "file_name": "systems.jsonl",
        "columns": {"prompt": "input", "query": "instruction", "response": "output", "history": "history"},
    },
    "no_query": {"file_name": "alpaca.jsonl", "columns": {"prompt": "instruction", "response": "output"}},
    "sharegpt": {"formatting": "sharegpt"},
    "thoughts": {"formatting": "sharegpt"},
    "texts": {"columns": {"prompt": "body"}},
    "plain_pairs": {"ranking": True, "columns": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}},
    "rated": {"columns": {"prompt": "prompt", "response": "completion", "kto_tag": "label"}},
}
_LLAMA_FACTORY = {"model_name_or_path": "chat", "stage": "sft", "dataset_dir": ".", "dataset": "alpaca",
                  "template": "chatml", "per_device_train_batch_size": 4}  # fmt: skip
LLAMA_FACTORY = {
    "defaults": {"template": None},
    "whole_batch": {"finetuning_type": "full", "per_device_train_batch_size": 12, "num_train_epochs": 5,
                    "learning_rate": 1e-3, "warmup_ratio": 0.3, "lr_scheduler_type": "cosine", "weight_decay": 0.1},
    "qwen": {"template": "qwen", "dataset": "systems,no_query", "max_samples": 8, "lora_target": "q_proj,v_proj"},
    "llama3": {"model_name_or_path": "base", "template": "llama3", "dataset": "sharegpt",
               "default_system": "Be brief."},
    "gemma": {"model_name_or_path": "base", "template": "gemma", "dataset": "sharegpt"},
    "history": {"template": "smollm2", "dataset": "histories"},
    "long": {"dataset": "sharegpt", "cutoff_len": 48},
    "prompts_too": {"dataset": "sharegpt", "train_on_prompt": True, "cutoff_len": 64},
    "last_only": {"dataset": "sharegpt", "mask_history": True},
    "thinking": {"model_name_or_path": "qwen3", "template": "qwen3", "dataset": "thoughts"},
    "not_thinking": {"model_name_or_path": "qwen3", "template": "qwen3", "dataset": "thoughts",
                     "enable_thinking": False},
    "own_thinking": {"model_name_or_path": "qwen3", "template": None, "dataset": "sharegpt"},
    # LLaMA-Factory pads new embeddings to a multiple of 64 rows.
    "tokens": {"dataset": "sharegpt", "add_tokens": "<yes>",
               "add_special_tokens": ",".join(["<no>", *(f"<{number}>" for number in range(62))])},
    "packing": {"dataset": "many", "packing": True, "cutoff_len": 512, "max_steps": 2, "warmup_steps": 1},
    "pretraining": {"stage": "pt", "dataset": "texts", "packing": False, "cutoff_len": 32},
    "dpo_long": {"stage": "dpo", "dataset": "plain_pairs", "cutoff_len": 40},
    "orpo_whole_batch": {"stage": "dpo", "pref_loss": "orpo", "dataset": "plain_pairs", "finetuning_type": "full",
                         "per_device_train_batch_size": 12, "learning_rate": 1e-3},
    "kto": {"stage": "kto", "dataset": "rated"},
    "experts": {"model_name_or_path": "experts"},
}  # fmt: skip


def _rows_of(name):
    return {"datasets": [{"path": f"folders/{name}"}]}


_TRL = {"model_name_or_path": "chat", "bf16": False, "per_device_train_batch_size": 4, "num_train_epochs": 1}
# A name begins with that of TRL's script.
TRL = {
    "sft_messages": _rows_of("chats") | {"num_train_epochs": 3, "warmup_steps": 0.3},
    "sft_whole_batch": _rows_of("chats") | {
        "per_device_train_batch_size": 12, "num_train_epochs": 5, "learning_rate": 1e-3, "warmup_steps": 2,
        "lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
    "sft_truncated": _rows_of("chats") | {"max_length": 40},
    "sft_assistant": _rows_of("chats") | {"assistant_only_loss": True, "use_peft": True},
    "sft_assistant_thinking": _rows_of("chats") | {"assistant_only_loss": True, "model_name_or_path": "qwen3"},
    "sft_assistant_marked": _rows_of("chats") | {"assistant_only_loss": True, "chat_template_path": "marked.jinja"},
    "sft_messages_thinking": _rows_of("chats") | {"model_name_or_path": "qwen3"},
    "sft_text_field": _rows_of("texts") | {
        "dataset_text_field": "body", "max_length": 32, "model_name_or_path": "base"},
    "sft_text_beside_alpaca": {"dataset_name": "folders/alpaca", "eos_token": "<|endoftext|>"},
    "sft_plain_completion": _rows_of("completions") | {"model_name_or_path": "base"},
    "sft_plain_all": _rows_of("completions") | {"completion_only_loss": False},
    "sft_chat_completion": _rows_of("chat_completions") | {"max_length": 90},
    "sft_packing": _rows_of("many_chats") | {"packing": True, "max_length": 512, "max_steps": 3},
    "sft_experts": _rows_of("chats") | {
        "model_name_or_path": "experts", "use_peft": True, "lora_target_modules": ["q_proj"], "lora_dropout": 0,
        "lora_target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    "dpo_whole_batch": _rows_of("pairs") | {
        "loss_type": "sigmoid", "per_device_train_batch_size": 12, "num_train_epochs": 4, "learning_rate": 1e-4},
    "dpo_plain": _rows_of("plain_pairs") | {"beta": 0.2, "model_name_or_path": "base"},
    "dpo_merging": _rows_of("merging_pairs") | {"beta": 0.2, "model_name_or_path": "base"},
    "sft_data_files": {"datasets": [{"path": "json", "data_files": "completions.jsonl"}]},
    "kto_plain": _rows_of("rated") | {"beta": 0.2},
}  # fmt: skip

CASES = {
    peer: {
        name: {key: value for key, value in (base | own).items() if value is not None} for name, own in cases.items()
    }
    for peer, base, cases in (
        ("axolotl", _AXOLOTL, AXOLOTL),
        ("llama_factory", _LLAMA_FACTORY, LLAMA_FACTORY),
        ("trl", _TRL, TRL),
    )
}


def _tokenizer(template, more_tokens=()):
    import trl
    from transformers import AutoTokenizer

    real = os.environ.get("FTPIPE_PEER_TOKENIZER")
    tokenizer = AutoTokenizer.from_pretrained(real) if real else tiny_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *more_tokens], special_tokens=True)
    tokenizer.eos_token, tokenizer.pad_token = "<|im_end|>", "<|endoftext|>"
    tokenizer.chat_template = template and (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    return tokenizer


def _write_models(folder):
    from tokenizers import Regex
    from tokenizers.pre_tokenizers import Sequence, Split
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast

    base, thinking = _tokenizer(None, ["<s>", "</s>", *_LLAMA_3, *_GEMMA]), _tokenizer("qwen3")
    base.bos_token, base.eos_token = "<s>", "</s>"
    base.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", base.bos_token_id)])
    thinking.add_tokens(["<think>", "</think>"])
    # As in Qwen's tokenizers, line breaks stay together whatever follows them.
    steps = [Split(Regex(r"\n+"), "isolated"), thinking.backend_tokenizer.pre_tokenizer]
    thinking = PreTrainedTokenizerFast(
        tokenizer_object=thinking.backend_tokenizer, chat_template=thinking.chat_template, **thinking.special_tokens_map
    )
    thinking.backend_tokenizer.pre_tokenizer = Sequence(steps)
    models = {"chat": _tokenizer("smollm2"), "base": base, "qwen3": thinking, "experts": _tokenizer("smollm2")}
    for name, tokenizer in models.items():
        sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        sizes |= {"architecture": "qwen3_moe", **_EXPERTS} if name == "experts" else {}
        tokenizer.save_pretrained(tiny_model(folder / name, **sizes))


def _turns(at, row, *, thinks=False):
    """Return a conversation of one or two exchanges, of which every third has a system prompt."""
    answer = f"<think>\nIt is item {at}.\n</think>\n\n{row['answer']}" if thinks and at % 2 else row["answer"]
    turns = [("system", "Name the item.")] * (at % 3 == 0) + [("user", row["question"]), ("assistant", answer)]
    turns += [("user", "Is it a stone?"), ("assistant", "<yes> It is. <no>")] * (at % 4 > 1)
    return [{"role": role, "content": text} for role, text in turns]


def _sharegpt(turns):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return {"conversations": [{"from": names[each["role"]], "value": each["content"]} for each in turns]}


def _rows(at, row):
    question, answer, turns = row["question"], row["answer"], _turns(at, row)
    alpaca = {"instruction": question, "input": ["", "river stone", "[1, 2]"][at % 3], "output": answer}
    plain = {"prompt": question + ["", " ", "\n"][at % 3], "completion": " " * (at % 2) + answer}
    tools = [{"type": "function", "function": _TOOL}]
    return {
        "alpaca": alpaca | {"text": f"### {question}\n### {answer}"},
        "systems": alpaca | {"system": "Name the item." * (at % 2), "history": [["Hi.", "Hello."]] * (at % 3)},
        "chats": {"messages": turns},
        "tools": {"turns": _turns(1, row), "system": "Name the item.", "tools": tools},
        "sharegpt": _sharegpt(turns),
        "thoughts": _sharegpt(_turns(at, row, thinks=True)),
        "texts": {"body": f"{question} {answer}\n" * (1 + at % 3)},
        "completions": plain,
        "chat_completions": {"prompt": turns[:-1], "completion": turns[-1:]},
        "pairs": {"prompt": turns[:-1], "chosen": turns[-1:], "rejected": [{"role": "assistant", "content": "No."}]},
        "plain_pairs": {"prompt": question, "chosen": answer, "rejected": "No idea."},
        "merging_pairs": {"prompt": f"{question} Say th", "chosen": f"e {answer}", "rejected": "? No idea."},
        "rated": {"prompt": question, "completion": answer, "label": at % 3 > 0},
    }


def write_project(folder, peer):
    """Write the models, the rows and the peer's configs into a folder."""
    _write_models(folder)
    every = [_rows(at, row) for at, row in enumerate(chat_rows(12))]
    tables = {name: [each[name] for each in every] for name in every[0]}
    tables |= {"many": tables["alpaca"] * 10, "many_chats": tables["chats"] * 10}
    for name, rows in tables.items():
        write_rows(folder / f"{name}.jsonl", rows)
        write_rows(folder / "folders" / name / "train.jsonl", rows)
    (folder / "marked.jinja").write_text(_MARKED)
    registry = {name: {"file_name": f"{name}.jsonl"} | entry for name, entry in _REGISTRY.items()}
    (folder / "dataset_info.json").write_text(json.dumps(registry))
    for name, config in CASES[peer].items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))


def record(peer, python):
    quiet = dict.fromkeys(("AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1")
    with tempfile.TemporaryDirectory() as name:
        write_project(folder := Path(name), peer)
        command = [Path(python).absolute(), Path(__file__).with_name("observe_peer.py").absolute(), peer, *CASES[peer]]
        subprocess.run(command, cwd=folder, env=os.environ | quiet, check=True)
        lines = [f'"{case}": {(folder / f"{case}.json").read_text()}' for case in CASES[peer]]
    RECORDED.mkdir(exist_ok=True)
    (RECORDED / f"{peer}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(*sys.argv[1:])
