"""The scorer seam: a number for each of a model's answers, where higher is better."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ftpipe.data.chat.replies import Reply
from ftpipe.data.questions import Question

# None means that the scorer does not apply to that row.
Scores = list[float | None]


class Answered(NamedTuple):
    question: Question
    reply: Reply
    tokens: Sequence[int] = ()
    # Of the whole reply: how sure the model was.
    log_prob: float = 0.0


@dataclass(frozen=True)
class Scorer(ABC):
    """A subclass is a frozen dataclass whose fields are the `eval` settings that it takes."""

    # The model writes nothing: its answer is the likeliest of the known labels.
    ranks_labels: ClassVar[bool] = False
    # Of a conversation, the last tool call is asked for, and not the last answer.
    prefers_calls: ClassVar[bool] = False
    # Answers are compared whole, so that few distinct ones can be taken for classes.
    compares_labels: ClassVar[bool] = False
    # It applies only to rows that have an answer of their own.
    needs_reference: ClassVar[bool] = True

    @abstractmethod
    def __str__(self) -> str:
        """Return the words that follow "scored by"."""

    @property
    def identity(self) -> str:
        """Return what tells this scorer from any that may score differently."""
        return str(self)

    @staticmethod
    def suits(references: Sequence[Reply]) -> bool:
        """Say whether `auto` should pick it for these answers."""
        return False

    def applies_to(self, question: Question) -> bool:
        """Say, before any answer is written, whether this row can be scored."""
        return bool(question.reference_tokens) or not self.needs_reference

    @abstractmethod
    def scores(self, answers: Sequence[Answered]) -> Scores: ...

    def parts(self, answers: Sequence[Answered]) -> dict[str, float]:
        """Return further figures from 0 to 1 by their names, such as the share of right values for each field."""
        return {}


@dataclass(frozen=True)
class Comparing(Scorer):
    """An answer is right if it holds the same thing as the data's."""

    @abstractmethod
    def extract(self, reply: Reply) -> Any:
        """Return what is compared, or None where the reply has no such thing."""

    def applies_to(self, question: Question) -> bool:
        return super().applies_to(question) and self.extract(question.reference) is not None

    def scores(self, answers: Sequence[Answered]) -> Scores:
        return [None if wanted is None else float(given == wanted) for wanted, given in self._extracted(answers)]

    def _extracted(self, answers: Sequence[Answered]) -> list[tuple[Any, Any]]:
        return [(self.extract(each.question.reference), self.extract(each.reply)) for each in answers]


def shares(outcomes: dict[str, list[bool]]) -> dict[str, float]:
    return {name: sum(each) / len(each) for name, each in outcomes.items() if each}
