"""Having llama.cpp's own converter write the file, from a merged model."""

import sys
from pathlib import Path

from ftpipe.exporters.gguf.programs import run_program
from ftpipe.exporters.gguf.prompting import prompting_of
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.merged import write_merged
from ftpipe.exporters.portable_tokenizer import TOKENIZER_CONFIG
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.files import clone, read_json, write_json
from ftpipe.pipeline.reporting import Reporter


def convert(
    converter: Path, trained: ExportInputs, path: Path, number_format: str, scratch: Path, reporter: Reporter
) -> None:
    merged = scratch / "merged"
    write_merged(trained, merged, reporter)
    # Saving a tokenizer leaves out this file and the two keys below, which the converter reads.
    for pieces in trained.base.folder.glob("tokenizer.model"):
        clone(pieces, merged / pieces.name)
    prompting, config = prompting_of(trained), merged / TOKENIZER_CONFIG
    added = {number: token.__getstate__() for number, token in prompting.tokenizer.added_tokens_decoder.items()}
    write_json(
        config, {**(read_json(config) or {}), "add_bos_token": prompting.adds_bos, "added_tokens_decoder": added}
    )
    python = [sys.executable] if converter.suffix == ".py" else []
    run_program(
        [*python, converter, merged, "--outfile", path, "--outtype", number_format],
        f"export.converter={converter}",
        "Check that its llama.cpp knows this model's family, and that its Python packages are installed.",
    )
    if not path.is_file():
        raise FtpipeError(f"export.converter={converter} wrote no file. Name llama.cpp's convert_hf_to_gguf.py.")
