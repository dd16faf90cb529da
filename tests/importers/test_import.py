"""`ftpipe import`: other trainers' configs become recipes that train, and no key is lost on the way."""

import json
import random
from itertools import product
from pathlib import Path

import pytest
import yaml

from ftpipe.cli.main import main
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.other_trainer_names import EQUIVALENTS
from ftpipe.importers import config_to_recipe
from ftpipe.importers.config_to_recipe import import_config, recipe_of, report_lines
from ftpipe.importers.key_report import Keys, Ledger, Verdict
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.setting_declarations import value_of
from ftpipe.training.default_rules import open_settings
from ftpipe.training.schedule import learning_rate
from tests.support import chat_rows, pair_rows, rated_rows, tiny_model, write_rows
from tests.vision import vision_model, write_pictures

AXOLOTL = {
    "base_model": "org/model",
    "adapter": "qlora",
    "load_in_4bit": True,
    "lora_r": 32,
    "lora_alpha": 16,
    "lora_target_modules": ["q_proj", "v_proj"],
    "datasets": [{"path": "org/chats", "type": "chat_template", "field_messages": "turns", "split": "train[:5%]"}],
    "val_set_size": 0.05,
    "evals_per_epoch": 4,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 8,
    "learning_rate": "2e-4",
    "optimizer": "adamw_bnb_8bit",
    "sample_packing": True,
    "flash_attention": True,
    "wandb_project": None,
    "special_tokens": {"pad_token": "<pad>"},
    "output_dir": "out",
}
LLAMA_FACTORY = {
    "model_name_or_path": "org/model",
    "stage": "sft",
    "dataset": "tickets,chats",
    "template": "qwen",
    "max_samples": 1000,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "bf16": True,
}
REGISTRY = {
    "tickets": {"file_name": "tickets.json", "columns": {"prompt": "subject", "response": "reply"}},
    "chats": {
        "hf_hub_url": "org/chats",
        "formatting": "sharegpt",
        "columns": {"messages": "turns"},
        "tags": {"role_tag": "role", "user_tag": "user"},
    },
    "photos": {"file_name": "photos.json", "formatting": "sharegpt", "columns": {"messages": "m", "images": "i"}},
    "films": {"file_name": "films.json", "formatting": "sharegpt", "columns": {"messages": "m", "videos": "v"}},
    "votes": {"file_name": "votes.json", "columns": {"prompt": "prompt", "response": "completion", "kto_tag": "up"}},
}
V1 = {
    "model": "org/model",
    "peft_config": {"name": "lora", "r": 4},
    "dist_config": {"name": "fsdp2"},
    "train_dataset": "data/pairs.yaml",
    "global_batch_size": 32,
}
TRL = {"model_name_or_path": "org/model", "dataset_name": "chats.jsonl", "use_peft": True, "learning_rate": 1e-4}
PAIRS = TRL | {"dataset_name": "pairs.jsonl"}
GRPO = TRL | {
    "dataset_name": "prompts.jsonl",
    "loss_type": "dapo",
    "num_generations": 4,
    "reward_funcs": ["mine.spaces"],
}
DISTILL = TRL | {"teacher_model_name_or_path": "org/teacher"}
AXOLOTL_ROWS = AXOLOTL | {"sample_packing": False}
AXOLOTL_GRPO = AXOLOTL_ROWS | {"rl": "grpo", "datasets": [{"path": "prompts.jsonl"}]}
PHOTOS = LLAMA_FACTORY | {"dataset": "photos", "template": "qwen3_vl"}
ALPACA = {"prompt": "{instruction}[?\n\n### Input:\n{input}?]", "answer": "output"}
ZERO = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}


