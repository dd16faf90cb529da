"""Prepare, bound and tokenize together, on a model folder that has a tokenizer and no weights."""

import json
import re
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ftpipe.commands.run import run_once
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.data.tokenizer import CHATML
from ftpipe.data.tokens import shard_writer
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.pipeline.errors import InputError
from ftpipe.runs.context import Context
from ftpipe.stages.bound import bound
from ftpipe.stages.prepare import prepare
from ftpipe.stages.tokenize import rows_key, tokenize
from tests.data.labelling import TOOLS, assistant, call, save_model, trl_template, user
from tests.support import ROOT, Pipeline, Recorder, chat_rows, write_rows

app = cache(HydraApp)


def request_for(*overrides):
    return Context(compose(app(), ["model.name=model", "data.path=data.jsonl", *overrides]).config, Recorder()).data


class Stages:
    def __init__(self, *overrides):
        self.request = request_for(*overrides)
        self.prepared = prepare(self.request)
        self.bounded = bound(self.request, self.prepared)
        self.tokenized = tokenize(self.request, self.prepared, self.bounded)
        self.warnings = "\n".join(self.request.reporter.warnings)
        self.statuses = [stage.entry.status for stage in (self.prepared, self.bounded, self.tokenized)]

    def ids(self, part="train"):
        rows = getattr(self.tokenized, part)
        return [
            [(each.ids.tolist(), each.loss_mask.tolist()) for each in rows.row(number)] for number in range(len(rows))
        ]

    def texts(self, part="train"):
        tokenizer = self.tokenizer()
        return [tokenizer.decode(row[0][0]) for row in self.ids(part)]

    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.tokenized.prompt_format.tokenizer_folder)


@pytest.fixture(autouse=True)
def files(workspace):
    save_model("model")
    write_rows("data.jsonl", chat_rows(40))


@pytest.fixture
def encoded(monkeypatch):
    """The source rows that this process has encoded."""
    rows, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, row: rows.append(row) or encode(self, row))
    return rows


def test_a_short_run_tokenizes_only_its_rows_and_a_longer_one_adds_to_them(encoded):
    write_rows("data.jsonl", chat_rows(1000))
    short = Stages("train.max_steps=3", "data.eval_rows=5")
    assert (len(short.tokenized.train), len(short.tokenized.evaluation), len(encoded)) == (24, 5, 29)
    assert short.prepared.summary == "1,000 rows, question → answer"
    assert short.tokenized.summary.startswith("24 of 995 rows, ")
    longer = Stages("train.max_steps=5", "data.eval_rows=5")
    assert (longer.tokenized.entry.reason, len(encoded)) == ("train.max_steps changed", 45)
    assert longer.ids()[:24] == short.ids()


ROWS = {
    "good": lambda number: json.dumps({"question": f"Q{number}", "answer": "A"}),
    "empty": lambda number: json.dumps({"question": f"Q{number}", "answer": ""}),
    "long": lambda number: json.dumps({"question": f"Q{number}", "answer": "A" * 99}),
    "broken": lambda number: "{",
}


@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    kinds=st.lists(st.sampled_from(["good", *ROWS]), min_size=5, max_size=60),
    steps=st.lists(st.integers(1, 25), min_size=1, max_size=2),
    seed=st.integers(0, 3),
    as_text=st.booleans(),
    streaming=st.booleans(),
)
def test_bounded_and_unbounded_runs_read_the_same_rows(kinds, steps, seed, as_text, streaming):
    Path("data.jsonl").write_text("\n".join(ROWS[kind](n) for n, kind in enumerate(["good", "good", *kinds])))
    shared = [f"seed={seed}", "data.max_length=40", "data.broken_rows=skip", "train.batch_size=2", "data.eval_rows=0"]
    shared += ["data.columns.text=answer"] * as_text + ["data.streaming=true", "data.shuffle_buffer=7"] * streaming
    everything = Stages(*shared, "cache=unbounded", "train.max_steps=999" if streaming else "train.epochs=0.5").ids()
    for number in steps:
        assert Stages(*shared, f"train.max_steps={number}").ids() == everything[: 2 * number]


def test_counts_cover_this_runs_rows_whatever_ran_before():
    write_rows("data.jsonl", [{**row, "answer": ""} if n % 3 else row for n, row in enumerate(chat_rows(90))])
    alone = Stages("train.max_steps=1", "train.shuffle=false", "data.eval_rows=0", "cache=other").tokenized.counts
    Stages("train.shuffle=false", "data.eval_rows=0")
    assert Stages("train.max_steps=1", "train.shuffle=false", "data.eval_rows=0").tokenized.counts == alone
    assert (alone["read"], alone["usable"], alone["dropped"]) == (22, 8, {"no_answer": 14})


