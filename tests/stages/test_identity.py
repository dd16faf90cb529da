"""The same command on the same folder is the same run, whatever the defaults have become. No other command is."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import ftpipe
from ftpipe import InputError
from ftpipe.cli.main import main
from ftpipe.config import hydra_app
from tests.support import Run, chat_rows, write_rows

OLD = {"method": {"rank": 4}, "train": {"lr": 1e-3, "epochs": 0.3}, "data": {"eval_rows": 4}}
NEW = {"method": {"rank": 2}, "train": {"lr": 3e-3, "epochs": 0.5}, "data": {"eval_rows": 6}}
each_output = pytest.mark.parametrize("output", [[], ["output=out"]], ids=["unset", "set"])


class Stop(Exception):
    pass


def set_defaults(defaults):
    """Write them into the copy of the bundled preset that every command here gets by default."""
    hydra_app._bundled_compositions.clear()
    preset = {**defaults, "method": {"name": "lora", **defaults["method"]}}
    Path("bundled/method/lora.yaml").write_text("# @package _global_\n" + yaml.safe_dump(preset))


@pytest.fixture
def command(pipeline):
    base = [line for line in pipeline.base if not line.startswith(("train.max_steps", "train.lr"))]
    return [*base, "device.fast_paths=false", "until=train"]


@pytest.fixture
def run(command, monkeypatch):
    monkeypatch.setattr(hydra_app, "CONF", shutil.copytree(hydra_app.CONF, Path("bundled").absolute()))
    monkeypatch.setattr(hydra_app, "_bundled_compositions", {})
    set_defaults(OLD)
    return lambda *more, **options: Run.of(ftpipe.run([*command, *more], **options))


def untrained(line):
    pytest.fail(f"step {line['step']} was trained")


def stop_at_two(line):
    if line["step"] == 2:
        raise Stop


def settings_of(run):
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    return {section: {name: config[section][name] for name in names} for section, names in OLD.items()}


@each_output
def test_a_finished_run_keeps_its_defaults_and_a_new_folder_gets_the_new_ones(run, command, output, capsys):
    first = run(*output)
    set_defaults(NEW)
    capsys.readouterr()
    again = run(*output)
    assert (again.path, again.executed, settings_of(again)) == (first.path, [], OLD)
    (note,) = [line for line in capsys.readouterr().err.splitlines() if "other defaults" in line]
    assert "method.rank=4 (now 2)" in note and "train.lr=0.001 (now 0.003)" in note and "another output=" in note
    assert main(["plan", *command, *output]) == 0
    assert "method.rank=4 (now 2)" in capsys.readouterr().err

    shutil.rmtree(".ftpipe")
    assert run(*output, on_step=untrained).losses == first.losses
    fresh = run("output=fresh")
    assert settings_of(fresh) == NEW and len(fresh.losses) > len(first.losses)


@each_output
def test_an_interrupted_run_resumes_under_its_own_defaults(run, output):
    unbroken = run("output=unbroken", "cache=other")
    with pytest.raises(Stop):
        run(*output, on_step=stop_at_two)
    set_defaults(NEW)
    resumed = run(*output)
    assert resumed.record["stages"]["train"]["reason"] == "from step 2" and resumed.losses == unbroken.losses


def test_an_override_makes_another_run_unless_it_resolves_to_the_same_values(run):
    typed = run("train.lr=2e-3", "output=out")
    for other in ([], ["train.lr=1e-3"], ["train.lr=2e-3", "method.rank=2"], ["train.lr=2e-3", "method=dora"]):
        with pytest.raises(InputError, match="holds another training run"):
            run(*other, "output=out")
    # Typing a default once must not tie the folder to a command that types it.
    assert run("train.lr=2e-3", "method.rank=4", "output=out").executed == []
    set_defaults(NEW)
    assert run("train.lr=2e-3", "output=out", on_step=untrained).losses == typed.losses


def test_typing_the_new_defaults_gives_a_second_run_and_leaves_the_plain_command_its_own(run):
    first = run()
    set_defaults({**OLD, "method": {"rank": 2}})
    second = run("method.rank=2")
    assert second.path != first.path and settings_of(second)["method"] == {"rank": 2}
    assert (run().path, run("method.rank=2").path) == (first.path, second.path)


def test_other_data_is_another_run_with_the_new_defaults(run, pipeline):
    first = run()
    set_defaults(NEW)
    write_rows(pipeline.data, chat_rows(41))
    other = run()
    assert other.path != first.path and settings_of(other) == NEW


@pytest.mark.parametrize("pick", ["method={}", "+experiment={}", "+recipe={}"])
def test_what_the_user_picks_by_name_is_no_default(run, pick):
    for folder in ("method", "experiment", "recipe"):
        Path("conf", folder).mkdir(parents=True)
        for name, alpha in (("a", 4), ("b", 8)):
            header = "" if folder == "recipe" else "# @package _global_\n"
            Path("conf", folder, f"{name}.yaml").write_text(f"{header}method: {{alpha: {alpha}}}\n")
    run(pick.format("a"), "train.max_steps=1", "output=out", config_dir="conf")
    with pytest.raises(InputError, match="holds another training run"):
        run(pick.format("b"), "train.max_steps=1", "output=out", config_dir="conf")


def test_a_continued_run_takes_the_changed_defaults_that_its_checkpoint_depends_on(run):
    first = run()
    set_defaults(NEW)
    continued = run(f"train.continue_from={first.path}")
    assert settings_of(continued) == {**OLD, "train": NEW["train"]}
    assert continued.losses[: len(first.losses)] == first.losses


def test_a_folder_cannot_switch_on_a_models_code(run):
    record = run("output=out").record
    record["identity"]["settings"]["model.trust_remote_code"] = True
    Path("out/run.json").write_text(json.dumps(record))
    run("output=out")
    assert yaml.safe_load(Path("out/config.yaml").read_text())["model"]["trust_remote_code"] is False


def test_targets_in_another_order_keep_their_folder_when_the_cache_is_deleted(run):
    first = run("method.targets=[q_proj,v_proj]", "output=first")
    assert run("method.targets=[v_proj,q_proj]", "output=second").executed == []
    shutil.rmtree(".ftpipe")
    second = run("method.targets=[v_proj,q_proj]", "output=second", on_step=untrained)
    assert (second.record["train_key"], second.losses) == (first.record["train_key"], first.losses)
