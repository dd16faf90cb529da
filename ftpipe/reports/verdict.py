"""A run's verdict: whether it beats the model that it started from, how its curve ended, and what to try next.

It is a pure function of what the run recorded. A difference counts only if `is_clear_gain` finds it beyond chance.
"""

import shlex
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from ftpipe.pipeline.progress import count, figure
from ftpipe.pipeline.setting_declarations import settings_of, value_of
from ftpipe.reports.run_metrics import Line
from ftpipe.runs.record import Outcome, RowFigures, RunRecord, Trend, Verdict
from ftpipe.runs.settings import Config
from ftpipe.scorers.statistics import fewest_rows, is_clear_gain
from ftpipe.training.objective_metrics import LOSS, ByRow, has_stalled, is_evaluated, mean_of

# A run is still improving if its last third changed the held-out loss or reward by this share of its value.
_STILL_IMPROVING = 0.02
# A score with too little room left to be worth more training.
_NEARLY_ALL_RIGHT = 0.95
_FEW_STEPS, _ENOUGH_HELD_OUT, _MANY_HELD_OUT = 5, 30, 100
_MORE_ROWS = 3
_RATE_FACTOR = 3
# The settings that `ftpipe continue` needs and may not take from a run's folder.
_TYPED_AGAIN = ("objective.rewards", "eval.score", "model.trust_remote_code", "data.fetch_images")


class Finding(NamedTuple):
    outcome: Outcome
    reason: str
    # Whether the rows are too few to show a gain of the size that was seen, or any gain.
    lacks_rows: bool = False


class Curve(NamedTuple):
    trend: Trend | None
    # The evaluated step with the best held-out loss or reward.
    best_step: int = 0


def verdict_of(
    record: RunRecord, rows: RowFigures, history: Sequence[Line], config: Config, folder: str, *, has_own_command: bool
) -> Verdict:
    """Judge a trained run. `folder` is its path as the suggested command names it.

    An earlier run in a chain of recipes has no command of its own: the one in its record trains the chain's last run.
    """
    training, primary = record["training"], config.objective.build().metrics.primary.name
    # An earlier step that was picked on these rows looks better on them than it is, so it must pass a stricter test.
    is_picked = training["exported_step"] < training["planned_steps"] and config.train.is_steered_by_evaluation
    tries = max(sum(map(is_evaluated, history)), 1) if is_picked else 1
    finding, curve = compare(rows, primary, tries), curve_of(history, primary)
    if finding.outcome == "unknown" and _lost_its_evaluation_data(record):
        finding = finding._replace(reason="it was trained on every evaluation row")
    if _is_nearly_all_right(record) and curve.trend == "improving":
        curve = curve._replace(trend="flat")
    start = "the run that it continues" if config.train.continue_from else "the base"
    headline = {
        "better": f"Better than {start}",
        "no clear gain": f"No clear gain over {start}",
        "worse": f"Worse than {start}",
        "unknown": f"Not known to be better than {start}",
    }[finding.outcome]
    sentences = [f"{headline}: {finding.reason}."]
    if training["steps"] < _FEW_STEPS:
        sentences.append(f"It took only {count(training['steps'], 'step')}.")
    if curve.trend == "improving":
        sentences.append("It was still improving at the end.")
    elif curve.trend in ("overfitted", "unstable"):
        what = "overfitted" if curve.trend == "overfitted" else "got worse, also on its training rows,"
        exported = training["exported_step"]
        kept = f", so step {exported:,} is exported" if exported < training["steps"] else ""
        sentences.append(f"It {what} after step {curve.best_step:,}{kept}.")
    commands = NextCommands(record, history, config, folder)
    purpose, words = _advice(finding, curve, commands) if has_own_command else ("try it", commands.chat())
    return Verdict(
        outcome=finding.outcome, trend=curve.trend, text=" ".join(sentences), advice=purpose, command=shlex.join(words)
    )


