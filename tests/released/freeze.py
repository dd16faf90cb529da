"""Freeze the commit that is checked out: `python -m tests.released.freeze`. Run it once for each release.

It writes two projects with the same commands. In one they finished, and in the other they were
interrupted. `expected.json` holds the commands and what the release computed, so a later freeze may use other ones.
"""

import json
import os
import shutil
import signal
import subprocess
import tarfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import ftpipe
from tests.released.interface import interface
from tests.released.project import (
    HERE,
    KEYED,
    ON_CPU,
    curves_of,
    keys_of,
    occupied,
    place_of,
    plain_logits,
    printed,
    record_of,
    runs_under,
)
from tests.support import ROOT, chat_rows, pair_rows, rated_rows, tiny_model, write_rows
from tests.vision import said, vision_model, write_pictures

# The rate, batch size, rank, length, schedule and most held-out rows are left unset, since their defaults may change.
_ON_ROWS = "model.name=model data.path=rows.jsonl"
_REWARDS = "objective.rewards=[rewards.py:letters]"
_DISTILL = f"{_ON_ROWS} objective=distill objective.teacher=teacher"
_SETTINGS = {
    "sft": _ON_ROWS,
    "dpo": "model.name=model data.path=pairs.jsonl objective=dpo",
    "kto": "model.name=model data.path=rated.jsonl objective=kto",
    "grpo": f"{_ON_ROWS} objective=grpo {_REWARDS} objective.max_new_tokens=4",
    "distill": _DISTILL,
    "on_policy": f"{_DISTILL} objective.on_policy=true objective.max_new_tokens=4",
    "images": "model.name=vision data.path=pictures.jsonl",
    "qlora": "model.name=wide data.path=rows.jsonl method=qlora data.eval_rows=6",
    "full": f"{_ON_ROWS} method=full data.eval_path=more.jsonl",
    "osft": f"{_ON_ROWS} method=osft data.eval_rows=0.2",
    "chained": "model.name=runs/sft data.path=rows.jsonl method=dora",
    "recipe_chain": "+recipe=then_dpo.yaml",
    "sharded": f"{_ON_ROWS} engine=fsdp seed=1",
}
RUNS = {
    # With too few rows to hold any out, and a folder that is named after its key.
    "plain": f"{ON_CPU} model.name=model data.path=few.jsonl",
    **{name: f"{ON_CPU} {line} train.eval_every=2 output=runs/{name}" for name, line in _SETTINGS.items()},
}
# Its checkpoint keeps the first thousand steps in a file of their own.
LONG = f"{ON_CPU} {_ON_ROWS} train.max_steps=1008 train.batch_size=1 method.rank=1 output=runs/long"
SWEEP = f"{ON_CPU} {_ON_ROWS} method.alpha=8,64,512 sweep.halving=3 output=sweep"
# How many steps each command takes before Ctrl-C. In a chain, they are the last run's.
STEPS_TAKEN = {
    **dict.fromkeys(["sft", "dpo", "kto", "grpo", "distill", "on_policy", "sharded", "recipe_chain"], 3),
    "plain": 1,
    "images": 2,
    "long": 1003,
}
# Two for each trial, and one more for the winner.
SWEEP_STEPS_TAKEN = 7
_ONE_LAYER = {"num_hidden_layers": 1, "tie_word_embeddings": True}
_SMALL = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}


