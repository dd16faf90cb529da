"""`ftpipe serve` with real servers and the openai client, and the code in the model cards."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx
import psutil
import pytest
from openai import DefaultHttpxClient, OpenAI

import ftpipe
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.exporters.servers.programs import SERVERS
from ftpipe.exporters.subprocesses import free_port
from tests.commands.labelled import SYSTEM, TEAMS
from tests.data.labelling import TOOLS, assistant, call, tool, user
from tests.exporters.gguf_support import byte_level, save_model
from tests.support import Pipeline, inside, write_rows

# A stand-in that takes vLLM's arguments, loads middleware as vLLM does, and gives one answer to every question.
VLLM = """#!{python}
import importlib, json, os, sys, fastapi, uvicorn
arguments = sys.argv[1:]
seen = [arguments, os.environ["VLLM_NO_USAGE_STATS"], json.load(open(arguments[1] + "/generation_config.json"))]
json.dump(seen, open({seen!r}, "w"))
app = fastapi.FastAPI()
module, _, name = arguments[arguments.index("--middleware") + 1].rpartition(".")
app.add_middleware(getattr(importlib.import_module(module), name))
app.get("/health")(lambda: None)
app.post("/tokenize")(lambda: "the system prompt")
app.post("/stop")(lambda: os._exit(os.write(2, b"out of memory") and 1))
@app.post("/v1/chat/completions")
def chat(request: dict):
    return dict(choices=[dict(message=dict(content={answer!r}))], request=request)
uvicorn.run(app, port=int(arguments[arguments.index("--port") + 1]))
"""
ASKED = [f"Where is the {word}" for word in TEAMS]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run that answers three questions, and calls a tool. Its template has no tools, so they were trained as text."""
    folder = tmp_path_factory.mktemp("served")
    save_model(folder / "base", byte_level(use_regex=True), initializer_range=0.05)
    pipeline = Pipeline(folder, folder / "base")
    rows = [{"messages": [user(text), assistant(team)]} for text, team in zip(ASKED, TEAMS.values(), strict=True)]
    turns = [user("Weather?"), assistant("", tool_calls=[call("get_weather", {"city": "Oslo"})]), tool("wet")]
    write_rows(pipeline.data, [*rows, {"messages": [*turns, assistant("Rain.")], "tools": TOOLS}])
    with inside(folder):
        settings = "method=full train.lr=6e-3 train.max_steps=70 model.chat_template=chatml until=train output=mine"
        pipeline.run(*settings.split(), f"data.system={SYSTEM}")
    return pipeline


@pytest.fixture(scope="module")
def classifier(project):
    """A run beside that one, whose held-out rows are known to it by their last word."""
    rows = [{"prompt": f"{number} {word}", "answer": team} for number in range(20) for word, team in TEAMS.items()]
    data = write_rows(project.folder / "labels.jsonl", rows)
    with inside(project.folder):
        settings = "method=full train.lr=6e-3 train.max_steps=80 data.eval_rows=6 until=train output=labels"
        return project.run(*settings.split(), f"data.path={data}")


@dataclass
class Serving:
    process: Any
    url: str
    # What it printed before it was ready.
    said: str
    servers: list

    @property
    def client_code(self):
        return self.said.partition("A client:")[2]

    @property
    def key(self):
        return eval(re.search(r"api_key=(.*)\)", self.client_code)[1])

    def send(self, route, body=None, **headers):
        address = self.url.removesuffix("/v1") + route
        return httpx.request("POST" if body else "GET", address, json=body, headers=headers, trust_env=False)


@contextmanager
def served(project, *arguments, run="mine", ending=signal.SIGINT, **options):
    errors = project.folder / f"said-{(port := free_port())}"
    with (
        errors.open("w") as stderr,
        project.start("serve", run, f"--port={port}", *arguments, stderr=stderr, **options) as process,
    ):
        try:
            url = process.stdout.readline().strip()
            assert url, errors.read_text()
            servers = psutil.Process(process.pid).children(recursive=True)
            listening = [each for server in servers for each in server.net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
            yield Serving(process, url, errors.read_text(), servers)
        finally:
            process.send_signal(ending)
            process.communicate(timeout=60)
    assert process.returncode == (0 if ending == signal.SIGINT else -ending)
    deadline = time.monotonic() + 30
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in servers):
        assert time.monotonic() < deadline, "a server has outlived ftpipe"
        time.sleep(0.05)


def with_stand_in(folder, answer):
    (folder / "vllm").write_text(VLLM.format(python=sys.executable, seen=str(folder / "seen.json"), answer=answer))
    (folder / "vllm").chmod(0o755)
    return {**os.environ, "PATH": str(folder)}