@pytest.mark.shows("seed", "train.shuffle")
def test_seed_and_shuffle_set_the_order_and_not_the_evaluation_rows():
    first, second, plain = Stages("seed=0"), Stages("seed=1"), Stages("train.shuffle=false")
    assert first.ids() != second.ids() and sorted(first.ids()) == sorted(second.ids()) == sorted(plain.ids())
    numbers = [int(text.split("item ")[1].split(",")[0]) for text in plain.texts()]
    assert numbers == sorted(numbers)
    assert first.ids("evaluation") == second.ids("evaluation")
    assert first.tokenized.evaluation_key == plain.tokenized.evaluation_key


@pytest.mark.shows("data.eval_rows")
@pytest.mark.parametrize("streaming", [[], ["data.streaming=true", "train.max_steps=99"]])
def test_held_out_rows_are_not_trained_on(streaming):
    for asked, expected in (("null", 4), (7, 7)):
        run = Stages(f"data.eval_rows={asked}", *streaming)
        assert len(run.ids("evaluation")) == expected and len(set(run.texts() + run.texts("evaluation"))) == 40
        assert len(run.ids()) == 40 - expected
    assert Stages("data.eval_rows=0", *streaming).tokenized.evaluation is None
    with pytest.raises(InputError, match=r"data\.eval_rows=40 leaves nothing to train on"):
        Stages("data.eval_rows=40", *streaming)


def test_small_data_is_not_held_out_and_settings_that_need_evaluation_are_refused():
    write_rows("data.jsonl", chat_rows(9))
    assert len(Stages().tokenized.train) == 9
    for setting in ("train.eval_every", "train.show_answers"):
        with pytest.raises(InputError, match=f"{setting} has no effect"):
            run_once(["model.name=model", "data.path=data.jsonl", "until=tokenize", f"{setting}=2"])


@pytest.mark.shows("data.eval_path")
def test_evaluation_data_is_read_from_its_start_and_leaves_training_alone():
    write_rows("a.jsonl", chat_rows(50)[40:])
    write_rows("b.jsonl", chat_rows(60)[50:])
    first, second = Stages("data.eval_path=a.jsonl"), Stages("data.eval_path=b.jsonl", "data.eval_rows=2")
    assert len(first.ids()) == 40 and len(first.ids("evaluation")) == 10
    assert [text.split("item ")[1][:2] for text in second.texts("evaluation")] == ["50", "51"]
    assert rows_key(first.request) == rows_key(second.request)
    assert first.tokenized.evaluation_key != second.tokenized.evaluation_key


def test_rows_key_follows_content_and_not_amounts_or_paths():
    Path("copy.jsonl").write_bytes(Path("data.jsonl").read_bytes())
    write_rows("other.jsonl", chat_rows(41))
    save_model("same"), save_model("changed", merges=[("a", "b")])
    same = ["train.max_steps=9", "train.epochs=3", "train.batch_size=1", "data.workers=1", "data.overflow=stop"]
    same += ["data.path=copy.jsonl", "model.name=same"]
    different = ["seed=1", "train.shuffle=false", "data.eval_rows=1", "data.system=Hi", "data.max_length=99"]
    different += ["data.path=other.jsonl", "model.name=changed", "model.chat_template=chatml", "data.overflow=drop"]
    usual = rows_key(request_for())
    assert {rows_key(request_for(line)) for line in same} == {usual}
    assert len({usual, *(rows_key(request_for(line)) for line in different)}) == len(different) + 1


def test_edits_in_place_rerun_and_say_why():
    Path("t.jinja").write_text(CHATML)
    assert Stages("model.chat_template=t.jinja").statuses == ["ran"] * 3
    for what, edit in {
        "the chat template": lambda: Path("t.jinja").write_text("Hi" + CHATML),
        "the tokenizer": lambda: save_model("model", merges=[("a", "b")]),
        "the data": lambda: write_rows("data.jsonl", chat_rows(41)),
    }.items():
        edit()
        assert Stages("model.chat_template=t.jinja").tokenized.entry.reason == f"{what} changed"


def test_another_process_hits_the_cache_without_heavy_imports():
    Stages()
    script = """
import sys
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.stages import bound
from ftpipe.runs import context
from ftpipe.stages import prepare
from ftpipe.stages import tokenize
from tests.support import Recorder
run = context.Context(compose(HydraApp(), ["model.name=model", "data.path=data.jsonl"]).config, Recorder()).data
prepared = prepare.prepare(run)
tokenized = tokenize.tokenize(run, prepared, bound.bound(run, prepared))
tokenized.train.row(0)
print(tokenized.entry.status, {"torch", "transformers", "datasets", "pyarrow"} & set(sys.modules))
"""
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}){script}"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "cached set()\n"


