"""Reporting the fields of a data file that training would ignore, with the command-line setting that fixes each."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from ftpipe.data.messages import Message, images_in
from ftpipe.data.rows.column_roles import OPTIONAL_COLUMNS, Columns, Shape, columns_named_in, with_formats
from ftpipe.data.rows.images import IN_ANY_ROW, is_image
from ftpipe.data.rows.missing_inputs import missing_inputs
from ftpipe.data.rows.records import Payload, Record, RowError, as_text, comparable, is_empty, parse_record
from ftpipe.data.rows.row_types import has_blank_prompt
from ftpipe.data.rows.split_marks import marking_columns
from ftpipe.data.rows.unused_fields import OPTION, THOUGHT, Kind, LeftoverKinds, is_bookkeeping
from ftpipe.pipeline.errors import InputError

_MOST_KINDS, _MOST_NAMES, _LONGEST_CLASS = 6, 12, 40
_PYTHON_LITERAL = re.compile(r"[\[{]+'.*[\]}]", re.DOTALL)
_BAD_VERDICT = re.compile(r"0(\.0)?|-.*|false|no|bad|wrong|incorrect|negative|rejected|undesirable|(thumbs_)?down")
_WRITTEN_OUT = {Kind.JSON, Kind.LIST, Kind.LITERAL}
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_TEXT_ROLES = ("prompt", "context", "answer", "chosen", "rejected", "text")
_MISSING_INPUTS = {
    Kind.OPTION: "the prompts lack the options in {what}",
    Kind.TELLS_APART: "rows with the same prompt have different answers, and differ in {what}, which the prompts lack",
    Kind.EVIDENCE: "the answers seem to rest on {what}, which the prompts lack",
}


def with_leftovers(shape: Shape, sample: Sequence[Payload]) -> Shape:
    """Return the column mapping with notes on the `sample` rows: their unused fields, optional columns and images."""
    records = []
    for payload in sample:
        # A broken row is reported only when training reaches it.
        with suppress(RowError):
            records.append(parse_record(payload))
    rows, kinds = _read_sample(replace(shape, asks_in_system=True), records)
    if _asks_in_system([messages for _, messages in rows]):
        shape = replace(shape, asks_in_system=True)
    elif any(message.role == "user" and message.is_blank for _, messages in rows for message in messages):
        rows, kinds = _read_sample(shape, records)
    has_images = any(images_in(messages) for _, messages in rows)
    shape = replace(shape, optional=_optional_columns(shape, records, kinds), has_images=has_images)
    marks = marking_columns(records, shape.used_columns)
    unused = [name for name in kinds if name not in {*marks, *shape.used_columns}]
    for name, kind in [*missing_inputs(rows, unused), *_kinds_of_columns(shape, records, unused)]:
        kinds.setdefault(name, []).append(kind)
    sources = [source for role, source in (shape.columns | shape.optional).items() if role in _TEXT_ROLES]
    written = dict.fromkeys(chain.from_iterable(map(columns_named_in, sources)))
    floats = [name for name in written if _holds_whole_floats(records, name)]
    with_gaps = [name for name in unused if any(is_empty(record.get(name)) for record in records)]
    return replace(shape, leftovers=kinds, marks=marks, whole_floats=floats, with_gaps=with_gaps)


def _optional_columns(shape: Shape, records: list[Record], unused: Collection[str]) -> Columns:
    """Return the optional columns that these rows use, by role."""
    taken = {name for record in records for name in record if record[name]} - {*unused, *shape.used_columns}
    optional = {role: name for role, names in OPTIONAL_COLUMNS.items() for name in names if name in taken}
    if shape.columns.get("prompt") != "instruction":
        optional.pop("context", None)
    return {} if shape.is_text else optional


def _kinds_of_columns(shape: Shape, records: list[Record], unused: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the columns that hold classes, unread images or Python literals, which no single row shows."""
    others = [name for name in unused if not is_bookkeeping(name)]
    if "text" in shape.columns and len(others) == 1 and _has_few_short_values(records, others[0]):
        yield others[0], Kind.CLASS
    for name in {*IN_ANY_ROW} & {*unused, *shape.used_columns} - {(shape.optional | shape.columns).get("images")}:
        if any(is_image(value := each.get(name)) or str(value).startswith("http") for each in records):
            yield name, Kind.IMAGE
    for role, name in shape.columns.items():
        values = [value for record in records if isinstance(value := record.get(name), str)]
        literals = [value for value in values if _PYTHON_LITERAL.fullmatch(value) and not _is_parsed(value, role)]
        if 2 * len(literals) > len(records):
            yield name, Kind.LITERAL


