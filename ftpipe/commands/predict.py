"""A file in, and the same file with predictions out, for `ftpipe predict`."""

import shlex
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ftpipe.commands.predicting import Predictor, Wanted
from ftpipe.commands.usable import Usable
from ftpipe.data.prediction_files import OutputTable, PromptFile, prompt_files, write_rows
from ftpipe.data.rows.field_checks import overrides_for
from ftpipe.data.rows.records import PREDICTION, Record, RowError, RowFilter, normalise_keys, normalise_name, parse_row
from ftpipe.data.sequences import Prompt
from ftpipe.data.settings import FILTERED_COLUMNS
from ftpipe.data.sources.source import folder_of
from ftpipe.pipeline.applicability import refusal
from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.files import remove_scratch, replacing
from ftpipe.pipeline.reporting import count


def predict_file(model: Usable, typed: Collection[str], wanted: Wanted, out: Path, column: str) -> None:
    context, reporter = model.context, model.context.reporter
    files = prompt_files(context.data.sources, model.tokens.columns)
    if any(out.exists() and Path(each.name).exists() and out.samefile(each.name) for each in files):
        raise InputError(f"--out {out} is the file that is read. Choose another name.")
    for warning in dict.fromkeys(each for source in context.data.sources for each in source.encoding_warnings()):
        reporter.warn(warning)
    for line in dict.fromkeys(map(_described, files)):
        reporter.info(line)
    with model.loaded() as loaded:
        predictor = Predictor(model, loaded, typed)
        if predictor.format.system:
            reporter.info(f"System prompt: {predictor.format.system}")
        conditions = context.config.data.filter if any(key.startswith("data.filter") for key in typed) else None
        table = _Table(files, RowFilter(conditions), context.config.data.broken_rows == "skip", predictor, wanted)
        with reporter.progress("reading row") as bar:
            total, columns = 0, dict[str, None]()
            for total, (row, _) in enumerate(table.prompts(), 1):
                columns |= dict.fromkeys(row)
                bar.update(total)
        _check_columns(table, set(map(normalise_name, columns)), column, total)
        is_from_csv = all(each.format == "csv" for each in files)
        layout = OutputTable([*columns, column], total * wanted.samples, table.rows, is_from_csv)
        remove_scratch(out.parent, is_shared=True, of=out.name)
        with replacing(out) as scratch, closing(predictor.answers(table.prompts(), total, wanted)) as answers:
            write_rows(scratch, out.suffix, layout, ({**row, column: text} for row, own in answers for text in own))
    reporter.info(f"Wrote {count(layout.rows, 'row')} to {out}, with the column {column}.")
    if not wanted.labels and model.tokens.is_chat and (columns_to_train := _columns_to_train(files[0], column)):
        reporter.info(f"To train on them: ftpipe {shlex.quote(f'data.path={out}')} {columns_to_train}")


@dataclass(frozen=True)
class _Table:
    files: list[PromptFile]
    keep: RowFilter
    skips_broken_rows: bool
    predictor: Predictor
    wanted: Wanted

    def rows(self) -> Iterator[Record]:
        return (row for _, _, row in self._read())

    def prompts(self) -> Iterator[tuple[Record, Prompt]]:
        for file, place, row in self._read():
            try:
                prompt = file.shape.read(normalise_keys(row)) if row else None
                yield row, self.predictor.prompt(prompt, self.wanted, folder_of(file.name))
            except RowError as error:
                self._refuse(place, error)
                yield row, Prompt(())

    def _read(self) -> Iterator[tuple[PromptFile, str, Record]]:
        """Yield the rows as they are written. A skipped one is empty, so that the others keep their places."""
        for file in self.files:
            for place, payload in file.rows():
                try:
                    row = parse_row(payload)
                except RowError as error:
                    self._refuse(place, error)
                    row = {}
                if self.keep.keeps(normalise_keys(row)):
                    yield file, place, row

    def _refuse(self, place: str, error: RowError) -> None:
        if not self.skips_broken_rows:
            raise InputError(
                f"{place}: {error}. Fix it, or add data.broken_rows=skip to leave such rows without a prediction."
            ) from None


def _check_columns(table: _Table, names: set[str], column: str, total: int) -> None:
    if not total:
        raise InputError("data.filter keeps no row. Widen it.")
    for name in table.keep.conditions.keys() - names:
        raise InputError(f"{refusal(f'data.filter.{name}', FILTERED_COLUMNS)}{did_you_mean(name, names)}")
    if normalise_name(column) in names:
        raise InputError(f"The data has a column {column} already. Name another with --column {PREDICTION}_2.")


def _described(file: PromptFile) -> str:
    unread = f"; kept but not read: {', '.join(file.unread)}" if file.unread else ""
    return f"The prompt is {' and '.join(' '.join(each.split()) for each in file.shape.columns.values())}{unread}."


def _columns_to_train(file: PromptFile, column: str) -> str:
    columns = {"prompt" if role == "messages" else role: name for role, name in file.shape.columns.items()}
    return overrides_for({**columns, **file.optional, "answer": column}) if "prompt" in columns else ""
