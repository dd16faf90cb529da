import json
import os
import pty
import re
import shlex
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import yaml

from ftpipe.cli.main import main
from ftpipe.pipeline.progress import duration
from ftpipe.reports import console
from ftpipe.reports.console import Display
from tests.support import STAGES, chat_rows, write_rows

HEAVY = {"torch", "transformers", "peft", "datasets", "pyarrow", "huggingface_hub"}


def imported_by(pipeline, *arguments):
    result = pipeline.command(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    return result, set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))


def test_a_cached_run_and_a_refusal_import_nothing_heavy(pipeline):
    pipeline.run("device=auto", "export.formats=[adapter,merged]")
    result, modules = imported_by(pipeline, *pipeline.overrides("device=auto", "export.formats=[adapter,merged]"))
    assert re.findall(r"^(\w+) +cached", result.stderr, re.MULTILINE) == STAGES
    assert "ftpipe" in modules
    assert not modules & HEAVY
    result, modules = imported_by(pipeline, "data.path=data/missing.jsonl")
    assert result.returncode == 2
    assert not modules & HEAVY


@pytest.mark.shows("train.log_every")
@pytest.mark.slow
def test_a_log_has_plain_lines_no_noise_and_a_command_that_works(pipeline):
    write_rows(pipeline.data, [{**row, "answer": "stone"} for row in chat_rows(40)])
    result = pipeline.command(
        *pipeline.overrides("train.max_steps=25", "method=full", "train.lr=1e-2", "data.eval_rows=8"), fresh=True
    )
    assert (result.returncode, result.stdout) == (0, "")
    assert {"10", "20", "25"} <= set(re.findall(r"step (\d+)/25  loss [\d.]+  lr \S+  [\d,]+ tokens/s", result.stderr))
    ours = re.compile(
        r"|(prepare|bound|tokenize|train|export) +ran .*|  \S.*|Done in .* → .*|(Better than|The model is in) .*"
    )
    assert [line for line in result.stderr.split("\n") if not ours.fullmatch(line)] == []
    suggested = shlex.split(result.stderr.splitlines()[-1])
    answered = subprocess.run(
        [*suggested, "--max-new-tokens=6"], input="What is item 3?", capture_output=True, text=True
    )
    assert answered.stdout.startswith("base:  ") and answered.stdout.endswith("\ntuned: stone\n")


@pytest.mark.shows("train.log_every", "log_level")
def test_how_much_is_said(pipeline, capsys):
    pipeline.run("train.max_steps=5", "train.log_every=2")
    assert re.findall(r"step (\d)/5  loss", capsys.readouterr().err) == ["2", "4", "5"]
    pipeline.run("log_level=warning")
    assert capsys.readouterr().err == ""
    pipeline.run("log_level=debug", "train.lr=1e-3")
    assert "'train.lr': 0.001" in capsys.readouterr().err


def test_a_slow_step_is_never_silent(capsys):
    # With so many steps, the estimate outlasts the test however quickly the first half step came.
    with Display(longest_silence=0.02).progress("step", 10**9) as bar:
        bar.update(0.5, "loss 1.0")
        said = ""
        while said.count("step 0/1,000,000,000  loss 1.0") < 2:
            time.sleep(0.01)
            said += capsys.readouterr().err
    assert "left" in said


