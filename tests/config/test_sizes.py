"""Sweeps, recipes and overrides that are too large are refused in words, without filling the memory."""

import json
import os
import subprocess
import sys

import pytest

from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.sweep_plan import plan_sweep
from tests.fork_server import with_checkout

HUGE, BRACKETS = "9" * 401, "[" * 3000 + "]" * 3000
ALIASES = "vars:\n  a0: &a0 [x, x]\n" + "".join(f"  a{at + 1}: &a{at + 1} [*a{at}, *a{at}]\n" for at in range(60))
DOUBLING = [f"vars.a{at + 1}=${{vars.a{at}}}${{vars.a{at}}}" for at in range(60)]
# Each is typed after -m, and swept in a recipe.
SWEPT = {
    "range(10000)": "over 1,000 trials",
    "shuffle(range(0,1000000000))": "over 1,000 trials",
    "shuffle(range(0,1,1e-300))": "over 1,000 trials",
    "range(0,5,0)": "a step other than 0",
    "range(0,5,0.0)": "a step other than 0",
    "range(0,nan)": "finite numbers",
    f"range({HUGE})": "finite numbers",
    "range(5,0)": "no value to try",
    "int(range(0,inf))": "Cannot read",
    "int(range(0,1,0.1))": "a step other than 0",
    BRACKETS: "30 levels deep",
    "int(" * 3000 + "1" + ")" * 3000: "30 levels deep",
    ",".join(["1"] * 100_000): "over 10,000 items",
    f"1,{HUGE}": "over 20 digits",
    "1," + "9" * 5000: "Cannot read",
}
TYPED = [
    *((["-m", f"seed={values}"], message) for values, message in SWEPT.items()),
    (["-m", "seed=1,2", f"sweep.halving={HUGE}"], "over 20 digits"),
    (["-m", "seed=range(40)", "method.rank=range(1,40)"], "over 1,000 trials"),
    (["-m", "hydra/sweeper=search", "seed=1,2", f"hydra.sweeper.n_trials={HUGE}"], "Lower hydra.sweeper.n_trials"),
    (["-m", "hydra/sweeper=search", "seed=range(0,5,0)"], "a step other than 0"),
    (["-m", "hydra/sweeper=search", "seed=shuffle(range(1000000000))"], "over 1,000 trials"),
    (["-m", "hydra/sweeper=search", "train.lr=interval(1,0.1)"], "lower end first"),
    (["-m", "seed=1,2", f"hydra.job.name={BRACKETS}"], "30 levels deep"),
    ([f"train.lr={HUGE}"], "over 20 digits"),
    (["train.max_steps=1e300"], "must be a whole number"),
    ([f"data.path=[{{path:a.jsonl,weight:{HUGE}}}]"], "over 20 digits"),
    ([f"vars.n={HUGE}", "train.max_steps=${vars.n}"], "over 20 digits"),
    ([f"data.path={BRACKETS}"], "30 levels deep"),
    ([f"model.recipe.seed={BRACKETS}"], "30 levels deep"),
    (["data.system=" + "x" * (1 << 20)], "over 1 MB"),
    (["data.system=" + "${" * 3000 + "seed" + "}" * 3000], "30 levels deep"),
    (["vars.a0=xx", *DOUBLING, "data.system=${vars.a60}"], "grows to over 1 MB"),
]
RECIPES = [
    *((json.dumps({"hydra.sweeper.params": {"seed": values}}), message) for values, message in SWEPT.items()),
    (f"sweep: {{halving: {HUGE}}}\nhydra.sweeper.params: {{seed: [1, 2]}}", "over 20 digits"),
    ("seed: 0x" + "f" * 5000, "over 20 digits"),
    ("hydra.sweeper.n_trials: 0x" + "f" * 5000, "over 20 digits"),
    (f"seed: {BRACKETS}", "30 levels deep"),
    ("data.system: '" + "${" * 3000 + "seed" + "}" * 3000 + "'", "30 levels deep"),
    (ALIASES, "uses a YAML alias"),
    ("eval.labels: [" + "a," * 400_000 + "]", "over 10,000 keys and values"),
    ("#" * (2 << 20), "over 1 MB"),
]
UNDER_A_CAP = """
import contextlib, io, json, resource, sys
from ftpipe.cli.main import main
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
for arguments in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            status = main(arguments)
        except BaseException as error:
            status = repr(error)[:200]
    print(json.dumps([status, said.getvalue()]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_what_is_too_large_is_refused_in_a_few_lines_under_a_cap_on_memory(workspace):
    cases = list(TYPED)
    for number, (recipe, message) in enumerate(RECIPES):
        (workspace / f"{number}.yaml").write_text(recipe)
        cases.append(([f"+recipe={number}.yaml"], message))
    commands = json.dumps([arguments for arguments, _ in cases])
    options = {"capture_output": True, "text": True, "env": with_checkout(os.environ), "timeout": 300}
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP], input=commands, check=True, **options)
    wrong = [
        (str(arguments)[:80], status, said[-300:])
        for (arguments, message), (status, said) in zip(cases, map(json.loads, done.stdout.splitlines()), strict=True)
        if status != 2 or message not in said or len(said) > 1000
    ]
    assert not wrong, "\n".join(map(str, wrong))


def test_what_users_bring_is_below_the_limits(workspace):
    app, prose = HydraApp(), "Sad :( and glad, " * 40
    labels = f"eval.labels=[{','.join(f'c{number}' for number in range(500))}]"
    config = compose(app, [f"data.system={prose}", "eval.score=choice", labels, f"data.filter.id={2**64}"]).config
    assert (config.data.system, len(config.eval.labels), config.data.filter) == (prose, 500, {"id": 2**64})
    assert plan_sweep(app, ["seed=shuffle(range(3))", "train.lr=range(0.2,0.0,-0.1)"]).size == 6
