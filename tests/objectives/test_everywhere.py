"""What GRPO, KTO and distillation have in common with every objective: devices, resuming, and the commands."""

import json
import shutil

import pytest
import yaml

from ftpipe.cli.main import main
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.pipeline.errors import InputError
from tests.support import pair_rows, rated_rows, write_rows
from tests.training.test_resume import adapter_bytes, at_step, crash

NAMES = ["grpo", "kto", "distill", "on-policy"]


def without_timing(run):
    return [
        {name: each for name, each in line.items() if name not in ("seconds", "peak_memory")} for line in run.metrics
    ]


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", NAMES)
def test_a_crashed_qlora_run_resumes_bit_for_bit(train, monkeypatch, name):
    settings = "method=qlora", "method.dropout=0.1", "train.save_every=1", "train.eval_every=2"
    unbroken = train(name, *settings, "cache=other", "output=unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 3, crash)
        train(name, *settings)
    run = train(name, *settings)
    assert run.record["stages"]["train"]["reason"] == "from step 2" and all(line["grad_norm"] for line in run.metrics)
    assert adapter_bytes(run.path) == adapter_bytes(unbroken.path)
    assert without_timing(run) == without_timing(unbroken)
    assert train(name, *settings).executed == []


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("name", "method"),
    [("grpo", "lora"), ("grpo", "full"), ("kto", "lora"), ("distill", "full"), ("on-policy", "lora")],
)
def test_mlx_learns_what_torch_learns(train, name, method):
    pytest.importorskip("mlx_lm")
    settings = f"method={method}", "train.lr=3e-3", "train.max_steps=2", "until=train"
    mlx, cpu = train(name, *settings, "device=mlx"), train(name, *settings)
    assert mlx.record["training"]["device"] == "mlx"
    for ours, theirs in zip(without_timing(mlx), without_timing(cpu), strict=True):
        for metric in theirs.keys() - {"shown", "shared_tokens"}:
            assert ours[metric] == pytest.approx(theirs[metric], rel=3e-3, abs=2e-4), metric


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", NAMES)
def test_mlx_trains_it_with_qlora(train, name):
    pytest.importorskip("mlx_lm")
    run = train(name, "device=mlx", "method=qlora", "train.max_steps=2", "data.eval_rows=0", "until=train")
    assert run.record["training"]["quantization"] and all(line["grad_norm"] > 1e-3 for line in run.metrics)


@pytest.mark.slow_variants
@pytest.mark.shows("expect.eval_reward")
@pytest.mark.parametrize(
    ("name", "inspected", "planned", "reported", "evaluated"),
    [
        ("grpo", "Reference: Item 0 is", "3 completions of up to 4 tokens", 'id="groups"', "\nreward "),
        ("kto", "Row 1, rated bad", "so that both kinds count equally", "Good reward", "\nmargin "),
        ("distill", "⟦Item 0 is", "its 8 likeliest tokens", "Token loss", "\ntoken loss "),
        ("on-policy", "with a reference", "completions of up to 4 tokens", "Completion length", "\nlength "),
    ],
)
def test_the_commands_show_it_and_a_shared_recipe_reproduces_it(
    train, workspace, capsys, name, inspected, planned, reported, evaluated
):
    def printed(*command):
        capsys.readouterr()
        assert main(list(command)) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    settings = train.overrides(name, "output=mine", "train.show_answers=1")
    code = [line for line in settings if line.startswith("objective.rewards")]
    assert inspected in printed("inspect", *settings) and planned in printed("plan", *settings)
    run = train(name, "output=mine", "train.show_answers=1")
    assert reported in (page := (run.path / "report.html").read_text()) and planned in page
    assert "train     cached" in printed("plan", *settings) and run.record["answers"][0]["prompt"].startswith("What is")
    assert evaluated in printed("eval", "mine", "--card", *code)
    again = json.loads(printed("eval", "mine", "--json", *code))["tuned"]
    figure = "reward" if name == "grpo" else "loss"
    assert again[figure] == pytest.approx(run.metrics[-1][f"eval_{figure}"], abs=1e-5)
    printed("predict", "mine", "data.path=data.jsonl", "--out", "answers.csv", "--max-new-tokens", "2")

    recipe = printed("share", "mine")
    assert yaml.safe_load(recipe)["objective"].get("teacher") == ("./teacher" if name in NAMES[2:] else None)
    (workspace / "shared.yaml").write_text(recipe)
    shutil.copytree(train.pipeline.model, workspace / train.pipeline.model.name)
    if code:
        with pytest.raises(InputError, match=r"needs a value for objective\.rewards"):
            train.pipeline.run("+recipe=./shared.yaml")
    assert main(["+recipe=./shared.yaml", "device=cpu", "device.precision=fp32", "output=theirs", *code]) == 0
    theirs = json.loads((workspace / "theirs/run.json").read_text())
    assert theirs["train_key"] == run.record["train_key"] and theirs["reproduction"][f"eval_{figure}"] == "matches"


