"""The rules that choose the learning rate, the length of a run and its evaluations, where the user sets none.

They read neither the device nor the engine, so a recipe means the same everywhere. Every number that they use is here.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from ftpipe.pipeline.progress import count
from ftpipe.pipeline.setting_declarations import with_values
from ftpipe.training.settings import TrainSettings

# The base rate is that of supervised training with the default adapter. It falls with a power of the hidden size.
BASE_RATE, BASE_HIDDEN_SIZE = 1e-3, 576
# Published sweeps find that LoRA often diverges from 3e-3 on.
MAX_BASE_RATE = 2.5e-3
# Assumed for a model whose config names no hidden size.
FALLBACK_HIDDEN_SIZE = 4096
# Outside this range of steps, the rate follows a power of the length, within these factors.
SHORT_RUN, LONG_RUN, STEPS_POWER = 100, 2000, 0.25
MAX_SHORT_RUN_FACTOR, MIN_LONG_RUN_FACTOR = 1.3, 0.5
# With LoRA's scale of alpha / rank, the best rate hardly depends on the rank. It falls as alpha grows.
BASE_ALPHA, ALPHA_POWER = 32, 0.5
# Layers that train in full beside an adapter share its rate, and tolerate less.
WHOLE_LAYERS_FACTOR = 0.3

EVALUATIONS_PER_EPOCH = 2
MIN_EVALUATIONS, MAX_EVALUATIONS = 3, 20
# A long epoch is evaluated this often, unless that would exceed MAX_EVALUATIONS.
STEPS_BETWEEN_EVALUATIONS = 100
# The share of the training time that evaluations may take, and the cost of evaluating a row against training on it.
# With frozen base weights, the backward pass costs about as much as the forward pass.
EVALUATION_TIME_SHARE, EVALUATION_ROW_COST = 0.1, 1 / 2
MIN_EVAL_SUBSET, MAX_EVAL_SUBSET = 32, 256
# Training stops after an epoch without improvement, counted in evaluations and kept within these limits.
MIN_PATIENCE, MAX_PATIENCE = 2, 4
BEST_TOLERANCE = 0.03

# The kind of the answers is judged on so many rows, and on the first tokens of each answer.
SAMPLED_ROWS, SAMPLED_TOKENS = 64, 64
SHORT_ANSWER_TOKENS = 16
# The share of the answers' token trigrams that an earlier answer has too. It is under 0.05 in prose, and over 0.25 in
# worked solutions, JSON and tool calls.
PATTERNED_SHARE = 0.18


class AnswerKind(Enum):
    SHORT = "short answers"
    PATTERNED = "answers in a fixed form"
    FREE_TEXT = "free text"


@dataclass(frozen=True)
class Rules:
    """The numbers in which the rules differ between objectives, and between kinds of answers."""

    # Factors of the base rate: with an adapter, and when the model's own weights train.
    adapter_rate: float
    full_rate: float
    # The power of the hidden size with which the rate falls.
    size_power: float
    # The usual number of epochs. Larger data gets fewer, down to one, so that about `target_rows` rows are read.
    epochs: int
    target_rows: int
    # Small data gets a smaller batch and then more epochs, until it has `min_steps`.
    min_steps: int
    min_batch_size: int
    max_epochs: int
    # In place of `epochs` and `max_epochs` if no rows are held out, since nothing would show overfitting.
    cautious_epochs: int
    cautious_max_epochs: int


# An objective has one set of numbers, or one for each kind of answers.
ObjectiveRules = Rules | dict[AnswerKind, Rules]

_PATTERNED = Rules(
    adapter_rate=1.2,
    full_rate=0.1,
    size_power=0.3,
    epochs=3,
    target_rows=30_000,
    min_steps=30,
    min_batch_size=4,
    max_epochs=10,
    cautious_epochs=2,
    cautious_max_epochs=5,
)
SUPERVISED = {
    # A few tokens a row teach little in a step, and the model must come to answer unlike its base.
    AnswerKind.SHORT: replace(_PATTERNED, adapter_rate=2.2, cautious_epochs=3),
    AnswerKind.PATTERNED: _PATTERNED,
    # The base already writes such text, and overfits it from the second epoch on.
    AnswerKind.FREE_TEXT: replace(
        _PATTERNED, adapter_rate=0.45, full_rate=0.045, epochs=2, target_rows=10_000, min_steps=20, max_epochs=5
    ),
}
DISTILLATION = replace(_PATTERNED, adapter_rate=0.5, full_rate=0.05, size_power=0.6, target_rows=10_000)
PREFERENCE = Rules(
    adapter_rate=0.1,
    full_rate=0.005,
    size_power=0.8,
    epochs=2,
    target_rows=4000,
    min_steps=30,
    min_batch_size=8,
    max_epochs=4,
    cautious_epochs=1,
    cautious_max_epochs=2,
)
# Each prompt is answered several times, and anew in each epoch.
REINFORCEMENT = replace(PREFERENCE, adapter_rate=0.12, epochs=1, target_rows=1000, max_epochs=10, cautious_max_epochs=5)


def kind_of_answers(answers: Sequence[Sequence[int]], *, is_chat: bool) -> AnswerKind:
    """Judge the kind of the answers by their token ids. It shows how much a model must change to write them."""
    if is_chat and sum(map(len, answers)) <= SHORT_ANSWER_TOKENS * len(answers):
        return AnswerKind.SHORT
    seen: set[tuple[int, ...]] = set()
    repeated = total = 0
    for answer in answers:
        tokens = answer[:SAMPLED_TOKENS]
        trigrams = [tuple(tokens[at : at + 3]) for at in range(len(tokens) - 2)]
        repeated += sum(each in seen for each in trigrams)
        total += len(trigrams)
        seen.update(trigrams)
    return AnswerKind.PATTERNED if repeated > PATTERNED_SHARE * total else AnswerKind.FREE_TEXT


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What the rules know of a run."""

    objective: ObjectiveRules
    # 0 if it is unknown.
    hidden_size: int
    # The adapter's scale times its rank, which is alpha for plain LoRA. None if the model's own weights train.
    adapter_alpha: float | None
    trains_whole_layers: bool = False
    # The usable training rows, and the held-out rows.
    rows: int
    held_out_rows: int
    answers: AnswerKind

    @property
    def rules(self) -> Rules:
        return self.objective[self.answers] if isinstance(self.objective, dict) else self.objective

    def reason(self, *parts: str) -> str:
        """Join the parts of a reason, after the kind of the answers if that picked the rules."""
        return ", ".join([self.answers.value, *parts] if isinstance(self.objective, dict) else parts)


