"""Keeps metrics.jsonl, report.html and the trackers up to date while a run trains."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, groupby, pairwise
from typing import Any

from ftpipe.data.images import thumbnails
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.sequences import TokenSequence
from ftpipe.pipeline.errors import first_line
from ftpipe.reports.run_metrics import Line
from ftpipe.reports.trackers import Trackers
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.runs.git_ignore import ignore_run
from ftpipe.runs.run import REPORT
from ftpipe.training.loop import OnStep
from ftpipe.training.schedule import TokenRows

_SAMPLE_VERSION = 2
# Both sides of a preference pair.
_SAMPLE_SEQUENCES = 2
_LEAST_PAUSE_SECONDS = 5.0
# The share of a run's time that rewriting the report may take.
_SHARE_OF_TIME = 0.004
_SHOWN_TOKENS, _SHOWN_RUNS = 400, 24
_LONGEST_CHARACTER, _SEARCHED_TOKENS = 4, 16


class Monitor:
    def __init__(self, context: Context, folder: RunWriter, users_callback: OnStep | None = None) -> None:
        self._context, self.folder, self.users_callback = context, folder, users_callback
        trackers, verbose = context.config.trackers or [], context.config.log_level == "debug"
        self._trackers = Trackers(folder.path, trackers, context.reporter, verbose=verbose)
        ignore_run(folder.path)

    @contextmanager
    def training(self, history: list[Line], steps: int) -> Iterator[Callable[[Line], None]]:
        """Yield the callback that takes each step's metrics. `history` holds a resumed run's earlier steps."""
        self.folder.write_metrics(history)
        self.folder.update(planned_steps=steps, resumed_from=len(history))
        self._trackers.start()
        due = self._refresh_report()

        def on_step(line: Line) -> None:
            nonlocal due
            self.folder.append_metrics(line)
            self._trackers.check()
            if time.monotonic() >= due:
                due = self._refresh_report()

        yield on_step
        # The evaluation and the exports that follow can take long.
        if due < math.inf:
            self._refresh_report()

    def close(self) -> None:
        """Write the final report and flush the trackers, however the run ended."""
        self._refresh_report()
        with self._only_warning("finish the trackers"):
            self._trackers.finish()

    def data_sample(self, rows: TokenRows, prompt_format: PromptFormat, rows_key: str) -> dict[str, Any]:
        """Decode the first training row for the report, marking which text the loss is computed on."""

        def decode() -> dict[str, Any]:
            sequences = rows.row(0)
            shown = [
                pieces_of(each.ids.tolist(), each.loss_mask.tolist(), prompt_format.decode)
                for each in map(TokenSequence.abridged, sequences[:_SAMPLE_SEQUENCES])
            ]
            return {"shown": shown, "sequences": len(sequences), **thumbnails(sequences[-1].spans)}

        with self._only_warning("decode a sample row for the report"):
            return self._context.store.memoize(["sample", _SAMPLE_VERSION, rows_key], decode)
        return {}

    def _refresh_report(self) -> float:
        """Write report.html, and return when to refresh it next (infinity if writing failed)."""
        # It is not retried after a failure, so that the warning appears only once.
        with self._only_warning(f"write {self.folder.path / REPORT}"):
            from ftpipe.reports.html_report import write_report

            started = time.monotonic()
            write_report(self.folder.path)
            return started + max(_LEAST_PAUSE_SECONDS, (time.monotonic() - started) / _SHARE_OF_TIME)
        return math.inf

    @contextmanager
    def _only_warning(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._context.reporter.warn(f"Could not {doing}: {first_line(error)}. The run's results are not affected.")


def pieces_of(ids: list[int], labelled: Sequence[bool], decode: Callable[[list[int]], str]) -> list[dict[str, Any]]:
    """Decode tokens into text spans that are marked as trained or masked, abridging long spans."""

    def splits_a_character(place: int) -> bool:
        # Some decoders give up on a whole run of bytes if its other end is cut, so every length is tried.
        return 0 < place < len(ids) and all(
            decode(ids[max(place - length, 0) : place]).endswith("\ufffd")
            and decode(ids[place : place + length]).startswith("\ufffd")
            for length in range(1, _LONGEST_CHARACTER + 1)
        )

    def whole(cut: int) -> int:
        """Return the first token index from `cut` on that does not split a multi-byte character."""
        return next((place for place in range(cut, cut + _SEARCHED_TOKENS) if not splits_a_character(place)), cut)

    def text(start: int, stop: int) -> str:
        # Decoded alone, a piece would lose its leading space under SentencePiece.
        context = min(whole(max(start - _SEARCHED_TOKENS, 0)), start)
        return decode(ids[context:stop])[len(decode(ids[context:start])) :]

    cuts = [0, *accumulate(len(list(run)) for _, run in groupby(labelled))]
    pieces: list[dict[str, Any]] = []
    for first, last in pairwise(cuts[: _SHOWN_RUNS + 1]):
        start, stop, trained = whole(first), whole(last), bool(labelled[first])
        if stop - start > 1.5 * _SHOWN_TOKENS:
            head, tail = whole(start + _SHOWN_TOKENS // 2), whole(stop - _SHOWN_TOKENS // 2)
            pieces += [{"text": text(start, head), "trained": trained}, {"omitted": tail - head}]
            start = tail
        if stop > start:
            pieces.append({"text": text(start, stop), "trained": trained})
    return pieces + ([{"omitted": len(ids) - cuts[_SHOWN_RUNS]}] if len(cuts) > _SHOWN_RUNS + 1 else [])
