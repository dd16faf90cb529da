"""Answering the rows of data.path, and writing them back with their predictions: the work of `ftpipe predict`."""

import errno
import glob
import json
import re
import shlex
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from ftpipe.commands.predict import CONFIDENCE, GenerationOptions, Prediction, Predictor
from ftpipe.config.overrides import literal
from ftpipe.data.predictions.files import Output, PromptFile, header_names, prompt_files
from ftpipe.data.predictions.sheets import SheetTable
from ftpipe.data.predictions.table import Added, Entry
from ftpipe.data.rows.field_checks import overrides_for, unread_columns
from ftpipe.data.rows.records import PREDICTION, RowError, RowFilter, normalise_keys, normalise_name, parse_record
from ftpipe.data.sequences import Prompt
from ftpipe.data.settings import FILTERED_COLUMNS
from ftpipe.data.sources.data_paths import Source, dataset_items
from ftpipe.data.sources.source_notes import check_files
from ftpipe.open_model import OpenModel
from ftpipe.pipeline.atomic_files import remove_scratch, replacing, user_path
from ftpipe.pipeline.errors import NO_ROOM, FtpipeError, InputError, did_you_mean, explain_write_failures, is_in_use
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.unused_settings import refusal
from ftpipe.runs.run import BEST, CHECKPOINT, CONFIG, METRICS, RECORD, Run

CUT_OFF = "cut_off"
_PLAIN_TEXT = re.compile(r"[/A-Za-z][\w./-]*")
_ENCODINGS = {"utf-8-sig": "UTF-8 with a byte-order mark", "utf-16": "UTF-16"}


def predict_file(model: OpenModel, options: GenerationOptions, out: Path, column: str) -> None:
    """Write the rows of data.path to `out`, with further columns for their predictions and what is known of them."""
    context, reporter = model.context, model.context.reporter
    sources, trained_on = context.data.sources, model.prompt_format.columns
    _check_not_needed(out, model, sources)
    as_read = [replace(each, columns={name: name for name in header_names(each, trained_on)}) for each in sources]
    check_files(as_read, [], context.config.data, context.store, reporter, trains=False)
    files = prompt_files(sources, trained_on)
    for line in dict.fromkeys(map(_describe_prompt, files)):
        reporter.info(line)
    with model.loaded() as loaded:
        predictor = Predictor(model, loaded)
        if predictor.format.system:
            reporter.info(f"System prompt: {predictor.format.system}")
        conditions = context.config.data.filter if any(key.startswith("data.filter") for key in model.typed) else None
        rows = _InputRows(files, RowFilter(conditions), context.config.data.broken_rows == "skip", predictor, options)
        output = _survey(rows, out, model)
        names = _new_names(output.columns, column)
        with _writing(out) as scratch, TemporaryFile("w+", encoding="utf-8", dir=out.parent) as spool:
            with closing(rows.answers(sum(output.is_kept), context.store.root)) as answers:
                added = _spooled(answers, spool, output, names)
            with ExitStack() as watching:
                for source in sources:
                    watching.enter_context(source.watch.reading())
                encoding = output.write(scratch, added)
    listed = " and ".join(added.columns)
    reporter.info(
        f"Wrote {count(output.rows, 'row')} to {out}, with the column{'s' * (len(added.columns) > 1)} {listed}."
    )
    if encoding:
        reporter.info(f"It is in {_ENCODINGS[encoding]}, so that a spreadsheet shows every character of the answers.")
    if out.suffix.lower() == ".xlsx" and not output.is_copy and isinstance(files[0].table, SheetTable):
        reporter.info(
            "It is a new workbook with the sheet's values. Its formulas and other sheets are in the input only."
        )
    # A run learns nothing from its own answers.
    may_teach = not (model.run or options.labels) and model.prompt_format.is_chat and predictor.whole
    if may_teach and (command := _command_to_train(model, rows, output, added, keeps_encoding=not encoding)):
        reporter.info(f"To train on them: {command}")


@contextmanager
def _writing(out: Path) -> Iterator[Path]:
    """Yield a temporary path that then becomes `out`, and explain a folder that has no room or takes no files."""
    try:
        remove_scratch(out.parent, is_shared=True, of=out.name)
        with replacing(out) as scratch:
            yield scratch
    except OSError as error:
        folder = out.absolute().parent
        if error.errno in NO_ROOM:
            raise FtpipeError(
                f"The disk is full: no room to write {out.name} in {folder}. Any earlier file there is unchanged, and "
                "what has been predicted is kept. Free some space and run the same command again, or point --out at "
                "a larger disk."
            ) from error
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST) and not is_in_use(error):
            raise InputError(f"Cannot write {out.name} in {folder}: {error.strerror}. Choose another --out.") from error
        raise


