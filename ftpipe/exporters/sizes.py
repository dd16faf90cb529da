"""How much disk space exports need, told from the headers of the base's files."""

import math
import shutil
from collections import Counter
from pathlib import Path

from ftpipe.models.files import ModelFiles
from ftpipe.models.loading import explain_model_failures
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import Reporter, size
from ftpipe.pipeline.versions import version_of


def mergeable_parameters(base: ModelFiles, trust_remote_code: bool, reporter: Reporter) -> int:
    """Count the base's parameters, and refuse a base whose files cannot be merged. The answer is cached."""

    def measure() -> dict[str, int]:
        import torch

        from ftpipe.weights.base_weights import BaseWeights
        from ftpipe.weights.dequantize import StoredTensors

        with explain_model_failures(base.name):
            BaseWeights.of(base, trust_remote_code, [], torch.float32, reporter)
        return {"parameters": sum(map(math.prod, StoredTensors(base.folder, base.config).shapes.values()))}

    question = {"parameters to merge": base.weights_digest, "transformers": version_of("transformers")}
    return int(base.store.memoize(question, measure, lambda _: True)["parameters"])


def check_disk_space(needs: list[tuple[Path, int]]) -> None:
    """Refuse to write so many bytes to each of these folders, which need not exist yet, if a disk lacks the space."""
    disks = [(nearest_existing(folder), amount) for folder, amount in needs]
    totals: Counter[int] = Counter()
    for place, amount in disks:
        totals[place.stat().st_dev] += amount
    for place, _ in disks:
        needed, free = totals[place.stat().st_dev], shutil.disk_usage(place).free
        if needed > free:
            raise InputError(
                f"The exports need {size(needed)} on the disk of {place}, which has {size(free)} free. "
                "Free some space, point cache= and output= at a larger disk, or name fewer export.formats."
            )


def nearest_existing(folder: Path) -> Path:
    return next(place for place in (folder.absolute(), *folder.absolute().parents) if place.exists())
