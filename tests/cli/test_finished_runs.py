"""chat, eval and export on a run folder, and picking the best checkpoint."""

import io
import json
import math
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftpipe.cli.main import main
from tests.plain import mean_loss, plain_rows
from tests.support import chat_rows, write_rows
from tests.training.test_resume import at_step, crash

SYSTEM = "Costs \\${price}, or {{ 7 * 7 }}."
KEEPING = ["train.lr=1e-2", "train.save_every=1", "train.keep_checkpoints=3", "output=run"]


def say(capsys, monkeypatch, *arguments, typed=""):
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    status = main([str(each) for each in arguments])
    printed = capsys.readouterr()
    return status, printed.out, printed.err


def plain_answer(model, tokenizer, messages):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    new = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()
    return tokenizer.decode(new[:-1]) if new[-1] == tokenizer.eos_token_id else tokenizer.decode(new) + "…"


def models(pipeline, folder):
    base, other = (AutoModelForCausalLM.from_pretrained(pipeline.model) for _ in range(2))
    is_adapter = folder.name == "adapter"
    tuned = PeftModel.from_pretrained(other, folder) if is_adapter else AutoModelForCausalLM.from_pretrained(folder)
    return base, tuned, AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow_variants
@pytest.mark.parametrize(("method", "device"), [("lora", "cpu"), ("full", "cpu"), ("lora", "mlx")])
def test_chat_answers_as_transformers_does_without_cache_or_data(pipeline, capsys, monkeypatch, method, device):
    run = pipeline.run(f"method={method}", f"data.system='{SYSTEM}'", "train.max_steps=12", *KEEPING)
    shutil.rmtree(".ftpipe")
    pipeline.data.unlink()
    base, tuned, tokenizer = models(pipeline, run.path / ("adapter" if method == "lora" else "merged"))
    history, expected = [{"role": "system", "content": SYSTEM.replace("\\", "")}], []
    for question in ("What is item 3?", "And item 4?"):
        history.append({"role": "user", "content": question})
        old, new = (plain_answer(model, tokenizer, history) for model in (base, tuned))
        history.append({"role": "assistant", "content": new.removesuffix("…")})
        expected.append(f"base:  {old}\ntuned: {new}\n")
    assert old != new
    typed = "What is item 3?\n\nAnd item 4?\n/new\nWhat is item 3?"
    arguments = "chat", "run", "--compare", "--max-new-tokens=6", f"device={device}"
    assert say(capsys, monkeypatch, *arguments, typed=typed)[:2] == (0, "".join([*expected, expected[0]]))


def test_chat_takes_the_system_prompt_that_the_rows_share(pipeline, capsys, monkeypatch):
    write_rows(pipeline.data, [{"system": "Be brief.", **row} for row in chat_rows(20)])
    pipeline.run("output=run")
    assert "System prompt: Be brief." in say(capsys, monkeypatch, "chat", "run/adapter")[2]


def test_eval_agrees_with_the_run_and_with_peft_and_is_cached(pipeline, capsys, monkeypatch):
    rows = [{"question": row["question"], "answer": "#### 7"} for row in chat_rows(30)]
    write_rows(pipeline.data, rows)
    run = pipeline.run("method=full", "train.max_steps=15", *KEEPING)
    own = json.loads(say(capsys, monkeypatch, "eval", "run", "--json")[1])
    assert {"before": own["base"]["loss"], "after": own["tuned"]["loss"]} == run.record["eval_loss"]
    assert (own["base"]["score"], own["tuned"]["score"], own["metric"]) == (0, 1, "same number")

    other = [{**row, "answer": f"#### {7 + number % 2}"} for number, row in enumerate(chat_rows(45)[40:])]
    write_rows("other.jsonl", other)
    arguments = "eval", "run", "data.path=other.jsonl", "data.eval_rows=4", "--regex=#+ (.)"
    status, table, _ = say(capsys, monkeypatch, *arguments)
    assert status == 0 and "0.0%     50.0%   of 4, by same group of #+ (.)" in table
    first, second = json.loads((run.path / "run.json").read_text())["evaluations"]
    _, tuned, tokenizer = models(pipeline, run.path / "merged")
    with torch.no_grad():
        loss = mean_loss(tuned, plain_rows(tokenizer, other[:4])).item()
    assert first == own and second["tuned"] == pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss), "score": 0.5}, rel=1e-4
    )
    answers = [json.loads(line) for line in (run.path / second["answers"]).read_text().splitlines()]
    assert [each["tuned_is_right"] for each in answers] == [True, False, True, False]
    monkeypatch.setattr("ftpipe.inference.loader.open_backend", pytest.fail)
    assert say(capsys, monkeypatch, *arguments)[:2] == (0, table)


