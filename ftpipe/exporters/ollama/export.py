"""A Modelfile for Ollama, beside the GGUF file that it names."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ftpipe.exporters.checking import Check, NotRun, Reference, attempted
from ftpipe.exporters.format import Format
from ftpipe.exporters.gguf.export import Gguf, check_prompting
from ftpipe.exporters.inputs import ChatTemplate, ExportInputs
from ftpipe.exporters.settings import ExportSettings
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.files import write_text
from ftpipe.pipeline.reporting import Reporter, count

if TYPE_CHECKING:
    from ftpipe.exporters.gguf.prompting import Prompting

_NAME = re.compile(r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)


class Ollama(Format):
    path = "Modelfile"
    implies, settings = ("gguf",), ("export.ollama_name",)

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

    def preflight_template(self, template: ChatTemplate) -> None:
        check_prompting(template, "Ollama", _judge)

    def size(self, parameters: int, settings: ExportSettings, precision: str) -> int:
        # The check gives Ollama a copy of the GGUF file.
        return Gguf().size(parameters, replace(settings, converter=None), precision)

    def spec(self, trained: ExportInputs) -> dict[str, Any]:
        prompts = {"data.system": trained.system, "data.template_date": trained.template_date, "chat": trained.is_chat}
        # Its check loads the GGUF file.
        return {**Gguf().spec(trained), **prompts, "Ollama's presence": bool(shutil.which("ollama"))}

    def write(self, trained: ExportInputs, path: Path, reporter: Reporter) -> None:
        from ftpipe.exporters.gguf.prompting import prompting_of, stop_ids
        from ftpipe.exporters.ollama.modelfile import modelfile

        write_text(path, modelfile(Gguf.path, prompting_of(trained), trained.system, stop_ids(trained)))

    def check(self, trained: ExportInputs, path: Path, reference: Reference, reporter: Reporter) -> Check:
        return attempted(lambda: {"reason": check_modelfile(trained, path, reference.run_folder / Gguf.path)})

    def publish(self, settings: ExportSettings, run_folder: Path, reporter: Reporter) -> str:
        if not (name := settings.ollama_name):
            return ""
        from ftpipe.exporters.gguf.programs import run_program

        # Ollama would take a missing file for the name of a model to download.
        if not (gguf := run_folder / Gguf.path).is_file():
            raise FtpipeError(f"{gguf} is missing, and the Modelfile needs it. Run the same command again.")
        advice = (
            f"The exports in {run_folder} are complete. If Ollama is not running, start it with `ollama serve`, "
            "then run the same command again."
        )
        with reporter.progress(f"registering {name} with Ollama"):
            run_program(
                ["ollama", "create", name, "--file", self.path], f"ollama create {name}", advice, cwd=run_folder
            )
        reporter.info(f"Registered with Ollama. Try it with: ollama run {name}")
        return f"registered with Ollama as {name}"


def check_modelfile(trained: ExportInputs, path: Path, gguf: Path) -> str:
    """Have a private Ollama server render some prompts, and say what that verified."""
    if not shutil.which("ollama"):
        raise NotRun("ollama is not on PATH")
    from ftpipe.exporters.gguf.prompting import prompting_of
    from ftpipe.exporters.ollama.built_in import ignores_templates
    from ftpipe.exporters.ollama.private_server import compare_prompts

    prompting = prompting_of(trained)
    prompts = compare_prompts(prompting, trained.system, path, gguf)
    said = f"Ollama loads it, and gives {count(prompts, 'prompt')} the text and the number of tokens that training did"
    if ignores_templates(prompting):
        limit = (
            "it writes tools its own way" if prompting.renderer else 'it makes a chat of any prompt without "raw": true'
        )
        return f"{said}; {limit}"
    return said if ".Tools" in path.read_text(encoding="utf-8") else f"{said}; it takes no tools with this template"


def _judge(prompting: "Prompting") -> None:
    from ftpipe.exporters.ollama.built_in import built_in_for
    from ftpipe.exporters.ollama.layout import layout_of
    from ftpipe.exporters.ollama.private_server import installed_version

    if not (built_in := built_in_for(prompting)):
        layout_of(prompting)
    elif shutil.which("ollama") and (version := installed_version()) and version < built_in.since:
        have, need = (".".join(map(str, each)) for each in (version, built_in.since))
        raise InputError(
            f"Ollama {have} cannot prompt this model as its chat template does. Update Ollama to {need} or later, or "
            "use export.formats=[gguf] with llama.cpp."
        )
