"""The `gguf` format: refuses unsupported models early, and writes and quantizes the file."""

import hashlib
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ftpipe.data.tokenizer import load_tokenizer
from ftpipe.exporters.format import ExportInputs, ExportRequest, Format
from ftpipe.exporters.gguf.check import probe_logits
from ftpipe.exporters.gguf.families import Unsupported, architecture_of, family_of
from ftpipe.exporters.gguf.tokenization import ServedPrompt, rules_of, served_prompt_of
from ftpipe.exporters.logit_check import PRECISION_LIMITS, Check, Reference
from ftpipe.exporters.merged import write_merged
from ftpipe.exporters.settings import ExportSettings
from ftpipe.exporters.subprocesses import run_program, threads
from ftpipe.exporters.transformers_4_compat import TOKENIZER_CONFIG
from ftpipe.models.files import ModelFiles
from ftpipe.models.loading import load_config
from ftpipe.pipeline.atomic_files import clone, read_json, replacing, user_path, write_json
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.progress import Reporter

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


class GgufFormat(Format):
    path, card_path = "model.gguf", "model.gguf.md"
    library, hub_priority = "gguf", 1

    def preflight(self, base: ModelFiles, settings: ExportSettings, trust_remote_code: bool) -> None:
        if settings.quantization not in _DIRECT and not shutil.which("llama-quantize"):
            raise InputError(
                f"export.quantization={settings.quantization} needs llama-quantize, which is not on PATH. "
                "Install llama.cpp, or use q8_0, f16 or bf16."
            )
        if _converter(settings):
            return
        if not find_spec("gguf"):
            raise InputError("A GGUF export needs the gguf package. Install it with: pip install 'ftpipe[gguf]'")
        question = ["fits GGUF", _VERSION, base.config, base.tokenizer_digest]
        _check_once(base, question, lambda: _check_model(base, trust_remote_code))

    def preflight_template(self, request: ExportRequest) -> None:
        check_served_prompt(request, "llama.cpp", lambda served: None)

    def size(self, parameters: int, settings: ExportSettings, precision: str) -> int:
        # No k-quant is larger than q8_0, unless its rows fit no block.
        final = _DIRECT.get(settings.quantization, _DIRECT["q8_0"])
        # A merged model can be in fp32.
        on_the_way = (32 if settings.converter else 0) + (0 if settings.quantization in _DIRECT else 16)
        return int(parameters * (final + on_the_way) / 8) + _VOCABULARY_BYTES

    def spec(self, trained: ExportInputs) -> dict[str, Any]:
        converter = _converter(trained.settings)
        return {
            "ftpipe's way of writing GGUF": _VERSION,
            "export.quantization": trained.settings.quantization,
            **({"export.converter": hashlib.sha256(converter.read_bytes()).hexdigest()} if converter else {}),
            # So that installing llama.cpp gets the file checked.
            "what its check lacks": None if shutil.which("llama-server") else "llama-server",
        }

    def write(self, trained: ExportInputs, path: Path, reporter: Reporter) -> None:
        wanted = trained.settings.quantization
        with replacing(path.absolute()) as final, TemporaryDirectory(dir=final.parent) as scratch:
            if wanted in _DIRECT:
                _write(trained, final, wanted, Path(scratch), reporter)
                return
            whole = Path(scratch, "whole.gguf")
            _write(trained, whole, "bf16" if trained.precision == "bf16" else "f16", Path(scratch), reporter)
            command: list[str | Path] = ["llama-quantize", whole, final, wanted.upper(), str(threads())]
            run_program(command, "llama-quantize", "Update llama.cpp, or use export.quantization=q8_0.")

    def check(self, trained: ExportInputs, path: Path, reference: Reference, reporter: Reporter) -> Check:
        limit = PRECISION_LIMITS[trained.precision] + KL_LIMITS[trained.settings.quantization]
        return reference.compare(lambda: probe_logits(trained, path), limit)

    def usage(self, trained: ExportInputs, path: Path) -> str:
        held = ["--grammar", trained.answers.grammar] if trained.answers.grammar else []
        command = shlex.join(["llama-server", "--model", self.path, "--jinja", "--temp", "0", *held])
        # Without a key, any web page can read what llama-server answers.
        usage = f"For an OpenAI-compatible server, with a key of your choice:\n\n    {command} --api-key KEY\n"
        return (
            usage if trained.prompt_format.is_chat else f"{usage}\nIt was trained on raw text: use `/v1/completions`.\n"
        )

    def failure_advice(self, trained: ExportInputs) -> str:
        return "A finer export.quantization may pass."


