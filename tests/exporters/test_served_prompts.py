"""transformers, llama-server and Ollama give an export the prompt that training gave, with no help from the user."""

import json

import pytest
from transformers import AutoTokenizer

from ftpipe.data.tokenizer import CHATML
from ftpipe.exporters.gguf.check import llama_server
from ftpipe.exporters.gguf.export import GgufFormat
from ftpipe.exporters.ollama.export import OllamaFormat, check_modelfile, private_ollama
from ftpipe.exporters.settings import ExportSettings
from ftpipe.exporters.transformers_4_compat import write_served_tokenizer
from tests.data.labelling import (
    TOOLS,
    assistant,
    call,
    encode,
    encoder_for,
    in_dialect,
    system,
    texts,
    tool,
    trl_template,
    user,
)
from tests.exporters.gguf_support import byte_level, needs_llama_cpp, needs_ollama, save_model, untrained
from tests.exporters.measuring import with_format
from tests.support import Recorder, write_rows

SYSTEM = "Say 'hi' \\n {{ 1 }} {% x %} #}\n\"é\""
WEATHER = call("get_weather", {"city": 'Tromsø, <b> & "c": d\\', "days": [1, {"a": None}]})
CALLING = [user("Sky?"), assistant("Wait.", tool_calls=[WEATHER] * 2), tool("A"), tool("B")]
CASES = [([user("Hi")], None), ([system("Own."), user("Hi")], TOOLS), ([user("Hi")], TOOLS), (CALLING, TOOLS)]
CASES.append(([user("Sky?"), assistant("", tool_calls=[WEATHER]), tool("A"), assistant("Sleet."), user("Hm")], TOOLS))
TEMPLATES = {"tools as text": CHATML, "smollm2": trl_template("smollm2"), "its own tools": trl_template("qwen2_5")}


def training_prompt(template, messages, tools, **settings):
    """What comes before the last answer in a training row."""
    encoder = encoder_for(template, **{"system": SYSTEM, **settings})
    return texts(encoder, encode(encoder, [*messages, assistant("Zz")], tools))[-1].rpartition("Zz")[0]


@pytest.fixture(scope="module", params=TEMPLATES)
def exported(request, tmp_path_factory):
    folder, template = tmp_path_factory.mktemp("served"), TEMPLATES[request.param]
    save_model(folder / "model", byte_level(use_regex=True, template=template))
    trained = with_format(
        untrained(folder / "model", system=SYSTEM), has_tools_as_text=request.param != "its own tools"
    )
    GgufFormat().write(trained, folder / "model.gguf", Recorder())
    return trained, folder, [training_prompt(template, *case) for case in CASES]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "gemma", "gemma3", "llama3", "phi3", "smolvlm"])
def test_transformers(tmp_path, name):
    template, default = trl_template(name), None if name == "gemma" else SYSTEM
    save_model(tmp_path / "model", byte_level(use_regex=True, template=template))
    write_served_tokenizer(with_format(untrained(tmp_path / "model", system=default), has_tools_as_text=True), tmp_path)
    tokenizer, encoder = AutoTokenizer.from_pretrained(tmp_path), encoder_for(template)
    for messages, tools in [case for case in CASES if default or case[0][0]["role"] != "system"]:
        served = tokenizer.apply_chat_template(
            in_dialect(encoder, messages), tools, add_generation_prompt=True, tokenize=False
        )
        assert served.rstrip() == training_prompt(template, messages, tools, system=default).rstrip()


@needs_llama_cpp
def test_llama_server(exported):
    def as_sent(message):
        calls = [
            call(each["function"]["name"], json.dumps(each["function"]["arguments"]))
            for each in message.get("tool_calls", [])
        ]
        return {**message, "tool_calls": calls} if calls else message

    with llama_server(exported[1] / "model.gguf") as server:
        requests = [{"messages": list(map(as_sent, messages)), "tools": tools or []} for messages, tools in CASES]
        assert [server.post("/apply-template", request)["prompt"] for request in requests] == exported[2]


@needs_ollama
def test_ollama(exported, monkeypatch):
    trained, folder, expected = exported
    OllamaFormat().write(trained, folder / "Modelfile", Recorder())
    assert "gives 3 prompts" in check_modelfile(trained, folder / "Modelfile", folder / "model.gguf")
    with private_ollama(folder) as (server, environment):
        for name in ("OLLAMA_HOST", "OLLAMA_NO_CLOUD", "HOME"):
            monkeypatch.setenv(name, environment[name])
        OllamaFormat().publish(ExportSettings(ollama_name="tested"), folder, Recorder())
        fixed = {"model": "tested", "stream": False, "options": {"num_thread": 1}, "_debug_render_only": True}
        answers = [
            server.post("/api/chat", {**fixed, "messages": messages, "tools": tools}) for messages, tools in CASES
        ]
    assert [answer["_debug_info"]["rendered_template"] for answer in answers] == expected


def test_a_run_exports_its_system_prompt_variables_and_tools(pipeline):
    template = "{{ tone }}" + CHATML
    (pipeline.folder / "own.jinja").write_text(template)
    write_rows(pipeline.data, [{"messages": [*CALLING, assistant("Sleet.")], "tools": TOOLS}] * 4)
    own = "model.chat_template=own.jinja", "data.system=Brief.", "data.template_args.tone=dry", "train.max_steps=1"
    run = pipeline.run(*own, "export.formats=[adapter,merged]")
    expected = training_prompt(template, CALLING, TOOLS, system="Brief.", template_args={"tone": "dry"})
    for name in ("adapter", "merged"):
        render = AutoTokenizer.from_pretrained(run.path / name).apply_chat_template
        assert render(CALLING, TOOLS, add_generation_prompt=True, tokenize=False) == expected
        assert render([user("Hi")], tone="warm", tokenize=False).startswith("warm<|im_start|>system\nBrief.")


@needs_llama_cpp
@pytest.mark.slow_variants
@pytest.mark.parametrize("name", ["llama3_2", "llama3_1", "gptoss", "qwen3_5_nothink"])
def test_no_server_brings_its_own_date_or_thinking(tmp_path, name):
    template = trl_template(name)
    save_model(tmp_path / "model", byte_level(use_regex=True, template=template))
    trained, asked = untrained(tmp_path / "model"), [user("Hi")]
    expected = trained.prompt_format.chat.renderer.render(asked, prompt=True)
    write_served_tokenizer(trained, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False) == expected
    GgufFormat().write(trained, tmp_path / "model.gguf", Recorder())
    with llama_server(tmp_path / "model.gguf") as server:
        assert server.post("/apply-template", {"messages": asked})["prompt"] == expected
        if name.startswith("qwen"):
            own = {"chat_template_kwargs": {"enable_thinking": True, "ftpipe_overrides": True}}
            assert server.post("/apply-template", {"messages": asked, **own})["prompt"].endswith("assistant\n<think>\n")