@pytest.fixture
def project(workspace, monkeypatch):
    # Importing for TRL reads the data's first row, and these tests name datasets that do not exist.
    for library in ("huggingface_hub.constants", "datasets.config"):
        monkeypatch.setattr(f"{library}.HF_HUB_OFFLINE", True)
    turns = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    write_rows("chats.jsonl", [{"messages": turns}])
    write_rows("sharegpt.jsonl", [{"conversations": [{"from": "human", "value": "Hi."}]}])
    write_rows("prompts.jsonl", [{"prompt": row["question"]} for row in chat_rows(4)])
    write_rows("pairs.jsonl", pair_rows(4))
    write_rows("rated.jsonl", rated_rows(4))
    (workspace / "data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(REGISTRY))
    Path("data/pairs.yaml").write_text("orca: {path: org/pairs, converter: pair}")
    Path("zero.json").write_text(json.dumps(ZERO))
    return workspace


def imported(config, devices=None):
    Path("theirs.yaml").write_text(yaml.safe_dump(config))
    return import_config(Path("theirs.yaml"), devices)


def config_of(result, *typed):
    Path("ours.yaml").write_text(recipe_of(result), encoding="utf-8")
    return compose(HydraApp(None, None), ["+recipe=ours.yaml", *typed]).config


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ({"model_name_or_path": "org/model", "dataset_name": "chats.jsonl"}, (2e-5, 3, 8)),
        ({"model_name_or_path": "org/model", "stage": "sft"}, (5e-5, 3, 8)),
        ({"base_model": "org/model", "learning_rate": 1e-4}, (1e-4, 1, 1)),
    ],
    ids=["TRL", "LLaMA-Factory", "Axolotl"],
)
@pytest.mark.usefixtures("project")
def test_a_silent_config_gets_the_trainers_defaults_and_leaves_nothing_to_ftpipes_rules(theirs, expected):
    train = config_of(imported(theirs), "data.path=rows.jsonl").train
    assert (train.lr, train.epochs, train.batch_size) == expected
    assert not open_settings(train) and not train.is_steered_by_evaluation


@pytest.mark.parametrize(
    ("theirs", "more"),
    [
        (LLAMA_FACTORY, {"ignore_pad_token_for_loss": True, "split_special_tokens": False, "visual_inputs": False}),
        (LLAMA_FACTORY, {"create_new_adapter": True, "infer_backend": "huggingface"}),
        (LLAMA_FACTORY, {"dataset": "tickets,chats,tickets"}),
        (TRL, {"dataset_kwargs": {"skip_prepare_dataset": False}, "use_liger": True}),
        (TRL, {"accelerate_config": "single_gpu"}),
        (AXOLOTL, {"model_config": {"use_cache": False}, "chat_template": "tokenizer_default_fallback_chatml"}),
    ],
)
@pytest.mark.usefixtures("project")
def test_keys_that_change_nothing_give_the_same_recipe(theirs, more):
    result = imported(theirs | more)
    assert not result.under(Verdict.CANNOT) and result.settings == imported(theirs).settings


def keys_under(result, verdict):
    return {key for entry in result.under(verdict) for key in entry.keys}


