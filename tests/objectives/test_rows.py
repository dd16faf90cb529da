"""Rated rows and prompts, as users save them."""

import json

import pytest
from transformers import AutoTokenizer

from ftpipe.cli.main import main
from ftpipe.stages import ratings
from tests.support import rated_rows, write_rows

ASKED, ANSWERED = {"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}, ASKED]
SHAREGPT = [{"from": "human", "value": "2 + 2?"}, {"from": "gpt", "value": "4"}]


@pytest.fixture
def inspect(workspace, model_folder, capsys):
    """Returns the rows as tokens, or the error."""

    def run(objective, content, *settings):
        path = write_rows("rows.jsonl", content) if isinstance(content, list) else workspace / "rows.csv"
        if isinstance(content, bytes):
            path.write_bytes(content)
        status = main(
            [
                "inspect",
                "--json",
                f"model.name={model_folder}",
                f"data.path={path}",
                f"objective={objective}",
                *settings,
            ]
        )
        printed = capsys.readouterr()
        return printed.err if status else list(map(json.loads, printed.out.splitlines()))

    return run


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


@pytest.mark.parametrize(
    ("row", "settings", "messages", "reference"),
    [
        ({"prompt": "2 + 2?"}, [], [ASKED], ""),
        ({"puzzle": "2 + 2?", "id": 7}, [], [ASKED], ""),
        ({"question": "2 + 2?", "answer": 4, "score": 0}, [], [ASKED], "4"),
        ({"problem": "2 + 2?", "solution": "It is four.", "answer": "4"}, [], [ASKED], "4"),
        ({"prompt": [ASKED], "reward_model": {"ground_truth": "4"}}, [], [ASKED], ""),
        ({"prompt": "2 + 2?", "chosen": "4", "rejected": "5"}, [], [ASKED], ""),
        ({"messages": HISTORY}, [], HISTORY, ""),
        ({"messages": [*HISTORY, ANSWERED]}, [], HISTORY, "4"),
        ({"conversations": SHAREGPT}, [], [ASKED], "4"),
        ({"messages": HISTORY, "answer": "4"}, [], HISTORY, "4"),
        ({"a": HISTORY, "b": "4"}, ["data.columns.messages=a", "data.columns.answer=b"], HISTORY, "4"),
        ({"prompt": "2 + 2?", "answer": {"sum": 4}}, ["objective.rewards=[json]"], [ASKED], '{"sum": 4}'),
        ({"a": "2 + 2?", "b": "4"}, ["data.columns.prompt=a"], [ASKED], ""),
        ({"a": "2 + 2?", "b": "4"}, ["data.columns.prompt=a", "data.columns.answer=b"], [ASKED], "4"),
        ({"prompt": "2 + 2?"}, ["data.system=Count."], [{"role": "system", "content": "Count."}, ASKED], ""),
    ],
)
def test_a_prompt_is_the_templates_own_with_the_whole_history(inspect, tokenizer, row, settings, messages, reference):
    (found,) = inspect("grpo", [row], *settings)
    assert found["input_ids"] == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(found["reference"]) == (reference and f"{reference}<|im_end|>") and {*found["labels"]} == {
        -100
    }


def test_a_blank_or_too_long_prompt_is_dropped_and_a_long_reference_is_kept(inspect):
    rows = [{"prompt": " ", "answer": "a"}, {"prompt": "x" * 99, "answer": "a"}, {"prompt": "Hi", "answer": "x" * 99}]
    (found,) = inspect("grpo", rows, "data.max_length=40")
    assert (found["row"], len(found["reference"])) == (3, 100)


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ([{"prompt": "2 + 2?", "completion": "4", "label": each} for each in (True, False)], []),
        ([{"prompt": [ASKED], "completion": [ANSWERED], "label": each, "score": 3} for each in (1, -1)], []),
        ([{"conversations": SHAREGPT, "kto_tag": each} for each in ("true", "false")], []),
        ([{"question": "2 + 2?", "answer": "4", "feedback": each} for each in ("👍", "👎")], []),
        ([{"question": "2 + 2?", "answer": "4", "ok": each} for each in ("Yes", "no")], ["data.columns.label=OK"]),
        ("Prompt;Response;Label\r\n2 + 2?;4;TRUE\r\n2 + 2?;4;FALSE\r\n".encode("utf-16"), []),
    ],
)
def test_ratings_however_they_are_spelt(inspect, content, settings):
    (plain,) = inspect("sft", [{"messages": [ASKED, ANSWERED]}])
    assert inspect("kto", content, *settings) == [{**plain, "is_good": True}, {**plain, "row": 2, "is_good": False}]


def test_a_rating_is_for_the_last_answer_and_a_row_that_loses_it_is_dropped(inspect, tokenizer):
    rows = [{"messages": [*HISTORY, {**ANSWERED, "content": each}], "label": False} for each in ("4", "x" * 99)]
    (found,) = inspect("kto", rows, "data.max_length=60")
    assert tokenizer.decode([each for each in found["labels"] if each != -100]) == "4<|im_end|>"
    assert "Hello" in tokenizer.decode(found["input_ids"])


