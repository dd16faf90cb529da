"""Several runs side by side: a table ranked by a held-out figure, with its ties, and a page with their curves."""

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
from ftpipe.pipeline.progress import count, duration, figure
from ftpipe.pipeline.setting_declarations import flattened
from ftpipe.reports.html_report import COLORS, Series, averaged, chart, write_page
from ftpipe.reports.redaction import PathShortener
from ftpipe.reports.run_metrics import SCORE, RunMetrics, shared_figures
from ftpipe.reports.summary import aligned
from ftpipe.runs.git_ignore import ignore_runs
from ftpipe.runs.portable_paths import LocalPath, portable_names
from ftpipe.runs.run import REPORT
from ftpipe.runs.shared_recipe import PATH_KEYS
from ftpipe.scorers.statistics import is_clear_gain

# These settings only say where output goes, or follow from other settings.
_NOT_SHOWN = ("output", "cache", "data_cache", "log_level", "trackers", "export.", "expect.", "sweep.")
_AS_TYPED = {"method.name": "method", "device.kind": "device", "objective.name": "objective", "engine.name": "engine"}
_LONGEST_CELL, _WIDTH = 36, 120


class Ranking:
    """Runs sorted best first, with a column for each setting in which they differ.

    Where no held-out figure means the same in all of them, only runs whose losses do are ranked against each other.
    """

    def __init__(self, runs: Sequence[RunMetrics], folder: Path) -> None:
        # `folder` is what the runs are named from, and where the page goes.
        self._folder = folder
        evaluated = [run for run in runs if _loss(run) is not None]
        shared = shared_figures(evaluated)
        # The name of the figure that ranks all runs, if there is one.
        self.ranked_by = next(iter(shared), None)
        groups: dict[str, list[RunMetrics]] = {}
        for run in sorted(evaluated, key=lambda run: list(OBJECTIVES.values()).index(type(run.objective))):
            groups.setdefault("" if shared else run.meaning_of(_primary(run)), []).append(run)
        self._groups = [sorted(group, key=lambda run: _standing(run, shared)) for group in groups.values()]
        self.runs = [*(run for group in self._groups for run in group), *(run for run in runs if _loss(run) is None)]
        # The leaders that are not clearly better than some other runs, with those runs.
        self.tied = [run for group in self._groups for run in _ties(group, self.ranked_by or _primary(group[0]))]
        self._by_accuracy = bool(evaluated) and self.ranked_by == evaluated[0].objective.metrics.accuracy
        self.by_reward = bool(evaluated) and all("eval_loss" not in run.result for run in evaluated)
        self._has_scores = any("eval_score" in run.result for run in runs)
        settings = [_settings_of(run) for run in self.runs]
        # A setting that some runs lack has no effect there, and another column says why.
        self._values = {
            _AS_TYPED.get(key, key): [each.get(key, "–") for each in settings]
            for key in dict.fromkeys(key for each in settings for key in each)
            if not key.startswith(_NOT_SHOWN) and len({each[key] for each in settings if key in each}) > 1
        }
        self._columns = {key: _shortened(values) for key, values in self._values.items()}

    @property
    def caution(self) -> str | None:
        evaluated = [run for group in self._groups for run in group]
        if len({run.meaning_of(_primary(run)) for run in evaluated}) > 1:
            cause = "These runs differ in their held-out tokens or their objective, so not all losses can be compared."
            if self.ranked_by:
                return f"{cause} They are ranked by their {self._figure_in_words}."
            return f"{cause} Only runs whose losses can are ranked against each other."
        if len({run.meaning_of(SCORE) for run in evaluated if run.figure(SCORE) is not None}) > 1:
            return "These runs differ in their scorer, so not all scores can be compared."
        return None

    @property
    def best(self) -> RunMetrics | None:
        """Return the first run, if it has finished. It need not be clearly the best: see `winner`."""
        return next((run for run in self.runs[:1] if _loss(run) is not None and not run.stopped_at), None)

    @property
    def winner(self) -> RunMetrics | None:
        """Return the run that is clearly better than all others that have finished, if there are such others."""
        if not (self.ranked_by and self.best) or self.tied:
            return None
        finished = _finished(self._groups[0])
        return self.best if len(finished) > 1 and _are_paired(finished, self.ranked_by) else None

    @property
    def conclusion(self) -> str | None:
        """Say in a sentence how much the order can be trusted."""
        if self.tied:
            rows = count(self.tied[0].record["data"]["evaluation"]["usable"], "held-out row")
            where = f" on {rows}" if self.ranked_by else ""
            return f"The runs marked 1= are tied: their differences{where} are slight, or may be chance."
        if self.winner:
            return f"The first is clearly better than the other finished runs, by its {self._figure_in_words}."
        if any(run.stopped_at for run in self.runs):
            return "Halving goes by the figures at each pause, however close. A pruned trial need not be worse."
        return None

    @property
    def _figure_in_words(self) -> str:
        return f"held-out {self.ranked_by}".replace("_", " ")

    def _place_of(self, run: RunMetrics) -> str:
        group = next((each for each in self._groups if run in each), [])
        if not group or (len(group) == 1 and not self.ranked_by):
            return "–"
        return "1=" if run in self.tied else str(group.index(run) + 1)

    def rows(self) -> list[list[str]]:
        """Return the header, then a row for each run."""
        results = ["held-out reward" if self.by_reward else "held-out loss"]
        results += [*(["score"] if self._has_scores else []), *(["accuracy"] if self._by_accuracy else [])]
        rows = [["#", *results, *self._columns, "steps", "time", "status", "run"]]
        for place, run in enumerate(self.runs):
            loss, seconds = _loss(run), sum(line["seconds"] for line in run.metrics)
            standing = [self._place_of(run), "–" if loss is None else f"{loss:.4f}"]
            if loss is not None and not self.by_reward and "eval_loss" not in run.result:
                standing[1] = f"reward {standing[1]}"
            if self._has_scores:
                standing.append(_cell(run.figure(SCORE), is_share=run.score_metric.is_share))
            if self._by_accuracy:
                standing.append(_cell(run.figure(run.objective.metrics.accuracy), is_share=True))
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
        first = rows[0].index("steps") - len(self._columns)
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
        for key, values in self._values.items():
            for row, cell in zip(rows, _shortened(self._without_folders(key, values)), strict=True):
                row[header.index(key)] = cell
        ignore_runs(self._folder)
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
            conclusion=self.conclusion,
            ranked_by=self.ranked_by and self._figure_in_words,
            has_pruned=any(run.stopped_at for run in self.runs),
        )
        return self._folder / name

    def _without_folders(self, key: str, values: list[str]) -> list[str]:
        """Return a column's values with only as much of each outside path as tells it from the others."""
        outside = {each: LocalPath(Path(each)) for each in values if key in PATH_KEYS and Path(each).is_absolute()}
        names = portable_names(outside.values())
        return [
            "…" + names[outside[value]].removeprefix(".") if value in outside else PathShortener(run).text(value)
            for run, value in zip(self.runs, values, strict=True)
        ]

    def _name_of(self, run: RunMetrics) -> str:
        return os.path.relpath(run.path.resolve(), self._folder.resolve())