@pytest.mark.parametrize(
    ("config", "devices", "expected"),
    [
        (AXOLOTL_ROWS, 4, {"train.batch_size": 64, "engine.name": "ddp", "method.name": "qlora", "method.rank": 32,
                           "train.lr": 2e-4, "train.optimizer": "adamw_8bit", "train.eval_every": 0.25}),
        # Each trainer's defaults are spelt out, where ours are others.
        (AXOLOTL, None, {"train.batch_tokens": 16 * 512, "engine.name": "single", "data.max_length": 512,
                         "data.overflow": "drop", "train.warmup_ratio": 0.03, "train.max_warmup_steps": 100,
                         "train.epochs": 1, "data.merge_labels": False}),
        (AXOLOTL | {"max_steps": 10_000}, None, {"train.warmup_steps": 100}),
        (AXOLOTL | {"test_datasets": [{"path": "org/more", "type": "alpaca"}, {"path": "~/b.json", "type": "alpaca"}],
                    "datasets": [{"path": "org/more", "type": "alpaca"}]}, 1,
         {"data.eval_path": [{"path": "org/more", "split": "test", "columns": ALPACA},
                             {"path": "~/b.json", "columns": ALPACA}]}),
        (AXOLOTL | {"tokens": ["<q>", " </q>"], "default_system_message": "Be brief."}, 1,
         {"model.added_tokens": ["<q>", " </q>"], "model.special_tokens": None, "data.system": None}),
        # These change nothing that is learned.
        (AXOLOTL | {"deepspeed": "deepspeed_configs/zero3_bf16_cpuoffload_params.json", "max_memory": {0: "20GiB"},
                    "checkpoint_dir": "saved", "eval_table_max_new_tokens": 128, "adapter": "lora",
                    "load_in_4bit": False},
         1, {"engine.name": "zero3", "engine.offload": "parameters"}),
        (LLAMA_FACTORY | {"deepspeed": "examples/deepspeed/ds_z2_config.json", "top_p": 0.7, "hub_token": "x"}, 1,
         {"engine.name": "zero2", "engine.offload": "none"}),
        (TRL | {"max_length": None, "benchmarks": ["aime"], "system_prompt": "Unused."}, 1,
         {"data.max_length": None, "data.overflow": "stop", "data.system": None, "train.router_loss": "model"}),
        # A run refuses these columns if the data has others.
        (TRL | {"dataset_name": "org/unreachable"}, 1, {"data.train_on": "all"}),
        (LLAMA_FACTORY, None, {"method.rank": 8, "method.alpha": 16, "train.lr": 5e-5, "train.epochs": 3,
                               "train.schedule": "linear", "train.warmup_ratio": 0, "data.eval_rows": 0}),
        (TRL, None, {"method.dropout": 0.05, "method.targets": ["q_proj", "v_proj"], "data.max_length": 1024,
                     "train.batch_size": 8, "objective.name": "sft"}),
        (V1, 8, {"method.rank": 4, "objective.name": "dpo", "engine.name": "fsdp", "train.batch_size": 32,
                 "train.schedule": "constant"}),
        (LLAMA_FACTORY | {"deepspeed": "zero.json", "finetuning_type": "full", "optim": "adamw_8bit"}, 2,
         {"engine.name": "zero3", "engine.offload": "optimizer", "train.optimizer": "adamw", "train.batch_size": 8}),
        (AXOLOTL | {"fsdp_config": {"offload_params": True}}, 2,
         {"engine.name": "fsdp", "engine.offload": "parameters", "method.name": "qlora", "train.optimizer": "adamw"}),
        (AXOLOTL | {"fsdp": ["full_shard"], "activation_offloading": True, "tiled_mlp": True}, 2,
         {"engine.name": "fsdp", "train.optimizer": "adamw_8bit", "device.offload_activations": True}),
        (AXOLOTL | {"deepspeed": "zero.json"}, 2, {"engine.name": "fsdp", "engine.offload": "parameters"}),
        # Devices that split a row count once in the batch, and those that split the experts count each.
        (AXOLOTL_ROWS | {"context_parallel_size": 2, "tensor_parallel_size": 2}, 8,
         {"engine.name": "fsdp", "train.batch_size": 32}),
        (AXOLOTL_ROWS | {"expert_parallel_size": 4}, 4, {"engine.name": "fsdp", "train.batch_size": 64}),
        (V1 | {"global_batch_size": None, "cp_size": 2}, 8, {"train.batch_size": 4}),
        (AXOLOTL | {"rl": "kto", "rl_beta": 0.5, "kto_desirable_weight": 0.2, "lora_dropout": 0.1,
                    "datasets": [{"path": "org/votes", "type": {"field_label": "up"}}]}, 1,
         {"objective.name": "kto", "objective.beta": 0.5, "objective.desirable_weight": 0.2,
          "objective.undesirable_weight": 1, "method.dropout": 0}),
        (TRL | {"dataset_name": "rated.jsonl"}, 1,
         {"objective.name": "kto", "objective.desirable_weight": 1, "train.lr": 1e-4, "train.shuffle": False}),
        (PHOTOS | {"finetuning_type": "full", "freeze_multi_modal_projector": False, "deepspeed": "zero.json"}, 2,
         {"method.vision": "projector", "data.max_pixels": 768 * 768, "engine.name": "fsdp"}),
        (PHOTOS | {"freeze_multi_modal_projector": False}, 1, {"method.vision": "frozen"}),
        (PHOTOS | {"dataset": "chats", "freeze_vision_tower": False}, 1,
         {"method.vision": "frozen", "data.max_pixels": None}),
        (AXOLOTL | {"max_steps": 200, "num_epochs": 4, "evals_per_epoch": None, "eval_steps": 0.1}, 1,
         {"train.max_steps": 200, "train.epochs": None, "train.eval_every": 20}),
        (AXOLOTL | {"val_set_size": 0, "early_stopping_patience": 3}, 1, {"train.early_stopping": None}),
        (AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 10}, 1, {"train.warmup_steps": None}),
        (AXOLOTL | {"lora_target_modules": r"model.layers.[\d]+.(mlp|self_attn).(up|q)_proj"}, 1,
         {"method.targets": ["up_proj", "q_proj"]}),
        (PAIRS | {"beta": 0.3, "output_dir": "my-dpo", "eval_strategy": "steps", "eval_steps": 5}, 1,
         {"objective.name": "dpo", "objective.beta": 0.3, "data.eval_split": "test", "train.eval_every": 5}),
        (TRL | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}, 1,
         {"train.min_lr": 1e-5}),
    ],
)  # fmt: skip
def test_a_config_becomes_a_recipe_that_means_the_same(project, config, devices, expected):
    result = imported(config, devices)

    assert report_lines(result, Verdict.CANNOT) == []
    ours = config_of(result)
    assert {key: value_of(ours, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GRPO | {"gradient_accumulation_steps": 3},
         {"train.batch_size": 12, "objective.max_new_tokens": 512, "objective.beta": 0, "engine.name": "ddp",
          "model.chat_template": "plain"}),
        (GRPO | {"beta": 0.04, "deepspeed": "zero.json", "loss_type": "dr_grpo", "mask_truncated_completions": True,
                 "reward_weights": [2], "top_p": 1.0, "use_vllm": True, "epsilon": 0.2},
         {"engine.name": "fsdp", "objective.averaging": "dr_grpo", "objective.mask_cut_off": True,
          "objective.reward_weights": [2], "objective.beta": 0.04}),
        (GRPO | {"loss_type": None, "dataset_name": "org/sums", "dataset_prompt_column": "problem",
                 "system_prompt": "Think."},
         {"data.columns": {"prompt": "problem"}, "data.system": "Think.", "model.chat_template": None}),
        (AXOLOTL_GRPO | {"rl_beta": 0.1, "vllm": {"port": 1},
                         "trl": {"reward_funcs": ["mine.spaces"], "max_completion_length": 64, "temperature": 0.7,
                                 "use_bias_correction_kl": True}},
         {"train.batch_size": 4, "objective.samples": 8, "objective.max_new_tokens": 64, "objective.beta": 0.1,
          "objective.temperature": 0.7}),
    ],
)  # fmt: skip
def test_grpo_counts_prompts_and_asks_for_the_rewards(project, config, expected):
    result = imported(config, 2)

    assert report_lines(result, Verdict.CANNOT) == []
    assert 'objective.rewards=["mine.py:spaces"]' in recipe_of(result)
    with pytest.raises(InputError, match=r"needs a value for objective\.rewards"):
        config_of(result)
    ours = config_of(result, "objective.rewards=[exact]")
    assert {key: value_of(ours, key) for key in expected} == expected


