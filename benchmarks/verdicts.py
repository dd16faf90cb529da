"""How often the verdict says "better" on simulated rows, with and without a real gain. It loads no model.

python -m benchmarks.verdicts
"""

import numpy as np

from ftpipe.reports.verdict import compare

ROWS = (3, 10, 30, 100)
# The figure, its real gain, and that gain in words.
CASES = ("loss", 0, "none"), ("score", 0, "none"), ("loss", 0.36, "30% lower"), ("score", 2, "50% to 84%")


def share_called_better(rows: int, *, is_score: bool, steps: int, gain: float = 0.0, runs: int = 1000) -> float:
    """Simulate runs that export the best of `steps` equally good checkpoints, picked on the rows that judge them.

    Rows differ in difficulty, and each model in its luck on each row. `gain` is in log-odds, or in log loss.
    """
    random, called = np.random.default_rng([rows, steps]), 0
    for _ in range(runs):
        skill = random.normal(size=rows) + np.array([0, *[gain] * steps])[:, None]
        losses = np.exp(random.normal(-skill, 0.3))
        scores = (random.logistic(skill) > 0).astype(float)
        figures = {"loss": losses, "score": scores} if is_score else {"loss": losses}
        best = 1 + int(np.argmax(scores[1:].sum(1)) if is_score else np.argmin(losses[1:].sum(1)))
        before, after = ({name: each[at].tolist() for name, each in figures.items()} for at in (0, best))
        tries = 1 if best == steps else steps
        called += compare({"before": before, "after": after}, "loss", tries).outcome == "better"
    return called / runs


def main() -> None:
    print(f"| Figure | Real gain | Exported step | {' | '.join(f'{rows} rows' for rows in ROWS)} |")
    print("|---" * (3 + len(ROWS)) + "|")
    for name, gain, words in CASES:
        for steps, picked in (1, "the last"), (10, "best of 10"):
            shares = (share_called_better(rows, is_score=name == "score", steps=steps, gain=gain) for rows in ROWS)
            print(f"| {name} | {words} | {picked} | {' | '.join(f'{each:.1%}' for each in shares)} |")


if __name__ == "__main__":
    main()
