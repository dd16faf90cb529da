"""Sets up what an objective requires besides its data: a reference model, a teacher, sampling or rewards.

Each requirement is declared in `training/objective_needs.py`, and has a `Handler` subclass in this package that
validates it, estimates its cost and provides it.
"""

from typing import Any

from ftpipe.models.files import ModelFiles
from ftpipe.need_handlers.base import Handler, StepMemory
from ftpipe.need_handlers.policy import (
    ReferenceLogProbsHandler,
    ReferenceWeightsHandler,
    RewardsHandler,
    SamplerHandler,
)
from ftpipe.need_handlers.teachers import OfflineTeacherHandler, OnlineTeacherHandler
from ftpipe.pipeline.errors import InputError
from ftpipe.runs.context import Context
from ftpipe.runs.settings import Config
from ftpipe.scorers.rewards import check_reward_settings, names_functions
from ftpipe.training.objective import Objective, need_of
from ftpipe.training.objective_needs import (
    Need,
    OnlineTeacher,
    ReferenceLogProbs,
    ReferenceWeights,
    Rewards,
    Sampler,
    Teacher,
)

__all__ = [
    "HANDLERS",
    "Handler",
    "OnlineTeacherHandler",
    "RewardsHandler",
    "StepMemory",
    "check_need_settings",
    "extra_models",
    "handlers_of",
    "reads_extra_columns",
]

HANDLERS: dict[type[Need], type[Handler[Any]]] = {
    ReferenceLogProbs: ReferenceLogProbsHandler,
    ReferenceWeights: ReferenceWeightsHandler,
    Sampler: SamplerHandler,
    Rewards: RewardsHandler,
    Teacher: OfflineTeacherHandler,
    OnlineTeacher: OnlineTeacherHandler,
}


def handlers_of(context: Context) -> list[Handler[Any]]:
    return [HANDLERS[type(need)](need, context) for need in context.config.objective.build().needs]


def check_need_settings(config: Config) -> None:
    """Raise InputError if the reward settings are invalid, or the engine cannot hold a required second model."""
    objective = config.objective.build()
    if rewards := need_of(objective, Rewards):
        check_reward_settings(rewards)
    for kind, cause in ((ReferenceWeights, "GRPO's KL term (objective.beta)"), (OnlineTeacher, "objective.on_policy")):
        if need_of(objective, kind) and config.engine.uses_deepspeed:
            raise InputError(
                f"{cause} needs a second set of weights, which engine={config.engine.name} cannot hold. "
                "Use engine=ddp or engine=fsdp."
            )


def extra_models(context: Context) -> dict[str, ModelFiles]:
    """Return the files of any extra models that the objective loads, such as a teacher, by model name."""
    return {name: files for handler in handlers_of(context) for name, files in handler.models().items()}


def reads_extra_columns(objective: Objective) -> bool:
    """Say whether the objective might read the data's extra columns, as a custom reward function can."""
    # If no rewards are set yet, a custom function may still be chosen.
    need = need_of(objective, Rewards)
    return need is not None and (not need.rewards or names_functions(need.rewards))
