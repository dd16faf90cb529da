"""ftpipe inspect: the rows as the model will see them."""

import json
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from ftpipe.commands.inspect import Inspection, Survey, kind_of
from ftpipe.config.compose import Composed
from ftpipe.data.rows.counts import DROPS, count_flags, notes_for, warnings_for
from ftpipe.data.sequences import TokenSequence
from ftpipe.pipeline.reporting import Reporter, count, shortened
from ftpipe.reports.console import printable
from ftpipe.runs.context import Context
from ftpipe.stages.inherited import without_idle_settings

NO_LOSS = -100
_TRAINED = "black on green"
_SHOWN_CHARACTERS, _SHOWN_SEQUENCES = 1200, 3
_BINS, _BAR = 8, 40


def inspect(composed: Composed, reporter: Reporter, as_json: bool) -> None:
    inspection = Inspection(without_idle_settings(Context(composed.config, reporter), composed.inherited).data)
    if as_json:
        _print_json(inspection, reporter)
        return
    with reporter.progress("reading rows", inspection.feed.length) as progress:
        survey = inspection.survey(progress)
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    # Brackets show what is trained wherever colour cannot.
    brackets = ("", "") if console.color_system and not console.no_color else ("⟦", "⟧")
    if brackets[0] and not console.encoding.startswith("utf"):
        brackets = ("[[", "]]")
    for line in (*_samples(inspection, survey, brackets), *_histogram(survey.lengths), *_tally(inspection, survey)):
        console.print(line)
    for note in notes_for(survey.counts, "row"):
        reporter.warn(note)


def _print_json(inspection: Inspection, reporter: Reporter) -> None:
    flags = array("H")
    for row in inspection.rows():
        flags.append(row.flags)
        for number, sequence in enumerate(row.sequences):
            ids, labels = sequence.ids, np.where(sequence.loss_mask, sequence.ids, NO_LOSS)
            side: dict[str, Any] = {"side": inspection.sequence_names[number]} if inspection.sequence_names else {}
            side |= {name: row.details[name] for name in ("is_good", "reference") if name in row.details}
            if sequence.spans:
                side["images"] = [
                    {"start": span.start, "stop": span.stop, "digest": span.digest} for span in sequence.spans
                ]
            print(json.dumps({"row": row.number, **side, "input_ids": ids.tolist(), "labels": labels.tolist()}))
    for warning in warnings_for(count_flags(np.array(flags, np.uint16)), "row", inspection.encoder.max_length):
        reporter.warn(warning)


def _samples(inspection: Inspection, survey: Survey, brackets: tuple[str, str]) -> Iterator[Text]:
    marked = Text("trained".join(brackets), _TRAINED)
    legend: list[str | Text] = (
        ["Trained tokens look like this: ", marked] if survey.labelled else ["The model writes what follows each."]
    )
    yield Text.assemble(f"{printable(inspection.prepared.summary)}. ", *legend)
    for row in survey.samples:
        place = printable(inspection.feed.place(row.number - 1))
        for number, sequence in enumerate(row.sequences[:_SHOWN_SEQUENCES], 1):
            ids, labelled, media = sequence.ids, sequence.loss_mask, sequence.spans
            part = f", sequence {number} of {len(row.sequences)}" if len(row.sequences) > 1 else ""
            if inspection.sequence_names:
                part = f", {inspection.sequence_names[number - 1]}"
            part += f", {kind_of(row.details)}" if "is_good" in row.details else ""
            trained = f", {labelled.sum():,} trained" * bool(labelled.any())
            if media:
                trained += (
                    f", {sum(each.stop - each.start for each in media):,} for {count(len(media), 'image')} (abridged)"
                )
            yield Text(f"\nRow {row.number}{part} ({place}): {len(ids):,} tokens{trained}", "bold")
            yield _highlighted(inspection.encoder.tokenizer, sequence.abridged(), brackets)
        if reference := row.details.get("reference"):
            text = inspection.encoder.tokenizer.decode(reference, skip_special_tokens=True)
            yield Text.assemble(("Reference: ", "bold"), printable(shortened(text)))


def _highlighted(tokenizer: Any, tokens: TokenSequence, brackets: tuple[str, str]) -> Text:
    text, start = Text(), 0
    for labelled, run in groupby(tokens.loss_mask.tolist()):
        stop = start + len(list(run))
        piece = tokenizer.decode(tokens.ids[start:stop].tolist(), clean_up_tokenization_spaces=False)
        if (hidden := len(piece) - _SHOWN_CHARACTERS) > 100:
            half = _SHOWN_CHARACTERS // 2
            piece = f"{piece[:half]} [... {hidden:,} characters ...] {piece[-half:]}"
        piece = printable(piece)
        text.append(piece.join(brackets) if labelled else piece, _TRAINED if labelled else None)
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
        bar = "#" * -(-bins[index] * _BAR // max(bins.values()))
        yield f"{f'{index * width + 1}-{(index + 1) * width}':>13}  {bins[index]:>9,}  {bar}".rstrip()


def _tally(inspection: Inspection, survey: Survey) -> Iterator[str]:
    counts, lengths = survey.counts, survey.lengths

    def line(label: str, number: int, name: str = "") -> str:
        rows = survey.examples.get(name)
        which = f"  (row {', '.join(map(str, rows))}{', ...' * (number > len(rows))})" if rows else ""
        return f"  {label:<34}{number:>11,}{which}"

    if tokens := sum(length * number for length, number in lengths.items()):
        share = f", {survey.labelled / tokens:.0%} trained" * bool(survey.labelled)
        yield (
            f"\n{count(lengths.total(), 'sequence')}, {count(tokens, 'token')}{share}. "
            f"The longest has {max(lengths):,}; data.max_length is {inspection.encoder.max_length:,}."
        )
    yield line("rows read", counts["read"])
    yield from (line(f"  {kind}", number) for kind, number in sorted(survey.kinds.items(), reverse=True))
    yield line("truncated", counts["truncated"], "truncated")
    if counts["split"]:
        yield line("split into several rows", counts["split"], "split")
    yield line("dropped", sum(counts["dropped"].values()))
    for reason, number in counts["dropped"].items():
        yield line(f"  {DROPS[reason]}", number, reason)
    yield line("duplicates", counts["duplicates"], "duplicates")
    if inspection.bounded.held_out:
        yield line("held out", inspection.bounded.held_out)
    if inspection.bounded.evaluation:
        yield line("shared with evaluation", counts["shared"], "shared")
    if counts["control_tokens"]:
        yield line("with control tokens in their text", counts["control_tokens"], "control_tokens")
