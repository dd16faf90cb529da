"""An objective that reads values for each token and each example, against a plain model."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from ftpipe.data.sequences import TokenSequence
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example, Objective
from tests.backends.loaded import assert_same, load, sequences
from tests.backends.mlx import opened


@dataclass(frozen=True)
class Weighted(Objective):
    def compute_loss(self, xp, batch):
        return -(batch.sum_by_sequence(batch.log_probs * batch.token_values["weight"]) * batch.values["sign"]).sum()


def examples():
    random = np.random.default_rng(0)
    return [
        Example([TokenSequence(ids, mask, {"weight": random.random(mask[1:].sum(), np.float32)})], {"sign": 2.5 - at})
        for at, (ids, mask) in enumerate(sequences())
    ]


def plain_answer(folder):
    model, loss = opened.plain_model(folder), 0
    for example in examples():
        (sequence,) = example.sequences
        ids = torch.tensor(sequence.ids)[None]
        log_probs = model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        weighted = log_probs[sequence.loss_mask[1:]] @ torch.tensor(sequence.values["weight"])
        loss = loss - weighted * example.values["sign"] / len(examples())
    loss.backward()
    return abs(loss.item()), {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("static", "changes"), [(False, {}), (False, {"max_tokens": 60}), (False, {"fast_paths": ()}), (True, {})]
)
def test_each_token_gets_its_own_value_however_the_step_is_cut(model_folder, static, changes):
    backend = load(model_folder, {"name": "full"}, static_shapes=static)
    backend.compute_gradients(plan_step(examples(), Weighted(), replace(backend.execution, **changes)), 0, None)
    gradients = {name: each.grad.clone() for name, each in backend.parameters.items()}
    assert_same((abs(backend.apply_gradients(0.0).loss), gradients), plain_answer(model_folder))


def test_each_token_gets_its_own_value_on_mlx(model_folder):
    pytest.importorskip("mlx_lm")
    backend = opened.load(model_folder, {"name": "full"})
    backend.compute_gradients(plan_step(examples(), Weighted(), backend.execution), 0, None)
    gradients = {name: opened.as_torch(each) for name, each in backend._gradients.items()}
    assert_same((abs(backend.apply_gradients(0.0).loss), gradients), plain_answer(model_folder), 1e-3)
