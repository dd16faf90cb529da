"""What users stored with 6b36cf5, and what they wrote against any release, works with this checkout."""

import json
import re
import shutil
import tarfile
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import ftpipe
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.recipe_layers import saved_layer
from ftpipe.pipeline.cache_store import FORMAT as STORE_FORMAT
from ftpipe.pipeline.setting_declarations import setting, settings_of, spec_of
from ftpipe.runs import migrations
from ftpipe.runs.run import FORMAT as RUN_FORMAT
from ftpipe.runs.run import Run as StoredRun
from ftpipe.runs.settings import Config
from ftpipe.training.checkpoints import FORMAT as CHECKPOINT_FORMAT
from ftpipe.training.settings import TrainSettings
from tests.released.interface import fields_of, interface
from tests.released.project import (
    FINISHED,
    HERE,
    INTERRUPTED,
    PLACE,
    assert_keeps,
    assert_recognizes_keys,
    close_to,
    losses_of,
    plain_logits,
    printed,
    record_of,
    unpacked,
)
from tests.support import ROOT, Run

RELEASES = sorted(path.parent.name for path in HERE.glob("*/expected.json"))
pytestmark = pytest.mark.xdist_group("released")
each_run = pytest.mark.parametrize("name", FINISHED)


@pytest.fixture
def expected(workspace, monkeypatch):
    """What 6b36cf5 itself went on to compute. Its project is the current folder."""
    with unpacked("6b36cf5", "project") as expected:
        monkeypatch.chdir(PLACE)
        yield expected


