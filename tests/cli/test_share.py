"""`ftpipe share`, and the recipe that it prints in another folder."""

import hashlib
import json
import os
import random
import re
import shutil
from itertools import count
from pathlib import Path

import pytest
import yaml

import ftpipe
from ftpipe.cli.main import main
from ftpipe.config.schema import SETTINGS
from ftpipe.pipeline.setting_declarations import RUNTIME, by_key
from ftpipe.runs.settings import Config
from tests.support import CHATML, Run, chat_rows, tiny_model, write_rows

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


def sent(run, capsys):
    """Share a run, copy what that says to send into a new folder, and go there. Return the recipe and the message."""
    capsys.readouterr()
    assert main(["share", str(run)]) == 0
    recipe, message = capsys.readouterr()
    here, there = Path.cwd(), Path.cwd().with_name(f"{Path.cwd().name}-sent")
    for each in re.search(r"Send (.*) with it", message)[1].split(" and "):
        source, name = found.groups() if (found := re.fullmatch(r"(.*) \(as (.*)\)", each)) else (each, each)
        (there / name).parent.mkdir(parents=True, exist_ok=True)
        if Path(source).is_dir():
            shutil.copytree(source, there / name, dirs_exist_ok=True)
        else:
            shutil.copy(source, there / name)
    assert str(here.parent) not in recipe
    os.chdir(there)
    here.rename(here.with_name(f"{here.name}-gone"))
    Path("shared.yaml").write_text(recipe, encoding="utf-8")
    return recipe, message


def keys_in(folder):
    """The keys of every run in a folder, with the evaluation rows, which no key of training holds."""
    records = [json.loads(each.read_text()) for each in Path(folder).glob("*/run.json")]
    return {(each["train_key"], each["stages"]["tokenize"]["key"], *each["eval_data_fingerprint"]) for each in records}


@pytest.fixture
def project(pipeline):
    (pipeline.folder / "project").mkdir()
    os.chdir(pipeline.folder / "project")
    return [*HERE, "train.max_steps=1", "train.batch_size=2", "train.lr=1e-3"]


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_sharing_and_running_gives_the_same_keys_whatever_the_files_are_called(project, capsys, seed):
    rng, numbers = random.Random(seed), count()
    folders = ["", "a/", "A/", "b/", "a/b/", "b/a/"]
    files = rng.sample([folder + name for folder in folders for name in ("rows.jsonl", "Rows.jsonl")], 7)
    models = rng.sample([f"./{folder}{name}" for folder in folders for name in ("final", "Final")], 3)
    templates = rng.sample([f"{folder}chat.jinja" for folder in folders], 2)

    def rows():
        start = 4 * next(numbers)
        return write_rows(files.pop(), chat_rows(start + 4)[start:])

    def data():
        return rng.choice(["{0}", "[{0},{1}]", "[{{path:{0},weight:2}},{{path:{1},weight:1}}]"]).format(rows(), rows())

    def model():
        tiny_model(name := models.pop(), rms_norm_eps=10.0 ** -next(numbers))
        return name

    def template():
        Path(name := templates.pop()).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{next(numbers)}{CHATML}")
        return name

    first = [*project, f"model.name={model()}", f"data.path={data()}", f"data.eval_path={rows()}"]
    first += [f"model.chat_template={template()}", "objective=distill", f"objective.teacher={model()}"]
    if seed % 3 == 0:
        run = ftpipe.run(first)["path"]
    elif seed % 3 == 1:
        later = f"data.path={data()}", f"data.eval_path={rows()}", f"model.chat_template={template()}"
        run = ftpipe.run([*project, f"model.name={ftpipe.run(first)['path']}", *later])["path"]
    else:
        key, other = rng.choice([("data.path", rows), ("model.name", model), ("model.chat_template", template)])
        assert main(["-m", *(f"{line},{other()}" if line.startswith(f"{key}=") else line for line in first)]) == 0
        run = "runs"
    before = keys_in("runs")
    assert "system prompt" not in sent(run, capsys)[1]
    assert main(["+recipe=shared.yaml", *HERE]) == 0
    assert keys_in("runs") == before and len(before) == min(seed % 3 + 1, 2)


def test_a_sweep_keeps_its_files_and_its_texts_and_names_its_system_prompts(pipeline, project, capsys):
    for folder, rows in {"a": 8, "b": 9}.items():
        write_rows(f"{folder}/train.jsonl", chat_rows(rows))
    swept = "data.path=a/train.jsonl,b/train.jsonl", r"data.system='Dear \${name} \\ 1',null"
    assert main(["-m", *project, f"model.name={pipeline.model}", "data.eval_rows=0", *swept]) == 0
    before = keys_in("runs")
    recipe, message = sent("runs", capsys)
    assert {"./a/train.jsonl", "./b/train.jsonl"} < {*needs(recipe)} and "holds a system prompt" in message
    assert main(["+recipe=shared.yaml", *HERE]) == 0 and keys_in("runs") == before and len(before) == 4


@pytest.mark.slow
def test_a_run_as_the_teacher_or_as_a_swept_model_is_sent_as_its_folder(pipeline, project, capsys):
    project += [f"data.path={write_rows('rows.jsonl', chat_rows(8))}", "data.eval_rows=2"]
    shutil.copytree(pipeline.model, "base")
    ftpipe.run([*project, "model.name=base", "output=do", "train.max_steps=3", "train.save_every=1", "data.system=Hi"])
    assert main(["-m", *project, "model.name=base,do", "objective=distill", "objective.teacher=do@2"]) == 0
    before = keys_in("runs")
    recipe, _ = sent("runs", capsys)
    assert {*needs(recipe)} == {"./base", "./do", "./rows.jsonl"} and "teacher: ./do@2" in recipe
    assert main(["+recipe=shared.yaml", *HERE]) == 0 and keys_in("runs") == before and len(before) == 2


def test_a_setting_that_follows_a_swept_one_is_not_dropped(pipeline, capsys):
    swept = "method.rank=2,4", "method.alpha=${method.rank}", "train.max_steps=1"
    assert main(["-m", *pipeline.overrides(*HERE, *swept)]) == 0
    assert main(["share", "runs"]) == 2 and "The trials differ in method.alpha" in capsys.readouterr().err


def test_one_file_that_two_runs_read_differently_is_sent_once(pipeline, shared):
    pipeline.run(*HERE, "output=first", "data.split='train[:20]'")
    second = pipeline.run(*HERE, "output=second", "model.name=first", "data.split='train[20:]'")
    assert {*needs(shared(second.path))} == {"./data.jsonl", f"./{pipeline.model.name}"}