@pytest.mark.slow
@pytest.mark.xdist_group("serve")
@pytest.mark.parametrize("server", ["llama-server", "transformers"])
def test_a_server_streams_calls_tools_and_answers_as_predict_does(project, server, request):
    if server == "llama-server":
        request.getfixturevalue("llama_cpp")
    prompts = [*ASKED, "Something else"]
    with inside(project.folder):
        expected = ftpipe.load("mine").predict(prompts, max_new_tokens=12)
    assert expected[:3] == [*TEAMS.values()]
    with served(project, *["--server", server] * (server == "transformers")) as serving:
        client = OpenAI(base_url=serving.url, api_key=serving.key, http_client=DefaultHttpxClient(trust_env=False))
        # A web page has no key, whether it comes from its own address or has made its name point here.
        for route, body in [("/props", None), ("/v1/chat/completions", {"messages": [user("?")]}), ("/slots", None)]:
            assert serving.send(route, body, Origin="https://example.org").status_code == 401
        assert str(project.folder) not in serving.send("/v1/models").text
        assert (project.folder / "mine/serve.key").stat().st_mode & 0o077 == 0
        subprocess.run(["git", "init", "-q"], cwd=project.folder, check=True)
        untracked = ["git", "ls-files", "--others", "--exclude-standard", "mine"]
        assert subprocess.run(untracked, cwd=project.folder, check=True, capture_output=True).stdout == b""

        def ask(*messages, **options):
            return client.chat.completions.create(model="mine", messages=messages, **options)

        assert [ask(user(each), max_tokens=12).choices[0].message.content for each in prompts] == expected
        pieces = [each.choices[0].delta.content for each in ask(user(ASKED[1]), stream=True) if each.choices]
        assert "".join(filter(None, pieces)) == "water works" and len([*filter(None, pieces)]) > 1
        assert (
            len({ask(user("?"), temperature=2, max_tokens=8, seed=n).choices[0].message.content for n in range(5)}) > 1
        )
        message = ask(user("Weather?"), tools=TOOLS).choices[0].message
        (called,) = message.tool_calls
        assert (called.function.name, json.loads(called.function.arguments)) == ("get_weather", {"city": "Oslo"})
        history = user("Weather?"), message.model_dump(exclude_none=True), tool("wet", tool_call_id=called.id)
        assert ask(*history, tools=TOOLS).choices[0].message.content == "Rain."


@pytest.mark.slow
@pytest.mark.xdist_group("serve")
@pytest.mark.parametrize(("server", "ending"), [("llama-server", signal.SIGHUP), ("transformers", signal.SIGKILL)])
def test_a_classifier_is_asked_and_held_and_its_server_ends_with_ftpipe(
    project, classifier, server, ending, request, capsys, monkeypatch
):
    if server == "llama-server":
        request.getfixturevalue("llama_cpp")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    known = max(classifier.record["known_answers"], key=lambda each: len(each["sure"]))
    assert known["sure"] == TEAMS[known["question"].split()[1]].replace(" ", "")
    with served(project, "--server", server, run="labels", ending=ending) as serving:
        assert f"Asked {known['question']!r}, it answers {known['answer']!r}, as the trained model does" in serving.said
        capsys.readouterr()
        exec(serving.client_code.replace("Your prompt", "Привет 🙂"), {})
        assert capsys.readouterr().out.startswith(tuple(TEAMS.values()))
        exec(serving.client_code.replace("Your prompt", known["question"]), {})
        label, _, log_prob = capsys.readouterr().out.strip().partition(" -")
        assert label == known["answer"]
        assert server == "transformers" or 0 < float(log_prob) < 0.5


@pytest.mark.slow
@pytest.mark.xdist_group("serve")
def test_a_server_that_answers_otherwise_is_never_called_ready(project, classifier, tmp_path, llama_cpp):
    serve = "serve", "labels", f"--port={free_port()}"
    for answer in ("", "something else"):
        done = project.command(*serve, env=with_stand_in(tmp_path, answer))
        assert (done.returncode, done.stdout) == (1, "")
        assert f"vllm answers {answer!r}, and the trained model" in done.stderr
    done = project.command(*serve, "--server", "llama-server", "--", "--chat-template", "phi3", "--no-jinja")
    assert (done.returncode, done.stdout) == (1, "") and "tokens of a prompt of which training made" in done.stderr


