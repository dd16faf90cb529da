"""Generate an answer for each row of a file, and write a copy of the file with the answers in a new column."""

import shlex
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ftpipe.cli.arguments import positive, subcommand_parser
from ftpipe.commands.predict import CONFIDENCE, DEFAULT_LIMIT, GenerationOptions, Predictor, with_labels
from ftpipe.config.overrides import key_of
from ftpipe.data.prediction_files import OutputTable, PromptFile, check_suffix, prompt_files, write_rows
from ftpipe.data.rows.field_checks import overrides_for, unread_columns
from ftpipe.data.rows.records import (
    PREDICTION,
    Record,
    RowError,
    RowFilter,
    normalise_keys,
    normalise_name,
    parse_row,
)
from ftpipe.data.sequences import Prompt
from ftpipe.data.settings import FILTERED_COLUMNS
from ftpipe.data.sources.data_paths import folder_of
from ftpipe.open_model import OpenModel, open_model
from ftpipe.pipeline.atomic_files import remove_scratch, replacing, user_path
from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.unused_settings import refusal
from ftpipe.runs.run import REPORT

_OF_THE_DATA = (
    "path split subset revision encoding columns filter broken_rows system template_args max_pixels fetch_images"
)
_READS = ("seed", "engine", "eval.score", "eval.labels", *(f"data.{name}" for name in _OF_THE_DATA.split()))


def main(arguments: list[str]) -> int:
    parser = subcommand_parser("predict", __doc__)
    parser.add_argument("model", metavar="RUN|MODEL", help="a run folder, or a model's folder or Hub id")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="data.path=FILE, and such as device=mlx")
    parser.add_argument("--out", required=True, metavar="FILE", help="jsonl, json, csv, tsv, xlsx or parquet")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="0 is greedy (0)")
    parser.add_argument("--samples", type=positive, default=1, metavar="N", help="answers, and rows, for each row (1)")
    parser.add_argument("--max-new-tokens", type=positive, metavar="N", help=f"the longest answer ({DEFAULT_LIMIT})")
    parser.add_argument("--column", default=PREDICTION, metavar="NAME", help=f"the new column ({PREDICTION})")
    parser.add_argument("--confidence", action="store_true", help="add the probability that each label is right")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--choice", action="store_const", const=True, help="answer with the likeliest known label")
    how.add_argument("--no-choice", action="store_const", const=False, dest="choice", help="write freely")
    options = parser.parse_intermixed_args(arguments)
    typed, out = {key_of(line) for line in options.overrides}, user_path(options.out)
    generation = GenerationOptions(options.temperature, options.samples, options.max_new_tokens)
    generation.check()
    check_suffix(out)
    if "data.path" not in typed:
        raise InputError("Name the rows to answer with data.path=FILE.")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    if "seed" in typed and not options.temperature:
        raise InputError("seed has no effect on greedy answers. Remove it, or add --temperature 1.")
    with open_model(options.model, options.overrides, _READS, needs_answers=False) as model:
        config = model.context.config
        if config.eval.score not in (None, "choice") or (config.eval.score and options.choice is False):
            raise InputError(f"eval.score={config.eval.score} has no effect here. ftpipe eval scores answers.")
        choice = bool(config.eval.score) or options.choice
        generation = with_labels(replace(generation, seed=config.seed), model, choice, confidence=options.confidence)
        if generation.labels:
            undo = " --no-choice lets it write freely." if choice is None and not options.confidence else ""
            model.context.reporter.info(
                f"Each answer is the likeliest of {count(len(generation.labels), 'label')}.{undo}"
            )
        if calibration := generation.calibration:
            model.context.reporter.info(
                f"The confidence is calibrated on {count(calibration.rows, 'row')}. "
                f"To pick a threshold, see {Path(model.name, REPORT)}."
            )
        _predict_file(model, generation, out, options.column)
    return 0


