"""Every condition that a setting declares is enforced: typed, the setting is refused, and inherited, it is dropped."""

import ast
import sys
from typing import get_args, get_origin

import pytest

from ftpipe import InputError
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.layer_merge import Layer
from ftpipe.config.overrides import literal
from ftpipe.config.schema import SETTINGS, alternatives, literal_values
from ftpipe.hardware.devices import Cuda, DeviceInfo
from ftpipe.pipeline.setting_declarations import Condition
from ftpipe.pipeline.unused_settings import Given, enforce, enforce_command
from tests.support import ROOT, write_rows

DECLARED = [(key, each) for key, declared in SETTINGS.items() for each in declared.rules.needs]
ON_SETTINGS = [
    pytest.param(key, each, id=f"{key}-{each.subject}") for key, each in DECLARED if each.subject in SETTINGS
]
ON_FACTS = [(key, each) for key, each in DECLARED if each.subject not in SETTINGS]
EXAMPLES = {bool: [True, False], int: [3], float: [0.3], str: ["exact"], dict: [{"a": 1}], list: [["exact"]]}


def values_of(key):
    for option in alternatives(SETTINGS[key].type):
        if get_origin(option) is list and (names := literal_values(get_args(option)[0])):
            yield from ([name] for name in names)
        else:
            yield from literal_values(option) or EXAMPLES.get(get_origin(option) or option, [])


def affected(key, condition):
    """Return a value of the setting that depends on the condition."""
    spared = SETTINGS[key].default, *condition.except_values
    return next(iter(condition.for_values or [value for value in values_of(key) if value not in spared]))


def breaking(condition):
    if condition.barred:
        return condition.barred[-1]
    return next(value for value in values_of(condition.subject) if not condition.holds(value))


def meeting_earlier_conditions(key, condition):
    needs = SETTINGS[key].rules.needs
    earlier = [each for each in needs[: needs.index(condition)] if each.allowed]
    return {each.subject: each.allowed[-1] for each in earlier if not each.holds(SETTINGS[each.subject].default)}


@pytest.mark.parametrize(("key", "condition"), ON_SETTINGS)
def test_another_setting_rules_a_setting_out(workspace, key, condition):
    inherited = {key: affected(key, condition)}
    others = {**meeting_earlier_conditions(key, condition), condition.subject: breaking(condition)}
    lines = [f"{name}={literal(value)}" for name, value in others.items()]
    with pytest.raises(InputError, match=rf"{key} \(on the command line\) has no effect with"):
        compose(HydraApp(), [*lines, f"{key}={literal(inherited[key])}"])
    lines += ["train.max_steps=2"]
    notes = compose(HydraApp(), lines, base=Layer("in the run a", inherited)).notes
    assert [note for note in notes if note.startswith(f"Dropped {key}=") and "(set in the run a)" in note]


@pytest.mark.parametrize(("key", "condition"), ON_FACTS, ids=[f"{key}-{each.subject}" for key, each in ON_FACTS])
def test_a_later_fact_rules_a_setting_out(key, condition):
    value, said = affected(key, condition), []
    details = dict.fromkeys(("model", "name", "precision", "rows"), "x")
    failing, holding = ([], ["a"]) if condition.is_per_entry else (False, True)
    typed, inherited = Given(key, value, SETTINGS[key]), Given(key, value, SETTINGS[key], "in recipe a", lambda _: True)
    assert enforce([typed, inherited], {condition: holding}, said.append, **details) == {} and not said
    assert enforce([inherited], {condition: failing}, **details)[key].startswith(f"Dropped {key}")
    try:
        enforce([typed], {condition: failing}, said.append, **details)
    except InputError as error:
        assert not condition.only_warns
        said.append(str(error))
    assert said[0].startswith(key) and " has no effect " in said[0]


def test_some_code_reports_each_fact():
    """A fact that is declared and never reported would let its settings pass in silence."""
    reported = set()
    for path in (ROOT / "ftpipe").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_refusal = isinstance(node, ast.Call) and ast.unparse(node.func) == "refusal"
            names = node.keys if isinstance(node, ast.Dict) else node.args if is_refusal else []
            reported |= {name.id for name in names if isinstance(name, ast.Name)}
    modules = [module for name, module in sys.modules.items() if name.startswith("ftpipe.")]
    constants = {name: each for module in modules for name, each in vars(module).items() if isinstance(each, Condition)}
    subjects = {constants[name].subject for name in reported & constants.keys()}
    assert {each.subject for _, each in ON_FACTS} <= subjects


def test_a_condition_waits_for_a_var_to_be_filled_in(config, refusal):
    lines = "train.schedule=${vars.schedule}", "train.decay_ratio=0.5"
    assert config(*lines, "vars.schedule=wsd").train.decay_ratio == 0.5
    assert "train.decay_ratio has no effect with train.schedule=linear" in refusal(*lines, "vars.schedule=linear")


def test_a_saved_run_may_hold_a_setting_that_had_no_effect_in_it(workspace):
    saved = {"data.streaming": True, "train.max_steps": 2, "train.shuffle": False, "data.shuffle_buffer": 10_000}
    assert compose(HydraApp(), [], base=Layer("in the run a", saved)).config.data.streaming


def test_a_command_refuses_the_keys_that_it_does_not_read():
    enforce_command(["device.threads", "seed"], ["device", "seed"], "a model")
    with pytest.raises(InputError, match=r"data_cache has no effect on a model here.* set only data, seed"):
        enforce_command(["data_cache"], ["seed", "data"], "a model")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("expect.band=0.1", "expect.band has no effect without expect.eval_loss"),
        ("data.fetch_images=true", "data.fetch_images has no effect on model.name=.* reads text only"),
        ("device=auto device.offload_activations=true", "device.offload_activations has no effect with device=cpu"),
        ("data.path=pairs.jsonl objective=dpo data.train_on=last", "data.train_on has no effect on pairs"),
        ("data.filter.scor=1 data.path=pairs.jsonl objective=dpo", r"data.filter.scor has no .* Did you mean score\?"),
    ],
)
def test_a_run_reports_the_facts_that_it_learns(pipeline, monkeypatch, overrides, message):
    monkeypatch.setattr(Cuda, "find", lambda self: DeviceInfo(obstacle="this machine has no NVIDIA driver"))
    write_rows("pairs.jsonl", [{"prompt": f"Row {n}?", "chosen": "a", "rejected": "b", "score": 1} for n in range(30)])
    with pytest.raises(InputError, match=message):
        pipeline.run(*overrides.split())


def test_a_run_drops_an_inherited_filter_and_columns_and_warns_of_halving(pipeline, write, capsys):
    recipe = write("r.yaml", "data: {columns: {prompt: subject, answer: reply}, filter: {rating: 5}}")
    pipeline.run(f"+recipe={recipe}", "sweep.halving=2", "until=tokenize")
    said = " ".join(capsys.readouterr().err.split())
    assert "Dropped data.columns (set in recipe" in said and "Dropped data.filter (set in recipe" in said
    assert "sweep.halving has no effect on a single run" in said
