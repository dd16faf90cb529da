"""The export stage: writes each format, reloads it, and compares its logits with the trained model's."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.data.prompt_format import PromptFormat
from ftpipe.exporters.export_cache import CachedExports, Rejected
from ftpipe.exporters.format import USUAL_QUESTION, ExportInputs, format_named, unloadable_base, with_implied
from ftpipe.exporters.logit_check import Check, Reference, describe, is_final
from ftpipe.exporters.settings import default_format
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.inference.loader import ModelSpec
from ftpipe.pipeline.cache_store import CacheState, Entry, Task, Work
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.setting_declarations import with_values
from ftpipe.reports.model_card import Publisher
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.run import Run
from ftpipe.stages.run_identity import folder_for, train_task
from ftpipe.stages.tokenize import Tokenized
from ftpipe.training.checkpoints import WEIGHTS, read_state

_LOGITS, _EXACT_LOGITS = "logits.npy", "exact_logits.npy"


@dataclass(frozen=True)
class ProbedCheckpoint:
    """A checkpoint's adapter, with the reference logits that are used to verify exported models."""

    # Identifies the weights by content: training again after the cache was damaged need not round the same way.
    key: str
    step: int
    checkpoint: Path
    adapter_folder: Path | None
    # .npy files in fp32, with a row for each of the probe's positions, as the training backend computed them.
    base_logits: Path
    tuned_logits: Path

    @property
    def exact_logits(self) -> list[Path]:
        """Return the files of the tuned and base models' fp32 reference logits, or [] if either is missing."""
        files = [each.with_name(_EXACT_LOGITS) for each in (self.tuned_logits, self.base_logits)]
        return files if all(each.exists() for each in files) else []


def export(
    context: Context,
    prompt_format: PromptFormat,
    probed: ProbedCheckpoint,
    run: RunWriter,
    apart: RunWriter | None = None,
) -> tuple[Entry, str]:
    """Export a checkpoint in every requested format. Return one entry that stands for all, and a summary line."""
    # `apart` is a separate output folder, used instead of the run's own.
    started, folder = time.perf_counter(), apart or run
    delivery, entries = _Delivery(context, prompt_format, probed, run, folder), {}
    publisher = Publisher(context, probed.step, run, folder, delivery.trained)
    folder.forget_deleted_exports()
    for name in with_implied(context.config.export.formats):
        try:
            entries[name] = delivery.deliver(name)
        except Rejected as error:
            left = delivery.after_failure(name, error, done=entries)
            publisher.write_cards([*entries, *left])
            raise FtpipeError(f"{error} {_what_is_left(name, left, delivery.trained, folder)}") from error
        except Exception as error:
            delivery.after_failure(name, error, done=entries)
            raise
    publisher.write_cards([*delivery.recheck_adapter(done=entries), *entries])
    checks = ", ".join(f"{name} ({describe(entry.result)})" for name, entry in entries.items())
    summary = "; ".join([checks, *publisher.publish(entries)])
    # The stage counts as cached only if every format was.
    first_new = min(entries.values(), key=lambda entry: entry.status == "cached")
    key = digest_of([entry.key for entry in entries.values()])[:32]
    return replace(first_new, key=key, seconds=time.perf_counter() - started), summary


class _Delivery:
    """Builds each export in the cache, and copies it into the output folder."""

    def __init__(
        self, context: Context, prompt_format: PromptFormat, probed: ProbedCheckpoint, run: Run, folder: RunWriter
    ) -> None:
        self.trained = export_inputs(context, prompt_format, run, probed.checkpoint, probed.adapter_folder)
        self._cache = CachedExports(self.trained, probed.key, context.reporter)
        self._probed, self._folder = probed, folder
        self._adapter = default_format(has_adapter=True) if probed.adapter_folder else ""

    def deliver(self, name: str) -> Entry:
        """Write and check one export format, unless it is cached, and copy the result into the folder."""
        each, probed = format_named(name), self._probed

        def reference() -> Reference:
            tuned, base, *exact = map(np.load, [probed.tuned_logits, probed.base_logits, *probed.exact_logits])
            return Reference(tuned, base, self._folder.path, *exact)

        def copy(source: Path, check: Check) -> None:
            ordinary = self.trained.answers.ordinary_tokens
            details = each.details(self.trained, source) | ({"ordinary_tokens": ordinary} if ordinary else {})
            self._folder.publish_export(name, source, {"check": check, **details})

        # The adapter is copied even if its own check fails, so that the result of training is never lost.
        entry = self._cache.get_or_build(name, reference, on_rejected=copy if each.is_adapter else lambda *_: None)
        copy(entry.folder / each.path, entry.result)
        return entry

    def after_failure(self, failed: str, error: Exception, done: Collection[str]) -> list[str]:
        """Record a failed export, and fall back to exporting the adapter. Return the fallback formats saved."""
        if self._adapter and self._adapter not in (failed, *done):
            # The disk may be what failed.
            with suppress(OSError, FtpipeError):
                self.deliver(self._adapter)
        if isinstance(error, Rejected) and failed != self._adapter:
            self._folder.record_export(failed, {"path": None, "bytes": 0, "check": error.check})
        return [self._adapter] if self._adapter in self._folder.record["exports"] else []

    def recheck_adapter(self, done: Collection[str]) -> list[str]:
        """Retry verifying an adapter that an earlier failed export left behind, without raising if it fails."""
        # This command did not ask for the adapter, so a failed check must not fail the run.
        left = self._folder.record["exports"].get(self._adapter)
        if not left or self._adapter in done or is_final(left["check"]):
            return []
        with suppress(Rejected):
            self.deliver(self._adapter)
        return [self._adapter]