def _read_sample(shape: Shape, records: list[Record]) -> tuple[list[tuple[Record, list[Message]]], LeftoverKinds]:
    """Return each readable row with its messages, and the kinds of the fields that they leave unused."""
    rows = []
    kinds: LeftoverKinds = {}
    for record in records:
        with suppress(RowError):
            content, leftovers = shape.read_with_leftovers(record)
            rows.append((record, getattr(content, "messages", [])))
            for name, kind in leftovers:
                seen = kinds.setdefault(name, [])
                if kind not in seen and len(seen) < _MOST_KINDS:
                    seen.append(kind)
    return rows, kinds


def _asks_in_system(rows: list[list[Message]]) -> bool:
    """Return whether most rows have a blank user message beside a system message of their own."""
    systems = {messages[0].text for messages in rows if has_blank_prompt(messages) and messages[0].role == "system"}
    return len(systems) > max(len({repr(messages) for messages in rows if messages}) / 2, 1)


def _holds_whole_floats(records: list[Record], name: str) -> bool:
    values = [value for record in records if not is_empty(value := record.get(name))]
    texts = (as_text(each) if isinstance(each, str | float) else "" for each in values)
    return bool(values) and all(map(_WHOLE_FLOAT.fullmatch, texts))


def _is_parsed(literal: str, role: str) -> bool:
    """Return whether a cell holding a Python literal will be parsed, as messages are, and not trained on as text."""
    is_conversation = re.match(r"\[\{'(role|content|from|value)'", literal)
    return role in ("messages", "tools", "history", "images") or bool(is_conversation)


def _has_few_short_values(records: list[Record], name: str) -> bool:
    values = [str(record.get(name)) for record in records]
    return 1 < len(set(values)) <= len(values) / 2 and max(map(len, values)) <= _LONGEST_CLASS


def unused_names(shapes: Sequence[Shape], filtered: Collection[str]) -> str:
    """Return the names of the fields that training does not use, separated by commas."""
    leftovers = {name: kinds for shape in shapes for name, kinds in shape.leftovers.items()}
    names = [name for name, kinds in leftovers.items() if name not in filtered and _WRITTEN_OUT.isdisjoint(kinds)]
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def unread_columns(shape: Shape) -> list[str]:
    """Return the names of the file's columns that are not read at all."""
    # A name with a space is that of a field inside a column, such as "id of a message".
    names = [name for name in shape.leftovers if " " not in name and name not in shape.columns.values()]
    return [name for name in names if _WRITTEN_OUT.isdisjoint(shape.leftovers[name])]


def known_columns(shapes: Sequence[Shape]) -> set[str]:
    return {name for shape in shapes for name in (*shape.used_columns, *shape.leftovers)}


def check_leftovers(shape: Shape, place: str, filtered: Collection[str]) -> list[str]:
    """Refuse a file if ignoring its unused fields would harm training, and return warnings for milder cases."""
    # A user who names columns has said that the other columns are not wanted.
    leftovers = {name: kinds for name, kinds in shape.leftovers.items() if shape.detected and name not in filtered}
    as_it_is, warnings = overrides_for(shape.columns | shape.optional), []
    if any(Kind.THREAD in kinds for kinds in leftovers.values()):
        raise InputError(
            f"{place} has a role beside each text, so each row seems to be one turn. Join each conversation's turns "
            f"into one row of messages or, to learn the texts alone: {as_it_is}"
        )
    _refuse_missing_inputs(shape, leftovers, place)
    for name, kinds in leftovers.items():
        what = name if " " in name else f"the column {name}"
        verdicts = [kind.removeprefix(Kind.VERDICT) for kind in kinds if kind.startswith(Kind.VERDICT)]
        if Kind.CLASS in kinds:
            raise InputError(
                f"{place} could be read in several ways. Say which to use:\n"
                f"  {overrides_for({'prompt': shape.columns['text'], 'answer': name})}   (learn to give the {name})\n"
                f"  {as_it_is}   (learn the text alone)"
            )
        if Kind.CUT_OFF in kinds:
            raise InputError(
                f"{place}: {what} marks answers that were cut off, and would teach stopping there.\n"
                f"  To keep the whole ones: {shlex.quote(f'data.filter.{name}=false')}\n"
                f"  To train on every answer: {as_it_is}"
            )
        if len(verdicts) > 1 or any(map(_BAD_VERDICT.fullmatch, verdicts)):
            advice = _verdict_advice(name, verdicts)
            raise InputError(f"{place}: {what} {advice}\n  To train on every answer: {as_it_is}")
        if Kind.LIST in kinds or Kind.LITERAL in kinds:
            raise InputError(
                f"{place}: {what} holds {'lists' if Kind.LIST in kinds else 'Python literals'}, which would be trained "
                f"with their brackets and quotes. Save it as text or, if that is meant, name the columns: {as_it_is}"
            )
        if Kind.JSON in kinds:
            warnings.append(f"{place}: {what} holds objects, which are trained as JSON. To confirm that: {as_it_is}")
        elif Kind.TEXT in kinds and " " in name:
            using = "To use it, move it into the message's content."
            warnings.append(f"{place}: {what} holds text that is not trained on. {using} To leave it out: {as_it_is}")
    texts = [name for name, kinds in leftovers.items() if {Kind.TEXT, Kind.OPTION} & {*kinds} and " " not in name]
    if texts:
        verb = "hold" if len(texts) > 1 else "holds"
        warnings.append(f"{place}: {_columns(texts)} {verb} text that is not trained on.{_both_ways(shape, texts)}")
    return warnings


