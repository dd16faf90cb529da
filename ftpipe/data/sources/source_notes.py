"""What a command says about its data files before it reads them, and the files that it refuses."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from ftpipe.data.rows.column_detection import expected_names
from ftpipe.data.rows.field_checks import overrides_for
from ftpipe.data.settings import DataSettings
from ftpipe.data.sources.data_paths import Source
from ftpipe.data.sources.file_formats import BINARY_FORMATS, codec_named, encoding_advice, format_of, is_remote
from ftpipe.data.sources.folders import TRAIN
from ftpipe.data.sources.image_folders import PROMPT, classes_of
from ftpipe.data.sources.readers import further_lists, joined_lines, table_note
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter, count

_MOST_NAMED = 10


def check_files(
    sources: Sequence[Source],
    eval_sources: Sequence[Source],
    data: DataSettings,
    store: Store,
    reporter: Reporter,
    *,
    trains: bool,
    accepted: Collection[str] = (),
) -> None:
    """Refuse files that would be read wrongly, lost or leaked, and name those that are not read.

    `accepted` holds the fingerprints of data that a stored run was made with, and that it therefore keeps.
    """
    everything, notes = [*sources, *eval_sources], []
    read = {os.path.realpath(file) for source in everything for file in source.files}
    for at, source in enumerate(everything):
        layout = _layout(source, data, store)
        is_trained_on, missing = trains and at < len(sources), _missing_text(source, read, layout["unread"])
        if source.fingerprint not in accepted:
            _refuse_guessed_encoding(source)
            if layout["joined"] and data.check_fields:
                raise InputError(layout["joined"][0])
            if missing and data.broken_rows == "stop":
                raise InputError(
                    f"Some of {source.name} cannot be read:{missing}\nTo go on without that, add data.broken_rows=skip."
                )
            if is_trained_on:
                _refuse_test_files(source)
                _refuse_images_without_answers(source)
        if missing:
            reporter.warn(f"Some of {source.name} cannot be read, and is left out:{missing}")
        splits_read = {each.listing.split for each in everything if each.name == source.name}
        may_evaluate = is_trained_on and not eval_sources
        notes += [_unread(source, read, splits_read, may_evaluate), *_readings(source, data, is_trained_on)]
        notes += _table_notes(source, store)
    for note in dict.fromkeys(filter(None, notes)):
        reporter.info(note)


def _refuse_guessed_encoding(source: Source) -> None:
    if files := [file for file, each in zip(source.files, source.encodings, strict=True) if not each.is_sure]:
        others = f"\nThe setting also covers these, so convert any that differ: {_named(files[1:], source)}."
        raise InputError(f"{encoding_advice(files[0])}{others if files[1:] else ''}")


def _missing_text(source: Source, read: set[str], unread_parts: list[str]) -> str:
    """Return a line for each file that holds some of the user's content, and cannot be read in full."""
    lines = [f"{file} {text.problem}" for file, text in source.pdf_texts.items() if text.problem]
    lines += [f"{file} {source.listing.lost[file]}" for file in _not_among([*source.listing.lost], read)]
    lines += unread_parts
    more = [f"and {count(len(lines) - _MOST_NAMED, 'more file')}"] if lines[_MOST_NAMED:] else []
    return "".join(f"\n  {line}." for line in lines[:_MOST_NAMED] + more)


def _refuse_test_files(source: Source) -> None:
    if tests := source.listing.test_files:
        names = _named([file for own in tests.values() for file in own], source)
        raise InputError(
            f"{source.name} holds files that are named like test data, and would be trained on: {names}.\n"
            f"  To evaluate on them: data.eval_split={max(tests)}\n"
            "  To leave them out: data.split=train\n"
            "  To train on them too: data.split=all"
        )


def _refuse_images_without_answers(source: Source) -> None:
    if source.listing.images and len(classes_of(source.listing)) < 2 and not source.row_kind:
        raise InputError(
            f"{source.name} holds images, but no answers to train on. Put them in a folder for each class, or add "
            "a metadata.csv with the columns file_name, prompt and answer."
        )


