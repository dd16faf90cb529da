import os

import pytest

from ftpipe.config import RECIPES


def test_llama_qlora(config):
    found = config("+recipe=llama_qlora")
    assert (found.model.name, found.data.path) == ("meta-llama/Llama-3.1-8B-Instruct", "yahma/alpaca-cleaned")
    assert (found.method.name, found.method.double_quant) == ("qlora", True)
    assert (found.data.max_length, found.device.gradient_checkpointing) == (None, "auto")


def test_persona(config, refusal):
    assert "Add vars.user_name=..." in refusal("+recipe=persona", "data.path=mine.jsonl")
    assert "Add vars.user_name=..." in refusal("+recipe=persona", "vars.user_name=null")
    assert "Did you mean vars.user_name?" in refusal("+recipe=persona", "vars.username=Ada")
    found = config("+recipe=persona", "vars.user_name=Zoë O'Neil, Jr.", "data.path=mine.jsonl")
    data, method, train = found.data, found.method, found.train
    assert data.system.startswith("You are Zoë O'Neil, Jr.'s personal assistant.")
    assert (found.model.name, data.reasoning, data.max_length) == ("Qwen/Qwen2.5-7B-Instruct", "strip", None)
    assert (method.name, method.rank, method.alpha, method.dropout, method.targets) == ("lora", 8, 16, 0.1, None)
    assert (train.lr, train.schedule, train.epochs, train.batch_size) == (2e-4, "cosine", 3, 4)
    assert (train.weight_decay, train.max_grad_norm, train.save_every, train.keep_checkpoints) == (1e-4, 0.3, 5, 2)
    assert (found.device.gradient_checkpointing, found.seed) == (True, 42)


def test_a_var_is_not_required_once_nothing_uses_it(config):
    assert config("+recipe=persona", "data.system=Be brief.").data.system == "Be brief."


def test_an_unknown_recipe_never_trains_the_defaults(refusal):
    assert "Did you mean quickstart?" in refusal("+recipe=quikstart")
    assert "There is no recipe some/file.yaml" in refusal("+recipe=some/file.yaml")


def test_paths_are_relative_to_the_recipe(composed, write, workspace):
    recipe = write("año 1/lr=3.yaml", "data: {path: [rows.jsonl, {path: org/set, weight: 2}], eval_path: e/*.csv}")
    found = composed(f"+recipe={recipe}")
    assert found.name == "lr=3"
    assert found.config.data.path == [str(workspace / "año 1/rows.jsonl"), {"path": "org/set", "weight": 2}]
    assert found.config.data.eval_path == str(workspace / "año 1/e/*.csv")


def test_recipes_extend_each_other(config, write):
    write("recipes/quickstart.yaml", "defaults: [quickstart, _self_]\ntrain: {lr: 1e-5, batch_size: 3}")
    write("recipes/mine.yaml", "defaults: [quickstart, {override /method: qlora}]\ntrain: {lr: 1e-6}")
    found = config("+recipe=mine")
    assert (found.train.lr, found.train.batch_size, found.method.name) == (1e-6, 3, "qlora")
    assert found.data.path == str(RECIPES / "data/notes_train.jsonl")


def test_a_circle_of_recipes_is_refused(refusal, write):
    write("a.yaml", "defaults: [b]")
    write("b.yaml", "defaults: [a]")
    assert "a.yaml → b.yaml → a.yaml" in refusal("+recipe=a.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("output: /tmp/x", "cannot be set by a recipe"),
        ("cache: /tmp/x", "cannot be set by a recipe"),
        ("data_cache: /tmp/x", "cannot be set by a recipe"),
        ("model: {trust_remote_code: true}", "model.trust_remote_code=true"),
        ("model.trust_remote_code: true", "cannot be set by a recipe"),
        ("hydra: {launcher: {_target_: os.getcwd}}", "hydra.launcher._target_ (in recipe"),
        ("defaults: [{override /hydra/launcher: basic}]", "picks a preset"),
        ("data: {system: '${oc.env:HOME}'}", "may only interpolate"),
        (r"data: {system: '\\${oc.env:HOME}'}", "may only interpolate"),
        ("data: {system: '${vars.${vars.a}}'}", "may only interpolate"),
        ("data: {path: [{path: '${cache}'}]}", "may only interpolate"),
        ("vars: {a: '${oc.env:HOME}'}", "may only interpolate"),
        ("defaults: [{model: '${oc.env:HOME}'}]", "may only interpolate"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: !!python/object/apply:pathlib.Path [a]", "must be a whole number"),
        ("vars: {a: &a [1], b: *a}", "YAML alias"),
        ("vars: {a: '${vars.a}'}\ndata: {system: '${vars.a}'}", "Cannot fill in"),
        ("train: {learning_rat: 1}", "There is no setting train.learning_rat (in recipe"),
        ("train: {lr: high}", "(in recipe"),
        ("train: {epochs: 1, max_steps: 1}", "both set in recipe"),
        ("method: {name: full, rank: 4}", "has no effect with method=full"),
        ("seed: 1\ntrain: [", "line"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("- a\n- b", "must be a mapping"),
        ("42", "recipe"),
        ("defaults: [_self_, quickstart]", "must come last"),
        ("defaults: [{override /method: nope}]", "There is no method=nope (in recipe"),
    ],
)
def test_a_recipe_is_only_valid_data(refusal, write, text, message):
    assert message in refusal(f"+recipe={write('r.yaml', text)}")


def test_text_that_only_looks_like_an_interpolation_stays_text(config, write):
    os.environ["WORD"] = "resolved"
    recipe = write(
        "r.yaml", r"""{vars: {a: '\${oc.env:WORD}', b: $}, data: {system: '${vars.a} ${vars.b}{oc.env:WORD}'}}"""
    )
    assert config(f"+recipe={recipe}").data.system == "${oc.env:WORD} ${oc.env:WORD}"
