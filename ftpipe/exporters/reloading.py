"""The probe's logits from an adapter or a merged model on disk."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ftpipe.exporters.checking import Logits, NotRun
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.pipeline.files import read_json
from ftpipe.pipeline.reporting import Reporter


def missing_for_adapter_check() -> list[str]:
    return [package for package in ("torch", "peft") if find_spec(package) is None]


def adapter_logits(trained: ExportInputs, folder: Path, reporter: Reporter) -> Logits:
    """Loaded by peft, onto the base as training held it."""
    if missing := missing_for_adapter_check():
        raise NotRun(f"it needs {' and '.join(missing)}")
    import torch
    from peft import PeftModel

    from ftpipe.exporters.weights.as_trained import AsTrained
    from ftpipe.exporters.weights.base_weights import BaseWeights
    from ftpipe.exporters.weights.streamed import Streamed

    base = BaseWeights(trained.base, trained.trust_remote_code, trained.chat_token_ids, torch.float32, reporter)
    if base.is_cut_to_text:
        raise NotRun("peft cannot load this MLX base")
    streamed = Streamed(base, AsTrained(base, trained))
    try:
        with torch.random.fork_rng(devices=[]):
            PeftModel.from_pretrained(streamed.model, folder, torch_device="cpu")
    except Exception as error:
        raise FtpipeError(f"peft cannot load it: {first_line(error)}") from error
    return streamed.logits(trained.probe)


def merged_logits(trained: ExportInputs, folder: Path, reporter: Reporter) -> Logits:
    import torch

    from ftpipe.exporters.weights.base_weights import BaseWeights
    from ftpipe.exporters.weights.streamed import Streamed

    config = read_json(folder / "config.json") or {}
    files = replace(trained.base, name=folder.name, commit=None, folder=folder, config=config, result=None)
    try:
        merged = BaseWeights(files, trained.trust_remote_code, [], torch.float32, reporter)
    except FtpipeError as error:
        raise FtpipeError("its weights and its config.json do not make a model") from error
    if merged.was_untied:
        raise FtpipeError("its config.json ties weights that differ")
    return Streamed(merged).logits(trained.probe)
