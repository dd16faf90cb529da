"""`ftpipe serve` with real servers and the openai client, and the code in the model cards."""

import json
import os
import re
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import ftpipe
from ftpipe.exporters.subprocesses import free_port
from tests.commands.labelled import SYSTEM, TEAMS
from tests.data.labelling import TOOLS, assistant, call, tool, user
from tests.exporters.gguf_support import byte_level, save_model
from tests.support import Pipeline, inside, write_rows

# A stand-in that takes vLLM's arguments, and says that it is ready.
VLLM = """#!{python}
import http.server, json, os, sys
arguments = sys.argv[1:]
seen = [arguments, os.environ["VLLM_NO_USAGE_STATS"], json.load(open(arguments[1] + "/generation_config.json"))]
json.dump(seen, open({seen!r}, "w"))
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(arguments[arguments.index("--port") + 1])), Health).handle_request()
sys.exit("out of memory")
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


@contextmanager
def served(project, *arguments):
    from openai import DefaultHttpxClient, OpenAI

    with project.start("serve", "mine", f"--port={free_port()}", *arguments) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            servers = psutil.Process(process.pid).children(recursive=True)
            addresses = {
                each.laddr.ip for server in servers for each in server.net_connections() if each.status == "LISTEN"
            }
            assert addresses == {"127.0.0.1"}
            yield OpenAI(base_url=url, api_key="none", http_client=DefaultHttpxClient(trust_env=False))
            servers = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
    assert process.returncode == 0
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(servers, 2)[1])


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
    with served(project, *["--server", server] * (server == "transformers")) as client:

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
def test_vllm_comes_first_and_failures_are_explained(project, say, workspace):
    Path("vllm").write_text(VLLM.format(python=sys.executable, seen=str(workspace / "seen.json")))
    Path("vllm").chmod(0o755)
    os.environ["PATH"], port = str(workspace), free_port()
    status, _, said = say(f"serve {project.folder}/mine --port {port} -- --max-model-len 99")
    assert status == 1 and "vllm ended with status 1" in said and "out of memory" in said
    arguments, no_statistics, sampling = json.loads(Path("seen.json").read_text())
    tools = "--enable-auto-tool-choice --tool-call-parser hermes"
    assert " ".join(arguments) == f"serve mine {tools} --host 127.0.0.1 --port {port} --max-model-len 99"
    assert (no_statistics, sampling["temperature"]) == ("1", 0)
    assert "install llama.cpp" in say(f"serve {project.folder}/mine --port {free_port()} --server llama-server")[2]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, said = say(f"serve {project.folder}/mine --port {taken.getsockname()[1]}")
    assert status == 2 and "Choose another --port" in said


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