def test_every_release_is_frozen():
    headings = re.findall(r"^## (\S+)(?: \((\w+)\))?$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    (version, commit), *earlier = headings
    assert f'\nversion = "{version}"\n' in (ROOT / "pyproject.toml").read_text()
    # The newest version has no commit until it is released.
    assert sorted([each for _, each in earlier] + ([commit] if commit else [])) == RELEASES


def test_every_stored_format_is_frozen():
    found = {"run.json": set(), "store.json": set(), "state.json": set()}
    for path in HERE.glob("*/*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in archive:
                if (name := Path(member.name).name) in found:
                    found[name].add(json.load(archive.extractfile(member))["format"])
    assert RUN_FORMAT in found["run.json"] and STORE_FORMAT in found["store.json"]
    assert found["state.json"] == set(range(1, CHECKPOINT_FORMAT + 1))


@each_run
def test_its_command_finds_the_training_cached_and_keeps_the_record(expected, name):
    folder = Path("runs", name)
    before, losses = record_of(folder), losses_of(folder)
    migrated = StoredRun(folder).record
    assert record_of(folder) == before, "opening a run wrote to it"
    weights = {path: path.read_bytes() for path in folder.rglob("*.safetensors")}
    run = Run.of(ftpipe.run([*FINISHED[name].split(), f"output={folder}"]))
    # The rows are tokenized and the exports are written again. CHANGELOG.md says so.
    assert "train" not in run.executed and run.record["stages"]["train"]["key"] == before["train_key"]
    for field in ("train_key", "training", "tokens", "tokens_fingerprint"):
        assert run.record.get(field) == before.get(field), field
    for field in ("data", "eval_loss"):
        assert_keeps(run.record[field], before[field])
    # The migration only adds to their entries.
    for field in ("lineage", "evaluations"):
        assert run.record.get(field) == migrated.get(field), field
        for now, then in zip(run.record.get(field, []), before.get(field, []), strict=True):
            assert_keeps(now, then)
    assert run.losses == losses and weights == {path: path.read_bytes() for path in weights}


@pytest.mark.slow_variants
@each_run
def test_without_its_cache_a_run_evaluates_exports_and_continues(expected, name):
    shutil.rmtree(".ftpipe")
    folder, wanted = Path("runs", name), expected["runs"][name]
    before = record_of(folder)
    result = json.loads(printed("eval", folder, "--json", "--score", "none"))
    assert {"before": result["base"]["loss"], "after": result["tuned"]["loss"]} == close_to(before["eval_loss"])
    shutil.rmtree(folder / "merged", ignore_errors=True)
    printed("export", folder, "export.formats=[merged]")
    assert record_of(folder)["exports"]["merged"]["check"]["status"] == "passed"
    assert plain_logits(folder / "merged") == close_to(wanted["logits"])
    printed("continue", folder, "train.max_steps=6", "output=continued")
    assert losses_of("continued") == close_to(wanted["continued"])


@pytest.mark.slow_variants
@each_run
def test_its_shared_recipe_reproduces_a_run_with_every_field_of_its_record(expected, name):
    shutil.rmtree(".ftpipe")
    before = record_of(f"runs/{name}")
    # A recipe names its files as lying beside it.
    Path("lora").symlink_to("runs/lora")
    run = Run.of(ftpipe.run([f"+recipe={name}.yaml", "device=cpu", "device.precision=fp32", "device.threads=1"]))
    assert set(run.record["reproduction"].values()) == {"matches"} and "eval_loss" in run.record["reproduction"]
    assert run.losses == close_to(losses_of(f"runs/{name}"))
    assert run.record["tokens_fingerprint"] == before["tokens_fingerprint"]
    # Later commands added these to one run, and the last is named after the user's files.
    others = (*(["evaluations", "exports.merged"] if name == "lora" else []), "data_commits.")
    assert {field for field in fields_of(before) if not field.startswith(others)} <= fields_of(run.record)
    first_line = json.loads(Path("runs", name, "metrics.jsonl").read_text().splitlines()[0])
    assert fields_of(first_line) <= fields_of(run.metrics[0])
    # And the old folder still gives that recipe.
    released, shared = Path(f"{name}.yaml").read_text(), printed("share", f"runs/{name}")
    if name == "chained":
        # The release gave the earlier run's recipe in comments. It now stands in the place of that run's folder.
        earlier = yaml.safe_load("\n".join(line[1:] for line in released.splitlines() if line.startswith("#   ")))
        wanted = {**yaml.safe_load(released), "model": {"recipe": earlier}}
        assert fields_of(wanted) <= fields_of(yaml.safe_load(shared))
        assert OmegaConf.merge(yaml.safe_load(shared), wanted) == yaml.safe_load(shared)
    else:
        assert set(released.splitlines()[1:]) <= set(shared.splitlines())


def test_a_stored_evaluation_is_found_again(expected):
    (stored,) = record_of("runs/lora")["evaluations"]
    printed("eval", "runs/lora", "--max-new-tokens", 4)
    (again,) = record_of("runs/lora")["evaluations"]
    assert_keeps(again, stored)
    assert [path.name for path in Path("runs/lora/evaluations").iterdir()] == [f"{stored['id']}.jsonl"]
    printed("eval", "runs/lora", "--max-new-tokens", 4)
    printed("eval", "runs/lora", "--max-new-tokens", 2)
    assert [each["id"] == stored["id"] for each in record_of("runs/lora")["evaluations"]] == [True, False]


def test_an_interrupted_run_resumes_to_the_unbroken_runs_losses(expected):
    done = len(losses_of("runs/interrupted"))
    run = Run.of(ftpipe.run([*INTERRUPTED.split(), "output=runs/interrupted"]))
    assert run.record["stages"]["train"]["reason"] == f"from step {done}" and 0 < done < 40
    assert run.losses == close_to(expected["unbroken"])


def test_its_runs_and_its_cache_are_listed(expected):
    listed = {Path(each["path"]).name for each in json.loads(printed("runs", "--json"))}
    assert listed == {*FINISHED, "interrupted"}
    kinds = [each["kind"] for each in json.loads(printed("cache", "ls", "--json"))]
    assert kinds.count("train") == len(listed)


def test_its_train_keys_are_recognized(expected):
    assert_recognizes_keys(expected["keys"])


@pytest.mark.parametrize("release", RELEASES)
def test_its_interface_has_only_grown(release):
    frozen, current = json.loads((HERE / release / "interface.json").read_text()), interface()
    defaults = frozen.pop("defaults")
    assert current["defaults"].keys() >= defaults.keys()
    # A default may change, as long as the migration knows what it was.
    unpinned = "model.name", "device.kind", "device.precision", "method.legacy_experts"
    for key, default in defaults.items():
        if settings_of(Config)[key].shapes_training and key not in unpinned:
            assert migrations._DEFAULTS.get(key) == default, key
    for part, members in frozen.items():
        for name, items in members.items():
            assert set(items) <= set(current[part][name]), f"{part} of {name}"
    assert current["python"]["run"][0] == frozen["python"]["run"][0]


def test_a_new_setting_changes_no_key_at_its_neutral_value():
    @dataclass(frozen=True)
    class LaterTrain(TrainSettings):
        label_smoothing: float = setting(0.1, "A setting of some later release.", "train", neutral=0.0)

    @dataclass(frozen=True)
    class Later(Config):
        train: LaterTrain

    config = compose(HydraApp(), ["data.path=rows.jsonl"]).config
    sections = {each.name: getattr(config, each.name) for each in fields(config)}
    later = Later(**{**sections, "train": LaterTrain(**vars(config.train))})
    assert spec_of(later, "train") == {**spec_of(config, "train"), "train.label_smoothing": 0.1}
    neutral = replace(later, train=replace(later.train, label_smoothing=0.0))
    assert spec_of(neutral, "train") == spec_of(config, "train")


def test_a_run_that_auto_gave_fp32_on_a_t4_stays_in_fp32(expected):
    folder = Path("runs/lora")
    settings = (folder / "config.yaml").read_text()
    (folder / "config.yaml").write_text(settings.replace("precision: fp32", "precision: auto"))
    assert saved_layer(StoredRun.open(str(folder)), lambda key: True).values["device.precision"] == "auto"
    (folder / "run.json").write_text(json.dumps({**record_of(folder), "device": "cuda"}))
    assert saved_layer(StoredRun.open(str(folder)), lambda key: True).values["device.precision"] == "fp32"
