import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ftpipe.backends.torch import process_group
from ftpipe.config.compose import compose
from ftpipe.config.hydra_app import HydraApp
from ftpipe.pipeline.errors import InputError
from ftpipe.training.micro_batch_planner import balance_ranks
from ftpipe.training.step_plan import FAST_PATHS, ExecutionOptions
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


def test_each_rank_is_sent_its_own_rows_alone():
    rows = rows_of([500] * 64)
    plan = sft_plan(rows, ExecutionOptions(4000, False, FAST_PATHS, ranks=16))
    assert sum(map(len, plan.messages)) < 8 * plan.tokens
    for message, own in zip(plan.messages, plan.rank_plans, strict=True):
        pairs = zip(pickle.loads(message).micro_batches[0].segments, own.micro_batches[0].segments, strict=True)
        for sent, kept in pairs:
            assert sent.tokens.dtype == sent.targets.dtype == np.int64 and len(sent.path()) == len(kept.path())
            assert np.array_equal(sent.tokens, kept.tokens) and np.array_equal(sent.targets, kept.targets)


@pytest.mark.parametrize(("rank", "master", "interface"), [(0, "127.0.1.1", "eth1"), (1, "10.1.0.1", "eth1")])
def test_gloo_gets_the_interface_that_leads_to_the_other_node(monkeypatch, rank, master, interface):
    own, store = f"10.1.0.{rank + 1}", torch.distributed.HashStore()
    addresses = {"lo": "127.0.0.1", "eth0": "192.168.0.7", "eth1": own}
    listed = {name: [SimpleNamespace(address=each)] for name, each in addresses.items()}
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": master})
    monkeypatch.setattr(process_group.psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(
        process_group, "_address_towards", lambda host: own if host.startswith("10.1.") else "127.0.0.1"
    )
    store.set(process_group._KEY, "10.1.0.2")
    process_group.choose_interface(store, rank == 1)
    assert os.environ["GLOO_SOCKET_IFNAME"] == interface


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("engine=zero3 method=qlora", "engine=fsdp, ddp or zero2"),
        ("engine=zero3 method=osft", "engine=ddp or fsdp"),
        ("engine=zero2 train.optimizer=adamw_8bit", "engine=ddp"),
        ("engine=ddp device=mlx", "engine=single"),
        ("engine=fsdp engine.offload=optimizer", "engine=zero2 or zero3"),
        ("engine=zero3 engine.offload=optimizer device=cpu", "no effect"),
        ("engine.nodes=2", "no effect"),
        ("device.cards=[0,1]", "Add engine=ddp"),
        ("engine=ddp engine.nodes=2 engine.node_rank=2", "below engine.nodes"),
        ("engine=ddp engine.nodes=2 engine.rendezvous=host", "node0:29500"),
        ("engine=ddp engine.rendezvous=host:1", "add engine.nodes"),
    ],
)
def test_what_cannot_work_is_refused_at_validation(overrides, fix):
    with pytest.raises(InputError, match=fix):
        compose(HydraApp(), overrides.split())
