"""`ftpipe share`, and the recipe that it prints in another folder."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

import ftpipe
from ftpipe.cli.main import main
from ftpipe.config.schema import SETTINGS
from ftpipe.pipeline.setting_declarations import RUNTIME, by_key
from ftpipe.runs.settings import Config
from tests.support import Run, chat_rows, tiny_model, write_rows

HERE = ["device=cpu", "device.precision=fp32", "device.threads=1", "device.fast_paths=false", "until=train"]


@pytest.fixture
def shared(pipeline, capsys):
    """Goes to another folder, with the recipe and what it says that it needs."""

    def share(run):
        capsys.readouterr()
        assert main(["share", str(run)]) == 0
        text, elsewhere = capsys.readouterr().out, pipeline.folder / "elsewhere"
        shutil.copytree(pipeline.model, elsewhere / pipeline.model.name)
        for path in pipeline.folder.glob("*.jsonl"):
            shutil.copy(path, elsewhere)
        os.chdir(elsewhere)
        Path("shared.yaml").write_text(text, encoding="utf-8")
        return text

    return share


def needs(recipe):
    return recipe.splitlines()[1].partition("beside it: ")[2].split(", ")


def again(*more):
    return Run.of(ftpipe.run(["+recipe=shared.yaml", *HERE, *more]))


@pytest.mark.shows(
    "expect.data", "expect.eval_data", "expect.model", "expect.tokens", "expect.eval_loss", "expect.band"
)
def test_it_reproduces_the_run_elsewhere_and_says_what_differs(pipeline, shared, capsys):
    os.environ["HF_TOKEN"] = "hf_secret"
    system = r"1e5 \${not.a.var} é: 'x' #y"
    held_out = write_rows(pipeline.folder / "held_out.jsonl", chat_rows(44)[40:])
    run = pipeline.run(
        *HERE, f"data.eval_path={held_out}", f"data.system={system}", "train.lr=1e-2", "train.log_every=1"
    )
    text = shared(run.path)
    assert not re.search(rf"hf_secret|device|log_every|{pipeline.folder.parent}", text) and text.count("\n") < 60
    pinned = by_key(yaml.safe_load(text), Config)
    for key, value in by_key(yaml.safe_load((run.path / "config.yaml").read_text()), Config).items():
        is_idle = value in (None, {}) or key.startswith(("device.", "export.")) or not SETTINGS[key].rules.in_recipes
        assert key in pinned or is_idle or RUNTIME in SETTINGS[key].rules.shapes, key

    repeated = again()
    assert (repeated.losses, repeated.record["train_key"]) == (run.losses, run.record["train_key"])
    assert "This reproduces the shared run" in capsys.readouterr().err

    def differing(*more):
        return {name for name, outcome in again(*more).record["reproduction"].items() if outcome == "differs"}

    assert differing("train.lr=1e-5") == {"eval_loss"} and "outside the shared run's band" in capsys.readouterr().err
    assert differing("train.lr=1e-5", "expect.band=5") == set()
    assert differing("data.system=Other.", "expect.band=5") == {"tokens"}
    assert differing(f"model.name={tiny_model('other', rms_norm_eps=0.1)}", "expect.band=5") == {"model"}
    write_rows("held_out.jsonl", chat_rows(43)[40:])
    write_rows("data.jsonl", chat_rows(39))
    assert differing("expect.band=5") == {"data", "eval_data", "tokens"}
    assert "The data differs from the shared run's" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.shows("expect.train_loss", "train.continue_recipe")
def test_one_file_and_one_command_rebuild_a_chained_and_continued_run(pipeline, shared):
    pipeline.run(*HERE, "output=first", "train.lr=1e-2", "data.eval_rows=0", "train.save_every=1")
    pipeline.run(*HERE, "output=second", "model.name=first@2", "train.lr=1e-2", "data.eval_rows=0")
    assert main(["continue", "second", "train.max_steps=5", "output=third", "until=train"]) == 0
    third = Run.of({**json.loads(Path("third/run.json").read_text()), "path": Path("third").absolute()})
    shared("third")
    repeated = again()
    assert repeated.record["reproduction"] == dict.fromkeys(["data", "tokens", "train_loss"], "matches")
    assert repeated.losses == third.losses and again().executed == []


@pytest.mark.parametrize(
    ("change", "folder"),
    [
        ("none", "old"),
        pytest.param("the earlier run is gone", "first", marks=pytest.mark.slow),
        pytest.param("the file was replaced", "first", marks=pytest.mark.slow),
    ],
)
def test_an_earlier_run_s_file_of_the_same_name_is_kept_apart(pipeline, shared, change, folder):
    earlier = write_rows(pipeline.folder / "old" / "data.jsonl", chat_rows(30))
    if change == "the file was replaced":
        shutil.copy(earlier, pipeline.data)
    pipeline.run(*HERE, "output=first", f"data.path={pipeline.data if change == 'the file was replaced' else earlier}")
    write_rows(pipeline.data, chat_rows(40))
    second = pipeline.run(*HERE, "output=second", "model.name=first")
    if change == "the earlier run is gone":
        shutil.rmtree("first")
    needed = needs(shared(second.path))
    shutil.copytree(earlier.parent, folder, dirs_exist_ok=True)
    if change == "the earlier run is gone":
        shutil.copytree(pipeline.model, Path(folder, pipeline.model.name))
    assert {"./data.jsonl", f"./{folder}/data.jsonl"} <= {*needed} and all(map(os.path.exists, needed))
    assert again().losses == second.losses


@pytest.mark.slow
def test_a_sweep_is_shared_as_a_recipe_that_sweeps(pipeline, shared, capsys):
    def keys(folder):
        return {json.loads(each.read_text())["train_key"] for each in Path(folder).glob("*/run.json")}

    swept = "method=lora,full", "data.system='One, two.',a", "sweep.halving=4"
    assert main(["-m", *pipeline.overrides(*HERE, *swept, "output=out")]) == 0
    before = keys("out")
    shared("out")
    assert main(["plan", "+recipe=shared.yaml", *HERE]) == 0 and "first of the recipe's 4" in capsys.readouterr().err
    assert main(["+recipe=shared.yaml", *HERE]) == 0 and capsys.readouterr().out.count("pruned") == 3
    assert keys("runs") == before and len(before) == 4


def test_a_hub_model_is_pinned_to_its_commit_and_an_unfinished_run_is_refused(pipeline, capsys):
    run = pipeline.run(*HERE)
    record = json.loads((run.path / "run.json").read_text())
    record["model"] |= {"name": "owner/model", "revision": "0123e5"}
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace(str(pipeline.model), "owner/model"))
    record["written"]["config.yaml"] = hashlib.sha256(config.read_bytes()).hexdigest()
    (run.path / "run.json").write_text(json.dumps(record))
    assert main(["share", str(run.path)]) == 0
    Path("shared.yaml").write_text(capsys.readouterr().out)
    assert main(["--cfg=job", "+recipe=shared.yaml"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["revision"] == "0123e5"
    assert main(["share", str(pipeline.run("until=tokenize", "seed=1").path)]) == 2
