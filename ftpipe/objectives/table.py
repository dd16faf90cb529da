"""The objectives, by the name that `objective=` takes."""

from ftpipe.objectives.dpo import Dpo
from ftpipe.objectives.sft import Sft
from ftpipe.training.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Sft,
    "dpo": Dpo,
}
