"""How an objective's metrics are named, printed and stored in run.json, and how the best step is chosen."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from ftpipe.training.objective_needs import Graded
from ftpipe.training.settings import TrainSettings

Metrics = dict[str, float]
# By a metric's name, each held-out row's figure. Their mean is the metric. None where it does not apply to a row.
ByRow = dict[str, list[float | None]]
# Each reward is a metric too, under the user's name for it.
REWARD_PREFIX = "rewards/"
_FOLDS = 16
# A later step that is worse than the best by no more than this many standard errors is in a near tie with it.
_NOISE = 1.5
# At this held-out loss on this many rows, every row is right and more steps cannot show a gain.
_SOLVED_LOSS, _SOLVED_ROWS = 0.002, 100


@dataclass(frozen=True)
class Metric:
    """A number, such as accuracy, that training logs as `name`. An evaluation that measures it logs `eval_<name>`."""

    name: str
    # The word that stands before the number in a line of text.
    label: str
    is_share: bool = False
    # The progress line shows it.
    is_printed: bool = True

    @property
    def title(self) -> str:
        """Return the metric's capitalized display name, such as "Reward margin"."""
        if self.label.isupper():
            return self.label
        return self.name.replace("_", " ").replace(REWARD_PREFIX, "reward: ").capitalize()


LOSS, REWARD = Metric("loss", "loss"), Metric("reward", "reward")