def _check_not_needed(out: Path, model: OpenModel, sources: list[Source]) -> None:
    """Refuse to write over the input, or over what a run or a model consists of or was trained on."""
    target = out.resolve()

    def is_among(paths: Iterable[str | Path]) -> bool:
        return out.exists() and any(Path(path).exists() and out.samefile(path) for path in paths)

    def refuse(what: str) -> InputError:
        return InputError(f"--out {out} {what}. Choose another name, such as --out {PREDICTION}s{out.suffix}.")

    if is_among(file for source in sources for file in source.files):
        raise refuse("is the file that is read")
    # The path as typed counts too, since a file in a run's folder may be a link.
    if owner := _run_owning(target) or _run_owning(out.parent.resolve() / out.name):
        raise refuse(f"belongs to the run {owner}")
    if is_among(model.context.model.folder.glob("*.json")):
        raise refuse(f"belongs to the model {model.context.model.name}")
    for path, what in chain(_data_of(model.run), _data_of_other_runs(model.run) if out.exists() else ()):
        # A new file there would change the run's data too.
        if path.is_dir() and target.is_relative_to(path.resolve()):
            raise InputError(f"--out {out} lies in {path}, {what}. Choose another folder.")
        pattern = Path(glob.escape(str(path)), "**") if path.is_dir() else path
        if is_among(chain([path], glob.iglob(str(pattern), recursive=True))):  # noqa: PTH207
            raise refuse(f"is {what}")


def _run_owning(path: Path) -> Path | None:
    """Return the folder of the run that has written this path, or may write it."""
    for folder in path.parents:
        if "train_key" in (record := Run(folder).record):
            written = {Path(name).parts[0] for name in record.get("written", {})}
            first = path.relative_to(folder).parts[0].lower()
            if first in (RECORD, CONFIG, METRICS, CHECKPOINT, BEST, "evaluations", *written) or first.startswith(
                "step-"
            ):
                return folder
    return None


def _data_of(run: Run | None) -> Iterator[tuple[Path, str]]:
    """Yield the training and evaluation data of a run and of those that it builds on, each with what it is."""
    while run:
        for key in ("data.path", "data.eval_path"):
            for item in dataset_items(run.value(key) or [], {}):
                yield user_path(run.relocated(str(user_path(item["path"])))), f"the {key} of the run {run.path}"
        run = run.parent


def _data_of_other_runs(run: Run | None) -> Iterator[tuple[Path, str]]:
    """Yield the data of the runs and sweeps' trials that are in the default folder for runs, or beside `run`."""
    for folder in {Path("runs"), *([run.path.parent] if run else [])}:
        for record in chain(folder.glob(f"*/{RECORD}"), folder.glob(f"*/*/{RECORD}")):
            # A damaged run must not keep another model from answering.
            with suppress(InputError):
                yield from _data_of(other if "train_key" in (other := Run(record.parent)).record else None)


@dataclass(frozen=True)
class _InputRows:
    """The rows of the files to answer. Each method reads the files again, so no row stays in memory."""

    files: list[PromptFile]
    keep: RowFilter
    skips_broken_rows: bool
    predictor: Predictor
    options: GenerationOptions
    # How many rows could not be read, by file.
    broken: Counter[str] = field(default_factory=Counter)

    def answers(self, total: int, cache: Path) -> Generator[list[Prediction], None, None]:
        """Yield the answers to each row that is kept."""
        prompts = ((entry, prompt) for _, entry, prompt in self.read() if prompt is not None)
        # The output is written in between, and may be on another disk.
        with explain_write_failures(cache), closing(self.predictor.answers(prompts, total, self.options)) as answers:
            yield from (own for _, own in answers)

    def read(self) -> Iterator[tuple[PromptFile, Entry, Prompt | None]]:
        """Yield each entry with its prompt, which is empty for a blank or broken row, and None for one left out."""
        for file in self.files:
            for entry, is_wanted in file.entries():
                try:
                    prompt = self._prompt(file, entry) if is_wanted else None
                except RowError as error:
                    if not self.skips_broken_rows:
                        raise InputError(
                            f"{file.place(entry)}: {error}. Fix it, or add data.broken_rows=skip to leave such rows "
                            "without a prediction."
                        ) from None
                    self.broken[file.table.location] += 1
                    prompt = Prompt(())
                yield file, entry, prompt

    def _prompt(self, file: PromptFile, entry: Entry) -> Prompt | None:
        if entry.payload is None:
            return Prompt(()) if self.keep.keeps(normalise_keys(file.table.values(entry))) else None
        if not self.keep.keeps(record := parse_record(entry.payload)):
            return None
        return self.predictor.prompt(file.shape.read_prompt(record) if record else None, self.options, _images_of(file))


