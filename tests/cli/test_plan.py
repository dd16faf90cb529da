"""`ftpipe plan`, against what the run then does."""

import json
import shutil
from pathlib import Path

import pytest

from ftpipe import estimate
from ftpipe.cli.main import main
from ftpipe.stages import tokenize
from tests.support import CHATML, STAGES, chat_rows, pair_rows, tiny_model, write_rows
from tests.training.test_resume import at_step, crash

QUICK = "device.fast_paths=false"
# Llama 3.1 8B's sizes, without any weights.
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "dtype": "bfloat16"}


@pytest.fixture
def plan(pipeline, capsys):
    def planned(*more, flags=()):
        capsys.readouterr()
        assert main(["plan", "--json", *flags, *pipeline.overrides(*more)]) == 0
        return json.loads(capsys.readouterr().out)

    return planned


@pytest.fixture
def large(pipeline):
    shutil.copytree(pipeline.model, "large", ignore=shutil.ignore_patterns("*.safetensors"))
    config = pipeline.folder / "large/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | LARGE))
    write_rows(pipeline.data, [{**row, "answer": row["answer"] * 60} for row in chat_rows(40)])
    return "model.name=large", "device=cuda", "device.precision=auto"


def stages_of(plan):
    return [(stage["status"], stage["reason"]) for stage in plan["stages"].values()]


def test_it_foretells_each_stage_and_finishes_none(pipeline, plan, monkeypatch):
    settings = QUICK, "train.save_every=1"
    first = plan(*settings)
    assert first["stages"] == plan(*settings)["stages"] and list(first["stages"]) == STAGES
    assert {status for status, _ in stages_of(first)} == {"will run"} and not (pipeline.folder / "runs").exists()
    assert "matrix product" in first["time"]["basis"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 3, crash)
        pipeline.run(*settings)
    assert stages_of(plan(*settings))[2:4] == [("cached", None), ("will resume", "from step 2")]

    run = pipeline.run(*settings)
    assert run.path == pipeline.folder / first["path"]
    assert stages_of(done := plan(*settings)) == [("cached", None)] * 5 and done["disk"]["total"] == 0
    assert stages_of(plan(*settings, "export.formats=[adapter,merged]"))[3:] == [
        ("cached", None),
        ("will run", "merged not in the cache"),
    ]
    other = plan(*settings, "train.lr=1e-3")
    assert stages_of(other)[2:4] == [("cached", None), ("will run", "train.lr changed")]
    assert other["time"]["basis"] == "as measured on 1 thread"


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    "settings",
    [
        "method.rank=4 method.targets=[q_proj] method.modules_to_save=[lm_head,norm] train.epochs=2.5",
        "method=dora model.name=tied objective=dpo data.path=pairs.jsonl",
        "method=qlora data.path=text.jsonl data.max_length=16 train.max_steps=7",
        "method=full model.name=tied",
        "method=osft model.name=tied",
    ],
)
def test_its_counts_are_the_runs(pipeline, plan, settings):
    tiny_model("tied", "gpt2")
    write_rows("pairs.jsonl", pair_rows(30))
    write_rows("text.jsonl", [{"text": row["answer"] * 3} for row in chat_rows(30)])
    typed = *settings.split(), QUICK, "until=train"
    planned, record = plan(*typed), pipeline.run(*typed).record
    assert planned["sampled_rows"] is None and planned["rows"] == record["data"]["usable"]
    for figure in ("steps", "trainable_parameters"):
        assert planned[figure] == record["training"][figure]
    # A later epoch's first rows are other ones.
    assert planned["tokens"] == pytest.approx(record["training"]["tokens"], rel=0.03 if "epochs" in settings else 0)
    written = sum(path.stat().st_size for path in pipeline.folder.glob("runs/*/checkpoint/*.safetensors"))
    assert planned["disk"]["parts"]["checkpoints"] == pytest.approx(4 * written, rel=0.15)


def test_large_data_is_judged_by_a_sample(pipeline, plan, monkeypatch):
    monkeypatch.setattr(tokenize, "_SAMPLE_ROWS", 100)
    write_rows(pipeline.data, chat_rows(1000))
    planned = plan("train.epochs=1", "device=cuda")
    exact = pipeline.run("train.epochs=1", "until=tokenize").record["data"]
    assert (planned["sampled_rows"], planned["rows"], planned["steps"]) == (100, exact["usable"], 224)
    assert planned["tokens"] == pytest.approx(exact["tokens"], rel=0.05)


