"""`ftpipe.run`, `sweep` and `load` with Python's own objects, also in a notebook."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset

import ftpipe
from ftpipe import InputError
from ftpipe.config.api_arguments import as_overrides
from tests.commands.labelled import TEAMS, Plain, read_csv, ticket_rows
from tests.support import CHATML, ROOT, chat_rows


@pytest.fixture
def settings(pipeline):
    device = {"device": "cpu", "device.precision": "fp32", "device.threads": 1}
    return {"model.name": pipeline.model, **device, "train": {"max_steps": 3, "batch_size": np.int64(4)}}


def test_a_mapping_is_the_command_line_and_its_text_stays_text(pipeline, settings):
    text = 'It\'s ${a}, "b\\" [c]=d\né\\'
    Path("presets/method").mkdir(parents=True)
    Path("presets/method/narrow.yaml").write_text("name: lora\nrank: 2")
    own = {"data.path": pipeline.data, "method": "narrow", "data": {"system": text}, "method.targets": ("q_proj",)}
    record = ftpipe.run({**settings, **own, "until": "train"}, config_dir="presets")
    assert record["tokens"]["system"] == text and record["training"]["trainable_parameters"] == 2 * 2 * 64
    again = ftpipe.run(shlex.split(record["command"])[1:])
    assert again["train_key"] == record["train_key"] and again["stages"]["train"]["status"] == "cached"


def test_the_same_rows_are_cached_in_any_container(settings):
    rows = [{"question": row["Ticket text"], "answer": row["Team"]} for row in ticket_rows(24)]
    dataset = (
        Dataset.from_list(rows[::-1])
        .select(range(23, -1, -1))
        .cast_column("answer", ClassLabel(names=[*TEAMS.values()]))
    )
    records = [
        ftpipe.run(settings | {"until": "tokenize"}, data=each, eval_data=rows[:2])
        for each in (rows, pd.DataFrame(rows, index=range(5, 29)), dataset, iter(rows), rows[1:])
    ]
    assert [each["stages"]["tokenize"]["status"] for each in records] == ["ran", *["cached"] * 3, "ran"]
    gaps = pd.DataFrame(
        [{"question": "a", "answer": "b", "at": pd.Timestamp(0)}, {"question": "c", "tags": np.ones(2)}]
    )
    assert ftpipe.run(settings | {"until": "tokenize"}, data=gaps)["data"]["usable"] == 1


def test_the_callback_sees_each_step_and_can_stop_the_run_at_a_checkpoint(settings):
    seen = []

    def on_step(line):
        seen.append(line)
        if len(seen) == 2:
            raise KeyError("enough")

    with pytest.raises(KeyError):
        ftpipe.run(settings, data=chat_rows(20), on_step=on_step)
    record = ftpipe.run(settings, data=chat_rows(20), on_step=on_step)
    lines = map(json.loads, Path(record["path"], "metrics.jsonl").read_text().splitlines())
    assert [each["loss"] for each in seen] == [each["loss"] for each in lines] and record["resumed_from"] == 2


@pytest.mark.slow
def test_a_sweep_returns_the_best_first_by_loss_or_by_score(settings, say):
    Path("mine.py").write_text("def length(completions):\n    return [len(each) for each in completions]")
    rows, steps = [{**row, "answer": "ok"} for row in chat_rows(20)], []
    settings |= {"method": "full", "train.lr": [1e-5, 5e-2, 1e30], "train.max_grad_norm": 0, "until": "train"}
    by_loss = ftpipe.sweep(settings, data=rows, on_step=steps.append)
    assert [(each["swept"], each["status"]) for each in by_loss] == [
        ({"train.lr": rate}, status) for rate, status in ((5e-2, "done"), (1e-5, "done"), (1e30, "failed"))
    ]
    settings |= {"eval": {"score": "mine.py:length", "select_by": "score"}, "train.lr": [1e-5, 5e-2]}
    by_score = ftpipe.sweep(settings, data=rows)
    assert [each["path"] for each in by_score] == [each["path"] for each in by_loss[1::-1]] and len(steps) >= 6
    assert say("runs")[1].splitlines()[1].endswith(str(Path("runs", Path(by_score[0]["path"]).name)))


def test_a_loaded_run_predicts_and_evaluates(tickets, monkeypatch):
    texts, chat = (
        [row["Ticket text"] for row in ticket_rows(3)],
        [{"role": "user", "content": "Item 9 is by the cloud"}],
    )
    with ftpipe.load("runs/a") as model:
        assert model.predict([*texts, chat]) == [*TEAMS.values(), "sky"]
        with monkeypatch.context() as patch:
            patch.setattr("ftpipe.inference.loader.open_backend", pytest.fail)
            frame = pd.DataFrame(ticket_rows(3))
            assert model.predict(frame, choice=False) == model.predict(frame["Ticket text"]) == [*TEAMS.values()]
            assert model.predict(texts, choice=["sky", "sea"])[2] == "sky" and model.predict([]) == []
            assert len(set(model.predict(texts[:1], temperature=5, samples=4, max_new_tokens=3))) == 4
        rows = read_csv("test.csv")
        own = model.evaluate(
            rows, score=lambda completions, team: [a == b for a, b in zip(completions, team, strict=True)]
        )
        assert own["tuned"]["score"] == model.evaluate(pd.DataFrame(rows))["tuned"]["score"] == 26 / 30
        assert model.evaluate(score="exact")["tuned"]["score"] == 1
    plain = ftpipe.load(tickets.model, {"device.precision": "fp32"})
    assert plain.predict(texts, max_new_tokens=4) == [Plain(tickets.model).answer(each, 4) for each in texts]
    assert plain.evaluate(chat_rows(2), score="none")["tuned"]["loss"] > 5


def test_mistakes_are_input_errors(tickets, settings):
    model = ftpipe.load("runs/a")
    for mistake, message in [
        (lambda: ftpipe.run("train.lr=1"), "list of overrides"),
        (lambda: ftpipe.run({"train.lrr": 1, "train.epochs": "x"}), "(?s)2 faults.*train.lr.*must be a number"),
        (lambda: ftpipe.run({"eval.score": len}), "cannot be a function"),
        (lambda: ftpipe.run(settings, data="rows.csv"), "data.path"),
        (lambda: ftpipe.run(settings, data=[]), "holds no rows"),
        (lambda: ftpipe.run(settings, data=["text"]), "Row 1 of data is str"),
        (lambda: ftpipe.run(settings, data=[{"thing": object()}]), "text and images only"),
        (lambda: ftpipe.run(["data.path=a.csv"], data=chat_rows(1)), "Keep one"),
        (lambda: ftpipe.sweep({"data.path": "gone.csv", "seed": [1, 2]}), "no such file"),
        (lambda: ftpipe.load("runs/b"), "Did you mean runs/a"),
        (lambda: model.predict("one"), "list of prompts"),
        (lambda: model.predict([[{"role": "alien", "content": "x"}]]), "Prompt 1: .*unknown role"),
        (lambda: model.predict(None), "list of prompts"),
        (lambda: ftpipe.load({"status": "failed", "path": None}), "load takes a run's folder"),
        (lambda: model.predict(["a"], choice=[]), "a list of labels"),
        (lambda: model.predict(["a"], max_new_tokens=2.5), "max_new_tokens must be a whole number"),
        (lambda: model.predict(["a"], temperature="1"), "temperature must be a number"),
        (lambda: model.predict(["a"], temperature=1, samples=10**8), "from 1 to 10,000"),
        (lambda: model.predict(["a"], max_new_tokens=10**8), "from 1 to 1,000,000"),
        (lambda: model.predict(["a"], samples=2), "Add a temperature"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()


@pytest.mark.slow
def test_a_notebook_gets_bars_in_place_and_nothing_on_stderr(pipeline):
    from jupyter_client import KernelManager

    manager, messages = KernelManager(transport="ipc", ip=str(pipeline.folder / "kernel")), []
    manager.start_kernel(cwd=str(pipeline.folder))
    try:
        (client := manager.client()).start_channels()
        client.wait_for_ready(60)
        code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import ftpipe; _ = ftpipe.run({pipeline.overrides()!r})"
        assert client.execute_interactive(code, output_hook=messages.append, timeout=300)["content"]["status"] == "ok"
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    streams = [each["content"] for each in messages if each["msg_type"] == "stream"]
    text = "".join(each["text"] for each in streams)
    assert {each["name"] for each in streams} == {"stdout"}, text
    assert "Done in" in text and "step 3/3" not in text
    shown = [each["content"] for each in messages if each["msg_type"].endswith("display_data")]
    assert any('max="3"></progress> <code>step' in each["data"]["text/html"] for each in shown)
    assert not any({each["transient"]["display_id"]: each["data"]["text/html"] for each in shown}.values())


def test_a_blank_cell_of_a_column_gets_a_blank_answer(tickets):
    texts = ["Item 1 is by the river", float("nan"), "Item 2 is by the cloud"]
    assert ftpipe.load("runs/a").predict(pd.Series(texts)) == ["water", "", "sky"]


def test_it_says_when_a_limit_frees_a_run_from_its_labels(tickets, capsys):
    model = ftpipe.load("runs/a")
    for options, is_told in ({}, False), ({"max_new_tokens": 2}, True), ({"max_new_tokens": 2, "choice": False}, False):
        capsys.readouterr()
        model.predict(["Item 1 is by the river"], **options)
        assert ("may invent labels" in capsys.readouterr().err) == is_told


@pytest.mark.slow
def test_a_model_that_is_never_closed_lets_python_exit_quietly(workspace, model_folder):
    # The function ties the model to the script's globals, so that it lives until the modules are torn down.
    script = f"""
