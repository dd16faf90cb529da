"""The objectives, by the name that `objective=` takes."""

from ftpipe.objectives.distill import Distill
from ftpipe.objectives.dpo import Dpo
from ftpipe.objectives.grpo import Grpo
from ftpipe.objectives.kto import Kto
from ftpipe.objectives.sft import Sft
from ftpipe.training.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Sft,
    "dpo": Dpo,
    "kto": Kto,
    "grpo": Grpo,
    "distill": Distill,
}
