"""The interface that all packages use to print messages and progress, and helpers that format numbers."""

from contextlib import AbstractContextManager
from typing import Protocol


class Progress(Protocol):
    def update(self, done: float, detail: str | None = None, *, announce: bool = False) -> None:
        """Advance the progress bar. With `announce`, print a line even if there is no terminal."""


class Reporter(Protocol):
    def debug(self, text: str) -> None: ...

    def info(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def progress(self, label: str, total: int | None = None, done: int = 0) -> AbstractContextManager[Progress]: ...


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(score: float, *, is_share: bool) -> str:
    return f"{score:.1%}" if is_share else f"{score:.4g}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{whole_seconds} s"
    return f"{minutes} min {whole_seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(number_of_bytes: float) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if number_of_bytes >= pair[0]), (1e3, "kB"))
    return f"{number_of_bytes / unit:,.1f} {name}"


def shortened(text: str, most: int = 400) -> str:
    """Cut the middle out of a long text. The end stays, since a result usually comes last."""
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
