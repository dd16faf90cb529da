"""Flags for what happened to each row during tokenizing, such as being dropped, and warnings from their counts."""

from dataclasses import dataclass, field
from enum import IntFlag, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Row
from ftpipe.pipeline.reporting import count

_HEAVY_SHARE = 0.05


class Flag(IntFlag):
    """Why a row was dropped, or what was changed in it. Shards store the values, so new members go at the end."""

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
    # It has a leftover that matters, and that the file's sampled rows did not have.
    NEW_LEFTOVER = auto()
    OTHER_PROMPT = auto()
    LOST_VARIABLES = auto()


@dataclass
class EncodedRow:
    """The result of tokenizing one source row. It has no `rows` if it was dropped, and `flags` say why."""

    # A conversation gives one row, of one or more sequences. A split document gives several rows.
    rows: list[Row] = field(default_factory=list)
    flags: Flag = Flag(0)  # noqa: RUF009
    # Why a broken row is broken.
    problem: str | None = None
    # The digest of each image file and address that was read for the row.
    outside: dict[str, str] = field(default_factory=dict)


DROPS = {
    "broken": "broken",
    "no_answer": "with no answer to learn from",
    "empty": "empty",
    "too_long": "too long for data.max_length",
    "same_answers": "with the same answer twice",
    "filtered": "left out by data.filter",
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


def count_flags(flags: NDArray[np.uint16]) -> dict[str, Any]:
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
    if sum(dropped.values()) - dropped.get("filtered", 0) >= _HEAVY_SHARE * read:
        advice = length_advice(max_length, counts) if "too_long" in dropped else "ftpipe inspect shows which."
        found.append(f"Dropped {sum(dropped.values()):,} of {count(read, noun)}: {describe_drops(counts)}. {advice}")
    if counts["truncated"] >= _HEAVY_SHARE * read:
        found.append(f"Truncated {counts['truncated']:,} of {count(read, noun)}. {length_advice(max_length, counts)}")
    return found + notes_for(counts, noun)


def notes_for(counts: dict[str, Any], noun: str) -> list[str]:
    return [text.format(rows=count(counts[name], noun)) for name, text in _NOTES.items() if counts.get(name)]
