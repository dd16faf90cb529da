"""The OpenAI-compatible servers that `ftpipe serve` can start.

Each asks for a key, and decodes greedily unless a request says otherwise.
"""

import os
import shutil
import socket
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.exporters.served_answers import GREEDY, HERMES, QWEN_XML, ServedAnswers
from ftpipe.exporters.servers import guard
from ftpipe.exporters.subprocesses import environment_without
from ftpipe.exporters.transformers_4_compat import TOKENIZER_CONFIG
from ftpipe.pipeline.atomic_files import clone, files_under, link_or_clone, read_json, write_json, write_text
from ftpipe.pipeline.package_versions import release_of, version_of

_GENERATION_CONFIG = "generation_config.json"
# In the server's folder. No model's name begins with a dot.
_OWN_FILES = ".ftpipe"
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True, kw_only=True)
class Served:
    """An exported model to serve, with what its server must be told."""

    # What clients call the model.
    name: str
    export: Path
    # An empty folder that only this user can read, in which the server starts.
    scratch: Path
    key: str
    answers: ServedAnswers
    most_new_tokens: int
    trust_remote_code: bool
    device: str

    @property
    def trust_flag(self) -> list[str]:
        return ["--trust-remote-code"] if self.trust_remote_code else []


class ServerProgram(ABC):
    name: str
    # The export that it loads, and how to get the program.
    format: str
    install: str
    # The variable in which its users already keep a key, if it has one.
    key_variable = ""
    gives_log_probs = True

    def is_installed(self) -> bool:
        return bool(shutil.which(self.name))

    def obstacle(self, model_config: dict[str, Any], prompt_format: PromptFormat) -> str:
        """Return why this server would not answer as the trained model does, or ""."""
        return ""

    def holds_to_labels(self, answers: ServedAnswers) -> bool:
        return bool(answers.label_texts)

    @abstractmethod
    def prepare(self, served: Served) -> tuple[list[str], dict[str, str]]:
        """Write the server's files. Return its command line, without --host and --port, and its environment."""


class Vllm(ServerProgram):
    name, format, install, key_variable = "vllm", "merged", "pip install vllm", "VLLM_API_KEY"

    def obstacle(self, model_config: dict[str, Any], prompt_format: PromptFormat) -> str:
        has_own_prompt = prompt_format.system or prompt_format.template_args or prompt_format.template_is_foreign
        if model_config.get("model_type") == "gpt_oss" and has_own_prompt:
            return "vLLM reads no chat template for gpt-oss, so it would not give the model its training prompt."
        return ""

    def prepare(self, served: Served) -> tuple[list[str], dict[str, str]]:
        answers, own_files = served.answers, served.scratch / _OWN_FILES
        parsers = {HERMES: "hermes", QWEN_XML: "qwen3_coder", '{"name":"': "llama3_json"}
        parser = "mistral" if "[TOOL_CALLS]" in answers.call_opener else parsers.get(answers.call_opener)
        options = ["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else []
        # With a parser, vLLM holds an answer to the labels only after a thought, of which they hold the end.
        options += ["--reasoning-parser", "deepseek_r1"] if answers.thinks and not answers.label_texts else []
        # Older versions let every web page in.
        options += ["--middleware", "ftpipe_guard.Guard", "--allowed-origins", "[]"]
        _link_export(served, {"temperature": 0.0}, None)
        # vLLM takes the labels only as part of a request.
        held = {"structured_outputs": {"choice": answers.label_texts}} if answers.label_texts else {}
        environment = _guarded(served, held) | {"VLLM_NO_USAGE_STATS": "1"}
        clone(Path(guard.__file__), own_files / "ftpipe_guard.py")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(own_files), os.environ.get("PYTHONPATH")]))
        return ["vllm", "serve", served.name, *options, *served.trust_flag], environment


class LlamaServer(ServerProgram):
    name, format, install, key_variable = "llama-server", "gguf", "install llama.cpp", "LLAMA_API_KEY"

    def prepare(self, served: Served) -> tuple[list[str], dict[str, str]]:
        # A file from llama.cpp's own converter does not hold these.
        greedy = "--temp 0 --top-k 0 --top-p 1 --min-p 0 --repeat-penalty 1"
        options = ["--jinja", "--offline", *greedy.split()]
        if grammar := served.answers.grammar:
            write_text(served.scratch / "labels.gbnf", grammar)
            options += ["--grammar-file", "labels.gbnf"]
        # The LLAMA_ARG_ variables could name another model, or a wider address. Other users can read a command line.
        environment = environment_without("LLAMA_ARG_") | {self.key_variable: served.key}
        return ["llama-server", "--model", str(served.export), "--alias", served.name, *options], environment


class TransformersServe(ServerProgram):
    name, format, install = "transformers", "merged", "pip install 'ftpipe[serve]'"
    gives_log_probs = False

    def is_installed(self) -> bool:
        return all(map(find_spec, ("fastapi", "httpx", "openai", "uvicorn")))

    def obstacle(self, model_config: dict[str, Any], prompt_format: PromptFormat) -> str:
        if hasattr(socket, "AF_UNIX") and release_of(version_of("transformers")) >= [5, 27]:
            return ""
        return "To ask for a key, transformers' server needs Unix and version 5.27. Upgrade it, or use llama.cpp."

    def holds_to_labels(self, answers: ServedAnswers) -> bool:
        return bool(answers.sequence_bias())

    def prepare(self, served: Served) -> tuple[list[str], dict[str, str]]:
        held = {"sequence_bias": bias} if (bias := served.answers.sequence_bias()) else {}
        generation = {**GREEDY, **held, "max_new_tokens": served.most_new_tokens}
        _link_export(served, generation, served.answers.response_template())
        start = [sys.executable, "-m", "ftpipe.exporters.servers.guarded_transformers", served.name]
        device = ["--device", "cpu"] if served.device == "cpu" else []
        return [*start, *device, *served.trust_flag], _guarded(served, {})


# In the order of preference.
SERVERS = {each.name: each for each in (Vllm(), LlamaServer(), TransformersServe())}


def _guarded(served: Served, defaults: dict[str, Any]) -> dict[str, str]:
    """Return the environment of a server that runs behind `guard.Guard`."""
    write_json(settings := served.scratch / _OWN_FILES / "guard.json", {"key": served.key, "defaults": defaults})
    return {**os.environ, **_OFFLINE, guard.SETTINGS_VARIABLE: str(settings)}


def _link_export(served: Served, generation: dict[str, Any], response_template: dict[str, Any] | None) -> None:
    """Link the export's files into the server's folder, with these settings in place of its own for sampling."""
    own = read_json(served.export / _GENERATION_CONFIG) or {}
    parsing = {"response_template": response_template} if response_template else {}
    configs = {
        _GENERATION_CONFIG: {name: value for name, value in own.items() if name.endswith("_token_id")} | generation,
        TOKENIZER_CONFIG: parsing | (read_json(served.export / TOKENIZER_CONFIG) or {}),
    }
    for path in files_under(served.export):
        name = path.relative_to(served.export).as_posix()
        target = served.scratch / served.name / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if name in configs:
            write_json(target, configs[name])
        else:
            link_or_clone(path, target)
