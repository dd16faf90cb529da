"""Modelfiles as a real Ollama reads them, against the Jinja templates."""

import os

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ftpipe import FtpipeError, InputError
from ftpipe.exporters.gguf.export import GgufFormat
from ftpipe.exporters.logit_check import NotRun
from ftpipe.exporters.ollama.export import OllamaFormat, check_modelfile, private_ollama
from ftpipe.exporters.settings import ExportSettings
from tests.data.labelling import assistant, system, trl_template, user
from tests.exporters.gguf_support import TEXTS, byte_level, needs_ollama, save_model, sentencepiece, split, untrained
from tests.exporters.measuring import with_format
from tests.support import Recorder

TEMPLATES = [
    *["llama3", "llama3_1", "llama3_2", "mistral", "mistral_v2", "mistral_v3"],
    *["qwen2", "qwen2_5", "qwen3", "qwen3_thinking_2507", "gemma", "gemma3", "phi3", "smollm2"],
    *["qwen3_5_think", "qwen3_5_nothink"],
]
TURNS = [user(TEXTS[0]), assistant(TEXTS[1]), user(TEXTS[2]), assistant("{{ .System }}"), user(TEXTS[3])]
SMALL = {"num_ctx": 2048, "num_thread": 1}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with private_ollama(tmp_path_factory.mktemp("ollama")) as started:
        yield started


@pytest.fixture
def ollama(private, monkeypatch):
    """The `ollama` command talks to this server only."""
    server, environment = private
    for name in ("OLLAMA_HOST", "OLLAMA_NO_CLOUD", "HOME"):
        monkeypatch.setenv(name, environment[name])
    return server


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """One GGUF file serves every template, so that Ollama loads it once."""
    folder = tmp_path_factory.mktemp("exported")
    save_model(folder / "model", byte_level(use_regex=True))
    trained = untrained(folder / "model")
    GgufFormat().write(trained, folder / "model.gguf", Recorder())
    return trained, folder


def with_template(trained, folder, template):
    tokenizer = byte_level(use_regex=True, template=template)
    tokenizer.save_pretrained(folder)
    return with_format(trained, tokenizer_folder=folder), tokenizer


def registered(trained, folder):
    OllamaFormat().write(trained, folder / "Modelfile", Recorder())
    OllamaFormat().publish(ExportSettings(ollama_name="tested"), folder, Recorder())


def prompt_of(ollama, messages):
    request = {"model": "tested", "messages": messages, "stream": False, "options": SMALL, "_debug_render_only": True}
    return ollama.post("/api/chat", request)["_debug_info"]["rendered_template"]


@needs_ollama
@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_renders_conversations_as_the_jinja_template_does(ollama, exported, tmp_path, name):
    trained, tokenizer = with_template(exported[0], tmp_path, trl_template(name))
    registered(trained, exported[1])
    takes_system = name not in ("mistral_v3", "gemma")
    date = {"date_string": "01 Jan 2026"} if name == "llama3_2" else {}
    for messages in [[*first, *TURNS[:n]] for first in [[], [system("Be brief.")]][: 1 + takes_system] for n in (1, 5)]:
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **date)
        assert prompt_of(ollama, messages) == expected


@needs_ollama
@pytest.mark.parametrize(
    ("text", "is_shown"),
    [
        ('Say "hi".\nPARAMETER temperature 9\n# no comment\n\t{{ .Prompt }} \\n {{', True),
        ('End here"""\nPARAMETER temperature 9\nSYSTEM """another', False),
        ('A no-break\u00a0space, a joined 👩\u200d💻, a return\r\n, {{ "x" }} and a quote"', False),
    ],
)
def test_a_system_prompt_stays_text(ollama, exported, text, is_shown):
    trained, folder = exported
    registered(with_format(trained, system=text), folder)
    tokenizer = AutoTokenizer.from_pretrained(trained.prompt_format.tokenizer_folder)
    for sent, meant in [([], text), ([system("The client's own.")], "The client's own.")]:
        expected = tokenizer.apply_chat_template(
            [system(meant), user("Hi")], add_generation_prompt=True, tokenize=False
        )
        assert prompt_of(ollama, [*sent, user("Hi")]) == expected
    shown = ollama.post("/api/show", {"model": "tested"})
    greedy = [["num_ctx", "2048"], ["repeat_penalty", "1"], ["temperature", "0"], ["top_k", "1"]]
    stops = [["stop", '"</s>"'], ["stop", '"<|im_end|>"']]
    assert sorted(map(str.split, shown["parameters"].splitlines())) == sorted(greedy + stops)
    assert shown.get("system") == (text if is_shown else None)


