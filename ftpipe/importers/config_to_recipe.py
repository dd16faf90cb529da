"""Turning another trainer's config file into a checked recipe, with a report on each of its keys."""

import tempfile
from pathlib import Path
from typing import Any

from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.config.other_trainer_names import names_in
from ftpipe.config.schema import SETTINGS
from ftpipe.importers import axolotl, llama_factory, llama_factory_v1, trl
from ftpipe.importers.key_report import MISSING, Keys, KeyVerdict, Ledger, Verdict, brief, read_config
from ftpipe.pipeline.errors import Faults, InputError
from ftpipe.pipeline.setting_declarations import nested, shown
from ftpipe.pipeline.unused_settings import SELECTORS
from ftpipe.reports.console import printable
from ftpipe.runs.shared_recipe import recipe_text

# Each trainer's translation, and its names for ftpipe's settings.
_TRAINERS = {
    "Axolotl": (axolotl.translate, names_in("axolotl")),
    "LLaMA-Factory": (llama_factory.translate, names_in("llama_factory")),
    "LLaMA-Factory v1": (llama_factory_v1.translate, llama_factory_v1.NAMES),
    "TRL": (trl.translate, names_in("trl")),
}
_OF_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "dataset", "cutoff_len", "lora_target", "infer_backend"}


def import_config(path: Path, devices: int | None = None) -> Ledger:
    """Translate another trainer's config file. `devices` is the number of devices that it was written for."""
    tree, repeated = read_config(path)
    trainer = _trainer(tree, path)
    translate, names = _TRAINERS[trainer]
    ledger = Ledger(path, trainer, names)
    for key in repeated:
        ledger.entries.append(KeyVerdict(Verdict.DIFFERS, (key,), {}, "It is set twice. The last value counts."))
    translate(Keys(tree, ledger), devices)
    ledger.entries += [KeyVerdict(Verdict.CANNOT, (), {}, fault) for fault in _faults(ledger.settings)]
    return ledger


def report_lines(ledger: Ledger, verdict: Verdict) -> list[str]:
    """Return the import report's lines for the config keys with one outcome, such as translated or unsupported."""
    grouped: dict[tuple[str, str], list[str]] = {}
    for entry in ledger.under(verdict):
        # A later entry may have changed a setting again.
        kept = {key: value for key, value in entry.settings.items() if ledger.settings.get(key) == value}
        settings = " ".join(f"{key}={_shown(value)}" for key, value in kept.items())
        if settings or entry.reason:
            grouped.setdefault((settings, entry.reason), []).extend(entry.keys)
    return [_line(keys, settings, reason, verdict) for (settings, reason), keys in grouped.items()]


def recipe_of(ledger: Ledger) -> str:
    """Return the recipe's YAML, with its differences from the original config as opening comments."""
    comments = [printable(f"Imported from {ledger.config.name}, a config for {ledger.trainer}.")]
    for verdict in (Verdict.CANNOT, Verdict.DIFFERS):
        if lines := report_lines(ledger, verdict):
            comments += [f"{verdict.value}:", *(f"  {line}" for line in lines)]
    # YAML ends a comment at more characters than the line feed, and refuses some others.
    plain = ("".join(each if each.isprintable() else " " for each in comment) for comment in comments)
    return "".join(f"# {comment}\n" for comment in plain) + _text(ledger.settings)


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


def _faults(settings: dict[str, Any]) -> list[str]:
    """Validate the imported settings as a recipe and return the errors, ignoring `???` placeholders."""
    faults = Faults()
    with tempfile.TemporaryDirectory() as folder, faults.noting():
        file = Path(folder, "imported.yaml")
        file.write_text(_text({key: value for key, value in settings.items() if value != MISSING}), encoding="utf-8")
        compose(HydraApp(), [f"+recipe={file}"])
    return [fault.replace(f" (in recipe {file.resolve()})", "") for fault in faults.found]


def _text(settings: dict[str, Any]) -> str:
    selectors = {key.partition(".")[0]: key for key in SELECTORS}
    named = {selectors.get(key, key): value for key, value in settings.items()}
    return recipe_text(nested({key: named[key] for key in SETTINGS if key in named}))


def _shown(value: Any) -> str:
    return shown(value) if isinstance(value, str | list) and len(str(value)) < 400 else brief(value)


def _listed(keys: list[str]) -> str:
    """Join dotted keys into one string, abbreviating a.b and a.c as `a.{b, c}`."""
    within: dict[str, list[str]] = {}
    for key in dict.fromkeys(keys):
        mapping, dot, name = key.rpartition(".")
        within.setdefault(mapping + dot, []).append(name)
    return ", ".join(
        f"{mapping}{{{', '.join(names)}}}" if mapping and names[1:] else mapping + ", ".join(names)
        for mapping, names in within.items()
    )


def _line(keys: list[str], settings: str, reason: str, verdict: Verdict) -> str:
    lead = _listed(keys) or ("the trainer's default" if settings and verdict is Verdict.TRANSLATED else "")
    head = f"{lead} → {settings}" if lead and settings else lead or settings
    return printable(f"{head}: {reason}" if head and reason else head or reason).replace("\n", "\\n")