def _refuse_missing_inputs(shape: Shape, leftovers: LeftoverKinds, place: str) -> None:
    """Refuse to leave out the columns that the answers depend on, or that hold their reasoning."""
    found = {kind: [name for name in leftovers if kind in leftovers[name]] for kind in (*_MISSING_INPUTS, Kind.THOUGHT)}
    # One column with a name such as `a` is no list of options.
    found[Kind.OPTION] *= len(found[Kind.OPTION]) > 1
    if not (names := list(dict.fromkeys(chain(*found.values())))):
        return
    problem = f"the reasoning in {_columns(names)} would not be trained"
    if kind := next((kind for kind in _MISSING_INPUTS if found[kind]), None):
        problem = f"{_MISSING_INPUTS[kind].format(what=_columns(found[kind]))}, so the model would learn to guess"
    raise InputError(f"{place}: {problem}.{_both_ways(shape, names)}")


def _columns(names: list[str]) -> str:
    return names[0] if " " in names[0] else f"the column{'s' * (len(names) > 1)} {', '.join(names)}"


def _both_ways(shape: Shape, names: list[str]) -> str:
    """Return a line with the overrides that use the fields `names`, and one with those that leave them out."""
    columns = shape.columns | shape.optional
    using = overrides_for(using_also(columns, names, shape.with_gaps))
    if any(" " in name for name in names) or using == overrides_for(columns):
        using = "move it into the message that it belongs to"
    return f"\n  To use it: {using}\n  To leave it out: {overrides_for(columns)}"


def check_whole_floats(shape: Shape, place: str) -> None:
    """Ask whether 3.0 means 3 in a column that has only such numbers, unless its template says so."""
    columns = shape.columns | shape.optional
    whole, as_written = (
        {role: with_formats(source, shape.whole_floats, spec) for role, source in columns.items()}
        for spec in (".0f", ".1f")
    )
    if whole != columns:
        raise InputError(
            f"{place}: all numbers in {_columns(shape.whole_floats)} end in .0, which is how pandas saves whole "
            f"numbers if some are missing. Say which to train:\n  As in 3: {overrides_for(whole)}\n"
            f"  As in 3.0: {overrides_for(as_written)}"
        )


def _verdict_advice(name: str, verdicts: list[str]) -> str:
    problem = f"rates the answers ({', '.join(verdicts)}), and all would be learnt alike, bad ones too."
    if " " in name:
        return f'{problem} Give the turns that should not be learnt "weight": 0, and remove that key.'
    values = set(map(comparable, verdicts))
    if values <= {0, 1}:
        keep = shlex.quote(f"data.filter.{name}=true")
        return f"{problem}\n  To learn from both kinds: objective=kto\n  To keep the good rows: {keep}"
    wanted = ">=LOWEST" if all(isinstance(value, float) for value in values) else "VALUE"
    return f"{problem}\n  To keep some rows: {shlex.quote(f'data.filter.{name}={wanted}')}"


def overrides_for(columns: Columns) -> str:
    """Return the shell-quoted `data.columns` arguments that select these columns."""
    return " ".join(shlex.quote(f"data.columns.{role}={' '.join(source.split())}") for role, source in columns.items())


def using_also(columns: Columns, names: list[str], with_gaps: Collection[str] = ()) -> Columns:
    """Extend a column mapping to use the columns `names` too, as reasoning or as part of the prompt."""
    if thoughts := list(filter(THOUGHT.fullmatch, names)):
        names = [name for name in names if name not in thoughts]
        columns = {**columns, "reasoning": columns.get("reasoning", thoughts[0])} if "answer" in columns else columns
    if "prompt" in columns and "context" not in columns and len(names) == 1:
        return {**columns, "context": names[0]}
    role = next((role for role in ("text", "prompt") if role in columns), "system")
    current = columns.get(role, "")
    before = after = ""
    for name in names:
        part = f" {name[-1].upper()}) {{{name}}}" if OPTION.fullmatch(name) else f"{{{name}}} "
        part = f"[?{part}?]" if name in with_gaps else part
        before, after = (before, after + part) if OPTION.fullmatch(name) else (before + part, after)
    middle = current if "{" in current or not current else f"{{{current}}}"
    return {**columns, role: (before + middle + after).strip()} if names else columns
