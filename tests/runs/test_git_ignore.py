"""What real git sees of the cache, the runs and the user's own files."""

import shutil
import subprocess

import pytest

from tests.support import write_rows

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is missing")


def untracked():
    subprocess.run(["git", "init", "--quiet"], check=True)
    status = ["git", "-c", "core.excludesFile=", "status", "--porcelain", "--untracked-files=all"]
    listed = subprocess.run(status, capture_output=True, text=True, check=True).stdout
    return {line.removeprefix("?? ") for line in listed.splitlines()}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine\n")


def test_runs_sweeps_and_the_cache_are_ignored_even_if_they_were_there_before(pipeline, finished_run):
    for old in ("runs/old", "runs/old-sweep/trial"):
        shutil.copytree(finished_run.path, pipeline.folder / old)
    write(pipeline.folder, "runs/old-sweep/sweep.json", "runs/notes.md", "runs/old/notes.md", "runs/other/config.yaml")
    shutil.rmtree(finished_run.path)
    for path in pipeline.folder.rglob(".gitignore"):
        path.unlink()
    assert {"runs/old/run.json", ".ftpipe/store.json"} < untracked()

    pipeline.run("export.formats=[adapter,merged]")
    assert pipeline.command("runs").returncode == 0
    assert untracked() == {"data.jsonl", "runs/notes.md", "runs/old/notes.md", "runs/other/config.yaml"}


@pytest.mark.slow
def test_in_folders_that_the_user_made_only_ftpipes_files_are_ignored(pipeline):
    labelled = [{"text": f"Item {at}", "label": "ab"[at % 2]} for at in range(40)]
    write_rows(pipeline.data, labelled)
    write(pipeline.folder, "scratch/train/rows.csv", "scratch/.gitignore", "scratch/mine", "results/plan.md")
    (pipeline.folder / "out").mkdir()
    pipeline.run(
        "cache=scratch",
        "output=out",
        "train.save_every=1",
        "train.keep_checkpoints=3",
        "export.formats=[adapter,ollama]",
    )
    write(pipeline.folder, "out/notes.md")
    assert pipeline.command("export", "out@2").returncode == 0
    assert pipeline.command("-m", *pipeline.overrides("cache=scratch", "output=results", "seed=1,2")).returncode == 0
    assert untracked() == {
        "data.jsonl",
        "out/notes.md",
        "results/plan.md",
        "scratch/.gitignore",
        "scratch/train/rows.csv",
    }

    rules = pipeline.folder / "out/.gitignore"
    rules.write_text(rules.read_text().replace("/adapter\n", "#/adapter\n"))
    assert pipeline.command("export", "out").returncode == 0
    assert "out/adapter/adapter_config.json" in untracked()
