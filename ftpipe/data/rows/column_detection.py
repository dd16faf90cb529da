"""Detecting from a file's first rows which columns hold the prompt, the answer and so on."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, permutations
from statistics import median

from ftpipe.data.rows.column_roles import OPTIONAL_COLUMNS, Columns, Shape, columns_named_in, is_span, required_columns
from ftpipe.data.rows.field_checks import overrides_for, using_also, with_leftovers
from ftpipe.data.rows.images import IMAGE_COLUMNS, image_column, is_only_media, refuse_media, refuse_unread_media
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
from ftpipe.data.rows.row_types import LABELLED, PAIR, PROMPT, is_rating, parse_transcript
from ftpipe.data.rows.split_marks import marking_columns
from ftpipe.data.rows.unused_fields import OPTION, Leftovers, is_bookkeeping, is_verdict, names_a_class
from ftpipe.pipeline.errors import InputError, did_you_mean

SAMPLE_ROWS = 100
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "user", "human", "query", "problem", "input")
_ANSWERS = ("output", "completion", "answer", "response", "assistant", "solution")
# Columns that hold what an answer depends on. Leaving them out of the prompt would train the model to guess.
_EVIDENCE = ("context", "passage", "choices", "options")
_PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_messages", "rejected_messages"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
    ("response", "rejected_response"),
)
# Layouts that only one tool writes. They are tried when a file has none of the usual columns.
_RARE_LAYOUTS = (
    {"messages": "contents"},
    {"prompt": "request", "answer": "response"},
    {"prompt": "inputs", "answer": "outputs"},
    {"input_ids": "input_ids"},
)
_KNOWN_COLUMNS = {*_CONVERSATIONS, *_PROMPTS, *_ANSWERS, "text", *chain(*OPTIONAL_COLUMNS.values(), *_PAIR_COLUMNS)}
_ANSWER_ROLES = ("answer", "reasoning", "chosen", "rejected", "label")
# In characters. Longer texts may be documents to learn, with a category beside them.
_LONGEST_CLASS, _SHORT_TEXT = 60, 1000
# Columns whose values may repeat for another reason, such as the title of the document that a text is from.
_NO_LABELS = {*_PROMPTS, *chain(*OPTIONAL_COLUMNS.values()), "role", "speaker", "title", "document", "chapter", "page"}
_USUAL_LABELS = "label", "kto_tag"
# The row kinds that change how a file's columns are detected and read.
SPECIAL_KINDS = PROMPT, LABELLED
# Words that suggest a role for a column with an unknown name.
_HINTS = {
    "prompt": "prompt|question|instruction|query|input|request|problem|sentence|text|utterance|article|document",
    "answer": "answer|response|output|completion|reply|solution|target|label|category|intent|summary|translation",
    "chosen": "chosen|preferred|accepted|winner|better|good|positive",
    "rejected": "rejected|dispreferred|loser|worse|bad|negative",
}


class MissingColumn(InputError):
    """data.columns names a column that a file does not have."""


def expected_names(columns: Columns | None) -> set[str]:
    """Return the column names by which a table's header row is recognised."""
    return {name for source in columns.values() for name in columns_named_in(source)} if columns else _KNOWN_COLUMNS


def parse_sample(payloads: Sequence[Payload], first_place: str) -> list[Record]:
    """Parse a file's first rows, skipping broken ones. Raise if all of them are broken."""
    records, errors = [], []
    for payload in payloads:
        try:
            records.append(parse_record(payload))
        except RowError as error:
            errors.append(error)
    if not records:
        raise InputError(f"{first_place}: {errors[0]}. None of the file's first rows can be read.")
    return records


def detect_shape(
    sample: list[Record], columns: Columns | None, kind: str | None, file: str, later: Sequence[Payload] = ()
) -> Shape:
    """Detect which columns hold the prompt, the answer and so on from `sample`, a file's first rows."""
    detect = {PROMPT: _detect_prompt_only, LABELLED: _detect_rated, None: _detect_answered}[kind]
    # The `later` rows can reveal labels and unused fields that the first rows of a sorted file lack.
    if not (columns or kind) and (labelled := _texts_with_labels(sample, later)):
        refuse_media(sample, [labelled["prompt"]], file, is_only_media)
        return with_leftovers(Shape(labelled, detected=True, is_assumed=True), [*sample, *later])
    return with_leftovers(replace(detect(sample, columns, file), kind=kind), [*sample, *later])


