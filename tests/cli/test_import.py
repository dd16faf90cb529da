"""`ftpipe import`: other trainers' configs become recipes that train, and no key is lost on the way."""

import json
import random
from pathlib import Path

import pytest
import yaml

from ftpipe.cli.main import main
from ftpipe.commands.importing import import_config
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.importing.ledger import Verdict
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.settings import value_of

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
}
V1 = {
    "model": "org/model",
    "peft_config": {"name": "lora", "r": 4},
    "dist_config": {"name": "fsdp2"},
    "train_dataset": "data/pairs.yaml",
    "global_batch_size": 32,
}
TRL = {"model_name_or_path": "org/model", "dataset_name": "org/chats", "use_peft": True, "learning_rate": 1e-4}
ZERO = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}


@pytest.fixture
def project(workspace):
    (workspace / "data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(REGISTRY))
    Path("data/pairs.yaml").write_text("orca: {path: org/pairs, converter: pair}")
    Path("zero.json").write_text(json.dumps(ZERO))
    return workspace


def imported(config, devices=None):
    Path("theirs.yaml").write_text(yaml.safe_dump(config))
    return import_config(Path("theirs.yaml"), devices)


def config_of(result):
    Path("ours.yaml").write_text(result.recipe(), encoding="utf-8")
    return compose(HydraApp(None, None), ["+recipe=ours.yaml"]).config


def keys_under(result, verdict):
    return {key for entry in result.ledger.under(verdict) for key in entry.keys}


@pytest.mark.parametrize(
    ("config", "devices", "expected"),
    [
        (AXOLOTL, 4, {"train.batch_size": 64, "engine.name": "ddp", "method.name": "qlora", "method.rank": 32,
                      "train.lr": 2e-4, "train.optimizer": "adamw_8bit", "train.eval_every": 0.25,
                      "data.path": [{"path": "org/chats", "split": "train[:5%]", "columns": {"messages": "turns"}}]}),
        # Each trainer's defaults are spelt out, where ours are others.
        (AXOLOTL, None, {"train.batch_size": 16, "engine.name": "single", "data.max_length": 512,
                         "data.overflow": "drop", "train.warmup_ratio": 0.03, "train.epochs": 1}),
        (LLAMA_FACTORY, None, {"method.rank": 8, "method.alpha": 16, "train.lr": 5e-5, "train.epochs": 3,
                               "train.schedule": "linear", "train.warmup_ratio": 0, "data.eval_rows": 0}),
        (TRL, None, {"method.dropout": 0.05, "method.targets": ["q_proj", "v_proj"], "data.max_length": 1024,
                     "train.batch_size": 8, "objective.name": "sft"}),
        (V1, 8, {"method.rank": 4, "objective.name": "dpo", "engine.name": "fsdp", "train.batch_size": 32,
                 "train.schedule": "constant", "data.path": "org/pairs"}),
        (LLAMA_FACTORY | {"deepspeed": "zero.json", "finetuning_type": "full", "optim": "adamw_8bit"}, 2,
         {"engine.name": "zero3", "engine.offload": "optimizer", "train.optimizer": "adamw", "train.batch_size": 8}),
        (AXOLOTL | {"fsdp_config": {"offload_params": True}}, 2, {"engine.name": "ddp", "engine.offload": "none"}),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2}, 1, {"objective.loss": "orpo", "objective.beta": 0.2}),
        (AXOLOTL | {"max_steps": 200, "num_epochs": 4, "evals_per_epoch": None, "eval_steps": 0.1}, 1,
         {"train.max_steps": 200, "train.epochs": None, "train.eval_every": 20}),
        (AXOLOTL | {"val_set_size": 0, "early_stopping_patience": 3}, 1, {"train.early_stopping": None}),
        (AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 10}, 1, {"train.warmup_steps": None}),
        (AXOLOTL | {"lora_target_modules": r"model.layers.[\d]+.(mlp|self_attn).(up|q)_proj"}, 1,
         {"method.targets": ["up_proj", "q_proj"]}),
        (TRL | {"beta": 0.3, "eval_strategy": "steps", "eval_steps": 5}, 1,
         {"objective.name": "dpo", "objective.beta": 0.3, "data.eval_split": "test", "train.eval_every": 5}),
        (TRL | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}, 1,
         {"train.min_lr": 1e-5}),
    ],
)  # fmt: skip
def test_a_config_becomes_a_recipe_that_means_the_same(project, config, devices, expected):
    result = imported(config, devices)

    assert result.lines(Verdict.CANNOT) == []
    ours = config_of(result)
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


