"""What the trainers' KTO and preference objectives have in common, since all build on TRL's."""

from ftpipe.config.importing.ledger import Keys


def kto(keys: Keys, chosen_by: str, good: str, bad: str) -> None:
    """`good` and `bad` are the keys of the two weights."""
    reason = "KTO's baseline is a mean over the whole step here, and over a micro-batch there."
    keys.differs(chosen_by, reason, {"objective": "kto"})
    # Unset, ours would balance the two kinds of rows.
    keys.copy_number(good, "objective.desirable_weight", 1)
    keys.copy_number(bad, "objective.undesirable_weight", 1)


def without_dropout(keys: Keys, switch: str = "") -> None:
    """Follow a trainer that switches all dropout off, the adapter's too. The method must have been translated."""
    if keys.ledger.settings.get("method.dropout"):
        keys.translate(f"lora_dropout {switch}", {"method.dropout": 0}, "This trainer switches dropout off.")
