"""What the export stage needs for a GGUF file. Cached runs import this, so all that is heavy is imported late."""

import hashlib
import shutil
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from ftpipe.exporters.checking import NotRun
from ftpipe.exporters.gguf.architecture import Unsupported, architecture_of
from ftpipe.exporters.gguf.tokenizer_rules import rules_of
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.settings import ExportSettings
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.files import replacing
from ftpipe.pipeline.reporting import Reporter

if TYPE_CHECKING:
    from numpy import ndarray

_VERSION = 1
# The mean KL divergence from the trained model, in nats, past which an export fails. docs/gguf.md has the measurements.
KL_LIMITS = {
    "f16": 0.01,
    "bf16": 0.01,
    "q8_0": 0.03,
    "q6_k": 0.1,
    "q5_k_m": 0.2,
    "q5_k_s": 0.2,
    "q4_k_m": 0.4,
    "q4_k_s": 0.4,
    "q3_k_l": 1.0,
    "q3_k_m": 1.0,
    "q3_k_s": 1.0,
    "q2_k": 2.0,
}
# Formats that need no llama-quantize, with their bits per weight.
_DIRECT = {"f16": 16.0, "bf16": 16.0, "q8_0": 8.5}
_VOCABULARY_BYTES = 16 << 20


def check_gguf_possible(base: ModelFiles, settings: ExportSettings, trust_remote_code: bool = False) -> None:
    if settings.quantization not in _DIRECT and not shutil.which("llama-quantize"):
        raise InputError(
            f"export.quantization={settings.quantization} needs llama-quantize, which is not on PATH. "
            "Install llama.cpp, or use q8_0, f16 or bf16."
        )
    if _converter(settings):
        return
    if not find_spec("gguf"):
        raise InputError("A GGUF export needs the gguf package. Install it with: pip install 'ftpipe[gguf]'")

    def judge() -> dict[str, Any]:
        from ftpipe.data.tokenizer import load_tokenizer
        from ftpipe.models.loading import load_config

        try:
            architecture_of(load_config(base.name, base.folder, trust_remote_code))
            rules_of(load_tokenizer(base, trust_remote_code))
        except Unsupported as cause:
            raise refusal(base, cause) from None
        return {}

    # Remembered, so that a cached run does not import transformers.
    base.store.memoize(["fits GGUF", _VERSION, base.config, base.tokenizer_digest], judge, lambda _: True)


def refusal(base: ModelFiles, cause: Unsupported) -> InputError:
    return InputError(
        f"ftpipe cannot write model.name={base.name} as GGUF: {cause}. Name llama.cpp's convert_hf_to_gguf.py in "
        "export.converter, or take gguf and ollama out of export.formats."
    )


def gguf_bytes(parameters: int, settings: ExportSettings) -> int:
    """The most that is on disk at once. No k-quant is larger than q8_0, unless its rows fit no block."""
    final = _DIRECT.get(settings.quantization, _DIRECT["q8_0"])
    # A merged model can be in fp32.
    on_the_way = 32 * bool(settings.converter) + 16 * (settings.quantization not in _DIRECT)
    ollamas_copy = final * ("ollama" in (settings.formats or []))
    return int(parameters * (final + max(on_the_way, ollamas_copy)) / 8) + _VOCABULARY_BYTES


def gguf_spec(settings: ExportSettings) -> dict[str, Any]:
    converter = _converter(settings)
    return {
        "ftpipe's way of writing GGUF": _VERSION,
        "export.quantization": settings.quantization,
        **({"export.converter": hashlib.sha256(converter.read_bytes()).hexdigest()} if converter else {}),
        # So that installing llama.cpp gets the file checked.
        "what its check lacks": None if shutil.which("llama-server") else "llama-server",
    }


def write_gguf(trained: ExportInputs, path: Path, reporter: Reporter) -> None:
    from ftpipe.exporters.gguf.programs import run_program, threads

    wanted = trained.settings.quantization
    with replacing(path.absolute()) as final, TemporaryDirectory(dir=final.parent) as scratch:
        if wanted in _DIRECT:
            _write(trained, final, wanted, Path(scratch), reporter)
            return
        whole = Path(scratch, "whole.gguf")
        _write(trained, whole, "bf16" if trained.precision == "bf16" else "f16", Path(scratch), reporter)
        command: list[str | Path] = ["llama-quantize", whole, final, wanted.upper(), str(threads())]
        run_program(command, "llama-quantize", "Update llama.cpp, or use export.quantization=q8_0.")


def gguf_logits(trained: ExportInputs, path: Path) -> "ndarray":
    """llama.cpp's log-probabilities, one row for each of the probe's positions."""
    if not shutil.which("llama-server"):
        raise NotRun("llama.cpp's llama-server is not on PATH")
    from ftpipe.exporters.gguf.llama_server import probe_logits

    return probe_logits(trained, path)


def _write(trained: ExportInputs, path: Path, number_format: str, scratch: Path, reporter: Reporter) -> None:
    if converter := _converter(trained.settings):
        from ftpipe.exporters.gguf.converter import convert

        convert(converter, trained, path, number_format, scratch, reporter)
        return
    from ftpipe.exporters.gguf.writing import write_directly

    try:
        write_directly(trained, path, number_format, reporter)
    except Unsupported as cause:
        raise refusal(trained.base, cause) from None


def _converter(settings: ExportSettings) -> Path | None:
    if settings.converter is None:
        return None
    path = Path(settings.converter).expanduser()
    if not path.is_file():
        raise InputError(
            f"export.converter={settings.converter} is not a file (looked from {Path.cwd()}). "
            "Name convert_hf_to_gguf.py in a checkout of llama.cpp."
        )
    return path.absolute()
