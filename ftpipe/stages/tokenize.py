"""Tokenize: apply the template to the rows that training will reach, label them and count what is dropped."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ftpipe.data.feeds import Feed
from ftpipe.data.rows.records import RowError, parse_record
from ftpipe.data.settings import DEFAULT_MAX_LENGTH, DataSettings
from ftpipe.data.tokenizer import chosen_template, load_tokenizer, use_template
from ftpipe.data.tokens.counts import describe_drops, length_advice, warnings_for
from ftpipe.data.tokens.encoder import Encoder
from ftpipe.data.tokens.shard_writer import ShardWriter
from ftpipe.data.tokens.shards import ShardRows, is_intact
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import InputError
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
_ROWS_SEARCHED_FOR_A_SYSTEM_PROMPT = 16


@dataclass(frozen=True)
class Tokenized:
    entry: Entry
    summary: str
    train: ShardRows
    evaluation: ShardRows | None
    evaluation_key: str
    tokens: TokenInfo
    counts: dict[str, Any]


def max_length_of(context: Context) -> int:
    return context.config.data.max_length or min(DEFAULT_MAX_LENGTH, context.model.context_length or DEFAULT_MAX_LENGTH)


def rows_key(context: Context) -> str:
    """Identifies the tokenized training rows in their order, however many of them are used."""
    return _key(context, bound.order_key(context))


def evaluation_key(context: Context) -> str:
    return _key(context, bound.evaluation_order_key(context))


def _key(context: Context, order: str) -> str:
    return digest_of([VERSION, order, _spec(context), _inputs(context)])[:32]


def _spec(context: Context) -> dict[str, Any]:
    return {**spec_of(context.config, "tokenize"), "data.max_length": max_length_of(context)}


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
        result: dict[str, Any] = {"template_is_foreign": is_foreign, "system": _common_system(bounded)}
        for name, (feed, target) in feeds.items():
            chain = ShardWriter(feed, target, folders[name], encoder, context.config.data)
            with store.lock(folders[name].name, "the same rows"):
                chain.reuse(store.digests, context.reporter)
                if name == "train" and chain.read and was_interrupted:
                    work.resumed = f"after {count(chain.read, 'row')}"
                chain.extend("tokenizing" if name == "train" else "tokenizing evaluation rows", context.reporter)
            result[name] = chain.result()
            if not chain.usable and (name == "train" or context.eval_sources or context.config.data.eval_rows):
                raise _nothing_usable(context, name, result[name], feed)
        result |= _special_tokens(encoder, prepared, _rows(folders["train"], result["train"]))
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
        _report(context, name, result[name], feed)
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
        _summary(result["train"]["counts"], bounded.train.length),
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
    """The encoder, and whether its template is other than the model's own."""
    config = context.config
    has_conversations = _any_conversations(prepared)
    if not has_conversations:
        _refuse_chat_settings(context)
    tokenizer = load_tokenizer(context.model, config.model.trust_remote_code)
    own_template = tokenizer.chat_template
    if (template := chosen_template(config.model.chat_template)) is not None:
        use_template(tokenizer, template)
    encoder = Encoder(tokenizer, config.data, max_length_of(context))
    # Probing the template here refuses an unusable one before any row is read.
    shows_date = has_conversations and encoder.chat.renderer.shows_date
    if config.data.template_date != DataSettings.template_date and not shows_date:
        raise InputError("data.template_date has no effect, since no chat template prints a date here. Remove it.")
    return encoder, tokenizer.chat_template != own_template


def _any_conversations(prepared: Prepared) -> bool:
    """In the training or the evaluation rows."""
    shapes = prepared.shapes + (prepared.eval_table.shapes if prepared.eval_table else [])
    return not all(shape.is_text for shape in shapes)


def _refuse_chat_settings(context: Context) -> None:
    data = context.config.data
    undoing = {
        "data.system=null": data.system,
        "data.reasoning=keep": data.reasoning == "strip",
        "model.chat_template=null": context.config.model.chat_template,
    }
    if fixes := [fix for fix, is_set in undoing.items() if is_set]:
        idle = " and ".join(fix.partition("=")[0] for fix in fixes)
        raise InputError(
            f"{idle} {'has' if len(fixes) == 1 else 'have'} no effect on raw text, which has no turns. "
            f"Add {' '.join(fixes)}, or name a prompt and an answer with data.columns."
        )


