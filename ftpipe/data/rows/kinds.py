"""A file's shape for the kind of row that the objective trains on, or the reason why it has none."""

from collections.abc import Sequence
from dataclasses import replace

from ftpipe.data.rows.accounting import with_leftovers
from ftpipe.data.rows.detection import ANSWERS, MissingColumn, candidates_for, roles_in, shape_of
from ftpipe.data.rows.filters import comparable
from ftpipe.data.rows.images import image_column
from ftpipe.data.rows.leftovers import is_verdict
from ftpipe.data.rows.prompts import detect_prompt, prompt_columns
from ftpipe.data.rows.ratings import is_rating
from ftpipe.data.rows.records import LABELLED, PAIR, PROMPT, Payload, Record, normalise_name
from ftpipe.data.rows.shapes import Shape
from ftpipe.data.rows.suggestions import overrides_for
from ftpipe.pipeline.errors import InputError

Columns = dict[str, str]
_USUAL_LABELS = "label", "kto_tag"


def detect_shape(
    sample: list[Record], columns: Columns | None, kind: str | None, file: str, later: Sequence[Payload] = ()
) -> Shape:
    """Return the shape of the first rows, with what it leaves of those and of some `later` ones."""
    shape = _FINDERS[kind](sample, columns, file)
    return with_leftovers(replace(shape, kind=kind), [*sample, *later])


def _of_prompts(sample: list[Record], columns: Columns | None, file: str) -> Shape:
    if columns:
        shape_of(sample, columns, file)
        return Shape(_with_reference(prompt_columns(columns), columns.get("answer")), detected=False)
    names = list(dict.fromkeys(name for record in sample for name in record))
    # Beside a final answer, the worked solution is not what to compare with.
    names = [name for name in names if not (name == "solution" and "answer" in names)]
    answered = [each for each in candidates_for(names, sample) if "answer" in each]
    if len(answered) == 1:
        return Shape(answered[0] | image_column(sample), detected=True)
    if answered:
        # This lists the ways to read it.
        shape_of(sample, None, file)
    found = detect_prompt(sample, None, None, file).columns
    is_open = "messages" in found and all(
        roles_in(each.get(found["messages"]))[-1:] != ["assistant"] for each in sample
    )
    answer = next((name for name in ANSWERS if name in names and is_open), None)
    return Shape(_with_reference(found, answer), detected=True)


def _with_reference(columns: Columns, answer: str | None) -> Columns:
    if not answer:
        return columns
    return {"prompt" if role == "messages" else role: name for role, name in columns.items()} | {"answer": answer}


def _of_labelled(sample: list[Record], columns: Columns | None, file: str) -> Shape:
    shape = shape_of(sample, {role: name for role, name in (columns or {}).items() if role != "label"}, file)
    if shape.is_pair or shape.is_text:
        other = "Use objective=dpo for pairs, or name" if shape.is_pair else "Name"
        raise MissingColumn(
            f"objective=kto needs answers that are rated good or bad, but {file} is read as {shape.describe()}. "
            f"{other} the columns: data.columns.prompt=COLUMN data.columns.answer=COLUMN data.columns.label=COLUMN"
        )
    label = (columns or {}).get("label") or _label_column(sample, file)
    shape = replace(shape, columns=shape_of(sample, shape.columns | {"label": label}, file).columns)
    values = {comparable(record.get(normalise_name(label))) for record in sample}
    # Skipping them as broken rows would leave those with one star, as the good ones.
    if len(scores := sorted(each for each in values if isinstance(each, float) and not is_rating(each))) > 1:
        raise InputError(
            f"{file}: the column {label} holds scores, such as {scores[0]:g} and {scores[-1]:g}. "
            "Add a column that says which of them are good, as true or false, and name it with data.columns.label."
        )
    return shape


def _label_column(sample: list[Record], file: str) -> str:
    names = list(dict.fromkeys(name for record in sample for name in record))
    found = [name for name in _USUAL_LABELS if name in names] or [
        name for name in names if is_verdict(name) and all(is_rating(record.get(name)) for record in sample)
    ]
    if len(found) != 1:
        raise InputError(
            f"{file} has {'several columns' if found else 'no column'} that ftpipe knows for a rating of true or "
            f"false. Its columns are: {', '.join(names)}. Say which to use: data.columns.label=COLUMN"
        )
    return found[0]


_FINDERS = {PROMPT: _of_prompts, LABELLED: _of_labelled, None: shape_of}
# The kinds for which a file is read in a way of their own.
SPECIAL_KINDS = PROMPT, LABELLED


def check_objective(shape: Shape, objective: str, row_kind: str, file: str) -> None:
    if row_kind == PROMPT and shape.is_text:
        raise InputError(f"objective={objective} needs prompts as text, but {file} holds input_ids. Give the text.")
    if shape.is_pair and row_kind != PAIR:
        columns = shape.columns
        alone = {"prompt": columns["prompt"], "answer": columns["chosen"]} if "prompt" in columns else None
        chosen = overrides_for(alone or {"messages": columns["chosen"]})
        raise InputError(
            f"{file} holds preference pairs ({columns['chosen']}, {columns['rejected']}), which objective={objective} "
            f"cannot use. Add objective=dpo, or to train on the chosen answers alone: {chosen}"
        )
    if row_kind == PAIR and not shape.is_pair:
        raise InputError(
            f"objective={objective} needs preference pairs, but {file} is read as {shape.describe()}. "
            "Use objective=sft, or name two answers: "
            "data.columns.prompt=COLUMN data.columns.chosen=COLUMN data.columns.rejected=COLUMN"
        )
