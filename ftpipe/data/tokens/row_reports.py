"""The tokenize stage's messages: how many rows were kept, dropped or cut, and which fields went unused."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ftpipe.data.rows.drop_counts import describe_drops, length_advice, warnings_for
from ftpipe.data.rows.field_checks import check_leftovers
from ftpipe.data.rows.records import RowFilter, parse_record
from ftpipe.data.rows.unused_fields import is_new_leftover
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.source import Feed
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import Reporter, count


def _first_broken(chain: dict[str, Any], feed: Feed) -> str:
    return f"{feed.place(chain['first_broken']['position'])}: {chain['first_broken']['problem']}"


def nothing_usable(name: str, chain: dict[str, Any], feed: Feed, max_length: int) -> InputError:
    counts = chain["counts"]
    if not counts["read"]:
        return InputError("The hold-out takes every row of the stream. Lower data.eval_rows.")
    if "too_long" in counts["dropped"]:
        advice = length_advice(max_length, counts)
    elif chain["first_broken"]:
        advice = f"The first is {_first_broken(chain, feed)}."
    else:
        advice = "Check that the right columns are read, and name others with data.columns."
    purpose = "train" if name == "train" else "evaluate"
    return InputError(
        f"No row is left to {purpose} on. Of {count(counts['read'], 'row')} read: {describe_drops(counts)}. {advice}"
    )


def report(
    name: str, chain: dict[str, Any], feed: Feed, max_length: int, limit: int | None, reporter: Reporter
) -> None:
    """Warn of dropped and truncated rows. Refuse a sequence longer than `limit`, the model's context length."""
    counts = chain["counts"]
    noun = "row" if name == "train" else "evaluation row"
    if limit and counts["longest"] > limit:
        raise InputError(
            f"data.max_length={max_length} lets through a sequence of {counts['longest']:,} tokens, but "
            f"the model has positions for {limit:,}. Set data.max_length={limit} or less."
        )
    if chain["first_broken"]:
        skipped = count(counts["dropped"]["broken"], f"broken {noun}")
        reporter.warn(f"Skipped {skipped}, such as {_first_broken(chain, feed)}.")
    if name != "train" and 2 * counts["dropped"].get("filtered", 0) > counts["read"]:
        reporter.warn(
            f"data.filter leaves {counts['usable']:,} of {count(counts['read'], noun)}. Raise data.eval_rows."
        )
    for warning in warnings_for(counts, noun, max_length) if counts["read"] else []:
        reporter.warn(warning)


def check_new_leftovers(positions: Iterable[int], feed: Feed, data: DataSettings, reporter: Reporter) -> None:
    """Refuse or warn of unused fields in these rows that the file's sampled rows did not have. Each is named once."""
    told, filtered = set(), RowFilter(data.filter).conditions
    for position in positions if data.check_fields else ():
        (row,) = feed.read(position, position + 1)
        known = row.shape.leftovers
        for name, kind in row.shape.read_with_leftovers(parse_record(row.payload))[1]:
            if (name, kind) not in told and is_new_leftover(known, name, kind):
                told.add((name, kind))
                shape = replace(row.shape, leftovers={name: [*known.get(name, []), kind]})
                for warning in check_leftovers(shape, feed.place(position), filtered):
                    reporter.warn(warning)


def summarize(counts: dict[str, Any], available: int | None) -> str:
    if counts["split"]:
        rows = f"{count(counts['usable'], 'row')} from {count(counts['read'], 'document')}"
    elif available is None or counts["usable"] == available:
        rows = count(counts["usable"], "row")
    else:
        rows = f"{counts['usable']:,} of {count(available, 'row')}"
    losses = {"dropped": sum(counts["dropped"].values()), "truncated": counts["truncated"]}
    parts = [rows, count(counts["tokens"], "token")]
    if counts.get("images"):
        parts.append(count(counts["images"], "image"))
    # Prompts have no labels.
    if counts["labelled"]:
        parts.append(f"{counts['labelled'] / counts['tokens']:.0%} trained")
    return ", ".join(parts + [f"{number:,} {what}" for what, number in losses.items() if number])
