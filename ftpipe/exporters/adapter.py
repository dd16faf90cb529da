"""A PEFT adapter with its tokenizer. Needs no model and no torch."""

from pathlib import Path

from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.portable_tokenizer import write_tokenizer
from ftpipe.pipeline.files import clone, files_under, read_json, write_json
from ftpipe.reports.model_card import CARD


def write_adapter(trained: ExportInputs, folder: Path) -> None:
    assert trained.adapter_folder is not None
    for path in files_under(trained.adapter_folder):
        clone(path, folder / path.relative_to(trained.adapter_folder))
    write_tokenizer(trained.tokenizer_folder, folder)
    # peft's is an empty form.
    (folder / CARD).unlink(missing_ok=True)
    config = read_json(folder / "adapter_config.json") or {}
    base = {"base_model_name_or_path": trained.base.place, "revision": trained.base.commit}
    # peft writes this set in an order that differs from process to process.
    write_json(folder / "adapter_config.json", {**config, **base, "target_modules": sorted(config["target_modules"])})
    write_json(folder / "generation_config.json", trained.generation_config())
