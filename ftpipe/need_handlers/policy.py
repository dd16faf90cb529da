"""Handlers for the needs that concern the trained model: its starting point, its samples and their rewards."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ftpipe.backends.model_job import Setup
from ftpipe.backends.token_budget import SHARE_FOR_GATHERED_WEIGHTS, ModelShape
from ftpipe.data.eval_questions import Question
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.rows.records import comparable
from ftpipe.data.sequences import TokenSequence
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.need_handlers.base import Handler, StepMemory
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.runs.migrations import training_inputs
from ftpipe.runs.run import Run
from ftpipe.scorers.base import Answered
from ftpipe.scorers.function import names_a_function
from ftpipe.scorers.rewards import RewardScorers, names_functions
from ftpipe.training.generation_options import Completion
from ftpipe.training.objective import ExampleSet, need_of
from ftpipe.training.objective_needs import (
    Graded,
    ReferenceLogProbs,
    ReferenceWeights,
    Rewards,
    Sampler,
)
from ftpipe.training.schedule import TokenRows

_ROWS_TRIED = 100
_REWARDS, _IMPORTS = "the rewards", "what the rewards import"
# Of the free memory. With less, the generator works on fewer answers at a time.
_SHARE_FOR_SAMPLING = 0.8


class ReferenceLogProbsHandler(Handler[ReferenceLogProbs]):
    """Precomputes each row's log-probabilities with the untrained model, so no separate reference model is loaded."""

    def forward_passes(self, stats: ModelStats) -> float:
        return 1

    def provide(self, examples: ExampleSet, base: LoadedModel) -> ExampleSet:
        started = time.perf_counter()
        log_probs, _ = base.sequence_log_probs(examples.rows)
        self.facts["reference_seconds"] = round(time.perf_counter() - started, 3)
        return replace(examples, reference_log_probs=log_probs)


class ReferenceWeightsHandler(Handler[ReferenceWeights]):
    """Estimates the memory for the copy of the initial weights that serves as the reference model."""

    def resident_bytes(self, setup: Setup, stats: ModelStats, ranks: int) -> dict[str, float]:
        trained, _ = setup.method.build().count_parameters(stats)
        size = trained * (4 if setup.settings.master_weights else 2)
        return {"reference": size / ranks if setup.engine.shards_weights else size}


class SamplerHandler(Handler[Sampler]):
    """Estimates the memory for sampling completions during training, and adds the seed to evaluation's cache key."""

    def add_to_key(self, spec: dict[str, Any], inputs: dict[str, Any], *, is_evaluation: bool) -> None:
        # Rewards are measured on greedy answers, and a loss on sampled ones.
        if is_evaluation and not need_of(self.context.config.objective.build(), Rewards):
            spec["seed"] = self.context.config.seed

    def transient_bytes(self, setup: Setup, stats: ModelStats, ranks: int, step: StepMemory) -> dict[str, float]:
        config, shape = stats.config.get("text_config", stats.config), ModelShape.of(stats.config)
        heads, kv_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
        kv_share = kv_heads / heads if all(isinstance(each, int) and each for each in (heads, kv_heads)) else 1
        per_token = 2 * shape.layers * shape.hidden * kv_share * (4 if setup.device.precision == "fp32" else 2)
        # Sampling and the backward pass take turns. The KV cache is held twice while it grows.
        cache = 2 * min(step.examples, setup.device.type.answers_at_once) * setup.longest * per_token
        gathered = step.gathered_weights if step.gathered_weights <= step.free * SHARE_FOR_GATHERED_WEIGHTS else 0
        return {"sampling": max(min(cache + gathered, step.free * _SHARE_FOR_SAMPLING) - step.parts["activations"], 0)}


class RewardsHandler(Handler[Rewards]):
    """Runs the reward scorers, in the process that runs the training loop."""

    @property
    def scorers(self) -> RewardScorers:
        # Reward files are executed once, so that the code that runs is the code that is in the keys.
        return self.context.once("rewards", lambda: RewardScorers.of(self.need))

    def missing_code(self) -> str:
        return "" if self.need.rewards else "objective.rewards"

    def check(self) -> None:
        _ = self.scorers
        self._check_continued_run()

    def add_to_key(self, spec: dict[str, Any], inputs: dict[str, Any], *, is_evaluation: bool) -> None:
        # The rewards' source takes the place of their paths, so moving a file reruns nothing.
        spec.pop("objective.rewards", None)
        if self.need.rewards:
            inputs[_REWARDS] = self.scorers.identity
            if imports := [each.imports for each in self.scorers.scorers.values() if each.imports]:
                inputs[_IMPORTS] = imports

    def check_same_as(self, run: Run) -> None:
        rewards, own = self.need.rewards or [], run.value("objective.rewards") or []
        # Other rewards are typed on purpose. Continuing with those is refused as any other changed setting is.
        if not rewards or (rewards != own and _located(rewards, str) != _located(own, run.relocated)):
            return
        now, then = self.inputs, self.inputs | training_inputs(run.record, run.cache)
        has_same_imports = now.get(_IMPORTS) == then.get(_IMPORTS)
        for named, digest, earlier in zip(rewards, now[_REWARDS], then[_REWARDS], strict=False):
            if names_a_function(named) and (digest != earlier or not has_same_imports):
                raise InputError(
                    f"{named.rpartition(':')[0]}, or a module that the rewards import, has changed since {run.path} "
                    "was trained, so these are not that run's rewards. Restore it. To evaluate with the new code, name "
                    "a copy of the file in objective.rewards. To train with it, start a new run with "
                    f"model.name={run.path}."
                )

    def prepare(self, rows: TokenRows, base: LoadedModel) -> None:
        prompts = (rows.row(at)[0] for at in range(min(len(rows), _ROWS_TRIED)))
        questions = [Question.of(each, base.spec.prompt_format) for each in prompts]
        self.scorers.check(questions, has_begun=bool(self.context.same_run or self.context.opened_run))
        is_table = any(name in ("csv", "workbook") for source in self.context.data.sources for name in source.formats)
        if is_table and names_functions(self.need.rewards):
            self._warn_of_numbers_as_text(questions)

    def grade(
        self, prompts: Sequence[TokenSequence], completions: Sequence[Completion], prompt_format: PromptFormat
    ) -> list[Graded]:
        questions = {prompt: Question.of(prompt, prompt_format) for prompt in dict.fromkeys(prompts)}
        answers = [
            Answered(questions[prompt], prompt_format.parse(tokens), tokens, sum(log_probs))
            for prompt, (tokens, log_probs) in zip(prompts, completions, strict=True)
        ]
        return self.scorers.grade(answers)

    def _warn_of_numbers_as_text(self, questions: list[Question]) -> None:
        """Warn of numeric columns, which reach reward functions as text. Guessing types would turn 007 into 7."""
        numeric = []
        for name in questions[0].columns:
            cells = [each.columns[name] for each in questions if each.columns.get(name)]
            if cells and all(isinstance(each, str) and isinstance(comparable(each), float) for each in cells):
                numeric.append(f"{name} ({cells[0]!r})")
        if numeric:
            self.context.reporter.warn(
                "Your reward functions get the cells of a CSV file or a workbook as text, also those of "
                f"{', '.join(numeric)}. Convert them there, or save the rows as JSON Lines or Parquet, which keep "
                "their types."
            )


def _located(rewards: Sequence[str], place: Callable[[str], str]) -> list[str]:
    """Return the rewards with the full path of each function's file, which `place` finds."""
    named = (each.rpartition(":") for each in rewards)
    return [f"{user_path(place(file)).resolve()}:{name}" if file else name for file, _, name in named]
