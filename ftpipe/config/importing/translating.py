"""Telling whose config a file is, and translating it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftpipe.config.importing import axolotl, llama_factory, llama_factory_v1, trl
from ftpipe.config.importing.files import read_config
from ftpipe.config.importing.ledger import Entry, Keys, Ledger, Verdict
from ftpipe.pipeline.errors import InputError

TRAINERS: dict[str, Callable[[Keys, int | None], None]] = {
    "Axolotl": axolotl.translate,
    "LLaMA-Factory": llama_factory.translate,
    "LLaMA-Factory v1": llama_factory_v1.translate,
    "TRL": trl.translate,
}
_OF_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "dataset", "cutoff_len", "lora_target", "infer_backend"}


def translate(path: Path, devices: int | None) -> Ledger:
    tree, repeated = read_config(path)
    ledger = Ledger(path, _trainer(tree, path))
    ledger.entries += [
        Entry(Verdict.DIFFERS, (key,), {}, "It is set twice. The last value counts.") for key in repeated
    ]
    TRAINERS[ledger.trainer](Keys(tree, ledger), devices)
    return ledger


def _trainer(tree: dict[str, Any], path: Path) -> str:
    if "base_model" in tree:
        return "Axolotl"
    if "model_name_or_path" in tree:
        return "LLaMA-Factory" if tree.keys() & _OF_LLAMA_FACTORY else "TRL"
    if isinstance(tree.get("model"), str) and tree.keys() & {"train_dataset", "model_class", "peft_config"}:
        return "LLaMA-Factory v1"
    if "compute_environment" in tree or "distributed_type" in tree or "zero_optimization" in tree:
        advice = "It sets up Accelerate or DeepSpeed, which engine= does here. Import the training config itself."
    else:
        advice = "Axolotl's configs have base_model, and LLaMA-Factory's and TRL's have model_name_or_path."
    raise InputError(f"{path} is no training config that ftpipe can import. {advice}")
