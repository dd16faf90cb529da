import json

from scripts import config_reference, make_recipe_data


def test_the_generated_docs_are_current():
    for path, text in config_reference.files().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make docs`."


def test_the_recipes_data_is_what_its_script_writes():
    for path, text in make_recipe_data.files().items():
        assert path.read_text(encoding="utf-8") == text


def test_the_quickstart_is_scored_on_unseen_names_and_places():
    files = {path.stem: text for path, text in make_recipe_data.files().items()}
    train, evaluation = files["notes_train"], files["notes_eval"]
    for line in evaluation.splitlines():
        row = json.loads(line)
        facts = json.loads(row["completion"])
        assert list(facts) == ["who", "where", "day", "time"]
        assert all(value.lower() in row["prompt"].lower() for value in facts.values())
        assert facts["who"] not in train and facts["where"].removeprefix("the ") not in train
