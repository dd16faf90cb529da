"""A run's metrics.jsonl together with its held-out results, as reports, rankings and trackers read them."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from ftpipe.objectives.settings import OBJECTIVES, ObjectiveSettings
from ftpipe.runs.run import METRICS, Run
from ftpipe.training.objective import Objective
from ftpipe.training.objective_metrics import Metric, standing_of

Line = dict[str, Any]


class RunMetrics(Run):
    """A run with the lines of its metrics.jsonl. The run may still be training."""

    @cached_property
    def metrics(self) -> list[Line]:
        path = self.path / METRICS
        return parse_metrics(path.read_bytes().splitlines()) if path.exists() else []

    @cached_property
    def objective(self) -> Objective:
        name = self.shown_settings.get("objective", {}).get("name")
        return (ObjectiveSettings(name) if name in OBJECTIVES else ObjectiveSettings()).build()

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

    @property
    def result(self) -> Line:
        return self.stopped_at or self.held_out("after")

    def standing(self, *, by_score: bool) -> tuple[float, ...]:
        """Return the sort key for ranking runs, lowest best. A stopped trial ranks after those that trained longer."""
        own = standing_of(self.result, by_score=by_score)
        return math.isinf(own[1]), 1 / self.stopped_at["step"] if self.stopped_at else 0, *own

    @property
    def score_metric(self) -> Metric:
        return Metric("score", "score", is_share=self.record.get("scoring", {}).get("is_share", False))

    @cached_property
    def lines(self) -> list[Line]:
        """Return each step's metrics, with run.json's held-out results added at step 0 and at the exported step."""
        exported, after = self.record.get("training", {}).get("exported_step"), self.held_out("after")
        measured = {each["step"]: each for each in self.record.get("rounds", [])} | {exported: after}
        steps = (measured.get(line["step"], {}) | line for line in self.metrics)
        return [{"step": 0, **self.held_out("before")}, *steps]

    def curve(self, name: str) -> list[tuple[int, float]]:
        return [(line["step"], line[name]) for line in self.lines if line.get(name) is not None]


def parse_metrics(texts: Iterable[bytes]) -> list[Line]:
    lines = []
    for text in texts:
        # A killed run may leave half a line.
        with suppress(ValueError):
            line = json.loads(text)
            lines.append({**line, "tokens_per_second": line["tokens"] / line["seconds"] if line["seconds"] else None})
    return lines
