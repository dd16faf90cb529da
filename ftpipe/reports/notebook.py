"""Progress in a Jupyter notebook: one bar that is redrawn in place, and is gone when its work is done."""

import html
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PAUSE_SECONDS = 0.5


def is_in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


@contextmanager
def notebook_bar(state: Callable[[], tuple[float, int | None, str]]) -> Iterator[None]:
    """Show what `state` returns: how much is done, of how much, and a line of text."""
    from IPython.display import display

    def drawn() -> dict[str, str]:
        done, total, line = state()
        amounts = f' value="{done}" max="{total}"' if total else ""
        return {"text/html": f"<progress{amounts}></progress> <code>{html.escape(line)}</code>", "text/plain": line}

    def redraw() -> None:
        while not finished.wait(_PAUSE_SECONDS):
            handle.update(drawn(), raw=True)

    handle, finished = display(drawn(), raw=True, display_id=True), threading.Event()
    thread = threading.Thread(target=redraw, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        handle.update({"text/html": "", "text/plain": ""}, raw=True)
