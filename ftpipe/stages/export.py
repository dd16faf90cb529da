"""Export: writes each format, reloads it and compares it. Formats are cached one by one, with their checks."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.exporters.checking import FAILED, Check, is_final
from ftpipe.exporters.formats import check_format, spec_of_format, write_format
from ftpipe.exporters.inputs import ExportInputs
from ftpipe.exporters.settings import MODEL_FILE, PATHS
from ftpipe.exporters.vllm import vllm_obstacles
from ftpipe.hardware.selection import Device
from ftpipe.inference.probe_logits import ProbedCheckpoint, probe_task
from ftpipe.inference.session import Session
from ftpipe.models.files import weight_files
from ftpipe.models.quantized import quantization_of
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.files import files_under
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.store import Entry, Store, Work
from ftpipe.reports.publishing import card_maker, publish, write_cards
from ftpipe.runs.chaining import merged_source
from ftpipe.runs.context import Context
from ftpipe.runs.folder import RunFolder
from ftpipe.runs.saved import SavedRun
from ftpipe.training.checkpoints import WEIGHTS
from ftpipe.training.token_info import TokenInfo

VERSION = 4


@dataclass(frozen=True)
class Exported:
    entry: Entry
    summary: str


class _Rejected(FtpipeError):
    def __init__(self, name: str, check: Check) -> None:
        super().__init__(f"The {name} export failed its check: {check['reason'].rstrip('.')}.")
        self.name, self.check = name, check


def export(
    context: Context,
    device: Device,
    tokens: TokenInfo,
    probed: ProbedCheckpoint,
    folder: RunFolder,
    run: RunFolder | None = None,
) -> Exported:
    """`run` is the run's own folder, where the exports go to another."""
    run = run or folder
    card_of = card_maker(context, probed.step, SavedRun(run.path, run.record), folder)
    started, trained = (
        time.perf_counter(),
        _trained(context, device, tokens, probed.checkpoint, probed.adapter_folder),
    )
    earlier = folder.record.get("exports", {})
    folder.update(exports={name: each for name, each in earlier.items() if (folder.path / PATHS[name]).exists()})
    entries: dict[str, Entry] = {}
    try:
        for name in trained.settings.wanted:
            entries[name] = _deliver(context, trained, probed, folder, name)
            if entries[name].result["status"] == FAILED:
                raise _Rejected(name, entries[name].result)
            if name == "merged":
                _identify_merged(context, device, probed, folder, entries[name])
    except Exception as error:
        if probed.adapter_folder and "adapter" not in entries:
            # The disk may be what failed.
            with suppress(OSError, FtpipeError):
                entries["adapter"] = _deliver(context, trained, probed, folder, "adapter")
        if not isinstance(error, _Rejected):
            raise
        if error.name not in entries:
            _record(folder, error.name, None, 0, error.check)
        write_cards(card_of, folder, entries)
        raise FtpipeError(f"{error} {_what_is_left(error.name, trained, entries, folder)}") from error
    left = folder.record["exports"].get("adapter")
    if left and probed.adapter_folder and "adapter" not in entries and not is_final(left["check"]):
        # A failed export left it. It was not asked for, so it cannot fail this run.
        write_cards(card_of, folder, {"adapter": _deliver(context, trained, probed, folder, "adapter")})
    write_cards(card_of, folder, entries)
    told = [f"{name} ({_told(entry.result)})" for name, entry in entries.items()]
    summary = "; ".join([", ".join(told), *publish(context, card_of, folder, entries)])
    telling = min(entries.values(), key=lambda entry: entry.status == "cached")
    key = digest_of([entry.key for entry in entries.values()])[:32]
    return Exported(replace(telling, key=key, seconds=time.perf_counter() - started), summary)


def formats_to_write(context: Context, device: Device, tokens: TokenInfo, checkpoint: Path) -> list[str]:
    """List the formats that the cache does not hold, or holds unchecked for lack of memory."""
    key = probe_task(Session(context, device, tokens), checkpoint).key
    trained = _trained(context, device, tokens, checkpoint, None)
    tasks = {name: _task(context, trained, key, name) for name in trained.settings.wanted}
    return [name for name, task in tasks.items() if not _is_done(context.store, task)]


def _is_done(store: Store, task: Task) -> bool:
    return store.peek(task)[0] == "cached" and _final_check(store, task, store.result_of(task)[1]) is not None


def _final_check(store: Store, task: Task, first: Check) -> Check | None:
    """Return the check that was made along with a cached export or, if that lacked memory, a later one."""
    return first if is_final(first) else store.get(_later_check(task))


def _later_check(task: Task) -> list[str]:
    return ["the check of an export", task.key]