def test_datasets_are_looked_up_from_a_folder_above_the_config(project, monkeypatch):
    Path("examples").mkdir()
    mixed = LLAMA_FACTORY | {"mix_strategy": "interleave_over", "interleave_probs": "0.75,0.25"}
    Path("examples/theirs.yaml").write_text(yaml.safe_dump(mixed))
    Path("data/tickets.json").write_text("[]")
    monkeypatch.chdir("examples")

    tickets, chats = config_of(import_config(Path("theirs.yaml"))).data.path

    columns = {"prompt": "subject", "answer": "reply"}
    assert tickets == {
        "path": str(project / "data/tickets.json"),
        "split": "train[:1000]",
        "columns": columns,
        "weight": 0.75,
    }
    assert chats == {"path": "org/chats", "split": "train[:1000]", "columns": {"messages": "turns"}, "weight": 0.25}


@pytest.mark.shows("train.max_warmup_steps")
@pytest.mark.parametrize(("steps", "warmup"), [(20, 0), (50, 2), (1000, 30), (10_000, 100)])
def test_axolotls_default_warm_up_is_three_percent_and_at_most_100_steps(project, steps, warmup):
    train = config_of(imported(AXOLOTL_ROWS)).train

    rates = [learning_rate(train, step, steps) for step in range(1, steps + 1)]

    assert rates.index(train.lr) == warmup


def test_axolotls_own_template_is_read_from_its_checkout(project):
    file = Path("src/axolotl/utils/chat_templates/templates/qwen3.jinja")
    file.parent.mkdir(parents=True)
    file.touch()

    assert config_of(imported(AXOLOTL | {"chat_template": "qwen3"})).model.chat_template == str(project / file)


@pytest.mark.slow
def test_the_first_row_of_a_hub_dataset_decides_trls_format(project, pipeline, hub):
    hub.push("dataset", "org/sums", {"train.jsonl": json.dumps({"prompt": "1 + 1 =", "completion": " 2"}).encode()})
    Path("theirs.yaml").write_text(yaml.safe_dump(TRL | {"dataset_name": "org/sums"}))

    done = pipeline.command("import", "theirs.yaml", env=hub.environment, fresh=True)

    assert done.returncode == 0, done.stderr
    assert yaml.safe_load(done.stdout)["model"]["chat_template"] == "plain"