def peek_exports(context: Context, tokenized: Tokenized) -> tuple[CacheState, str]:
    """Return whether all requested exports are already cached and verified, and the reason if not."""
    training = train_task(context)
    if context.store.peek(training)[0] != "cached" or tokenized.entry.status != "cached":
        return "new", "an earlier stage runs first"
    prompt_format = tokenized.prompt_format
    checkpoint = context.store.folder_of(training) / context.store.recorded(training)["chosen"]
    key = _probe_task(LoadedModel(ModelSpec.of_run(context, prompt_format)).at(checkpoint)).key
    if "tokens" not in (run := Run(folder_for(context))).record:
        return "new", "the run's folder is written first"
    cache = CachedExports(export_inputs(context, prompt_format, run, checkpoint, None), key, context.reporter)
    missing = [name for name in with_implied(context.config.export.formats) if not cache.is_done(name)]
    return ("new", f"{' and '.join(missing)} not in the cache") if missing else ("cached", "")


def with_default_formats(context: Context) -> Context:
    """Add `merged` to the default exports if no other program can load the base as the adapter is trained on it."""
    config = context.config
    if "export.formats" in context.given or config.until != "export":
        return context
    quantization = config.method.quantization(context.model.config, context.device)
    if not (cause := unloadable_base(context.model, quantization, config.model.trust_remote_code)):
        return context
    context.reporter.info(f"The exports include merged, since transformers cannot load {cause}, as the adapter needs.")
    formats = [*(config.export.formats or []), default_format(has_adapter=False)]
    return replace(context, config=with_values(config, {"export.formats": formats}))


def export_inputs(
    context: Context, prompt_format: PromptFormat, run: Run, checkpoint: Path, adapter: Path | None
) -> ExportInputs:
    config, questions = context.config, [each["question"] for each in run.record.get("known_answers", [])]
    return ExportInputs(
        base=context.model,
        prompt_format=prompt_format,
        precision=context.device.precision,
        weights_file=checkpoint / WEIGHTS,
        adapter_folder=adapter,
        settings=config.export,
        four_bit_format=context.four_bit_format,
        quantization=config.method.quantization(context.model.config, context.device),
        labels=run.held_labels,
        most_new_tokens=run.most_new_tokens,
        question=next(filter(None, questions), USUAL_QUESTION),
        project=run.started_in,
    )


def _what_is_left(failed: str, delivered: list[str], trained: ExportInputs, folder: RunWriter) -> str:
    """Return the message for a failed export check: which results the folder still holds, and what to try."""
    each, parts = format_named(failed), ["Training need not be repeated."]
    parts += [f"The {name} is in {folder.path / format_named(name).path}." for name in delivered]
    if failed not in delivered and (folder.path / each.path).exists():
        parts.append(f"{folder.path / each.path} is from an earlier export.")
    return " ".join(filter(None, [*parts, each.failure_advice(trained)]))


def base_logits(model: LoadedModel) -> Path:
    """Return the file of the base model's reference logits, which are used to verify exports."""
    return _probe(model.at(None)).folder / _LOGITS


def probe_checkpoint(model: LoadedModel) -> ProbedCheckpoint:
    """Save a checkpoint's adapter, and compute the base and tuned reference logits for verifying exports."""
    assert model.checkpoint
    base = base_logits(model)
    entry, step = _probe(model), read_state(model.checkpoint).step
    adapter = entry.folder / "adapter" if model.spec.method.has_adapter else None
    return ProbedCheckpoint(entry.key, step, model.checkpoint, adapter, base, entry.folder / _LOGITS)


def _probe_task(model: LoadedModel) -> Task:
    return model.task("snapshot", {}, {"the probe": digest_of(model.spec.prompt_format.to_json()["probe"])})


def _probe(model: LoadedModel) -> Entry:
    """Compute and cache the model's logits on a few sample rows, along with its adapter if it has one."""

    def build(work: Work) -> dict[str, Any]:
        spec, backend = model.spec, model.backend
        rows = spec.prompt_format.probe
        logits = [backend.logits(row.ids, row.positions, row.first_position, row.spans) for row in rows]
        np.save(work.folder / _LOGITS, np.concatenate(logits))
        if spec.method.has_adapter and spec.device.precision != "fp32":
            found = [backend.exact_logits(row.ids, row.positions, row.first_position, row.spans) for row in rows]
            if len(exact := [each for each in found if each is not None]) == len(found):
                np.save(work.folder / _EXACT_LOGITS, np.concatenate(exact))
        if model.checkpoint and spec.method.has_adapter:
            backend.save_adapter(work.folder / "adapter")
        return {}

    return model.spec.store.get_or_build(_probe_task(model), build)