def _task(context: Context, trained: ExportInputs, probed_key: str, name: str) -> Task:
    inputs = {
        "the trained weights": probed_key,
        "the generation settings": trained.generation_config(),
        "the tokenizer": digest_of(context.store.digests.of_each(files_under(trained.tokenizer_folder))),
    }
    return Task("export", VERSION, {"export.formats": name, **spec_of_format(name, trained)}, inputs)


def _trained(
    context: Context, device: Device, tokens: TokenInfo, checkpoint: Path, adapter: Path | None
) -> ExportInputs:
    config = context.config
    was_quantized = config.method.name == "qlora" and not quantization_of(context.model.config)
    return ExportInputs(
        base=context.model,
        trust_remote_code=config.model.trust_remote_code,
        precision=device.precision,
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
        quantized_to=("affine" if device.kind == "mlx" else "nf4") if was_quantized else None,
        double_quant=config.method.double_quant,
    )


def _deliver(context: Context, trained: ExportInputs, probed: ProbedCheckpoint, folder: RunFolder, name: str) -> Entry:
    store, reporter, task = context.store, context.reporter, _task(context, trained, probed.key, name)

    def checked(path: Path) -> Check:
        with reporter.progress(f"checking {name}"):
            tuned, base = np.load(probed.tuned_logits), np.load(probed.base_logits)
            check = check_format(name, trained, path, tuned, base, folder.path / PATHS["gguf"], reporter)
        if check["status"] != FAILED:
            return check
        # An adapter is delivered whatever its check says, since it may be the only copy of what was learned.
        if name == "adapter":
            _publish(folder, name, path, check)
        # This keeps it out of the cache.
        raise _Rejected(name, check)

    def build(work: Work) -> Check:
        with reporter.progress(f"writing {name}"):
            write_format(name, trained, work.folder / PATHS[name], reporter)
        return checked(work.folder / PATHS[name])

    try:
        entry = store.get_or_build(task, build)
        if entry.status == "cached":
            if (check := _final_check(store, task, entry.result)) is None:
                entry = replace(entry, status="ran", reason="its check had lacked memory")
                if is_final(check := checked(entry.folder / PATHS[name])):
                    store.put(_later_check(task), check)
            entry = replace(entry, result=check)
    except _Rejected as rejected:
        if name != "adapter":
            raise
        return Entry(task.key, folder.path, rejected.check, "ran", "", 0)
    _publish(folder, name, entry.folder / PATHS[name], entry.result)
    return entry


def _publish(folder: RunFolder, name: str, source: Path, check: Check) -> None:
    (folder.publish if source.is_dir() else folder.publish_file)(source, PATHS[name])
    for path in (folder.path / PATHS[name]).glob("*"):
        if MODEL_FILE.fullmatch(path.name) and not (source / path.name).exists():
            path.unlink()
    size = sum(path.stat().st_size for path in (files_under(source) if source.is_dir() else [source]))
    facts = {"vllm_obstacles": vllm_obstacles(source)} if name == "adapter" else {}
    _record(folder, name, PATHS[name], size, check, **facts)


def _record(folder: RunFolder, name: str, path: str | None, size: int, check: Check, **facts: Any) -> None:
    exports = {**folder.record["exports"], name: {"path": path, "bytes": size, "check": check, **facts}}
    folder.update(exports={each: exports[each] for each in PATHS if each in exports})


def _identify_merged(
    context: Context, device: Device, probed: ProbedCheckpoint, folder: RunFolder, entry: Entry
) -> None:
    """So that a run that starts from this one can tell that the merged model is its result."""
    digests, merged = context.store.digests, entry.folder / PATHS["merged"]
    weights = digests.of(probed.checkpoint / WEIGHTS)
    stored_as = context.config.export.precision or device.precision
    folder.record["exports"]["merged"] |= {
        "precision": stored_as,
        "source": merged_source(weights, context.config.method.name, device.kind, device.precision, stored_as),
        "files": {path.name: digests.of(path) for path in [merged / "config.json", *weight_files(merged)]},
    }
    folder.update()


def _told(check: Check) -> str:
    distance = "" if check["kl"] is None else f", KL {check['kl']:.2g}"
    return f"check {check['status']}{distance}" + (f": {check['reason']}" if check["reason"] else "")


def _what_is_left(name: str, trained: ExportInputs, entries: dict[str, Entry], folder: RunFolder) -> str:
    parts = ["Training need not be repeated."]
    if "adapter" in entries:
        parts.append(f"The adapter is in {folder.path / PATHS['adapter']}.")
    if name not in entries and (folder.path / PATHS[name]).exists():
        parts.append(f"{folder.path / PATHS[name]} is from an earlier export.")
    if name == "merged" and (trained.settings.precision or trained.precision) != "fp32":
        parts.append("A finer export.precision may pass.")
    if name == "gguf":
        parts.append("A finer export.quantization may pass.")
    return " ".join(parts)
