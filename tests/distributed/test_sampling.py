"""Sampling on two real ranks that shard the weights."""

import json
import os
import subprocess
import sys

import pytest

from tests.backends.loaded import load, sequences
from tests.generating import assert_plain, prompts
from tests.planning import completions, sft_plan
from tests.support import ROOT, tiny_model

pytestmark = pytest.mark.slow


def test_weights_are_gathered_once_for_a_generation_if_they_fit_on_every_rank(tmp_path):
    # DeepSpeed keeps weights of under 100,000 numbers whole anyway.
    model = tiny_model(tmp_path / "model", intermediate_size=3200)
    command = [sys.executable, ROOT / "tests/distributed/counting_gathers.py", model, tmp_path]
    common = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(command, env={**common, "RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"})
        for rank in "01"
    ]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()

    alone, asked = load(model, {"name": "full"}), [each[60:] for each in prompts()[:3]]
    weights = sum(each.numel() for each in alone.model.parameters())
    expected = [each.tokens for each in completions(alone, asked, 6, range(3), temperature=1.0)]
    found = [each for rank in "01" for each in json.loads((tmp_path / f"{rank}.json").read_text()).values()]
    for own in found:
        kept, short = own["both have room"], own["one is short"]
        assert kept["answers"] == short["answers"] and [tokens for tokens, _ in kept["answers"]] == expected
        assert 0 < kept["gathered"] <= 1.01 * weights and kept["held"] <= 0.51 * weights
        assert min(short["gathered"], own["one is short again"]["gathered"]) > 4 * weights
    alone.compute_gradients(sft_plan(sequences()[:1], alone.execution), 0, lambda tokens: None)
    alone.apply_gradients(1e-2)
    for own in found:
        assert_plain(asked, own["after a step"]["answers"], alone.logits, 1.0, 5e-3)
