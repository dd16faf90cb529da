"""Every way out gives `predict`'s answer to a request with no options. The programs are the real ones."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from tokenizers import AddedToken

import ftpipe
from ftpipe.exporters.gguf.tokenization import QWEN_2
from ftpipe.exporters.ollama.export import private_ollama
from ftpipe.exporters.subprocesses import LOOPBACK, Server, free_port, serving
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.runs.run import Run
from tests.data.labelling import TOOLS, assistant, call, trl_template, user
from tests.exporters.gguf_support import byte_level, edit_json, save_model, split
from tests.support import CHATML, Pipeline, inside, write_rows

pytestmark = pytest.mark.slow
# The last is the one in the cards' code. Repeated words show a repetition penalty.
SAID = {"Where is the tap": "go go go left", "Who took it": "no, no idea", "Your prompt": "well well, yes"}
# A classifier is trained on none of these, and is unsure of them.
UNSEEN = ["Something else", "12 more?", "Привет 🙂", "x" * 40, "print(f(3))"]
ROWS = [{"messages": [user(asked), assistant(said)]} for asked, said in SAID.items()]
REASONED = [
    {"messages": [user(asked), assistant(said, reasoning_content=f"hm, {asked[:3]}")]} for asked, said in SAID.items()
]
CALL = {"messages": [user("Weather?"), assistant("", tool_calls=[call("get_weather", {"city": "Oslo"})])]}
TAGGED = {"Where is the tap": "<yes>", "Who took it": "I say <no> to it", "Your prompt": "<no> <yes>"}
LABELS = {"Where is the tap": 'water "works"', "Who took it": "police\\", "Your prompt": "café"}


@dataclass(frozen=True)
class Case:
    rows: list
    settings: str = ""
    template: str = ""
    family: str = "llama"
    tools: list | None = None
    expected: dict = field(default_factory=lambda: SAID)
    is_classifier: bool = False
    # GPT-2's way of splitting, as SmolLM2 has it, where the others have Qwen's.
    splits_as_gpt2: bool = False


def pairs(answers, copies=1):
    return [{"prompt": asked, "answer": said} for asked, said in answers.items()] * copies


THOUGHTS = {asked: f"<think>\nhm, {asked[:3]}\n</think>\n\n{said}" for asked, said in SAID.items()}
CASES = {
    "plain": Case(ROWS),
    "thinking": Case(REASONED, template="qwen3", family="qwen3", expected=THOUGHTS),
    "thinking that the prompt opens": Case(REASONED, template="qwen3_5_think", expected=THOUGHTS),
    "empty thoughts": Case(ROWS, template="qwen3"),
    "thinking off": Case(ROWS, "data.template_args={enable_thinking:false}", "qwen3", "qwen3"),
    "empty thoughts that the prompt opens": Case(ROWS, template="qwen3_5_think"),
    "thinking off by default": Case(ROWS, template="qwen3_5_nothink", splits_as_gpt2=True),
    "added tokens": Case(pairs(TAGGED), "model.special_tokens=['<yes>','<no>']", expected=TAGGED),
    "tools": Case([row | {"tools": TOOLS} for row in [*ROWS, CALL]], tools=TOOLS),
    "tools in XML": Case([row | {"tools": TOOLS} for row in [*ROWS, CALL]], template="qwen3_5_nothink", tools=TOOLS),
    "system prompt": Case(ROWS, "data.system=Be_brief."),
    "classifier": Case(pairs(LABELS, 4), "train.batch_size=12 data.eval_rows=0", expected=LABELS, is_classifier=True),
    "qlora": Case(ROWS, "method=qlora"),
}


@dataclass(frozen=True)
class Trained:
    case: Case
    path: Path
    # By question: predict's reasoning, text and calls.
    answers: dict


def in_parts(text, reasoning=None, calls=None):
    """An answer's reasoning, text and calls, whether or not the server has set them apart."""
    if "</think>" in (text := text or ""):
        reasoning, _, text = text.removeprefix("<think>").partition("</think>")
    found = [json.loads(each) for each in re.findall(r"<tool_call>\s*({.*?)</tool_call>", text, re.DOTALL)]
    in_xml = re.findall(r"<function=(\w+)>\n<parameter=(\w+)>\n(.*)", text)
    found += [{"name": name, "arguments": {key: value}} for name, key, value in in_xml]
    for each in calls or []:
        arguments = each["function"]["arguments"]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        found.append({"name": each["function"]["name"], "arguments": arguments})
    return (reasoning or "").strip(), text.partition("<tool_call>")[0].strip(), found


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CASES])
def run(request, tmp_path_factory, llama_cpp, ollama):
    case, folder = CASES[request.param], tmp_path_factory.mktemp("contract")
    template, splitters = trl_template(case.template) if case.template else CHATML, [split(QWEN_2)]
    tokenizer = byte_level(
        *([] if case.splits_as_gpt2 else splitters), use_regex=case.splits_as_gpt2, template=template
    )
    assert len(tokenizer.encode("\n\n")) == 1
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("</think>", "<tool_call>", "</tool_call>")])
    save_model(folder / "base", tokenizer, case.family, initializer_range=0.05, head_dim=16, intermediate_size=128)
    # As publishers ship it.
    edit_json(folder / "base/generation_config.json", do_sample=True, temperature=1.5, repetition_penalty=5.0)
    pipeline = Pipeline(folder, folder / "base")
    write_rows(pipeline.data, case.rows)
    settings = "train.lr=6e-3 train.max_steps=130 method.modules_to_save=[lm_head] output=runs/mine"
    exports = "export.formats=[adapter,merged,ollama] export.quantization=f16"
    with inside(folder):
        record = pipeline.run(*f"{settings} {exports} {case.settings}".split()).record
        assert [each["check"]["status"] for each in record["exports"].values()] == ["passed"] * 4
        assert ("labels" in record) == case.is_classifier
        questions = [*case.expected, *["Weather?"] * bool(case.tools)]
        rows = [{"messages": [user(each)], **({"tools": case.tools} if case.tools else {})} for each in questions]
        with ftpipe.load("runs/mine") as model:
            answers = model.predict(rows)
            if case.is_classifier:
                assert set(model.predict(UNSEEN, choice=False)) - set(LABELS.values())
    assert answers[:3] == [*case.expected.values()]
    assert not case.tools or in_parts(answers[3])[2] == [{"name": "get_weather", "arguments": {"city": "Oslo"}}]
    return Trained(case, folder / "runs/mine", dict(zip(questions, map(in_parts, answers), strict=True)))