def test_all_that_cannot_be_done_is_told_at_once(project, capsys):
    config = AXOLOTL | {"rl": "kto", "neftune_noise_alpha": 5, "lora_r": "many", "lora_alpha": -1, "made_up": False}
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
        (LLAMA_FACTORY | {"dataset": "photos"}, "dataset_info.photos.columns.images"),
        (LLAMA_FACTORY | {"dataset": "ticket"}, "dataset"),
        (LLAMA_FACTORY | {"dataset_dir": "elsewhere"}, "dataset_dir"),
        (LLAMA_FACTORY | {"deepspeed": "missing.json"}, "deepspeed"),
        (AXOLOTL | {"datasets": [{"path": "org/rows", "type": "my_module.load"}]}, "datasets[0].type"),
        (AXOLOTL | {"datasets": [{"path": "org/rows", "roles": {"user": ["client"]}}]}, "datasets[0].roles.user"),
        (AXOLOTL | {"lora_target_modules": r".*\.layers\.(3|7)\.self_attn\.q_proj"}, "lora_target_modules"),
        (AXOLOTL | {"lora_target_linear": True, "lora_target_modules": ["lm_head"]}, "lora_target_modules"),
        (AXOLOTL | {"plugins": ["mine.Plugin"]}, "plugins"),
        (TRL | {"num_generations": 8}, "num_generations"),
    ],
)
def test_what_would_train_something_else_is_refused(project, config, key):
    assert key in keys_under(imported(config), Verdict.CANNOT)


def test_no_key_is_lost_and_no_value_gives_a_traceback(project):
    source = "".join(path.read_text() for path in Path(__file__).parents[2].glob("ftpipe/config/importing/*.py"))
    names = sorted({word for word in source.replace('"', " ").split() if word.isidentifier() and word.islower()})
    values = [None, True, False, 0, -1, 0.5, 3, 1e300, "", "no", "a\nb: 1", "${x}", "\0", [], ["a"], [{}], {"a": [1]}]
    values += [{"name": 1, "path": [2], "type": 3}, [[1]], float("nan"), "lora", "epoch", "x" * 5000]
    generator = random.Random(0)
    for _ in range(120):
        base = generator.choice([AXOLOTL, LLAMA_FACTORY, V1, TRL])
        changed = generator.sample(names, 60) + generator.sample(list(base)[1:], 2)
        config = {
            key: generator.choice(values) for key in changed if key not in ("base_model", "model_name_or_path", "model")
        }
        config = base | config

        result = imported(config)

        listed = {key.partition(".")[0].partition("[")[0] for entry in result.ledger.entries for key in entry.keys}
        assert listed >= set(config)
        assert set(yaml.safe_load(result.recipe())) <= {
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
    result = imported(AXOLOTL | {"default_system_message": text, "trust_remote_code": True, "x\u2028cache: /tmp": None})

    ours = config_of(result)
    assert (ours.data.system, ours.model.trust_remote_code, ours.output) == (text, False, None)
    assert {"trust_remote_code", "output_dir"} <= keys_under(result, Verdict.DIFFERS)
    Path("theirs.yaml").write_text("base_model: !!python/object/apply:os.mkdir [made]")
    with pytest.raises(InputError, match="line 1 is not plain YAML"):
        import_config(Path("theirs.yaml"))
    assert not Path("made").exists()


def test_a_file_as_users_save_it_gives_the_same_recipe(project):
    clean, text = imported(AXOLOTL).ledger.settings, yaml.safe_dump(AXOLOTL)
    saved = {
        "bom.yaml": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.yml": text.encode("utf-16"),
        "tabs.json": json.dumps(AXOLOTL, indent="\t").encode("utf-8-sig"),
        "anchor.yaml": text.replace("lora_r: 32", "lora_r: *r").encode().join([b"lora_r: &r 32\n", b""]),
    }
    for name, content in saved.items():
        Path(name).write_bytes(content)
        assert import_config(Path(name)).ledger.settings == clean, name
    assert "lora_r: It is set twice. The last value counts." in import_config(Path("anchor.yaml")).lines(
        Verdict.DIFFERS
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