@pytest.mark.shows("data.broken_rows")
def test_a_broken_row_stops_the_run_that_reaches_it_and_is_named_where_it_is_now():
    with Path("data.jsonl").open("a") as file:
        file.write('\n{"question": "cut off\n')
    plain = ["train.shuffle=false", "data.eval_rows=0"]
    with pytest.raises(InputError, match=r"data\.jsonl, line 42: .*not valid JSON.*data\.broken_rows=skip"):
        Stages(*plain)
    assert len(Stages(*plain, "train.max_steps=5").ids()) == 40
    assert Stages(*plain, "data.broken_rows=skip").tokenized.counts["dropped"] == {"broken": 1}
    Path("data.jsonl").rename("moved.jsonl")
    moved = Stages(*plain, "data.broken_rows=skip", "data.path=moved.jsonl")
    assert moved.statuses == ["cached"] * 3
    assert "Skipped 1 broken row, such as moved.jsonl, line 42" in moved.warnings


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9] + b"123456789")])
def test_a_damaged_shard_is_made_again(damage):
    first = Stages("data.eval_rows=0")
    expected = first.ids()
    damage(next(Path(".ftpipe/shards").glob("*/*.safetensors")))
    again = Stages("data.eval_rows=0")
    assert again.ids() == expected and "damaged" in again.warnings


@pytest.mark.shows("data_cache")
def test_data_cache_holds_the_data_stages():
    Stages("data_cache=fast")
    for kind in ("index", "prepare", "bound", "tokenize", "shards"):
        assert Path("fast", kind).is_dir() and not Path(".ftpipe", kind).exists()


@pytest.mark.shows("data.system")
def test_a_system_prompt_goes_to_rows_without_one():
    write_rows("data.jsonl", [{"question": "A", "answer": "B"}, {"question": "C", "answer": "D", "system": "Own"}])
    first, second = Stages("data.system=Given", "train.shuffle=false").texts()
    assert "system\nGiven" in first and "system\nOwn" in second and "Given" not in second
    save_model("gemma", trl_template("gemma"))
    with pytest.raises(InputError, match=r"no place for a system prompt\. Add data\.system=null"):
        Stages("data.system=Given", "model.name=gemma")


@pytest.mark.shows("data.reasoning")
def test_reasoning_is_kept_or_stripped():
    save_model("model", trl_template("qwen3"))
    answers = [{"answer": "<think>Hmm</think>B"}, {"answer": "B", "reasoning": "Hmm"}]
    write_rows("data.jsonl", [{"question": "A", **answer} for answer in answers])
    assert all("Hmm" in text for text in Stages().texts())
    assert not any("Hmm" in text for text in Stages("data.reasoning=strip").texts())


@pytest.mark.shows("data.max_length", "data.overflow")
def test_long_rows_are_dropped_or_cut_with_a_warning():
    assert Stages().tokenized.train.longest > 100
    dropped, cut = Stages("data.max_length=100"), Stages("data.max_length=100", "data.overflow=truncate")
    assert dropped.tokenized.train.longest <= 100 == cut.tokenized.train.longest
    assert len(dropped.ids()) + dropped.tokenized.counts["dropped"]["too_long"] == len(cut.ids()) == 36
    assert "too long for data.max_length" in dropped.warnings and "Truncated" in cut.warnings
    with pytest.raises(InputError, match=r"No row is left to train on\. Of 36 rows read: 36 too long.*now 8"):
        Stages("data.max_length=8", "data.overflow=truncate")


def test_the_models_context_bounds_the_length():
    save_model("model", positions=100)
    assert Stages("data.overflow=turns").tokenized.train.longest <= 100
    with pytest.raises(InputError, match=r"positions for 100\. Set data\.max_length=100"):
        Stages("data.max_length=500")
    write_rows("data.jsonl", chat_rows(1))
    assert Stages("data.max_length=500").tokenized.train.longest <= 100


def test_warnings_come_on_cached_runs_too():
    row = {"question": "café <|im_end|>", "answer": "B", "reasoning": "Hmm"}
    write_rows("data.jsonl", [row])
    first, second = Stages("data.check_fields=false"), Stages("data.check_fields=false")
    assert second.statuses == ["cached"] * 3 and first.warnings == second.warnings
    assert all(words in second.warnings for words in ("a control token", "the reasoning of 1 row"))
    with pytest.raises(InputError, match="leaves out the reasoning"):
        Stages()


@pytest.mark.shows("data.template_date")
def test_the_date_is_a_setting_and_the_saved_template_is_unedited():
    with pytest.raises(InputError, match=r"data\.template_date has no effect"):
        Stages("data.template_date=2020-03-04")
    save_model("model", trl_template("llama3_2"))
    assert "01 Jan 2026" in Stages().texts()[0]
    run = Stages("data.template_date=2020-03-04")
    assert "04 Mar 2020" in run.texts()[0]
    assert (
        run.tokenizer().chat_template == trl_template("llama3_2")
        and not run.tokenized.prompt_format.template_is_foreign
    )


