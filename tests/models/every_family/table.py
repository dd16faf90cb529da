"""The sweep's table in docs/models.md. Families with equal results share a row."""

import re
from collections import Counter
from importlib import metadata

from ftpipe.training.step_plan import FAST_PATHS
from tests.models.every_family.judging import NOT_BUILT, REFUSED, RIGHT, WRONG
from tests.support import ROOT

PAGE = ROOT / "docs" / "models.md"
_TABLE = re.compile(r"(?<=<!-- families -->\n).*(?=<!-- /families -->)", re.DOTALL)
_EXPERTS = {None: "none", True: "adapted", False: "not adapted"}
_LONGEST_CAUSE = 160


def write_table(verdicts, page=PAGE):
    text, found = _TABLE.subn(lambda _: table(verdicts), page.read_text(encoding="utf-8"))
    assert found, f"{page} has no markers for the table"
    page.write_text(text, encoding="utf-8")


def table(verdicts):
    right, others = {}, {}
    for label, verdict in verdicts.items():
        if verdict.result == RIGHT:
            row = _EXPERTS[verdict.adapts_experts], _paths(verdict.fast_paths)
            right.setdefault(row, []).append(f"`{label}`" + "†" * bool(verdict.cause))
        else:
            others.setdefault((verdict.result, _short(verdict.cause)), []).append(f"`{label}`")
    counts = Counter(verdict.result for verdict in verdicts.values())
    totals = ", ".join(f"{counts[result]} {result.lower()}" for result in (RIGHT, REFUSED, NOT_BUILT, WRONG))
    families = len({label.partition("+")[0] for label in verdicts})
    lines = [
        f"transformers {metadata.version('transformers')} defines {families} families, "
        f"which give {len(verdicts)} models: {totals}.",
        "",
        *_rows("Experts | Fast paths | Families that are right", right),
        "",
        *_rows("Result | Cause | Families", others),
    ]
    return "\n".join(lines) + "\n"


def _rows(header, groups):
    ordered = sorted(groups.items(), key=lambda group: (group[0][0], -len(group[1]), group[0]))
    return [
        f"| {header} |",
        "|---|---|---|",
        *(f"| {' | '.join(row)} | {', '.join(names)} |" for row, names in ordered),
    ]


def _paths(used):
    missing = [path for path in FAST_PATHS if path not in used]
    return "all" if not missing else f"all but {missing[0]}" if len(missing) == 1 else ", ".join(used) or "none"


def _short(cause):
    """Return the first sentence, without the advice that follows it."""
    sentence = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", re.split(r"\. (?=[A-Z])", cause)[0]).replace("|", "/")
    return sentence.rstrip(".") + "." if len(sentence) < _LONGEST_CAUSE else sentence[:_LONGEST_CAUSE] + "…"
