"""The OpenAI-compatible servers that `ftpipe serve` can start.

Each decodes greedily unless a request says otherwise.
"""

import os
import shutil
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ftpipe.data.chat.reply_parser import ReplyFormat
from ftpipe.exporters.subprocesses import environment_without
from ftpipe.exporters.transformers_4_compat import TOKENIZER_CONFIG
from ftpipe.pipeline.atomic_files import files_under, link_or_clone, read_json, write_json

_GENERATION_CONFIG = "generation_config.json"
_HERMES = '<tool_call>{"name":"'


@dataclass(frozen=True)
class Served:
    """An exported model to serve, with the details that the inference server needs, such as stop tokens."""

    # What clients call the model.
    name: str
    export: Path
    # An empty folder, in which the server starts.
    scratch: Path
    markup: ReplyFormat
    # The tokens that end an answer, and what stands before one in a prompt.
    stops: list[str]
    answer_header: str
    trust_remote_code: bool
    device: str

    @property
    def trust_flag(self) -> list[str]:
        return ["--trust-remote-code"] if self.trust_remote_code else []

    @property
    def call_opener(self) -> str:
        return "".join(self.markup.call_opener.split())


class ServerProgram(ABC):
    name: str
    # The export that it loads, and how to get the program.
    format: str
    install: str

    def is_installed(self) -> bool:
        return bool(shutil.which(self.name))

    @abstractmethod
    def command(self, served: Served) -> list[str]:
        """Return the command line that starts the server, without --host and --port."""

    def environment(self) -> dict[str, str]:
        return {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Vllm(ServerProgram):
    name, format, install = "vllm", "merged", "pip install vllm"

    def command(self, served: Served) -> list[str]:
        parsers = {_HERMES: "hermes", "<tool_call><function=": "qwen3_coder", '{"name":"': "llama3_json"}
        parser = "mistral" if "[TOOL_CALLS]" in served.call_opener else parsers.get(served.call_opener)
        tools = ["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else []
        _link_export(served, {"temperature": 0.0}, {})
        return ["vllm", "serve", served.name, *tools, *served.trust_flag]

    def environment(self) -> dict[str, str]:
        return {**super().environment(), "VLLM_NO_USAGE_STATS": "1"}


class LlamaServer(ServerProgram):
    name, format, install = "llama-server", "gguf", "install llama.cpp"

    def command(self, served: Served) -> list[str]:
        plain = "--jinja --offline --temp 0 --top-k 0 --top-p 1 --min-p 0 --repeat-penalty 1"
        return ["llama-server", "--model", str(served.export), "--alias", served.name, *plain.split()]

    def environment(self) -> dict[str, str]:
        # These variables could name another model, or a wider address.
        return environment_without("LLAMA_ARG_")


class TransformersServe(ServerProgram):
    name, format, install = "transformers", "merged", "pip install 'ftpipe[serve]'"

    def is_installed(self) -> bool:
        return all(map(find_spec, ("fastapi", "openai", "uvicorn")))

    def command(self, served: Served) -> list[str]:
        # A request's temperature has no effect unless sampling is on.
        sampling = {"do_sample": True, "temperature": 1e-6, "top_k": 0}
        tokenizer = {"response_template": _hermes_template(served)} if served.call_opener == _HERMES else {}
        _link_export(served, sampling, tokenizer)
        start = [sys.executable, "-m", "transformers.cli.transformers", "serve", served.name]
        device = ["--device", "cpu"] if served.device == "cpu" else []
        return [*start, *device, *served.trust_flag]


# In the order of preference.
SERVERS = {each.name: each for each in (Vllm(), LlamaServer(), TransformersServe())}


def _link_export(served: Served, sampling: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    """Link the export's files into the server's folder, replacing the base model's sampling defaults."""
    own = read_json(served.export / _GENERATION_CONFIG) or {}
    configs = {
        _GENERATION_CONFIG: {name: value for name, value in own.items() if name.endswith("_token_id")} | sampling,
        TOKENIZER_CONFIG: tokenizer | (read_json(served.export / TOKENIZER_CONFIG) or {}),
    }
    for path in files_under(served.export):
        name = path.relative_to(served.export).as_posix()
        target = served.scratch / served.name / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if name in configs:
            write_json(target, configs[name])
        else:
            link_or_clone(path, target)


def _hermes_template(served: Served) -> dict[str, Any]:
    """Return the `response_template` with which transformers' server parses Hermes-style tool calls."""
    call = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    fields = {
        "reasoning_content": {"open": served.markup.thought_opener, "close": served.markup.thought_closer},
        "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": served.stops},
    }
    return {"start_anchor": served.answer_header, "fields": fields}