def _unread(source: Source, read: set[str], splits_read: set[str], may_evaluate: bool) -> str | None:
    listing, parts, advice = source.listing, [], ""
    for split, files in listing.other_splits.items():
        if split not in splits_read and (not files or _not_among(files, read)):
            parts.append(f"the split {split}" + (f" ({_named(files, source)})" if files else ""))
            if may_evaluate and split != TRAIN and not advice:
                advice = f" To evaluate on {split} in place of held-out rows, add data.eval_split={split}."
    for reason, files in listing.unread.items():
        if files := _not_among(files, read):
            parts.append(f"{_named(files, source)} ({reason})")
    return f"Not read in {source.name}: {'; '.join(parts)}.{advice}" if parts else None


def _readings(source: Source, data: DataSettings, is_trained_on: bool) -> Iterator[str]:
    """Yield what is special about the way in which a source's files are read."""
    if is_trained_on and (classes := classes_of(source.listing)) and not source.columns:
        other = overrides_for({"prompt": "{image}YOUR QUESTION", "answer": "answer", "images": "image"})
        yield (
            f"Each image in {source.name} is asked {PROMPT!r}, and its folder's name is the answer: "
            f"{_first(classes)}. To ask something else: {other}"
        )
    if unit := source.listing.card.options.get("sample_by"):
        yield f"Each {unit} of {source.name} is a row, as in the datasets library. A file named alone is one document."
    if data.encoding:
        files = zip(source.files, source.formats, source.encodings, strict=True)
        named = codec_named(data.encoding)
        if own := [file for file, kind, each in files if kind not in BINARY_FORMATS and each.codec != named]:
            yield f"Read as the Unicode that they are, and not as data.encoding={data.encoding}: {_first(own)}."


def _table_notes(source: Source, store: Store) -> list[str]:
    """Return what to say about the tables' headers, such as which title lines are not read as rows."""

    def read() -> dict[str, Any]:
        # Of a stream from the Hub, the first file stands for all.
        files = source.files[:1] if is_remote(source.files[0]) else source.files
        tables, names = zip(files, source.formats, codecs, strict=False), expected_names(source.columns)
        with source.watch.reading():
            return {"notes": [note for table in tables if (note := table_note(*table, source.sheet, names))]}

    if source.listing.card.options or {"csv", "workbook"}.isdisjoint(source.formats):
        return []
    codecs = [each.codec for each in source.encodings]
    notes = store.memoize(["table notes", source.digest, source.files, codecs, source.columns], read)["notes"]
    more = [f"There are such notes on {count(len(notes) - _MOST_NAMED, 'more file')} of {source.name}."]
    return [*notes[:_MOST_NAMED], *(more if notes[_MOST_NAMED:] else [])]


def _layout(source: Source, data: DataSettings, store: Store) -> dict[str, Any]:
    """Find the rows that would be lost inside a file: in a further JSON list, or between two stray quotes."""

    def read() -> dict[str, Any]:
        found: dict[str, Any] = {"unread": [], "joined": []}
        for file, file_format, encoding in zip(source.files, source.formats, source.encodings, strict=True):
            if file_format == "json" and (keys := further_lists(file, encoding.codec)):
                found["unread"].append(f"{file} holds further rows under {_first(keys)}; save each list as a file")
            if file_format == "csv" and (lines := joined_lines(file, encoding.codec, expected_names(source.columns))):
                found["joined"].append(
                    f"{file}, lines {lines[0]} to {lines[-1]}: each looks like a row, but a cell opens with a quote "
                    "that closes only on the last, which makes them one. If the quotes are plain text, put such cells "
                    "in quotes and double those inside. If it is one row, add data.check_fields=false."
                )
        return found

    # Both need the whole file, and a dataset's card has rules of its own.
    if data.streaming or source.listing.card.options or not all(each.is_sure for each in source.encodings):
        return {"unread": [], "joined": []}
    codecs = [each.codec for each in source.encodings]
    with source.watch.reading():
        return store.memoize(["layout", source.digest, source.files, codecs, source.columns], read)


def _not_among(files: list[str], read: set[str]) -> list[str]:
    # Images are never a source's files, and there may be millions.
    return [file for file in files if not (format_of(file) and os.path.realpath(file) in read)]


def _named(files: list[str], source: Source) -> str:
    """Name the first few files, from the source's folder on, and count the others by their endings."""
    names = _first([file.removeprefix(source.name.rstrip("/\\") + os.sep) for file in files[:_MOST_NAMED]])
    endings = Counter(PurePath(file).suffix.lower() or "without an ending" for file in files[_MOST_NAMED:])
    counted = _first([f"{number:,} {ending}" for ending, number in endings.most_common()])
    return f"{names} and {endings.total():,} more [{counted}]" if endings else names


def _first(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more
