"""Cards, pages and trackers of runs whose every folder, row and prompt holds a marker."""

import re
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ftpipe.reports.redaction import file_names, public_settings
from tests.mock_hub import TOKEN
from tests.reports.pages import page_of, parse, part, words
from tests.reports.test_trackers import TRACKERS, offline, pytestmark, wandb_records  # noqa: F401
from tests.support import Pipeline, inside, tiny_model, write_rows

FOLDER, TEXT = "zebrafolder", "okapitext"
# Exports hold a server to a classifier's labels, which the model itself says.
NO_LABEL = rf"{TEXT}(?!\d)"


def found_in(content, marker):
    return re.findall(rf".{{0,60}}{marker}.{{0,30}}".encode(), content, re.IGNORECASE)


@pytest.fixture
def marked(workspace, model_folder):
    """A project in a git repository, whose model and data lie outside it."""
    project, outside = workspace / f"{FOLDER} one" / f"project {FOLDER}", workspace / f"my {FOLDER}, two"
    shutil.copytree(model_folder, outside / "model")
    project.mkdir(parents=True)
    rows = [{"title": f"{TEXT} {at % 30}", "kind": f"{TEXT}{at % 4 // 3}", "by": TEXT} for at in range(60)]
    (outside / "scoring.py").write_text("def length(completions, **_):\n    return list(map(len, completions))\n")
    with inside(project):
        subprocess.run(["git", "init", "--quiet"], check=True)
        subprocess.run(["git", "remote", "add", "origin", f"../{FOLDER}.git"], check=True)
        pipeline = Pipeline(project, outside / "model")
        pipeline.base = pipeline.overrides(
            f"data.path={write_rows(outside / 'rows.jsonl', rows)}",
            f"data.system=Never say {TEXT}.",
            f"data.columns.prompt={TEXT}: {{title}}",
            "data.columns.answer=kind",
            f"data.filter.by={TEXT}",
            "data.eval_rows=8",
            "data.check_fields=false",
        )
        yield pipeline


def check_pages_and_cards(folder):
    cards = [*folder.glob("*/README.md"), *folder.glob("*.md")]
    assert cards and not [found for path in cards for found in found_in(path.read_bytes(), f"({FOLDER}|{NO_LABEL})")]
    assert not found_in((folder / "summary.html").read_bytes(), f"({FOLDER}|{TEXT})")
    assert not found_in((folder / "report.html").read_bytes(), FOLDER)


def test_only_the_report_holds_the_users_text_and_no_page_or_card_holds_a_folder(marked):
    run = marked.run(f"output={marked.folder}/out", "train.show_answers=1", "export.formats=[adapter,gguf]")
    other = write_rows(marked.model.parent / "other.jsonl", [{"title": f"{TEXT} x", "kind": f"{TEXT}0", "by": TEXT}])
    assert marked.command("eval", "out", f"data.path={other}", "--card").returncode == 0
    check_pages_and_cards(run.path)
    assert "`other.jsonl`" in (run.path / "adapter/README.md").read_text()

    report, summary = page_of(run.path), parse((run.path / "summary.html").read_text())
    assert all(TEXT in words(part(report, name)) for name in ("sample", "answers", "scores", "data-check"))
    assert "output=out" in words(part(report, "command")) and "…/rows.jsonl" in words(part(report, "command"))
    assert part(report, "contents").find("a").get("href") == "summary.html"
    for name in ("curves", "time", "data", "exports"):
        assert words(part(summary, name)).partition(" not run")[0] == words(part(report, name)).partition(" not run")[0]
    assert run.record["verdict"]["text"] in words(summary) and "other.jsonl" in words(part(summary, "evaluations"))


@pytest.mark.slow
def test_trackers_get_no_folder_host_or_text_of_a_run_or_of_those_before_it(marked):
    first = marked.run(f"output={marked.model.parent}/first")
    function = f"{marked.model.parent}/scoring.py:length"
    run = marked.run(
        f"model.name={first.path}",
        *("objective=grpo", f"objective.rewards=['{function}']", "objective.samples=2", "objective.max_new_tokens=3"),
        *(f"eval.score={function}", "eval.max_new_tokens=3", f"cache={marked.folder}/cache"),
        f"+vars.note={TEXT}",
        "data.system=${vars.note}",
        f"trackers=[{','.join(TRACKERS)}]",
    )
    check_pages_and_cards(run.path)
    with closing(sqlite3.connect("mlflow.db")) as store:
        # A store in a file adds its own place to the other tables.
        mlflow = [store.execute(f"select * from {table}").fetchall() for table in ("params", "tags", "metrics")]
    wandb = [record.SerializeToString() for record in wandb_records(run.path)]
    tensorboard = [path.read_bytes() for path in run.path.glob("tensorboard/events*")]
    for sent in (repr(mlflow).encode(), b"".join(wandb), b"".join(tensorboard)):
        assert b"rows.jsonl" in sent and b"rewards/" in sent
        assert not found_in(sent, f"({FOLDER}|{TEXT}|{re.escape(sys.prefix)})")
    assert not any(f'"{socket.gethostname()}"' in str(record) for record in wandb_records(run.path))
    assert not list(run.path.glob("wandb/offline-run-*/files/*"))


