"""Reading sources row by row, with their columns as they are written, for a command that writes each row out again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from ftpipe.data.rows.detection import SAMPLE_ROWS, expected_names, parse_sample
from ftpipe.data.rows.prompts import PromptShape, detect_prompt, prompt_columns
from ftpipe.data.rows.records import Payload
from ftpipe.data.sources.locating import Source
from ftpipe.data.sources.opening import BINARY_FORMATS, open_text
from ftpipe.data.sources.reading import read_rows


@dataclass(frozen=True)
class PromptFile:
    source: Source
    number: int
    shape: PromptShape
    # The columns that are no part of the prompt.
    unread: list[str]
    # The optional columns that detection takes, such as a system prompt.
    optional: dict[str, str]
    # Which of its rows lie in the split's range, or None for all.
    wanted: range | None = None

    @property
    def name(self) -> str:
        return self.source.files[self.number]

    @property
    def format(self) -> str:
        return self.source.formats[self.number]

    def rows(self) -> Iterator[tuple[str, Payload]]:
        """Yield each row with its place."""
        unit, rows = "row" if self.format in BINARY_FORMATS else "line", _rows(self.source, self.number)
        with self.source.watch.reading():
            for line, payload in rows if self.wanted is None else islice(rows, self.wanted.start, self.wanted.stop):
                yield f"{self.name}, {unit} {line}", payload


def prompt_files(sources: Sequence[Source], trained_on: dict[str, str] | None) -> list[PromptFile]:
    """Detect each file's prompt. `trained_on` are the columns that a run was trained on."""
    files = []
    for given in sources:
        # A table's header is found by these names.
        source = replace(given, columns=_header_names(given.columns, trained_on))
        own = [
            each for number in range(len(source.files)) if (each := _file(source, number, given.columns, trained_on))
        ]
        if any(source.row_range):
            own = _in_range(own, source)
        if not own:
            raise source.no_rows()
        files += own
    return files


def _header_names(typed: dict[str, str] | None, trained_on: dict[str, str] | None) -> dict[str, str] | None:
    names = expected_names(prompt_columns(typed)) if typed else expected_names(None) | expected_names(trained_on)
    return {name: name for name in names}


def _file(source: Source, number: int, typed: dict[str, str] | None, run: dict[str, str] | None) -> PromptFile | None:
    if not (head := list(islice(_rows(source, number), SAMPLE_ROWS))):
        return None
    name = source.files[number]
    sample = parse_sample([payload for _, payload in head], lambda at: f"{name}, line {head[at][0]}")
    shape = detect_prompt(sample, typed, run, name)
    return PromptFile(source, number, shape, shape.unread(sample), shape.optional(sample))


def _in_range(files: list[PromptFile], source: Source) -> list[PromptFile]:
    sizes = [sum(1 for _ in each.rows()) for each in files]
    wanted, kept = source.rows_in_range(sum(sizes)), []
    for at, each in enumerate(files):
        before = sum(sizes[:at])
        if own := range(max(wanted.start - before, 0), min(wanted.stop - before, sizes[at])):
            kept.append(replace(each, wanted=own))
    return kept


def _rows(source: Source, number: int) -> Iterator[tuple[int, Payload]]:
    if source.formats[number] != "text":
        yield from read_rows(source, number, as_written=True)
        return
    # Training takes a text file as one document. Here each line is a prompt.
    with open_text(source.files[number], source.encodings[number].codec) as file:
        yield from ((at, {"text": line.rstrip("\n")}) for at, line in enumerate(file, 1) if line.strip())