class Choice(NamedTuple):
    value: Any
    reason: str


# By the name of a `train` setting.
Choices = dict[str, Choice]


def open_settings(train: TrainSettings, given: Collection[str] = ()) -> set[str]:
    """Return the names of the `train` settings that a rule may choose. `given` has the keys that the user set."""
    names = {"lr"}
    if not train.has_length:
        names |= {"epochs", "result"}
        # A user who sets early stopping to null turns it off, and one who sets it up gets it as described.
        names |= set() if "train.early_stopping" in given else {"early_stopping"}
        if not train.is_steered_by_evaluation and train.early_stopping_delta is None:
            names.add("best_tolerance")
    if train.eval_every is None and (train.is_steered_by_evaluation or not train.has_length):
        names |= {"eval_every", "eval_subset"}
    unset = {name for name in names if getattr(train, name) is None}
    return unset if train.has_length or "train.batch_size" in given else unset | {"batch_size"}


def choose(train: TrainSettings, given: Collection[str], facts: RunFacts) -> Choices:
    """Return a value and its reason for each open setting that the run has a use for."""
    names, choices = open_settings(train, given), Choices()

    def take(proposed: Choices) -> TrainSettings:
        """Accept the proposed values of open settings, and return the settings with all choices so far."""
        choices.update({name: choice for name, choice in proposed.items() if name in names})
        return with_values(train, {name: choice.value for name, choice in choices.items()})

    sized = take(_length(train.batch_size, facts, may_shrink="batch_size" in names) if "epochs" in names else {})
    steps = sized.max_steps or math.ceil(max(round((sized.epochs or 0) * facts.rows), 1) / sized.batch_size)
    take({"lr": learning_rate_for(facts, steps)})
    if not facts.held_out_rows:
        take({"result": Choice("last", "no held-out rows could show a better step")})
        return choices
    every, subset = _evaluations(steps, sized.batch_size, facts)
    steered = take(
        {
            "early_stopping": _patience(train.eval_every or every.value, facts.rows / sized.batch_size),
            "result": Choice("best", "the step that does best on the held-out rows is exported"),
        }
    )
    if steered.is_steered_by_evaluation:
        tolerance = Choice(BEST_TOLERANCE, "a later step wins a near tie")
        take({"best_tolerance": tolerance, "eval_every": every, "eval_subset": subset})
    return choices


