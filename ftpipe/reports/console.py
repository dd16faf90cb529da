"""Messages and progress on stderr: a bar in a terminal or a notebook, plain lines in a log."""

import html
import re
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from ftpipe.pipeline.progress import Progress, duration

_LEVELS = ("debug", "info", "warning", "error")
_LONGEST_SILENCE_SECONDS = 10.0
_NOTEBOOK_PAUSE_SECONDS = 0.5
# Data and model output could otherwise drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape the control characters in a text, so that it is safe to print."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class Display:
    """Shows messages and progress in a terminal, a notebook or a log."""

    def __init__(self, level: str = "info", longest_silence: float = _LONGEST_SILENCE_SECONDS, label: str = "") -> None:
        # A label begins each line, where several trials write to one terminal.
        self._label = label
        self._level = _LEVELS.index(level)
        self._longest_silence = longest_silence
        self._last_line = time.monotonic()
        # rich's live display, while a bar is drawn in the terminal.
        self._bar: Any = None
        self._has_notebook_bar = False

    def debug(self, text: str) -> None:
        self._say("debug", text)

    def info(self, text: str) -> None:
        self._say("info", text)

    def warn(self, text: str) -> None:
        self._say("warning", f"warning: {text}")

    def error(self, text: str) -> None:
        self._say("error", f"error: {text}")

    @contextmanager
    def progress(self, label: str, total: int | None = None, done: int = 0) -> Iterator[Progress]:
        task = _Task(self, label, total, done)
        if not self._shows("info") or self._bar or self._has_notebook_bar:
            yield task
        elif _is_in_notebook():
            with self._in_notebook(task):
                yield task
        else:
            with self._as_bar(task) if sys.stderr.isatty() and not self._label else self._as_lines(task):
                yield task

    def announce(self, task: "_Task") -> None:
        if not (self._bar or self._has_notebook_bar):
            self.info(f"  {task.line()}")

    def _as_lines(self, task: "_Task") -> AbstractContextManager[None]:
        """Print a progress line whenever the log has been silent for too long."""

        def seconds_left() -> float:
            return self._last_line + self._longest_silence - time.monotonic()

        def keep_talking() -> None:
            if seconds_left() <= 0:
                self.announce(task)

        return _repeating(keep_talking, lambda: max(seconds_left(), 0.01))

    @contextmanager
    def _in_notebook(self, task: "_Task") -> Iterator[None]:
        """Show one progress bar that is redrawn in place, and cleared when the task ends."""
        from IPython.display import display

        def drawn() -> dict[str, str]:
            line = self._label + printable(task.line())
            amounts = f' value="{task.done}" max="{task.total}"' if task.total else ""
            return {"text/html": f"<progress{amounts}></progress> <code>{html.escape(line)}</code>", "text/plain": line}

        handle = display(drawn(), raw=True, display_id=True)
        self._has_notebook_bar = True
        try:
            with _repeating(lambda: handle.update(drawn(), raw=True), lambda: _NOTEBOOK_PAUSE_SECONDS):
                yield
        finally:
            self._has_notebook_bar = False
            handle.update({"text/html": "", "text/plain": ""}, raw=True)

    @contextmanager
    def _as_bar(self, task: "_Task") -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        def render() -> Table:
            row = Table.grid(padding=(0, 1))
            row.add_row(" ", ProgressBar(task.total, task.done, width=14), Text(printable(task.line()), no_wrap=True))
            return row

        with Live(console=Console(stderr=True), get_renderable=render, transient=True, redirect_stdout=False) as live:
            self._bar = live
            try:
                yield
            finally:
                self._bar = None

    def _shows(self, level: str) -> bool:
        return _LEVELS.index(level) >= self._level

    def _say(self, level: str, text: str) -> None:
        self._last_line, text = time.monotonic(), textwrap.indent(text, self._label)
        if self._shows(level) and self._bar:
            self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif self._shows(level):
            # A closed pipe must not end the run.
            with suppress(OSError):
                # A notebook shows anything on stderr as an error.
                stream = sys.stdout if level in ("debug", "info") and _is_in_notebook() else sys.stderr
                stream.write(printable(text) + "\n")
                stream.flush()


class _Task:
    def __init__(self, display: Display, label: str, total: int | None, done: int) -> None:
        self.total = total
        self.done: float = done
        self._display, self._label, self._detail = display, label, ""
        self._done_at_start = done
        self._started = self._updated = time.monotonic()

    def update(self, done: float, detail: str | None = None, *, announce: bool = False) -> None:
        if done != self.done:
            self.done, self._updated = done, time.monotonic()
        self._detail = self._detail if detail is None else detail
        if announce:
            self._display.announce(self)

    def line(self) -> str:
        now, gained = time.monotonic(), self.done - self._done_at_start
        count = f" {int(self.done):,}/{self.total:,}" if self.total else f" {int(self.done):,}" if self.done else ""
        timing = f"{duration(now - self._started)} so far"
        if self.total and gained > 0 and self.done < self.total:
            left = (self._updated - self._started) / gained * (self.total - self.done) - (now - self._updated)
            # An estimate that has run out says less than the time so far.
            timing = f"{duration(left)} left" if left > 0 else timing
        return "  ".join(part for part in (self._label + count, self._detail, timing) if part)


def _is_in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


@contextmanager
def _repeating(action: Callable[[], None], pause: Callable[[], float]) -> Iterator[None]:
    """Call `action` repeatedly in a background thread during the `with` block, `pause()` seconds apart."""
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(pause()):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