def check_objective(shape: Shape, objective: str, row_kind: str, file: str) -> None:
    """Refuse a file whose rows are not of the kind that the objective trains on."""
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


def _named_shape(sample: list[Record], columns: Columns, file: str) -> Shape:
    """Check that the file has every column that data.columns names, and return that column mapping."""
    names = _column_names(sample)
    _refuse_columnwise(sample, file)
    for role, source in columns.items():
        for name in required_columns(source):
            if name not in names:
                raise MissingColumn(
                    f"data.columns takes {role} from a column {name}, which {file} does not have."
                    f"{did_you_mean(name, names)} Its columns are: {', '.join(names)}."
                )
    return Shape(columns, detected=False)


def _detect_answered(sample: list[Record], columns: Columns | None, file: str) -> Shape:
    if columns:
        return _named_shape(sample, columns, file)
    names = _column_names(sample)
    _refuse_columnwise(sample, file)
    filled = [name for name in names if any(record.get(name) not in (None, "", []) for record in sample)]
    candidates = _candidates(filled, sample) or _candidates(names, sample)
    used = set(candidates[0].values()) if len(candidates) == 1 else _KNOWN_COLUMNS
    images = image_column(sample)
    refuse_unread_media(sample, [name for name in filled if name not in used], file)
    if images and (not candidates or {"text", "input_ids"} & candidates[0].keys()):
        _refuse_images_without_a_prompt(images["images"], [name for name in filled if name not in IMAGE_COLUMNS], file)
    if len(candidates) != 1:
        options = [each | images for each in candidates or _guess_columns(names, sample)]
        # Setting data.columns turns off the detection of optional columns, so each suggestion names those too.
        options = [option | with_leftovers(Shape(option, detected=True), sample).optional for option in options[:6]]
        problem = "could be read in several ways" if candidates else "has no columns that ftpipe knows"
        message = _ask_for_columns(file, problem, names, options)
        if not candidates and len(filled) == 1 and filled[0] in _PROMPTS:
            message += "\nPrompts without answers suit objective=grpo, or objective=distill objective.on_policy=true."
        raise InputError(message)
    refuse_media(sample, [name for name in filled if name == candidates[0].get("prompt")], file, is_only_media)
    return Shape(candidates[0] | images, detected=True)


def _texts_with_labels(sample: list[Record], later: Sequence[Payload] = ()) -> Columns | None:
    """Return the columns of a file that has just texts and their labels, unless its names say how to read it."""
    marks = marking_columns(sample, used=_KNOWN_COLUMNS)
    names = [name for name in _column_names(sample) if not is_bookkeeping(name) and name not in marks]
    if len(names) != 2 or image_column(sample):
        return None
    if (candidates := _candidates(names, sample)) and {"text": "text"} not in candidates:
        return None
    records = list(sample)
    for payload in later:
        with suppress(RowError):
            records.append(parse_record(payload))
    found = [{"prompt": a, "answer": b} for a, b in permutations(names) if _holds_labels(records, b, of=a)]
    return found[0] if len(found) == 1 else None


def _holds_labels(records: list[Record], name: str, *, of: str) -> bool:
    """Return whether the column `name` plainly holds class labels of the texts in the column `of`."""
    texts, values = ([each[key] for each in records if each.get(key) not in (None, "")] for key in (of, name))
    if not (texts and values) or names_a_class(of) or name in _NO_LABELS:
        return False
    if any(isinstance(each, dict | list) for each in (*texts, *values)) or _holds_messages(texts[0]):
        return False
    labels, are_short_texts = set(map(str, values)), median(len(str(each)) for each in texts) <= _SHORT_TEXT
    are_few = 1 < len(labels) <= len(values) / 2 and 2 * len(labels) <= len(set(texts))
    # Any two of these will do, so a small file, or one of many labels, is recognized by its column's name.
    signs = are_few + names_a_class(name) + are_short_texts
    return signs >= 2 and max(map(len, labels)) <= _LONGEST_CLASS and any(isinstance(each, str) for each in texts)


