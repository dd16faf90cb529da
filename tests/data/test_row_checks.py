import json
import random
from collections import Counter
from pathlib import Path

import pytest

from ftpipe.cli.inspect import inspect
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.data import row_checks
from ftpipe.data.rows.label_spellings import misspellings
from ftpipe.runs.context import Context
from ftpipe.stages.prepare import prepare
from tests.commands.labelled import save_csv
from tests.data.labelling import save_model, tokenizer_for
from tests.support import Recorder, chat_rows, pair_rows, rated_rows, write_rows


def tickets(n=30):
    return [{"prompt": f"Ticket {at}", "answer": ("change_pin", "lost_card")[at % 2]} for at in range(n)]


MESSY = [
    *tickets(),
    {"prompt": "ticket  0", "answer": "change_pin"},
    {"prompt": "TICKET 1", "answer": "change_pin"},
    {"prompt": "Ticket 2", "answer": "Change PIN"},
    {"prompt": "<b>\x1b[2J", "answer": "lost_crad"},
]


def composed(*overrides):
    return compose(HydraApp(), ["model.name=model", *overrides])


def checked(rows, *overrides):
    write_rows("data.jsonl", rows)
    return prepare(Context(composed("data.path=data.jsonl", *overrides).config, Recorder()).data).data_check


@pytest.fixture(autouse=True)
def model(workspace):
    save_model("model")


@pytest.mark.parametrize(
    ("usual", "other", "is_typo"),
    [
        *(("change_pin", each, False) for each in ("Change_PIN", "change pin", "change-pin.", "ChangePin")),
        *(("change_pin", each, True) for each in ("chnage_pin", "Chang PIN", "changee_pin")),
        ("no", "No", False),
        ("fees, cards", "fees,cards", False),
    ],
)
def test_a_rare_other_spelling_is_found(usual, other, is_typo):
    assert list(misspellings({other: 1, usual: 20, "else": 20})) == [(other, usual, is_typo)]


@pytest.mark.parametrize(
    "labels",
    [
        "class_1 class_2 class_12 class_1_2",
        "A+ A- A",
        "C C++ C#",
        "1 -1 1.5 15 1-5",
        "grade_a grade_b type_ii type_iii",
        "typical atypical Iran Iraq Gambia Zambia",
        "top_up_failed top_up_reverted card_arrival card_arrival_2",
    ],
)
def test_close_labels_raise_no_alarm_however_rare(labels):
    for common in labels.split():
        assert not list(misspellings({**dict.fromkeys(labels.split(), 1), common: 100}))


def test_labels_that_are_both_common_are_no_typos_and_short_ones_keep_their_case():
    assert not list(misspellings({"Ireland": 20, "Iceland": 9, "mW": 20, "MW": 9}))


def test_inspect_gives_each_finding_with_its_lines(capsys):
    save_csv("data.csv", MESSY)
    inspect(composed("data.path=data.csv"), Recorder(), False)
    assert capsys.readouterr().out.partition("Checked ")[2].splitlines() == [
        "all 34 rows.",
        "",
        "1 prompt with different labels",
        "  Ticket 1",
        "    1 row labelled lost_card: data.csv, line 3",
        "    1 row labelled change_pin: data.csv, line 33",
        "",
        "1 rare label one typo away from a common one",
        "  lost_card",
        "    1 row labelled lost_crad: data.csv, line 35",
        "",
        "1 other spelling of labels (read in the usual spelling)",
        "  change_pin",
        "    1 row labelled Change PIN: data.csv, line 34",
        "",
        "1 duplicate row, ignoring case and spacing",
        "  Ticket 0",
        "    2 rows labelled change_pin: data.csv, line 2, line 32",
    ]


@pytest.mark.shows("data.merge_labels")
def test_other_spellings_are_trained_as_the_usual_one_and_typos_as_written(capsys):
    write_rows("data.jsonl", MESSY)

    def trained(*overrides):
        inspect(composed("data.path=data.jsonl", *overrides), Recorder(), True)
        lines = [json.loads(line)["labels"] for line in capsys.readouterr().out.splitlines()[-2:]]
        return [tokenizer_for().decode([each for each in line if each >= 0][:-1]) for line in lines]

    assert trained() == ["change_pin", "lost_crad"]
    assert trained("data.merge_labels=false") == ["Change PIN", "lost_crad"]


def test_a_run_says_so_in_one_line_and_the_report_lists_them(pipeline, capsys):
    write_rows(pipeline.data, [*MESSY, MESSY[-1]])
    run = pipeline.run("until=bound")
    assert capsys.readouterr().err.count("Checking all 35 rows found 1 prompt with different labels;") == 1
    page = (run.path / "report.html").read_text().partition('id="data-check"')[2]
    assert "Change PIN" in page and "data.jsonl, line 34, line 35" in page and "&lt;b&gt;" in page


def test_counts_agree_with_counting_by_hand():
    draw = random.Random(0)
    rows = [{"prompt": f"Ticket {draw.randrange(150)}", "answer": draw.choice(["red", "green"])} for _ in range(400)]
    pairs = Counter((row["prompt"], row["answer"]) for row in rows)
    found = checked(rows)
    assert found["duplicates"]["rows"] == len(rows) - len(pairs)
    assert found["conflicts"]["count"] == len(pairs) - len({prompt for prompt, _ in pairs}) > 50
    for finding in found["conflicts"]["listed"]:
        for group in finding["groups"]:
            own = [rows[int(place.rpartition(" ")[2]) - 1] for place in group["places"]]
            assert own == [{"prompt": finding["text"], "answer": group["label"]}] * group["rows"]


def test_other_answers_to_one_prompt_are_no_conflict_and_no_duplicate():
    pair, rated = pair_rows(1)[0], rated_rows(1)[0]
    for rows, *overrides in [
        ([{**row, "question": "Say something."} for row in chat_rows(30)],),
        ([pair, {**pair, "rejected": "Pass."}], "objective=dpo"),
        ([rated, {**rated, "label": True}], "objective=kto"),
        ([{**row, "kept": at < 30} for at, row in enumerate(MESSY)], "data.filter.kept=true"),
    ]:
        found = checked(rows, *overrides)
        assert [found[kind]["count"] for kind in ("duplicates", "conflicts", "spellings", "typos")] == [0] * 4


def test_a_large_file_is_sampled_throughout_and_only_once(monkeypatch):
    monkeypatch.setattr("ftpipe.stages.data_check._MOST_ROWS", 200)
    monkeypatch.setattr("ftpipe.data.sources.indexed_table._COUNTED_BYTES", 1000)
    parsed, parse = [], row_checks.parse_record
    monkeypatch.setattr(row_checks, "parse_record", lambda payload: parsed.append(1) or parse(payload))
    rows = [*tickets(2999), {"prompt": "Last", "answer": "LOST CARD"}]
    found = checked(rows)
    assert (found["checked_rows"], found["total_rows"], len(parsed)) == (200, 3000, 200)
    assert found["spellings"]["listed"][0]["groups"][0]["places"] == ["data.jsonl, line 3000"]
    assert checked(rows) == found and len(parsed) == 200
    Path("data.jsonl").rename("moved.jsonl")
    moved = prepare(Context(composed("data.path=moved.jsonl").config, Recorder()).data).data_check
    assert moved["spellings"]["listed"][0]["groups"][0]["places"] == ["moved.jsonl, line 3000"]
