"""Telling those who follow a run about each step: metrics.jsonl, report.html and the trackers."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ftpipe.data.tokens.decoder import Decoder
from ftpipe.hardware.selection import require_package
from ftpipe.pipeline.errors import first_line
from ftpipe.reports.reading import Line
from ftpipe.reports.sample import pieces_of
from ftpipe.reports.trackers.feeders import Feeders
from ftpipe.runs.context import Context
from ftpipe.runs.folder import REPORT, RunFolder
from ftpipe.runs.settings import Config
from ftpipe.stages.tokenize import Tokenized, rows_key

_SAMPLE_VERSION = 2
# Both sides of a preference pair.
_SAMPLE_SEQUENCES = 2
_LEAST_PAUSE_SECONDS = 5.0
_SHARE_OF_TIME = 0.004


def check_trackers(config: Config) -> None:
    for name in config.trackers or []:
        require_package(name, f"trackers={name}", f"'ftpipe[{name}]'")


@contextmanager
def step_callback(
    context: Context, folder: RunFolder, history: list[Line], steps: int
) -> Iterator[Callable[[Line], None]]:
    """`history` holds the steps that a resumed run has behind it, and grows as the loop goes on."""
    folder.update(planned_steps=steps, resumed_from=len(history))
    feeders = context.feeders = _feeders_for(context, folder)
    feeders.start()
    due = _refresh_report(context, folder)

    def on_step(line: Line) -> None:
        nonlocal due
        folder.append_metrics(line)
        feeders.check()
        if time.monotonic() >= due:
            due = _refresh_report(context, folder)

    yield on_step
    # The evaluation and the exports that follow can take long.
    if due < math.inf:
        _refresh_report(context, folder)


def finish_reports(context: Context, folder: RunFolder) -> None:
    """Call this once run.json has its last word, however the run ended."""
    _refresh_report(context, folder)
    with _only_warning(context, "finish the trackers"):
        (context.feeders or _feeders_for(context, folder)).finish()


def data_sample(context: Context, tokenized: Tokenized) -> dict[str, Any]:
    """The first training row's first sequences, as pieces of text that are trained or not."""

    def decode() -> dict[str, Any]:
        sequences, tokens = tokenized.train.row(0), tokenized.tokens
        decoder = Decoder(tokens.tokenizer_folder, tokens.stop_token_ids, tokens.chat_token_ids)
        shown = [
            pieces_of(each.ids.tolist(), each.loss_mask.tolist(), decoder.text)
            for each in sequences[:_SAMPLE_SEQUENCES]
        ]
        return {"shown": shown, "sequences": len(sequences)}

    with _only_warning(context, "decode a sample row for the report"):
        return context.store.memoize(["sample", _SAMPLE_VERSION, rows_key(context)], decode, lambda sample: True)
    return {}


def _feeders_for(context: Context, folder: RunFolder) -> Feeders:
    config = context.config
    return Feeders(folder.path, config.trackers or [], context.reporter, verbose=config.log_level == "debug")


def _refresh_report(context: Context, folder: RunFolder) -> float:
    """Returns when the next one is due. After a failure that is never, so that warnings do not pile up."""
    with _only_warning(context, f"write {folder.path / REPORT}"):
        from ftpipe.reports.page import write_report

        started = time.monotonic()
        write_report(folder.path)
        return started + max(_LEAST_PAUSE_SECONDS, (time.monotonic() - started) / _SHARE_OF_TIME)
    return math.inf


@contextmanager
def _only_warning(context: Context, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        context.reporter.warn(f"Could not {doing}: {first_line(error)}. The run's results are not affected.")
