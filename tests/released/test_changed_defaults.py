"""The releases' runs stay the same runs under a later ftpipe with other defaults, but not with other inputs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import load_file, save_file

import ftpipe
from ftpipe import InputError
from tests.released.project import (
    FINISHED,
    INTERRUPTED,
    assert_curves,
    close_to,
    losses_of,
    place_of,
    record_of,
    runs_under,
    unpacked,
)
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("released")
CHANGES = {
    "min(rate * share, MAX_BASE_RATE) * size_factor": "7e-4",
    "rank: int = setting(16,": "rank: int = setting(8,",
    "\nrank: 16\n": "\nrank: 8\n",
    "alpha: float = setting(32.0,": "alpha: float = setting(8.0,",
    "\nalpha: 32.0\n": "\nalpha: 8.0\n",
    "Choice(float(epochs),": "Choice(2.0,",
    "CHUNK_LENGTH = 2048": "CHUNK_LENGTH = 1024",
    "_SHARE = 0.1\n_FEWEST_ROWS": "_SHARE = 0.2\n_FEWEST_ROWS",
}
PROGRAM = """
import json, sys, ftpipe
results = []
for command in sys.argv[1:]:
    steps = []
    record = ftpipe.run([*command.split(), "until=train"], on_step=lambda line: steps.append(line["step"]))
    results.append([record["path"], steps])
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def later_ftpipe(tmp_path_factory):
    """Run commands with a copy of the source whose defaults are changed. Gives each one's folder and steps."""
    copy, unmade = tmp_path_factory.mktemp("later"), set(CHANGES)
    for name in ("ftpipe", "conf", "recipes"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [*copy.rglob("*.py"), *copy.rglob("*.yaml")]:
        for old, new in CHANGES.items():
            if old in (text := path.read_text()):
                path.write_text(text.replace(old, new))
                unmade.discard(old)
    assert not unmade

    def run(*commands):
        variables = {**os.environ, "PYTHONPATH": str(copy)}
        return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, *commands], env=variables))

    return run


@pytest.fixture
def project(workspace, monkeypatch, request):
    with unpacked(*request.param) as expected:
        monkeypatch.chdir(place_of(request.param[0]))
        yield expected


def in_project(release, name):
    return pytest.mark.parametrize("project", [(release, name)], indirect=True, ids=[release])


@pytest.mark.slow
@in_project("b485a62", "finished")
def test_finished_runs_are_not_trained_again_and_a_new_folder_gets_the_new_defaults(project, later_ftpipe):
    # The first has no output=, and the last is a chain of recipes. The second round finds the folders as rewritten.
    runs, folders = [project["runs"][name] for name in ("plain", "sft", "recipe_chain")] * 2, runs_under("runs")
    shutil.rmtree(".ftpipe")
    *again, _ = later_ftpipe(*(run["command"] for run in runs), runs[0]["command"] + " output=fresh")
    assert again == [[str(Path(run["path"]).absolute()), []] for run in runs] and runs_under("runs") == folders
    for run in runs:
        assert_curves(run["path"], run["curves"])
    fresh = yaml.safe_load(Path("fresh/config.yaml").read_text())
    assert (fresh["method"]["rank"], fresh["train"]["lr"], fresh["train"]["epochs"]) == (8, 7e-4, 2)


@pytest.mark.slow
@in_project("b485a62", "interrupted")
def test_interrupted_runs_resume(project, later_ftpipe):
    runs = [project["interrupted"][name] for name in ("plain", "sft")]
    taken = [len(losses_of(run["path"])) for run in runs]
    for run, done, (path, steps) in zip(runs, taken, later_ftpipe(*(run["command"] for run in runs)), strict=True):
        assert (Path(path), steps[0]) == (Path(run["path"]).absolute(), done + 1)
        assert_curves(path, run["curves"])


@pytest.mark.slow
@in_project("6b36cf5", "project")
def test_the_first_releases_runs_stay_finished_or_resume(project, later_ftpipe):
    # Without output=, the release would have named the folder so.
    unnamed = Path("runs/full").rename(f"runs/run-{record_of('runs/full')['train_key'][:8]}")
    done = len(losses_of("runs/interrupted"))
    commands = f"{FINISHED['lora']} output=runs/lora", FINISHED["full"], f"{INTERRUPTED} output=runs/interrupted"
    named, found, resumed = later_ftpipe(*commands)
    assert named[1] == [] and found == [str(unnamed.absolute()), []] and resumed[1][0] == done + 1
    assert losses_of("runs/interrupted") == close_to(project["unbroken"])


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


def change_weights(folder):
    weights = load_file(f"{folder}/model.safetensors")
    save_file({name: tensor * 2 for name, tensor in weights.items()}, f"{folder}/model.safetensors", {"format": "pt"})


@in_project("b485a62", "interrupted")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("sft", lambda: append("rows.jsonl", Path("more.jsonl").read_text())),
        ("sft", lambda: change_weights("model")),
        ("sft", lambda: append("model/chat_template.jinja", "{# edited #}")),
        ("grpo", lambda: Path("rewards.py").write_text("def letters(completions, **_):\n    return [0.0] * 8\n")),
        ("distill", lambda: change_weights("teacher")),
    ],
    ids=["data", "model", "template", "rewards", "teacher"],
)
def test_a_command_whose_inputs_have_changed_is_another_run(project, name, change):
    frozen = project["interrupted"][name]
    before = record_of(frozen["path"])
    change()
    with pytest.raises(InputError, match="holds another training run"):
        ftpipe.run(frozen["command"].split())
    assert record_of(frozen["path"]) == before