@pytest.mark.parametrize(
    ("objective", "rows", "settings", "message"),
    [
        ("kto", [*rated_rows(2), {"prompt": "a", "completion": "b", "label": 4}], [], "line 3: label is '4', and must"),
        ("kto", [*rated_rows(2), {"prompt": "a", "completion": "b", "label": None}], [], "line 3: label is empty"),
        ("kto", [{"prompt": "a", "chosen": "b", "rejected": "c"}], [], "Use objective=dpo for pairs"),
        ("kto", [{"text": "a", "label": True}], [], "data.columns.answer=COLUMN"),
        ("kto", rated_rows(2), ["data.columns.label=lable"], "Did you mean label?"),
        ("sft", rated_rows(3), [], "To learn from both kinds: objective=kto"),
        ("sft", rated_rows(3), ["data.columns.label=label"], "which only objective=kto reads"),
        ("sft", [{"prompt": "a"}], ["data.columns.prompt=prompt"], "not a whole row"),
        ("grpo", [{"question": "a", "context": "b c d", "answer": "c"}], [], "could be read in several ways"),
        ("grpo", [{"a": "x", "b": "y"}], [], "data.columns.prompt="),
        ("grpo", [{"prompt": [ASKED, ANSWERED], "answer": "5"}], [], "a begun answer cannot be continued"),
        ("grpo", [{"prompt": "a", "answer": ["4", "four"]}], ["objective.rewards=[exact]"], "holds lists"),
        ("kto", [{"prompt": "a", "answer": "b", "label": n} for n in (1, 2, 5)], [], "holds scores, such as 2 and 5"),
        ("distill", [{"prompt": "a"}], [], "objective.on_policy=true"),
        ("grpo", [{"input_ids": [5, 6, 7]}], [], "needs prompts as text"),
    ],
)
def test_rows_that_do_not_suit_are_named(inspect, objective, rows, settings, message):
    assert message in inspect(objective, rows, *settings)


def test_kto_weighs_unbalanced_classes_says_how_and_computes_its_reference_once(train, workspace, capsys):
    rows = [{**row, "label": at % 4 > 0} for at, row in enumerate(rated_rows(16))]
    held_out = write_rows("held_out.jsonl", rated_rows(22)[16:])
    write_rows("rated.jsonl", rows)
    settings = f"data.eval_path={held_out}", "train.epochs=2", "train.batch_size=16", "until=train"
    run = train("kto", *settings)
    assert "12 good and 4 bad rows. A good one weighs 0.667 and a bad one 2," in capsys.readouterr().err
    assert run.losses[0] == pytest.approx(0.5) and run.losses[1] < 0.49
    cached = set(workspace.glob(".ftpipe/score/*"))
    train("kto", *settings, "objective.beta=0.3", "train.batch_size=5", "method=full")
    assert set(workspace.glob(".ftpipe/score/*")) == cached and len(cached) == 2


@pytest.mark.shows("objective.legacy_weights")
def test_kto_balances_the_whole_data_however_few_rows_a_run_reaches(train, monkeypatch):
    monkeypatch.setattr(ratings, "_MOST_COUNTED", 80)
    # The filter leaves 150 good rows and 50 bad ones, and the run reaches two of each.
    rows = [{**row, "label": at >= 52 or at < 2, "use": at < 200} for at, row in enumerate(rated_rows(400))]
    write_rows("rated.jsonl", rows)
    settings = "train.max_steps=1", "train.shuffle=false", "data.eval_rows=0", "data.filter.use=true", "until=train"
    sampled, reached = train("kto", *settings), train("kto", *settings, "objective.legacy_weights=true")
    # Of the four blocks that are counted, the filter leaves rows 0 to 19 and 100 to 119: 22 good ones and 18 bad.
    assert "2 good and 2 bad rows. A good one weighs 0.909 and a bad one 1.11" in sampled.record["objective_note"]
    assert sampled.losses == pytest.approx([(40 / 44 + 40 / 36) / 4]) and reached.losses == pytest.approx([0.5])


@pytest.mark.parametrize("name", ["kto", "grpo"])
def test_a_stream_gives_what_the_file_gives(train, name):
    settings = "train.shuffle=false", "data.eval_rows=0", "train.max_steps=2", "until=train"
    assert train(name, *settings, "data.streaming=true").losses == train(name, *settings).losses


def test_ratings_of_one_kind_only_get_a_warning(train, capsys):
    write_rows("rated.jsonl", [{**row, "label": True} for row in rated_rows(14)])
    train("kto", "train.max_steps=1", "until=train")
    assert "warning: All rows to train on are rated good" in capsys.readouterr().err


def test_a_run_on_one_row_leaves_no_wrong_reference_for_a_longer_one(train):
    settings = "train.batch_size=1", "train.shuffle=false", "data.eval_rows=0", "until=train"
    train("kto", *settings, "train.max_steps=1")
    with_it = train("kto", *settings, "train.max_steps=2")
    assert with_it.losses == pytest.approx(
        train("kto", *settings, "train.max_steps=2", "cache=other", "output=b").losses
    )
