"""The base class of the handlers, which each set up one of an objective's needs."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple

from ftpipe.backends.model_job import Setup
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.models.files import ModelFiles
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.runs.context import Context
from ftpipe.runs.migrations import training_inputs
from ftpipe.runs.run import Run
from ftpipe.training.objective import ExampleSet, SomeNeed
from ftpipe.training.schedule import TokenRows


class StepMemory(NamedTuple):
    """One rank's estimated memory in a training step, in bytes."""

    parts: Mapping[str, float]
    # What is free for activations.
    free: int
    # All the weights as a sharding engine would gather them, or 0 if they are not sharded.
    gathered_weights: float
    # The most examples that the rank gets in one step.
    examples: int


class Handler(Generic[SomeNeed]):
    """Base class for setting up something that an objective requires, such as a teacher model or reward functions."""

    def __init__(self, need: SomeNeed, context: Context) -> None:
        self.need, self.context = need, context
        # What the last call of `provide` adds under `training` in run.json.
        self.facts: dict[str, Any] = {}

    def missing_code(self) -> str:
        """Return the name of a required but unset setting that may name code, such as `objective.rewards`, or ""."""
        return ""

    def check(self) -> None:
        """Raise InputError if the teacher model, reward code or the like is unusable. This downloads no weights."""

    def check_for_eval(self) -> None:
        """Like `check`, but with error messages that suit `ftpipe eval`."""
        self.check()

    def check_length(self, longest: int) -> None:
        """Raise InputError if sequences of `longest` tokens are too long for an extra model, such as a teacher."""

    def models(self) -> dict[str, ModelFiles]:
        """Return the files of any extra models that the objective loads, such as a teacher, by model name."""
        return {}

    def add_to_key(self, spec: dict[str, Any], inputs: dict[str, Any], *, is_evaluation: bool) -> None:
        """Extend a cache key, so that changing the teacher, rewards or the like reruns training or evaluation."""

    @property
    def inputs(self) -> dict[str, Any]:
        """Return the digests of the teacher, the rewards or the like."""
        inputs: dict[str, Any] = {}
        self.add_to_key({}, inputs, is_evaluation=True)
        return inputs

    def differs_from(self, run: Run) -> bool:
        """Return whether a run is known to have been trained with another teacher, other rewards or the like."""
        trained_with = training_inputs(run.record, run.cache)
        return any(trained_with.get(name, digest) != digest for name, digest in self.inputs.items())

    def check_same_as(self, run: Run) -> None:
        """Refuse to continue or evaluate a run if its teacher, its rewards or the like have been replaced."""

    def resident_bytes(self, setup: Setup, stats: ModelStats, ranks: int) -> dict[str, float]:
        """Estimate the extra bytes per rank that are held throughout training, such as a teacher's weights."""
        return {}

    def transient_bytes(self, setup: Setup, stats: ModelStats, ranks: int, step: StepMemory) -> dict[str, float]:
        """Estimate the extra peak bytes that are needed outside the training pass, such as for sampling."""
        return {}

    def disk_bytes(self, rows: TokenRows) -> dict[str, int]:
        """Estimate the disk space for data precomputed from the training rows, such as a teacher's predictions."""
        return {}

    def forward_passes(self, stats: ModelStats) -> float:
        """Estimate the cost of precomputing, such as reference log-probabilities, in forward passes over the data."""
        return 0

    def record(self) -> dict[str, Any]:
        """Return extra fields for run.json, such as which teacher was used."""
        return {}

    def prepare(self, rows: TokenRows, base: LoadedModel) -> None:
        """Do the checks and precomputation on the training rows that must come before the model is loaded."""

    def provide(self, examples: ExampleSet, base: LoadedModel) -> ExampleSet:
        """Return the examples with precomputed data attached, such as the reference model's log-probabilities."""
        return examples

    def free_memory(self) -> None:
        """Unload any model that was needed only before training, such as an offline teacher."""

    def close(self) -> None:
        """Unload any extra models once the run has ended."""

    def _check_continued_run(self) -> None:
        if not self.context.opened_run and (run := self.context.data.resumed_run):
            self.check_same_as(run)
