"""The tokenize stage: applies the chat template and loss mask to the rows that a run uses, and counts dropped rows."""

import json
import shlex
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.data.dropped_rows import Refusals, check_new_leftovers, nothing_usable, report, summarize
from ftpipe.data.hold_out import TrainedRows
from ftpipe.data.images import rows_at_once
from ftpipe.data.probe_rows import probe_of
from ftpipe.data.prompt_format import PromptFormat, common_system
from ftpipe.data.sources.data_paths import Feed, FirstRows, RemainingRows
from ftpipe.data.tokens.encoder import Encoder, open_encoder
from ftpipe.data.tokens.foreign_ids import foreign_ids_problem
from ftpipe.data.tokens.shard_writer import ShardWriter
from ftpipe.data.tokens.shards import ShardRows, is_intact
from ftpipe.images import image_fingerprints, retire_edited_shards, save_image_files, successor
from ftpipe.pipeline.atomic_files import files_under, replacing, undo_newline_translation
from ftpipe.pipeline.cache_store import CacheState, Entry, Store, Task, Work
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.package_versions import version_of
from ftpipe.pipeline.progress import count
from ftpipe.reports.console import Display
from ftpipe.runs.context import DataRequest
from ftpipe.runs.run import SPLIT
from ftpipe.stages import bound, prepare
from ftpipe.stages.bound import Bounded
from ftpipe.stages.prepare import Prepared
from ftpipe.stages.split import earlier_rows, warn_of_unknown_rows
from ftpipe.training.objective import longest_sequence

# Increase this when a correction changes the tokens or labels of some rows.
VERSION = 6
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 2 << 20


@dataclass(frozen=True)
class Tokenized:
    entry: Entry
    summary: str
    train: ShardRows
    # The evaluation rows as tokens and as they are written, without those that overlap training, and their key.
    evaluation: ShardRows | None
    evaluation_feed: Feed | None
    evaluation_key: str
    prompt_format: PromptFormat
    counts: dict[str, Any]
    # The number of usable rows in an epoch. A bounded run estimates it from the rows that it read.
    epoch_rows: float
    # How many source rows were read, if these are only a sample of the run's rows.
    sampled_rows: int | None = None

    @property
    def overlap(self) -> int:
        """Return how many evaluation rows have a twin that was trained on, by this run or by one before it."""
        return len(self.entry.result.get("evaluation", {}).get("seen", []))


def tokenize(request: DataRequest, prepared: Prepared, bounded: Bounded) -> Tokenized:
    retire_edited_images(request, bounded)
    data, folders, feeds = request.data, _shard_folders(request), _feeds(bounded)
    build, still_valid = partial(_build, request, prepared, bounded), partial(_has_intact_shards, request)
    entry = request.data_store.get_or_build(tokenize_task(request), build, resumable=True, still_valid=still_valid)
    result, counts = entry.result, entry.result["train"]["counts"]
    for split, (feed, _) in feeds.items():
        _refuse_foreign_ids(request, result[split]["foreign_ids"])
        refusals_of(request).check(result[split]["first_rows"], feed)
        # A run that has begun on these rows stays usable, whatever is refused today.
        with suppress(InputError) if request.resumed_run else nullcontext():
            check_new_leftovers(result[split]["new_leftovers"], feed, data, request.reporter)
        report(split, result[split], feed, request.max_length, request.model.context_length, request.reporter)
    if result["spelt_terminator"]:
        _check_terminator(request, result["spelt_terminator"])
    rows = {split: _rows(request, folders[split], result[split]) for split in feeds}
    # Evaluation rows are not in training's key, so their conversations must not decide which embedding rows train.
    has_chat_tokens = prepared.trains_on_chat or result["template_is_foreign"] or request.model_settings.own_tokens
    objective = request.objective.build()
    reached = request.model.within_context(longest_sequence(objective, rows["train"], request.max_length))
    prompt_format = PromptFormat(
        tokenizer_folder=entry.folder / "tokenizer",
        stop_token_ids=result["stop_token_ids"],
        chat_token_ids=result["chat_token_ids"] if has_chat_tokens else [],
        template_is_foreign=result["template_is_foreign"],
        is_chat=prepared.trains_on_chat,
        labelling=data.labelling,
        system=data.system or result["system"],
        longest=max(longest_sequence(objective, each, request.max_length) for each in rows.values()),
        probe=probe_of(rows["train"], result.get("first_with_images"), reached),
        has_images=bool(image_fingerprints(result)),
        has_tools_as_text=bool(counts["tools_as_text"]),
    )
    available, is_bounded = bounded.train.length, len(rows["train"]) == bounded.target
    evaluation, evaluation_feed, key = rows.get("evaluation"), bounded.evaluation, evaluation_key(request)
    evaluated = result.get("evaluation", {}).get("counts")
    if evaluation and evaluation_feed:
        left_out = _rows_to_leave_out(request, result)
        key = digest_of([key, len(evaluation), left_out])[:32]
        if left_out:
            evaluation, evaluation_feed = evaluation.without(left_out), RemainingRows(evaluation_feed, left_out)
            evaluated = evaluated | _sizes_of(evaluation) if evaluation else None
    return Tokenized(
        entry=entry,
        summary=summarize(counts, available),
        train=rows["train"],
        evaluation=evaluation or None,
        evaluation_feed=evaluation_feed,
        evaluation_key=key,
        prompt_format=request.configured(prompt_format),
        counts={**counts, "evaluation": evaluated},
        epoch_rows=available * counts["usable"] / counts["read"] if available and is_bounded else len(rows["train"]),
    )


