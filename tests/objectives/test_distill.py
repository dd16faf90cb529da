"""objective=distill, run whole."""

import gc
import json
import weakref

import pytest

import ftpipe
from ftpipe.cli.main import main
from ftpipe.inference import loader
from ftpipe.pipeline.errors import InputError
from tests.support import tiny_model, write_rows


@pytest.fixture
def loaded(monkeypatch):
    """Each model that was loaded, with the number of those that were still in memory then."""
    names, alive, load = [], weakref.WeakSet(), loader.open_backend

    def loading(job, workers):
        gc.collect()
        names.append(("teacher" if job.is_teacher else "student", len(alive)))
        backend = load(job, workers)
        alive.add(backend.model)
        return backend

    monkeypatch.setattr(loader, "open_backend", loading)
    return names


def test_the_teacher_runs_once_and_alone_for_any_student_seed_or_method(train, workspace, loaded, capsys):
    settings = "train.epochs=1", "train.batch_size=12", "until=train"
    run = train("distill", *settings)
    assert loaded == [("teacher", 0), ("student", 0)]
    assert run.record["eval_loss"]["after"] < run.record["eval_loss"]["before"] - 0.05
    other = tiny_model(workspace / "other", "qwen3", head_dim=8)
    # Its tokenizer's files differ, and its tokens do not.
    (other / "chat_template.jinja").write_text((other / "chat_template.jinja").read_text() + "{# its own #}")
    swept = [*train.overrides("distill", *settings, "model.name=other", "seed=7"), "method=qlora,full"]
    assert [each["status"] for each in ftpipe.sweep(swept)] == ["done"] * 2
    assert [name for name, _ in loaded].count("teacher") == 1
    assert main(["eval", str(run.path), "objective=sft", "--json", "--score", "none"]) == 0
    as_sft = json.loads(capsys.readouterr().out)["tuned"]["loss"]
    assert as_sft == pytest.approx(run.record["eval_distillation"]["after"]["token_loss"], abs=1e-5)


def test_it_reads_only_the_bounded_rows_and_a_longer_run_only_the_further_ones(train, workspace, capsys):
    def rows_read(*settings):
        run = train("distill", "data.eval_rows=0", "until=train", *settings)
        return run, [line.split()[3] for line in capsys.readouterr().err.splitlines() if "the teacher read" in line]

    (short, first), (_, further) = rows_read("train.max_steps=2"), rows_read("train.max_steps=5")
    assert (first, further) == (["8"], ["12"])
    stored = list(workspace.glob(".ftpipe/teacher/*/top_ids.npy"))
    assert sum(each.stat().st_size for each in stored) < 20 * 30 * 8 * 4
    for each in stored:
        each.write_bytes(each.read_bytes()[:-4] + b"oops")
    again, read = rows_read("train.max_steps=2", "train.weight_decay=1e-9")
    assert read == ["8"] and again.losses == pytest.approx(short.losses, rel=1e-5)
    tiny_model(workspace / "teacher", initializer_range=0.2)
    changed, read = rows_read("train.max_steps=2")
    assert read == ["8"] and changed.record["stages"]["train"]["reason"] == "the teacher changed"


def test_on_its_own_samples_the_student_comes_closer_to_the_teacher(train, loaded):
    train.pipeline.run("method=full", "train.lr=1e-2", "train.max_steps=8", "output=tuned")
    loaded.clear()
    run = train("on-policy", "objective.teacher=tuned", "train.max_steps=8", "until=train")
    assert run.record["eval_loss"]["after"] < 0.8 * run.record["eval_loss"]["before"]
    assert loaded == [("student", 0), ("teacher", 1)]


@pytest.mark.parametrize("setting", ["objective.teacher=renumbered", "model.special_tokens=[<new>]"])
def test_a_teacher_with_other_tokens_is_refused_with_a_way_out(train, workspace, loaded, setting):
    path = tiny_model(workspace / "renumbered") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    numbers = tokenizer["model"]["vocab"]
    numbers["a"], numbers["b"] = numbers["b"], numbers["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"(?s)another tokenizer .*differ in '(a|<new>)'.*ftpipe predict"):
        train("distill", setting.replace("<new>", "'<new>'"))
    assert not loaded


def test_a_row_beyond_the_teachers_positions_is_refused(train, workspace):
    tiny_model(workspace / "teacher", max_position_embeddings=20)
    with pytest.raises(InputError, match="the teacher has positions for 20"):
        train("distill")


def test_a_held_out_row_beyond_the_teachers_positions_is_refused_when_training_is_cached(train, workspace):
    def evaluated_on(answer):
        path = write_rows(workspace / "held_out.jsonl", [{"question": "Well?", "answer": answer}])
        return train("distill", "until=train", f"data.eval_path={path}")

    tiny_model(workspace / "teacher", max_position_embeddings=120)
    evaluated_on("Yes.")
    assert evaluated_on("No.").record["stages"]["train"]["status"] == "cached"
    with pytest.raises(InputError, match="the teacher has positions for 120"):
        evaluated_on("zq" * 70)


@pytest.mark.shows("objective.teacher_revision")
def test_a_revision_is_the_teachers_own(train):
    with pytest.raises(InputError, match=r"objective\.teacher_revision has no effect"):
        train("distill", "objective.teacher_revision=main")
