"""Export: write each format, reload it and compare it with the trained model."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ftpipe.exporters.cached import CachedExports, Rejected
from ftpipe.exporters.checking import Check, Reference, describe, is_final
from ftpipe.exporters.format import format_named, with_implied
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.table import default_format
from ftpipe.inference.probe_logits import ProbedCheckpoint, probe_task
from ftpipe.inference.session import Session
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.store import Entry
from ftpipe.reports.publishing import Publisher
from ftpipe.runs.context import Context
from ftpipe.runs.folder import RunFolder
from ftpipe.training.checkpoints import WEIGHTS
from ftpipe.training.token_info import TokenInfo


@dataclass(frozen=True)
class Exported:
    entry: Entry
    summary: str


def export(
    context: Context, tokens: TokenInfo, probed: ProbedCheckpoint, folder: RunFolder, run: RunFolder
) -> Exported:
    """Export a checkpoint of `run` into `folder`, which is usually the run's own."""
    started, trained = time.perf_counter(), _inputs(context, tokens, probed.checkpoint, probed.adapter_folder)
    cache = CachedExports(trained, probed.key, context.reporter)
    publisher = Publisher(context, probed.step, run, folder)
    # An adapter may be the only copy of what was learned, so it is delivered whatever else fails, even its check.
    adapter = default_format(has_adapter=True) if probed.adapter_folder else None
    entries: dict[str, Entry] = {}

    def reference() -> Reference:
        return Reference(np.load(probed.tuned_logits), np.load(probed.base_logits), folder.path)

    def deliver(name: str) -> Entry:
        each = format_named(name)

        def copy(source: Path, check: Check) -> None:
            folder.publish_export(name, source, {"check": check, **each.details(trained, source)})

        entry = cache.get_or_build(name, reference, on_rejected=copy if name == adapter else lambda *_: None)
        copy(entry.folder / each.path, entry.result)
        return entry

    folder.forget_deleted_exports()
    try:
        for name in with_implied(trained.settings.formats):
            entries[name] = deliver(name)
    except Exception as error:
        if adapter and adapter not in entries and name != adapter:
            # The disk may be what failed.
            with suppress(OSError, FtpipeError):
                deliver(adapter)
        if not isinstance(error, Rejected):
            raise
        if name != adapter:
            folder.record_export(name, {"path": None, "bytes": 0, "check": error.check})
        delivered = [adapter] if adapter in folder.record["exports"] else []
        publisher.write_cards([*entries, *delivered])
        raise FtpipeError(f"{error} {_what_is_left(name, delivered, trained, folder)}") from error
    left = folder.record["exports"].get(adapter or "")
    if adapter and left and adapter not in entries and not is_final(left["check"]):
        # A failed export left it. It was not asked for, so it cannot fail this run.
        with suppress(Rejected):
            deliver(adapter)
        publisher.write_cards([adapter])
    publisher.write_cards(entries)
    checks = ", ".join(f"{name} ({describe(entry.result)})" for name, entry in entries.items())
    summary = "; ".join([checks, *publisher.publish(entries)])
    newest = min(entries.values(), key=lambda entry: entry.status == "cached")
    key = digest_of([entry.key for entry in entries.values()])[:32]
    return Exported(replace(newest, key=key, seconds=time.perf_counter() - started), summary)


def formats_to_write(context: Context, tokens: TokenInfo, checkpoint: Path) -> list[str]:
    """List the formats that the cache does not hold, or holds unchecked for lack of memory."""
    key = probe_task(Session(context, tokens), checkpoint).key
    cache = CachedExports(_inputs(context, tokens, checkpoint, None), key, context.reporter)
    return [name for name in with_implied(context.config.export.formats) if not cache.is_done(name)]


def _inputs(context: Context, tokens: TokenInfo, checkpoint: Path, adapter: Path | None) -> ExportInputs:
    config = context.config
    return ExportInputs(
        base=context.model,
        trust_remote_code=config.model.trust_remote_code,
        precision=context.device.precision,
        weights_file=checkpoint / WEIGHTS,
        adapter_folder=adapter,
        tokenizer_folder=tokens.tokenizer_folder,
        stop_token_ids=tokens.stop_token_ids,
        chat_token_ids=tokens.chat_token_ids,
        probe=tokens.probe,
        system=tokens.system,
        is_chat=tokens.is_chat,
        template_date=config.data.template_date,
        settings=config.export,
        four_bit_format=context.four_bit_format,
        double_quant=config.method.double_quant,
    )


def _what_is_left(failed: str, delivered: list[str], trained: ExportInputs, folder: RunFolder) -> str:
    each, parts = format_named(failed), ["Training need not be repeated."]
    parts += [f"The {name} is in {folder.path / format_named(name).path}." for name in delivered]
    if failed not in delivered and (folder.path / each.path).exists():
        parts.append(f"{folder.path / each.path} is from an earlier export.")
    return " ".join(filter(None, [*parts, each.failure_advice(trained)]))