def refusals_of(request: DataRequest) -> Refusals:
    return Refusals(request.data, request.max_length, request.is_for_training and not request.resumed_run)


def _refuse_foreign_ids(request: DataRequest, problem: str | None) -> None:
    if problem and request.data.check_fields and not request.resumed_run:
        raise InputError(problem)


def _check_terminator(request: DataRequest, terminator: str) -> None:
    fix = shlex.quote(f"model.special_tokens=[{json.dumps(terminator, ensure_ascii=False)}]")
    problem = (
        f"The chat template ends a turn with {terminator}, which is no single token of this tokenizer, so generation "
        f"would not stop there. Add {fix}, or use model.chat_template=chatml."
    )
    if refusals_of(request).refuses_damage:
        raise InputError(problem)
    request.reporter.warn(problem)


def _sizes_of(rows: ShardRows) -> dict[str, int]:
    sequences = [sequence for number in range(len(rows)) for sequence in rows.row(number)]
    labelled = sum(int(sequence.loss_mask.sum()) for sequence in sequences)
    return {"usable": len(rows), "sequences": len(sequences), "tokens": sum(map(len, sequences)), "labelled": labelled}


def _rows_to_leave_out(request: DataRequest, result: dict[str, Any]) -> list[int]:
    """Return the positions of the evaluation rows that overlap training, and tell the user of them."""
    seen, read = result["evaluation"]["seen"], result["evaluation"]["counts"]["read"]
    warn_of_unknown_rows(result["unknown_runs"], request.reporter)
    overlap = f"{len(seen):,} of {count(read, 'evaluation row')} overlap the training rows"
    if request.data.hold_out_by == "position" and not (request.eval_sources or request.scored_run):
        # Such a run repeats one of an earlier release, and must give its figures.
        if seen:
            request.reporter.warn(f"{overlap}, so the figures are too good. ftpipe eval leaves such rows out.")
        return []
    if seen:
        request.reporter.warn(f"{overlap}, and are left out of the figures.")
    return list(seen)


def seen_among(rows: ShardRows, trained: TrainedRows, common: Sequence[int] = ()) -> list[int]:
    """Return the positions of the data rows that have a twin among the `trained` rows."""
    return np.flatnonzero(trained.has_twins_of(rows.source_digests(), common)).tolist()


