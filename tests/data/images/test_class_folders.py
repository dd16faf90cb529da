"""Folders of images: one for each class, with splits above them, with a metadata file, or plain for predict."""

import csv
import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

from ftpipe.cli.main import main
from ftpipe.data.images import path_of
from ftpipe.data.rows.records import parse_record
from tests.data.reading import IN_FILE_ORDER, bounded, refusal
from tests.support import write_rows

PROMPT = "What is the class of this image?"


@pytest.fixture
def model(workspace, models):
    return f"model.name={models('qwen3_vl')}"


def draw(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (sum(name.encode()) % 256, len(name), 0)).save(name)


def rows_of(feed):
    """Each row's image file, prompt and answer."""
    found = []
    for row in feed.read(0, 100):
        question, answer = row.shape.read(parse_record(row.payload)).messages
        text = question.text.replace("<image>", "")
        found.append((path_of(question.images[0].source, row.folder).as_posix(), text, answer.text))
    return found


@pytest.mark.parametrize("path", ["set", "set/*/*"])
def test_the_folders_names_are_the_answers_and_the_stated_prompt_can_be_changed(path, model, recorder):
    draw("set/bus/1.png", "set/sports car/1.JPG", "set/train/1.png")
    Path("set/bus/LICENSE.txt").write_text("Free.")
    rows = rows_of(bounded(f"data.path={path}", model, *IN_FILE_ORDER, reporter=recorder).train)
    files = {"set/bus/1.png": "bus", "set/sports car/1.JPG": "sports car", "set/train/1.png": "train"}
    assert rows == [(file, PROMPT, label) for file, label in files.items()]
    unread, asked = recorder.lines
    assert "LICENSE.txt" in unread and PROMPT in asked and "bus, sports car, train" in asked
    overrides = shlex.split(asked.partition("something else: ")[2].replace("YOUR QUESTION", "Which vehicle?"))
    rows = rows_of(bounded(f"data.path={path}", model, *IN_FILE_ORDER, *overrides).train)
    assert rows == [(file, "Which vehicle?", label) for file, label in files.items()]


@pytest.mark.parametrize("layout", ["{split}/{label}", "{label}/{split}", "seg_{split}/seg_{split}/{label}"])
@pytest.mark.parametrize("other", ["test", "val"])
def test_test_images_are_not_trained_on_and_can_be_evaluated_on(layout, other, model, recorder):
    rows = {
        split: [(f"set/{layout.format(split=split, label=each)}/1.png", PROMPT, each) for each in ("cat", "dog")]
        for split in ("train", other)
    }
    draw(*(file for own in rows.values() for file, _, _ in own))
    assert rows_of(bounded("data.path=set", model, *IN_FILE_ORDER, reporter=recorder).train) == rows["train"]
    found = bounded("data.path=set", model, re.search(r"data\.eval_split=\w+", recorder.lines[0])[0])
    assert (sorted(rows_of(found.train)), rows_of(found.evaluation)) == (rows["train"], rows[other])


@pytest.mark.parametrize("folders", [["set"], ["set/train", "set/test"]])
def test_a_metadata_file_gives_the_rows(folders, model):
    for folder in folders:
        draw(*(f"{folder}/{number}.png" for number in range(3)))
        write_rows(f"{folder}/metadata.jsonl", [{"file_name": "1.png", "prompt": "What?", "answer": folder}])
    rows = rows_of(bounded("data.path=set", model, *IN_FILE_ORDER).train)
    assert rows == [(f"{folders[0]}/1.png", "What?", folders[0])]


@pytest.mark.parametrize(
    "classes",
    [
        {"red": "red", "red/2024": "red", "blue": "blue"},
        {"red/images": "red", "blue/images": "blue"},
        {"all/red/old": "red", "all/red/new": "red", "all/blue/old": "blue"},
        {"dogs/beagle": "beagle", "dogs/pug": "pug", "cats/manx": "manx"},
    ],
    ids=str,
)
def test_a_folder_that_only_subdivides_a_class_is_no_class(classes, model):
    draw(*(f"set/{folder}/1.png" for folder in classes))
    rows = rows_of(bounded("data.path=set", model, *IN_FILE_ORDER).train)
    assert {file: label for file, _, label in rows} == {f"set/{at}/1.png": label for at, label in classes.items()}


def test_a_dataset_with_a_card_has_its_classes_in_folders_too(model):
    draw("set/a/cat/1.png", "set/a/dog/1.png", "set/b/cat/2.png")
    Path("set/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: a/**\n---\n")
    rows = rows_of(bounded("data.path=set", model, *IN_FILE_ORDER).train)
    assert rows == [("set/a/cat/1.png", PROMPT, "cat"), ("set/a/dog/1.png", PROMPT, "dog")]


def test_a_test_folder_beside_the_classes_is_no_class(model):
    draw("set/cat/1.png", "set/test tube/1.png")
    assert [row[2] for row in rows_of(bounded("data.path=set", model, *IN_FILE_ORDER).train)] == ["cat", "test tube"]
    Path("set/test tube").rename("set/dog")
    draw("set/test/1.png")
    assert [row[2] for row in rows_of(bounded("data.path=set", model, *IN_FILE_ORDER).train)] == ["cat", "dog"]


def test_a_text_file_among_the_classes_is_not_trained_in_their_place(model):
    draw("set/cat/1.png", "set/dog/1.png")
    Path("set/source.txt").write_text("Taken in May.")
    (override,) = shlex.split(re.search(r"classes, use (.*)\.", refusal("set", model))[1])
    assert [row[2] for row in rows_of(bounded(override, model, *IN_FILE_ORDER).train)] == ["cat", "dog"]


def test_images_without_classes_cannot_be_trained_on(model):
    draw("set/1.png", "set/2.png")
    assert "Put them in a folder for each class" in refusal("set", model)


@pytest.mark.slow
def test_a_run_on_class_folders_labels_a_plain_folder(pictured):
    draw(
        *(f"set/{label}/{number}.png" for label in ("apple", "stone") for number in range(6)), "new/a.png", "new/b.png"
    )
    run = pictured.run("data.path=set", "train.max_steps=1", "until=train")
    assert sorted(run.record["labels"]) == ["apple", "stone"] and run.record["data"]["images"]
    assert main(["predict", str(run.path), "data.path=new", "--choice", "--out", "labels.csv"]) == 0
    with Path("labels.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [Path(row["image"]).name for row in rows] == ["a.png", "b.png"]
    assert {row["prediction"] for row in rows} <= {"apple", "stone"}
