"""What must hold of the rules, whatever their numbers are."""

import math
import random
from dataclasses import replace

import pytest

from ftpipe.methods.settings import MethodSettings
from ftpipe.objectives.settings import OBJECTIVES
from ftpipe.training import default_rules as rules
from ftpipe.training.default_rules import AnswerKind, RunFacts, choose, kind_of_answers, learning_rate_for
from ftpipe.training.objective_metrics import best_step, has_stalled
from ftpipe.training.settings import TrainSettings

FACTS = RunFacts(
    objective=rules.SUPERVISED,
    hidden_size=2048,
    adapter_alpha=rules.BASE_ALPHA,
    rows=500,
    held_out_rows=50,
    answers=AnswerKind.PATTERNED,
)


def rate(steps=rules.SHORT_RUN, **facts):
    return learning_rate_for(replace(FACTS, **facts), steps).value


def resolved(given=None, **facts):
    train = TrainSettings(**(given or {}))
    choices = choose(train, {f"train.{name}" for name in given or {}}, replace(FACTS, **facts))
    assert all(choice.reason for choice in choices.values())
    return replace(train, **{name: choice.value for name, choice in choices.items()})


def test_the_rate_falls_with_the_models_size_and_the_runs_length_and_has_a_ceiling():
    by_size = [rate(hidden_size=size) for size in (8, 576, 2048, 8192)]
    by_length = [rate(steps) for steps in (1, rules.SHORT_RUN, rules.LONG_RUN, 100 * rules.LONG_RUN)]
    assert by_size == sorted(by_size, reverse=True) and by_size[1] > by_size[-1]
    assert by_length == sorted(by_length, reverse=True) and by_length[0] > by_length[-1] > 0
    assert rate(1, hidden_size=8, adapter_alpha=0.01) == pytest.approx(rules.MAX_BASE_RATE, rel=0.05)
    assert rate(hidden_size=0) == rate(hidden_size=rules.FALLBACK_HIDDEN_SIZE)


def test_the_rate_is_lower_wherever_an_update_moves_the_model_more():
    def of(**settings):
        method = MethodSettings(**settings).build()
        return rate(adapter_alpha=method.effective_alpha, trains_whole_layers=method.trains_whole_layers)

    assert of() == of(rank=64) == of(name="qlora")
    assert of() > of(alpha=128) == of(rslora=True) > of(rslora=True, rank=256)
    assert of() > of(modules_to_save=["lm_head"]) > of(name="full") == of(name="osft")
    assert all(0 < rate(objective=each.default_rules) < of() for name, each in OBJECTIVES.items() if name != "sft")


def test_answers_are_short_patterned_or_free_text_and_train_harder_in_that_order():
    draw = random.Random(0)

    def kind(make, is_chat=True):
        return kind_of_answers([make() for _ in range(rules.SAMPLED_ROWS)], is_chat=is_chat)

    def words(how_many):
        return draw.choices(range(100, 5000), k=how_many)

    assert kind(lambda: words(4)) == AnswerKind.SHORT and kind(lambda: words(4), is_chat=False) == AnswerKind.FREE_TEXT
    assert kind(lambda: [*range(8), *words(6), *range(8, 16), *words(6)]) == AnswerKind.PATTERNED
    # A repetition within one answer is no pattern of the data.
    assert kind(lambda: words(200)) == kind(lambda: words(5) * 20) == AnswerKind.FREE_TEXT
    short, patterned, free = (resolved(answers=each) for each in AnswerKind)
    assert short.lr > patterned.lr > free.lr and patterned.epochs > free.epochs
    assert len({resolved(objective=rules.PREFERENCE, answers=each) for each in AnswerKind}) == 1