def _build(request: DataRequest, prepared: Prepared, bounded: Bounded, work: Work) -> dict[str, Any]:
    """Tokenize the rows that are not yet cached for each split, and save the tokenizer with the result."""
    store, folders = request.data_store, _shard_folders(request)
    # Shards alone do not show an interruption, since a shorter run leaves some too.
    started = work.folder / "started"
    was_interrupted = started.exists()
    encoder, is_foreign = load_encoder(request, prepared, keeps_copies=True)
    started.touch()
    result: dict[str, Any] = {"template_is_foreign": is_foreign, "system": common_system(bounded.train, bounded.target)}
    for split, (feed, target) in _feeds(bounded).items():
        is_train, foreign_ids = split == "train", foreign_ids_problem(feed, encoder)
        _refuse_foreign_ids(request, foreign_ids)
        split_encoder = encoder.for_training(bounded.split) if is_train else encoder.for_evaluation()
        writer = ShardWriter(feed, target, folders[split], split_encoder, request.data, refusals_of(request))
        with store.lock(folders[split].name, "the same rows"):
            writer.reuse(store.digests, request.reporter)
            if is_train and writer.read and was_interrupted:
                work.resumed = f"after {count(writer.read, 'row')}"
            writer.extend("tokenizing" if is_train else "tokenizing evaluation rows", request.reporter)
        result[split] = writer.result() | {"foreign_ids": foreign_ids}
        if writer.usable:
            result[split]["fingerprint"] = _rows(request, folders[split], result[split]).fingerprint()
        if not writer.usable and (is_train or request.eval_sources or request.data.eval_rows):
            raise nothing_usable(split, result[split], feed, request.max_length)
    rows, has_text = _rows(request, folders["train"], result["train"]), any(shape.is_text for shape in prepared.shapes)
    trained = earlier_rows(request) | TrainedRows.of(rows.source_digests())
    bounded.split.save(work.folder / SPLIT, trained)
    result["unknown_runs"] = trained.unknown
    if "evaluation" in result:
        evaluation = _rows(request, folders["evaluation"], result["evaluation"])
        result["evaluation"]["seen"] = seen_among(evaluation, trained, bounded.split.common)
    result |= encoder.special_tokens(rows.occurring, has_conversations=prepared.needs_template, has_text=has_text)
    if prepared.trains_on_chat and not result["spelt_terminator"]:
        encoder.tokenizer.eos_token = encoder.chat.terminators[0]
    with replacing(work.folder / "tokenizer") as scratch:
        save_image_files(request, result, rows, scratch)
        encoder.tokenizer.save_pretrained(scratch)
        undo_newline_translation(path for path in files_under(scratch) if path.suffix in (".json", ".jinja"))
    started.unlink()
    return result


def peek_tokens(request: DataRequest, bounded: Bounded) -> tuple[CacheState, str]:
    """Return whether the tokens are cached, partly cached or new, and why."""
    retire_edited_images(request, bounded)
    return request.data_store.peek(tokenize_task(request), still_valid=partial(_has_intact_shards, request))


def tokenize_sample(request: DataRequest, prepared: Prepared, bounded: Bounded, scratch: Path) -> Tokenized:
    """Tokenize only the first rows, into the folder `scratch` and without warnings."""
    feed, quiet = bounded.train, Display("error")
    limit = rows_at_once(min(_SAMPLE_ROWS, max(int(_SAMPLE_BYTES / max(feed.bytes_per_row, 1)), 8)), prepared.shapes)
    evaluation = bounded.evaluation and FirstRows(bounded.evaluation, limit)
    request = replace(request, data_store=Store(scratch, quiet), reporter=quiet, model_files=request.model)
    sample = tokenize(request, prepared, replace(bounded, train=FirstRows(feed, limit), evaluation=evaluation))
    read = sample.counts["read"]
    is_whole = len(sample.train) == bounded.target or read == feed.length or read < limit
    return replace(sample, sampled_rows=None if is_whole else read)


def recorded_tokens(request: DataRequest) -> dict[str, Any]:
    """Return the cached tokenization results by split, or {} if the data has not been tokenized yet."""
    result = request.data_store.recorded(tokenize_task(request))
    return {split: result[split] for split in ("train", "evaluation") if "fingerprint" in result.get(split, {})}


def rows_key(request: DataRequest) -> str:
    """Return a cache key for the tokenized training rows and their order, independent of how many are used."""
    return _content_key(request, "train")


def evaluation_key(request: DataRequest) -> str:
    """Return a cache key for the tokenized evaluation rows."""
    return _content_key(request, "evaluation")