def test_without_weights_or_a_card_it_names_the_smallest_change_that_fits(plan, large, pipeline, capsys):
    unknown = plan(*large)
    assert (unknown["parameters"], unknown["trainable_parameters"]) == (8_030_261_248, 41_943_040)
    assert unknown["memory"]["parts"]["weights"] == pytest.approx(16.3e9, rel=0.01)
    assert unknown["device_is_here"] or (unknown["memory"]["fits"], unknown["time"]) == (None, None)
    for typed, memory, expected in [
        ("device.gradient_checkpointing=false", "24GB", ["device.gradient_checkpointing=true"]),
        ("method=lora", "16GB", ["method=qlora"]),
        ("method=full", "94GB", ["train.optimizer=adamw_8bit"]),
        ("method=full", "24GB", ["method=lora"]),
        ("method=qlora", "4GB", None),
    ]:
        found = plan(*large, typed, flags=["--memory", memory])["memory"]
        assert (found["fits"], found["change"]) == (False, expected), typed
        if expected:
            assert plan(
                *large, *{each.split("=")[0]: each for each in [typed, *expected]}.values(), flags=["--memory", memory]
            )["memory"]["fits"]
    assert main(["plan", "--memory=16GB", *pipeline.overrides(*large)]) == 0
    shown = capsys.readouterr()
    assert "does not fit in 16.0 GB" in shown.out and "The smallest change that fits: method=qlora" in shown.err


def test_a_run_makes_the_same_check_first_and_only_warns(pipeline, monkeypatch, capsys):
    monkeypatch.setattr(estimate, "free_main_memory", lambda: 10**8)
    monkeypatch.setattr(estimate.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    assert pipeline.run(QUICK).record["status"] == "done"
    before_loading = capsys.readouterr().err.partition("  model  ")[0]
    assert "there is room for 100.0 MB" in before_loading and "1.0 kB is free" in before_loading


def test_what_the_run_would_refuse_it_refuses(pipeline, capsys):
    pipeline.data.write_text(pipeline.data.read_text() + "{broken\n")
    for typed, message in {"train.epochs=1": "line 41", "train.shuffle=false method.targets=[qproj]": "q_proj"}.items():
        assert main(["plan", *pipeline.overrides("data.eval_rows=0", *typed.split())]) == 2
        assert message in capsys.readouterr().err


def test_it_checks_what_it_estimates_whichever_stage_is_the_last(pipeline, capsys):
    assert main(["plan", *pipeline.overrides("until=tokenize", "objective=distill")]) == 2
    assert "needs a teacher" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("output=taken", "files that ftpipe did not write"),
        ("eval.score=missing.py:score", "missing.py"),
        ("export.formats=[ollama] export.ollama_name=not/a/good/name", "export.ollama_name"),
        ("data.path=few.jsonl train.eval_every=2", "train.eval_every has no effect"),
        ("export.formats=[ollama] model.chat_template=odd.jinja", "Ollama"),
    ],
)
def test_plan_and_the_run_refuse_in_the_same_words_and_leave_no_folder(pipeline, capsys, typed, message):
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("Mine")
    Path("odd.jinja").write_text(CHATML.replace("+ message.role +", "+ message.role ~ loop.index0 // 2 ~"))
    write_rows("few.jsonl", chat_rows(9))
    said = []
    for command in (["plan"], []):
        assert main([*command, *pipeline.overrides("log_level=error", *typed.split())]) == 2
        said.append(capsys.readouterr().err)
    assert message in said[0] and said[0] == said[1]
    assert not Path("runs").exists() and [path.name for path in Path("taken").iterdir()] == ["notes.txt"]


def test_an_occupied_folder_is_refused_before_any_row_is_read(pipeline):
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("Mine")
    assert main(pipeline.overrides("output=taken")) == 2
    assert not list(pipeline.folder.glob("**/index/*"))


def test_the_largest_number_of_steps_is_planned(pipeline):
    assert main(["plan", *pipeline.overrides(f"train.max_steps={10**20 - 1}")]) == 0
