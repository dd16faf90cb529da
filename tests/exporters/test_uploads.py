"""Uploads to a mock of the Hub. Its client reads its address on import, hence the processes."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard

from tests.exporters.measuring import BOTH
from tests.mock_hub import TOKEN
from tests.support import CHATML, chat_rows, write_rows

REPO, TEMPLATE, AGREED = "me/tuned", "chat_template.jinja", "export.hub_system_prompt=true"
SECRET = "swordfish"
# Jinja and Go each escape some of this.
SYSTEM = f"You're Acme's \"helper\".\nThe door code is {SECRET}; keep C:\\new to yourself."


@pytest.fixture
def command(pipeline, hub):
    def run(*words, token=TOKEN):
        environment = hub.environment | ({"HF_TOKEN": token} if token else {})
        environment.pop("HUGGING_FACE_HUB_TOKEN", None)
        return pipeline.command(*words, env=environment)

    return run


@pytest.fixture
def train(pipeline, command):
    return lambda *more, owner="me", **options: command(
        *pipeline.overrides(f"export.hub_repo={owner}/tuned", *more), **options
    )


@pytest.fixture
def push(command):
    return lambda *more: command("export", "run", f"export.hub_repo={REPO}", *more)


def files_in(folder, prefix=""):
    """The folder's files, with the base that an adapter names, which lies outside the project, cut to its name."""
    outside = re.compile(rb'(?<="base_model_name_or_path": "\./)[^"]*/')
    return {prefix + path.name: outside.sub(b"", path.read_bytes()) for path in folder.iterdir()}


def uploaded(hub):
    return {name: content for name, content in hub.files(REPO).items() if name != ".gitattributes"}


def said(finished, status):
    assert finished.returncode == status and "Traceback" not in finished.stderr, finished.stderr
    return " ".join(finished.stderr.split())


def on_the_hub(hub, files, title="Update on the website"):
    earlier = hub.files(REPO) if ("model", REPO) in hub.revisions else {".gitattributes": b""}
    hub.private.add(REPO)
    hub.push("model", REPO, earlier | files, title=title)
    return dict(hub.files(REPO))


def has_trained(pipeline):
    return bool(list(pipeline.folder.glob(".ftpipe/train/*")))


@pytest.mark.shows("export.hub_repo")
def test_an_upload_is_private_and_holds_the_exports_as_the_user_left_them(finished_run, hub, push):
    adapter = finished_run.path / "adapter"
    (adapter / "README.md").write_text("My own card.\n")
    (adapter / TEMPLATE).write_text("{# Mine. #}" + (adapter / TEMPLATE).read_text())
    (adapter / "generation_config.json").unlink()
    kept = files_in(adapter)
    for stray in (".env", "notes.txt", "README.md.new", f"{TEMPLATE}.old"):
        (adapter / stray).write_text("mine")
    messages = said(push(), 0)
    assert f"uploaded to {hub.url}/{REPO} (private)" in messages
    assert "you deleted it: adapter/generation_config.json" in messages and "adapter/.env" in messages
    assert hub.private == {REPO} and uploaded(hub) == kept
    # It stays deleted, and what an earlier upload sent is taken back.
    (adapter / "README.md").unlink()
    said(push(), 0)
    assert uploaded(hub) == {name: content for name, content in kept.items() if name != "README.md"}
    assert not any(TOKEN.encode() in path.read_bytes() for path in finished_run.path.rglob("*") if path.is_file())


@pytest.mark.slow
def test_an_edit_to_one_format_is_not_undone_by_another_or_by_restoring(finished_run, hub, push):
    said(push(BOTH), 0)
    adapter, merged = finished_run.path / "adapter", finished_run.path / "merged"
    expected = files_in(merged) | files_in(adapter, "adapter/")
    del expected["adapter/README.md"]
    assert uploaded(hub) == expected

    (adapter / "README.md").write_text("Without the name of the data.\n")
    assert "Make the same change in merged/README.md" in said(push(BOTH), 2)
    shutil.copy(adapter / "README.md", merged)
    (merged / "model.safetensors").unlink()
    assert "merged had been changed or deleted, and has just been restored" in said(push(BOTH), 2)
    assert uploaded(hub) == expected
    said(push(BOTH), 0)
    assert uploaded(hub) == expected | {"README.md": b"Without the name of the data.\n"}