@pytest.mark.slow
@pytest.mark.usefixtures("warm_cache")
def test_a_terminal_gets_a_bar(pipeline):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    process = pipeline.start(*pipeline.overrides("train.max_steps=100"), stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    try:
        while chunk := os.read(ours, 1 << 16):
            shown += chunk
    except OSError:
        pass
    assert process.wait() == 0
    assert re.search(r"━.*step \d+/100  loss [\d.]+  lr \S+  [\d,]+ tokens/s  .* left", shown.decode())


def test_a_sweep_shares_the_data_and_survives_a_failing_trial(pipeline, capsys):
    arguments = pipeline.overrides("method=lora,full", "method.rank=4", "train.lr=1e30,1e-3", "output=sweep")
    assert main(["-m", *arguments]) == 1
    assert "2 of 4 trials failed" in capsys.readouterr().err
    records = [json.loads(path.read_text()) for path in pipeline.folder.glob("sweep/run-*/run.json")]
    assert sorted(record["status"] for record in records) == ["done", "done", "failed", "failed"]
    assert sorted(record["stages"]["tokenize"]["status"] for record in records) == ["cached"] * 3 + ["ran"]
    assert sorted(path.name for path in pipeline.folder.iterdir()) == [".ftpipe", "data.jsonl", "sweep"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.lrr=1"], "Did you mean train.lr?"),
        (["--lr", "1"], "without dashes"),
        (["train.lr=1"], "Add data.path="),
        (["mine.jsonl"], "key=value"),
        (["--json"], "inspect"),
    ],
)
def test_bad_input_exits_with_2(workspace, capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["device=cuda", "device.cards=[0]", "device.tf32=true"])
def test_asking_for_a_card_never_falls_back(pipeline, setting):
    arguments = pipeline.overrides("device=auto", setting) if "." in setting else pipeline.overrides(setting)
    result = pipeline.command(*arguments, env={**os.environ, "CUDA_VISIBLE_DEVICES": "63"})
    assert result.returncode == 2
    assert re.fullmatch(r"error: device\S+ needs a CUDA GPU, but .* use device=cpu; until=tokenize .*\n", result.stderr)


def test_a_missing_package_is_named_before_any_work(pipeline, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert main(pipeline.overrides("method=qlora")) == 2
    assert "pip install bitsandbytes" in capsys.readouterr().err
    assert not (pipeline.folder / ".ftpipe").exists()


@pytest.mark.shows("device.threads", "device.cards")
def test_the_environment_is_set_before_torch_is_imported(pipeline):
    program = (
        "import os, sys, ftpipe\n"
        "def watch(event, arguments):\n"
        "    if event == 'import' and arguments[0].partition('.')[0] in ('torch', 'transformers'):\n"
        "        names = 'OMP_NUM_THREADS', 'CUDA_VISIBLE_DEVICES', 'PYTORCH_CUDA_ALLOC_CONF'\n"
        "        print(*map(os.environ.get, names), flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(watch)\n"
        "ftpipe.run(sys.argv[1:])\n"
    )
    arguments = pipeline.overrides("device=cuda", "device.cards=[1]", "device.threads=3", "until=tokenize")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "4,7"}
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "3 7 expandable_segments:True\n"


def test_help_cfg_and_completion(workspace, capsys):
    assert main(["--help"]) == 0
    assert "llama_qlora" in capsys.readouterr().out
    assert main(["--cfg", "job", "+recipe=llama_qlora", "method=full"]) == 0
    printed = capsys.readouterr()
    assert yaml.safe_load(printed.out)["method"] == {"name": "full", "vision": "frozen"}
    assert "Dropped method.rank" in printed.err
    for typed, offered in (("train.warmup_s", "train.warmup_steps="), ("+recipe=qui", "+recipe=quickstart")):
        os.environ["COMP_LINE"] = f"ftpipe {typed}"
        assert main(["-sc", "query=bash"]) == 0
        assert capsys.readouterr().out.split() == [offered]


@pytest.mark.usefixtures("warm_cache")
def test_a_run_outlives_the_reader_of_its_log(pipeline):
    process = pipeline.start(*pipeline.overrides("output=out"))
    process.stderr.close()
    assert process.wait() == 0
    assert (pipeline.folder / "out" / "adapter").exists()


@pytest.mark.slow_variants
@pytest.mark.parametrize("command", [["until=tokenize"], ["inspect"]])
def test_a_command_that_only_tokenizes_does_without_torch(pipeline, command):
    done = pipeline.command(*command, *pipeline.overrides(), env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "tokenizers" in imported
    assert "torch._C" not in imported
    # What it left serves a run that has torch.
    assert pipeline.run().executed[-2:] == ["train", "export"]


def test_the_time_left_does_not_grow_while_nothing_ends(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: now[0]))
    lines = []
    with Display("error").progress("answering row", 4) as bar:
        for now[0] in (10.0, 25.0, 50.0):
            bar.update(1, "tokens written")
            lines.append(bar.line().rpartition("  ")[2])
    assert lines == [f"{duration(30)} left", f"{duration(15)} left", f"{duration(50)} so far"]