def _images_of(file: PromptFile) -> str:
    return file.table.source.image_folder(file.table.location)


def _survey(rows: _InputRows, out: Path, model: OpenModel) -> Output:
    """Check every row before anything is generated, and find the columns and which rows are kept."""
    columns, is_kept = dict[str, None](), bytearray()
    with model.context.reporter.progress("reading row") as bar:
        for file, entry, prompt in rows.read():
            is_kept.append(prompt is not None)
            columns |= dict.fromkeys(file.table.values(entry))
            bar.update(len(is_kept))
    if not any(is_kept):
        raise InputError("data.filter keeps no row. Widen it.")
    names = set(map(normalise_name, columns))
    for name in rows.keep.conditions.keys() - names:
        raise InputError(f"{refusal(f'data.filter.{name}', FILTERED_COLUMNS)}{did_you_mean(name, names)}")
    output = Output(out, [file.table for file in rows.files], list(columns), is_kept, rows.options.samples)
    output.check()
    return output


def _new_names(columns: list[str], column: str) -> tuple[str, str, str]:
    """Name the columns for a prediction, its confidence and its being cut off, given the `columns` of the data."""
    taken = set(map(normalise_name, columns))
    if not column.strip():
        raise InputError(f"--column needs a name, such as --column {PREDICTION}.")
    confidence, cut_off = (
        f"{column}_{name}" if name in {*taken, normalise_name(column)} else name for name in (CONFIDENCE, CUT_OFF)
    )
    for name in (column, confidence, cut_off):
        if normalise_name(name) in taken:
            free = next(each for at in range(2, len(taken) + 3) if (each := f"{PREDICTION}_{at}") not in taken)
            raise InputError(f"The data has a column {name} already. Name another with --column {free}.")
    return column, confidence, cut_off


def _spooled(answers: Iterable[list[Prediction]], spool: IO[str], output: Output, names: tuple[str, ...]) -> Added:
    """Keep all answers in a file, since they decide which columns the output has, and in which encoding."""
    characters, used = set[str](), {0}
    for own in answers:
        spool.write(json.dumps(own) + "\n")
        for each in own:
            characters.update(each.text or "")
            used |= {at for at, is_used in ((1, each.confidence is not None), (2, each.is_cut_off)) if is_used}
    fields = sorted(used)

    def read() -> Iterator[list[list[Any]]]:
        spool.seek(0)
        for is_kept in output.is_kept:
            yield [[each[at] for at in fields] for each in json.loads(spool.readline())] if is_kept else []

    columns: dict[str, type] = {names[at]: (str, float, bool)[at] for at in fields}
    return Added(columns, read, "".join([*characters, *columns]))


def _describe_prompt(file: PromptFile) -> str:
    names = unread_columns(file.shape)
    unread = f"; kept but not read: {', '.join(names)}" if names else ""
    return f"The prompt is {' and '.join(' '.join(each.split()) for each in file.shape.columns.values())}{unread}."


def _command_to_train(model: OpenModel, rows: _InputRows, output: Output, added: Added, *, keeps_encoding: bool) -> str:
    """Return the command that trains on the output's whole predictions, or "" if no one command would."""
    file, (answer, *marks) = rows.files[0], added.columns
    columns = {"prompt" if role == "messages" else role: name for role, name in file.shape.columns.items()}
    image_folders = {Path(_images_of(each)).resolve() for each in rows.files if each.shape.has_images}
    if "prompt" not in columns or len(image_folders) > 1:
        return ""
    settings: dict[str, Any] = {"data.path": output.path.absolute()}
    if output.is_copy and isinstance(file.table, SheetTable):
        settings["data.subset"] = file.table.sheet.name
    if output.is_copy and keeps_encoding and not file.table.codec.startswith("utf"):
        settings["data.encoding"] = file.table.codec
    if image_folders:
        # The default model reads no images.
        settings |= {"data.images_dir": min(image_folders), "model.name": model.context.model.name}
    if model.context.config.data.fetch_images:
        settings["data.fetch_images"] = True
    if rows.broken:
        settings["data.broken_rows"] = "skip"
    settings |= {f"data.filter.{normalise_name(name)}": False for name in marks}
    overrides = shlex.join(f"{key}={literal(value, _written)}" for key, value in settings.items())
    return f"ftpipe {overrides} {overrides_for({**columns, **file.shape.optional, 'answer': answer})}"


def _written(text: str) -> str:
    return text if _PLAIN_TEXT.fullmatch(text) else literal(text)
