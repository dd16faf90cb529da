"""A run's last lines: how long it took, what came of it, where the model is, and what to type next."""

import os
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

from ftpipe.exporters.format import format_named, notes_on
from ftpipe.pipeline.reporting import count, duration, figure
from ftpipe.reports.scores import interval
from ftpipe.runs.expectations import verdict
from ftpipe.runs.folder import REPORT
from ftpipe.runs.settings import Config

_SHOWN_CHARACTERS = 300


def summary(record: Any, config: Config, seconds: float, *, is_brief: bool = False) -> str:
    if record["path"] is None:
        return f"Done in {duration(seconds)}. The results are on node 0."
    path = Path(record["path"])
    folder = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    lines = [""]
    trained = "train" in record["stages"]
    for sample in record["answers"] if trained else []:
        lines += [_labelled(label, sample[label]) for label in ("prompt", "before", "after")] + [""]
    done = f"Done in {duration(seconds)}."
    if trained:
        done += f" {config.objective.build().metrics.summary(record)}"
    lines += filter(None, [done, _scores(record) if trained else "", verdict(record)])
    if is_brief:
        return f"{done} It is in {folder}."
    if config.until != "export":
        return "\n".join([*lines, f"Stopped after {config.until}, in {folder}. Run it again without until= to go on."])
    models = [str(folder / format_named(name).path) for name in config.export.formats or []]
    lines += notes_on(record["exports"], config.export, folder, f"{_program()} export {shlex.quote(str(folder))}")
    lines.append(f"The model is in {' and '.join(models)}, and the report in {folder / REPORT}. To try it:")
    image = " --image FILE" * bool(record.get("rows_with_images"))
    return "\n".join([*lines, f"  {_program()} chat {shlex.quote(str(folder))} --compare{image}"])


def _scores(record: Any) -> str:
    if not (scoring := record.get("scoring")):
        return ""
    is_share = scoring["is_share"]
    before, after = (figure(record["eval_score"][when], is_share=is_share) for when in ("before", "after"))
    ends = f"; 95% interval {interval(ends, is_share=is_share)}" if (ends := scoring["intervals"]["tuned"]) else ""
    what, rows = "Right answers" if is_share else "Score", count(scoring["scored_rows"], "held-out row")
    return f"{what} {before} → {after} ({rows}, by {scoring['metric']}{ends})."


def _program() -> str:
    """Return how to call ftpipe, also where its environment is not activated."""
    own = Path(sys.executable).with_name("ftpipe")
    if shutil.which("ftpipe") == str(own) or not own.exists():
        return "ftpipe"
    return shlex.quote(os.path.relpath(own) if own.is_relative_to(Path.cwd()) else str(own))


def _labelled(label: str, text: str) -> str:
    text = " ".join(text.split())
    text = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
    return textwrap.fill(text or "(nothing)", 110, initial_indent=f"{label:<8}", subsequent_indent=" " * 8)
