"""Several runs side by side: a table ranked by held-out loss or score, and a page with their curves overlaid."""

import json
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ftpipe.objectives.settings import OBJECTIVES
from ftpipe.pipeline.atomic_files import from_cwd
from ftpipe.pipeline.progress import duration, figure
from ftpipe.pipeline.setting_declarations import flattened
from ftpipe.reports.html_report import COLORS, Series, averaged, chart, write_page
from ftpipe.reports.run_metrics import RunMetrics
from ftpipe.reports.summary import aligned
from ftpipe.runs.run import REPORT

# These settings only say where output goes, or follow from other settings.
_NOT_SHOWN = ("output", "cache", "data_cache", "log_level", "trackers", "export.", "expect.", "sweep.")
_AS_TYPED = {"method.name": "method", "device.kind": "device", "objective.name": "objective", "engine.name": "engine"}
_PLACES = {
    "model.name",
    "model.chat_template",
    "data.path",
    "data.eval_path",
    "train.continue_from",
    "objective.teacher",
}
_LONGEST_CELL, _WIDTH = 36, 120


class Ranking:
    """Runs sorted best first, with a column for each setting in which they differ."""

    def __init__(self, runs: Sequence[RunMetrics], folder: Path) -> None:
        # `folder` is what the runs are named from, and where the page goes.
        self._folder = folder
        evaluated = [run for run in runs if _loss(run) is not None]
        self.by_score = bool(evaluated) and all(run.is_selected_by_score for run in evaluated)
        self.runs = sorted(runs, key=lambda run: run.standing(by_score=self.by_score))
        if not self.by_score:
            # Scores compare across objectives, but a reward and two kinds of loss do not.
            order = {each: at for at, each in enumerate(OBJECTIVES.values())}
            self.runs.sort(key=lambda run: (_loss(run) is None, order[type(run.objective)]))
        self.by_reward = bool(evaluated) and all("eval_loss" not in run.result for run in evaluated)
        self._has_scores = any("eval_score" in run.result for run in runs)
        settings = [_settings_of(run) for run in self.runs]
        # A setting that some runs lack has no effect there, and another column says why.
        self._columns = {
            _AS_TYPED.get(key, key): _shortened([each.get(key, "–") for each in settings])
            for key in dict.fromkeys(key for each in settings for key in each)
            if not key.startswith(_NOT_SHOWN) and len({each[key] for each in settings if key in each}) > 1
        }

    @property
    def caution(self) -> str | None:
        if len({_comparability_key(run) for run in self.runs if _loss(run) is not None}) > 1:
            return "These runs differ in their held-out tokens or their objective, so not all losses can be compared."
        if len({run.record["scoring"]["metric"] for run in self.runs if "scoring" in run.record}) > 1:
            return "These runs differ in their scorer, so not all scores can be compared."
        return None

    @property
    def best(self) -> RunMetrics | None:
        return next((run for run in self.runs[:1] if _loss(run) is not None and not run.stopped_at), None)

    def rows(self) -> list[list[str]]:
        """Return the header, then a row for each run."""
        results = ["held-out reward" if self.by_reward else "held-out loss", *(["score"] if self._has_scores else [])]
        rows = [["#", *results, *self._columns, "steps", "time", "status", "run"]]
        for place, run in enumerate(self.runs):
            loss, seconds = _loss(run), sum(line["seconds"] for line in run.metrics)
            standing = ["–", "–"] if loss is None else [str(place + 1), f"{loss:.4f}"]
            if loss is not None and not self.by_reward and "eval_loss" not in run.result:
                standing[1] = f"reward {standing[1]}"
            if self._has_scores:
                score = run.result.get("eval_score")
                standing.append("–" if score is None else figure(score, is_share=run.score_metric.is_share))
            planned = f" of {run.record['planned_steps']:,}" if run.stopped_at else ""
            work = [f"{len(run.metrics):,}{planned}", duration(seconds) if run.metrics else "–"]
            differences = [column[place] for column in self._columns.values()]
            rows.append([*standing, *differences, *work, str(run.record.get("status")), self._name_of(run)])
        return rows

    def table(self) -> str:
        """Return the ranking as a text table. If that is too wide, each run's settings go on lines below it."""
        rows, room = self.rows(), shutil.get_terminal_size((_WIDTH, 0)).columns
        for row, run in zip(rows[1:], self.runs, strict=True):
            row[-1] = shlex.quote(str(from_cwd(run.path)))
        wide = aligned(rows, range(len(rows[0])))
        if max(map(len, wide.splitlines())) <= room or not self._columns:
            return wide
        first = 3 if self._has_scores else 2
        narrow = [row[:first] + row[first + len(self._columns) :] for row in rows]
        header, *lines = aligned(narrow, range(len(narrow[0]))).splitlines()
        for at in range(len(lines)):
            own = (
                f"{key}={column[at]}".replace(" ", "\xa0")
                for key, column in self._columns.items()
                if column[at] not in ("–", "null")
            )
            lines[at] += "\n" + textwrap.indent(textwrap.fill("  ".join(own), room - 4, break_on_hyphens=False), "    ")
        return "\n".join([header, *lines]).replace("\xa0", " ")

    def write_page(self, name: str) -> Path:
        # More curves than this could not be told apart by colour.
        drawn = list(enumerate(self.runs[: len(COLORS)]))
        charts = [
            chart(
                title,
                [Series(f"#{at + 1}", averaged(run.curve(metric), 100), COLORS[at]) for at, run in drawn],
                from_zero=False,
                size=(620, 380),
            )
            for title, metric in (
                ("Training reward", "reward") if self.by_reward else ("Training loss", "loss"),
                ("Held-out reward", "eval_reward"),
                ("Held-out loss", "eval_loss"),
                ("Held-out score", "eval_score"),
            )
        ]
        header, *rows = self.rows()
        write_page(
            self._folder / name,
            "ranking.html",
            name=self._folder.resolve().name,
            header=header,
            rows=rows,
            links=[f"./{quote(Path(self._name_of(run), REPORT).as_posix(), errors='replace')}" for run in self.runs],
            colors=COLORS,
            charts=list(filter(None, charts)),
            caution=self.caution,
            by_score=self.by_score,
            by_reward=self.by_reward,
            has_pruned=any(run.stopped_at for run in self.runs),
        )
        return self._folder / name

    def _name_of(self, run: RunMetrics) -> str:
        return os.path.relpath(run.path.resolve(), self._folder.resolve())