def test_a_run_keeps_a_template_that_its_recipe_spells_out(project, model_folder, capsys):
    rows = [{"subject": f"What is {n} + 1?", "reply": "odd" if n % 2 else "even"} for n in range(24)]
    Path("data/tickets.json").write_text(json.dumps(rows))
    config = LLAMA_FACTORY | {"model_name_or_path": str(model_folder), "dataset": "tickets", "val_size": 4}
    trained(config | {"add_tokens": "odd"}, capsys)
    template = yaml.safe_load(Path("ours.yaml").read_text())["model"]["chat_template"]

    assert main(["eval", "run"]) == 0
    capsys.readouterr()
    assert main(["share", "run"]) == 0

    assert yaml.safe_load(capsys.readouterr().out)["model"]["chat_template"] == template
    assert template in Path("run/adapter/chat_template.jinja").read_text()
    added = json.loads(Path("run/adapter/tokenizer.json").read_text())["added_tokens"]
    assert [each["special"] for each in added if each["content"] == "odd"] == [False]


@pytest.mark.parametrize("trainer", ["axolotl", "llama_factory", "trl_dpo"])
def test_an_imported_recipe_trains(project, model_folder, capsys, trainer):
    rows = [{"subject": f"What is {n} + 1?", "reply": str(n + 1)} for n in range(12)]
    Path("data/tickets.json").write_text(json.dumps(rows))
    pairs = [{"prompt": row["subject"], "chosen": row["reply"], "rejected": "No."} for row in rows]
    Path("pairs.json").write_text(json.dumps(pairs))
    dataset = {"path": "data/tickets.json", "type": {"field_instruction": "subject", "field_output": "reply"}}
    model, lora = str(model_folder), {"adapter": "lora", "load_in_4bit": False, "optimizer": "adamw_torch"}
    config = {
        "axolotl": AXOLOTL | lora | {"base_model": model, "datasets": [dataset], "val_set_size": 2},
        "llama_factory": LLAMA_FACTORY | {"model_name_or_path": model, "dataset": "tickets", "bf16": False},
        "trl_dpo": TRL | {"model_name_or_path": model, "dataset_name": "pairs.json", "loss_type": "sigmoid"},
    }[trainer]
    Path("theirs.yaml").write_text(yaml.safe_dump(config | {"max_steps": 2}))

    assert main(["import", "theirs.yaml"]) == 0
    Path("ours.yaml").write_text(capsys.readouterr().out, encoding="utf-8")

    assert main(["+recipe=ours.yaml", "output=run"]) == 0
    assert Path("run/adapter/adapter_model.safetensors").is_file()


def trained(config, capsys, *typed, status=0):
    """Import and run a config, and return its last step's metrics."""
    Path("theirs.yaml").write_text(yaml.safe_dump(config | {"max_steps": 2, "bf16": False}))
    assert main(["import", "theirs.yaml"]) == status
    Path("ours.yaml").write_text(capsys.readouterr().out, encoding="utf-8")
    assert main(["+recipe=ours.yaml", "output=run", *typed]) == 0
    steps = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return [each for each in steps if "loss" in each][-1]


def test_predict_needs_no_column_that_the_config_made_optional(project, model_folder, capsys):
    write_rows("rows.jsonl", chat_rows(8))
    write_rows("new.jsonl", [{"question": "What is item 9?"}])
    dataset = {"path": "rows.jsonl", "type": {"field_instruction": "question", "field_output": "answer"}}
    trained({"base_model": str(model_folder), "learning_rate": 1e-4, "datasets": [dataset]}, capsys)

    assert main(["predict", "run", "data.path=new.jsonl", "--out", "answers.jsonl"]) == 0

    assert "prediction" in json.loads(Path("answers.jsonl").read_text())


def test_an_imported_grpo_recipe_trains_on_the_users_reward(project, model_folder, capsys):
    Path("mine.py").write_text("def spaces(completions, **_):\n    return [each.count(' ') for each in completions]\n")
    config = GRPO | {"model_name_or_path": str(model_folder)}

    last = trained(config | {"max_completion_length": 3}, capsys, 'objective.rewards=["mine.py:spaces"]')

    assert "rewards/spaces" in last
    assert last["completion_length"] <= 3


def test_an_imported_kto_recipe_trains(project, model_folder, capsys):
    rows = [{"up": row.pop("label"), **row} for row in rated_rows(8)]
    Path("data/votes.json").write_text(json.dumps(rows))
    config = LLAMA_FACTORY | {"model_name_or_path": str(model_folder), "stage": "kto", "dataset": "votes"}

    last = trained(config | {"kto_chosen_weight": 4, "kto_rejected_weight": 4}, capsys)

    # Near the reference, each row costs half of its weight.
    assert last["loss"] == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("own", [{"max_completion_length": 3}, {"lmbda": 0, "beta": 0}], ids=["on-policy", "gkd"])
