"""`ftpipe inspect`: every row as the model will see it, in file order. It stores no tokens and loads no weights."""

import hashlib
import json
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from ftpipe.config.compose import Composed
from ftpipe.data.dropped_rows import (
    DROPS,
    Flag,
    check_new_leftovers,
    count_flags,
    first_rows_of,
    notes_for,
    warnings_for,
)
from ftpipe.data.row_checks import DataCheck
from ftpipe.data.sequences import Row, TokenSequence
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.sources.indexed_table import TableFeed
from ftpipe.data.tokens.shard_writer import broken_row, encode_range, problem_at
from ftpipe.pipeline.atomic_files import from_cwd
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Progress, Reporter, count, shortened
from ftpipe.reports.console import printable
from ftpipe.reports.data_findings import doubt_lines, finding_lines
from ftpipe.runs.context import Context, DataRequest
from ftpipe.runs.run import Run
from ftpipe.stages.bound import bound
from ftpipe.stages.data_check import check_feed, head_of_streams
from ftpipe.stages.doubted_labels import latest_run_on
from ftpipe.stages.prepare import prepare, without_idle_settings
from ftpipe.stages.tokenize import load_encoder, refusals_of
from ftpipe.training.objective import sequence_names

_NO_LOSS = -100
_TRAINED_STYLE = "black on green"
_SHOWN_CHARACTERS, _SHOWN_SEQUENCES = 1200, 3
_BINS, _BAR_WIDTH = 8, 40
_SAMPLES, _EXAMPLES, _MOST_NEW_LEFTOVERS = 3, 5, 1000


class SourceRow(NamedTuple):
    # From 1, in file order.
    number: int
    flags: Flag
    # Empty for a dropped row.
    sequences: Row
    details: Mapping[str, Any]


@dataclass
class Survey:
    """Statistics over all the rows, and the first few usable rows as samples."""

    samples: list[SourceRow] = field(default_factory=list)
    # How many sequences have each length.
    lengths: Counter[int] = field(default_factory=Counter)
    labelled: int = 0
    # How many rows have images, are rated good or bad, or are prompts with a reference or without.
    kinds: Counter[str] = field(default_factory=Counter)
    counts: dict[str, Any] = field(default_factory=dict)
    flags: NDArray[np.uint32] = field(init=False)
    # For each name in `counts`, the numbers of the first few such rows.
    examples: dict[str, list[int]] = field(default_factory=dict)


class Inspection:
    """Tokenizes the rows one after another, as training would, without keeping them."""

    def __init__(self, request: DataRequest) -> None:
        self._request, self.sequence_names = request, sequence_names(request.objective.build())
        self.prepared = prepare(request)
        self.bounded = bound(request, self.prepared)
        self.encoder, _ = load_encoder(request, self.prepared)
        table = self.prepared.table
        # A stream is read as far as training would read it.
        limit = (self.bounded.target or 0) + self.bounded.held_out
        self.feed = head_of_streams(request, limit) if table is None else TableFeed(table, len(table))
        # The check reads the labels as they are written.
        self._as_written = self.feed if table is None else TableFeed(table.with_spellings({}), len(table))

    @property
    def length_limit(self) -> str:
        if self._request.data.max_length:
            return f"data.max_length is {self._request.data.max_length:,}"
        limit = self._request.model.context_length
        return f"the model's limit is {limit:,}" if limit else "the model has no limit"

    def warn(self, flags: NDArray[np.uint32], warnings_of: Callable[[dict[str, Any]], list[str]]) -> None:
        """Give the warnings for the rows' counts, and say so if a run would refuse these rows."""
        counts, first_rows, refusals = count_flags(flags), first_rows_of(flags), refusals_of(self._request)
        # The refusal explains its damage itself.
        damaged = counts.pop(name) if (name := refusals.refused_damage(first_rows)) else 0
        for warning in warnings_of(counts):
            self._request.reporter.warn(warning)
        try:
            refusals.check(first_rows, self.feed)
        except InputError as error:
            in_all = f" There are {damaged:,} such rows." if damaged > 1 else ""
            self._request.reporter.warn(f"A run would stop at {error}{in_all}")

    def data_check(self) -> DataCheck:
        return check_feed(self._request, self.prepared.table, self._as_written).findings

    def survey(self, progress: Progress) -> Survey:
        survey = Survey()
        all_flags, digests = array("I"), array("Q")
        for row in self.rows_of(self.feed):
            all_flags.append(row.flags)
            digests.append(_digest(row.sequences))
            if row.sequences and len(survey.samples) < _SAMPLES:
                survey.samples.append(row)
            survey.kinds.update(filter(None, [_kind_of(row.details)]))
            if any(each.spans for each in row.sequences):
                survey.kinds["with images"] += 1
            for each in row.sequences:
                survey.lengths[len(each)] += 1
                survey.labelled += int(np.count_nonzero(each.loss_mask))
            if row.number % 64 == 0:
                progress.update(row.number)
        flags, identities = np.array(all_flags, np.uint32), np.array(digests, np.uint64)
        survey.flags, repeats = flags, identities != 0
        repeats[np.unique(identities, return_index=True)[1]] = False
        evaluated = self._evaluation_digests()
        shared = np.isin(identities, np.array(evaluated, np.uint64))
        survey.counts = {**count_flags(flags), "duplicates": int(repeats.sum()), "shared": int(shared.sum())}
        marked = {name.lower(): flags & flag.value for name, flag in Flag.__members__.items()} | {"duplicates": repeats}
        if self.bounded.held_out:
            # Each held-out row is among these rows, and matches itself.
            survey.counts["shared"] -= len(evaluated)
        else:
            marked["shared"] = shared
        survey.examples = {name: (np.flatnonzero(rows)[:_EXAMPLES] + 1).tolist() for name, rows in marked.items()}
        return survey

    def _evaluation_digests(self) -> list[int]:
        rows = self.rows_of(self.bounded.evaluation) if self.bounded.evaluation else ()
        return [_digest(row.sequences) for row in rows if row.sequences]

    def rows_of(self, feed: Feed) -> Iterator[SourceRow]:
        data, position = self._request.data, 0
        with_new_fields: list[int] = []
        with closing(encode_range(self.encoder, feed, 0, feed.length or sys.maxsize, data.workers)) as shards:
            for shard in shards:
                bounds = shard.source_bounds.tolist()
                for flags, first, stop in zip(map(Flag, shard.flags.tolist()), bounds, bounds[1:], strict=False):
                    if Flag.BROKEN in flags and data.broken_rows == "stop":
                        raise broken_row(feed.place(position), problem_at(self.encoder, feed, position))
                    if Flag.NEW_LEFTOVER in flags:
                        with_new_fields.append(position)
                    position += 1
                    found = [each for row in range(first, stop) for each in shard.sequences(row)]
                    details = found[0].details if found else {}
                    yield SourceRow(position, flags, found, details)
        if feed is self.feed:
            check_new_leftovers(with_new_fields[:_MOST_NEW_LEFTOVERS], feed, data, self._request.reporter)


