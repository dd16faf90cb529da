"""Overrides to suggest. They follow from the columns' names and values, or are plainly placeholders."""

import re
import shlex
from contextlib import suppress

from ftpipe.data.rows.envelopes import messages_in
from ftpipe.data.rows.leftovers import OPTION, is_bookkeeping
from ftpipe.data.rows.records import Record, RowError

_HINTS = {
    "prompt": "prompt|question|instruction|query|input|request|problem|sentence|text|utterance|article|document",
    "answer": "answer|response|output|completion|reply|solution|target|label|category|intent|summary|translation",
    "chosen": "chosen|preferred|accepted|winner|better|good|positive",
    "rejected": "rejected|dispreferred|loser|worse|bad|negative",
}
_THOUGHT = re.compile(r"(^|_)(cot|reasoning|thinking|thoughts?|rationale)($|_)")


def overrides_for(columns: dict[str, str]) -> str:
    """Return the overrides that name these columns, quoted for a shell."""
    return " ".join(shlex.quote(f"data.columns.{role}={' '.join(source.split())}") for role, source in columns.items())


def guessed_columns(names: list[str], sample: list[Record]) -> list[dict[str, str]]:
    names = [name for name in names if not is_bookkeeping(name)]
    roles: dict[str, list[str]] = {role: [] for role in _HINTS}
    for name in names:
        # The last role wins, so that rejected_response is never offered as the answer.
        matching = [role for role, words in _HINTS.items() if re.search(rf"(^|_)({words})s?($|_|\d)", name)]
        for role in matching[-1:]:
            roles[role].append(name)
    sole = {role: found[0] if len(found) == 1 else "COLUMN" for role, found in roles.items()}
    if roles["chosen"] and roles["rejected"]:
        return [{role: sole[role] for role in ("prompt", "chosen", "rejected")}]
    talks = [name for name in names if name not in roles["rejected"] and _holds_messages(sample[0].get(name))]
    if len(talks) == 1:
        return [{"messages": talks[0]}]
    if len(names) == 1 and isinstance(sample[0].get(names[0]), str):
        return [{"text": names[0]}]
    columns, options = {"prompt": sole["prompt"], "answer": sole["answer"]}, list(filter(OPTION.fullmatch, names))
    return [using_also(columns, options) if len(options) > 2 else columns]


def using_also(columns: dict[str, str], names: list[str]) -> dict[str, str]:
    """Return the columns with these others worked in: as reasoning, as options after the prompt, or before it."""
    if "answer" in columns and "reasoning" not in columns and (thoughts := list(filter(_THOUGHT.search, names))):
        columns, names = {**columns, "reasoning": thoughts[0]}, [name for name in names if name != thoughts[0]]
    role = next((role for role in ("text", "prompt") if role in columns), "system")
    own = columns.get(role, "")
    before = [f"{{{name}}}" for name in names if not OPTION.fullmatch(name)]
    after = [f"{name[-1].upper()}) {{{name}}}" for name in names if OPTION.fullmatch(name)]
    parts = [*before, own if "{" in own or not own else f"{{{own}}}", *after]
    return {**columns, role: " ".join(filter(None, parts))} if names else columns


def _holds_messages(value: object) -> bool:
    with suppress(RowError):
        return isinstance(turns := messages_in(value), list) and len(turns) > 1
    return False
