"""A classifier's confidence, against simulated models whose true chance of being right is known."""

import numpy as np
import pytest

from ftpipe.scorers.calibration import Calibration, calibration_record


def simulated(seed, rows, slope, bias):
    """Return the model's log-probabilities, each row's true chance of being right, and whether it was."""
    random = np.random.default_rng(seed)
    log_odds = (random.normal(1.5, 2, rows) - bias) / slope
    chances = 1 / (1 + np.exp(-slope * log_odds - bias))
    return -np.log1p(np.exp(-log_odds)), chances, random.random(rows) < chances


@pytest.mark.parametrize(("slope", "bias"), [(1, 0), (0.4, -1), (1, 4)], ids=["calibrated", "too sure", "too unsure"])
def test_the_confidence_approaches_the_true_chance(slope, bias):
    for rows, most in (30, 0.12), (1000, 0.03):
        errors = []
        for seed in range(3):
            log_probs, chances, are_right = simulated(seed, rows, slope, bias)
            calibration = Calibration.fit(log_probs, are_right)
            errors.append(np.abs([*map(calibration.confidence, log_probs)] - chances).mean())
        assert np.mean(errors) < most


def test_few_rows_that_are_all_right_give_neither_certainty_nor_trust_in_unlikely_labels():
    calibration = Calibration.fit(np.log(np.linspace(0.9, 1, 10)), [True] * 10)
    assert 0.9 < calibration.confidence(0.0) < 0.96 and calibration.confidence(np.log(0.05)) < 0.1
    assert Calibration.fit([-30.0] * 10, [False] * 10).confidence(-30.0) < 0.05


def test_each_threshold_gives_the_share_and_the_accuracy_that_it_states():
    log_probs, _, are_right = simulated(0, 50, 1, 0)
    record = calibration_record(log_probs, are_right, ["a", "b"])
    confidences = np.array([*map(Calibration.from_record(record, ["b", "a"]).confidence, log_probs)])
    assert len(record["coverage"]) == 10 and Calibration.from_record(record, ["a", "c"]) is None
    for each in record["coverage"]:
        kept = are_right[confidences >= each["threshold"]]
        assert (len(kept) / 50, kept.mean()) == (each["answered"], each["accuracy"])