def _predict_file(model: OpenModel, options: GenerationOptions, out: Path, column: str) -> None:
    """Write the rows of data.path to `out`, with further columns for their predictions and any confidences."""
    context, reporter = model.context, model.context.reporter
    files = prompt_files(context.data.sources, model.prompt_format.columns)
    if any(out.exists() and Path(each.name).exists() and out.samefile(each.name) for each in files):
        raise InputError(f"--out {out} is the file that is read. Choose another name.")
    for warning in dict.fromkeys(each for source in context.data.sources for each in source.encoding_warnings()):
        reporter.warn(warning)
    for line in dict.fromkeys(map(_describe_prompt, files)):
        reporter.info(line)
    with model.loaded() as loaded:
        predictor = Predictor(model, loaded)
        if predictor.format.system:
            reporter.info(f"System prompt: {predictor.format.system}")
        conditions = context.config.data.filter if any(key.startswith("data.filter") for key in model.typed) else None
        table = _InputRows(files, RowFilter(conditions), context.config.data.broken_rows == "skip", predictor, options)
        with reporter.progress("reading row") as bar:
            total, columns = 0, dict[str, None]()
            for total, (row, _) in enumerate(table.prompts(), 1):
                columns |= dict.fromkeys(row)
                bar.update(total)
        added = _new_columns(set(map(normalise_name, columns)), column, has_confidence=bool(options.calibration))
        _check_filter(table, set(map(normalise_name, columns)), total)
        is_from_csv = all(each.format == "csv" for each in files)
        layout = OutputTable([*columns], added, total * options.samples, table.rows, is_from_csv)
        remove_scratch(out.parent, is_shared=True, of=out.name)
        with replacing(out) as scratch, closing(predictor.answers(table.prompts(), total, options)) as answers:
            rows = (row | dict(zip(added, each, strict=False)) for row, own in answers for each in own)
            write_rows(scratch, out.suffix, layout, rows)
    reporter.info(
        f"Wrote {count(layout.rows, 'row')} to {out}, with the column{'s' if added[1:] else ''} {' and '.join(added)}."
    )
    # A run learns nothing from its own answers, and answers that were cut off would teach a model to stop there.
    may_teach = not (model.run or options.labels or predictor.cut_off) and model.prompt_format.is_chat
    if may_teach and (columns_to_train := _columns_to_train(files[0], column)):
        reporter.info(f"To train on them: ftpipe {shlex.quote(f'data.path={out}')} {columns_to_train}")


@dataclass(frozen=True)
class _InputRows:
    """The rows of the files to answer. Each method reads the files again, so no row stays in memory."""

    files: list[PromptFile]
    keep: RowFilter
    skips_broken_rows: bool
    predictor: Predictor
    options: GenerationOptions

    def rows(self) -> Iterator[Record]:
        return (row for _, _, row in self._read())

    def prompts(self) -> Iterator[tuple[Record, Prompt]]:
        for file, place, row in self._read():
            try:
                prompt = file.shape.read_prompt(normalise_keys(row)) if row else None
                yield row, self.predictor.prompt(prompt, self.options, folder_of(file.name))
            except RowError as error:
                self._refuse(place, error)
                yield row, Prompt(())

    def _read(self) -> Iterator[tuple[PromptFile, str, Record]]:
        """Yield each row with its file and location.

        A skipped broken row is yielded empty, to keep the rows aligned.
        """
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


def _check_filter(table: _InputRows, names: set[str], total: int) -> None:
    if not total:
        raise InputError("data.filter keeps no row. Widen it.")
    for name in table.keep.conditions.keys() - names:
        raise InputError(f"{refusal(f'data.filter.{name}', FILTERED_COLUMNS)}{did_you_mean(name, names)}")


def _new_columns(names: set[str], column: str, *, has_confidence: bool) -> list[str]:
    """Return the names of the prediction's column and any confidence's, given the `names` that the data has."""
    added = [column]
    if has_confidence:
        added.append(f"{column}_{CONFIDENCE}" if CONFIDENCE in {*names, normalise_name(column)} else CONFIDENCE)
    for name in added:
        if normalise_name(name) in names:
            raise InputError(f"The data has a column {name} already. Name another with --column {PREDICTION}_2.")
    return added


def _describe_prompt(file: PromptFile) -> str:
    names = unread_columns(file.shape)
    unread = f"; kept but not read: {', '.join(names)}" if names else ""
    return f"The prompt is {' and '.join(' '.join(each.split()) for each in file.shape.columns.values())}{unread}."


def _columns_to_train(file: PromptFile, column: str) -> str:
    """Return the data.columns overrides that train on the output file, with the predictions as answers."""
    columns = {"prompt" if role == "messages" else role: name for role, name in file.shape.columns.items()}
    return overrides_for({**columns, **file.shape.optional, "answer": column}) if "prompt" in columns else ""
