"""model.name=RUN, against plain transformers and peft."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftpipe
from ftpipe.cli.main import main
from ftpipe.hardware.devices import DeviceInfo
from ftpipe.pipeline.errors import InputError
from tests.cli.test_finished_runs import plain_answer, say
from tests.plain import mean_loss, plain_rows
from tests.support import chat_rows, write_rows

HELD_OUT = chat_rows(44)[40:]
# The fast paths' self-check would take most of the time, and has tests of its own.
QUICK = "train.lr=1e-2", "data.eval_path=held_out.jsonl", "device.fast_paths=false"


@pytest.fixture
def train(pipeline):
    write_rows("held_out.jsonl", HELD_OUT)
    return lambda *more: pipeline.run(*QUICK, *more)


def plain_loss(model, tokenizer_folder):
    with torch.no_grad():
        return mean_loss(model, plain_rows(AutoTokenizer.from_pretrained(tokenizer_folder), HELD_OUT)).item()


@pytest.mark.slow_variants
@pytest.mark.parametrize("first", ["method=lora", "method=qlora", "method=dora", "method=full", "method=osft"])
def test_a_run_starts_where_the_earlier_one_ended_and_plain_peft_finds_its_base(train, first):
    earlier = train(first, "output=first", "until=train").record["eval_loss"]
    shutil.rmtree(".ftpipe")
    later = train("model.name=first", "output=second").record["eval_loss"]
    shutil.rmtree(".ftpipe")
    assert earlier["after"] < earlier["before"] - 0.05
    assert later["before"] == pytest.approx(earlier["after"], abs=1e-4)
    model = AutoPeftModelForCausalLM.from_pretrained("second/adapter")
    assert plain_loss(model, "second/adapter") == pytest.approx(later["after"], abs=1e-4)


@pytest.mark.slow
def test_a_run_from_mlx_is_merged_without_mlx_unless_its_base_was_quantized_there(train, monkeypatch):
    pytest.importorskip("mlx_lm")
    runs = {name: train("device=mlx", f"method={name}", f"output={name}", "until=train") for name in ("lora", "qlora")}
    with monkeypatch.context() as without:
        without.setattr(
            "ftpipe.hardware.devices.Mlx.find", lambda self: DeviceInfo(obstacle="the package mlx is missing")
        )
        starts = {"lora": train("model.name=lora", "until=train")}
        with pytest.raises(InputError, match=r"MLX's 4-bit format.*ftpipe export"):
            train("model.name=qlora")
    starts["qlora"] = train("model.name=qlora", "until=train")
    for name, run in runs.items():
        assert starts[name].record["eval_loss"]["before"] == pytest.approx(run.record["eval_loss"]["after"], abs=1e-3)


def test_three_in_a_row_keep_the_template_and_the_lineage_and_can_be_moved(pipeline, train, capsys, monkeypatch):
    template = AutoTokenizer.from_pretrained(pipeline.model).chat_template.replace("<|im_end|>", "<|endoftext|>")
    Path("mine.jinja").write_text(template)
    first = train("model.chat_template=mine.jinja", "output=runs/first")
    Path("mine.jinja").unlink()
    second = train("model.name=runs/first/adapter", "output=runs/second")
    third = train("model.name=runs/second", "method=full", "output=runs/third")
    assert third.record["eval_loss"]["before"] == pytest.approx(second.record["eval_loss"]["after"], abs=1e-4)
    lineage = third.record["lineage"]
    assert [(each["relation"], each["run"], each["train_key"], each["steps"]) for each in lineage] == [
        ("chained", run.path.name, run.record["train_key"], 3) for run in (first, second)
    ]
    assert lineage[1]["model"] == {"name": "first", "revision": None} and lineage[1]["recipe"]["train"]["lr"] == 1e-2
    assert str(pipeline.folder.parent) not in json.dumps(lineage) and first.record["lineage"] == []

    Path("runs").rename("moved")
    for folder in (".ftpipe", "moved/first/merged", "moved/second/merged"):
        shutil.rmtree(folder)
    tokenizer, model = (kind.from_pretrained("moved/third/merged") for kind in (AutoTokenizer, AutoModelForCausalLM))
    assert (tokenizer.chat_template, tokenizer.eos_token) == (template, "<|endoftext|>")
    expected = plain_answer(model, tokenizer, [{"role": "user", "content": "Hello"}])
    answered = say(capsys, monkeypatch, "chat", "moved/third", "--max-new-tokens=6", typed="Hello")
    assert answered[:2] == (0, f"{expected}\n")
    scores = json.loads(say(capsys, monkeypatch, "eval", "moved/second", "--score=none", "--json")[1])
    assert [scores["base"]["loss"], scores["tuned"]["loss"]] == pytest.approx([*second.record["eval_loss"].values()])
    assert main(["export", "moved/second"]) == 0
    config = json.loads(Path("moved/second/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "./moved/first/merged"
    shutil.rmtree("moved/first")
    status, _, error = say(capsys, monkeypatch, "chat", "moved/second")
    assert status == 2 and "runs/first, which is gone" in error


def test_a_step_is_a_model_of_its_own_and_only_training_merges(pipeline, train, capsys):
    first = train("output=first", "train.save_every=1", "train.eval_every=1")
    Path("recipes").mkdir()
    Path("recipes/next.yaml").write_text("model: {name: ../first@2}")
    from_recipe = [line for line in pipeline.overrides(*QUICK, "+recipe=next") if not line.startswith("model.name")]
    key = ftpipe.run([*from_recipe, "until=tokenize"])["train_key"]
    assert main(["inspect", *from_recipe, "--json"]) == 0 and "input_ids" in capsys.readouterr().out
    assert not list(Path("first").rglob("merged"))

    later = ftpipe.run(from_recipe)
    assert later["eval_loss"]["before"] == pytest.approx(first.metrics[1]["eval_loss"], abs=1e-4)
    assert later["train_key"] == key != train("model.name=first", "until=prepare").record["train_key"]
    assert later["lineage"][0]["steps"] == 2 and not train("model.name=first/step-2").executed
    shutil.rmtree(".ftpipe")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained("first/step-2/merged"), f"{later['path']}/adapter"
    )
    assert plain_loss(model, "first/tokenizer") == pytest.approx(later["eval_loss"]["after"], abs=1e-4)
    assert main(["export", later["path"]]) == 0


def test_what_is_not_a_runs_result_is_refused(train):
    train("output=runs/first", "export.formats=[merged]")
    train("output=runs/untrained", "until=tokenize", "seed=1")
    config = Path("runs/first/merged/config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "rms_norm_eps": 0.1}))
    for overrides, message in {
        ("model.name=runs/first",): r"no longer the result .*config\.json has changed",
        ("model.name=runs/frist",): "Did you mean runs/first",
        ("model.name=runs/first@1",): "keeps no checkpoint of step 1",
        ("model.name=runs/untrained",): "has no checkpoint",
        ("model.name=runs/first", "model.revision=main"): "model.revision has no effect",
    }.items():
        with pytest.raises(InputError, match=message):
            train(*overrides)
