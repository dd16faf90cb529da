"""What exports need from a loaded model: its adapter, and logits to be checked against."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.inference.session import Session
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.store import Task, Work
from ftpipe.training.checkpoints import read_state

_LOGITS, _EXACT_LOGITS = "logits.npy", "exact_logits.npy"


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

    @property
    def exact_logits(self) -> list[Path]:
        """Return the tuned and the base model's files from fp32 arithmetic, if a run in 16 bits has made both."""
        files = [each.with_name(_EXACT_LOGITS) for each in (self.tuned_logits, self.base_logits)]
        return files if all(each.exists() for each in files) else []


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
        logits = [backend.logits(row.ids, row.positions, row.first_position, row.spans) for row in session.tokens.probe]
        np.save(work.folder / _LOGITS, np.concatenate(logits))
        has_adapter = session.context.config.method.has_adapter
        if has_adapter and session.context.device.precision != "fp32":
            found = [
                backend.exact_logits(row.ids, row.positions, row.first_position, row.spans)
                for row in session.tokens.probe
            ]
            if len(exact := [each for each in found if each is not None]) == len(found):
                np.save(work.folder / _EXACT_LOGITS, np.concatenate(exact))
        if checkpoint and has_adapter:
            backend.save_adapter(work.folder / "adapter")
        return {}

    entry = session.context.store.get_or_build(probe_task(session, checkpoint), build)
    return entry.key, entry.folder
