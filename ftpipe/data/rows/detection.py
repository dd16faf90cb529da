"""Working out a file's shape from its first rows, or refusing to guess."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from ftpipe.data.messages import Conversation
from ftpipe.data.rows.field_checks import guessed_columns, overrides_for, with_leftovers
from ftpipe.data.rows.images import IMAGE_COLUMNS, holds_media, image_column, is_image, media_refusal
from ftpipe.data.rows.message_formats import messages_in, read_messages
from ftpipe.data.rows.records import (
    CONTINUES,
    PREDICTION,
    Payload,
    Record,
    RowError,
    as_text,
    comparable,
    normalise_name,
    parse_record,
)
from ftpipe.data.rows.row_types import LABELLED, PAIR, PROMPT, Pretokenized, is_rating, transcript
from ftpipe.data.rows.shapes import OPTIONAL_COLUMNS, Shape, columns_named_in, is_span
from ftpipe.data.rows.unused_fields import Leftovers, is_bookkeeping, is_verdict
from ftpipe.pipeline.errors import InputError, did_you_mean

SAMPLE_ROWS = 100
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "user", "human", "query", "problem", "input")
ANSWERS = ("output", "completion", "answer", "response", "assistant", "solution")
# Beside a question these hold what the answer depends on, and leaving them out would train guessing.
_EVIDENCE = ("context", "passage", "choices", "options")
_SIDES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_messages", "rejected_messages"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
    ("response", "rejected_response"),
)
# Whole shapes that some one tool writes. They count only where no usual column is there.
_OF_OTHER_TOOLS = (
    {"messages": "contents"},
    {"prompt": "request", "answer": "response"},
    {"prompt": "inputs", "answer": "outputs"},
    {"input_ids": "input_ids"},
)
_KNOWN = {*_CONVERSATIONS, *_PROMPTS, *ANSWERS, "text", *chain(*OPTIONAL_COLUMNS.values(), *_SIDES)}


class MissingColumn(InputError):
    """data.columns names a column that a file does not have."""


def expected_names(columns: dict[str, str] | None) -> set[str]:
    """Return names that mark a table's header row."""
    return {name for source in columns.values() for name in columns_named_in(source)} if columns else _KNOWN


def parse_sample(payloads: Sequence[Payload], place: Callable[[int], str]) -> list[Record]:
    """Return the readable rows. Broken ones wait until training reaches them, unless there are no others."""
    records, errors = [], []
    for payload in payloads:
        try:
            records.append(parse_record(payload))
        except RowError as error:
            errors.append(error)
    if not records:
        raise InputError(f"{place(0)}: {errors[0]}. None of the file's first rows can be read.")
    return records


def shape_of(sample: list[Record], columns: dict[str, str] | None, file: str) -> Shape:
    names = list(dict.fromkeys(name for record in sample for name in record if name != CONTINUES))
    _refuse_columnwise(sample, file)
    if columns:
        for role, source in columns.items():
            for name in columns_named_in(source):
                if name not in names:
                    raise MissingColumn(
                        f"data.columns takes {role} from a column {name}, which {file} does not have."
                        f"{did_you_mean(name, names)} Its columns are: {', '.join(names)}."
                    )
        return Shape(columns, detected=False)
    filled = [name for name in names if any(record.get(name) not in (None, "", []) for record in sample)]
    candidates = candidates_for(filled, sample) or candidates_for(names, sample)
    used = set(candidates[0].values()) if len(candidates) == 1 else _KNOWN
    images = image_column(sample)
    # Beside the images, their file names are common.
    used = {*used, *(name for name in IMAGE_COLUMNS if images and any(is_image(each.get(name)) for each in sample))}
    _refuse_media(sample, [name for name in filled if name not in used], file, holds_media)
    if images and (not candidates or {"text", "input_ids"} & candidates[0].keys()):
        _refuse_images_without_a_prompt(images["images"], [name for name in filled if name not in IMAGE_COLUMNS], file)
    if len(candidates) != 1:
        options = [each | images for each in candidates or guessed_columns(names, sample)]
        # Naming some columns would switch off those that detection takes by itself.
        options = [option | with_leftovers(Shape(option, detected=True), sample).optional for option in options[:6]]
        problem = "could be read in several ways" if candidates else "has no columns that ftpipe knows"
        choices = "\n".join(f"  {overrides_for(option)}" for option in options)
        if not candidates and len(filled) == 1 and filled[0] in _PROMPTS:
            choices += "\nPrompts without answers suit objective=grpo, or objective=distill objective.on_policy=true."
        raise InputError(
            f"{file} {problem}. Its columns are: {', '.join(names)}. Say which to use, such as:\n{choices}"
        )
    _refuse_media(sample, [name for name in filled if name == candidates[0].get("prompt")], file, _is_only_media)
    return Shape(candidates[0] | images, detected=True)


