"""What exports need from a loaded model: its adapter, and logits to be checked against."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.store import Entry, Task, Work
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


def base_logits(model: LoadedModel) -> Path:
    """Return the file that holds the untrained model's logits."""
    return _probe(model.at(None)).folder / _LOGITS


def probe_checkpoint(model: LoadedModel, base: Path) -> ProbedCheckpoint:
    """Compute a checkpoint's logits, and save its adapter. `base` is the file from `base_logits`."""
    assert model.checkpoint
    entry, step = _probe(model), read_state(model.checkpoint).step
    adapter = entry.folder / "adapter" if model.spec.method.has_adapter else None
    return ProbedCheckpoint(entry.key, step, model.checkpoint, adapter, base, entry.folder / _LOGITS)


def probe_task(model: LoadedModel) -> Task:
    return model.task("snapshot", {}, {"the probe": digest_of(model.spec.prompt_format.to_json()["probe"])})


def _probe(model: LoadedModel) -> Entry:
    def build(work: Work) -> dict[str, Any]:
        spec, backend = model.spec, model.backend
        rows = spec.prompt_format.probe
        logits = [backend.logits(row.ids, row.positions, row.first_position, row.spans) for row in rows]
        np.save(work.folder / _LOGITS, np.concatenate(logits))
        if spec.method.has_adapter and spec.device.precision != "fp32":
            found = [backend.exact_logits(row.ids, row.positions, row.first_position, row.spans) for row in rows]
            if len(exact := [each for each in found if each is not None]) == len(found):
                np.save(work.folder / _EXACT_LOGITS, np.concatenate(exact))
        if model.checkpoint and spec.method.has_adapter:
            backend.save_adapter(work.folder / "adapter")
        return {}

    return model.spec.store.get_or_build(probe_task(model), build)