def test_a_distillation_is_refused_for_its_loss_and_the_printed_recipe_trains(project, model_folder, capsys, own):
    turns = [
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": "A stone."}]
        for row in chat_rows(8)
    ]
    write_rows(Path("rows.jsonl"), [{"messages": each} if "lmbda" in own else {"prompt": each[:1]} for each in turns])
    tiny_model(Path("teacher"), num_hidden_layers=1, initializer_range=0.3)
    models = {"model_name_or_path": str(model_folder), "teacher_model_name_or_path": "teacher"}

    last = trained(TRL | models | own | {"dataset_name": "rows.jsonl"}, capsys, status=2)

    assert 0 < last["top_k_mass"] <= 1


def test_an_imported_recipe_trains_on_images(project, capsys):
    write_pictures(Path("media"), 4)
    turns = [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "A garden."}]
    Path("data/photos.json").write_text(json.dumps([{"m": turns, "i": [f"pictures/{n}.png"]} for n in range(4)]))
    model = vision_model(project / "seeing", "qwen3_vl")

    trained(PHOTOS | {"model_name_or_path": str(model), "image_max_pixels": 512, "media_dir": "media"}, capsys)

    assert json.loads(Path("run/run.json").read_text())["data"]["images"] == 4
    assert json.loads(Path("run/adapter/preprocessor_config.json").read_text())["max_pixels"] == 512


