"""Flags that record why tokenizing dropped or changed a row, and the refusals and warnings that follow."""

from collections.abc import Iterable, Mapping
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
    LOST_DOCUMENTS = auto()
    SPECIAL_TOKENS = auto()
    LOST_TOOLS = auto()
    TEST_ROW = auto()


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
    "empty": "empty or with a blank prompt",
    "too_long": "too long for data.max_length",
    "same_answers": "with the same answer twice",
    "filtered": "left out by data.filter",
    "held_out_twin": "with the prompt of a held-out row",
    "test_row": "marked as test rows",
}
# These are left out on purpose, and so draw no warning.
_MEANT = ("filtered", "held_out_twin", "test_row")
# Stored runs lack these counts, and repeating such a run leaves its run.json as it is.
_ONLY_IF_ANY = ("lost_documents", "special_tokens", "lost_tools")
# What would train another model than the rows describe. Training is refused, unless data.check_fields=false.
_DAMAGE = {
    "lost_reasoning": "The chat template leaves out the reasoning of {rows}. To train it, add data.reasoning=inline "
    "or, if the template has a switch for thinking, data.template_args.enable_thinking=true. To "
    "train the answers alone, add data.reasoning=strip.",
    "other_prompt": "When generating, the chat template begins the answer itself, as with an empty thought, and the "
    "answer of {rows} does not begin so. The model would learn after another prompt than it gets in use. Switch "
    "thinking on with data.template_args.enable_thinking=true, or off in the rows with data.reasoning=strip.",
    "lost_text": "The chat template leaves out the text beside a tool call in {rows}. Choose a template that shows it, "
    "such as model.chat_template=chatml, or train the calls alone with data.check_fields=false.",
    "lost_documents": "The chat template leaves out the documents of {rows}. Put them into the prompt with "
    "data.columns, or train without them with data.check_fields=false.",
    "control_tokens": "The text of {rows} spells a control token of the chat template, which would begin or end a "
    "turn. If the data already has a template applied, give the plain messages. If it only mentions the token, add "
    "data.control_tokens=text. If it means the token, add data.control_tokens=tokens.",
}
_NOTES = {
    "special_tokens": "The text of {rows} spells special tokens, which the model reads as those tokens.",
    "tools_as_text": "The chat template cannot show all of tools, calls and results, so in {rows} they are written "
    "into the text (<tools>, <tool_call>, <tool_response>). The exported template writes them in the same way.",
    "lost_variables": "The chat template does not read the chat_template_kwargs of {rows}, so they change nothing.",
    "lost_tools": "The chat template does not show the tools of {rows}, and data.labelling writes none into the text.",
    "unprompted": "In {rows} the assistant speaks first. That turn has no prompt, so it is context and is not trained.",
}


@dataclass(frozen=True)
class Refusals:
    """Decides which rows stop a command, since going on would lose or distort them without the user's choice."""

    data: DataSettings
    max_length: int
    # False where the rows are only evaluated, or where a run has begun on them already.
    refuses_damage: bool

    def check(self, first_rows: Mapping[str, int], feed: Feed) -> None:
        """Raise for the first such row. `first_rows` has the position of the first row with each flag."""
        if self._refuses_length(first_rows):
            raise InputError(f"{feed.place(first_rows['too_long'])}: {self._too_long()}")
        if name := self.refused_damage(first_rows):
            raise InputError(f"{feed.place(first_rows[name])}: {_DAMAGE[name].format(rows='this row')}")

    def refused_damage(self, first_rows: Mapping[str, int]) -> str | None:
        """Return the name of the flag for whose damage `check` raises, if it does."""
        is_checked = self.refuses_damage and self.data.check_fields and not self._refuses_length(first_rows)
        return next((name for name in _DAMAGE if is_checked and name in first_rows), None)

    def _refuses_length(self, first_rows: Mapping[str, int]) -> bool:
        return "too_long" in first_rows and self.data.effective_overflow == "stop"

    def _too_long(self) -> str:
        limit = f"the {self.max_length:,} tokens that the model has positions for"
        other = "choose a model with a longer context"
        if self.data.max_length == self.max_length:
            limit, other = f"data.max_length={self.max_length}", "raise data.max_length"
        return (
            f"this row is longer than {limit}. Shorten such rows (data.max_pixels shrinks images), or {other}. "
            "To go on without them, add data.overflow=drop, or data.overflow=turns to keep the turns that fit. "
            "ftpipe inspect counts them."
        )