@needs_ollama
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3", "raw text"])
def test_the_check_passes_on_both_of_ollamas_engines(tmp_path, recorder, family):
    if family == "gemma3_text":
        save_model(tmp_path / "model", sentencepiece("never", trl_template("gemma3")), family, head_dim=32)
    elif family == "qwen3":
        tokenizer = byte_level(split(PRETOKENIZE_REGEX), normalizer=normalizers.NFC(), template=trl_template("qwen3"))
        save_model(tmp_path / "model", tokenizer, family, head_dim=32)
    else:
        save_model(tmp_path / "model", sentencepiece("first", None))
    trained = untrained(tmp_path / "model", system=" Be brief.\n", is_chat=family != "raw text")
    GgufFormat().write(trained, tmp_path / "elsewhere" / "model.gguf", recorder)
    OllamaFormat().write(trained, path := tmp_path / "out" / "Modelfile", Recorder())
    assert "Ollama loads it" in check_modelfile(trained, path, tmp_path / "elsewhere" / "model.gguf")
    assert list(path.parent.iterdir()) == [path]


@needs_ollama
def test_the_check_fails_on_a_bare_modelfile(exported):
    trained, folder = exported
    (folder / "Modelfile").write_text('FROM ./model.gguf\nTEMPLATE "{{ .Prompt }}"\n')
    with pytest.raises(FtpipeError, match="Ollama renders a prompt as"):
        check_modelfile(trained, folder / "Modelfile", folder / "model.gguf")


def test_without_ollama_the_modelfile_is_written_and_its_check_is_not_run(exported, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    OllamaFormat().write(exported[0], tmp_path / "Modelfile", Recorder())
    assert (tmp_path / "Modelfile").read_text().startswith("FROM ./model.gguf\nTEMPLATE ")
    with pytest.raises(NotRun, match="not on PATH"):
        check_modelfile(exported[0], tmp_path / "Modelfile", exported[1] / "model.gguf")


@pytest.mark.parametrize(
    "template",
    [
        "{% for message in messages %}Turn {{ loop.index }}: {{ message.content }}</s>{% endfor %}",
        "{% for message in messages %}{{ message.content | tojson }}</s>{% endfor %}",
        "{{ messages[-1].content }}</s>",
    ],
)
def test_a_template_that_cannot_be_rewritten_is_refused(exported, tmp_path, template):
    trained, _ = with_template(exported[0], tmp_path, template)
    with pytest.raises(InputError, match=r"cannot be rewritten for Ollama.*export.formats=\[gguf\]"):
        OllamaFormat().write(trained, tmp_path / "Modelfile", Recorder())
    assert not (tmp_path / "Modelfile").exists()


@needs_ollama
@pytest.mark.shows("export.ollama_name")
def test_a_run_registers_its_model_under_the_name(ollama, pipeline):
    run = pipeline.run("export.formats=[ollama]", "export.ollama_name=mine:v1", "data.system=Be brief.")
    assert ollama.post("/api/show", {"model": "mine:v1"})["system"] == "Be brief."
    assert run.record["exports"]["gguf"]["check"]["status"] == "passed"
    assert run.record["exports"]["ollama"]["check"]["status"] == "passed"


@needs_ollama
def test_registering_says_what_to_do_when_ollama_is_not_running(exported, tmp_path, monkeypatch, recorder):
    with private_ollama(tmp_path) as (_, environment):
        monkeypatch.setenv("OLLAMA_HOST", environment["OLLAMA_HOST"])
    OllamaFormat().write(exported[0], exported[1] / "Modelfile", Recorder())
    with pytest.raises(FtpipeError, match="start it with `ollama serve`"):
        OllamaFormat().publish(ExportSettings(ollama_name="mine"), exported[1], recorder)


@pytest.mark.parametrize(("name", "cause"), [("'--help'", "is not a name for Ollama"), ("mine", "not on PATH")])
def test_a_name_that_cannot_be_registered_is_refused_before_training(pipeline, name, cause):
    os.environ["PATH"] = str(pipeline.folder)
    with pytest.raises(InputError, match=cause):
        pipeline.run("export.formats=[ollama]", f"export.ollama_name={name}")
    assert not list(pipeline.folder.rglob("metrics.jsonl"))
