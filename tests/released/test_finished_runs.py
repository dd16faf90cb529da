"""A release's finished runs, most of whose settings were its defaults, stay the same runs with this checkout."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import ftpipe
from ftpipe.cli.main import main
from ftpipe.data.row_order import held_out_rows
from tests.released.interface import fields_of
from tests.released.project import (
    ON_CPU,
    assert_curves,
    assert_keeps,
    assert_recognizes_keys,
    close_to,
    expected_of,
    metrics_of,
    on_one_process,
    place_of,
    plain_logits,
    printed,
    record_of,
    releases_with,
    runs_under,
    unpacked,
)

RELEASES = releases_with("finished")
pytestmark = pytest.mark.xdist_group("released")
each_release = pytest.mark.parametrize("release", RELEASES, indirect=True)
each_run = pytest.mark.parametrize(
    ("release", "name"), [(each, name) for each in RELEASES for name in expected_of(each)["runs"]], indirect=["release"]
)
RESULTS = "train_key", "training", "data", "tokens_fingerprint", "lineage"
# These are measured again, on this CPU.
HELD_OUT_RESULTS = "eval_loss", "eval_rewards", "eval_distillation"
# The release held rows out by position, and trained these runs on twins of all or some of them.
HELD_OUT_TWINS = dict.fromkeys(("sft", "grpo", "distill", "qlora", "osft", "chained", "sharded"), "all")
HELD_OUT_TWINS["recipe_chain"] = "some"


@pytest.fixture(scope="module")
def release(request):
    with unpacked(request.param, "finished"):
        yield request.param


@pytest.fixture
def expected(release, workspace, monkeypatch):
    """What the release itself went on to compute. Its project is the current folder."""
    monkeypatch.chdir(place_of(release))
    return expected_of(release)


@pytest.fixture
def frozen(expected, name, workspace):
    """One run's part of that. Its folder is put back afterwards, since unpacking the project is slow."""
    folder = Path(expected["runs"][name]["path"]).absolute()
    copy = shutil.copytree(folder, workspace / "as-released")
    yield expected["runs"][name]
    shutil.rmtree(folder)
    shutil.move(copy, folder)


@pytest.fixture
def empty_cache(workspace, monkeypatch):
    monkeypatch.setenv("FTPIPE_CACHE", str(workspace / "cache"))


def untrained(line):
    pytest.fail(f"step {line['step']} was trained again")


def weights_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.safetensors")}


def assert_holds(recipe, released):
    """A recipe says all that the released one did."""
    recipe, released = yaml.safe_load(recipe), yaml.safe_load(released)
    assert OmegaConf.to_container(OmegaConf.merge(recipe, released)) == recipe


@each_release
def test_its_runs_and_its_cache_are_listed(expected):
    # A chain of recipes left a folder for its first run too.
    folders = runs_under("runs")
    assert {each["path"] for each in expected["runs"].values()} < set(folders)
    listed = {Path(each["path"]).name: each["status"] for each in json.loads(printed("runs", "--json"))}
    assert listed == {Path(each).name: "done" for each in folders}
    cached = {each["key"] for each in json.loads(printed("cache", "ls", "--json")) if each["kind"] == "train"}
    assert cached == {record_of(each)["train_key"] for each in [*folders, *expected["sweep"]["trials"]]}


@each_run
def test_its_command_finds_the_same_run_in_the_cache(frozen):
    folder = Path(frozen["path"])
    before, weights = record_of(folder), weights_in(folder)
    record = ftpipe.run(frozen["command"].split(), on_step=untrained)
    assert Path(record["path"]) == folder.absolute()
    # The other stages' entries may be rebuilt.
    assert record["stages"]["train"]["status"] == "cached"
    for field in RESULTS:
        assert record.get(field) == before.get(field), field
    for field in HELD_OUT_RESULTS:
        assert_keeps(record.get(field, {}), before.get(field, {}))
    assert weights_in(folder) == weights
    assert_curves(folder, frozen["curves"])


def copy_of_held_out_rows(folder, workspace):
    counts, path = record_of(folder)["data"], yaml.safe_load((folder / "config.yaml").read_text())["data"]["path"]
    lines = Path(path).read_text().splitlines(keepends=True)
    copy = workspace / "held-out.jsonl"
    copy.write_text("".join(lines[at] for at in held_out_rows(len(lines), counts["evaluation"]["read"])))
    return copy


