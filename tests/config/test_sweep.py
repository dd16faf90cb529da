from pathlib import Path

import pytest

from ftpipe import InputError
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.sweep_plan import plan_sweep


def trials(*lines, **app_options):
    app = HydraApp(**app_options)
    plan = plan_sweep(app, lines)
    configs = app.sweep(plan.lines, lambda _, typed: compose(app, typed, plan.excused).config)
    assert len(configs) == plan.size
    return configs


def test_each_trial_is_composed_anew_and_hydra_leaves_nothing_behind(workspace):
    found = trials("+recipe=two_step_sft,llama_qlora", "seed=range(2)")
    assert [(c.method.name, c.train.max_steps, c.seed) for c in found] == [
        ("lora", 25, 0), ("lora", 25, 1), ("qlora", None, 0), ("qlora", None, 1),
    ]  # fmt: skip
    assert Path.cwd() == workspace and not list(workspace.iterdir())


def test_a_setting_need_only_apply_to_some_trials(workspace):
    lora, full = trials("method=lora,full", "method.rank=4", "export.formats=[adapter]")
    assert (lora.method.rank, lora.export.formats, full.export.formats) == (4, ["adapter"], ["merged"])
    with pytest.raises(InputError, match="has no effect with method=full"):
        trials("method=full", "method.rank=4,8")


def test_text_survives_the_trip_through_hydra(workspace):
    lines = ["data=gsm8k", "data.path=año=1.jsonl", "vars.n=007,Ada", "data.system=Hi ${vars.n}", "output=r/${vars.n}"]
    found = trials(*lines, "data.columns.text={a}: {b}")
    assert [(c.data.system, c.output) for c in found] == [("Hi 007", "r/007"), ("Hi Ada", "r/Ada")]
    assert (found[1].data.path, found[1].data.columns) == ("año=1.jsonl", {"text": "{a}: {b}"})


def test_backslashes_stay_as_typed_in_a_sweep(workspace):
    assert [c.data.system for c in trials("seed=1,2", r"data.system=Write \(x\)")] == [r"Write \(x\)"] * 2
    assert [c.data.system for c in trials(r"data.system=a\, b,c d")] == ["a, b", "c d"]


def test_own_groups_can_be_swept(write):
    for steps in (1, 2):
        write(f"own/length/n{steps}.yaml", f"# @package _global_\ntrain: {{max_steps: {steps}}}")
    assert [config.train.max_steps for config in trials("+length=n1,n2", config_dir="own")] == [1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [("train.lr=1e-4,-1", "above 0"), ("train.lr=interval(0,1)", "not a list"), ("~seed", "cannot be used in a sweep")],
)
def test_every_trial_is_checked_before_the_first_runs(workspace, line, message):
    with pytest.raises(InputError, match=message):
        plan_sweep(HydraApp(), [line])


def test_a_failed_trial_does_not_end_the_sweep(workspace):
    app, seen = HydraApp(), []

    def trial(_, typed):
        seen.append(compose(app, typed).config.seed)
        if len(seen) == 1:
            raise InputError("the first trial failed")

    with pytest.raises(InputError, match="the first trial failed"):
        app.sweep(plan_sweep(app, ["seed=0,1"]).lines, trial)
    assert seen == [0, 1]
