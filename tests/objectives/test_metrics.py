"""What run.json and a run's last line say is derived from the metrics that its objective declares."""

import pytest

from ftpipe.objectives.settings import OBJECTIVES

CASES = {
    "sft": ({"loss": 2.0}, {"loss": 1.5}, {}, "Held-out loss 2.0000 → 1.5000."),
    "dpo": (
        {"loss": 0.7, "reward_accuracy": 0.5, "reward_margin": 0.0, "chosen_loss": 3.0},
        {"loss": 0.6, "reward_accuracy": 0.75, "reward_margin": 0.2, "chosen_loss": 2.9},
        {"eval_rewards": {"before": {"accuracy": 0.5, "margin": 0.0}, "after": {"accuracy": 0.75, "margin": 0.2}}},
        "Held-out loss 0.7000 → 0.6000. Reward accuracy 50% → 75%.",
    ),
    # Held-out rows of one rating have no margin.
    "kto": (
        {"loss": 0.5, "good_reward": 0.0, "good_loss": 3.0},
        {"loss": 0.4, "good_reward": 0.3, "good_loss": 2.9},
        {"eval_rewards": {"before": {"good_reward": 0.0}, "after": {"good_reward": 0.3}}},
        "Held-out loss 0.5000 → 0.4000.",
    ),
    "grpo": (
        before := {"reward": 0.5, "rewards/a": 0.5, "rewards/b": 0.0},
        after := {"reward": 1.0, "rewards/a": 0.75, "rewards/b": 0.25},
        {"eval_rewards": {"before": before, "after": after}},
        "Held-out reward 0.500 → 1.000 (a 0.500 → 0.750, b 0.000 → 0.250).",
    ),
    "distill": (
        before := {"loss": 1.0, "token_loss": 3.0},
        after := {"loss": 0.5, "token_loss": 2.0},
        {"eval_distillation": {"before": before, "after": after}},
        "Held-out loss 1.0000 → 0.5000. Token loss 3.0000 → 2.0000.",
    ),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_record_and_the_summary(name):
    (before, after, fields, summary), metrics = CASES[name], OBJECTIVES[name].metrics
    assert metrics.to_record(before, after) == fields
    record = {"eval_loss": {"before": before.get("loss"), "after": after.get("loss")}, **fields}
    assert metrics.from_record(record, "after").items() <= after.items()
    assert metrics.summary(record) == summary


def test_the_summary_without_held_out_rows():
    record = {"eval_loss": {"before": None, "after": None}, "training": {"loss": 1.25}}
    assert OBJECTIVES["dpo"].metrics.summary(record) == "Last training loss 1.2500; no rows were held out."
    assert OBJECTIVES["grpo"].metrics.summary(record) == "No rows were held out to measure the reward on."