def first_rows_of(flags: NDArray[np.uint32], start: int = 0) -> dict[str, int]:
    """Return the position of the first row with each flag, by the flag's name. The first row's is `start`."""
    present = Flag(int(np.bitwise_or.reduce(flags)))
    found = {name.lower(): flag for name, flag in Flag.__members__.items() if flag in present}
    return {name: start + int(np.argmax(flags & flag.value)) for name, flag in found.items()}


def count_flags(flags: NDArray[np.uint32]) -> dict[str, Any]:
    found = {name.lower(): int(np.count_nonzero(flags & flag.value)) for name, flag in Flag.__members__.items()}
    dropped = {reason: number for reason in DROPS if (number := found.pop(reason))}
    found = {name: number for name, number in found.items() if number or name not in _ONLY_IF_ANY}
    return {"read": len(flags), "dropped": dropped, **found}


def describe_drops(counts: dict[str, Any]) -> str:
    return ", ".join(f"{number:,} {DROPS[reason]}" for reason, number in counts["dropped"].items())


def length_advice(max_length: int, counts: dict[str, Any]) -> str:
    other = "lower data.max_pixels" if counts.get("rows_with_images") else "change data.overflow"
    return f"Raise data.max_length (now {max_length}) or {other}; ftpipe inspect shows the lengths."


def warnings_for(counts: dict[str, Any], noun: str, max_length: int) -> list[str]:
    read, dropped = counts["read"], counts["dropped"]
    found = []
    unwanted = sum(number for reason, number in dropped.items() if reason not in _MEANT)
    # However few rows are too long, they may be all that a class has.
    if "too_long" in dropped or unwanted >= _HEAVY_SHARE * read:
        advice = length_advice(max_length, counts) if "too_long" in dropped else "ftpipe inspect shows which."
        found.append(f"Dropped {sum(dropped.values()):,} of {count(read, noun)}: {describe_drops(counts)}. {advice}")
    if counts["truncated"]:
        found.append(f"Truncated {counts['truncated']:,} of {count(read, noun)}. {length_advice(max_length, counts)}")
    return found + notes_for(counts, noun)


def notes_for(counts: dict[str, Any], noun: str) -> list[str]:
    notes = _DAMAGE | _NOTES
    return [text.format(rows=count(counts[name], noun)) for name, text in notes.items() if counts.get(name)]


def _first_broken(written: dict[str, Any], feed: Feed) -> str:
    return f"{feed.place(written['first_broken']['position'])}: {written['first_broken']['problem']}"


def nothing_usable(name: str, written: dict[str, Any], feed: Feed, max_length: int) -> InputError:
    counts = written["counts"]
    if not counts["read"]:
        return InputError("The hold-out takes every row of the stream. Lower data.eval_rows.")
    if "too_long" in counts["dropped"]:
        advice = length_advice(max_length, counts)
    elif "test_row" in counts["dropped"]:
        advice = "To train on them all the same, add data.test_rows=train."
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
    parts = [rows, count(counts["tokens"], "token")]
    if counts.get("images"):
        parts.append(count(counts["images"], "image"))
    # Prompts have no labels.
    if counts["labelled"]:
        parts.append(f"{counts['labelled'] / counts['tokens']:.0%} trained")
    if counts["dropped"]:
        parts.append(f"{sum(counts['dropped'].values()):,} dropped ({describe_drops(counts)})")
    if counts["truncated"]:
        parts.append(f"{counts['truncated']:,} truncated")
    return ", ".join(parts)