def test_all_that_cannot_be_done_is_told_at_once(project, capsys):
    config = AXOLOTL | {"rl": "ebft", "neftune_noise_alpha": 5, "lora_r": "many", "lora_alpha": -1, "made_up": False}
    Path("theirs.yaml").write_text(yaml.safe_dump(config))

    assert main(["import", "theirs.yaml"]) == 2

    recipe, report = capsys.readouterr()
    assert all(verdict.value in report for verdict in Verdict)
    for key in ("rl", "neftune_noise_alpha", "lora_r", "lora_alpha", "made_up"):
        assert f"  {key}" in report.partition("Cannot be done")[2]
        assert f"#   {key}" in recipe
    # It would otherwise train with another objective.
    Path("ours.yaml").write_text(recipe, encoding="utf-8")
    with pytest.raises(InputError, match=r"objective\.name"):
        compose(HydraApp(None, None), ["+recipe=ours.yaml"])


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (LLAMA_FACTORY | {"dataset": "films"}, "dataset_info.films.columns.videos"),
        (LLAMA_FACTORY | {"dataset": "votes"}, "dataset_info.votes.columns.kto_tag"),
        (LLAMA_FACTORY | {"dataset": "votes", "stage": "kto", "pref_ftx": 0.1}, "pref_ftx"),
        (LLAMA_FACTORY | {"stage": "ppo"}, "stage"),
        (LLAMA_FACTORY | {"pipeline_model_parallel_size": 2}, "pipeline_model_parallel_size"),
        (PHOTOS | {"template": "mllama"}, "template"),
        (PHOTOS | {"freeze_language_model": True}, "freeze_language_model"),
        (PHOTOS | {"template": "gemma3"}, "template"),
        (PHOTOS | {"freeze_vision_tower": False}, "freeze_vision_tower"),
        (LLAMA_FACTORY | {"template": "alpaca"}, "template"),
        (LLAMA_FACTORY | {"template": "qwen3", "mask_history": True}, "template"),
        (LLAMA_FACTORY | {"mix_strategy": "interleave_under"}, "mix_strategy"),
        (LLAMA_FACTORY | {"stage": "pt", "packing": True}, "packing"),
        (AXOLOTL | {"processor_type": "AutoProcessor"}, "processor_type"),
        (AXOLOTL | {"chat_template": "qwen3"}, "chat_template"),
        (AXOLOTL | {"rl": "orpo"}, "rl"),
        (AXOLOTL | {"train_on_eos": "last"}, "train_on_eos"),
        (AXOLOTL | {"dataset_exact_deduplication": True}, "dataset_exact_deduplication"),
        (AXOLOTL | {"tokenizer_use_mistral_common": True}, "tokenizer_use_mistral_common"),
        (AXOLOTL | {"deepspeed": {"scheduler": {"type": "WarmupLR"}}}, "deepspeed.scheduler"),
        (AXOLOTL | {"datasets": [{"path": "a/b", "type": "alpaca"}, *AXOLOTL["datasets"]]}, "datasets"),
        (
            AXOLOTL | {"datasets": [{"path": "a/b", "type": {"format": "Count. {instruction}"}}]},
            "datasets[0].type.format",
        ),
        (AXOLOTL | {"datasets": [{"path": "a/b", "type": {"format": "{{x}} {input}"}}]}, "datasets[0].type.format"),
        (AXOLOTL_GRPO | {"trl": {"beta": 0.1, "use_bias_correction_kl": False}}, "trl.use_bias_correction_kl"),
        # The file does not say whether it is for DPO or ORPO, nor whether for GRPO or RLOO.
        (PAIRS | {"beta": 0.1}, "beta"),
        (GRPO | {"loss_type": None}, "num_generations"),
        (PAIRS | {"loss_type": "sigmoid", "dataset_name": "org/unreachable"}, "dataset_name"),
        (TRL | {"dataset_name": "sharegpt.jsonl"}, "dataset_name"),
        (TRL | {"model_name_or_path": "org/Big-30B-A3B", "lora_target_modules": "all-linear"}, "lora_target_modules"),
        (TRL | {"model_name_or_path": "org/GLM-5", "assistant_only_loss": True}, "assistant_only_loss"),
        (TRL | {"packing": True, "packing_strategy": "wrapped"}, "packing_strategy"),
        (TRL | {"truncation_mode": "keep_end"}, "truncation_mode"),
        (TRL | {"accelerate_config": "gone.yaml"}, "accelerate_config"),
        (DISTILL, "teacher_model_name_or_path"),
        (AXOLOTL | {"kd_trainer": True}, "kd_trainer"),
        (AXOLOTL | {"expert_parallel_size": 2, "expert_parallel_token_capacity": 8}, "expert_parallel_token_capacity"),
        (AXOLOTL_GRPO | {"trl": {"reward_funcs": ["org/reward-model"]}}, "trl.reward_funcs"),
        (AXOLOTL_GRPO | {"trl": {"scale_rewards": False}}, "trl.scale_rewards"),
        (LLAMA_FACTORY | {"dataset": "ticket"}, "dataset"),
        (LLAMA_FACTORY | {"dataset_dir": "elsewhere"}, "dataset_dir"),
        (LLAMA_FACTORY | {"deepspeed": "missing.json"}, "deepspeed"),
        (AXOLOTL | {"datasets": [{"path": "org/rows", "type": "my_module.load"}]}, "datasets[0].type"),
        (AXOLOTL | {"datasets": [{"path": "org/rows", "roles": {"user": ["client"]}}]}, "datasets[0].roles.user"),
        (AXOLOTL | {"lora_target_modules": r".*\.layers\.(3|7)\.self_attn\.q_proj"}, "lora_target_modules"),
        (AXOLOTL | {"lora_target_linear": True, "lora_target_modules": ["lm_head"]}, "lora_target_modules"),
        (AXOLOTL | {"plugins": ["mine.Plugin"]}, "plugins"),
        (GRPO | {"num_generations": 3}, "num_generations"),
        (GRPO | {"num_iterations": 2}, "num_iterations"),
        (GRPO | {"steps_per_generation": 4}, "steps_per_generation"),
        (GRPO | {"top_p": 0.9}, "top_p"),
        (GRPO | {"loss_type": "sapo"}, "loss_type"),
        (GRPO | {"reward_weights": [1, 2]}, "reward_weights"),
        (GRPO | {"reward_model_name_or_path": "org/judge"}, "reward_model_name_or_path"),
        (DISTILL | {"lmbda": 0.5}, "lmbda"),
        (DISTILL | {"beta": 0}, "beta"),
        (DISTILL | {"lmbda": 0, "beta": 0, "seq_kd": True}, "seq_kd"),
    ],
)
def test_what_would_train_something_else_is_refused(project, config, key):
    assert key in keys_under(imported(config), Verdict.CANNOT)