def compare(rows: RowFigures, primary: str, tries: int = 1) -> Finding:
    """Compare the held-out rows before and after training, by their scores, or else by the `primary` metric."""
    before, after = rows.get("before", {}), rows.get("after", {})
    if not after:
        return Finding("unknown", "no rows were held out")
    rose, fell = ("fell", "rose") if primary == LOSS.name else ("rose", "fell")
    gains = is_clear_gain(after[primary], before[primary], lower_is_better=primary == LOSS.name, tries=tries)
    loses = is_clear_gain(before[primary], after[primary], lower_is_better=primary == LOSS.name)
    name = "score" if "score" in after else primary
    finding = _compare_scores(before, after, tries) if "score" in after else None
    lacks_rows = "score" in after and _would_be_better_on_more_rows(before, after)
    if finding and not (finding.outcome == "no clear gain" and lacks_rows):
        return finding
    if loses and ("score" not in after or (mean_of(after["score"]) or 0) <= (mean_of(before["score"]) or 0)):
        return Finding("worse", f"the held-out {primary} clearly {fell}")
    if gains and "score" not in after:
        return Finding("better", f"the held-out {primary} clearly {rose}")
    if (measured := sum(each is not None for each in after[name])) < fewest_rows(tries):
        return Finding("no clear gain", f"with {count(measured, 'held-out row')}, any change may be chance", True)
    if lacks_rows:
        reason = f"the score rose, but on {count(measured, 'held-out row')} that may be chance"
        return Finding("no clear gain", reason, True)
    if gains:
        return Finding("no clear gain", f"the held-out {primary} {rose}, but the score did not clearly rise")
    return Finding("no clear gain", f"the held-out {name} changed too little to tell from chance")


def _compare_scores(before: ByRow, after: ByRow, tries: int) -> Finding | None:
    """Return what the scores show, or None if they did not clearly change."""
    if is_clear_gain(before["score"], after["score"]):
        return Finding("worse", "the held-out score clearly fell")
    if not is_clear_gain(after["score"], before["score"], tries=tries):
        return None
    if (baseline := after.get("baseline")) and not is_clear_gain(after["score"], baseline, tries=tries):
        share = figure(mean_of(baseline) or 0, is_share=True)
        return Finding("no clear gain", f"it does not clearly beat always giving the most common label ({share})")
    return Finding("better", "the held-out score clearly rose")


def _would_be_better_on_more_rows(before: ByRow, after: ByRow) -> bool:
    """Return whether the same scores on several times the rows would be a clear gain, where the rows are few."""
    if len(after["score"]) >= _MANY_HELD_OUT:
        return False
    repeated = [{name: values * _MORE_ROWS for name, values in each.items()} for each in (before, after)]
    finding = _compare_scores(repeated[0], repeated[1], tries=1)
    return finding is not None and finding.outcome == "better"


def curve_of(history: Sequence[Line], primary: str) -> Curve:
    """Say how the held-out loss or reward moved towards the end of training. That takes two evaluations."""
    lines = [line for line in history if "eval_folds" in line]
    # A continued run may evaluate more rows than the run before it did.
    lines = [line for line in lines if len(line["eval_folds"]) == len(lines[-1]["eval_folds"])]
    if len(lines) < 2:
        return Curve(None)
    is_loss = primary == LOSS.name
    sign = 1 if is_loss else -1
    best, last = min(lines, key=lambda line: sign * line[f"eval_{primary}"]), lines[-1]
    if is_clear_gain(best["eval_folds"], last["eval_folds"], lower_is_better=is_loss, tries=len(lines) - 1):
        span = min(best["step"], last["step"] - best["step"])
        then, now = (
            fmean([line[primary] for line in history[end - span : end] if line.get(primary) is not None] or [0])
            for end in (best["step"], last["step"])
        )
        return Curve("overfitted" if sign * now < sign * then else "unstable", best["step"])
    earlier = next((line for line in reversed(lines) if 3 * line["step"] <= 2 * last["step"]), lines[0])
    has_gained = is_clear_gain(
        last["eval_folds"], earlier["eval_folds"], lower_is_better=is_loss, least=_STILL_IMPROVING
    )
    return Curve("improving" if has_gained and best is last else "flat", best["step"])


def _is_nearly_all_right(record: RunRecord) -> bool:
    is_share = record.get("scoring", {}).get("is_share", False)
    return bool(is_share) and (record["eval_score"]["after"] or 0) >= _NEARLY_ALL_RIGHT


def _lost_its_evaluation_data(record: RunRecord) -> bool:
    """Return whether the run was given separate evaluation data, all of which overlaps the training rows."""
    return bool(record["eval_data_fingerprint"] and record["split"]["overlap"] and not record["data"]["evaluation"])