def _common_system(bounded: Bounded) -> str | None:
    prompts = set()
    limits = _ROWS_SEARCHED_FOR_A_SYSTEM_PROMPT, bounded.target, bounded.train.length
    for row in bounded.train.read(0, min(filter(None, limits))):
        with suppress(RowError):
            first = getattr(row.shape.read(parse_record(row.payload)), "messages", [])[:1]
            prompts.add(next((message["content"] for message in first if message["role"] == "system"), None))
    return prompts.pop() if len(prompts) == 1 else None


def _special_tokens(encoder: Encoder, prepared: Prepared, rows: ShardRows) -> dict[str, Any]:
    vocabulary = encoder.vocabulary
    stops: list[int | None] = []
    emitted: set[int] = set()
    spelt = None
    if _any_conversations(prepared):
        chat = encoder.chat
        emitted = set(vocabulary.added_in(chat.plain_sample()))
        emitted |= rows.occurring(set(vocabulary.added_in(chat.rare_sample())) - emitted)
        numbers = {text: number for number, text in vocabulary.added.items()}
        stops = [numbers[text] for text in chat.terminators if numbers.get(text) in emitted]
        spelt = None if chat.terminators[0] in numbers else chat.terminators[0]
    if not stops or any(shape.is_text for shape in prepared.shapes):
        stops.append(vocabulary.eos)
    return {
        "stop_token_ids": [number for number in dict.fromkeys(stops) if number is not None],
        "chat_token_ids": sorted(emitted),
        "spelt_terminator": spelt,
    }


def _rows(folder: Path, chain: dict[str, Any]) -> ShardRows:
    return ShardRows(folder, chain["shards"], chain["counts"]["longest"])


def _first_broken(chain: dict[str, Any], feed: Feed) -> str:
    return f"{feed.place(chain['first_broken']['position'])}: {chain['first_broken']['problem']}"


def _nothing_usable(context: Context, name: str, chain: dict[str, Any], feed: Feed) -> InputError:
    counts = chain["counts"]
    if not counts["read"]:
        return InputError("The hold-out takes every row of the stream. Lower data.eval_rows.")
    if "too_long" in counts["dropped"]:
        advice = length_advice(max_length_of(context))
    elif chain["first_broken"]:
        advice = f"The first is {_first_broken(chain, feed)}."
    else:
        advice = "Check that the right columns are read, and name others with data.columns."
    purpose = "train" if name == "train" else "evaluate"
    return InputError(
        f"No row is left to {purpose} on. Of {count(counts['read'], 'row')} read: {describe_drops(counts)}. {advice}"
    )


def _report(context: Context, name: str, chain: dict[str, Any], feed: Feed) -> None:
    counts, limit = chain["counts"], context.model.context_length
    noun = "row" if name == "train" else "evaluation row"
    if limit and counts["longest"] > limit:
        raise InputError(
            f"data.max_length={max_length_of(context)} lets through a sequence of {counts['longest']:,} tokens, but "
            f"the model has positions for {limit:,}. Set data.max_length={limit} or less."
        )
    if chain["first_broken"]:
        skipped = count(counts["dropped"]["broken"], f"broken {noun}")
        context.reporter.warn(f"Skipped {skipped}, such as {_first_broken(chain, feed)}.")
    for warning in warnings_for(counts, noun, max_length_of(context)) if counts["read"] else []:
        context.reporter.warn(warning)


def _summary(counts: dict[str, Any], available: int | None) -> str:
    if counts["split"]:
        rows = f"{count(counts['usable'], 'row')} from {count(counts['read'], 'document')}"
    elif available is None or counts["usable"] == available:
        rows = count(counts["usable"], "row")
    else:
        rows = f"{counts['usable']:,} of {count(available, 'row')}"
    losses = {"dropped": sum(counts["dropped"].values()), "truncated": counts["truncated"]}
    parts = [rows, count(counts["tokens"], "token"), f"{counts['labelled'] / counts['tokens']:.0%} trained"]
    return ", ".join(parts + [f"{number:,} {what}" for what, number in losses.items() if number])
