"""Tokenize: apply the template to the rows that training will reach, label them and count what is dropped."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ftpipe.data.tokenizer import chosen_template
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.data.tokens.reporting import nothing_usable, report, summarize
from ftpipe.data.tokens.setup import common_system, open_encoder, special_tokens
from ftpipe.data.tokens.shard_writer import ShardWriter
from ftpipe.data.tokens.shards import ShardRows, is_intact
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.files import files_under, replacing, undo_newline_translation
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.reporting import count
from ftpipe.pipeline.settings import spec_of
from ftpipe.pipeline.store import Entry, Work
from ftpipe.runs.context import Context
from ftpipe.stages import bound, prepare
from ftpipe.stages.bound import Bounded
from ftpipe.stages.prepare import Prepared
from ftpipe.training.token_info import TokenInfo, probe_of

VERSION = 2


@dataclass(frozen=True)
class Tokenized:
    entry: Entry
    summary: str
    train: ShardRows
    evaluation: ShardRows | None
    evaluation_key: str
    tokens: TokenInfo
    counts: dict[str, Any]


def rows_key(context: Context) -> str:
    """Identify the tokenized training rows in their order, however many of them are used."""
    return _key(context, bound.order_key(context))


def evaluation_key(context: Context) -> str:
    return _key(context, bound.evaluation_order_key(context))


def _key(context: Context, order: str) -> str:
    return digest_of([VERSION, order, _spec(context), _inputs(context)])[:32]


def _spec(context: Context) -> dict[str, Any]:
    return {**spec_of(context.config, "tokenize"), "data.max_length": context.max_length}


def _inputs(context: Context) -> dict[str, Any]:
    template = chosen_template(context.config.model.chat_template)
    return {"the tokenizer": context.model.tokenizer_digest, "the chat template": template and digest_of(template)}


def _shard_folders(context: Context) -> dict[str, Path]:
    keys = {"train": rows_key(context), "evaluation": evaluation_key(context)}
    return {name: context.data_store.root / "shards" / key for name, key in keys.items()}


def tokenize_task(context: Context) -> Task:
    inputs = {**prepare.data_inputs(context), **_inputs(context)}
    inputs["ftpipe's way of reading rows"] = [prepare.VERSION, bound.VERSION]
    return Task("tokenize", VERSION, {**bound.bound_spec(context), **_spec(context)}, inputs)


def has_its_shards(context: Context, result: dict[str, Any]) -> bool:
    return all(
        is_intact(folder / file, context.data_store.digests)
        for name, folder in _shard_folders(context).items()
        for file, _ in result.get(name, {}).get("shards", [])
    )


def tokenize(context: Context, prepared: Prepared, bounded: Bounded) -> Tokenized:
    store = context.data_store
    folders = _shard_folders(context)
    feeds = {"train": (bounded.train, bounded.target)}
    if bounded.evaluation is not None:
        feeds["evaluation"] = bounded.evaluation, bounded.eval_target

    def build(work: Work) -> dict[str, Any]:
        # Shards alone do not show an interruption, since a shorter run leaves some too.
        started = work.folder / "started"
        was_interrupted = started.exists()
        encoder, is_foreign = load_encoder(context, prepared)
        started.touch()
        result: dict[str, Any] = {
            "template_is_foreign": is_foreign,
            "system": common_system(bounded.train, bounded.target),
        }
        for name, (feed, target) in feeds.items():
            chain = ShardWriter(feed, target, folders[name], encoder, context.config.data)
            with store.lock(folders[name].name, "the same rows"):
                chain.reuse(store.digests, context.reporter)
                if name == "train" and chain.read and was_interrupted:
                    work.resumed = f"after {count(chain.read, 'row')}"
                chain.extend("tokenizing" if name == "train" else "tokenizing evaluation rows", context.reporter)
            result[name] = chain.result()
            if not chain.usable and (name == "train" or context.eval_sources or context.config.data.eval_rows):
                raise nothing_usable(name, result[name], feed, context.max_length)
        rows, has_text = _rows(folders["train"], result["train"]), any(shape.is_text for shape in prepared.shapes)
        result |= special_tokens(encoder, rows, has_conversations=prepared.any_conversations, has_text=has_text)
        if prepared.has_conversations and not result["spelt_terminator"]:
            encoder.tokenizer.eos_token = encoder.chat.terminators[0]
        with replacing(work.folder / "tokenizer") as scratch:
            encoder.tokenizer.save_pretrained(scratch)
            undo_newline_translation(path for path in files_under(scratch) if path.suffix in (".json", ".jinja"))
        started.unlink()
        return result

    entry = store.get_or_build(
        tokenize_task(context), build, resumable=True, still_valid=partial(has_its_shards, context)
    )
    result = entry.result
    for name, (feed, _) in feeds.items():
        report(name, result[name], feed, context.max_length, context.model.context_length, context.reporter)
    if result["spelt_terminator"]:
        context.reporter.warn(
            f"The chat template ends a turn with {result['spelt_terminator']}, which is no single token of this "
            "tokenizer, so generation will not stop there by itself. Use the model's own template or chatml."
        )
    rows = {name: _rows(folders[name], result[name]) for name in feeds}
    if not rows.get("evaluation"):
        bound.refuse_idle_evaluation_settings(context)
    return Tokenized(
        entry,
        summarize(result["train"]["counts"], bounded.train.length),
        rows["train"],
        rows.get("evaluation") or None,
        evaluation_key(context),
        TokenInfo(
            entry.folder / "tokenizer",
            result["stop_token_ids"],
            result["chat_token_ids"],
            result["template_is_foreign"],
            prepared.has_conversations,
            context.config.data.system or result["system"],
            max(each.longest for each in rows.values()),
            probe_of(rows["train"]),
        ),
        {**result["train"]["counts"], "evaluation": result.get("evaluation", {}).get("counts")},
    )


def load_encoder(context: Context, prepared: Prepared) -> tuple[Encoder, bool]:
    config = context.config
    return open_encoder(context.model, config.model, config.data, context.max_length, prepared.any_conversations)


def _rows(folder: Path, chain: dict[str, Any]) -> ShardRows:
    return ShardRows(folder, chain["shards"], chain["counts"]["longest"])