@pytest.mark.slow
@pytest.mark.shows("export.hub_public")
def test_only_when_asked_does_an_upload_go_to_a_public_repository(finished_run, hub, push):
    said(push("export.hub_public=true"), 0)
    assert not hub.private and "adapter_model.safetensors" in hub.files(REPO)
    assert "exists and is public" in said(push(), 2)


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("token", "role", "owner", "message"),
    [
        (None, "write", "me", "needs a token"),
        ("hf_wrong", "write", "me", "refuses the token"),
        (TOKEN, "read", "me", "may only read"),
        (TOKEN, "write", "em", "must be one of: me"),
    ],
)
def test_an_upload_without_a_good_token_is_refused_before_training(pipeline, hub, train, token, role, owner, message):
    hub.role = role
    assert message in said(train(token=token, owner=owner), 2)
    assert not has_trained(pipeline)


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    "files",
    [
        {"config.json": b"{}", "model.safetensors": b"theirs", "README.md": b"---\ntags: [ftpipe]\n---\n"},
        {"README.md": b"---\nlicense: mit\n---\nMy plans."},
    ],
)
def test_a_repository_that_ftpipe_did_not_write_is_refused_before_training(pipeline, hub, train, files):
    before = on_the_hub(hub, files)
    assert "holds files that ftpipe did not upload (README.md" in said(train("export.hub_replace=true"), 2)
    assert hub.files(REPO) == before and not has_trained(pipeline)


@pytest.mark.slow
def test_a_repository_that_is_filled_during_training_is_refused_at_the_push(pipeline, hub, train):
    # The run loads this function after it has first looked at the repository, and calls it while it trains.
    (pipeline.folder / "fill.py").write_text(
        "import huggingface_hub\n"
        "def score(completions):\n"
        f"    huggingface_hub.create_repo('{REPO}', private=True, exist_ok=True)\n"
        f"    huggingface_hub.upload_file(path_or_fileobj=b'theirs', path_in_repo='config.json', repo_id='{REPO}')\n"
        "    return [0 for _ in completions]\n"
    )
    refused = train("eval.score=fill.py:score", "eval.max_new_tokens=2")
    assert "ftpipe did not upload (config.json)" in said(refused, 2)
    assert has_trained(pipeline) and uploaded(hub) == {"config.json": b"theirs"}