import ftpipe
model = ftpipe.load({str(model_folder)!r}, ["device=cpu"])
def ask(): return model.predict(["Hi"], max_new_tokens=1)
ask()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_prompts_and_options_may_come_in_any_container(tickets):
    model, texts = ftpipe.load("runs/a"), ["Item 1 is by the river", "Item 2 is by the cloud"]
    column = Dataset.from_dict({"text": texts})["text"]
    for prompts in (np.array(texts), tuple(texts), iter(texts), pd.Index(texts), pa.chunked_array([texts]), column):
        assert model.predict(prompts) == ["water", "sky"], prompts
    for blank in (None, np.nan, pd.NA):
        assert model.predict(np.array([*texts, blank], object)) == ["water", "sky", ""]
    chat = [{"role": "user", "content": texts[1]}]
    assert model.predict([tuple(chat), np.array(chat)]) == ["sky"] * 2
    assert model.predict([7]) == model.predict(["7"]) != [""]
    assert model.predict(texts, choice=pd.Series(["sky", "sea", "sky"]))[1] == "sky"
    plain = {"temperature": 5.0, "samples": 2, "max_new_tokens": 3, "seed": 1, "choice": False}
    from_numpy = {name: np.array(value)[()] for name, value in plain.items()} | {"temperature": np.float32(5)}
    assert model.predict(texts, **from_numpy) == model.predict(texts, **plain)