def learning_rate_for(facts: RunFacts, steps: int) -> Choice:
    rules, hidden_size, rate = facts.rules, facts.hidden_size or FALLBACK_HIDDEN_SIZE, BASE_RATE
    if steps < SHORT_RUN:
        rate *= min((SHORT_RUN / steps) ** STEPS_POWER, MAX_SHORT_RUN_FACTOR)
    elif steps > LONG_RUN:
        rate *= max((LONG_RUN / steps) ** STEPS_POWER, MIN_LONG_RUN_FACTOR)
    if facts.adapter_alpha is None:
        share, trained = rules.full_rate, "the model's own weights"
    else:
        rate *= (BASE_ALPHA / facts.adapter_alpha) ** ALPHA_POWER
        share, trained = rules.adapter_rate, "an adapter"
        if facts.adapter_alpha != BASE_ALPHA:
            trained += " of this scale"
        if facts.trains_whole_layers:
            share, trained = share * WHOLE_LAYERS_FACTOR, f"{trained} and whole layers"
    size = f"hidden size {hidden_size:,}" if facts.hidden_size else "an unknown hidden size"
    size_factor = min((BASE_HIDDEN_SIZE / hidden_size) ** rules.size_power, 1)
    # Two digits can be typed, and do not depend on how a machine rounds a power.
    rounded = float(f"{min(rate * share, MAX_BASE_RATE) * size_factor:.2g}")
    return Choice(rounded, facts.reason(trained, size, count(steps, "step")))


def _length(batch_size: int, facts: RunFacts, *, may_shrink: bool) -> Choices:
    """Choose the number of epochs and, for small data, a smaller batch size."""
    rules, rows, choices = facts.rules, facts.rows, Choices()
    usual, most = rules.epochs, rules.max_epochs
    if not facts.held_out_rows:
        usual, most = rules.cautious_epochs, rules.cautious_max_epochs
    epochs = _within(round(rules.target_rows / rows), 1, usual)
    reason = facts.reason(f"{'enough' if epochs < usual else 'usual'} for {count(rows, 'row')}")
    if may_shrink and epochs * rows < rules.min_steps * batch_size and rules.min_batch_size < batch_size:
        batch_size = rules.min_batch_size
        choices["batch_size"] = Choice(batch_size, f"more steps from {count(rows, 'row')}")
    if (more := min(math.ceil(rules.min_steps * batch_size / rows), most)) > epochs:
        epochs, reason = more, f"more steps from {count(rows, 'row')}"
    caution = "" if facts.held_out_rows else ", with none held out to show overfitting"
    return {"epochs": Choice(float(epochs), reason + caution), **choices}


def _evaluations(steps: int, batch_size: int, facts: RunFacts) -> tuple[Choice, Choice]:
    """Choose the steps between evaluations, and how many held-out rows each of them reads."""
    affordable_per_step = batch_size * EVALUATION_TIME_SHARE / EVALUATION_ROW_COST
    least_rows = min(facts.held_out_rows, MIN_EVAL_SUBSET)
    every = min(facts.rows / batch_size / EVALUATIONS_PER_EPOCH, STEPS_BETWEEN_EVALUATIONS)
    every = max(every, steps / MAX_EVALUATIONS, least_rows / affordable_per_step)
    every = math.ceil(min(every, steps / MIN_EVALUATIONS))
    rows = _within(int(every * affordable_per_step), least_rows, min(facts.held_out_rows, MAX_EVAL_SUBSET))
    which = "all the" if rows == facts.held_out_rows else f"a fixed part of the {facts.held_out_rows:,}"
    return (
        Choice(every, f"up to {count(math.ceil(steps / every), 'evaluation')}"),
        Choice(rows, f"they read {which} held-out rows"),
    )


def _patience(eval_every: float | str, steps_per_epoch: float) -> Choice:
    if isinstance(eval_every, int):
        per_epoch = steps_per_epoch / eval_every
    else:
        per_epoch = 1 / eval_every if isinstance(eval_every, float) else 1
    patience = _within(round(per_epoch), MIN_PATIENCE, MAX_PATIENCE)
    return Choice(patience, f"it stops when {count(patience, 'evaluation')} in a row are clearly worse")


def _within(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))