@pytest.mark.usefixtures("warm_cache")
def test_a_kept_checkpoint_is_evaluated_and_exported_by_its_step(pipeline, capsys, monkeypatch):
    run = pipeline.run(*KEEPING, "train.eval_every=1")
    at_two = json.loads(say(capsys, monkeypatch, "eval", "run@2", "--score=none", "--json")[1])
    assert at_two["tuned"]["loss"] == pytest.approx(run.metrics[1]["eval_loss"], rel=1e-6)
    shorter = pipeline.run(*KEEPING[:-1], "train.max_steps=2", "train.schedule=constant", "export.formats=[merged]")
    whole = pipeline.run(*KEEPING[:-1], "train.schedule=constant")
    assert say(capsys, monkeypatch, "export", f"{whole.path}@2", "export.formats=[merged]")[0] == 0
    file = "merged/model.safetensors"
    assert (whole.path / "step-2" / file).read_bytes() == (shorter.path / file).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("chat rnu", "not a run folder"),
        ("chat run@7", "keeps no checkpoint of step 7"),
        ("chat run train.lr=1", "train.lr has no effect"),
        ("eval run --regex (", "no regular expression"),
        ("eval run --regex zzz", "No answer in the data"),
        ("eval run data.max_length=9", "data.path=OTHER_ROWS"),
    ],
)
def test_mistakes_are_explained(finished_run, capsys, monkeypatch, arguments, message):
    status, _, errors = say(capsys, monkeypatch, *arguments.split())
    assert status == 2 and message in errors


def test_a_run_folder_is_trusted_no_more_than_a_recipe(pipeline, capsys, monkeypatch):
    run = pipeline.run("output=run", "model.trust_remote_code=true", "until=train")
    jobs = []
    monkeypatch.setattr("ftpipe.inference.loader.open_backend", lambda job, workers: jobs.append(job) or crash(None))
    with pytest.raises(ZeroDivisionError):
        say(capsys, monkeypatch, "chat", run.path)
    assert [job.trust_remote_code for job in jobs] == [False]


@pytest.mark.shows("train.early_stopping", "train.result")
def test_early_stopping_exports_the_best_step_also_after_a_resume(pipeline, monkeypatch):
    held_out = [{"question": "What is item 1?", "answer": "Item 1 is ZZZ QQQ XXX."}]
    write_rows("held.jsonl", held_out)
    settings = "data.eval_path=held.jsonl train.max_steps=60 train.lr=2e-2 train.eval_every=1 train.keep_checkpoints=1"
    settings = [*settings.split(), "method=full", "train.schedule=constant", "train.early_stopping=3"]
    run = pipeline.run(*settings)
    losses = [line["eval_loss"] for line in run.metrics]
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 3 < 60 and run.record["training"]["exported_step"] == best
    _, tuned, tokenizer = models(pipeline, run.path / "merged")
    assert mean_loss(tuned, plain_rows(tokenizer, held_out)).item() == pytest.approx(min(losses), rel=1e-4)
    assert run.record["eval_loss"]["after"] == pytest.approx(min(losses))
    assert pipeline.run(*settings, "train.result=last").record["eval_loss"]["after"] == pytest.approx(losses[-1])

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, best + 2, crash)
        pipeline.run(*settings, "cache=other", "output=resumed")
    resumed = pipeline.run(*settings, "cache=other", "output=resumed")
    assert (resumed.losses, resumed.record["eval_loss"]) == (run.losses, run.record["eval_loss"])
    # Here the evaluation rows shape the result.
    write_rows("held.jsonl", chat_rows(41)[40:])
    assert pipeline.run(*settings, "until=tokenize").record["train_key"] != run.record["train_key"]


@pytest.mark.shows("train.early_stopping_delta")
@pytest.mark.usefixtures("warm_cache")
def test_a_gain_below_the_delta_does_not_count(pipeline):
    settings = ["train.max_steps=6", "train.eval_every=1", "train.early_stopping=2", "until=train"]
    assert len(pipeline.run(*settings).metrics) == 6
    assert len(pipeline.run(*settings, "train.early_stopping_delta=1").metrics) == 3