def _kind_of(details: Mapping[str, Any]) -> str:
    """Return a row's category for the statistics: rated good or bad, or a prompt with or without a reference answer."""
    if "is_good" in details:
        return "rated good" if details["is_good"] else "rated bad"
    return "" if not details else "with a reference" if details["reference"] else "without a reference"


def _digest(sequences: Row) -> int:
    """Hash a row's tokens and images. A dropped row gives 0."""
    content = b"".join(each.ids.tobytes() + "".join(own.digest for own in each.spans).encode() for each in sequences)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little") if content else 0


def inspect(composed: Composed, reporter: Reporter, as_json: bool) -> None:
    context = without_idle_settings(Context(composed.config, reporter), composed.inherited)
    inspection = Inspection(context.data)
    if as_json:
        _print_json(inspection)
        return
    with reporter.progress("reading rows", inspection.feed.length) as progress:
        survey = inspection.survey(progress)
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    # Without colour, brackets mark the trained tokens.
    brackets = ("", "") if console.color_system and not console.no_color else ("⟦", "⟧")
    if brackets[0] and not console.encoding.startswith("utf"):
        brackets = ("[[", "]]")
    for line in (*_samples(inspection, survey, brackets), *_histogram(survey.lengths), *_tally(inspection, survey)):
        console.print(line)
    for line in finding_lines(inspection.data_check()):
        console.print(line)
    if run := latest_run_on(context.data):
        for line in doubt_lines(run.record["doubted_labels"], str(from_cwd(run.path))):
            console.print(line)
    inspection.warn(survey.flags, lambda counts: notes_for(counts, "row"))


def inspect_run(name: str) -> None:
    """Print what a run has found in its data, from its run.json."""
    run = Run.open(name)
    if "data_check" not in run.record:
        raise InputError(f"{run.path} has not checked its data. Run its command again, which trains nothing anew.")
    lines = list(finding_lines(run.record["data_check"]))
    if doubts := run.record.get("doubted_labels"):
        lines += doubt_lines(doubts, str(run.path))
    Console(soft_wrap=True, markup=False, highlight=False, emoji=False).print("\n".join(lines).lstrip())


def _print_json(inspection: Inspection) -> None:
    flags = array("I")
    for row in inspection.rows_of(inspection.feed):
        flags.append(row.flags)
        for number, sequence in enumerate(row.sequences):
            ids, labels = sequence.ids, np.where(sequence.loss_mask, sequence.ids, _NO_LOSS)
            side: dict[str, Any] = {"side": inspection.sequence_names[number]} if inspection.sequence_names else {}
            side |= {name: row.details[name] for name in ("is_good", "reference") if name in row.details}
            if sequence.spans:
                side["images"] = [
                    {"start": span.start, "stop": span.stop, "digest": span.digest} for span in sequence.spans
                ]
            print(json.dumps({"row": row.number, **side, "input_ids": ids.tolist(), "labels": labels.tolist()}))
    max_length = inspection.encoder.max_length
    inspection.warn(np.array(flags, np.uint32), lambda counts: warnings_for(counts, "row", max_length))