def main():
    assert Path(ftpipe.__file__).is_relative_to(ROOT), "another checkout's ftpipe was imported"
    subprocess.run(["git", "diff", "--exit-code", "HEAD", "--", "ftpipe", "conf", "recipes"], cwd=ROOT, check=True)
    release = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, text=True).strip()
    target = HERE / release
    target.mkdir()
    with occupied(place_of(release)) as place:
        os.chdir(place)
        _write_inputs()
        # How bitsandbytes unpacks narrower layers depends on the CPU.
        tiny_model("wide", hidden_size=64, **_ONE_LAYER, dtype="bfloat16")
        expected = _finish_runs()
        _archive(target / "finished.tar.xz")
        for name, run in expected["runs"].items():
            run |= _use_run(name, run["path"])
        printed(*LONG.split())
        expected["keys"] = {line: keys_of(line) for line in KEYED}
        long = {"command": LONG, "path": "runs/long", "curves": curves_of("runs/long", last=16)}
    with occupied(place_of(release)) as place:
        os.chdir(place)
        _write_inputs()
        expected["interrupted"] = _interrupt_runs({**expected["runs"], "long": long})
        _archive(target / "interrupted.tar.xz")
    for name, content in {"expected": expected, "interface": interface()}.items():
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def _write_inputs():
    tiny_model("model", **_SMALL, **_ONE_LAYER)
    tiny_model("teacher", **_SMALL, **_ONE_LAYER, initializer_range=0.3)
    _write_vision_model(Path("vision"))

    # Each question comes twice, with two answers. So a rule that holds out whole prompts would choose other rows.
    rows = chat_rows(20)
    write_rows("rows.jsonl", [*rows, *({**row, "answer": f"Well. {row['answer']}"} for row in rows)])
    write_rows("few.jsonl", chat_rows(18))
    write_rows("more.jsonl", chat_rows(28)[20:])
    write_rows("pairs.jsonl", pair_rows(40))
    write_rows("rated.jsonl", rated_rows(40))
    write_pictures(Path())
    turns = [(said("user", at % 7, row["question"]), said("assistant", row["answer"])) for at, row in enumerate(rows)]
    write_rows("pictures.jsonl", [{"messages": list(each)} for each in turns])
    Path("rewards.py").write_text("def letters(completions, **_):\n    return [len(each) for each in completions]\n")
    Path("first_sft.yaml").write_text("model: {name: ./model}\ndata: {path: rows.jsonl, system: Be brief.}\n")
    Path("then_dpo.yaml").write_text(
        "defaults:\n  - override /objective: dpo\nmodel: {recipe: first_sft.yaml}\ndata: {path: pairs.jsonl}\n"
    )


def _write_vision_model(folder):
    """The tests' usual one, made smaller."""
    config = AutoConfig.from_pretrained(vision_model(folder, "idefics3"))
    config.text_config.update({**_SMALL, "num_hidden_layers": 1, "head_dim": 4})
    config.vision_config.update({"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


def _finish_runs():
    runs = {}
    for name, command in RUNS.items():
        printed(*command.split())
        (path,) = map(str, Path("runs").glob("run-*" if name == "plain" else name))
        Path(f"{name}.yaml").write_text(printed("share", path))
        runs[name] = {"command": command, "path": path, "curves": curves_of(path)}
    printed("-m", *SWEEP.split())
    Path("sweep.yaml").write_text(printed("share", "sweep"))
    trials = {path: {"status": record_of(path)["status"], "curves": curves_of(path)} for path in runs_under("sweep")}
    return {"runs": runs, "sweep": {"command": SWEEP, "trials": trials, "best": str(Path("sweep/best").readlink())}}


def _use_run(name, path):
    """Return what the release makes of its own run."""
    # A recipe holds neither code nor when to evaluate, and a later command does not run the run's code unasked.
    typed = [word for word in RUNS[name].split() if word == _REWARDS or word.startswith("train.eval_every=")]
    # An objective's default rate hardly moves so small a model, so the curve would hide a wrong update.
    longer = ["train.epochs=2"] if name in ("plain", "sft") else ["train.epochs=1.6", "train.lr=3e-3"]
    changes = [*longer, *typed, "engine=single"]
    printed("continue", path, *changes, "output=continued")
    continued = {"with": changes, "curves": curves_of("continued")}
    shutil.rmtree("continued")
    printed("export", path, "export.formats=[merged]")
    return {"beside_its_recipe": typed, "continued": continued, "logits": plain_logits(f"{path}/merged")}


def _interrupt_runs(unbroken):
    interrupted = {}
    for name, steps in STEPS_TAKEN.items():
        _interrupt(ftpipe.run, unbroken[name]["command"], steps)
        assert record_of(unbroken[name]["path"])["status"] == "interrupted"
        interrupted[name] = {field: unbroken[name][field] for field in ("command", "path", "curves")}
    _interrupt(ftpipe.sweep, SWEEP, SWEEP_STEPS_TAKEN)
    return interrupted


def _interrupt(start, command, steps):
    taken = count(1)

    def press_ctrl_c(_line):
        if next(taken) == steps:
            signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        start(command.split(), on_step=press_ctrl_c)
        raise AssertionError(f"{command} ran to its end")


def _archive(path):
    # The largest dictionary finds the copies that a run folder and the cache hold of one file.
    with tarfile.open(path, "w:xz", preset=9) as archive:
        archive.add(".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    main()
