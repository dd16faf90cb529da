"""Deciding where a file goes in a run folder, so that nothing that the user has changed there is lost."""

from itertools import count
from pathlib import Path

from ftpipe.pipeline.digests import Digests
from ftpipe.pipeline.files import move
from ftpipe.pipeline.reporting import Reporter

# What people edit in an export: its card, its configs, its template and the Modelfile.
EDITABLE_SUFFIXES = (".md", ".json", ".jinja", "")


def place_for(
    target: Path, wanted: str, written: str | None, is_editable: bool, digests: Digests, reporter: Reporter
) -> Path | None:
    """Return where the content with the digest `wanted` goes, if anywhere. ftpipe last wrote `written` there."""
    found = digests.of(target) if target.is_file() else None
    if found == wanted:
        return None
    if found in (None, written):
        return target
    if is_editable and written and target.stat().st_size:
        if wanted == written:
            reporter.info(f"  {target} was edited, and stays as it is, unchecked. Delete it to have it written again.")
            return None
        reporter.warn(f"{target} was edited, and stays as it is. What would replace it is in {target.name}.new.")
        return target.with_name(f"{target.name}.new")
    # ftpipe relies on this file, or cannot tell an edit from an earlier release's own writing.
    names = (target.with_name(f"{target.name}.old{number or ''}") for number in count())
    move(target, aside := next(name for name in names if not name.exists()))
    if written:
        reporter.warn(f"{target} had changed, and is restored. The changed file is kept as {aside.name}.")
    return target