def _samples(inspection: Inspection, survey: Survey, brackets: tuple[str, str]) -> Iterator[Text]:
    marked = Text("trained".join(brackets), _TRAINED_STYLE)
    legend: list[str | Text] = (
        ["Trained tokens look like this: ", marked] if survey.labelled else ["The model writes what follows each."]
    )
    yield Text.assemble(f"{printable(inspection.prepared.summary)}. ", *legend)
    for row in survey.samples:
        place = printable(inspection.feed.place(row.number - 1))
        for number, sequence in enumerate(row.sequences[:_SHOWN_SEQUENCES], 1):
            labelled, spans = sequence.loss_mask.sum(), sequence.spans
            part = f", sequence {number} of {len(row.sequences)}" if len(row.sequences) > 1 else ""
            if inspection.sequence_names:
                part = f", {inspection.sequence_names[number - 1]}"
            part += f", {_kind_of(row.details)}" if "is_good" in row.details else ""
            tokens = f"{len(sequence):,} tokens" + (f", {labelled:,} trained" if labelled else "")
            if spans:
                in_images = sum(each.stop - each.start for each in spans)
                tokens += f", {in_images:,} for {count(len(spans), 'image')} (abridged)"
            yield Text(f"\nRow {row.number}{part} ({place}): {tokens}", "bold")
            yield _highlighted(inspection.encoder.tokenizer, sequence.abridged(), brackets)
        if reference := row.details.get("reference"):
            text = inspection.encoder.tokenizer.decode(reference, skip_special_tokens=True)
            yield Text.assemble(("Reference: ", "bold"), printable(shortened(text)))


def _highlighted(tokenizer: Any, sequence: TokenSequence, brackets: tuple[str, str]) -> Text:
    """Decode a sequence, with its trained tokens marked and long stretches shortened."""
    text, start = Text(), 0
    for labelled, run in groupby(sequence.loss_mask.tolist()):
        stop = start + len(list(run))
        piece = tokenizer.decode(sequence.ids[start:stop].tolist(), clean_up_tokenization_spaces=False)
        if (hidden := len(piece) - _SHOWN_CHARACTERS) > 100:
            half = _SHOWN_CHARACTERS // 2
            piece = f"{piece[:half]} [... {hidden:,} characters ...] {piece[-half:]}"
        piece = printable(piece)
        text.append(piece.join(brackets) if labelled else piece, _TRAINED_STYLE if labelled else None)
        start = stop
    return text


def _histogram(lengths: Counter[int]) -> Iterator[str]:
    if not lengths:
        return
    width = -(-max(lengths) // _BINS)
    bins: Counter[int] = Counter()
    for length, number in lengths.items():
        bins[(length - 1) // width] += number
    yield "\nSequences by length in tokens"
    for index in range(min(bins), max(bins) + 1):
        bar = "#" * -(-bins[index] * _BAR_WIDTH // max(bins.values()))
        yield f"{f'{index * width + 1}-{(index + 1) * width}':>13}  {bins[index]:>9,}  {bar}".rstrip()


def _tally(inspection: Inspection, survey: Survey) -> Iterator[str]:
    """Yield the table of how many rows were read, cut, dropped or repeated."""
    counts, lengths = survey.counts, survey.lengths

    def line(label: str, number: int, name: str = "") -> str:
        rows = survey.examples.get(name)
        which = f"  (row {', '.join(map(str, rows))}{', ...' if number > len(rows) else ''})" if rows else ""
        return f"  {label:<34}{number:>11,}{which}"

    if tokens := sum(length * number for length, number in lengths.items()):
        share = f", {survey.labelled / tokens:.0%} trained" if survey.labelled else ""
        yield (
            f"\n{count(lengths.total(), 'sequence')}, {count(tokens, 'token')}{share}. "
            f"The longest has {max(lengths):,}; {inspection.length_limit}."
        )
    yield line("rows read", counts["read"])
    yield from (line(f"  {kind}", number) for kind, number in sorted(survey.kinds.items(), reverse=True))
    yield line("truncated", counts["truncated"], "truncated")
    if counts["split"]:
        yield line("split into several rows", counts["split"], "split")
    yield line("dropped", sum(counts["dropped"].values()))
    for reason, number in counts["dropped"].items():
        yield line(f"  {DROPS[reason]}", number, reason)
    yield line("exact duplicates", counts["duplicates"], "duplicates")
    if inspection.bounded.held_out:
        yield line("held out", inspection.bounded.held_out)
    if inspection.bounded.evaluation:
        yield line("shared with evaluation", counts["shared"], "shared")
    if counts["control_tokens"]:
        yield line("with control tokens in their text", counts["control_tokens"], "control_tokens")