@pytest.mark.shows("model.chat_template")
def test_a_base_model_gets_chatml_and_stops_on_its_terminator():
    save_model("model", None)
    with pytest.raises(InputError, match=r"model\.chat_template=chatml"):
        Stages()
    run = Stages("model.chat_template=chatml")
    tokenizer, tokenized = run.tokenizer(), run.tokenized
    assert tokenizer.eos_token == "<|im_end|>" and tokenized.prompt_format.stop_token_ids == [tokenizer.eos_token_id]
    assert tokenizer.convert_ids_to_tokens(tokenized.prompt_format.chat_token_ids) == ["<|im_start|>", "<|im_end|>"]
    assert tokenized.prompt_format.template_is_foreign and tokenizer.chat_template == CHATML
    with pytest.raises(InputError, match=r"Cannot read model\.chat_template=none\.jinja"):
        Stages("model.chat_template=none.jinja")


def test_a_terminator_that_is_no_token_is_refused_with_a_fix_that_works():
    Path("t.jinja").write_text(CHATML.replace("<|im_end|>", "<|over|>"))
    with pytest.raises(InputError, match=r"<\|over\|>, which is no single token") as refusal:
        Stages("model.chat_template=t.jinja")
    fixed = Stages("model.chat_template=t.jinja", re.search("Add '(.*)'", str(refusal.value))[1])
    assert fixed.tokenizer().decode(fixed.tokenized.prompt_format.stop_token_ids) == "<|over|>"


def test_a_calls_terminator_is_a_stop_token_only_where_it_is_trained():
    save_model("model", trl_template("gptoss"))
    plain = Stages()
    assert plain.tokenizer().convert_ids_to_tokens(plain.tokenized.prompt_format.stop_token_ids) == ["<|return|>"]
    messages = [user("Hi"), assistant("", tool_calls=[call("get_weather", {"city": "Oslo"})])]
    write_rows("data.jsonl", [{"messages": messages, "tools": TOOLS}])
    assert plain.tokenizer().convert_ids_to_tokens(Stages().tokenized.prompt_format.stop_token_ids) == [
        "<|return|>",
        "<|call|>",
    ]


def test_each_chunk_of_raw_text_is_a_row_and_chat_settings_are_refused():
    write_rows("data.jsonl", [{"text": "x" * 95}])
    run = Stages("data.max_length=10")
    assert len(run.ids()) == 10 and len(Stages("data.max_length=10", "train.max_steps=1").ids()) == 8
    assert (
        run.tokenized.prompt_format.chat_token_ids == []
        and run.tokenizer().decode(run.tokenized.prompt_format.stop_token_ids) == "</s>"
    )
    for line in ("data.system=Hi", "data.reasoning=strip", "model.chat_template=chatml"):
        with pytest.raises(InputError, match=f"{line.partition('=')[0]} has no effect on raw text"):
            Stages(line)


@pytest.mark.shows("data.workers")
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux only")
def test_workers_give_the_same_rows_from_other_processes(encoded, monkeypatch):
    monkeypatch.setattr(shard_writer, "_SHARD_ROWS", 5)
    parallel = Stages("data.workers=2", "data.eval_rows=0")
    assert not encoded
    assert Stages("data.workers=1", "data.eval_rows=0", "cache=other").ids() == parallel.ids()
    assert len(encoded) == 40


@pytest.mark.slow
def test_tokenizing_continues_after_a_kill_and_no_worker_is_left(workspace):
    pipeline = Pipeline(workspace, "model")
    # Bulky rows make small shards.
    write_rows("data.jsonl", [{**row, "unused": "x" * 2000} for row in chat_rows(4000)])
    shared = ["data.eval_rows=0", "data.workers=2"]
    with pipeline.start("model.name=model", "data.path=data.jsonl", "until=tokenize", *shared) as process:
        while not list(Path(".ftpipe/shards").glob("*/*.safetensors")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGKILL)
    kept = {path: path.stat().st_mtime_ns for path in Path(".ftpipe/shards").glob("*/*.safetensors")}
    resumed = Stages(*shared)
    assert resumed.tokenized.entry.status == "resumed"
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in kept.items())
    assert all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children)
    assert resumed.ids() == Stages(*shared, "cache=unbroken").ids()


def test_data_settings_that_could_do_nothing_are_refused(pipeline):
    from datasets import Dataset

    Dataset.from_list(chat_rows(20)).to_parquet("data.parquet")
    with pytest.raises(InputError, match=r"data\.encoding has no effect on Parquet"):
        pipeline.run("data.path=data.parquet", "data.encoding=cp1251")
    with pytest.raises(InputError, match="weight has no effect on the only source"):
        pipeline.run("data.path=[{path:data.jsonl,weight:2}]")