@pytest.mark.slow
def test_a_new_repository_keeps_its_license_and_later_edits_on_the_hub_are_never_lost(finished_run, hub, push):
    on_the_hub(hub, {"README.md": b"---\r\nlicense: mit\r\n---\r\n"}, "initial commit")
    said(push(), 0)
    card = ModelCard(hub.files(REPO)["README.md"].decode())
    assert (card.data.license, card.data.library_name) == ("mit", "peft") and "## Results" in card.text

    before = on_the_hub(hub, {"README.md": b"Written on the Hub.", "LICENSE": b"MIT"})
    refused = push()
    assert "changes that were made on the Hub, to README.md" in said(refused, 2) and hub.files(REPO) == before
    program, *words = shlex.split(refused.stderr.splitlines()[-1])
    environment = hub.environment | {"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    subprocess.run([Path(sys.executable).with_name(program), *words], env=environment, check=True, capture_output=True)
    said(push(), 0)
    assert hub.files(REPO) == before


@pytest.mark.slow
@pytest.mark.shows("export.hub_replace")
def test_another_runs_model_is_replaced_only_when_asked_and_then_wholly(pipeline, finished_run, hub, push, train):
    released = {"README.md": b"Old.", "config.json": b"{}", "model.safetensors": b"old"}
    on_the_hub(hub, released, "Upload merged with ftpipe")
    said(push(), 0)
    assert uploaded(hub) == files_in(finished_run.path / "adapter")
    before = on_the_hub(hub, {"LICENSE": b"MIT", "model.gguf": b"quantized elsewhere"})

    assert "holds the model of another run" in said(train("seed=1", "output=other"), 2)
    assert hub.files(REPO) == before and not (pipeline.folder / "other").exists()
    said(train("seed=1", "output=other", "export.hub_replace=true"), 0)
    assert uploaded(hub) == files_in(pipeline.folder / "other/adapter") | {"LICENSE": b"MIT"}


def rows_with_the_prompt(pipeline):
    turns = [[("system", SYSTEM), ("user", row["question"]), ("assistant", row["answer"])] for row in chat_rows(20)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    return [f"data.path={write_rows(pipeline.folder / 'system.jsonl', rows)}"]


def recipe_with_the_prompt(pipeline):
    (pipeline.folder / "mine.yaml").write_text(yaml.safe_dump({"data": {"system": SYSTEM}}))
    return ["+recipe=mine.yaml"]


def template_variable_with_the_prompt(pipeline):
    template = "{{ identity }}" + (pipeline.model / TEMPLATE).read_text()
    (pipeline.folder / "mine.yaml").write_text(yaml.safe_dump({"data": {"template_args": {"identity": SYSTEM}}}))
    (pipeline.folder / "mine.jinja").write_text(template)
    return ["+recipe=mine.yaml", "model.chat_template=mine.jinja"]


@pytest.mark.slow_variants
@pytest.mark.parametrize("source", [rows_with_the_prompt, recipe_with_the_prompt, template_variable_with_the_prompt])
def test_a_system_prompt_that_nobody_agreed_to_upload_is_refused_before_training(pipeline, hub, train, source):
    assert f"add {AGREED}" in said(train(*source(pipeline)), 2)
    assert not hub.revisions and not has_trained(pipeline)


@pytest.mark.slow
@pytest.mark.shows("export.hub_system_prompt")
def test_a_system_prompt_is_uploaded_only_from_where_the_user_left_it_and_agreed(pipeline, hub, push):
    run = pipeline.run(*rows_with_the_prompt(pipeline), "output=run", "export.formats=[adapter,ollama]")
    messages = said(push(), 2)
    assert all(name in messages for name in (f"adapter/{TEMPLATE}", "model.gguf", "Modelfile"))
    assert "README" not in messages

    template = run.path / "adapter" / TEMPLATE
    original = template.read_text()
    template.write_text(original.replace(SECRET, "secret"))
    messages = said(push(AGREED), 2)
    assert "the original text, in model.gguf, Modelfile" in messages and "'export.formats=[adapter]'" in messages
    assert f"read in adapter/{TEMPLATE}." in said(push("export.formats=[adapter]"), 2)
    assert not hub.revisions

    template.write_text("".join(line for line in original.splitlines(keepends=True) if SECRET not in line))
    said(push("export.formats=[adapter]"), 0)
    assert TEMPLATE in hub.files(REPO) and not any(SECRET.encode() in each for each in hub.files(REPO).values())

    template.write_text(original)
    said(push(AGREED), 0)
    holding = {name for name, content in hub.files(REPO).items() if SECRET.encode() in content}
    assert holding == {TEMPLATE, "model.gguf", "Modelfile"}


@pytest.mark.parametrize("key", ["hub_system_prompt", "hub_replace"])
def test_a_recipe_cannot_agree_for_the_user(pipeline, train, key):
    (pipeline.folder / "mine.yaml").write_text(f"export: {{{key}: true}}\n")
    assert "cannot be set by a recipe" in said(train("+recipe=mine.yaml"), 2)


def test_what_the_user_left_in_the_runs_tokenizer_is_not_exported(finished_run, hub, push):
    for name in ("NOTES.md", "notes.txt", f"{TEMPLATE}.old"):
        (finished_run.path / "tokenizer" / name).write_text(SECRET)
    said(push(BOTH), 0)
    assert not [name for name, content in uploaded(hub).items() if SECRET.encode() in content]


@pytest.mark.slow
def test_a_prompt_does_not_stay_behind_in_an_earlier_uploads_other_format(pipeline, hub, train, push):
    said(train("output=run", "data.system=The_code_is_swordfish_so_keep_it", BOTH, AGREED), 0)
    template = pipeline.folder / "run/merged" / TEMPLATE
    template.write_text(template.read_text().replace("The_code_is_swordfish_so_keep_it", "Hi"))
    assert "would keep adapter from an earlier upload" in said(push("export.formats=[merged]"), 2)
    said(push("export.formats=[merged]", "export.hub_replace=true"), 0)
    assert "model.safetensors" in uploaded(hub)
    assert not [name for name, content in uploaded(hub).items() if SECRET.encode() in content]


@pytest.mark.slow
def test_a_prompt_is_found_in_a_borrowed_template_and_in_the_keys_of_a_variable(pipeline, hub, train):
    first = pipeline.run("data.system=The_code_is_swordfish")
    assert AGREED in said(train(f"model.chat_template={first.path / 'adapter' / TEMPLATE}"), 2)
    Path("own.jinja").write_text("{{ codes | default('') }}" + CHATML)
    assert AGREED in said(train("model.chat_template=own.jinja", "data.template_args={codes:{swordfish:4471}}"), 2)
    assert ("model", REPO) not in hub.revisions
