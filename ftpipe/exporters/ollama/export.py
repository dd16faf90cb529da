"""The `ollama` format: writes the Modelfile, checks it on a private Ollama server, and registers it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from ftpipe.data.chat.reply_parser import Reply
from ftpipe.data.chat.template import ANSWER, QUESTION, SYSTEM
from ftpipe.data.messages import MessageDict, Tools
from ftpipe.exporters.format import ExportInputs, ExportRequest, Format
from ftpipe.exporters.gguf.export import GgufFormat, check_served_prompt
from ftpipe.exporters.gguf.tokenization import AWKWARD_TEXT, ServedPrompt, conversation, served_prompt_of
from ftpipe.exporters.logit_check import Check, NotRun, Reference, attempted
from ftpipe.exporters.ollama.modelfile import context_tokens, modelfile
from ftpipe.exporters.ollama.template_layout import (
    PROBED_TOOLS,
    PROBED_TURNS,
    built_in_for,
    ignores_templates,
    layout_of,
    tool_layout_of,
)
from ftpipe.exporters.servers.answer_check import CHECKED_TOKENS, gives, mismatch, prompt_of
from ftpipe.exporters.settings import ExportSettings
from ftpipe.exporters.subprocesses import (
    LOOPBACK,
    Server,
    environment_without,
    free_port,
    run_program,
    serving,
    threads,
)
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.atomic_files import clone, link_or_clone, write_text
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.progress import Reporter, count

_NAME = re.compile(r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)
_MODEL = "checked"
_ROOM_FOR_AN_ANSWER = 256
_ADVICE = "Update Ollama, or use export.formats=[gguf] with llama.cpp."


class OllamaFormat(Format):
    path = "Modelfile"
    implies = ("gguf",)

    def preflight(self, base: ModelFiles, settings: ExportSettings, trust_remote_code: bool) -> None:
        # Writing a Modelfile needs no program. Registering it does.
        if (name := settings.ollama_name) is None:
            return
        if not _NAME.fullmatch(name):
            raise InputError(
                f"export.ollama_name={name} is not a name for Ollama. Write NAME, NAME:TAG or OWNER/NAME, "
                "in letters, digits, '_', '-' and '.'."
            )
        if not shutil.which("ollama"):
            raise InputError(
                f"export.ollama_name={name} needs the ollama program, which is not on PATH. Install Ollama, or remove "
                "the setting and register the Modelfile elsewhere."
            )

    def preflight_template(self, request: ExportRequest) -> None:
        check_served_prompt(request, "Ollama", _check_template)

    def size(self, parameters: int, settings: ExportSettings, precision: str) -> int:
        # The check gives Ollama a copy of the GGUF file.
        return GgufFormat().size(parameters, replace(settings, converter=None), precision)

    def spec(self, trained: ExportInputs) -> dict[str, Any]:
        own = {"num_ctx": context_tokens(trained), "Ollama's presence": bool(shutil.which("ollama"))}
        # Its check loads the GGUF file.
        return {**GgufFormat().spec(trained), **own}

    def write(self, trained: ExportInputs, path: Path, reporter: Reporter) -> None:
        write_text(path, modelfile(GgufFormat.path, trained))

    def check(self, trained: ExportInputs, path: Path, reference: Reference, reporter: Reporter) -> Check:
        return attempted(lambda: {"reason": check_modelfile(trained, path, reference.run_folder / GgufFormat.path)})

    def publish(self, settings: ExportSettings, run_folder: Path, reporter: Reporter) -> str:
        if not (name := settings.ollama_name):
            return ""
        # Ollama would take a missing file for the name of a model to download.
        if not (gguf := run_folder / GgufFormat.path).is_file():
            raise FtpipeError(f"{gguf} is missing, and the Modelfile needs it. Run the same command again.")
        advice = (
            f"The exports in {run_folder} are complete. If Ollama is not running, start it with `ollama serve`, "
            "then run the same command again."
        )
        command = ["ollama", "create", name, "--file", self.path]
        with reporter.progress(f"registering {name} with Ollama"):
            run_program(command, f"ollama create {name}", advice, cwd=run_folder)
        reporter.info(f"Registered with Ollama. Try it with: ollama run {name}")
        return f"registered with Ollama as {name}"


def check_modelfile(trained: ExportInputs, path: Path, gguf: Path) -> str:
    """Check the Modelfile's prompts on a private Ollama server, and return a sentence on what was verified."""
    if not shutil.which("ollama"):
        raise NotRun("ollama is not on PATH")
    served = served_prompt_of(trained)
    prompts = _compare_in_ollama(trained, served, path, gguf)
    said = f"Ollama loads it, and gives {count(prompts, 'prompt')} the text and the number of tokens that training did"
    if ignores_templates(served) and served.renderer:
        return f"{said}; it writes tools its own way"
    if ignores_templates(served):
        return f'{said}; it makes a chat of any prompt without "raw": true'
    return said if ".Tools" in path.read_text(encoding="utf-8") else f"{said}; it takes no tools with this template"


def _check_template(served: ServedPrompt) -> None:
    if not (built_in := built_in_for(served)):
        layout_of(served)
    elif shutil.which("ollama") and (version := installed_version()) and version < built_in.since:
        have, need = (".".join(map(str, each)) for each in (version, built_in.since))
        raise InputError(
            f"Ollama {have} cannot prompt this model as its chat template does. Update Ollama to {need} or later, or "
            "use export.formats=[gguf] with llama.cpp."
        )