def candidates_for(names: list[str], sample: list[Record]) -> list[dict[str, str]]:
    found = [{"messages": name} for name in _CONVERSATIONS if name in names]
    prompts = [name for name in _PROMPTS if name in names and not (name == "input" and "instruction" in names)]
    if sides := next(({"chosen": a, "rejected": b} for a, b in _SIDES if a in names and b in names), None):
        if sides["chosen"] == "messages":
            return [sides]
        prompts += [option["messages"] for option in found]
        if not prompts or any(_begins_with_question(record.get(sides["chosen"])) for record in sample):
            # The other columns repeat what the sides hold, unless they hold an opening that the sides lack.
            prompts = [name for name in prompts if any(_is_opening(record.get(name)) for record in sample)]
        return [{"prompt": prompt, **sides} for prompt in prompts] or [sides]
    spans = [name for name in ("answers", "answer") if any(is_span(record.get(name)) for record in sample)]
    if spans and {"context", "question"} <= set(names):
        return [{"prompt": "{context}\n\n{question}", "answer": spans[0]}]
    answers = [name for name in ANSWERS if name in names]
    if not answers and PREDICTION in names:
        # What predict wrote. Beside a whole conversation or raw text, it is not certain to be meant.
        lacks_answer = all(
            roles_in(record.get(each["messages"]))[-1:] != ["assistant"] for each in found for record in sample
        )
        if lacks_answer and (prompts := prompts + [each["messages"] for each in found]):
            answers, found = [PREDICTION], []
    for prompt in prompts:
        for answer in answers:
            found.append({"prompt": prompt, "answer": answer})
            absorbed = "context" if prompt == "instruction" and "input" not in names else None
            extras = [name for name in (*_EVIDENCE, "text") if name in names and name != absorbed]
            for extra in extras:
                if not _repeats(sample, extra, (prompt, answer)):
                    found.append({"prompt": f"{{{extra}}} {{{prompt}}}", "answer": answer})
    if "text" in names and not any("prompt" in option for option in found):
        if answers and not found:
            found.append({"prompt": "text", "answer": answers[0]})
        found.append({"text": "text"})
    return found or [shape for shape in _OF_OTHER_TOOLS if set(shape.values()) <= set(names)][:1]


def roles_in(value: object) -> list[str]:
    try:
        turns = messages_in(value) or transcript(as_text(value)) or []
        return [message.role for message in read_messages(turns, Leftovers())[0]]
    except RowError:
        return []


def _begins_with_question(side: object) -> bool:
    return roles_in(side)[:1] in (["system"], ["user"])


def _is_opening(prompt: object) -> bool:
    return roles_in(prompt) == ["system"]


def _repeats(sample: list[Record], column: str, others: tuple[str, ...]) -> bool:
    """Return whether a column only restates others, as the ready-rendered `text` of many datasets does."""
    try:
        return all(
            as_text(record.get(other)).strip() in as_text(record.get(column)) for record in sample for other in others
        )
    except RowError:
        return False


def _refuse_columnwise(sample: list[Record], file: str) -> None:
    """Refuse a table saved as one object of columns, as pandas does by default. It would train as one row."""

    def is_column(value: object) -> bool:
        if isinstance(value, list):
            return len(value) > 1 and not any(isinstance(item, dict) for item in value)
        return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)

    if len(sample) == 1 and sample[0] and "input_ids" not in sample[0] and all(map(is_column, sample[0].values())):
        raise InputError(
            f"{file} holds a table column by column, not row by row. Save one object for each row; "
            'in pandas: to_json(path, orient="records", lines=True).'
        )


