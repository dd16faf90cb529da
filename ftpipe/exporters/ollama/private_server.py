"""An Ollama of our own, which shares nothing with the user's, and what it makes of a Modelfile."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from ftpipe.data.chat.rendering import ANSWER, QUESTION, SYSTEM, Tools
from ftpipe.data.rows.records import Message
from ftpipe.exporters.gguf.export import Gguf
from ftpipe.exporters.gguf.programs import (
    LOOPBACK,
    Server,
    environment_without,
    free_port,
    run_program,
    serving,
    threads,
)
from ftpipe.exporters.gguf.prompting import AWKWARD_TEXT, Prompting, conversation
from ftpipe.exporters.ollama.built_in import ignores_templates
from ftpipe.exporters.ollama.layout import layout_of
from ftpipe.exporters.ollama.tool_layout import PROBED_TOOLS, PROBED_TURNS, tool_layout_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.files import clone, link_or_clone

_MODEL = "checked"
_ROOM_FOR_AN_ANSWER = 256


@contextmanager
def private_ollama(parent: Path) -> Iterator[tuple[Server, dict[str, str]]]:
    """Yield a server that stores models in `parent`, and the environment in which `ollama` talks to it."""
    server = Server("Ollama", free_port())
    with TemporaryDirectory(dir=parent.absolute()) as home:
        own = {"OLLAMA_HOST": f"{LOOPBACK}:{server.port}", "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}
        environment = environment_without("OLLAMA_") | own | {"HOME": home, "USERPROFILE": home}
        with serving(server, ["ollama", "serve"], environment, "/api/version"):
            yield server, environment


def installed_version() -> tuple[int, ...] | None:
    """Return None for a build from source, which calls itself 0.0.0."""
    # `ollama --version` would ask the user's own server.
    with private_ollama(Path(gettempdir())) as (server, _):
        version = tuple(map(int, re.findall(r"\d+", server.get("/api/version")["version"])[:3]))
    return version if any(version) else None


def compare_prompts(prompting: Prompting, system: str | None, modelfile: Path, gguf: Path) -> int:
    """Check that Ollama renders and tokenizes some prompts as training did, and return how many."""
    # Ollama's tokenizer for Gemma 4 merges a run of spaces in any order, which no export can change.
    awkward = re.sub("  +", "\t\t", AWKWARD_TEXT) if ignores_templates(prompting) else AWKWARD_TEXT
    # What a client sends, what training would have rendered for it, and the tools.
    cases: list[tuple[list[Message], list[Message], Tools]] = [(asked := conversation(awkward), asked, None)]
    if prompting.renderer:
        layout, turns = layout_of(prompting), [QUESTION, ANSWER, QUESTION]
        default = conversation(system=system if layout.system else None)
        cases = [
            (asked, default + asked, None),
            (conversation(*turns, system=SYSTEM), conversation(*turns, system=SYSTEM if layout.system else None), None),
        ]
        if not ignores_templates(prompting) and tool_layout_of(prompting, layout):
            cases.append((PROBED_TURNS, default + PROBED_TURNS, PROBED_TOOLS))
    longest = max(len(prompting.ids(trained, tools)) for _, trained, tools in cases)
    # On the CPU, since training may still hold the GPU.
    options = {"num_predict": 1, "num_ctx": longest + _ROOM_FOR_AN_ANSWER, "num_gpu": 0, "num_thread": threads()}
    with private_ollama(modelfile.parent) as (server, environment):
        home = Path(environment["HOME"])
        clone(modelfile, home / "Modelfile")
        link_or_clone(gguf, home / Gguf.path)
        run_program(["ollama", "create", _MODEL], "ollama create", "Update Ollama.", env=environment, cwd=home)
        for sent, trained, tools in cases:
            request = {"model": _MODEL, "messages": sent, "tools": tools, "stream": False, "options": options}
            _compare(server, request, prompting, trained)
    return len(cases)


def _compare(server: Server, request: dict[str, Any], prompting: Prompting, messages: list[Message]) -> None:
    text, tokens = prompting.text(messages, request["tools"]), len(prompting.ids(messages, request["tools"]))
    route = "/api/chat"
    # A built-in renderer writes BOS itself.
    if not (ignores_templates(prompting) and prompting.renderer):
        text = prompting.as_sent(text)
    if ignores_templates(prompting) and not prompting.renderer:
        route, request = "/api/generate", request | {"prompt": text, "raw": True}
    advice = "Update Ollama, or use export.formats=[gguf] with llama.cpp."
    shown = server.post(route, request | {"_debug_render_only": True}).get("_debug_info", {})
    if (seen := shown.get("rendered_template")) != text:
        raise FtpipeError(f"Ollama renders a prompt as {seen!r}, and training as {text!r}. {advice}")
    # An answer that ends within a character has no counts, so this one is made to begin with JSON's quote mark.
    counted = server.post(route, request | {"format": {"const": "a"}}).get("prompt_eval_count")
    if counted != tokens:
        raise FtpipeError(
            f"Ollama cuts the prompt {text!r} into {counted} tokens, and training into {tokens}. {advice}"
        )
