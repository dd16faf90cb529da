"""Composing recipes that name or hold earlier recipes, and sweeps that stand in recipes."""

import pytest

from ftpipe import InputError
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.sweep_plan import holds_a_sweep, plan_sweep


def test_an_earlier_recipe_takes_the_machine_and_the_vars_and_nothing_else(composed, write):
    write("team/first.yaml", "vars: {who: '???'}\ndata: {path: rows.jsonl, system: 'I am ${vars.who}'}")
    write("team/second.yaml", "model: {recipe: first}\ndata: {path: more.jsonl}")
    found = composed("+recipe=team/second.yaml", "vars.who=Ada", "device=cpu", "seed=3", "model.recipe.train.lr=1e-3")
    first = found.earlier.composed.config
    assert (first.data.system, first.device.kind, first.seed, first.train.lr) == ("I am Ada", "cpu", 0, 1e-3)
    assert first.data.path.endswith("team/rows.jsonl") and found.config.seed == 3 and found.config.train.lr != 1e-3


def test_a_typed_model_takes_the_earlier_recipe_s_place(composed):
    found = composed("+recipe=two_step_dpo", "model.name=owner/model")
    assert found.earlier is None and found.config.model.name == "owner/model"
    assert composed("+recipe=two_step_dpo").earlier.composed.name == "two_step_sft"


@pytest.mark.parametrize(
    "forbidden",
    [
        "model: {trust_remote_code: true}",
        "output: /somewhere",
        "data: {system: '${oc.env:HOME}'}",
        "eval: {score: 'mine.py:f'}",
        "hydra: {launcher: {_target_: os.system}}",
    ],
)
def test_what_a_recipe_may_not_do_it_may_not_do_at_any_depth(refusal, write, forbidden):
    alone = refusal("+recipe=" + write("inner.yaml", forbidden))
    write("middle.yaml", "model: {recipe: inner.yaml}")
    assert refusal("+recipe=" + write("outer.yaml", "model: {recipe: middle.yaml}")) == alone
    inline = refusal("+recipe=" + write("inline.yaml", f"model: {{recipe: {{model: {{recipe: {{{forbidden}}}}}}}}}"))
    assert "inline.yaml" in inline and alone.split()[0] in inline


def test_a_circle_and_an_idle_override_are_refused(refusal, write):
    write("b.yaml", "model: {recipe: a.yaml}")
    assert "circle: b → a → b" in refusal("+recipe=" + write("a.yaml", "model: {recipe: b.yaml}"))
    assert "circle" in refusal("+recipe=" + write("self.yaml", "model: {recipe: self}"))
    assert "names no recipe" in refusal("+recipe=quickstart", "model.recipe.seed=1")
    assert "both set" in refusal("+recipe=" + write("c.yaml", "model: {recipe: quickstart, name: x/y}"))


GRID = """
data: {path: rows.jsonl}
hydra:
  sweeper:
    params:
      train.lr: 1e-4,1e-3
      data.system: ["One, two.", "a=b"]
      method: [lora, dora]
"""


def test_a_recipe_s_sweep_yields_to_what_is_typed(write, refusal):
    recipe = "+recipe=" + write("grid.yaml", GRID)
    assert plan_sweep(HydraApp(), [recipe]).size == 8
    assert plan_sweep(HydraApp(), [recipe, "method=full", "train.lr=1,2,3"]).size == 6
    assert not holds_a_sweep(HydraApp(), [recipe, "method=full", "train.lr=1", "data.system=x"])
    assert "is swept, and here one run is needed" in refusal(recipe)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("{model.trust_remote_code: [true, false]}", "command line"),
        ("{eval.score: [exact, 'mine.py:f']}", "command line"),
        ("{data.system: ['${oc.env:HOME}', b]}", "oc.env"),
        ("{train.lrr: [1, 2]}", "train.lr"),
        ("{train.lr: []}", "empty list"),
        ("{seed: 'range(0,1000000000000)'}", "over 1,000 trials"),
    ],
)
def test_a_recipe_s_sweep_has_the_recipe_s_limits(write, params, message):
    recipe = write("grid.yaml", f"data: {{path: rows.jsonl}}\nhydra: {{sweeper: {{params: {params}}}}}")
    with pytest.raises(InputError, match=message):
        plan_sweep(HydraApp(), [f"+recipe={recipe}"])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["seed=1"], "no effect on one trial"),
        (["seed=1,2", "data.eval_rows=0"], "needs each trial's held-out loss"),
        (["seed=1,2", "eval.score=exact", "eval.select_by=loss,score"], "same for all"),
        (["train.lr=interval(0.1,0.2)", "hydra/sweeper=search"], "Use a grid"),
    ],
)
def test_halving_that_could_not_compare_its_trials_is_refused(workspace, more, message):
    with pytest.raises(InputError, match=message):
        plan_sweep(HydraApp(), ["data.path=rows.jsonl", "sweep.halving=2", *more])