def _refuse_media(sample: list[Record], names: list[str], file: str, is_media: Callable[[object], bool]) -> None:
    for name in names:
        values = [record[name] for record in sample if record.get(name) not in (None, "", [])]
        if sum(map(is_media, values)) * 2 > len(values):
            raise InputError(f"{file}: {media_refusal(name, next(filter(is_media, values)))}.")


def _refuse_images_without_a_prompt(images: str, others: list[str], file: str) -> None:
    others = [name for name in others if not is_bookkeeping(name)]
    if len(others) <= 1 or {"text", "input_ids"} & {*others}:
        answer = others[0] if len(others) == 1 else "text" if "text" in others else "COLUMN"
        columns = {"prompt": f"{{{images}}}Describe the image.", "answer": answer, "images": images}
        raise InputError(
            f"{file} has images in the column {images}, but no prompt. Say what to ask of each, such as:\n"
            f"  {overrides_for(columns)}"
        )


def _is_only_media(value: object) -> bool:
    """Return whether a value is a bare media file name or its content. A prompt may mention a file."""
    return holds_media(value) and not (isinstance(value, str) and " " in value)


# A column that is added to each row, so that it reads as a training row does. No file's column is named with a NUL.
_STAND_IN = "\0answer"
_OF_THE_ANSWER = ("answer", "reasoning", "chosen", "rejected", "label")


@dataclass(frozen=True)
class PromptShape:
    shape: Shape

    @property
    def columns(self) -> dict[str, str]:
        return prompt_columns(self.shape.columns)

    def read(self, record: Record) -> Conversation | Pretokenized | None:
        """Return what precedes the answer, or None for a blank prompt."""
        content = self.shape.read({**record, _STAND_IN: "answer"})
        if not isinstance(content, Conversation):
            return content if isinstance(content, Pretokenized) else None
        return content.as_prompt()

    def optional(self, sample: list[Record]) -> dict[str, str]:
        found = with_leftovers(self.shape, [{**record, _STAND_IN: "answer"} for record in sample]).optional
        return prompt_columns(found)

    def unread(self, sample: list[Record]) -> list[str]:
        names: dict[str, None] = {}
        for record in sample:
            with suppress(RowError):
                left = self.shape.read_with_leftovers({**record, _STAND_IN: "answer"})[1]
                names |= {name: None for name, _ in left if name in record and name not in self.columns.values()}
        return list(names)


def prompt_columns(columns: dict[str, str]) -> dict[str, str]:
    """Return those of a whole row's columns that make its prompt."""
    own = {"prompt" if role == "text" else role: name for role, name in columns.items() if role not in _OF_THE_ANSWER}
    return own | {"messages": columns["chosen"]} if "chosen" in columns and "prompt" not in own else own


def detect_prompt(
    sample: list[Record], typed: dict[str, str] | None, trained_on: dict[str, str] | None, file: str
) -> PromptShape:
    """Take the user's columns, else the run's if the file has them, else the only ones that can be meant."""
    if typed:
        return _shape(sample, prompt_columns(typed), file, detected=False)
    with suppress(MissingColumn):
        if trained_on:
            return _shape(sample, prompt_columns(trained_on), file, detected=False)
    names = list(dict.fromkeys(name for record in sample for name in record))
    images = image_column(sample)
    asked = [name for name in names if name not in ANSWERS]
    found = candidates_for([*asked, "answer"], [{**record, "answer": record.get("answer") or "?"} for record in sample])
    options = list({str(own): own for own in map(prompt_columns, found)}.values())
    if (
        not options
        and len(others := [name for name in names if not is_bookkeeping(name) and name not in images.values()]) == 1
    ):
        options = [{"prompt": others[0]}]
    if len(options) != 1:
        problem = "could be read in several ways" if options else "has no column that ftpipe knows for a prompt"
        options = options or list(map(prompt_columns, guessed_columns(names, sample)))
        choices = "\n".join(f"  {overrides_for(each | images)}" for each in options[:6])
        raise InputError(
            f"{file} {problem}. Its columns are: {', '.join(names)}. Say which to use, such as:\n{choices}"
        )
    return _shape(sample, options[0] | images, file, detected=True)


def _shape(sample: list[Record], columns: dict[str, str], file: str, *, detected: bool) -> PromptShape:
    # This refuses a column that the file lacks.
    shape_of(sample, columns, file)
    return PromptShape(Shape(columns | {"answer": _STAND_IN} if "prompt" in columns else columns, detected))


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