def _content_key(request: DataRequest, split: str) -> str:
    """Return the cache key of a tokenized split, which includes its images' content once that is known."""
    tokenized = request.data_store.recorded(tokenize_task(request)) if request.processor else {}
    if content := image_fingerprints(tokenized).get(split):
        return digest_of([_original_keys(request)[split], content])[:32]
    return _shard_folders(request)[split].name


def _original_keys(request: DataRequest) -> dict[str, str]:
    """Return each split's cache key from the settings and data files alone, ignoring edits to image files."""
    orders = {"train": bound.order_key(request), "evaluation": bound.evaluation_order_key(request)}
    spec, inputs = _spec(request), _inputs(request)
    return {split: digest_of([VERSION, order, spec, inputs])[:32] for split, order in orders.items()}


def _shard_folders(request: DataRequest) -> dict[str, Path]:
    """Return each split's current folder of token shards. Editing an image moves a split to a new folder."""
    root = request.data_store.root / "shards"
    return {split: root / successor(root, key) for split, key in _original_keys(request).items()}


def _spec(request: DataRequest) -> dict[str, Any]:
    lengths = {"data.max_length": request.max_length, "the length of chunks": request.chunk_length}
    return {**request.spec("tokenize"), **lengths, "data.overflow": request.data.effective_overflow}


def _inputs(request: DataRequest) -> dict[str, Any]:
    libraries = {name: version_of(name) for name in ("transformers", "tokenizers", "jinja2")}
    return {**tokenizer_inputs(request), "a tokenizer library's version": libraries}


def tokenizer_inputs(request: DataRequest) -> dict[str, Any]:
    template = request.chat_template
    return {"the tokenizer": request.model.tokenizer_digest, "the chat template": template and digest_of(template)}


def tokenize_task(request: DataRequest) -> Task:
    inputs = _inputs(request)
    inputs["ftpipe's way of reading rows"] = [prepare.VERSION, bound.VERSION]
    shard_keys = [folder.name for folder in _shard_folders(request).values()]
    if shard_keys != list(_original_keys(request).values()):
        inputs["the images"] = shard_keys
    return bound.bound_task("tokenize", VERSION, _spec(request), inputs, request)


def _has_intact_shards(request: DataRequest, result: dict[str, Any]) -> bool:
    return all(
        is_intact(folder / file, request.data_store.digests)
        for split, folder in _shard_folders(request).items()
        for file, _ in result.get(split, {}).get("shards", [])
    )


def retire_edited_images(request: DataRequest, bounded: Bounded) -> None:
    """Invalidate a split's cached tokens if any of its image files has changed since tokenization."""
    keys = _original_keys(request)
    for split, (feed, target) in _feeds(bounded).items():
        retire_edited_shards(request, request.data_store.root / "shards" / keys[split], feed, target)


def refresh_keys(request: DataRequest) -> None:
    """Update the tokenized data's cache keys if any image file has been edited."""
    if request.processor:
        retire_edited_images(request, bound.bound(request, prepare.prepare(request)))


def _feeds(bounded: Bounded) -> dict[str, tuple[Feed, int | None]]:
    """Map each split to its rows and the number of usable rows to tokenize (None for all)."""
    evaluation = {} if bounded.evaluation is None else {"evaluation": (bounded.evaluation, bounded.eval_target)}
    return {"train": (bounded.train, bounded.target), **evaluation}


def load_encoder(request: DataRequest, prepared: Prepared, *, keeps_copies: bool = False) -> tuple[Encoder, bool]:
    """Return the row encoder, and whether its chat template or special tokens differ from the base model's."""
    model, data, images = request.model_settings, request.data, replace(request.images, keeps_copies=keeps_copies)
    limit, has_chat = request.max_length, prepared.needs_template
    return open_encoder(
        request.model, model, request.chat_template, data, limit, has_chat, images, request.chunk_length
    )


def _rows(request: DataRequest, folder: Path, written: dict[str, Any]) -> ShardRows:
    images = request.images.folder
    return ShardRows(folder, written["shards"], written["counts"]["longest"], images)
