"""docs/extending.md's examples, applied to a copy of the source."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

from tests.support import ROOT, Run

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/extending.md").read_text(), re.M | re.S)
RUN_ALL = """
import json, runpy, sys
runpy.run_module("scripts.config_reference", run_name="__main__")
import ftpipe
print(json.dumps([ftpipe.run(each) for each in json.loads(sys.argv[1])]))
"""


def extend(clone):
    for language, block in BLOCKS:
        heading, *lines = block.splitlines(keepends=True)
        path = clone / heading.removeprefix("# ").strip()
        if language == "python":
            path.write_text("".join(lines))
        for before, added in zip(lines[::2], lines[1::2], strict=True) if language == "diff" else ():
            assert path.read_text().count(before[1:]) == 1
            path.write_text(path.read_text().replace(before[1:], before[1:] + added[1:]))


@pytest.mark.slow
def test_the_examples_train_and_export(pipeline, model_folder):
    clone = pipeline.folder / "clone"
    for name in ("ftpipe", "conf", "recipes", "scripts", "docs"):
        shutil.copytree(ROOT / name, clone / name)
    extend(clone)
    typed = [shlex.split(block.replace("data.path=mine.jsonl", ""))[1:] for kind, block in BLOCKS if kind == "sh"]
    commands = [pipeline.overrides(*each) for each in (*typed, ["objective=focal", "objective.focus=0"])]
    done = subprocess.run(
        [sys.executable, "-c", RUN_ALL, json.dumps(commands)], cwd=clone, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    focal, norms, archive, unfocused = map(Run.of, json.loads(done.stdout.splitlines()[-1]))

    # Without a focus it is SFT, which the archive's run uses.
    assert unfocused.losses == pytest.approx(archive.losses, rel=1e-5)
    assert 0.5 * archive.losses[0] < focal.losses[0] < archive.losses[0]
    base, merged = (load_file(folder / "model.safetensors") for folder in (model_folder, norms.path / "merged"))
    assert {name for name in base if (base[name] != merged[name]).any()} == {name for name in base if "norm" in name}
    assert archive.record["exports"]["zip"]["check"]["status"] == "passed" and (archive.path / "adapter.zip").is_file()