def test_settings_may_come_in_any_container():
    lines = ["seed=1", "train.lr=0.5"]
    assert as_overrides(iter(lines)) == as_overrides(np.array(lines)) == lines
    for seeds in (iter([1, 2]), {2, 1}, np.arange(1, 3), pd.Series([1, 2]), {1: "a", 2: "b"}.keys()):
        assert as_overrides({"seed": seeds}, sweeps=True) == ["seed=1,2"]
    as_lists = as_overrides({"method.targets": [["a"], ["a", "b"]]}, sweeps=True)
    assert as_overrides({"method.targets": [("a",), np.array(["a", "b"])]}, sweeps=True) == as_lists


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", ["runs/a", "a", "runs/a/checkpoint", "base"])
def test_a_loaded_model_outlasts_a_change_of_folder(tickets, monkeypatch, name):
    Path("base").symlink_to(tickets.model)
    Path("plain.jinja").write_text(CHATML)
    own = {"model.chat_template": "plain.jinja", "cache": "own"} if name == "base" else {"model.name": "base"}
    model, texts, rows = ftpipe.load(name, own), ["Item 1 is by the river"], read_csv("test.csv")[:2]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    if name == "base":
        assert model.predict(texts, max_new_tokens=3) == [Plain(tickets.model).answer(texts[0], 3)]
        assert model.evaluate(chat_rows(2), score="none")["tuned"]["loss"] > 5
    else:
        assert model.predict(texts) == ["water"] and model.evaluate()["tuned"]["score"] == 1
        assert model.evaluate(rows)["rows"] == 2
    assert not any(Path().iterdir())
