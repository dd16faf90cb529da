"""What the check of the data found, and the labels that a model doubts, in words for the terminal and the report."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from ftpipe.data.row_checks import Finding, LabelledRows
from ftpipe.pipeline.progress import Reporter, count, shortened
from ftpipe.reports.console import printable

_SHOWN_FINDINGS, _SHOWN_PLACES, _SHOWN_DOUBTS, _SHOWN_CHARACTERS = 5, 4, 10, 90


class Section(NamedTuple):
    """One kind of finding."""

    title: str
    # What a finding's text is, as a column's heading.
    subject: str
    listed: list[Finding]
    unlisted: int


def sections(check: Mapping[str, Any]) -> list[Section]:
    """Return the kinds of finding that run.json's `data_check` has any of, the gravest first."""
    conflicts, typos = check["conflicts"], check["typos"]
    spellings, duplicates = check["spellings"], check["duplicates"]
    effect = "read in the usual spelling" if check["is_merged"] else "each a class of its own"
    titles = {
        "conflicts": (f"{count(conflicts['count'], 'prompt')} with different labels", "Prompt"),
        "typos": (f"{count(typos['count'], 'rare label')} one typo away from a common one", "Common label"),
        "spellings": (f"{count(spellings['count'], 'other spelling')} of labels ({effect})", "Usual spelling"),
        "duplicates": (f"{count(duplicates['rows'], 'duplicate row')}, ignoring case and spacing", "Text"),
    }
    return [
        Section(title, subject, check[kind]["listed"], check[kind]["count"] - len(check[kind]["listed"]))
        for kind, (title, subject) in titles.items()
        if check[kind]["count"]
    ]


def checked_rows(check: Mapping[str, Any]) -> str:
    """Say how many rows were looked at, as in "all 300 rows"."""
    checked, total = check["checked_rows"], check["total_rows"]
    if total is None:
        return f"the first {count(checked, 'row')}"
    return f"all {count(total, 'row')}" if checked == total else f"{checked:,} of {count(total, 'row')}"


def announce_findings(check: Mapping[str, Any], reporter: Reporter) -> None:
    """Say in one line that there are findings, if there are any."""
    if not (titles := [each.title for each in sections(check)]):
        return
    line = f"Checking {checked_rows(check)} found {'; '.join(titles)}. The report and `ftpipe inspect` list them."
    # Most real data has a few duplicates, and they are kept on one side of the split.
    if len(titles) == 1 and check["duplicates"]["count"]:
        reporter.info(f"  {line}")
    else:
        reporter.warn(line)


def places(group: LabelledRows, most: int | None = None) -> str:
    """Join the places of some rows, naming each file once: "a.csv, line 3, line 9 and 2 more"."""
    shown = group["places"][:most]
    by_file = groupby((each.rpartition(", ") for each in shown), key=lambda parts: parts[0])
    text = "; ".join(", ".join([file, *(parts[2] for parts in own)]) for file, own in by_file)
    return text + (f" and {group['rows'] - len(shown):,} more" if group["rows"] > len(shown) else "")


def finding_lines(check: Mapping[str, Any]) -> Iterator[str]:
    """Yield the first few findings of each kind, for a terminal."""
    found = sections(check)
    nothing = "" if found else " No duplicates, and no labels that conflict or differ in spelling."
    yield f"\nChecked {checked_rows(check)}.{nothing}"
    for section in found:
        yield f"\n{section.title}"
        for finding in section.listed[:_SHOWN_FINDINGS]:
            yield f"  {_inline(finding['text'])}"
            for group in finding["groups"]:
                label = f" labelled {_inline(group['label'])}" if group["label"] else ""
                yield f"    {count(group['rows'], 'row')}{label}: {printable(places(group, _SHOWN_PLACES))}"
        if more := len(section.listed[_SHOWN_FINDINGS:]) + section.unlisted:
            yield f"  and {more:,} more"


def doubt_lines(doubts: Mapping[str, Any], run_folder: str) -> Iterator[str]:
    """Yield the first rows of run.json's `doubted_labels`, for a terminal."""
    yield f"\nThe model in {printable(run_folder)} doubts {'these labels most' if doubts['rows'] else 'no label'}"
    for row in doubts["rows"][:_SHOWN_DOUBTS]:
        yield f"  {_inline(row['text'])}"
        yield f"    {printable(row['place'])}: labelled {_inline(row['label'])}; it {_inline(preference(row))}"
    if more := doubts["count"] - len(doubts["rows"][:_SHOWN_DOUBTS]):
        yield f"  and {more:,} more, in {printable(doubts['file'])} there"


def preference(row: Mapping[str, Any]) -> str:
    """Say what the final model makes of a doubted row."""
    if not row["is_learned"]:
        return f"prefers {row['preferred']}"
    return "learned that only late" + (f", and next prefers {row['preferred']}" if row["preferred"] else "")


def _inline(text: str) -> str:
    return printable(shortened(" ".join(text.split()), _SHOWN_CHARACTERS))
