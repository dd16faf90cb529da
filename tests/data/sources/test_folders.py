"""Folders and globs: no test file is trained on, and every file is read or named."""

import re
import shlex
from pathlib import Path

import pytest
from xlsxwriter import Workbook

from ftpipe.cli.main import main
from tests.data.reading import bounded, pairs, read, refusal, texts
from tests.support import chat_rows, write_rows

pytestmark = pytest.mark.usefixtures("workspace")

ROWS = chat_rows(30)


def write(*names, text="Some text."):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("path", ["set", "set/**/*.jsonl"])
@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("data", "test"),
        ("data", "val/part-1"),
        ("qa", "qa_dev"),
        ("qa", "qa.eval"),
        ("rows", "held-out"),
        ("rows", "testA"),
        ("Train", "Test"),
        ("trainset", "validationSet"),
        ("train", "holdout"),
        ("train_test_split/rows", "train_test_split/tests"),
    ],
)
def test_test_files_are_refused_and_each_fix_works(path, training, test):
    write_rows(f"set/{training}.jsonl", ROWS[:20])
    write_rows(f"set/{test}.jsonl", ROWS[20:])
    message = refusal(path)
    assert f"{Path(test)}.jsonl" in message
    evaluate, leave_out, train_too = re.findall(r": (data\.\S+)$", message, re.MULTILINE)
    found = bounded(f"data.path={path}", evaluate)
    assert sorted(texts(found.train)) == sorted(pairs(ROWS[:20])) and texts(found.evaluation) == pairs(ROWS[20:])
    assert read(path, leave_out) == pairs(ROWS[:20])
    assert sorted(read(path, train_too)) == sorted(pairs(ROWS))


def test_a_test_file_that_is_named_for_evaluation_is_not_trained_on(recorder):
    write_rows("set/data.jsonl", ROWS[:20])
    write_rows("set/test.jsonl", ROWS[20:])
    found = bounded("data.path=set", "data.eval_path=set/test.jsonl", reporter=recorder)
    assert sorted(texts(found.train)) == sorted(pairs(ROWS[:20])) and not recorder.lines


def test_names_that_only_look_like_a_split_are_read():
    write(*(f"docs/{name}.md" for name in ("testing", "training", "how_to_test", "dev/setup", "constraints")))
    assert len(read("docs")) == 5
    for at, name in enumerate(("latest", "contest", "value", "devices")):
        write_rows(f"test/{name}.jsonl", ROWS[at : at + 1])
    assert len(read("test")) == 4


def test_documents_named_like_splits_do_not_push_out_the_others():
    write(*(f"notes/{name}.txt" for name in ("train_travel", "blood_test", "a", "b", "c")))
    assert "blood_test.txt" in refusal("notes") and len(read("notes", "data.split=all")) == 5


@pytest.mark.parametrize("folder", ["set", "set/training_data"])
def test_the_other_splits_and_files_of_a_dataset_are_named(folder, recorder):
    for at, name in enumerate(("train", "test", "val")):
        write_rows(f"{folder}/{name}.jsonl", ROWS[10 * at :][:10])
    write_rows("set/extra.jsonl", ROWS[:1])
    assert read("set", reporter=recorder) == pairs(ROWS[:10])
    (note,) = recorder.lines
    assert all(name in note for name in ("test.jsonl", "val.jsonl", "extra.jsonl", "data.eval_split="))
    found = bounded("data.path=set", "data.eval_split=test", reporter=recorder)
    assert texts(found.evaluation) == pairs(ROWS[10:20])
    assert "val.jsonl" in recorder.lines[1] and "test.jsonl" not in "".join(recorder.lines[1:])


def test_every_unread_file_is_named_by_a_run_a_cached_run_and_inspect(pipeline, capsys):
    write_rows(pipeline.folder / "set/rows.jsonl", ROWS)
    unread = ["README.md", ".secret.jsonl", "logo.png", "make.py", "paper.docx"]
    write(*(pipeline.folder / "set" / name for name in unread))
    (pipeline.folder / "set/more").symlink_to(pipeline.folder / "nowhere")
    path = f"data.path={pipeline.folder / 'set'}"
    for command in (["inspect"], [], []):
        assert main([*command, *pipeline.overrides(path, *([] if command else ["until=tokenize"]))]) == 0
        said = capsys.readouterr().err
        assert [said.count(name) for name in (*unread, "more (links")] == [1] * 6


def test_thousands_of_unread_files_take_one_short_line(recorder):
    write("docs/a.md", *(f"docs/site/{number}.{'css' if number % 4 else 'js'}" for number in range(2000)))
    assert len(read("docs", reporter=recorder)) == 1
    (note,) = recorder.lines
    assert len(note) < 400 and "1,990 more" in note and ".css" in note


def test_a_glob_names_what_it_matches_and_does_not_read(recorder):
    write("docs/a.md", "docs/logo.png", "docs/deep/b.md")
    assert read("docs/*", reporter=recorder) == ["Some text."]
    assert "logo.png" in recorder.lines[0] and "deep (folders" in recorder.lines[0]


@pytest.mark.parametrize("name", ["b.docx", "deep/b.html", "b.jsonl.bz2"])
def test_content_that_cannot_be_read_is_refused_unless_it_is_skipped(name, recorder):
    write("docs/a.md", "docs/a.html", "docs/c.rst", f"docs/{name}")
    message = refusal("docs")
    assert str(Path("docs", name)) in message and "a.html" not in message and "data.broken_rows=skip" in message
    assert len(read("docs", "data.broken_rows=skip", reporter=recorder)) == 2
    assert str(Path("docs", name)) in recorder.warnings[0]


def test_a_workbook_is_lost_neither_to_a_readme_nor_to_another_table():
    write("set/README.md")
    with Workbook("set/january.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["question", "answer"])
        sheet.write_row(1, 0, ["q", "a"])
    assert read("set") == [("q", "a")]
    write_rows("set/march.jsonl", ROWS[:1])
    assert "january.xlsx has another format than the other data" in refusal("set")
    assert read("[set,set/january.xlsx]") == [*pairs(ROWS[:1]), ("q", "a")]
    write_rows("set/january.jsonl", ROWS[1:2])
    assert len(read("set")) == 2


def test_a_linked_folder_is_refused_with_the_glob_that_follows_it():
    write("docs/a.md", "elsewhere/b.md")
    Path("docs/more").symlink_to(Path("elsewhere").absolute(), target_is_directory=True)
    (override,) = shlex.split(re.search(r"to follow links, use (.*)\.", refusal("docs"))[1])
    assert len(read(override.removeprefix("data.path="))) == 2


def test_a_split_with_a_name_of_its_own_is_not_taken_for_train():
    write_rows("set/data/train_sft-00000-of-00001.jsonl", ROWS[:3])
    write_rows("set/data/train_gen-00000-of-00001.jsonl", ROWS[3:])
    assert read("set", "data.split=train_sft") == pairs(ROWS[:3])


def test_markdown_in_train_and_test_folders_stays_apart():
    write("docs/train/a.md", text="One.\nTwo.")
    write("docs/test/a.md")
    assert read("docs") == ["One.\nTwo."]