@pytest.mark.slow
def test_an_upload_holds_no_folder_and_of_the_users_text_only_the_agreed_prompt(marked, hub):
    settings = "export.formats=[adapter,merged,ollama]", "export.hub_repo=me/tuned", "export.hub_system_prompt=true"
    assert marked.command(*marked.overrides(*settings), env=hub.environment | {"HF_TOKEN": TOKEN}).returncode == 0
    files = hub.files("me/tuned")
    assert not [name for name, content in files.items() if FOLDER.encode() in content]
    prompt = f"Never say {TEXT}.".encode()
    others = {name: re.findall(NO_LABEL.encode(), each.replace(prompt, b"")) for name, each in files.items()}
    assert {"README.md", "adapter/adapter_config.json", "model.gguf"} < others.keys() and not any(others.values())


@pytest.mark.slow
def test_a_sweeps_page_tells_files_apart_without_their_folders(marked):
    outside = marked.model.parent
    copies = shutil.copytree(marked.model, outside / "a/model"), tiny_model(outside / "b/model", hidden_size=16)
    swept = ",".join(f"'{each}'" for each in copies)
    settings = f"model.name={swept}", f"data.path='{outside}/rows.jsonl'", "output=sweep"
    assert marked.command("-m", *marked.overrides(*settings)).returncode == 0
    page = (marked.folder / "sweep/sweep.html").read_text()
    assert "…/a/model" in page and "…/b/model" in page and FOLDER not in page


def test_a_failure_is_reported_without_its_folder(marked):
    (marked.model.parent / "scoring.py").write_text("def fail(completions):\n    open(__file__ + '.gone')\n")
    failed = marked.command(*marked.overrides(f"eval.score={marked.model.parent}/scoring.py:fail", "output=out"))
    assert FOLDER in failed.stderr and "…/scoring.py" in words(part(page_of(marked.folder / "out"), "error"))
    assert not found_in((marked.folder / "out/report.html").read_bytes(), FOLDER)


def test_names_and_numbers_stay_and_any_other_text_is_withheld():
    kept = {
        "model.name": "owner/base",
        "model.chat_template": "chatml",
        "method.name": "lora",
        "method.targets": ["q_proj"],
        "data.columns": {"prompt": "title"},
        "data.filter": {"label": True},
        "data.template_args": {"enable_thinking": False, "reasoning_effort": "high"},
        "data.system": None,
        "train.lr": 0.1,
    }
    assert public_settings(kept) == kept
    own = {
        "model.chat_template": "{% if tools %}Acme{% endif %}",
        "data.path": [{"path": "a.csv", "columns": {"prompt": "Acme asks: {title}"}}],
        "data.template_args": {"identity": "Acme"},
        "eval.labels": ["Acme"],
        "eval.regex": "Acme (.*)",
        "model.recipe": {"data": {"system": "Acme"}},
    }
    assert public_settings(own, "?") == dict.fromkeys(own, "?")
    assert file_names("a sample of /a, b/c.csv, d/e.csv") == "a sample of c.csv, e.csv"


def test_no_pattern_and_no_folder_that_parts_two_files_is_shown(pipeline):
    for name in (FOLDER, "other"):
        (pipeline.folder / name).mkdir()
        shutil.copy(pipeline.data, pipeline.folder / name / "rows.jsonl")
    write_rows(pipeline.folder / "other/rows.jsonl", [{"question": "Why?", "answer": "So 12"}])
    files = f"data.path={FOLDER}/rows.jsonl", "data.eval_path=other/rows.jsonl"
    pipeline.run(*files, "output=first", "train.max_steps=1")
    scoring = "eval.score=regex", f"eval.regex='(?:{TEXT}|So) (.+)'", "eval.max_new_tokens=2"
    second = pipeline.run(*files, *scoring, "model.name=first", "train.max_steps=1")
    for name in ("summary.html", "adapter/README.md"):
        content = (second.path / name).read_bytes()
        assert b"a pattern" in content and b"./1/rows.jsonl" in content
        assert not found_in(content, FOLDER) + found_in(content, TEXT)