def _loss(run: RunMetrics) -> float | None:
    """Return the run's held-out loss, or its held-out reward if it has no loss."""
    return run.result.get("eval_loss", run.result.get("eval_reward"))


def _primary(run: RunMetrics) -> str:
    return run.objective.metrics.primary.name


def _standing(run: RunMetrics, shared: Sequence[str]) -> list[float]:
    """Return the sort key for ranking runs, lowest best. A stopped trial ranks after those that trained longer."""
    return [1 / run.stopped_at["step"] if run.stopped_at else 0, *map(run.cost, shared or [_primary(run)])]


def _finished(runs: Sequence[RunMetrics]) -> list[RunMetrics]:
    return [run for run in runs if not run.stopped_at]


def _are_paired(runs: Sequence[RunMetrics], name: str) -> bool:
    """Return whether the runs have recorded a figure for the same rows. Those of earlier releases have not."""
    lengths = {len(run.by_row(name)) for run in runs}
    return len(lengths) == 1 and 0 not in lengths


def _ties(ranked: Sequence[RunMetrics], name: str) -> list[RunMetrics]:
    """Return the first run and those that it does not clearly beat, row by row, or [] if it beats them all."""
    if len(finished := _finished(ranked)) < 2:
        return []
    first, *others = finished
    tied = [
        run
        for run in others
        if _are_paired([first, run], name)
        and not is_clear_gain(first.by_row(name), run.by_row(name), lower_is_better=name == "loss", tries=len(others))
    ]
    return [first, *tied] if tied else []


def _cell(value: float | None, *, is_share: bool) -> str:
    return "–" if value is None else figure(value, is_share=is_share)


def _settings_of(run: RunMetrics) -> dict[str, str]:
    """Return a run's settings as text, with paths and revisions normalized so that equal ones compare equal."""
    settings = {key: _shown(value) for key, value in flattened(run.shown_settings).items()}
    settings.pop("model.revision", None)
    if commit := run.record.get("model", {}).get("revision"):
        settings[f"revision of {settings.get('model.name')}"] = commit
    for key in settings.keys() & PATH_KEYS:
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
