"""Flags that record why tokenizing dropped or changed a row, and the warnings that report them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntFlag, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.rows.field_checks import check_leftovers
from ftpipe.data.rows.records import RowFilter, parse_record
from ftpipe.data.rows.unused_fields import is_new_leftover
from ftpipe.data.sequences import Row
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.data_paths import Feed
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter, count

_HEAVY_SHARE = 0.05


class Flag(IntFlag):
    """Why tokenizing dropped or changed a row. These bits are saved to disk, so add new members at the end."""

    BROKEN = auto()
    NO_ANSWER = auto()
    EMPTY = auto()
    TOO_LONG = auto()
    TRUNCATED = auto()
    SPLIT = auto()
    LOST_REASONING = auto()
    LOST_TEXT = auto()
    CONTROL_TOKENS = auto()
    TOOLS_AS_TEXT = auto()
    UNPROMPTED = auto()
    SAME_ANSWERS = auto()
    FILTERED = auto()
    # The row has an unused field that matters, and that the file's sampled rows did not have.
    NEW_LEFTOVER = auto()
    OTHER_PROMPT = auto()
    LOST_VARIABLES = auto()
    HELD_OUT_TWIN = auto()


@dataclass
class EncodedRow:
    """The token sequences made from one row of a data file, or the reason why the row was dropped."""

    # A conversation gives one row, of one or more sequences. A split document gives several rows.
    rows: list[Row] = field(default_factory=list)
    flags: Flag = Flag(0)  # noqa: RUF009
    # Why a broken row is broken.
    problem: str | None = None
    # The digest of each image file and address that was read for the row.
    outside: dict[str, str] = field(default_factory=dict)
    # The digests of a usable row's prefixes, by which its twins are found.
    digests: list[int] = field(default_factory=list)


DROPS = {
    "broken": "broken",
    "no_answer": "with no answer to learn from",
    "empty": "empty",
    "too_long": "too long for data.max_length",
    "same_answers": "with the same answer twice",
    "filtered": "left out by data.filter",
    "held_out_twin": "with the prompt of a held-out row",
}
_NOTES = {
    "lost_reasoning": "The chat template leaves out the reasoning of {rows}, so it is not trained. Choose a model "
    "whose template shows reasoning, or add data.reasoning=strip.",
    "lost_text": "The chat template leaves out the text beside a tool call in {rows}, so that text is not trained.",
    "control_tokens": "The text of {rows} holds control tokens, which the model reads as such and not as text. "
    "If the data already has a template applied, give the plain messages instead.",
    "tools_as_text": "The chat template cannot show all of tools, calls and results, so in {rows} they are written "
    "into the text (<tools>, <tool_call>, <tool_response>). The exported template writes them in the same way.",
    "other_prompt": "When generating, the chat template begins the answer itself, with <think> say. In {rows} the "
    "answer does not begin so, and is trained after another text than generation gives. Give the rows reasoning, or "
    "switch that opening off, as with data.template_args.enable_thinking, or with a copy of the template.",
    "lost_variables": "The chat template has no use for the documents or chat_template_kwargs of {rows}, so they "
    "change nothing. To train on documents, put them into the prompt with data.columns.",
    "unprompted": "In {rows} the assistant speaks first. That turn has no prompt, so it is context and is not trained.",
}


def count_flags(flags: NDArray[np.uint32]) -> dict[str, Any]:
    found = {name.lower(): int(np.count_nonzero(flags & flag.value)) for name, flag in Flag.__members__.items()}
    dropped = {reason: number for reason in DROPS if (number := found.pop(reason))}
    return {"read": len(flags), "dropped": dropped, **found}


def describe_drops(counts: dict[str, Any]) -> str:
    return ", ".join(f"{number:,} {DROPS[reason]}" for reason, number in counts["dropped"].items())


def length_advice(max_length: int, counts: dict[str, Any]) -> str:
    other = "lower data.max_pixels" if counts.get("rows_with_images") else "change data.overflow"
    return f"Raise data.max_length (now {max_length}) or {other}; ftpipe inspect shows the lengths."


def warnings_for(counts: dict[str, Any], noun: str, max_length: int) -> list[str]:
    read, dropped = counts["read"], counts["dropped"]
    found = []
    if sum(dropped.values()) - dropped.get("filtered", 0) - dropped.get("held_out_twin", 0) >= _HEAVY_SHARE * read:
        advice = length_advice(max_length, counts) if "too_long" in dropped else "ftpipe inspect shows which."
        found.append(f"Dropped {sum(dropped.values()):,} of {count(read, noun)}: {describe_drops(counts)}. {advice}")
    if counts["truncated"] >= _HEAVY_SHARE * read:
        found.append(f"Truncated {counts['truncated']:,} of {count(read, noun)}. {length_advice(max_length, counts)}")
    return found + notes_for(counts, noun)


def notes_for(counts: dict[str, Any], noun: str) -> list[str]:
    return [text.format(rows=count(counts[name], noun)) for name, text in _NOTES.items() if counts.get(name)]


def _first_broken(written: dict[str, Any], feed: Feed) -> str:
    return f"{feed.place(written['first_broken']['position'])}: {written['first_broken']['problem']}"


def nothing_usable(name: str, written: dict[str, Any], feed: Feed, max_length: int) -> InputError:
    counts = written["counts"]
    if not counts["read"]:
        return InputError("The hold-out takes every row of the stream. Lower data.eval_rows.")
    if "too_long" in counts["dropped"]:
        advice = length_advice(max_length, counts)
    elif written["first_broken"]:
        advice = f"The first is {_first_broken(written, feed)}."
    else:
        advice = "Check that the right columns are read, and name others with data.columns."
    purpose = "train" if name == "train" else "evaluate"
    return InputError(
        f"No row is left to {purpose} on. Of {count(counts['read'], 'row')} read: {describe_drops(counts)}. {advice}"
    )


def report(
    name: str, written: dict[str, Any], feed: Feed, max_length: int, limit: int | None, reporter: Reporter
) -> None:
    """Warn of dropped and truncated rows, and refuse sequences longer than the model's context length, `limit`."""
    counts = written["counts"]
    noun = "row" if name == "train" else "evaluation row"
    if limit and counts["longest"] > limit:
        raise InputError(
            f"data.max_length={max_length} lets through a sequence of {counts['longest']:,} tokens, but "
            f"the model has positions for {limit:,}. Set data.max_length={limit} or less."
        )
    if written["first_broken"]:
        skipped = count(counts["dropped"]["broken"], f"broken {noun}")
        reporter.warn(f"Skipped {skipped}, such as {_first_broken(written, feed)}.")
    if name != "train" and 2 * counts["dropped"].get("filtered", 0) > counts["read"]:
        reporter.warn(
            f"data.filter leaves {counts['usable']:,} of {count(counts['read'], noun)}. Raise data.eval_rows."
        )
    for warning in warnings_for(counts, noun, max_length) if counts["read"] else []:
        reporter.warn(warning)


def check_new_leftovers(positions: Iterable[int], feed: Feed, data: DataSettings, reporter: Reporter) -> None:
    """Report fields that training ignores and that first appear after the rows sampled for column detection."""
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