@pytest.mark.parametrize("own", [*rules.SUPERVISED.values(), rules.DISTILLATION, rules.PREFERENCE, rules.REINFORCEMENT])
def test_any_data_gets_a_bounded_length_and_affordable_evaluations(own):
    draw, earlier = random.Random(0), math.inf
    for rows in sorted(int(10 ** draw.uniform(0, 7)) for _ in range(300)):
        held_out = draw.choice([1, max(rows // 9, 1), 5000])
        train = resolved(objective=own, rows=rows, held_out_rows=held_out)
        steps = math.ceil(train.epochs * rows / train.batch_size)
        assert 1 <= train.epochs <= own.max_epochs and own.min_batch_size <= train.batch_size <= 8
        assert steps >= own.min_steps or train.epochs == own.max_epochs
        assert train.result == "best" and train.early_stopping and 1 <= train.eval_subset <= held_out
        assert min(steps, 2) <= math.ceil(steps / train.eval_every) <= rules.MAX_EVALUATIONS
        share = train.eval_subset * rules.EVALUATION_ROW_COST / (train.eval_every * train.batch_size)
        assert share <= rules.EVALUATION_TIME_SHARE + 1e-9 or train.eval_every >= steps / rules.MIN_EVALUATIONS

        blind = resolved(objective=own, rows=rows, held_out_rows=0)
        assert not blind.is_steered_by_evaluation and blind.eval_every is None and blind.result == "last"
        assert blind.epochs <= own.cautious_max_epochs <= own.max_epochs
        fixed_batch = resolved({"batch_size": 8}, objective=own, rows=rows)
        assert fixed_batch.batch_size == 8 and fixed_batch.epochs <= earlier
        earlier = fixed_batch.epochs
    assert earlier == 1


def test_what_the_user_sets_wins():
    draw = random.Random(0)
    values = {"lr": 0.3, "batch_size": 7, "eval_every": 0.3, "early_stopping": 9, "result": "last", "eval_subset": 3}
    for _ in range(100):
        given = {name: value for name, value in values.items() if draw.random() < 0.4}
        train = resolved(given, rows=draw.randint(1, 999))
        assert {name: getattr(train, name) for name in given} == given
    assert resolved({"early_stopping": None}).early_stopping is None


@pytest.mark.parametrize("length", [{"epochs": 2.0}, {"max_steps": 40}])
def test_a_given_length_leaves_only_the_rate_and_what_stopping_needs(length):
    train = resolved(length, rows=20)
    assert train.lr and replace(train, lr=None) == TrainSettings(**length)
    stopping = resolved({**length, "early_stopping": 1})
    assert stopping.eval_every and stopping.best_tolerance is None


def history_of(losses):
    return [{"step": step, "eval_loss": loss} for step, loss in enumerate(losses, 1)]


def test_a_later_step_wins_a_near_tie_and_training_stops_only_when_none_has_for_a_while():
    train = TrainSettings(early_stopping=2, best_tolerance=0.1)
    noisy, overfitted = history_of([3, 1, 1.15, 1.1]), history_of([3, 1, 1.15, 1.3, 1.25])
    assert (best_step(noisy), best_step(noisy, tolerance=0.1), best_step(overfitted, tolerance=0.1)) == (2, 4, 3)
    assert has_stalled(overfitted, train) and not has_stalled(overfitted[:-1], train)
    assert not has_stalled(noisy, train) and has_stalled(noisy, replace(train, best_tolerance=None))


def test_one_unlucky_row_does_not_cost_the_later_steps_but_a_rise_on_all_rows_does():
    def best(*evaluations):
        history = [{"eval_loss": sum(each) / 10, "eval_folds": each} for each in evaluations]
        return best_step([{**line, "step": step} for step, line in enumerate(history, 1)], tolerance=0.03)

    assert best([0.02] * 10, [0.01] * 9 + [2.0]) == 2
    assert best([1.5] * 10, [1.55, 1.6] * 5) == 1


def test_training_stops_when_many_held_out_rows_are_all_solved():
    train, solved = TrainSettings(early_stopping=2, best_tolerance=0.1, eval_subset=100), history_of([1, 1e-3, 5e-4])
    assert has_stalled(solved, train) and best_step(solved, tolerance=0.1) == 3
    assert not has_stalled(solved[:-1], train) and not has_stalled(solved, replace(train, eval_subset=10))


def test_the_best_step_never_goes_back_to_a_checkpoint_that_was_dropped():
    draw = random.Random(0)
    for _ in range(200):
        history = history_of([draw.randint(0, 9) for _ in range(8)])
        bests = [best_step(history[:length], tolerance=0.3) for length in range(1, 9)]
        assert all(best in (bests[at - 1], at + 1) for at, best in enumerate(bests) if at)