@pytest.mark.slow
def test_no_key_is_lost_and_no_value_gives_a_traceback(project):
    source = "".join(path.read_text() for path in Path(__file__).parents[2].glob("ftpipe/importers/*.py"))
    names = sorted({word for word in source.replace('"', " ").split() if word.isidentifier() and word.islower()})
    values = [None, True, False, 0, -1, 0.5, 3, 1e300, "", "no", "a\nb: 1", "${x}", "\0", [], ["a"], [{}], {"a": [1]}]
    values += [{"name": 1, "path": [2], "type": 3}, [[1]], float("nan"), "lora", "epoch", "x" * 5000]
    generator = random.Random(0)
    for _ in range(120):
        base = generator.choice([AXOLOTL, LLAMA_FACTORY, V1, TRL, GRPO, DISTILL, PAIRS, PHOTOS])
        changed = generator.sample(names, 60) + generator.sample(list(base)[1:], 2)
        config = {
            key: generator.choice(values) for key in changed if key not in ("base_model", "model_name_or_path", "model")
        }
        config = base | config

        result = imported(config)

        listed = {key.partition(".")[0].partition("[")[0] for entry in result.entries for key in entry.keys}
        assert listed >= set(config)
        assert set(yaml.safe_load(recipe_of(result))) <= {
            "model",
            "method",
            "device",
            "data",
            "objective",
            "engine",
            "train",
            "seed",
        }


def test_nothing_in_the_file_is_run_or_interpolated(project, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    text = "${oc.env:SECRET}"
    dataset = {"path": "org/rows", "type": {"system_prompt": text}}
    result = imported(AXOLOTL | {"datasets": [dataset], "trust_remote_code": True, "x\u2028cache: /tmp": None})

    ours = config_of(result)
    assert (ours.data.system, ours.model.trust_remote_code, ours.output) == (text, False, None)
    assert {"trust_remote_code", "output_dir"} <= keys_under(result, Verdict.DIFFERS)
    Path("theirs.yaml").write_text("base_model: !!python/object/apply:os.mkdir [made]")
    with pytest.raises(InputError, match="line 1 is not plain YAML"):
        import_config(Path("theirs.yaml"))
    assert not Path("made").exists()


def test_a_file_as_users_save_it_gives_the_same_recipe(project):
    clean, text = imported(AXOLOTL).settings, yaml.safe_dump(AXOLOTL)
    saved = {
        "bom.yaml": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.yml": text.encode("utf-16"),
        "tabs.json": json.dumps(AXOLOTL, indent="\t").encode("utf-8-sig"),
        "anchor.yaml": text.replace("lora_r: 32", "lora_r: *r").encode().join([b"lora_r: &r 32\n", b""]),
    }
    for name, content in saved.items():
        Path(name).write_bytes(content)
        assert import_config(Path(name)).settings == clean, name
    assert "lora_r: It is set twice. The last value counts." in report_lines(
        import_config(Path("anchor.yaml")), Verdict.DIFFERS
    )


BOMB = "base_model: m\na0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no mapping"),
        ("base_model: [", "line 1 is not plain YAML"),
        ("compute_environment: LOCAL_MACHINE", "Import the training config itself"),
        ("train: {lr: 1}", "Axolotl's configs have base_model"),
        ("base_model: &a [*a]", "too many or too deeply nested"),
        (BOMB, "too many or too deeply nested"),
        ("base_model: " + "[" * 50_000, "nested over 30"),
        ("#" * (2 << 20), "over 1 MB"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_config_is_refused(workspace, capsys, content, message):
    Path("theirs.yaml").write_text(content)

    assert main(["import", "theirs.yaml"]) == 2

    recipe, report = capsys.readouterr()
    assert message in report
    assert not recipe


@pytest.mark.parametrize(
    ("column", "trainer", "bases", "nested_only"),
    [
        (
            "axolotl",
            "Axolotl",
            [AXOLOTL | {"rl": name} for name in ("dpo", "simpo")] + [{"base_model": "org/model"}],
            "field_messages reward_funcs num_generations max_completion_length mask_truncated_completions use_vllm",
        ),
        ("llama_factory", "LLaMA-Factory", [LLAMA_FACTORY], "cp_size ep_size"),
        (
            "trl",
            "TRL",
            [TRL, TRL | {"loss_type": "simpo"}, PAIRS | {"loss_type": "sigmoid"}, GRPO, DISTILL],
            "r target_modules",
        ),
    ],
)
def test_the_importers_know_each_name_in_the_table_of_other_trainers(project, column, trainer, bases, nested_only):
    translate, names = config_to_recipe._TRAINERS[trainer]

    def is_known(name, base, value):
        ledger = Ledger(Path("theirs.yaml"), trainer, names)
        translate(Keys({name: value} | base, ledger), None)
        return not any(name in entry.keys and "does not know it" in entry.reason for entry in ledger.entries)

    listed = {name for rows in EQUIVALENTS.values() for row in rows for name in getattr(row, column).split()}
    known = {name for name, base, value in product(listed, bases, (True, 2)) if is_known(name, base, value)}
    assert listed - known == set(nested_only.split())
