"""Tokenize: apply the template to the rows that training will reach, label them and count what is dropped."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ftpipe.data.probe import PROBE_IMAGES, probe_of
from ftpipe.data.prompt_format import PromptFormat, common_system
from ftpipe.data.sources.source import Feed, FirstRows
from ftpipe.data.tokens.encoder import Encoder, open_encoder
from ftpipe.data.tokens.image_edits import has_other_images, holds_images, retire_shards, successor
from ftpipe.data.tokens.row_reports import check_new_leftovers, nothing_usable, report, summarize
from ftpipe.data.tokens.shard_writer import ShardWriter
from ftpipe.data.tokens.shards import ShardRows, is_intact
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.files import clone, files_under, replacing, undo_newline_translation
from ftpipe.pipeline.reporting import count
from ftpipe.pipeline.store import CacheState, Entry, Store, Task, Work
from ftpipe.pipeline.versions import version_of
from ftpipe.reports.console import Display
from ftpipe.runs.context import DataRequest
from ftpipe.stages import bound, prepare
from ftpipe.stages.bound import Bounded
from ftpipe.stages.prepare import Prepared
from ftpipe.training.objective import longest_sequence

# Raised when a correction changes the tokens or labels of some rows.
VERSION = 3
_SAMPLE_ROWS, _SAMPLE_BYTES, _SAMPLE_ROWS_WITH_IMAGES = 1000, 2 << 20, 64


@dataclass(frozen=True)
class Tokenized:
    entry: Entry
    summary: str
    train: ShardRows
    evaluation: ShardRows | None
    evaluation_key: str
    tokens: PromptFormat
    counts: dict[str, Any]
    # The fingerprints of the training and of the evaluation rows, where they have images.
    contents: dict[str, str]
    # The usable rows of a whole epoch. Of a bounded run, they are estimated from those that it read.
    epoch_rows: float
    # How many source rows were read, if these are only a sample of the run's rows.
    sampled_rows: int | None = None


def rows_key(request: DataRequest) -> str:
    """Identify the tokenized training rows in their order, however many of them are used."""
    return _with_images(request, "train", bound.order_key(request))


def evaluation_key(request: DataRequest) -> str:
    return _with_images(request, "evaluation", bound.evaluation_order_key(request))


def _with_images(request: DataRequest, name: str, order: str) -> str:
    """Rows with images are known by those that are used, which takes the tokenize stage to have run."""
    tokenized = request.data_store.recorded(tokenize_task(request)) if request.processor else {}
    content = tokenized.get(name, {}).get("content")
    return digest_of([_plain_key(request, order), content])[:32] if content else _key(request, order)


def _key(request: DataRequest, order: str) -> str:
    return successor(request.data_store.root / "shards", _plain_key(request, order))


def _plain_key(request: DataRequest, order: str) -> str:
    return digest_of([VERSION, order, _spec(request), _inputs(request)])[:32]


def _spec(request: DataRequest) -> dict[str, Any]:
    return {**request.spec("tokenize"), "data.max_length": request.max_length}


def _inputs(request: DataRequest) -> dict[str, Any]:
    libraries = {name: version_of(name) for name in ("transformers", "tokenizers", "jinja2")}
    return {**tokenizer_inputs(request), "a tokenizer library's version": libraries}


def tokenizer_inputs(request: DataRequest) -> dict[str, Any]:
    template = request.chat_template
    return {"the tokenizer": request.model.tokenizer_digest, "the chat template": template and digest_of(template)}


def _shard_folders(request: DataRequest) -> dict[str, Path]:
    orders = {"train": bound.order_key(request), "evaluation": bound.evaluation_order_key(request)}
    return {name: request.data_store.root / "shards" / _key(request, order) for name, order in orders.items()}


def tokenize_task(request: DataRequest) -> Task:
    inputs = {**prepare.data_inputs(request), **_inputs(request)}
    inputs["ftpipe's way of reading rows"] = [prepare.VERSION, bound.VERSION]
    orders = bound.order_key(request), bound.evaluation_order_key(request)
    shard_keys = [_key(request, order) for order in orders]
    if shard_keys != [_plain_key(request, order) for order in orders]:
        inputs["the images"] = shard_keys
    return Task("tokenize", VERSION, {**bound.bound_spec(request), **_spec(request)}, inputs)


def has_its_shards(request: DataRequest, result: dict[str, Any]) -> bool:
    return all(
        is_intact(folder / file, request.data_store.digests)
        for name, folder in _shard_folders(request).items()
        for file, _ in result.get(name, {}).get("shards", [])
    )


def retire_edited_images(request: DataRequest, bounded: Bounded) -> None:
    """Give rows a new key if one of their images has changed since they were tokenized."""
    store = request.data_store
    for name, (feed, target) in _feeds(bounded).items():
        if not (request.processor and holds_images(_shard_folders(request)[name], store)):
            continue
        # After `cache gc`, the folder that takes a retired one's place can be one from an earlier edit.
        while True:
            folder = _shard_folders(request)[name]
            with store.lock(folder.name, "the same rows"), request.reporter.progress("looking for edited images"):
                if not has_other_images(folder, feed, target, request.image_copies, request.data, store):
                    break
                retire_shards(folder)


def tokenize(request: DataRequest, prepared: Prepared, bounded: Bounded) -> Tokenized:
    retire_edited_images(request, bounded)
    data, folders, feeds = request.data, _shard_folders(request), _feeds(bounded)
    build, still_valid = partial(_build, request, prepared, bounded), partial(has_its_shards, request)
    entry = request.data_store.get_or_build(tokenize_task(request), build, resumable=True, still_valid=still_valid)
    result, counts = entry.result, entry.result["train"]["counts"]
    for name, (feed, _) in feeds.items():
        check_new_leftovers(result[name].get("new_leftovers", []), feed, data, request.reporter)
        report(name, result[name], feed, request.max_length, request.model.context_length, request.reporter)
    if result["spelt_terminator"]:
        request.reporter.warn(
            f"The chat template ends a turn with {result['spelt_terminator']}, which is no single token of this "
            "tokenizer, so generation will not stop there by itself. Add it to model.special_tokens, or use chatml."
        )
    rows = {name: _rows(request, folders[name], result[name]) for name in feeds}
    # Evaluation rows are in no train key, so their conversations must not decide which embedding rows train.
    has_chat_tokens = prepared.trains_on_chat or result["template_is_foreign"] or request.model_settings.special_tokens
    objective = request.objective.build()
    reached = request.model.within_context(longest_sequence(objective, rows["train"], request.max_length))
    tokens = PromptFormat(
        tokenizer_folder=entry.folder / "tokenizer",
        stop_token_ids=result["stop_token_ids"],
        chat_token_ids=result["chat_token_ids"] if has_chat_tokens else [],
        template_is_foreign=result["template_is_foreign"],
        is_chat=prepared.trains_on_chat,
        system=data.system or result["system"],
        longest=max(longest_sequence(objective, each, request.max_length) for each in rows.values()),
        probe=probe_of(rows["train"], result.get("first_with_images"), reached),
        has_images=any("content" in result[name] for name in feeds),
        has_tools_as_text=bool(counts["tools_as_text"]),
    ).with_settings(request.model_settings, data, request.image_setup(keeps_copies=False), request.store)
    available, is_bounded = bounded.train.length, len(rows["train"]) == bounded.target
    return Tokenized(
        entry=entry,
        summary=summarize(counts, available),
        train=rows["train"],
        evaluation=rows.get("evaluation") or None,
        evaluation_key=evaluation_key(request),
        tokens=tokens,
        contents={name: result[name]["content"] for name in feeds if "content" in result[name]},
        counts={**counts, "evaluation": result.get("evaluation", {}).get("counts")},
        epoch_rows=available * counts["usable"] / counts["read"] if available and is_bounded else len(rows["train"]),
    )


def peek_tokens(request: DataRequest, bounded: Bounded) -> tuple[CacheState, str]:
    """Return whether the tokens are cached, partly cached or new, and why."""
    retire_edited_images(request, bounded)
    return request.data_store.peek(tokenize_task(request), still_valid=partial(has_its_shards, request))


def tokenize_sample(request: DataRequest, prepared: Prepared, bounded: Bounded, scratch: Path) -> Tokenized:
    """Tokenize only the first rows, into the folder `scratch` and without warnings."""
    feed, quiet = bounded.train, Display("error")
    limit = min(_SAMPLE_ROWS, max(int(_SAMPLE_BYTES / max(feed.bytes_per_row, 1)), 8))
    if prepared.shows_images:
        limit = min(limit, _SAMPLE_ROWS_WITH_IMAGES)
    evaluation = bounded.evaluation and FirstRows(bounded.evaluation, limit)
    request = replace(request, data_store=Store(scratch, quiet), reporter=quiet, model_files=request.model)
    sample = tokenize(request, prepared, replace(bounded, train=FirstRows(feed, limit), evaluation=evaluation))
    read = sample.counts["read"]
    is_whole = len(sample.train) == bounded.target or read == feed.length or read < limit
    return replace(sample, sampled_rows=None if is_whole else read)


def _build(request: DataRequest, prepared: Prepared, bounded: Bounded, work: Work) -> dict[str, Any]:
    store, folders = request.data_store, _shard_folders(request)
    # Shards alone do not show an interruption, since a shorter run leaves some too.
    started = work.folder / "started"
    was_interrupted = started.exists()
    encoder, is_foreign = load_encoder(request, prepared, keeps_images=True)
    started.touch()
    result: dict[str, Any] = {"template_is_foreign": is_foreign, "system": common_system(bounded.train, bounded.target)}
    for name, (feed, target) in _feeds(bounded).items():
        is_train = name == "train"
        chain = ShardWriter(
            feed, target, folders[name], encoder if is_train else encoder.for_evaluation(), request.data
        )
        with store.lock(folders[name].name, "the same rows"):
            chain.reuse(store.digests, request.reporter)
            if is_train and chain.read and was_interrupted:
                work.resumed = f"after {count(chain.read, 'row')}"
            chain.extend("tokenizing" if is_train else "tokenizing evaluation rows", request.reporter)
        result[name] = chain.result()
        if chain.images:
            result[name]["content"] = _rows(request, folders[name], result[name]).fingerprint()
        if not chain.usable and (is_train or request.eval_sources or request.data.eval_rows):
            raise nothing_usable(name, result[name], feed, request.max_length)
    rows, has_text = _rows(request, folders["train"], result["train"]), any(shape.is_text for shape in prepared.shapes)
    result |= encoder.special_tokens(rows.occurring, has_conversations=prepared.needs_template, has_text=has_text)
    if prepared.trains_on_chat and not result["spelt_terminator"]:
        encoder.tokenizer.eos_token = encoder.chat.terminators[0]
    if "content" in result["train"]:
        result["first_with_images"] = next(at for at in range(len(rows)) if any(each.spans for each in rows.row(at)))
        for media in (each for row in probe_of(rows, result["first_with_images"]) for each in row.spans):
            clone(request.image_copies / media.digest, work.folder / PROBE_IMAGES / media.digest)
    with replacing(work.folder / "tokenizer") as scratch:
        if request.processor and any("content" in result[name] for name in _feeds(bounded)):
            request.processor.save(scratch)
        encoder.tokenizer.save_pretrained(scratch)
        undo_newline_translation(path for path in files_under(scratch) if path.suffix in (".json", ".jinja"))
    started.unlink()
    return result


def _feeds(bounded: Bounded) -> dict[str, tuple[Feed, int | None]]:
    evaluation = {} if bounded.evaluation is None else {"evaluation": (bounded.evaluation, bounded.eval_target)}
    return {"train": (bounded.train, bounded.target), **evaluation}


def load_encoder(request: DataRequest, prepared: Prepared, *, keeps_images: bool = False) -> tuple[Encoder, bool]:
    model, data, images = request.model_settings, request.data, request.image_setup(keeps_copies=keeps_images)
    limit, has_chat = request.max_length, prepared.needs_template
    return open_encoder(request.model, model, request.chat_template, data, limit, has_chat, images)


def _rows(request: DataRequest, folder: Path, chain: dict[str, Any]) -> ShardRows:
    return ShardRows(
        folder, chain["shards"], chain["counts"]["longest"], request.image_copies if request.processor else None
    )
