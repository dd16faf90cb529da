"""A run knows its format, and its folder is the user's."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import ftpipe
from ftpipe.cli.main import main
from ftpipe.commands import eval as evaluating
from ftpipe.open_model import open_run
from ftpipe.runs.run import Run
from tests.released.project import printed, record_of
from tests.support import chat_rows, write_rows
from tests.training.test_resume import at_step

QUICK = "device.fast_paths=false", "train.lr=1e-2", "output=runs/a"
COLUMNS = "data.columns={prompt:text,answer:label}"


def tuned_loss(*arguments):
    return json.loads(printed("eval", *arguments, "--score=none", "--json"))["tuned"]["loss"]


@pytest.fixture
def classifier(pipeline):
    shutil.copytree(pipeline.model, "model")
    rows = [{"text": row["question"], "label": row["answer"]} for row in chat_rows(44)]
    write_rows(pipeline.data, rows[:40]), write_rows("test.jsonl", rows[40:])
    return pipeline.run(*QUICK, "model.name=model", COLUMNS, "data.system=Sort it.", "data.eval_path=test.jsonl")


def test_eval_uses_the_runs_columns_system_prompt_and_template(classifier):
    expected = pytest.approx(classifier.record["eval_loss"]["after"], abs=1e-5)
    Path("model/chat_template.jinja").write_text("Other. " + Path("model/chat_template.jinja").read_text())
    assert tuned_loss("runs/a") == expected and tuned_loss("runs/a", "data.path=test.jsonl") == expected
    # A file without those columns is detected.
    assert tuned_loss("runs/a", f"data.path={write_rows('other.jsonl', chat_rows(44)[40:])}") == expected
    assert tuned_loss("runs/a", "data.path=test.jsonl", "data.system=null") != expected


def test_a_chained_run_takes_its_parents_format_unless_told_otherwise(pipeline, classifier):
    def chained(*more):
        return pipeline.run(*QUICK[:2], "model.name=runs/a", "data.eval_path=test.jsonl", "until=train", *more)

    expected = pytest.approx(classifier.record["eval_loss"]["after"], abs=1e-4)
    assert chained().record["eval_loss"]["before"] == expected
    without = chained("data.system=null")
    assert without.record["eval_loss"]["before"] != expected and "system: null" in printed("share", without.path)
    text = write_rows("text.jsonl", [{"text": row["answer"]} for row in chat_rows(9)])
    assert not chained(f"data.path={text}", "data.eval_path=null").record["tokens"]["is_chat"]


@pytest.mark.usefixtures("warm_cache")
def test_edits_survive_a_repeated_command_and_a_changed_export(pipeline):
    folder = pipeline.run(*QUICK).path
    edited = {
        folder / "adapter" / name: text for name, text in (("README.md", "Mine"), ("generation_config.json", "{}"))
    }
    for path, text in edited.items():
        path.write_text(text)
    (folder / "tokenizer/chat_template.jinja").write_text("Mine too")
    pipeline.run(*QUICK)
    assert not list(folder.rglob("*.new")) and (folder / "tokenizer/chat_template.jinja.old").read_text() == "Mine too"
    assert main(["export", "runs/a", "export.formats=[adapter,merged]"]) == 0
    assert {path: path.read_text() for path in edited} == edited
    assert "Check of `merged`" in (folder / "adapter/README.md.new").read_text()


@pytest.mark.parametrize("name", ["config.yaml", "tokenizer/chat_template.jinja"])
@pytest.mark.usefixtures("warm_cache")
def test_an_edited_setting_or_template_is_never_taken_for_what_was_trained(pipeline, capsys, name):
    path = pipeline.run(*QUICK).path / name
    path.write_text(path.read_text().replace("alpha: 32", "alpha: 320").replace("assistant", "bot"))
    for command in (["eval", "runs/a"], ["export", "runs/a"], pipeline.overrides("model.name=runs/a")):
        assert main(command) == 2 and f"{name} was edited" in capsys.readouterr().err
    pipeline.run(*QUICK)
    assert main(["export", "runs/a"]) == 0


def test_eval_filters_another_file_as_training_did(pipeline):
    write_rows(pipeline.data, [{**row, "label": number % 4 > 0} for number, row in enumerate(chat_rows(40))])
    pipeline.run(*QUICK, "data.filter.label=true")
    files = pipeline.data, write_rows("plain.jsonl", chat_rows(8))
    options = "data.split=train", "--score=none", "--json"
    assert [json.loads(printed("eval", "runs/a", f"data.path={each}", *options))["rows"] for each in files] == [30, 8]


def test_commands_on_one_run_keep_each_others_records_whatever_their_caches(pipeline):
    pipeline.run(*QUICK)
    with (
        open_run("runs/a", ["cache=one"]) as first,
        open_run("runs/a", ["cache=two", "export.formats=[merged]"], ["export"]) as second,
        open_run("runs/a", ["cache=one", "eval.score=exact", "eval.max_new_tokens=2"], evaluating.READS) as third,
    ):
        evaluating.compare_with_base(first)
        second.export()
        evaluating.compare_with_base(third)
    record = record_of("runs/a")
    assert (len(record["evaluations"]), list(record["exports"])) == (2, ["adapter", "merged"])


@pytest.mark.usefixtures("warm_cache")
def test_a_step_is_evaluated_while_training_goes_on_and_ends(pipeline, monkeypatch):
    opening = open_run("runs/a@1", [])
    opened = []

    def open_it(_):
        opened.append(opening.__enter__())
        assert tuned_loss("runs/a@1") > 0

    at_step(monkeypatch, 2, open_it)
    pipeline.run(*QUICK, "train.save_every=1", "train.keep_checkpoints=1")
    assert len(record_of("runs/a")["evaluations"]) == 1 and list(Run.open("runs/a").checkpoints()) == [3]
    result = evaluating.compare_with_base(opened[0]).result
    opening.__exit__(None, None, None)
    assert (result["step"], record_of("runs/a")["status"]) == (1, "done")


@pytest.mark.usefixtures("warm_cache")
def test_a_sweep_over_an_exports_format_keeps_each_file(pipeline):
    assert main(["-m", *pipeline.overrides(*QUICK, "export.formats=[merged]", "export.precision=fp32,fp16")]) == 0
    found = {json.loads(path.read_text())["dtype"] for path in Path("runs/a").glob("*/merged/config.json")}
    assert found == {"float32", "float16"}


@pytest.mark.parametrize("output", [[], ["output=out/mine"]])
def test_a_project_can_be_moved(pipeline, output):
    shutil.copytree(pipeline.model, "old/model")
    shutil.copy(pipeline.data, "old")
    os.chdir("old")
    run = pipeline.run(*QUICK[:2], "model.name=model", f"data.path={Path('data.jsonl').absolute()}", *output)
    os.chdir("..")
    Path("old").rename("new")
    moved = Path("new", run.path.relative_to(pipeline.folder / "old"))
    assert tuned_loss(moved) == pytest.approx(run.record["eval_loss"]["after"])
    assert main(["export", str(moved)]) == main(["continue", str(moved), "train.max_steps=4", "output=more"]) == 0
    assert json.loads((moved / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "./model"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.path=~nobody-here/x"], "Cannot use the path"),
        (["data.path=" + "x" * 300], "Cannot use the path"),
        (["model.name=" + "x" * 300], "Cannot use the path"),
        (["output=~nobody-here/x"], "Cannot use the path"),
        (["method.rank=100000000"], "at most 65536"),
        (["train.save_every=2.5"], "a whole number, or a share"),
    ],
)
def test_odd_input_gets_a_message(pipeline, capsys, arguments, message):
    assert main(pipeline.overrides(*arguments)) == 2 and message in capsys.readouterr().err


@pytest.mark.usefixtures("warm_cache")
def test_rough_edges_of_a_finished_run(pipeline, capsys):
    pipeline.run(*QUICK)
    if Path("/dev/full").exists():
        with Path("/dev/full").open("w") as full:
            done = pipeline.command("share", "runs/a", stdout=full)
        assert done.returncode == 1 and "No space left" in done.stderr and "Traceback" not in done.stderr
    done = pipeline.command("share", "runs/a", fresh=True, stdout=subprocess.DEVNULL, preexec_fn=lambda: os.close(1))
    assert done.returncode == 1 and "standard output" in done.stderr and "Traceback" not in done.stderr
    with pytest.raises(ftpipe.InputError, match="keeps no checkpoint of step 0"):
        pipeline.run("train.continue_from=runs/a@0", "train.max_steps=5")
    pipeline.run(*QUICK, "train.eval_every=1")
    assert "train.eval_every gives no curve" in capsys.readouterr().err
    shutil.rmtree("runs/a/tokenizer")
    assert main(["eval", "runs/a"]) == 2 and "has lost its tokenizer/" in capsys.readouterr().err


def test_an_escape_in_a_files_name_does_not_reach_the_terminal(pipeline, capsys):
    shutil.copy(pipeline.data, "a\x1b[2J.jsonl")
    assert main(["inspect", *pipeline.overrides("data.path=a*.jsonl")]) == 0
    said = "".join(capsys.readouterr())
    assert "\x1b" not in said and "\\x1b[2J" in said