@pytest.mark.slow
@pytest.mark.xdist_group("serve")
def test_only_a_template_that_is_known_to_be_edited_excuses_another_answer(project, classifier, tmp_path):
    run, environment = shutil.copytree(classifier.path, project.folder / "edited"), with_stand_in(tmp_path, "other")
    assert project.command("export", "edited", "export.formats=[merged]").returncode == 0
    with (run / "merged/chat_template.jinja").open("a") as template:
        template.write("{# mine #}")
    with served(project, run="edited", env=environment) as serving:
        assert "With your edited chat template" in serving.said
    record = json.loads((run / "run.json").read_text())
    del record["written"]["merged/chat_template.jinja"]
    (run / "run.json").write_text(json.dumps(record))
    done = project.command("serve", "edited", f"--port={free_port()}", env=environment)
    assert done.returncode == 1 and "vllm answers 'other', and the trained model" in done.stderr


@pytest.mark.slow
@pytest.mark.xdist_group("serve")
def test_vllm_comes_first_and_is_guarded_and_held_to_labels(project, classifier, tmp_path):
    known = max(classifier.record["known_answers"], key=lambda each: len(each["sure"]))
    environment, question = with_stand_in(tmp_path, known["answer"]), {"messages": [user("?")]}
    more = "--", "--max-model-len", "99", "--api-key", "mine"
    with served(project, *more, run="labels", env=environment) as serving:
        assert serving.send("/tokenize", question).status_code == 401
        assert serving.send("/tokenize", question, Authorization="Bearer other").status_code == 401
        assert serving.send("/health").status_code == 200

        def as_received(request):
            return serving.send("/v1/chat/completions", request, Authorization="Bearer mine").json()["request"]

        assert as_received(question) == question | {"structured_outputs": {"choice": sorted(TEAMS.values())}}
        assert as_received(own := question | {"response_format": {"type": "json_object"}}) == own
    arguments, no_statistics, sampling = json.loads((tmp_path / "seen.json").read_text())
    options = "--enable-auto-tool-choice --tool-call-parser hermes --middleware ftpipe_guard.Guard --allowed-origins []"
    port = httpx.URL(serving.url).port
    assert " ".join(arguments) == f"serve labels {options} --host 127.0.0.1 --port {port} --max-model-len 99"
    assert (no_statistics, sampling["temperature"]) == ("1", 0)


@pytest.mark.slow
@pytest.mark.xdist_group("serve")
def test_failures_are_explained(project, say, tmp_path, monkeypatch):
    environment, port = with_stand_in(tmp_path, "Anything"), free_port()
    with project.start("serve", "mine", f"--port={port}", "--api-key=k", env=environment) as process:
        assert process.stdout.readline()
        with pytest.raises(httpx.TransportError):
            httpx.post(f"http://127.0.0.1:{port}/stop", headers={"Authorization": "Bearer k"}, trust_env=False)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "vllm ended with status 1" in said and "out of memory" in said
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install llama.cpp" in say(f"serve {project.folder}/mine --port {free_port()} --server llama-server")[2]
    assert "no space or comma" in say(f"serve {project.folder}/mine --api-key a,b")[2]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, said = say(f"serve {project.folder}/mine --port {taken.getsockname()[1]}")
    assert status == 2 and "Choose another --port" in said


def test_vllm_is_passed_over_where_it_would_ignore_the_template():
    plain = PromptFormat(tokenizer_folder=Path(), stop_token_ids=[], chat_token_ids=[], is_chat=True)
    instructed, vllm = replace(plain, system=SYSTEM), SERVERS["vllm"]
    assert "no chat template for gpt-oss" in vllm.obstacle({"model_type": "gpt_oss"}, instructed)
    assert not vllm.obstacle({"model_type": "gpt_oss"}, plain) and not vllm.obstacle(
        {"model_type": "llama"}, instructed
    )


@pytest.mark.parametrize("is_chat", [True, False])
def test_the_code_in_a_model_card_gives_predicts_answer(pipeline, capsys, monkeypatch, is_chat):
    prompt = "Your prompt" if is_chat else "The start of a text"
    write_rows(pipeline.data, [{"prompt": prompt, "answer": "ok"} if is_chat else {"text": f"{prompt} ok"}] * 4)
    settings = "train.lr=3e-2 train.max_steps=25 export.formats=[adapter,merged] method.modules_to_save=[lm_head]"
    run = pipeline.run(*settings.split(), *[f"data.system={SYSTEM}"] * is_chat)
    assert ftpipe.load(run.record).predict([prompt]) == [answer := "ok" if is_chat else " ok"]
    for name in ("adapter", "merged"):
        monkeypatch.chdir(run.path / name)
        capsys.readouterr()
        exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], {})
        assert capsys.readouterr().out == f"{answer}\n"
