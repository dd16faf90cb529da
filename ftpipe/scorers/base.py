"""The `Scorer` base classes. A scorer gives each of a model's answers a number, where higher is better."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from ftpipe.data.chat.reply_parser import Reply
from ftpipe.data.eval_questions import Question

# None means that the scorer does not apply to that row.
Scores = list[float | None]


class Answered(NamedTuple):
    """A question with the model's reply to it."""

    question: Question
    reply: Reply
    tokens: Sequence[int] = ()
    # The log-probability of the whole reply.
    log_prob: float = 0.0


@dataclass(frozen=True)
class Scorer(ABC):
    """Scores a model's answers. A subclass is a frozen dataclass whose fields are the `eval` settings it takes."""

    # Its name in reports, where it follows "scored by". Override `__str__` if the name depends on a setting.
    title: ClassVar[str]
    # The model writes nothing: its answer is the likeliest of the known labels.
    ranks_labels: ClassVar[bool] = False
    # The model is asked for a conversation's last tool call, instead of its last answer.
    prefers_calls: ClassVar[bool] = False
    # Whole answers are compared, so data with few distinct answers can be reported as classification.
    compares_labels: ClassVar[bool] = False
    # It applies only to rows that have a reference answer.
    needs_reference: ClassVar[bool] = True

    def __str__(self) -> str:
        return self.title

    @property
    def identity(self) -> str:
        """Return a string for cache keys that differs between any two scorers that may score differently."""
        return str(self)

    @property
    def imports(self) -> dict[str, str]:
        """Return the digest of each of the user's modules that it imports. Keys hold these beside `identity`."""
        return {}

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        """Say whether to pick this scorer for data with these reference answers, where the user names none."""
        return False

    def check(self, questions: Sequence[Question]) -> None:  # noqa: B027
        """Raise InputError if another scorer is needed for these rows."""

    def applies_to(self, question: Question) -> bool:
        """Say, before any answer is generated, whether this row can be scored."""
        return bool(question.reference_tokens) or not self.needs_reference

    @abstractmethod
    def scores(self, answers: Sequence[Answered]) -> Scores: ...

    def parts(self, answers: Sequence[Answered]) -> dict[str, float]:
        """Return named sub-scores from 0 to 1, such as the accuracy of each JSON field."""
        return {}


@dataclass(frozen=True)
class MatchScorer(Scorer):
    """Scores 1 if `extract` finds the same value in the model's answer as in the reference answer, and else 0."""

    @abstractmethod
    def extract(self, reply: Reply) -> Any:
        """Return the value to compare, or None if the reply has none."""

    def applies_to(self, question: Question) -> bool:
        return super().applies_to(question) and self.extract(question.reference) is not None

    def scores(self, answers: Sequence[Answered]) -> Scores:
        return [None if wanted is None else float(given == wanted) for wanted, given in self._extracted(answers)]

    def _extracted(self, answers: Sequence[Answered]) -> list[tuple[Any, Any]]:
        # A thought that never ended holds guesses, and no answer.
        replies = (Reply("") if each.reply.is_in_thought else each.reply for each in answers)
        pairs = zip(answers, replies, strict=True)
        return [(self.extract(each.question.reference), self.extract(reply)) for each, reply in pairs]


def nearly_all(outcomes: Iterable[Any]) -> bool:
    return fmean(map(bool, outcomes)) >= 0.9
