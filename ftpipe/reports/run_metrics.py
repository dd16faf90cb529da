"""A run's metrics.jsonl together with its held-out results, as reports, rankings and trackers read them."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ftpipe.objectives.settings import OBJECTIVES, ObjectiveSettings
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.runs.run import METRICS, ROW_FIGURES, Run
from ftpipe.training.objective import Objective, need_of
from ftpipe.training.objective_metrics import ByRow, Metric, mean_of
from ftpipe.training.objective_needs import ReferenceLogProbs

Line = dict[str, Any]
SCORE = "score"


class RunMetrics(Run):
    """A run with the lines of its metrics.jsonl. The run may still be training."""

    @cached_property
    def metrics(self) -> list[Line]:
        path = self.path / METRICS
        return parse_metrics(path.read_bytes().splitlines()) if path.exists() else []

    @cached_property
    def objective(self) -> Objective:
        settings = self.shown_settings.get("objective", {})
        own = {name: settings[name] for name in ("name", "loss") if name in settings}
        return (ObjectiveSettings(**own) if own.get("name") in OBJECTIVES else ObjectiveSettings()).build()

    @property
    def lineage(self) -> list[dict[str, Any]]:
        return self.record.get("lineage") or []

    def held_out(self, when: str) -> Line:
        """Return the held-out metrics from "before" or "after" training (`when`), named as in metrics.jsonl."""
        record: dict[str, Any] = dict(self.record)
        values = self.objective.metrics.from_record(record, when) | {"score": record.get("eval_score", {}).get(when)}
        return {f"eval_{name}": value for name, value in values.items() if value is not None}

    @property
    def is_selected_by_score(self) -> bool:
        return bool(self.shown_settings.get("eval", {}).get("select_by") == "score")

    @property
    def stopped_at(self) -> Line | None:
        """Return the last step and held-out metrics of a sweep trial that is pruned or paused, or else None."""
        rounds = self.record.get("rounds") if self.record.get("status") in ("pruned", "paused") else None
        return rounds[-1] if rounds else None

    @cached_property
    def result(self) -> Line:
        """Return the held-out metrics by which the run is ranked."""
        accuracy = self.objective.metrics.accuracy
        from_rows = {f"eval_{accuracy}": mean_of(self._rows[accuracy])} if accuracy and accuracy in self._rows else {}
        return self.stopped_at or (from_rows | after if (after := self.held_out("after")) else {})

    def figure(self, name: str) -> float | None:
        return self.result.get(f"eval_{name}")

    def cost(self, name: str) -> float:
        """Return a held-out figure with the sign that makes lower better. A run without it has an infinite cost."""
        value = self.figure(name)
        return math.inf if value is None else value if name == "loss" else -value

    def by_row(self, name: str) -> list[float | None]:
        """Return each held-out row's share of a figure, or [] if the run has not recorded those."""
        values, whole = self._rows.get(name, []), self.figure(name)
        # A later trial may have evaluated the same folder in another way.
        return values if whole is not None and math.isclose(mean_of(values) or 0, whole, abs_tol=1e-9) else []

    @cached_property
    def _rows(self) -> ByRow:
        return dict((read_json(self.path / ROW_FIGURES) or {}).get("after", {}))

    def meaning_of(self, name: str) -> str:
        """Return what two runs must share for a held-out figure to mean the same in both."""
        record, data = self.record, self.shown_settings.get("data", {})
        counts = record.get("data", {}).get("evaluation") or {}
        source = record.get("eval_data_fingerprint") or record.get("data_fingerprint")
        shared = [name, source, counts.get("usable"), data.get("filter"), data.get("eval_shuffle")]
        if name == SCORE:
            scoring = record.get("scoring", {})
            return json.dumps([*shared, scoring.get("metric"), scoring.get("sampled_from") and scoring["scored_rows"]])
        settings = self.shown_settings.get("objective", {})
        # An objective with a reference measures a model against its own base.
        base = record.get("model", {}).get("digest") if need_of(self.objective, ReferenceLogProbs) else None
        # Another tokenizer, template or length shows in the number of labelled tokens.
        tokens = None if name == self.objective.metrics.accuracy else counts.get("labelled")
        return json.dumps([*shared, base, tokens, self.objective.metrics.settings_behind(name, settings)])

    @property
    def score_metric(self) -> Metric:
        return Metric("score", "score", is_share=self.record.get("scoring", {}).get("is_share", False))

    @cached_property
    def lines(self) -> list[Line]:
        """Return each step's metrics, with run.json's held-out results added at the steps that they describe."""
        exported, after = self.record.get("training", {}).get("exported_step"), self.held_out("after")
        measured = {each["step"]: each for each in self.record.get("rounds", [])} | {exported: after}
        measured = {self.record.get("before_step", 0): self.held_out("before")} | measured
        return [measured.get(line["step"], {}) | line for line in [{"step": 0}, *self.metrics]]

    def curve(self, name: str) -> list[tuple[int, float]]:
        return [(line["step"], line[name]) for line in self.lines if line.get(name) is not None]


def shared_figures(runs: Sequence[RunMetrics]) -> list[str]:
    """Return the names of the held-out figures that all these runs have, with one meaning. The first ranks them."""
    if not runs:
        return []
    metrics = runs[0].objective.metrics
    first = [SCORE] if all(run.is_selected_by_score for run in runs) else []
    return [
        name
        for name in dict.fromkeys([*first, metrics.primary.name, SCORE, metrics.accuracy])
        if all(run.figure(name) is not None for run in runs) and len({run.meaning_of(name) for run in runs}) == 1
    ]


def parse_metrics(texts: Iterable[bytes]) -> list[Line]:
    lines = []
    for text in texts:
        # A killed run may leave half a line.
        with suppress(ValueError):
            line = json.loads(text)
            lines.append({**line, "tokens_per_second": line["tokens"] / line["seconds"] if line["seconds"] else None})
    return lines
