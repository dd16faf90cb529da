"""Pausing a trial at a share of its steps. It is evaluated there, and its schedule stays the whole run's."""

from dataclasses import asdict
from typing import Any

from ftpipe.runs.context import Context
from ftpipe.runs.writer import RunWriter
from ftpipe.stages.tokenize import evaluation_key


def note_round(context: Context, folder: RunWriter, share: float, figures: dict[str, Any] | None) -> None:
    """Record a trial's step and held-out figures at a pause. One that is further on keeps any that it had there."""
    figures = figures or (known_round(context, folder.record["train_key"], share) or {}).get("figures")
    context.store.put(_question(context, folder.record["train_key"], share), {"figures": figures})
    if figures:
        others = [each for each in folder.record.get("rounds", []) if each["step"] != figures["step"]]
        folder.update(rounds=sorted([*others, figures], key=lambda each: each["step"]))


def known_round(context: Context, train_key: str, share: float) -> dict[str, Any] | None:
    """Return what was noted before. The checkpoint of that step may be gone, and a repeated sweep must decide alike."""
    return context.store.get(_question(context, train_key, share))


def _question(context: Context, train_key: str, share: float) -> list[Any]:
    scorer = {**asdict(context.config.eval), "select_by": None, "source": context.scorer and context.scorer.identity}
    return ["round", train_key, share, evaluation_key(context.data), scorer]
