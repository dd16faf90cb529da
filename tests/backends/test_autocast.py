"""Under Gaudi's default autocast rules, which stay in force where its bridge was imported before ftpipe."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ftpipe.backends.torch import forward_backward
from ftpipe.data.sequences import TokenSequence
from ftpipe.objectives.dpo import Dpo
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example
from tests.backends.loaded import load
from tests.cards.simulated.gaudi_autocast import gaudis_default_rules
from tests.support import tiny_model

BF16 = "cpu", "bf16"
IDS = np.random.default_rng(0).integers(3, 300, 700).tolist()


class Widenings(TorchDispatchMode):
    """Notes the shape of each tensor that is copied to fp32."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.float32:
            self.shapes.append(args[0].shape)
        return operator(*args, **(kwargs or {}))


def test_late_positions_stay_right_and_the_embedding_table_is_not_copied(tmp_path, monkeypatch):
    folder, late = tiny_model(tmp_path, initializer_range=0.3), range(600, 700)
    exact = load(folder).logits(IDS, late)

    def error_and_copies():
        backend = load(folder, device=BF16)
        with gaudis_default_rules(), Widenings() as seen:
            error = np.linalg.norm(backend.logits(IDS, late) - exact) / np.linalg.norm(exact)
        return error, seen.shapes.count(backend.model.get_input_embeddings().weight.shape)

    error, copies = error_and_copies()
    assert error < 0.1 and copies == 0
    monkeypatch.setattr(forward_backward, "forwards_outside_autocast", lambda *_: {})
    error, copies = error_and_copies()
    assert error > 0.3 and copies == 1


@pytest.mark.parametrize("foreign", [False, True], ids=["frozen head", "trained token rows"])
def test_a_teachers_and_a_references_probabilities_are_not_rounded(model_folder, foreign):
    backend = load(model_folder, device=BF16, static_shapes=True, foreign=foreign)
    plan = plan_step(
        [Example([TokenSequence(np.array(IDS[:20]), np.arange(20) > 0)])],
        Dpo("sigmoid", 0.1, 0.0, 0.0),
        backend.execution,
    )
    with gaudis_default_rules():
        (_, _, log_probs) = backend.predictions(plan, 384, False, lambda _: None)[0]
    assert np.exp(log_probs).sum(1) == pytest.approx(1, abs=1e-5)