@contextmanager
def private_ollama(parent: Path) -> Iterator[tuple[Server, dict[str, str]]]:
    """Start a temporary Ollama server. Yield it with the environment variables that point the CLI at it."""
    server = Server("Ollama", free_port())
    with TemporaryDirectory(dir=parent.absolute()) as home:
        own = {"OLLAMA_HOST": f"{LOOPBACK}:{server.port}", "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}
        environment = environment_without("OLLAMA_") | own | {"HOME": home, "USERPROFILE": home}
        with serving(server, ["ollama", "serve"], environment, "/api/version"):
            yield server, environment


def installed_version() -> tuple[int, ...] | None:
    """Return the installed Ollama's version, or None for a build from source, which calls itself 0.0.0."""
    # `ollama --version` would ask the user's own server.
    with private_ollama(Path(gettempdir())) as (server, _):
        version = tuple(map(int, re.findall(r"\d+", server.get("/api/version")["version"])[:3]))
    return version if any(version) else None


def _compare_in_ollama(trained: ExportInputs, served: ServedPrompt, modelfile: Path, gguf: Path) -> int:
    """Check how Ollama renders, tokenizes and answers test prompts, and return how many prompts were checked."""
    system = trained.prompt_format.system
    # Ollama's tokenizer for Gemma 4 merges a run of spaces in any order, which no export can change.
    awkward = re.sub("  +", "\t\t", AWKWARD_TEXT) if ignores_templates(served) else AWKWARD_TEXT
    asked = conversation(awkward)
    # What a client sends, what training would have rendered for it, and the tools.
    cases: list[tuple[list[MessageDict], list[MessageDict], Tools]] = [(asked, asked, None)]
    if served.renderer:
        layout, turns = layout_of(served), [QUESTION, ANSWER, QUESTION]
        default = conversation(system=system if layout.system else None)
        cases = [
            (asked, default + asked, None),
            (conversation(*turns, system=SYSTEM), conversation(*turns, system=SYSTEM if layout.system else None), None),
        ]
        if not ignores_templates(served) and tool_layout_of(served, layout):
            cases.append((PROBED_TURNS, default + PROBED_TURNS, PROBED_TOOLS))
    lengths = [served.token_count(served.text(as_trained, tools)) for _, as_trained, tools in cases]
    longest = max(*lengths, len(prompt_of(trained.question, trained.prompt_format)))
    # On the CPU, since training may still hold the GPU.
    options = {"num_predict": 1, "num_ctx": longest + _ROOM_FOR_AN_ANSWER, "num_gpu": 0, "num_thread": threads()}
    with private_ollama(modelfile.parent) as (server, environment):
        home = Path(environment["HOME"])
        clone(modelfile, home / "Modelfile")
        link_or_clone(gguf, home / GgufFormat.path)
        run_program(["ollama", "create", _MODEL], "ollama create", "Update Ollama.", env=environment, cwd=home)
        for sent, as_trained, tools in cases:
            request = {"model": _MODEL, "messages": sent, "tools": tools, "stream": False, "options": options}
            _compare(server, request, served, as_trained)
        if served.renderer:
            _compare_answer(server, trained, options | {"num_predict": CHECKED_TOKENS})
    return len(cases)


def _compare(server: Server, request: dict[str, Any], served: ServedPrompt, messages: list[MessageDict]) -> None:
    text = served.text(messages, request["tools"])
    tokens = served.token_count(text)
    route = "/api/chat"
    # A built-in renderer writes BOS itself.
    if not (ignores_templates(served) and served.renderer):
        text = served.as_sent(text)
    if ignores_templates(served) and not served.renderer:
        route, request = "/api/generate", request | {"prompt": text, "raw": True}
    shown = server.post(route, request | {"_debug_render_only": True}).get("_debug_info", {})
    if (seen := shown.get("rendered_template")) != text:
        raise FtpipeError(f"Ollama renders a prompt as {seen!r}, and training as {text!r}. {_ADVICE}")
    # An answer that ends within a character has no counts, so this one is made to begin with JSON's quote mark.
    counted = server.post(route, request | {"format": {"const": "a"}}).get("prompt_eval_count")
    if counted != tokens:
        raise FtpipeError(
            f"Ollama cuts the prompt {text!r} into {counted} tokens, and training into {tokens}. {_ADVICE}"
        )


def _compare_answer(server: Server, trained: ExportInputs, options: dict[str, Any]) -> None:
    """Check that a chat request gets the text that the model writes, greedily, after the same prompt."""
    prompt_format, question = trained.prompt_format, trained.question
    request = {"model": _MODEL, "stream": False, "options": options}
    chat = request | {"messages": conversation(question)}
    prompt = server.post("/api/chat", chat | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
    greedy = request | {"prompt": prompt, "raw": True, "options": options | {"top_k": 1, "repeat_penalty": 1}}
    # The first request fills Ollama's cache of prompts, so that the next two are computed, and rounded, alike.
    server.post("/api/generate", greedy | {"options": options | {"num_predict": 1}})
    written = server.post("/api/generate", greedy)
    text = written.get("thinking", "") + written["response"]
    expected = prompt_format.markup.read(text, is_cut_off=written.get("done_reason") != "stop")
    answer = server.post("/api/chat", chat)
    message, is_cut_off = answer["message"], answer.get("done_reason") != "stop"
    served = Reply(message["content"], message.get("thinking", ""), message.get("tool_calls", []), is_cut_off)
    if not gives(prompt_format, served, expected):
        raise FtpipeError(f"{mismatch(server, question, served, expected)}. {_ADVICE}")
