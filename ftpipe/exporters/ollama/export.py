"""What the export stage needs for Ollama. Cached runs import this, so all that is heavy is imported late."""

import re
import shutil
from pathlib import Path

from ftpipe.exporters.checking import NotRun
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.settings import PATHS, ExportSettings
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.files import write_text
from ftpipe.pipeline.reporting import Reporter, count

_NAME = re.compile(r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)


def check_ollama_possible(base: ModelFiles, settings: ExportSettings) -> None:
    """Writing a Modelfile needs no program. Registering it does."""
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


def write_modelfile(trained: ExportInputs, path: Path) -> None:
    from ftpipe.exporters.gguf.prompting import prompting_of, stop_ids
    from ftpipe.exporters.ollama.modelfile import modelfile

    write_text(path, modelfile(prompting_of(trained), trained.system, stop_ids(trained)))


def check_modelfile(trained: ExportInputs, path: Path, gguf: Path) -> str:
    """Says what was verified."""
    if not shutil.which("ollama"):
        raise NotRun("ollama is not on PATH")
    from ftpipe.exporters.gguf.prompting import prompting_of
    from ftpipe.exporters.ollama.private_server import compare_prompts

    prompts = compare_prompts(prompting_of(trained), trained.system, path, gguf)
    return f"Ollama loads it, and gives {count(prompts, 'prompt')} the text and the number of tokens that training did"


def register(run_folder: Path, name: str, reporter: Reporter) -> None:
    from ftpipe.exporters.gguf.programs import run_program

    # Ollama would take a missing file for the name of a model to download.
    if not (gguf := run_folder / PATHS["gguf"]).is_file():
        raise FtpipeError(f"{gguf} is missing, and the Modelfile needs it. Run the same command again.")
    advice = (
        f"The exports in {run_folder} are complete. If Ollama is not running, start it with `ollama serve`, "
        "then run the same command again."
    )
    with reporter.progress(f"registering {name} with Ollama"):
        run_program(
            ["ollama", "create", name, "--file", PATHS["ollama"]], f"ollama create {name}", advice, cwd=run_folder
        )
    reporter.info(f"Registered with Ollama. Try it with: ollama run {name}")
