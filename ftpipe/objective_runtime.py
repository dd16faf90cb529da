"""Gives a run's objective access to the model being trained, and to its reference model, teacher or rewards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ftpipe.data.sequences import TokenSequence
from ftpipe.inference.evaluation import EvalRows
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.need_handlers import Handler, OnlineTeacherHandler, RewardsHandler, handlers_of
from ftpipe.pipeline.seeded_shuffle import seed_from
from ftpipe.pipeline.setting_declarations import spec_of
from ftpipe.runs.context import Context
from ftpipe.runs.folder_writer import RunWriter
from ftpipe.training.evaluation import token_predictions
from ftpipe.training.generation_options import Completion, Sampling
from ftpipe.training.objective import ExampleSet, Objective
from ftpipe.training.objective_needs import Graded, Predictions
from ftpipe.training.schedule import TokenRows

SomeHandler = TypeVar("SomeHandler", bound=Handler[Any])


class ObjectiveRuntime:
    """A run's objective together with the reference model, teacher or reward functions that it requires."""

    def __init__(self, context: Context, base: LoadedModel) -> None:
        self.context, self.base, self.objective = context, base, context.config.objective.build()
        self.handlers, self._for_training = handlers_of(context), self.objective

    def handler(self, kind: type[SomeHandler]) -> SomeHandler:
        return next(each for each in self.handlers if isinstance(each, kind))

    def set_up(self, rows: TokenRows, for_training: Objective, folder: RunWriter, *, will_train: bool) -> None:
        """Record the objective in run.json and, if `will_train`, prepare its teacher or rewards."""
        self._for_training = for_training
        about, warning = for_training.notes(rows)
        for handler in self.handlers:
            handler.check_length(self.base.spec.prompt_format.longest)
            folder.update(**handler.record())
        if about:
            folder.update(objective_note=about)
        if not will_train:
            return
        if warning:
            self.context.reporter.warn(warning)
        if about:
            self.context.reporter.info(f"  {about}")
        for handler in self.handlers:
            handler.prepare(rows, self.base)

    def example_set(self, rows: TokenRows) -> ExampleSet:
        """Return the training rows as examples, with data such as reference log-probabilities attached."""
        return self._examples(rows, self._for_training)

    def _examples(self, rows: TokenRows, objective: Objective) -> ExampleSet:
        rows = objective.rows(rows, self.context.model.within_context(self.context.max_length))
        examples = ExampleSet(rows, self.objective)
        for handler in self.handlers:
            examples = handler.provide(examples, self.base)
        return examples

    def eval_rows(self, rows: TokenRows, rows_key: str) -> EvalRows:
        """Turn held-out rows into examples for evaluation, together with the cache key for their loss."""
        examples, inputs = self._examples(rows, self.objective), {"rows": rows_key}
        settings = spec_of(self.context.config, "train")
        spec = {key: value for key, value in settings.items() if key.startswith("objective.")}
        for handler in self.handlers:
            handler.add_to_key(spec, inputs, is_evaluation=True)
        return EvalRows(examples, spec, inputs, self.policy)

    def policy(self, model: LoadedModel, step: int = 0) -> "ModelPolicy":
        """Return the interface through which the objective samples from `model`, with seeds derived from `step`."""
        # Evaluations all use step 0, so that they sample with the same seeds.
        return ModelPolicy(self, model, step)

    def free_memory(self) -> None:
        """Unload the models that were needed only to make the examples, such as an offline teacher."""
        for handler in self.handlers:
            handler.free_memory()

    def close(self) -> None:
        for handler in self.handlers:
            handler.close()


@dataclass(frozen=True)
class ModelPolicy:
    """Lets an objective sample from a loaded model and score sequences with it during one step."""

    runtime: ObjectiveRuntime
    model: LoadedModel
    step: int

    def sample(self, prompts: Sequence[TokenSequence], sampling: Sampling) -> list[Completion]:
        inputs = [each.as_prompt() for each in prompts]
        # Greedy answers of saved weights can be cached.
        if not (self.model.is_live or sampling.temperature):
            return self.model.generate(inputs, sampling)
        seeds = [seed_from("sample", self.runtime.context.config.seed, self.step, at) for at in range(len(inputs))]
        return self.model.stream(inputs, sampling, seeds)

    def grade(self, prompts: Sequence[TokenSequence], completions: Sequence[Completion]) -> list[Graded]:
        return self.runtime.handler(RewardsHandler).grade(prompts, completions, self.model.spec.prompt_format)

    def predictions(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, of_reference: bool = False
    ) -> list[Predictions]:
        retry = self.model.oom_retry
        return token_predictions(retry, sequences, temperature, lambda _: self.model.check(), of_reference=of_reference)

    def with_teacher_predictions(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        return self.runtime.handler(OnlineTeacherHandler).teach(sequences, self.model)
