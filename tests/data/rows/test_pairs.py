"""Preference rows, in each shape that people bring them."""

import json
import shlex

import pytest
from transformers import AutoTokenizer

from ftpipe import InputError
from ftpipe.cli.main import main
from tests.data.reading import IN_FILE_ORDER, bounded, contents, dicts, refusal
from tests.support import chat_rows, write_rows

pytestmark = pytest.mark.usefixtures("workspace")


def said(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


def shared_gpt(messages):
    return [
        {"from": {"user": "human", "assistant": "gpt"}[each["role"]], "value": each["content"]} for each in messages
    ]


HISTORY = said("Q1", "A1", "Q2")
GOOD, BAD = said("good", first="assistant"), said("bad", first="assistant")
SHAPES = {
    "messages": {"prompt": HISTORY, "chosen": GOOD, "rejected": BAD},
    "messages and strings": {"prompt": HISTORY, "chosen": "good", "rejected": "bad"},
    "whole conversations": {"chosen": HISTORY + GOOD, "rejected": HISTORY + BAD},
    "whole, with a repeated prompt": {"prompt": "Q1", "chosen": HISTORY + GOOD, "rejected": HISTORY + BAD},
    "ShareGPT": {"conversations": shared_gpt(HISTORY), "chosen": shared_gpt(GOOD)[0], "rejected": shared_gpt(BAD)[0]},
    "OpenAI": {"input": {"messages": HISTORY}, "preferred_output": GOOD, "non_preferred_output": BAD},
    "Alpaca": {"instruction": "Q2", "history": [["Q1", "A1"]], "chosen": "good", "rejected": "bad"},
    "transcripts": {
        side: f"\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant: {text}"
        for side, text in (("chosen", "good"), ("rejected", "bad"))
    },
}


def read_pairs(rows, *overrides):
    path = write_rows("pairs.jsonl", rows)
    return contents(bounded(f"data.path={path}", "objective=dpo", *IN_FILE_ORDER, *overrides).train)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_whole_history_is_the_prompt(shape):
    (pair,) = read_pairs([SHAPES[shape]])
    assert (dicts(pair.chosen), dicts(pair.rejected)) == (HISTORY + GOOD, HISTORY + BAD)
    assert pair.chosen.trained == pair.rejected.trained == [False, False, False, True]


def test_strings_and_other_columns():
    (plain,) = read_pairs([{"system": "S", "question": "Q", "chosen": "good", "rejected": "bad"}])
    assert dicts(plain.rejected) == [{"role": "system", "content": "S"}, *said("Q", "bad")]
    (mapped,) = read_pairs([{"a": "Q", "b": "good", "c": "bad"}], "data.columns={prompt:a,chosen:b,rejected:c}")
    assert dicts(mapped.chosen) == said("Q", "good")


def test_sides_that_answer_different_questions_are_broken():
    rows = [SHAPES["whole conversations"], {"chosen": said("Q", "good"), "rejected": said("Other", "bad")}]
    assert "line 2: chosen and rejected differ at message 1" in read_pairs(rows)[1]


def test_the_wrong_objective_is_refused_with_its_fix():
    assert "Add objective=dpo" in refusal(write_rows("pairs.jsonl", [SHAPES["messages"]]))
    with pytest.raises(InputError, match=r"needs preference pairs.*Use objective=sft"):
        read_pairs(chat_rows(2))
    fix = refusal(write_rows("whole.jsonl", [SHAPES["whole conversations"]])).partition("alone: ")[2]
    (row,) = contents(bounded("data.path=whole.jsonl", *IN_FILE_ORDER, *shlex.split(fix)).train)
    assert dicts(row) == HISTORY + GOOD


@pytest.mark.parametrize("overflow", ["turns", "truncate", "drop"])
def test_both_sides_keep_labels_or_the_pair_is_dropped_and_counted(model_folder, capsys, overflow):
    long = " ".join(["harbour lantern"] * 40)
    rows = [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"prompt": long, "chosen": "good", "rejected": "bad"},
        {"prompt": "Q", "chosen": f"{long} good", "rejected": f"{long} bad"},
        {"prompt": "Q", "chosen": "same", "rejected": "same"},
        {"prompt": "Q", "chosen": "good", "rejected": long},
    ]
    typed = ["inspect", f"model.name={model_folder}", f"data.path={write_rows('pairs.jsonl', rows)}", "objective=dpo"]
    typed += ["data.max_length=32", f"data.overflow={overflow}"]
    assert main([*typed, "--json"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    kept = [1, 5] if overflow == "truncate" else [1]
    assert [(line["row"], line["side"]) for line in lines] == [
        (n, side) for n in kept for side in ("chosen", "rejected")
    ]
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    trained = [tokenizer.decode([label for label in line["labels"] if label != -100]) for line in lines]
    assert trained[:2] == ["good<|im_end|>", "bad<|im_end|>"] and all(trained)
    assert main(typed) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Row 1, chosen" in shown and "⟦bad<|im_end|>⟧" in shown and f"dropped {5 - len(kept)}" in shown
