"""Freeze the commit that is checked out: `python -m tests.released.freeze`. Run it once for each new stored format."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from tests.released.interface import interface
from tests.released.project import (
    FINISHED,
    HERE,
    INTERRUPTED,
    KEYED,
    keys_of,
    losses_of,
    occupied,
    plain_logits,
    printed,
)
from tests.support import ROOT, chat_rows, pair_rows, tiny_model, write_rows


def main():
    subprocess.run(["git", "diff", "--exit-code", "HEAD", "--", "ftpipe", "conf", "recipes"], cwd=ROOT, check=True)
    target = HERE / subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, text=True).strip()
    target.mkdir()
    with occupied() as place:
        os.chdir(place)
        _write_project()
        with tarfile.open(target / "project.tar.xz", "w:xz") as archive:
            archive.add(place, ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
        expected = _what_the_release_makes_of_it()
    for name, content in {"expected": expected, "interface": interface()}.items():
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def _write_project():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_model("model", **sizes, tie_word_embeddings=True)
    # How bitsandbytes unpacks narrower layers depends on the CPU.
    tiny_model("wide", hidden_size=64, num_hidden_layers=1, tie_word_embeddings=True, dtype="bfloat16")
    write_rows("rows.jsonl", chat_rows(24))
    write_rows("more.jsonl", chat_rows(32)[24:])
    write_rows("pairs.jsonl", pair_rows(24))
    for name, line in FINISHED.items():
        printed(*line.split(), f"output=runs/{name}")
    printed("eval", "runs/lora", "--max-new-tokens", 4)
    for name in FINISHED:
        Path(f"{name}.yaml").write_text(printed("share", f"runs/{name}"))

    command = [sys.executable, "-m", "ftpipe", *INTERRUPTED.split(), "output=runs/interrupted"]
    process = subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)})
    metrics = Path("runs/interrupted/metrics.jsonl")
    while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= 10):
        time.sleep(0.002)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130 and len(losses_of("runs/interrupted")) < 35


def _what_the_release_makes_of_it():
    expected = {"keys": {line: keys_of(line) for line in KEYED}, "runs": {}}
    for name in FINISHED:
        run = f"runs/{name}"
        printed("continue", run, "train.max_steps=6", "output=continued")
        printed("export", run, "export.formats=[merged]")
        expected["runs"][name] = {"continued": losses_of("continued"), "logits": plain_logits(f"{run}/merged")}
        shutil.rmtree("continued")
    printed(*INTERRUPTED.split(), "output=unbroken", "cache=other")
    return {**expected, "unbroken": losses_of("unbroken")}


if __name__ == "__main__":
    main()