def check_served_prompt(request: ExportRequest, program: str, check: Callable[[ServedPrompt], object]) -> None:
    """Refuse a chat template if `program` (llama.cpp or Ollama) cannot reproduce training's prompts with it."""
    family = family_of(request.base.config)
    question = [program, request.prompt_inputs(), bool(request.settings.converter), family and family.name]
    _check_once(request.base, question, lambda: check(served_prompt_of(request)))


def _check_model(base: ModelFiles, trust_remote_code: bool) -> None:
    import gguf

    family = architecture_of(load_config(base.name, base.folder, trust_remote_code)).family.name
    if family not in gguf.MODEL_ARCH_NAMES.values():
        raise InputError(f"The installed gguf package is too old for {family}. Update it with: pip install -U gguf")
    rules_of(load_tokenizer(base, trust_remote_code))


def _check_once(base: ModelFiles, question: list[Any], check: Callable[[], object]) -> None:
    """Run `check` unless the cache records that it has already passed."""
    # Skipping the check saves a fully cached run from importing transformers.
    if base.store.get(question) is None:
        with _explaining_unsupported(base):
            check()
        base.store.put(question, {})


@contextmanager
def _explaining_unsupported(base: ModelFiles) -> Iterator[None]:
    try:
        yield
    except Unsupported as cause:
        raise InputError(
            f"ftpipe cannot write model.name={base.name} as GGUF: {cause}. Name llama.cpp's convert_hf_to_gguf.py in "
            "export.converter, or take gguf and ollama out of export.formats."
        ) from None


def _write(trained: ExportInputs, path: Path, number_format: str, scratch: Path, reporter: Reporter) -> None:
    if converter := _converter(trained.settings):
        _convert(converter, trained, path, number_format, scratch, reporter)
        return
    from ftpipe.exporters.gguf.writer import write_directly

    with _explaining_unsupported(trained.base):
        write_directly(trained, path, number_format, reporter)


def _converter(settings: ExportSettings) -> Path | None:
    if settings.converter is None:
        return None
    path = user_path(settings.converter)
    if not path.is_file():
        raise InputError(
            f"export.converter={settings.converter} is not a file (looked from {Path.cwd()}). "
            "Name convert_hf_to_gguf.py in a checkout of llama.cpp."
        )
    return path.absolute()


def _convert(
    converter: Path, trained: ExportInputs, path: Path, number_format: str, scratch: Path, reporter: Reporter
) -> None:
    """Merge the model into `scratch`, and run llama.cpp's convert_hf_to_gguf.py on it."""
    merged = scratch / "merged"
    write_merged(trained, merged, reporter)
    # Saving a tokenizer leaves out this file and the two keys below, which the converter reads.
    for pieces in trained.base.folder.glob("tokenizer.model"):
        clone(pieces, merged / pieces.name)
    served, config = served_prompt_of(trained), merged / TOKENIZER_CONFIG
    added = {number: token.__getstate__() for number, token in served.tokenizer.added_tokens_decoder.items()}
    write_json(config, {**(read_json(config) or {}), "add_bos_token": served.adds_bos, "added_tokens_decoder": added})
    python = [sys.executable] if converter.suffix == ".py" else []
    run_program(
        [*python, converter, merged, "--outfile", path, "--outtype", number_format],
        f"export.converter={converter}",
        "Check that its llama.cpp knows this model's family, and that its Python packages are installed.",
    )
    if not path.is_file():
        raise FtpipeError(f"export.converter={converter} wrote no file. Name llama.cpp's convert_hf_to_gguf.py.")