@pytest.mark.slow_variants
@each_run
def test_without_its_cache_it_evaluates_exports_and_continues(frozen, name, empty_cache, workspace, capsys):
    folder = Path(frozen["path"])
    before = record_of(folder)
    rewards = [word for word in frozen["command"].split() if word.startswith("objective.rewards=")]
    metric = "reward" if rewards else "loss"
    if f"eval_{metric}" in frozen["curves"]:
        command = ["eval", str(folder), *rewards, "--json", "--score", "none"]
        if name in HELD_OUT_TWINS:
            assert main(command) == (2 if HELD_OUT_TWINS[name] == "all" else 0)
            assert "overlap the training rows, and are left out" in capsys.readouterr().err
            command += [f"data.path={copy_of_held_out_rows(folder, workspace)}", "data.split=train"]
        result = json.loads(printed(*command))
        recorded = before["eval_loss"]
        if rewards:
            recorded = {side: figures["reward"] for side, figures in before["eval_rewards"].items()}
        assert {"before": result["base"][metric], "after": result["tuned"][metric]} == close_to(recorded)
    shutil.rmtree(folder / "merged", ignore_errors=True)
    printed("export", folder, "export.formats=[merged]")
    assert record_of(folder)["exports"]["merged"]["check"]["status"] == "passed"
    assert plain_logits(folder / "merged") == close_to(frozen["logits"])
    printed("continue", folder, *frozen["continued"]["with"], f"output={workspace}/continued", "until=train")
    assert_curves(workspace / "continued", frozen["continued"]["curves"])


@pytest.mark.slow_variants
@each_run
def test_without_its_cache_its_command_trains_nothing(frozen, empty_cache):
    before = record_of(frozen["path"])
    record = ftpipe.run([*on_one_process(frozen["command"]), "until=train"], on_step=untrained)
    assert Path(record["path"]) == Path(frozen["path"]).absolute()
    assert (record["train_key"], record["tokens_fingerprint"]) == (before["train_key"], before["tokens_fingerprint"])
    assert_curves(frozen["path"], frozen["curves"])


@pytest.mark.slow_variants
@each_run
def test_its_shared_recipe_reproduces_its_curves(frozen, name, empty_cache, workspace):
    before = record_of(frozen["path"])
    line = [f"+recipe={name}.yaml", *ON_CPU.split(), *frozen["beside_its_recipe"], f"output={workspace}/again"]
    record = ftpipe.run([*line, "until=train"])
    assert set(record["reproduction"].values()) == {"matches"} and len(record["reproduction"]) >= 3
    assert record["tokens_fingerprint"] == before["tokens_fingerprint"]
    assert_curves(record["path"], frozen["curves"])
    assert fields_of(metrics_of(frozen["path"])[0]) <= fields_of(metrics_of(record["path"])[0])
    assert_holds(printed("share", frozen["path"]), Path(f"{name}.yaml").read_text())


@each_release
def test_a_recipe_asks_for_the_version_that_wrote_it(expected):
    # An old run's folder gains this version's settings when its command is repeated.
    recipe = printed("share", expected["runs"]["sft"]["path"])
    assert f"(ftpipe {metadata.version('ftpipe')} or later)" in recipe.splitlines()[0]


@each_release
def test_its_sweep_trains_nothing_and_keeps_its_winner(expected):
    sweep = expected["sweep"]
    records = ftpipe.sweep(sweep["command"].split(), on_step=untrained)
    assert Path(records[0]["path"]).name == Path("sweep/best").resolve().name == sweep["best"]
    assert runs_under("sweep") == sorted(sweep["trials"])
    for path, trial in sweep["trials"].items():
        assert record_of(path)["status"] == trial["status"]
        assert_curves(path, trial["curves"])
    assert_holds(printed("share", "sweep"), Path("sweep.yaml").read_text())


@each_release
def test_its_sweeps_shared_recipe_prunes_the_same_trials(expected, empty_cache, workspace):
    sweep = expected["sweep"]
    records = ftpipe.sweep(["+recipe=sweep.yaml", *ON_CPU.split(), f"output={workspace}/again"])
    by_alpha = {record["swept"]["method.alpha"]: record for record in records}
    assert sorted(trial["status"] for trial in sweep["trials"].values()) == ["done", "pruned", "pruned"]
    for path, trial in sweep["trials"].items():
        record = by_alpha[yaml.safe_load(Path(path, "config.yaml").read_text())["method"]["alpha"]]
        assert record["status"] == trial["status"]
        assert_curves(record["path"], trial["curves"])


@each_release
def test_its_train_keys_are_recognized(release, workspace):
    # Keying leaves a cache, which must stay out of the project that other tests list.
    for path in [place_of(release) / "model", *place_of(release).glob("*.jsonl")]:
        (workspace / path.name).symlink_to(path)
    assert_recognizes_keys(expected_of(release)["keys"])