class NextCommands:
    """Builds the commands that can follow a run, as lists of words, from the command that made it."""

    def __init__(self, record: RunRecord, history: Sequence[Line], config: Config, folder: str) -> None:
        self.record, self.config, self._history, self._folder = record, config, history, folder
        self._words = shlex.split(record["command"])
        self.is_continue = self._words[1:2] == ["continue"]

    def chat(self) -> list[str]:
        images = ["--image", "FILE"] if self.record.get("rows_with_images") else []
        return ["ftpipe", "chat", self._folder, "--compare", *images]

    def inspect(self) -> list[str]:
        return ["ftpipe", "inspect", self._folder]

    def changed(self, settings: dict[str, Any], subcommand: Sequence[str] = ()) -> list[str]:
        """Return the run's command with other values for some settings, and without its output folder."""
        dropped = {"output", *settings, *(settings_of(Config)[key].rules.excludes for key in settings)}
        kept = [word for word in self._words[1:] if _key_of(word) not in dropped]
        if self.config.output and "output" not in map(_key_of, self._words):
            settings = {**settings, "output": "null"}
        return ["ftpipe", *subcommand, *kept, *(f"{key}={value}" for key, value in settings.items())]

    def with_rate(self, factor: float) -> list[str]:
        train = self.config.train
        rates = {"train.lr": train.lr, "train.min_lr": train.min_lr}
        return self.changed({key: f"{rate * factor:.2g}" for key, rate in rates.items() if rate})

    def longer(self) -> list[str]:
        """Return the command that trains further: from the run's checkpoint where that can be done, or else anew."""
        config, steps = self.config, max(2 * self.record["training"]["steps"], 4 * _FEW_STEPS)
        needed = {
            key
            for key in _TYPED_AGAIN
            if (value := value_of(config, key)) and not settings_of(Config)[key].rules.allows_in_recipes(value)
        }
        typed = [word for word in self._words if _key_of(word) in needed]
        would_stop = has_stalled(list(self._history), config.train, by_score=config.eval.by_score)
        if not self.is_continue and (would_stop or needed != set(map(_key_of, typed))):
            return self.changed({"train.max_steps": steps})
        go_on = ["train.early_stopping=null"] if would_stop else []
        return ["ftpipe", "continue", self._folder, f"train.max_steps={steps}", *go_on, *typed]


def _key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


def _advice(finding: Finding, curve: Curve, commands: NextCommands) -> tuple[str, list[str]]:
    """Return the one thing to try next, as the words that follow "To", and its command."""
    record, config = commands.record, commands.config
    # A continuation's data is fixed. A pruned trial that `continue` has finished takes no other settings at all.
    may_restart = not (commands.is_continue or config.train.continue_from)
    may_change_rate = bool(config.train.continue_from) or may_restart
    has_peaked = curve.trend in ("overfitted", "unstable")
    if may_restart and _lost_its_evaluation_data(record):
        return "hold some rows out instead", commands.changed({"data.eval_path": "null", "data.eval_split": "null"})
    if has_peaked and may_restart and not config.train.is_steered_by_evaluation and config.train.eval_every:
        return "export the best step instead", commands.changed({"train.result": "best"})
    if finding.outcome == "worse" and may_change_rate:
        return "try a lower learning rate", commands.with_rate(1 / _RATE_FACTOR)
    if curve.trend == "improving" or (record["training"]["steps"] < _FEW_STEPS and finding.outcome != "worse"):
        return "train it for longer", commands.longer()
    if finding.outcome == "better" or _is_nearly_all_right(record):
        return "try it", commands.chat()
    if finding.lacks_rows and any(each["is_held_out"] for each in record.get("doubted_labels", {}).get("rows", [])):
        return "check the labels that it doubts, among them held-out ones", commands.inspect()
    if finding.outcome == "unknown" or finding.lacks_rows:
        wanted = max(_ENOUGH_HELD_OUT, _MORE_ROWS * record["split"]["held_out"])
        has_spare_rows = (record["data"]["available"] or 0) + record["split"]["held_out"] >= 3 * wanted
        if may_restart and has_spare_rows and not record["eval_data_fingerprint"]:
            return "measure it on more held-out rows", commands.changed({"data.eval_rows": wanted})
    elif curve.trend == "overfitted" and may_restart:
        return "look for faults in the data, before you add more rows", commands.changed({}, ["inspect"])
    elif curve.trend == "unstable" and may_change_rate:
        return "try a lower learning rate", commands.with_rate(1 / _RATE_FACTOR)
    elif not has_peaked and may_restart:
        # The rule's rate is near the highest that helps.
        if "train.lr" not in record["chosen"]:
            return "try a higher learning rate", commands.with_rate(_RATE_FACTOR)
        if curve.trend is None:
            return "train it for longer", commands.longer()
        if "scoring" in record:
            return "look for faults in the data, before you add more rows", commands.changed({}, ["inspect"])
    return "judge its answers yourself", commands.chat()