@dataclass(frozen=True)
class MetricSet:
    """The metrics that an objective logs beside its loss, and how reports and run.json present them."""

    logged: tuple[Metric, ...] = ()
    # What shows progress and ranks runs. It is REWARD where the loss says nothing about progress.
    primary: Metric = LOSS
    # The name of the logged metric whose held-out change the run's summary states after the primary one's.
    secondary: str = ""
    # The name of the metric whose exponential is a perplexity, and which tokens that covers if not all.
    perplexity: str = ""
    perplexity_note: str = ""
    # The field of run.json that holds the held-out metrics, and each one's name there. None keeps all as they are.
    record_field: str = ""
    record_names: Mapping[str, str] | None = None
    # The objective's settings that do not affect held-out metrics. Runs that differ in any other cannot be compared.
    independent_of: tuple[str, ...] = ()
    # A held-out share that ranks runs whose losses cannot be compared, and the settings that change what it means.
    accuracy: str = ""
    accuracy_depends_on: tuple[str, ...] = ()

    def settings_behind(self, name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the objective's settings that change the scale or the meaning of a held-out metric."""
        if name == self.accuracy:
            return {key: settings.get(key) for key in ("name", *self.accuracy_depends_on)}
        return {key: value for key, value in settings.items() if key not in self.independent_of}

    def headline(self, values: Mapping[str, Any], prefix: str = "") -> str:
        """Format metrics as one line, such as "loss 0.6931, accuracy 50%"."""
        parts = []
        if self.primary == LOSS:
            loss = values.get(f"{prefix}loss")
            parts.append(f"loss {math.nan if loss is None else loss:.4f}")
        for metric in self.logged:
            value = values.get(prefix + metric.name)
            if metric.is_printed and value is not None:
                parts.append(f"{metric.label} {value:{'.0%' if metric.is_share else '.2f'}}")
        return ", ".join(parts)

    def to_record(self, before: Metrics, after: Metrics) -> dict[str, Any]:
        """Return the held-out metrics from before and after training, in the form that run.json stores."""

        def renamed(values: Metrics) -> Metrics:
            if self.record_names is None:
                return values
            return {stored: values[name] for name, stored in self.record_names.items() if name in values}

        return {self.record_field: {"before": renamed(before), "after": renamed(after)}} if self.record_field else {}

    def from_record(self, record: Mapping[str, Any], when: str) -> Metrics:
        """Read the held-out metrics and loss from run.json's `record`. `when` is "before" or "after" training."""
        names = {stored: name for name, stored in (self.record_names or {}).items()}
        stored = (record.get(self.record_field) or {}).get(when) or {}
        values = {"loss": (record.get("eval_loss") or {}).get(when)}
        values |= {names.get(name, name): value for name, value in stored.items()}
        return {name: value for name, value in values.items() if value is not None}

    def summary(self, record: Mapping[str, Any]) -> str:
        """Describe how training changed the held-out metrics, as in "Held-out loss 0.6931 → 0.5102."."""
        before, after = self.from_record(record, "before"), self.from_record(record, "after")

        def change(name: str, style: str) -> str:
            return f"{before[name]:{style}} → {after[name]:{style}}"

        if self.primary.name not in after:
            if self.primary == LOSS:
                return f"Last training loss {record['training']['loss']:.4f}; no rows were held out."
            return f"No rows were held out to measure the {self.primary.label} on."
        text = f"Held-out {self.primary.label} {change(self.primary.name, '.4f' if self.primary == LOSS else '.3f')}"
        rewards = [name for name in after if name.startswith(REWARD_PREFIX) and name in before]
        if len(rewards) > 1:
            text += f" ({', '.join(name.removeprefix(REWARD_PREFIX) + ' ' + change(name, '.3f') for name in rewards)})"
        for metric in self.logged:
            if metric.name == self.secondary and metric.name in after:
                text += f". {metric.title} {change(metric.name, '.0%' if metric.is_share else '.4f')}"
        return f"{text}."


def mean_of(scores: Iterable[float | None]) -> float | None:
    known = [each for each in scores if each is not None]
    return fmean(known) if known else None


def reward_metrics(graded: list[Graded]) -> dict[str, Any]:
    """Return the mean rewards, mean length and truncation rate of some scored completions."""
    return {
        "reward": mean_of(each.total for each in graded),
        **{REWARD_PREFIX + name: mean_of(each.rewards[name] for each in graded) for name in graded[0].rewards},
        "unrewarded": fmean(each.total is None for each in graded),
        "completion_length": fmean(each.token_count for each in graded),
        "cut_off": fmean(each.is_cut_off for each in graded),
    }


def fold_means(values: list[float | None]) -> list[float | None]:
    """Return the means of a few interleaved groups of rows. They let two evaluations be compared pair by pair."""
    means = (mean_of(values[first::_FOLDS]) for first in range(min(len(values), _FOLDS)))
    return [None if each is None else float(f"{each:.5g}") for each in means]


def is_evaluated(line: dict[str, Any]) -> bool:
    return "eval_loss" in line or "eval_reward" in line


def standing_of(figures: dict[str, Any], *, by_score: bool) -> tuple[float, float]:
    """Return a sort key that puts the best evaluation first: by score if `by_score`, then by loss or reward."""
    cost = figures.get("eval_loss", -figures.get("eval_reward", -math.inf))
    return -figures.get("eval_score", -math.inf) if by_score else cost, cost


def best_step(history: list[dict[str, Any]], *, by_score: bool = False, tolerance: float | None = None) -> int | None:
    """Return the evaluated step with the best held-out metrics, or None if no step was evaluated.

    With a `tolerance`, it is the last step in a near tie with the best: one that gives back at most that share of the
    gain since the first evaluation, or that the rows cannot tell from the best.
    A further evaluation either becomes the best or changes nothing, so only one earlier checkpoint need be kept.
    """
    if not (standings := _standings(history, by_score)):
        return None
    if tolerance is None:
        return min(standings)[-1]
    first, (lowest, _, best) = standings[0][0], min(standings)
    # The folds are of the loss or reward, and say nothing about a score's noise.
    folds: dict[int, Any] = {line["step"]: [] if by_score else line.get("eval_folds", []) for line in history}
    return max(
        step
        for cost, _, step in standings
        if cost - lowest <= max(tolerance * (first - lowest), _NOISE * _standard_error(folds[step], folds[best]))
    )


def _standard_error(folds: list[float | None], others: list[float | None]) -> float:
    """Return the standard error of the difference between two evaluations of the same rows, or 0 if it is unknown."""
    gaps = [own - other for own, other in zip(folds, others, strict=False) if own is not None and other is not None]
    return stdev(gaps) / math.sqrt(len(gaps)) if len(folds) == len(others) and len(gaps) > 1 else 0.0


def step_to_export(history: list[dict[str, Any]], train: TrainSettings, *, by_score: bool) -> int | None:
    """Return the best step so far if that is to be the result, and otherwise None."""
    return best_step(history, by_score=by_score, tolerance=train.best_tolerance) if train.result == "best" else None


def has_stalled(history: list[dict[str, Any]], train: TrainSettings, *, by_score: bool = False) -> bool:
    """Say whether to stop early because the held-out metrics have stopped improving."""
    # Only the history may decide this, so that a resumed run stops at the same step.
    standings = _standings(history, by_score)
    if train.early_stopping is None or not standings:
        return False
    if train.best_tolerance and train.early_stopping_delta is None:
        best = best_step(history, by_score=by_score, tolerance=train.best_tolerance) or 0
        return sum(step > best for _, _, step in standings) >= train.early_stopping or _is_solved(history, train)
    lowest, waited = float("inf"), 0
    for cost, _, _ in standings:
        waited += 1
        if cost < lowest - (train.early_stopping_delta or 0):
            lowest, waited = cost, 0
    return waited >= train.early_stopping


def _is_solved(history: list[dict[str, Any]], train: TrainSettings) -> bool:
    """Say whether the latest evaluations, as many as early stopping waits for, left nothing to learn."""
    patience = train.early_stopping or 1
    losses = [line["eval_loss"] for line in history if "eval_loss" in line][-patience:]
    return (train.eval_subset or 0) >= _SOLVED_ROWS and len(losses) == patience and max(losses) < _SOLVED_LOSS


def _standings(history: list[dict[str, Any]], by_score: bool) -> list[tuple[float, float, int]]:
    lines = (line for line in history if ("eval_score" in line if by_score else is_evaluated(line)))
    return [(*standing_of(line, by_score=by_score), line["step"]) for line in lines]
