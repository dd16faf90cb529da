"""Prompts for the generator, and what a model's own logits say of its answers."""

import numpy as np
import pytest

# With shared beginnings, and one that begins another. 2 is the stop token.
CHOICES = tuple((*label, 2) for label in ([9], [9, 10], [9, 11, 12], [20, 21], [20, 22], [30], [40], [41], [42, 9]))


def prompts():
    """All share an opening, some share more, one is there twice and one begins another."""
    random = np.random.default_rng(0)
    system, turn = (random.integers(60, 300, size).tolist() for size in (66, 11))
    own = [random.integers(60, 300, size).tolist() for size in (1, 30, 6, 3, 9)]
    rows = [*own[:3], turn + own[3], turn + own[4], turn, own[2], own[1][:12]]
    return [system + row for row in rows]


def log_probs_along(prompt, tokens, logits, temperature=1.0):
    rows = np.asarray(logits([*prompt, *tokens[:-1]], range(len(prompt) - 1, len(prompt) + len(tokens) - 1)), float)
    rows = rows / temperature
    return rows - np.logaddexp.reduce(rows, 1, keepdims=True)


def assert_plain(asked, answers, logits, temperature=0.0, tolerance=2e-4):
    for prompt, (tokens, log_probs) in zip(asked, answers, strict=True):
        rows = log_probs_along(prompt, tokens, logits, temperature or 1.0)
        assert log_probs == pytest.approx(rows[range(len(tokens)), tokens], abs=tolerance)
        assert temperature or log_probs == pytest.approx(rows.max(1), abs=tolerance)


def assert_likeliest(asked, answers, logits, tolerance=2e-4):
    for prompt, (tokens, log_probs) in zip(asked, answers, strict=True):
        totals = {each: log_probs_along(prompt, each, logits)[range(len(each)), each].sum() for each in CHOICES}
        assert [sum(log_probs), totals[tuple(tokens)]] == pytest.approx([max(totals.values())] * 2, abs=tolerance)
