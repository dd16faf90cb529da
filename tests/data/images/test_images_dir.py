"""Images whose paths start in another folder than the data file's."""

import re
import shlex
from pathlib import Path

import pytest

import ftpipe
from ftpipe import InputError
from tests.support import Run, write_rows

READ = ("until=tokenize",)


def move_pictures(folder):
    Path(folder).mkdir(parents=True)
    Path("pictures").rename(Path(folder, "pictures"))


@pytest.mark.shows("data.images_dir")
@pytest.mark.parametrize("more", [(), ("data.streaming=true",)], ids=["table", "stream"])
def test_the_error_names_the_folder_that_has_the_images(pictured, more):
    expected = pictured.run(*READ, *more).record["data"]
    move_pictures("all photos/2024")
    with pytest.raises(InputError, match=r"line \d+: the image .* is missing, but is found if you add") as refusal:
        pictured.run(*READ, *more, "cache=new")
    (override,) = shlex.split(re.search("if you add ('.*')", str(refusal.value))[1])
    assert expected["images"] and pictured.run(*READ, *more, "cache=new", override).record["data"] == expected


def test_an_image_that_is_nowhere_near_and_a_folder_that_is_not_there(pictured):
    write_rows(pictured.data, [{"image": "gone.png", "question": f"{at}?", "answer": "No."} for at in range(5)])
    with pytest.raises(InputError, match=r"gone\.png is missing; .* name it with data\.images_dir"):
        pictured.run(*READ)
    with pytest.raises(InputError, match=r"data\.images_dir=nowhere: no such folder"):
        pictured.run(*READ, "data.images_dir=nowhere")


def test_a_recipes_folder_starts_at_the_recipe_and_the_run_keeps_it(pictured, monkeypatch):
    move_pictures("project/media")
    Path("project/recipe.yaml").write_text("data:\n  path: ../data.jsonl\n  images_dir: media\n")
    settings = [each for each in pictured.overrides("train.max_steps=1") if not each.startswith("data.path")]
    run = Run.of(ftpipe.run([*settings, "+recipe=project/recipe.yaml", "until=train"]))
    path = run.path.absolute()
    assert run.record["data"]["images"]
    monkeypatch.chdir("project/media")
    assert ftpipe.load(path).evaluate(score="none")["rows"] == 2
