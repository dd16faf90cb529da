import json
import os
import re
from pathlib import Path

import pytest

from ftpipe.cli.inspect import inspect
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.pipeline.errors import InputError
from tests.data.labelling import assistant, save_model, tokenizer_for, trl_template, user
from tests.support import Pipeline, chat_rows, write_rows

BASE = ["model.name=model", "data.path=data.jsonl"]


@pytest.fixture
def shown(workspace, recorder, capsys, monkeypatch):
    """What inspect prints, for a model that has no weights."""
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    save_model("model")
    write_rows("data.jsonl", chat_rows(40))

    def run(*overrides, as_json=False):
        inspect(compose(HydraApp(), [*BASE, *overrides]), recorder, as_json)
        text = capsys.readouterr().out
        return [json.loads(line) for line in text.splitlines()] if as_json else text

    return run


def test_json_has_every_row_in_file_order_with_unshifted_labels(shown):
    lines, tokenizer = shown("train.max_steps=1", as_json=True), tokenizer_for()
    assert [line["row"] for line in lines] == list(range(1, 41))
    for line, row in zip(lines, chat_rows(40), strict=True):
        messages = [user(row["question"]), assistant(row["answer"])]
        assert line["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
        assert all(label in (-100, number) for number, label in zip(line["input_ids"], line["labels"], strict=True))
        assert tokenizer.decode([label for label in line["labels"] if label != -100]) == row["answer"] + "<|im_end|>"


def test_json_repeats_a_split_rows_number_and_leaves_out_a_dropped_one(shown, recorder):
    save_model("model", trl_template("qwen3"))
    write_rows("data.jsonl", [{"messages": [user("A")]}, {"messages": [user("A"), assistant("B")] * 2}])
    assert [line["row"] for line in shown(as_json=True)] == [2, 2]
    assert "Dropped 1 of 2 rows" in recorder.warnings[0]


def test_the_report_shows_samples_lengths_and_counts(shown):
    rows = chat_rows(10)
    long = {"messages": [user("A"), assistant("B"), user("C"), assistant("D" * 300)]}
    pairs = [*rows, rows[0], {"question": "A", "answer": ""}, {"question": "A", "answer": "B" * 300}]
    write_rows("data.jsonl", [*({"messages": [user(r["question"]), assistant(r["answer"])]} for r in pairs), long])
    write_rows("eval.jsonl", [rows[4], *chat_rows(12)[10:]])
    text = shown("data.max_length=200", "data.eval_path=eval.jsonl")
    assert "Row 1 (data.jsonl, line 1)" in text and f"assistant\n⟦{rows[0]['answer']}<|im_end|>⟧" in text
    assert sum(int(number) for number in re.findall(r"\d+-\d+ +(\d+)", text)) == 12
    for line in (
        r"rows read +14",
        r"truncated +1  \(row 14\)",
        r"dropped +2",
        r"no answer to learn from +1  \(row 12\)",
        r"too long for data.max_length +1  \(row 13\)",
        r"exact duplicates +1  \(row 11\)",
        r"shared with evaluation +1  \(row 5\)",
    ):
        assert re.search(line + "\n", text), line


@pytest.mark.parametrize("streaming", [[], ["data.streaming=true", "train.max_steps=9"]])
def test_copies_of_held_out_rows_are_shared_with_evaluation(shown, streaming):
    assert re.search(r"shared with evaluation +0\n", shown(*streaming))
    write_rows("data.jsonl", chat_rows(1) * 40)
    assert re.search(r"held out +4\n +shared with evaluation +36\n", shown(*streaming, "data.hold_out_by=position"))


def test_a_terminal_gets_colour_and_none_of_the_datas_escape_codes(shown, monkeypatch):
    write_rows("data.jsonl", [{"question": "\x1b[2J [bold]", "answer": "Yes"}])
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    text = shown()
    assert "\x1b[30;42mYes<|im_end|>\x1b[0m" in text and "\\x1b[2J [bold]" in text


def test_a_broken_row_is_named_or_counted(shown):
    Path("data.jsonl").write_text('{"question": "A", "answer": "B"}\n{"question"\n')
    with pytest.raises(InputError, match=r"data\.jsonl, line 2: "):
        shown()
    assert re.search(r"broken +1  \(row 2\)", shown("data.broken_rows=skip"))


def test_the_command_prints_only_data_to_stdout(shown, workspace):
    done = Pipeline(workspace, "model").command("inspect", *BASE, "--json")
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == shown(as_json=True)


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("checks_fields", [True, False])
def test_damage_by_the_template_is_explained_once(shown, recorder, as_json, checks_fields):
    write_rows("data.jsonl", [*chat_rows(3), *({"question": each, "answer": "a<|im_start|>"} for each in "AB")])
    shown(f"data.check_fields={checks_fields}", as_json=as_json)
    (warning,) = (each for each in recorder.warnings if "spells a control token" in each)
    assert ("stop at data.jsonl, line 4" in warning and "2 such rows" in warning) == checks_fields


@pytest.mark.slow_variants
@pytest.mark.parametrize("is_terminal", [False, True])
def test_an_ascii_locale_gets_utf_8_in_a_pipe_and_escapes_in_a_terminal(shown, workspace, is_terminal):
    pipeline = Pipeline(workspace, "model")
    write_rows("data.jsonl", [{"question": "Größe?", "answer": "☃"}])
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    reader, writer = os.openpty() if is_terminal else os.pipe()
    done = pipeline.command("inspect", *BASE, env=ascii_only, fresh=True, stdout=writer)
    assert done.returncode == 0, done.stderr
    text = os.read(reader, 4096).decode()
    os.close(reader), os.close(writer)
    assert (text.isascii() and r"Gr\xf6\xdfe?" in text) if is_terminal else ("Größe?" in text and "→" in text)
    done = pipeline.command("inspect", *BASE, "data.system=é", env=ascii_only, fresh=True)
    assert done.returncode == 2 and "PYTHONUTF8=1" in done.stderr
