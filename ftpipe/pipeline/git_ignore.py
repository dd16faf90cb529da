"""Keeps the files that ftpipe writes out of git, without hiding any of the user's."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

GIT_IGNORE = ".gitignore"
_HEADING = "# ftpipe wrote these files, some of which hold your data. To commit one, put a # before its line."


def keep_out_of_git(folder: Path, patterns: Iterable[str]) -> bool:
    """Add the patterns that the folder's .gitignore lacks. Return whether there were any."""
    path = folder / GIT_IGNORE
    # A folder that cannot be written to gains no rows either.
    with suppress(OSError):
        text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
        present = {line.lstrip("#! ") for line in text.splitlines()}
        if not (lines := [each for each in patterns if each not in present]):
            return False
        # A repository's own .gitignore is the user's to commit.
        if not text and not (folder / ".git").exists():
            lines.append(f"/{GIT_IGNORE}")
        with path.open("a", encoding="utf-8", newline="\n") as file:
            file.write("\n".join([*([""] if text else []), _HEADING, *lines, ""]))
        return True
    return False
