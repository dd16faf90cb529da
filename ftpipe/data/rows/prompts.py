"""Rows without their answers: which columns make the prompt, and the conversation that the model is to answer."""

from contextlib import suppress
from dataclasses import dataclass

from ftpipe.data.messages import Conversation
from ftpipe.data.rows.accounting import with_leftovers
from ftpipe.data.rows.detection import ANSWERS, MissingColumn, candidates_for, shape_of
from ftpipe.data.rows.images import image_column
from ftpipe.data.rows.leftovers import is_bookkeeping
from ftpipe.data.rows.records import Pretokenized, Record, RowError
from ftpipe.data.rows.shapes import Shape
from ftpipe.data.rows.suggestions import guessed_columns, overrides_for
from ftpipe.pipeline.errors import InputError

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