def chat(server, run, question, route="/v1/chat/completions", **more):
    tools = {"tools": run.case.tools} if run.case.tools else {}
    return server.post(route, {"model": "mine", "messages": [user(question)], **tools, **more})


def assert_is_held(server, run):
    """A server takes the likeliest token at each step, and `predict` the likeliest label, which may be another."""
    for question in UNSEEN * run.case.is_classifier:
        assert chat(server, run, question)["choices"][0]["message"]["content"] in LABELS.values()


def assert_served(server, run):
    for question in run.answers:
        message = chat(server, run, question)["choices"][0]["message"]
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        assert in_parts(message["content"], reasoning, message.get("tool_calls")) == run.answers[question]
        # Clients expect both apart from the text.
        assert "think>" not in (message["content"] or "") and "<tool_call>" not in (message["content"] or "")


def assert_is_greedy(server, run):
    answers = [chat(server, run, "Why?", max_tokens=1, seed=seed)["choices"][0]["message"] for seed in range(8)]
    assert all(each == answers[0] for each in answers)


@contextmanager
def started(name, command, folder):
    server = Server(name, free_port(), "KEY")
    command = [*command, "--host", LOOPBACK, "--port", str(server.port)]
    with serving(server, command, {**os.environ, "HF_HUB_OFFLINE": "1"}, "/health", folder=folder):
        yield server


@pytest.mark.parametrize("export", ["adapter", "merged"])
def test_the_code_in_the_card(run, export, capsys):
    code = re.search(r"```python\n(.*?)```", (run.path / export / "README.md").read_text(), re.DOTALL)[1]
    loading, found, asking = code.partition("messages = ")
    if run.case.tools:
        asking = asking.replace("add_generation_prompt", f"tools={run.case.tools}, add_generation_prompt")
    with inside(run.path / export):
        exec(loading, names := {})
        for question, expected in run.answers.items():
            capsys.readouterr()
            exec(found + asking.replace("Your prompt", question), names)
            assert in_parts(capsys.readouterr().out) == expected
        for question in UNSEEN * run.case.is_classifier:
            exec(found + asking.replace("Your prompt", question), names)
            assert capsys.readouterr().out.strip() in LABELS.values()
        assert ("Linear4bit" in str(names["model"])) == (export == "adapter" and "qlora" in run.case.settings)


def test_llama_server_by_the_cards_command(run):
    command = shlex.split(
        re.search(r"^    (llama-server .*)", (run.path / "model.gguf.md").read_text(), re.MULTILINE)[1]
    )
    assert command[3:6] == ["--jinja", "--temp", "0"]
    # The file's own settings are enough.
    with started("llama-server", [*command[:3], *command[6:], "--threads", "1", "-c", "2048"], run.path) as server:
        assert_served(server, run)
        assert_is_held(server, run)
        assert_is_greedy(server, run)


def test_ollama(run, tmp_path):
    with private_ollama(tmp_path) as (server, environment):
        subprocess.run(["ollama", "create", "mine"], cwd=run.path, env=environment, check=True, capture_output=True)
        if run.case is CASES["tools in XML"]:
            # A Go template cannot write such calls. The export says so, and Ollama refuses them aloud.
            assert "it takes no tools" in Run(run.path).record["exports"]["ollama"]["check"]["reason"]
            with pytest.raises(FtpipeError, match="does not support tools"):
                assert_served(server, run)
            return
        # No Modelfile can hold Ollama to labels.
        assert_served(server, run)
        assert_is_greedy(server, run)
        for question in run.answers:
            message = chat(server, run, question, "/api/chat", stream=False)["message"]
            found = in_parts(message["content"], message.get("thinking"), message.get("tool_calls"))
            assert found == run.answers[question]


def test_transformers_server(run, tmp_path):
    (tmp_path / "mine").symlink_to(run.path / "merged")
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", "mine", "--device", "cpu"]
    with started("transformers", command, tmp_path) as server:
        assert_served(server, run)
        assert_is_held(server, run)
        assert_is_greedy(server, run)
