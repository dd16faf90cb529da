"""GRPO's rewards: weighted scorers, the format and length rewards, and the checks of their settings."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from ftpipe.data.eval_questions import Question
from ftpipe.pipeline.errors import InputError, did_you_mean
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.user_patterns import UserPattern
from ftpipe.scorers.base import Answered, Scorer, Scores
from ftpipe.scorers.builtin import SCORERS, Regex
from ftpipe.scorers.function import FunctionScorer, names_a_function
from ftpipe.scorers.user_modules import UserFile
from ftpipe.training.objective_needs import Graded, Rewards

# Ranking labels writes nothing that could be rewarded.
REWARD_NAMES = (*(name for name, each in SCORERS.items() if not each.ranks_labels), "format", "length")
# By default, the length reward leaves this share of objective.max_new_tokens unpenalized.
_FREE_SHARE = 0.8


@dataclass(frozen=True)
class FormatReward(Scorer):
    """Rewards a finished completion for matching a regex. By default it requires reasoning and then an answer."""

    pattern: str | None

    needs_reference = False

    def __str__(self) -> str:
        return f"the format {self.pattern or 'of reasoning'}"

    def scores(self, answers: Sequence[Answered]) -> Scores:
        return [float(self._matches(each) and not each.reply.is_cut_off) for each in answers]

    def _matches(self, answer: Answered) -> bool:
        if self.pattern is None:
            return bool(answer.reply.reasoning and answer.reply.content.strip())
        pattern = UserPattern(self.pattern, f"objective.format_regex={self.pattern}", re.DOTALL)
        return pattern.matches_whole(answer.reply.text.strip())


@dataclass(frozen=True)
class LengthReward(Scorer):
    """DAPO's soft length penalty: 0 up to `target` tokens, and then falling linearly to -1 at `limit`."""

    target: int
    limit: int

    needs_reference = False

    def __str__(self) -> str:
        return f"length beyond {self.target} of {self.limit} tokens"

    def scores(self, answers: Sequence[Answered]) -> Scores:
        return [min(self.target - len(each.tokens), 0) / (self.limit - self.target) for each in answers]


@dataclass(frozen=True)
class RewardScorers:
    """The scorers that `objective.rewards` names, with their weights."""

    # By the name under which each is logged.
    scorers: dict[str, Scorer]
    weights: list[float]

    @classmethod
    def of(cls, settings: Rewards) -> "RewardScorers":
        """Build the scorers from the settings. This executes the files of any reward functions."""
        if not settings.rewards:
            raise InputError(
                "objective=grpo needs rewards, such as objective.rewards=[number]. There are "
                f"{', '.join(REWARD_NAMES)}, and your own functions as FILE.py:NAME."
            )
        scorers, seen = {}, Counter[str]()
        # The functions of one file share its state.
        files: dict[Path, UserFile] = {}
        for named in settings.rewards:
            name = named.rpartition(":")[2]
            seen[name] += 1
            scorers[name if seen[name] == 1 else f"{name}_{seen[name]}"] = _scorer(named, settings, files)
        return cls(scorers, settings.reward_weights or [1.0] * len(scorers))

    @property
    def identity(self) -> list[str]:
        """Identify the rewards for cache keys. A function is identified by its source code, not by its file's path."""
        return [each.identity for each in self.scorers.values()]

    def check(self, questions: Sequence[Question], *, has_begun: bool) -> None:
        """Raise InputError if a reward applies to none of these rows, or does not suit those of a new run."""
        for name, scorer in self.scorers.items():
            if not has_begun:
                scorer.check(questions)
            if not any(map(scorer.applies_to, questions)):
                first = next((each.reference.text[:200] for each in questions if each.reference_tokens), None)
                why = f"it cannot read their answers, such as {first!r}" if first else "they have no answers"
                raise InputError(
                    f"The reward {name} applies to none of the first {count(len(questions), 'row')}: {why}. Name the "
                    "right columns with data.columns.prompt and data.columns.answer, or choose another reward."
                )

    def grade(self, answers: Sequence[Answered]) -> list[Graded]:
        """Score each answer with every reward that applies to it."""
        rewards: list[dict[str, float | None]] = [dict.fromkeys(self.scorers) for _ in answers]
        for name, scorer in self.scorers.items():
            places = [at for at, each in enumerate(answers) if scorer.applies_to(each.question)]
            for at, score in zip(places, scorer.scores([answers[at] for at in places]), strict=True):
                rewards[at][name] = score
        return [
            Graded(question.asked, reply.shown, len(tokens), reply.is_cut_off, self._total(scores), scores)
            for (question, reply, tokens, _), scores in zip(answers, rewards, strict=True)
        ]

    def _total(self, scores: dict[str, float | None]) -> float | None:
        terms = [weight * each for weight, each in zip(self.weights, scores.values(), strict=True) if each is not None]
        return sum(terms) if terms else None


def _scorer(named: str, settings: Rewards, files: dict[Path, UserFile]) -> Scorer:
    if named == "format":
        return FormatReward(settings.format_regex)
    if named == "length":
        limit = settings.max_new_tokens
        target = int(limit * _FREE_SHARE) if settings.target_tokens is None else settings.target_tokens
        return LengthReward(target, limit)
    if named == "regex":
        return Regex(settings.answer_regex)
    return SCORERS[named]() if named in SCORERS else FunctionScorer.load(named, "reward", files)


def without_folders(rewards: Sequence[str]) -> list[str]:
    return [PurePath(each).name for each in rewards]


def names_functions(rewards: Any) -> bool:
    return any(map(names_a_function, rewards if isinstance(rewards, list) else [rewards]))


def check_reward_settings(settings: Rewards) -> None:
    if not (rewards := settings.rewards):
        return
    for named in rewards:
        if named not in REWARD_NAMES and not names_a_function(named):
            raise InputError(
                f"There is no reward {named}.{did_you_mean(named, REWARD_NAMES)} objective.rewards takes "
                f"{', '.join(REWARD_NAMES)}, or your own function as FILE.py:NAME."
            )
    if (weights := settings.reward_weights) and len(weights) != len(rewards):
        raise InputError(
            f"objective.reward_weights has {count(len(weights), 'weight')} for {count(len(rewards), 'reward')}. "
            "Give one for each, in the same order."
        )
    for key, pattern in (("answer_regex", settings.answer_regex), ("format_regex", settings.format_regex)):
        UserPattern(pattern or "", f"objective.{key}={pattern}")
    if (settings.target_tokens or 0) >= settings.max_new_tokens:
        raise InputError(
            f"objective.target_tokens={settings.target_tokens} must be below "
            f"objective.max_new_tokens={settings.max_new_tokens}, or no completion is too long."
        )
