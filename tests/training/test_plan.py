from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ftpipe.data.sequences import ImageSpan, TokenSequence
from ftpipe.objectives.sft import Sft
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example
from ftpipe.training.step_plan import FAST_PATHS, PACKING, ExecutionOptions
from tests.planning import sft_plan

# Rows made of a few blocks, so that they often share prefixes, of all lengths.
_BLOCKS = [[1] * 9, [2] * 8, [1] * 5 + [3] * 7, [4], [5, 6, 7]]
ROWS = st.lists(
    st.tuples(st.lists(st.sampled_from(_BLOCKS), min_size=2, max_size=6), st.integers(1, 4)), min_size=1, max_size=8
)


def _sequences(rows):
    sequences = []
    for blocks, period in rows:
        ids = np.concatenate(blocks)
        sequences.append((ids, (np.arange(len(ids)) % period == 0) | (np.arange(len(ids)) == 1)))
    return sequences


def _walk(passes, held=()):
    for each in passes:
        yield each, held
        yield from _walk(each.dependents, (*held, *each.segments))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(ROWS, st.integers(1, 120), st.sampled_from([(), (PACKING,), FAST_PATHS]))
def test_every_label_is_predicted_once_from_exactly_its_own_context(rows, budget, fast_paths):
    sequences = _sequences(rows)
    plan = sft_plan(sequences, ExecutionOptions(budget, False, fast_paths))
    predicted, computed = Counter(), []
    for each, held in _walk(plan.micro_batches):
        assert each.tokens <= budget or len(each.segments) == 1
        for number, segment in enumerate(each.segments):
            assert set(segment.path()) <= {*held, *each.segments[: number + 1]}
            context = np.concatenate([seen.tokens for seen in segment.path()]).tolist()
            assert len(context) == segment.start + len(segment.tokens)
            computed.append(segment)
            for offset, target, times in segment.targets.T:
                predicted[(*context[: segment.start + offset + 1], target)] += times
    wanted = Counter(tuple(ids[: at + 1]) for ids, labelled in sequences for at in labelled.nonzero()[0] if at)
    assert predicted == wanted
    assert plan.labelled_tokens == wanted.total()
    assert len(set(computed)) == len(computed)
    assert plan.computed_tokens == sum(len(segment.tokens) for segment in computed)


def test_a_shared_prompt_counts_once_under_any_budget():
    rows = [np.concatenate([np.arange(500), np.full(51, 1000 + row)]) for row in range(8)]
    sequences = [(row, np.arange(len(row)) >= 500) for row in rows]
    for budget in (1, 100, 600, 10_000):
        plan = sft_plan(sequences, ExecutionOptions(budget, False, FAST_PATHS))
        assert (plan.tokens, plan.computed_tokens, plan.shared_tokens) == (8 * 551, 500 + 8 * 50, 7 * 500)


def test_equal_tokens_are_not_shared_past_different_media():
    def shared_tokens(*digests):
        ids = np.arange(60)
        examples = [Example([TokenSequence(ids, ids >= 50, spans=(ImageSpan(20, 30, each),))]) for each in digests]
        return plan_step(examples, Sft(), ExecutionOptions(1000, False, FAST_PATHS)).shared_tokens

    assert (shared_tokens("cat", "cat"), shared_tokens("cat", "dog")) == (59, 20)