def _loss(run: RunMetrics) -> float | None:
    """Return the run's held-out loss, or its held-out reward if it has no loss."""
    return run.result.get("eval_loss", run.result.get("eval_reward"))


def _comparability_key(run: RunMetrics) -> str:
    """Return what two runs must share for their held-out losses to be comparable."""
    record = run.record
    rows = record.get("eval_data_fingerprint") or record.get("data_fingerprint")
    settings = run.shown_settings.get("objective", {}).items()
    objective = {name: value for name, value in settings if name not in run.objective.metrics.independent_of}
    return json.dumps([rows, record.get("data", {}).get("evaluation", {}).get("labelled"), objective])


def _settings_of(run: RunMetrics) -> dict[str, str]:
    """Return a run's settings as text, with paths and revisions normalized so that equal ones compare equal."""
    settings = {key: _shown(value) for key, value in flattened(run.shown_settings).items()}
    settings.pop("model.revision", None)
    if commit := run.record.get("model", {}).get("revision"):
        settings[f"revision of {settings.get('model.name')}"] = commit
    for key in settings.keys() & _PLACES:
        # Unlike Path.exists, this takes a text of any length.
        if os.path.exists(path := Path(run.record.get("started_in", ""), settings[key]).absolute()):  # noqa: PTH110
            settings[key] = str(from_cwd(path))
    return settings


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _shortened(cells: list[str]) -> list[str]:
    """Truncate a column's long values, dropping their common prefix first so that the differences stay visible."""
    cells = [" ".join(cell.split()) for cell in cells]
    long = [cell for cell in cells if len(cell) > _LONGEST_CELL]
    shared = next((at for at, letters in enumerate(zip(*long, strict=False)) if len({*letters}) > 1), sys.maxsize)

    def cut(cell: str) -> str:
        start = max(min(shared - 8, len(cell) - _LONGEST_CELL), 0)
        stop = start + _LONGEST_CELL
        return ("…" if start else "") + cell[start:stop] + ("…" if len(cell) > stop else "")

    return list(map(cut, cells))
