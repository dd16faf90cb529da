"""The `merged` format: a plain transformers model with the trained weights, written one tensor at a time."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ftpipe.exporters.format import MODEL_CARD, ExportInputs, ExportRecord, Format
from ftpipe.exporters.logit_check import PRECISION_LIMITS, Check, Logits, Reference
from ftpipe.exporters.servers.answer_check import check_tokenizer
from ftpipe.exporters.settings import ExportSettings
from ftpipe.exporters.transformers_4_compat import portable_config, write_served_tokenizer
from ftpipe.exporters.usage import DTYPE_NAMES, merged_usage
from ftpipe.models.files import weight_files
from ftpipe.models.image_processor import ProcessorFiles
from ftpipe.models.quantization import FourBitFormat
from ftpipe.pipeline.atomic_files import clone, read_json, write_json
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.progress import Reporter
from ftpipe.training.checkpoints import digest_of_parts

_PRECISIONS = {dtype: precision for precision, dtype in DTYPE_NAMES.items()}


class MergedFormat(Format):
    path, card_path = "merged", f"merged/{MODEL_CARD}"
    library, hub_priority = "transformers", 3
    takes_images = True

    def size(self, parameters: int, settings: ExportSettings, precision: str) -> int:
        return parameters * (4 if (settings.precision or precision) == "fp32" else 2)

    def is_present(self, path: Path, settings: ExportSettings, precision: str) -> bool:
        return stored_precision(path) == (settings.precision or precision)

    def spec(self, trained: ExportInputs) -> dict[str, Any]:
        spec = {"export.precision": trained.settings.precision} if trained.settings.precision else {}
        # A run without images has saved no processor, so the export gets the base's.
        processor = ProcessorFiles.of(trained.base, None, trained.trust_remote_code)
        return spec | ({"the image processor": processor.digest} if processor else {})

    def write(self, trained: ExportInputs, path: Path, reporter: Reporter) -> None:
        write_merged(trained, path, reporter, trained.settings.precision)

    def check(self, trained: ExportInputs, path: Path, reference: Reference, reporter: Reporter) -> Check:
        def reload() -> Logits:
            check_tokenizer(trained, path)
            return merged_logits(trained, path, reporter)

        # The reference logits carry the run's rounding, even if the export's precision is finer.
        limit = max(PRECISION_LIMITS[trained.precision], PRECISION_LIMITS[_stored_as(trained)])
        return reference.compare(reload, limit)

    def usage(self, trained: ExportInputs, path: Path) -> str:
        return merged_usage(trained)

    def details(self, trained: ExportInputs, path: Path) -> ExportRecord:
        """Return digests of the merged files and of their checkpoint, so that later runs can verify the model."""
        digests, stored_as = trained.base.store.digests, _stored_as(trained)
        weights = digest_of_parts(trained.weights_file.parent) or digests.of(trained.weights_file)
        source = merged_source(weights, trained.four_bit_format, trained.precision, stored_as)
        files = {file.name: digests.of(file) for file in [path / "config.json", *weight_files(path)]}
        return {"precision": stored_as, "source": source, "files": files}

    def failure_advice(self, trained: ExportInputs) -> str:
        return "" if _stored_as(trained) == "fp32" else "A finer export.precision may pass."


def _stored_as(trained: ExportInputs) -> str:
    return trained.settings.precision or trained.precision


def merged_source(weights_digest: str, four_bit_format: FourBitFormat | None, precision: str, stored_as: str) -> str:
    """Return a digest that identifies a merged model by its trained weights and their precision."""
    # This digest is in later runs' cache keys. Omitting `stored_as` in the usual case keeps those keys stable.
    other_format = [] if stored_as == precision else [stored_as]
    return digest_of([weights_digest, precision, four_bit_format == "mlx", *other_format])


def merged_logits(trained: ExportInputs, folder: Path, reporter: Reporter) -> Logits:
    import torch

    from ftpipe.weights.base_weights import BaseWeights
    from ftpipe.weights.streamed_model import StreamedModel

    config = read_json(folder / "config.json") or {}
    files = replace(trained.base, name=folder.name, commit=None, folder=folder, config=config, result=None)
    try:
        merged = BaseWeights.of(files, trained.trust_remote_code, [], torch.float32, reporter)
    except FtpipeError as error:
        raise FtpipeError("its weights and its config.json do not make a model") from error
    if merged.was_untied:
        raise FtpipeError("its config.json ties weights that differ")
    return StreamedModel(merged).logits(trained.prompt_format.probe, trained.processor_in(folder))


def write_merged(trained: ExportInputs, folder: Path, reporter: Reporter, precision: str | None = None) -> None:
    """Write the merged model to `folder`, in `precision` or else in the precision of training."""
    from ftpipe.exporters.merged_tensors import MergedTensors, merged_config, write_shards

    tensors = MergedTensors(trained, reporter, precision)
    write_shards(tensors, folder)
    write_json(folder / "config.json", portable_config(merged_config(trained, tensors)))
    write_json(folder / "generation_config.json", trained.generation_config())
    companions = {"*processor_config.json": not tensors.base.is_cut_to_text, "*.py": trained.trust_remote_code}
    for pattern in (pattern for pattern, is_needed in companions.items() if is_needed):
        for path in trained.base.folder.glob(pattern):
            clone(path, folder / path.name)
    write_served_tokenizer(trained, folder)


def stored_precision(folder: Path) -> str | None:
    """Return the precision of the merged model in this folder, or None if the folder has no such model."""
    return _PRECISIONS.get(str((read_json(folder / "config.json") or {}).get("dtype")))
