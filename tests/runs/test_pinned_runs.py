"""Whatever shapes an opened model's answers is in their key, or stops the command when it changes."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import ftpipe
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.cli.main import main
from ftpipe.open_model import open_run
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.runs.run import Run
from tests.support import Pipeline, chat_rows, inside, objective_settings, pair_rows, write_rows
from tests.vision import vision_model, write_pictures

PROMPTS = [row["question"] for row in chat_rows(3)]
CHANGED = "changed while it was being read"


@pytest.fixture(scope="module")
def _other(tmp_path_factory, model_folder):
    """A run that differs from `finished_run` in its rate alone."""
    pipeline = Pipeline(folder := tmp_path_factory.mktemp("other"), model_folder)
    with inside(folder):
        return pipeline.run("output=other", "train.lr=5e-2", "until=train").path


def put_in_place(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def negate(folder):
    """Give a model other weights."""
    file = Path(folder, "model.safetensors")
    save_file({name: -each for name, each in load_file(file).items()}, file, {"format": "pt"})


def answers(model, prompts=PROMPTS):
    return model.predict(prompts, max_new_tokens=6)


def stored_answers():
    return {path.parent.name for path in Path(".ftpipe").glob("generate/*/entry.json")}


def evaluations():
    return json.loads(Path("run/run.json").read_text()).get("evaluations", [])


def test_a_loaded_run_stops_once_its_folder_is_replaced(finished_run, _other):
    unused, used = ftpipe.load("run"), ftpipe.load("run")
    first = answers(used)
    put_in_place(_other, "run")
    for call in (lambda: answers(unused), lambda: answers(used), lambda: answers(used, ["New?"]), used.evaluate):
        with pytest.raises(FtpipeError, match=f"run.*{CHANGED}"):
            call()
    assert answers(ftpipe.load("run")) == answers(ftpipe.load(_other)) != first


def test_a_loaded_run_outlasts_its_own_commands(pipeline, finished_run):
    model = ftpipe.load("run")
    pipeline.run("output=run", "log_level=error")
    assert main(["export", "run"]) == 0
    assert answers(model) == answers(ftpipe.load("run"))


@pytest.mark.parametrize("during", ["restore", "generate"])
def test_a_run_replaced_during_an_evaluation_leaves_nothing_behind(finished_run, _other, monkeypatch, capsys, during):
    usual, stored = getattr(TorchBackend, during), []

    def replacing(*arguments):
        stored.append(stored_answers())
        put_in_place(_other, "run")
        return usual(*arguments)

    monkeypatch.setattr(TorchBackend, during, replacing)
    assert main(["eval", "run", "--max-new-tokens", "5"]) == 1
    assert CHANGED in capsys.readouterr().err
    assert [stored_answers()] == stored
    assert Path("run/run.json").read_bytes() == (_other / "run.json").read_bytes()


def test_an_export_writes_nothing_into_the_run_that_took_its_place(finished_run, _other):
    with open_run("run", [], ["export"]) as opened:
        put_in_place(_other, "run")
        with pytest.raises(FtpipeError, match=CHANGED):
            opened.export()
    assert not Path("run/adapter").exists()


@pytest.mark.parametrize("has_digests", [True, False])
def test_another_runs_checkpoint_is_refused_and_never_resumed_from(pipeline, finished_run, _other, has_digests):
    own = Path("run/checkpoint/weights.safetensors").read_bytes()
    if not has_digests:
        edit("run/run.json", written={})
        assert ftpipe.load("run")
    put_in_place(_other / "checkpoint", "run/checkpoint")
    for call in (
        lambda: ftpipe.load("run"),
        lambda: pipeline.run("model.name=run"),
        lambda: pipeline.run("train.continue_from=run", "train.max_steps=4"),
    ):
        with pytest.raises(InputError, match="checkpoint is damaged, or is another run's"):
            call()
    shutil.rmtree(".ftpipe/train")
    pipeline.run("output=run", "until=train")
    assert Path("run/checkpoint/weights.safetensors").read_bytes() == own
    put_in_place(_other / "checkpoint", "run/best_checkpoint")
    with pytest.raises(InputError, match="best_checkpoint is damaged, or is another run's"):
        ftpipe.load("run")


def test_a_tokenizer_with_a_file_more_or_less_is_refused(finished_run):
    added = Path("run/tokenizer/special_tokens_map.json")
    added.write_text('{"eos_token": "<|endoftext|>"}')
    with pytest.raises(InputError, match=r"special_tokens_map\.json was added"):
        ftpipe.load("run")
    added.rename("run/tokenizer/notes.txt")
    assert ftpipe.load("run")
    Path("run/tokenizer/chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"has lost .*chat_template\.jinja"):
        ftpipe.load("run")


def test_a_model_stops_at_its_own_tokens_and_a_run_at_those_it_saved(finished_run, model_folder):
    shutil.copytree(model_folder, "base")
    options = ["device=cpu", "device.precision=fp32"]
    plain, tuned = answers(ftpipe.load("base", options)), answers(ftpipe.load("run"))
    edit("base/generation_config.json", eos_token_id=list(range(384)), repetition_penalty=9.0)
    assert any(plain) and not any(answers(ftpipe.load("base", options)))
    assert answers(ftpipe.load("run", ["model.name=base", "cache=fresh"])) == tuned


def test_an_adapter_that_transformers_would_add_to_the_base_is_refused(finished_run, model_folder):
    shutil.copytree(model_folder, "base")
    for path in Path("run/adapter").glob("adapter_*"):
        shutil.copy(path, "base")
    with pytest.raises(InputError, match="holds an adapter beside its weights"):
        answers(ftpipe.load("run", ["model.name=base"]))


def test_a_replaced_evaluation_file_is_not_called_the_held_out_rows(pipeline, warm_cache, capsys):
    write_rows("held out.jsonl", chat_rows(44)[40:])
    pipeline.run("output=run", "data.eval_path='held out.jsonl'", "until=train")
    assert main(["eval", "run", "--score", "none"]) == 0
    write_rows("held out.jsonl", chat_rows(50)[44:])
    capsys.readouterr()
    assert main(["eval", "run", "--score", "none"]) == 2
    fix = re.search(r"no longer has the run's held-out rows.* add (.+)", capsys.readouterr().err, re.DOTALL)[1]
    assert main(["eval", "run", "--score", "none", *shlex.split(fix)]) == 0
    assert [each["rows"] for each in evaluations()] == [4, 6]
    # Settings that described the run's own files are left behind without a note.
    assert "Dropped" not in capsys.readouterr().err


def test_evaluations_by_different_functions_are_all_kept(finished_run):
    model, limit = ftpipe.load("run"), {"eval.max_new_tokens": 2}

    def longer_than(length):
        return model.evaluate(score=lambda completions: [len(each) > length for each in completions], overrides=limit)

    def by_a_file(content):
        Path("score.txt").write_text(content)
        return model.evaluate(
            score=lambda prompts: [int(Path("score.txt").read_text())] * len(prompts), overrides=limit
        )

    ids = [each["id"] for each in (longer_than(500), longer_than(600), by_a_file("0"), by_a_file("1"))]
    assert longer_than(500)["id"] == ids[0]
    assert sorted(each["id"] for each in evaluations()) == sorted(set(ids)) and len(set(ids)) == 4


def test_a_replaced_teacher_is_refused(pipeline, capsys):
    pipeline.run(*objective_settings(pipeline.folder)["distill"], "output=run", "until=train")
    evaluate, further = ["eval", "run", "--score", "none"], ["continue", "run", "train.max_steps=4", "until=train"]
    shutil.copytree("teacher", "original")
    negate("teacher")
    for command in (evaluate, further):
        assert main(command) == 2
        assert "is no longer the model that taught" in capsys.readouterr().err
        assert main([*command, "objective.teacher=original"]) == 0
    assert main([*evaluate, "objective=sft"]) == 0
    assert main([*further, "objective.teacher=teacher"]) == 2
    assert main([*evaluate, "objective.teacher=teacher"]) == 0
    assert "was not trained with the teacher named here" in capsys.readouterr().err
    assert len({each["tuned"]["loss"] for each in evaluations()}) == 3


@pytest.mark.parametrize("edited", ["rewards.py", "reward_unit.py"])
def test_edited_rewards_are_refused_and_make_another_run(pipeline, capsys, edited):
    settings = [*objective_settings(pipeline.folder)["grpo"], "train.max_steps=1", "until=train"]
    Path("rewards.py").write_text(f"import reward_unit\n{Path('rewards.py').read_text()}")
    Path("reward_unit.py").write_text("")
    run, rewards = pipeline.run(*settings), "objective.rewards=[rewards.py:spaces]"
    evaluate = ["eval", str(run.path), "--score", "none"]
    assert main([*evaluate, rewards]) == 0
    Path(edited).write_text(Path(edited).read_text() + "UNIT = 2\n")
    for command in ([*evaluate, rewards], ["continue", str(run.path), "train.max_steps=2", settings[1]]):
        assert main(command) == 2
        assert "so these are not that run's rewards" in capsys.readouterr().err
    shutil.copy("rewards.py", "copy.py")
    assert main([*evaluate, "objective.rewards=[copy.py:spaces]"]) == 0
    assert pipeline.run(*settings).record["train_key"] != run.record["train_key"]
    # A released run has no `identity`, but its cache may still know its rewards.
    edit(run.path / "run.json", identity={})
    assert main([*evaluate, rewards]) == 2


def test_a_run_that_did_not_record_its_rewards_imports_is_not_trained_again(pipeline):
    settings = [*objective_settings(pipeline.folder)["grpo"], "train.max_steps=1", "until=train", "output=run"]
    Path("rewards.py").write_text(f"import reward_unit\n{Path('rewards.py').read_text()}")
    Path("reward_unit.py").write_text("")
    identity = pipeline.run(*settings).record["identity"]
    del identity["inputs"]["what the rewards import"]
    edit("run/run.json", identity=identity)
    assert pipeline.run(*settings).executed == []


def test_a_replaced_parent_or_reference_is_refused(pipeline, finished_run, _other, capsys):
    pairs = write_rows("pairs.jsonl", pair_rows(20))
    pipeline.run("model.name=run", "objective=dpo", f"data.path={pairs}", "output=child", "until=train")
    model = ftpipe.load("child")
    negate("run/merged")
    with pytest.raises(FtpipeError, match=CHANGED):
        answers(model)
    put_in_place(_other, "run")
    for command in (["eval", "child"], ["continue", "child", "train.max_steps=4"]):
        assert main(command) == 2
        assert re.search("is (no longer|not) the model that", capsys.readouterr().err)


@pytest.mark.slow
def test_a_run_keeps_the_processor_that_it_saved_and_a_model_follows_its_own(workspace, capsys):
    pipeline = Pipeline(workspace, vision_model(workspace / "base", "qwen3_vl"))
    write_pictures(workspace, 12)
    rows = [{"image": f"pictures/{at}.png", "question": "What is it?", "answer": f"Item {at}."} for at in range(12)]
    write_rows(pipeline.data, rows)
    pipeline.run("output=run", "data.eval_rows=2", "data.max_pixels=512", "until=train")
    prompts = [{"image": each["image"], "question": each["question"]} for each in rows[:4]]

    def said(name, *more):
        return answers(ftpipe.load(name, ["device=cpu", "device.precision=fp32", *more]), prompts)

    def losses(*more):
        result = ftpipe.load("run", more).evaluate(score="none")
        return result["base"]["loss"], result["tuned"]["loss"]

    plain, tuned, held_out = said("base"), said("run"), losses()
    assert said("run", "data.max_pixels=2048") != tuned
    # This changes the pixels, and no token.
    edit("base/preprocessor_config.json", image_mean=[4, -4, 4])
    assert plain != said("base") == said("base", "cache=fresh")
    assert said("run") == said("run", "cache=fresh") == tuned
    assert losses() == pytest.approx(held_out) and losses("cache=fresh") == pytest.approx(held_out)
    with pytest.raises(InputError, match="no longer the one that"):
        said("run", "data.max_pixels=2048")
    assert main(["continue", "run", "train.max_steps=4"]) == 2
    assert "no longer the one that" in capsys.readouterr().err


def test_a_model_that_was_loaded_through_a_link_stays_that_run(pipeline):
    first, second = (pipeline.run(f"train.lr={rate}", f"output=run{rate}") for rate in (1e-4, 1e-2))
    (link := pipeline.folder / "best").symlink_to(first.path)
    with ftpipe.load("best") as model:
        link.unlink()
        link.symlink_to(second.path)
        assert model.evaluate(score="none")["tuned"]["loss"] == pytest.approx(first.record["eval_loss"]["after"])
    assert "evaluations" not in Run(second.path).record