def _detect_prompt_only(sample: list[Record], columns: Columns | None, file: str) -> Shape:
    if columns:
        _named_shape(sample, columns, file)
        return Shape(_with_reference(prompt_columns(columns), columns.get("answer")), detected=False)
    names = _column_names(sample)
    if "answer" in names and "solution" in names:
        # The final answer is the reference, not the worked solution.
        names.remove("solution")
    answered = [each for each in _candidates(names, sample) if "answer" in each]
    if len(answered) == 1:
        return Shape(answered[0] | image_column(sample), detected=True)
    if answered:
        # This raises an error that lists the ways to read the file.
        _detect_answered(sample, None, file)
    found = detect_prompt(sample, None, None, file).columns
    is_open = "messages" in found and _lacks_answer(sample, found["messages"])
    answer = next((name for name in _ANSWERS if name in names and is_open), None)
    return Shape(_with_reference(found, answer), detected=True)


def _with_reference(columns: Columns, answer: str | None) -> Columns:
    if not answer:
        return columns
    return {"prompt" if role == "messages" else role: name for role, name in columns.items()} | {"answer": answer}


def _detect_rated(sample: list[Record], columns: Columns | None, file: str) -> Shape:
    shape = _detect_answered(sample, {role: name for role, name in (columns or {}).items() if role != "label"}, file)
    if shape.is_pair or shape.is_text:
        other = "Use objective=dpo for pairs, or name" if shape.is_pair else "Name"
        raise MissingColumn(
            f"objective=kto needs answers that are rated good or bad, but {file} is read as {shape.describe()}. "
            f"{other} the columns: data.columns.prompt=COLUMN data.columns.answer=COLUMN data.columns.label=COLUMN"
        )
    label = (columns or {}).get("label") or _label_column(sample, file)
    shape = replace(shape, columns=_named_shape(sample, shape.columns | {"label": label}, file).columns)
    values = {comparable(record.get(normalise_name(label))) for record in sample}
    # Skipping star ratings as broken rows would keep only the one-star rows, and read those as good.
    if len(scores := sorted(each for each in values if isinstance(each, float) and not is_rating(each))) > 1:
        raise InputError(
            f"{file}: the column {label} holds scores, such as {scores[0]:g} and {scores[-1]:g}. "
            "Add a column that says which of them are good, as true or false, and name it with data.columns.label."
        )
    return shape


def _label_column(sample: list[Record], file: str) -> str:
    names = _column_names(sample)
    found = [name for name in _USUAL_LABELS if name in names] or [
        name for name in names if is_verdict(name) and all(is_rating(record.get(name)) for record in sample)
    ]
    if len(found) != 1:
        raise InputError(
            f"{file} has {'several columns' if found else 'no column'} that ftpipe knows for a rating of true or "
            f"false. Its columns are: {', '.join(names)}. Say which to use: data.columns.label=COLUMN"
        )
    return found[0]


def detect_prompt(sample: list[Record], typed: Columns | None, trained_on: Columns | None, file: str) -> Shape:
    """Choose a file's prompt columns: from data.columns, else the ones used in training, else by detection."""
    if typed:
        return with_leftovers(_named_shape(sample, prompt_columns(typed), file), sample)
    if trained_on:
        with suppress(MissingColumn):
            return with_leftovers(_named_shape(sample, prompt_columns(trained_on), file), sample)
    names, images = _column_names(sample), image_column(sample)
    # Only whole rows are detected, so give these rows an answer.
    answered = [{**record, "answer": record.get("answer") or "?"} for record in sample]
    found = _candidates([*(name for name in names if name not in _ANSWERS), "answer"], answered)
    options = list({str(columns): columns for columns in map(prompt_columns, found)}.values())
    others = [name for name in names if not is_bookkeeping(name) and name not in images.values()]
    if not options and len(others) == 1:
        options = [{"prompt": others[0]}]
    if not options and (labelled := _texts_with_labels(sample)):
        options = [prompt_columns(labelled)]
    if len(options) != 1:
        problem = "could be read in several ways" if options else "has no column that ftpipe knows for a prompt"
        options = options or list(map(prompt_columns, _guess_columns(names, sample)))
        raise InputError(_ask_for_columns(file, problem, names, [each | images for each in options[:6]]))
    return with_leftovers(replace(_named_shape(sample, options[0] | images, file), detected=True), sample)


def prompt_columns(columns: Columns) -> Columns:
    """Reduce a column mapping to the columns that make up the prompt."""
    kept = {"prompt" if role == "text" else role: name for role, name in columns.items() if role not in _ANSWER_ROLES}
    return kept | {"messages": columns["chosen"]} if "chosen" in columns and "prompt" not in kept else kept


