import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.pipeline.errors import InputError
from ftpipe.training.batching.plan import FAST_PATHS, ExecutionOptions
from ftpipe.training.batching.planner import balance_ranks
from tests.planning import examples_of, sft_plan

LENGTHS = st.lists(st.integers(2, 80), min_size=1, max_size=20)


def rows_of(lengths):
    """All begin with the same 20 tokens."""
    sequences = [np.r_[np.arange(20), np.full(length, 50 + number)] for number, length in enumerate(lengths)]
    return [(ids, np.arange(len(ids)) > 20) for ids in sequences]


def predictions(passes):
    own = sum(int(segment.targets[2].sum()) for each in passes for segment in each.segments)
    return own + sum(predictions(each.dependents) for each in passes)


@settings(derandomize=True, deadline=None)
@given(LENGTHS, st.integers(2, 5))
def test_ranks_differ_by_no_more_than_one_row(lengths, ranks):
    loads = [sum(20 + lengths[at] for at in share) for share in balance_ranks(examples_of(rows_of(lengths)), ranks)]
    assert sum(loads) == sum(lengths) + 20 * len(lengths)
    assert max(loads) - min(loads) <= max(lengths) + 20


@settings(derandomize=True, deadline=None)
@given(LENGTHS, st.integers(2, 5), st.integers(1, 300), st.booleans())
def test_every_label_is_on_one_rank_and_lockstep_ranks_make_as_many_passes(lengths, ranks, budget, lockstep):
    plan = sft_plan(rows_of(lengths), ExecutionOptions(budget, False, FAST_PATHS, lockstep=lockstep, ranks=ranks))
    assert len(plan.rank_plans) == ranks and all(share.micro_batches for share in plan.rank_plans)
    labelled = sum(lengths) - len(lengths)
    assert sum(predictions(share.micro_batches) for share in plan.rank_plans) == labelled
    assert {share.normalizer for share in plan.rank_plans} == {labelled}
    if lockstep:
        assert len({len(share.micro_batches) for share in plan.rank_plans}) == 1
        assert not any(each.dependents for each in plan.micro_batches)


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("engine=fsdp method=qlora", "engine=ddp or zero2"),
        ("engine=zero3 method=osft", "engine=ddp or fsdp"),
        ("engine=zero2 train.optimizer=adamw_8bit", "engine=ddp"),
        ("engine=ddp device=mlx", "engine=single"),
        ("engine=fsdp engine.offload=optimizer", "engine=zero2 or zero3"),
        ("engine=zero3 engine.offload=optimizer device=cpu", "no effect"),
        ("engine.nodes=2", "no effect"),
        ("device.cards=[0,1]", "Add engine=ddp"),
        ("engine=ddp engine.nodes=2 engine.node_rank=2", "below engine.nodes"),
        ("engine=ddp engine.nodes=2 engine.rendezvous=host", "node0:29500"),
        ("engine=ddp engine.rendezvous=host:1", "Add engine.nodes"),
    ],
)
def test_what_cannot_work_is_refused_at_validation(overrides, fix):
    with pytest.raises(InputError, match=fix):
        compose(HydraApp(), overrides.split())
