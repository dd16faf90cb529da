"""`ftpipe continue`, against the run that was as long from the start."""

import json
import shutil
from pathlib import Path

import pytest

from ftpipe.cli.main import main
from ftpipe.training.schedule import Batches
from tests.support import Run, chat_rows, pair_rows, write_rows
from tests.training.test_resume import adapter_bytes, at_step, crash

# Several epochs and dropout, so that every part of the state matters.
CONSTANT = "train.schedule=constant", "train.lr=1e-2", "train.batch_size=9", "method.dropout=0.1"
QUICK = "device.fast_paths=false"


def continued(*arguments, output="more"):
    assert main(["continue", *arguments, f"output={output}"]) == 0
    return Run.of({**json.loads(Path(output, "run.json").read_text()), "path": output})


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow_variants
@pytest.mark.shows("train.continue_from")
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_at_a_constant_rate_two_runs_equal_one_even_without_the_cache(pipeline, capsys, objective):
    write_rows(pipeline.data, (pair_rows if objective == "dpo" else chat_rows)(40))
    settings = *CONSTANT, f"objective={objective}", QUICK
    whole = pipeline.run(*settings, "train.max_steps=9", "cache=other")
    first = pipeline.run(*settings, "output=first")
    before = contents("first")
    shutil.rmtree(".ftpipe")
    more = continued("first", "train.max_steps=9")
    assert "after step 3, to step 9. The learning rate stays at 1.00e-02." in capsys.readouterr().err
    assert more.losses == pytest.approx(whole.losses, abs=1e-5) and contents("first") == before
    ends = {"before": first.record["eval_loss"]["after"], "after": whole.record["eval_loss"]["after"]}
    assert more.record["eval_loss"] == pytest.approx(ends, abs=1e-5)
    # The reference's scores are summed in other company, and so round otherwise.
    assert objective == "dpo" or adapter_bytes(more.path) == adapter_bytes(whole.path)
    (link,) = more.record["lineage"]
    assert (link["relation"], link["train_key"], link["steps"]) == ("continued", first.record["train_key"], 3)
    assert more.record["command"] == "ftpipe continue first train.max_steps=9 output=more"
    assert more.executed == list(more.record["stages"]) and not continued("first", "train.max_steps=9").executed


def test_more_epochs_skip_no_row_and_say_what_the_rate_does(pipeline, capsys, monkeypatch):
    write_rows(pipeline.data, [{"q": row["question"], "a": row["answer"]} for row in chat_rows(10)])
    indices, read = Batches.indices, []
    monkeypatch.setattr(Batches, "indices", lambda self, step: read.append(indices(self, step)) or read[-1])
    first = pipeline.run(
        "train.epochs=1", "data.eval_rows=0", "data.columns={prompt:q,answer:a}", "output=first", QUICK
    )
    pipeline.data.rename("moved.jsonl")
    typed = "first", "train.epochs=2", "data.path=moved.jsonl", "train.save_every=1"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 2, crash)
        continued(*typed)
    # The step that crashed was read, and so was the one after it.
    del read[-2:]
    second = continued(*typed)
    assert second.record["stages"]["train"]["reason"] == "from step 4"
    rates = [line["lr"] for line in second.metrics]
    assert (
        f"was {rates[2]:.2e}. It now follows the cosine schedule of a run of 6 steps: it starts at {rates[3]:.2e} "
        f"and ends at {rates[5]:.2e}." in capsys.readouterr().err
    )
    third = continued("more", "train.max_steps=7", output="most")
    assert list(map(len, read)) == [4, 4, 2, 4, 4, 2, 4]
    assert [sorted(row for step in epoch for row in step) for epoch in (read[:3], read[3:6])] == [[*range(10)]] * 2
    assert third.losses[:3] == first.losses and [each["steps"] for each in third.record["lineage"]] == [3, 6]


def test_what_would_not_be_a_continuation_is_refused(pipeline, capsys):
    pipeline.run("output=first", "until=train", "train.eval_every=1", "train.lr=1e-2", QUICK)
    other = write_rows("other.jsonl", chat_rows(41))
    Path("other.jinja").write_text("Hello. " + (pipeline.model / "chat_template.jinja").read_text())
    for typed, message in {
        "": "has already taken 3 steps",
        "train.epochs=0.2": "train.epochs=0.2 leaves nothing to do",
        "train.max_steps=5 method.rank=4": "method.rank is 4, but was 16",
        "train.max_steps=5 method=full": "method.name is full, but was lora",
        "train.max_steps=5 seed=1": "model.name=",
        "train.max_steps=5 train.batch_size=2": "train.batch_size is 2, but was 4",
        "train.max_steps=5 data.eval_rows=2": "Other rows would be held out",
        f"train.max_steps=5 data.path={other}": "The data has changed",
        "train.max_steps=5 model.chat_template=other.jinja": "the chat template has changed",
        "train.max_steps=5 train.result=best": "did not keep it",
        "train.max_steps=5 output=first": "holds another training run",
    }.items():
        assert main(["continue", "first", *typed.split()]) == 2, typed
        assert message in capsys.readouterr().err, typed
    Path("first/checkpoint/optimizer.safetensors").write_bytes(b"")
    assert main(["continue", "first", "train.max_steps=5"]) == 2 and "is damaged" in capsys.readouterr().err