def _candidates(names: list[str], sample: list[Record]) -> list[Columns]:
    """Return every plausible way to read these columns, each as a mapping such as {"prompt": "question", ...}."""
    found = [{"messages": name} for name in _CONVERSATIONS if name in names]
    prompts = [name for name in _PROMPTS if name in names and not (name == "input" and "instruction" in names)]
    if sides := next(({"chosen": a, "rejected": b} for a, b in _PAIR_COLUMNS if a in names and b in names), None):
        if sides["chosen"] == "messages":
            return [sides]
        prompts += [option["messages"] for option in found]
        if not prompts or any(roles[:1] in (["system"], ["user"]) for roles in _roles_in(sample, sides["chosen"])):
            # The chosen column holds the prompt itself, so another column counts only if it is a system prompt.
            prompts = [name for name in prompts if ["system"] in _roles_in(sample, name)]
        return [{"prompt": prompt, **sides} for prompt in prompts] or [sides]
    spans = [name for name in ("answers", "answer") if any(is_span(record.get(name)) for record in sample)]
    if spans and {"context", "question"} <= set(names):
        return [{"prompt": "{context}\n\n{question}", "answer": spans[0]}]
    answers = [name for name in _ANSWERS if name in names]
    if not answers and PREDICTION in names:
        # predict's output column is the answer, unless the rows are raw text or already end with an answer.
        lacks_answer = all(_lacks_answer(sample, each["messages"]) for each in found)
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
    return found or [shape for shape in _RARE_LAYOUTS if set(shape.values()) <= set(names)][:1]


def _roles_in(sample: list[Record], column: str) -> Iterator[list[str]]:
    """Yield the speakers (user, assistant, ...) in each row's `column`, or [] where it holds no conversation."""
    for record in sample:
        try:
            turns = messages_in(record.get(column)) or parse_transcript(as_text(record.get(column))) or []
            yield [message.role for message in read_messages(turns, Leftovers())[0]]
        except RowError:
            yield []


def _lacks_answer(sample: list[Record], column: str) -> bool:
    return all(roles[-1:] != ["assistant"] for roles in _roles_in(sample, column))


def _repeats(sample: list[Record], column: str, others: tuple[str, ...]) -> bool:
    """Return whether, in every row, the text in `column` contains the text of all the columns in `others`."""
    # Many datasets have a `text` column that only holds the prompt and answer already rendered.
    try:
        return all(
            as_text(record.get(other)).strip() in as_text(record.get(column)) for record in sample for other in others
        )
    except RowError:
        return False


def _column_names(sample: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in sample for name in record if name != CONTINUES))


def _guess_columns(names: list[str], sample: list[Record]) -> list[Columns]:
    """Guess values of data.columns to suggest in an error message, writing COLUMN where there is no good guess."""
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


def _holds_messages(value: object) -> bool:
    with suppress(RowError):
        return isinstance(turns := messages_in(value), list) and len(turns) > 1
    return False


def _ask_for_columns(file: str, problem: str, names: list[str], options: list[Columns]) -> str:
    choices = "\n".join(f"  {overrides_for(option)}" for option in options)
    return f"{file} {problem}. Its columns are: {', '.join(names)}. Say which to use, such as:\n{choices}"


def _refuse_columnwise(sample: list[Record], file: str) -> None:
    """Refuse JSON saved column by column (pandas' default), which would be read as a single row."""

    def is_column(value: object) -> bool:
        if isinstance(value, list):
            return len(value) > 1 and not any(isinstance(item, dict) for item in value)
        return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)

    if len(sample) == 1 and sample[0] and "input_ids" not in sample[0] and all(map(is_column, sample[0].values())):
        raise InputError(
            f"{file} holds a table column by column, not row by row. Save one object for each row; "
            'in pandas: to_json(path, orient="records", lines=True).'
        )


def _refuse_images_without_a_prompt(images: str, others: list[str], file: str) -> None:
    others = [name for name in others if not is_bookkeeping(name)]
    if len(others) <= 1 or {"text", "input_ids"} & {*others}:
        answer = others[0] if len(others) == 1 else "text" if "text" in others else "COLUMN"
        columns = {"prompt": f"{{{images}}}Describe the image.", "answer": answer, "images": images}
        raise InputError(
            f"{file} has images in the column {images}, but no prompt. Say what to ask of each, such as:\n"
            f"  {overrides_for(columns)}"
        )
