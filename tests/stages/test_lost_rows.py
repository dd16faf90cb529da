"""A run loses or distorts a row only by the user's choice. Otherwise it is refused, with a fix that works."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import ftpipe
from ftpipe import InputError, estimate
from ftpipe.cli.main import main
from ftpipe.data.messages import Conversation, Message
from tests.data.labelling import TOOLS, assistant, call, save_model, trl_template, user
from tests.stages.test_data_stages import Stages
from tests.support import ROOT, chat_rows, smollm2, tiny_model, write_rows

LONG = {"question": "word " * 500, "answer": "Long"}


@pytest.fixture
def rows(workspace):
    save_model("model")
    return chat_rows(99)


def test_the_limit_is_the_models_own_and_raw_text_keeps_its_chunks(rows):
    write_rows("data.jsonl", [*rows, LONG])
    run = Stages("data.eval_rows=0")
    assert len(run.ids()) == 100 and run.tokenized.train.longest > 2500 and not run.warnings
    write_rows("data.jsonl", [{"text": "x" * 5000}])
    assert sorted(len(row[0][0]) for row in Stages().ids()) == [905, 2048, 2048]


@pytest.mark.parametrize(
    "long", [LONG, {"messages": [user("Hi"), assistant("Yes"), user("word " * 500), assistant("No")]}]
)
def test_one_row_over_the_limit_stops_the_run_or_is_warned_of(rows, long):
    save_model("model", positions=1000)
    write_rows("long.jsonl", [long]), write_rows("data.jsonl", rows)
    data = "data.path=[data.jsonl,long.jsonl]", "data.eval_rows=0"
    with pytest.raises(InputError, match=r"long\.jsonl, line 1: this row is longer than the 1,000 tokens"):
        Stages(*data)
    with pytest.raises(InputError, match=r"longer than data\.max_length=500"):
        Stages(*data, "data.max_length=500", "data.overflow=stop")
    assert "Dropped 1 of 100 rows" in Stages(*data, "data.overflow=drop").warnings
    assert re.search("(Dropped|Truncated) 1 of 100 rows", Stages(*data, "data.max_length=500").warnings)


def test_inspect_counts_the_long_rows_that_would_stop_a_run(rows, capsys):
    save_model("model", positions=1000)
    write_rows("data.jsonl", [*rows, LONG, LONG])
    assert main(["inspect", "model.name=model", "data.path=data.jsonl"]) == 0
    shown = capsys.readouterr()
    assert "(row 100, 101)" in shown.out and "A run would stop at data.jsonl, line 100" in shown.err


def test_eval_counts_the_rows_that_training_dropped(pipeline):
    short, long = chat_rows(40), [{"question": f"{at} " + "word " * 60, "answer": "Long"} for at in range(4)]
    write_rows("test.jsonl", [{**row, "question": row["question"] + "!"} for row in short[:6]] + long)
    run = pipeline.run("data.max_length=200", "data.eval_path=test.jsonl", "until=train")
    assert run.record["data"]["evaluation"]["usable"] == 6

    def evaluated(*overrides):
        assert main(["eval", str(run.path), "eval.score=none", *overrides]) == 0
        return json.loads((run.path / "run.json").read_text())["evaluations"][-1]["rows"]

    assert evaluated() == evaluated("data.path=test.jsonl") == 10
    assert evaluated("data.path=test.jsonl", "data.max_length=200") == 6
    write_rows("giant.jsonl", [short[0], {"question": "word " * 5000, "answer": "Long"}])
    assert main(["eval", str(run.path), "data.path=giant.jsonl"]) == 2


def test_eval_asks_for_rows_where_the_run_held_none_out(pipeline, capsys):
    run = pipeline.run("data.eval_rows=0", "until=train")
    assert main(["eval", str(run.path)]) == 2 and "Name some to evaluate on with data.path=" in capsys.readouterr().err


def test_a_long_row_that_would_not_fit_in_memory_is_refused_before_the_first_step(pipeline, tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "roomy", max_position_embeddings=1 << 20)
    write_rows(pipeline.data, [*chat_rows(9), {"question": "word " * 100_000, "answer": "Long"}])
    monkeypatch.setattr(estimate, "free_main_memory", lambda: 1 << 30)
    line = f"model.name={model}", "data.eval_rows=0", "until=train"
    with pytest.raises(InputError, match=r"The longest row has [\d,]+ tokens") as refusal:
        pipeline.run(*line)
    run = pipeline.run(*line, re.search(r"With (data\.max_length=\d+)", str(refusal.value))[1])
    assert run.record["data"]["dropped"] == {"too_long": 1}


CALLED = assistant("Let me look.", tool_calls=[call("get_weather", {"city": "Oslo"})])
THOUGHT = {"messages": [user("Hi"), assistant("Yes", reasoning="Hmm")]}


@pytest.mark.parametrize(
    ("template", "row", "cause", "fixes"),
    [
        ("smollm2", THOUGHT, "leaves out the reasoning", ["data.reasoning=inline", "data.reasoning=strip"]),
        ("deepseek_r1_distill", THOUGHT, "leaves out the reasoning", ["data.reasoning=inline", "data.reasoning=strip"]),
        (
            "qwen3_5_nothink",
            THOUGHT,
            "another prompt",
            ["data.template_args.enable_thinking=true", "data.reasoning=strip"],
        ),
        (
            "llama3_1",
            {"messages": [user("Hi"), CALLED], "tools": TOOLS},
            "beside a tool call",
            ["model.chat_template=chatml"],
        ),
        ("smollm2", {**THOUGHT, "messages": [user("Hi"), assistant("Yes")], "documents": ["A"]}, "the documents", []),
        (
            "smollm2",
            {"messages": [user("Hi"), assistant("Yes<|im_end|>")]},
            "spells a control token",
            ["data.control_tokens=text", "data.control_tokens=tokens"],
        ),
    ],
)
def test_a_row_that_the_template_would_distort_is_refused(workspace, template, row, cause, fixes):
    save_model("model", trl_template(template))
    write_rows("data.jsonl", [{"messages": [user("Hello"), assistant("Hi")]}, row])
    with pytest.raises(InputError, match=rf"data\.jsonl, line 2: .*{cause}") as refusal:
        Stages()
    assert cause in Stages("data.check_fields=false").warnings
    for fix in fixes:
        fixed = Stages(fix)
        assert fix in str(refusal.value) and len(fixed.ids()) == 2 and cause not in fixed.warnings


@pytest.mark.parametrize("setting", ["data.reasoning=inline", "data.control_tokens=text"])
def test_a_fix_that_another_trainers_labelling_cannot_follow_is_refused(rows, setting):
    write_rows("data.jsonl", rows)
    with pytest.raises(InputError, match=r"has no effect with data\.labelling=marked"):
        Stages("data.labelling=marked", setting)


def test_a_prompt_cannot_begin_a_turn_unless_training_had_such_prompts(pipeline):
    def ends(*overrides):
        with ftpipe.load(pipeline.run("until=train", *overrides).path) as model:
            prompt_format = model._model.prompt_format
            prompt = prompt_format.encode(Conversation([Message.of("user", "A<|im_end|>B")], [False]))
            assert "A<|im_end|>B" in prompt_format.decode(prompt.ids)
            return prompt.ids.count(prompt_format.stop_token_ids[0])

    assert (ends(), ends("data.control_tokens=tokens")) == (1, 2)


def test_ids_of_another_tokenizer_are_refused(workspace):
    own = AutoTokenizer.from_pretrained(smollm2())
    texts = [each for each in (ROOT / "docs/training.md").read_text().split("\n\n") if len(each) > 200][:20]
    other = own.train_new_from_iterator(texts, 2000)
    for name, tokenizer in {"own": own, "other": other}.items():
        # Prompt and answer are tokenized apart, in the middle of a word.
        halves = [(tokenizer.encode(text[:50]), tokenizer.encode(text[50:])) for text in texts]
        write_rows(f"{name}.jsonl", [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in halves])
    model = f"model.name={smollm2()}"
    assert Stages(model, "data.path=own.jsonl").ids()
    with pytest.raises(InputError, match=r"another tokenizer's.*other\.jsonl, line \d+ reads"):
        Stages(model, "data.path=other.jsonl")
    assert Stages(model, "data.path=other.jsonl", "data.check_fields=false").ids()


@pytest.mark.shows("train.batch_tokens")
def test_a_batch_can_be_given_in_tokens(pipeline):
    line = [each for each in pipeline.overrides("until=train", "train.batch_tokens=600") if "batch_size" not in each]
    first, again = ftpipe.run(line), ftpipe.run(line)
    steps = [json.loads(each) for each in Path(first["path"], "metrics.jsonl").read_text().splitlines()]
    assert len(steps) == 3 and all(500 < step["tokens"] < 700 for step in steps)
    assert again["path"] == first["path"] and again["stages"]["train"]["status"] == "cached"
    with pytest.raises(InputError, match="Keep one of them"):
        pipeline.run("train.batch_tokens=600")