@pytest.mark.slow
def test_a_chain_goes_through_all_of_them_and_each_reference_is_its_parents_result(train, pipeline):
    columns = "data.columns.prompt=prompt", "data.columns.answer=completion", "data.columns.label=label"
    pipeline.run("train.lr=1e-2", "output=sft")
    kto = train("kto", "model.name=sft", "output=kto", *columns)
    grpo = train("grpo", "model.name=kto", "output=grpo")
    distilled = train("distill", "model.name=grpo", "objective.teacher=grpo", "objective.sft_weight=", "output=last")
    assert kto.losses[0] == pytest.approx(0.5, abs=0.15) and kto.record["eval_loss"]["before"] == pytest.approx(0.5)
    assert grpo.metrics[0]["kl"] == pytest.approx(0, abs=1e-8) and grpo.metrics[-1]["kl"] > 1e-3
    # The student is its teacher.
    assert distilled.losses[0] == pytest.approx(0, abs=1e-5)
    assert [each["objective"] for each in distilled.record["lineage"]] == ["sft", "kto", "grpo"]


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("grpo", "engine=zero2", "KL term .* Use engine=ddp or engine=fsdp"),
        ("on-policy", "engine=zero3", "on_policy needs a second set of weights"),
        ("grpo", "objective.rewards=", r"needs rewards, such as objective.rewards=\[number\]"),
        ("grpo", "objective.rewards=[numbre]", "no reward numbre. Did you mean number"),
        ("grpo", "objective.rewards=[choice]", "no reward choice"),
        ("grpo", "objective.rewards=[gone.py:f]", "Cannot read the reward's file gone.py"),
        ("grpo", "objective.reward_weights=[1,2]", "2 weights for 1 reward"),
        ("grpo", "objective.format_regex=a", "no effect without format in objective.rewards"),
        ("grpo", "objective.rewards=[json]", "json applies to none of the first 12 rows: it cannot read"),
        ("grpo", "objective.samples=1", "at least 2"),
        ("grpo", "objective.temperature=0", "above 0"),
        ("grpo", "data.train_on=all", "no effect with objective=grpo"),
        ("grpo", "data.overflow=truncate", "no effect on prompts"),
        ("kto", "objective.beta=0", "must be above 0"),
        ("kto", "objective.samples=4", "objective.samples"),
        ("kto", "data.path=data.jsonl", "no column that ftpipe knows for a rating"),
        ("distill", "objective.teacher=", "needs a teacher"),
        ("distill", "objective.teacher=./nowhere", r"objective.teacher=\./nowhere"),
        ("distill", "objective.max_new_tokens=9", "the student writes nothing"),
        ("distill", "objective.temperature=2", "Keep one of them"),
        ("on-policy", "objective.sft_weight=1", "reads only the prompts"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_is_loaded(train, monkeypatch, name, setting, message):
    monkeypatch.setattr("ftpipe.inference.loader.open_backend", crash)
    with pytest.raises(InputError, match=message):
        train(name, setting)


def test_a_chain_of_recipes_says_where_a_value_is_missing_and_hands_no_rating_on(workspace):
    (workspace / "chain.yaml").write_text(
        "model:\n  recipe:\n    objective: {name: kto, beta: '???'}\n"
        "    data: {path: a.csv, columns: {prompt: a, answer: b, label: c}}\n"
    )
    with pytest.raises(InputError, match=r"Add model\.recipe\.objective\.beta=\.\.\. to"):
        compose(HydraApp(), ["+recipe=./chain.yaml"])
    later = compose(HydraApp(), ["+recipe=./chain.yaml", "model.recipe.objective.beta=0.2"]).config
    assert later.data.columns == {"prompt": "a", "answer": "b"}


@pytest.mark.parametrize(
    "name", ["kto", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dpo", "grpo", "distill", "on-policy"))]
)
def test_three_steps_and_five_more_equal_eight(train, name):
    write_rows("rated.jsonl", rated_rows(60))
    pairs = "objective=dpo", f"data.path={write_rows('pairs.jsonl', pair_rows(40))}", "train.lr=1e-2"

    def run(*more):
        settings = "train.schedule=constant", "until=train", *more
        return train.pipeline.run(*pairs, *settings) if name == "dpo" else train(name, *settings)

    whole, first = run("train.max_steps=8"), run("train.max_steps=3")
    rest = run("train.max_steps=8", f"train.continue_from={first.path}")
    assert first.losses == pytest.approx(whole.losses[:3], abs=1e-5)
    assert rest.losses == pytest.approx(whole.losses, abs=1e-5) and rest.record["resumed_from"] == 3
