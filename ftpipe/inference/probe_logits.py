"""What exports need from a loaded model: its adapter, and logits to be checked against."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.inference.session import Session
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.keys import Task
from ftpipe.pipeline.store import Work
from ftpipe.training.checkpoints import read_state

_LOGITS = "logits.npy"


@dataclass(frozen=True)
class ProbedCheckpoint:
    # Identifies the weights by content: training again after the cache was damaged need not round the same way.
    key: str
    step: int
    checkpoint: Path
    adapter_folder: Path | None
    # .npy files in fp32, with a row for each of the probe's positions, as the training backend computed them.
    base_logits: Path
    tuned_logits: Path


def base_logits(session: Session) -> Path:
    """Return the file that holds the untrained model's logits."""
    return _taken(session, None)[1] / _LOGITS


def probe_checkpoint(session: Session, checkpoint: Path, base: Path) -> ProbedCheckpoint:
    key, folder = _taken(session, checkpoint)
    adapter = folder / "adapter" if session.context.config.method.has_adapter else None
    return ProbedCheckpoint(key, read_state(checkpoint).step, checkpoint, adapter, base, folder / _LOGITS)


def probe_task(session: Session, checkpoint: Path | None) -> Task:
    return session.task("snapshot", checkpoint, {}, {"the probe": digest_of(session.tokens.to_json()["probe"])})


def _taken(session: Session, checkpoint: Path | None) -> tuple[str, Path]:
    def build(work: Work) -> dict[str, Any]:
        backend = session.backend_at(checkpoint)
        logits = [backend.logits(row.with_images, row.positions) for row in session.tokens.probe]
        np.save(work.folder / _LOGITS, np.concatenate(logits))
        if checkpoint and session.context.config.method.has_adapter:
            backend.save_adapter(work.folder / "adapter")
        return {}

    entry = session.context.store.get_or_build(probe_task(session, checkpoint), build)
    return entry.key, entry.folder
