"""What an objective draws on beside its rows: the model's samples, rewards, a reference and a teacher."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.questions import Question
from ftpipe.data.sequences import Row, TokenSequence
from ftpipe.inference.block_cache import CachedRows
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.methods.settings import FROZEN
from ftpipe.objectives.distill import with_teacher
from ftpipe.pipeline.permutation import seed_from
from ftpipe.pipeline.reporting import count, duration
from ftpipe.pipeline.settings import spec_of
from ftpipe.runs.context import Context
from ftpipe.scorers.base import Answered
from ftpipe.training.batches import TokenRows
from ftpipe.training.evaluation import token_predictions
from ftpipe.training.needs import Graded, Predictions, ReferenceLogProbs, Sampler, Teacher
from ftpipe.training.objective import ExampleSet, need_of
from ftpipe.training.sampling import Completion, Sampling

# Evaluations sample as this step, so that all of them draw with the same seeds.
HELD_OUT_STEP = 0


def objective_inputs(context: Context) -> dict[str, Any]:
    """Return the content, beside its settings, that the objective learns from."""
    rewards = {"the rewards": context.rewards.identity} if context.config.objective.rewards and context.rewards else {}
    return rewards | ({"the teacher": context.teacher.weights_digest} if context.teacher else {})


class ObjectiveRuntime:
    """Provides a run's objective with what it needs. `base` is the untrained model, which is also the reference."""

    def __init__(self, context: Context, base: LoadedModel) -> None:
        self.context, self.base, self.objective = context, base, context.config.objective.build()
        self.teacher_need = need_of(self.objective, Teacher)

    @cached_property
    def teacher(self) -> LoadedModel:
        """Return the teacher as a frozen model on the same devices. Nothing of the student is in its cache keys."""
        context, student = self.context, self.base.spec
        assert context.teacher and context.config.objective.teacher
        spec = replace(
            student,
            name=context.config.objective.teacher,
            files=context.teacher,
            device=context.device_for(context.teacher),
            prompt_format=replace(student.prompt_format, chat_token_ids=[]),
            method=FROZEN,
            training=None,
            is_teacher=True,
        )
        return LoadedModel(spec, self.base.loader.workers)

    def example_set(self, rows: TokenRows) -> ExampleSet:
        """Pair the rows with the objective, and with what it needs of a reference or a teacher."""
        rows = self.objective.rows(rows, self.context.model.within_context(self.context.max_length))
        if self.teacher_need and not self.teacher_need.is_online:
            rows = self._with_teacher(rows, self.teacher_need)
        reference = self.base.sequence_log_probs(rows)[0] if need_of(self.objective, ReferenceLogProbs) else None
        return ExampleSet(rows, self.objective, reference)

    def policy(self, model: LoadedModel, step: int = HELD_OUT_STEP) -> "ModelPolicy":
        return ModelPolicy(self, model, step)

    def loss_key(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the settings and the inputs that a held-out loss depends on, beside the weights and the rows."""
        config = self.context.config
        spec = {key: value for key, value in spec_of(config, "train").items() if key.startswith("objective.")}
        # The rewards' content is among the inputs, wherever their files lie.
        spec.pop("objective.rewards", None)
        if need_of(self.objective, Sampler) and not self.context.rewards:
            spec["seed"] = config.seed
        return spec, objective_inputs(self.context)

    def free_offline_teacher(self) -> None:
        """Give the student the memory of a teacher whose predictions are all cached now."""
        if self.teacher_need and not self.teacher_need.is_online:
            self.teacher.loader.close(on_ranks=True)

    def close(self) -> None:
        if "teacher" in vars(self):
            self.teacher.close()

    @property
    def vocabulary_size(self) -> int:
        config = self.context.model.config
        return int(config.get("text_config", config).get("vocab_size") or self.base.spec.prompt_format.vocabulary_size)

    def _with_teacher(self, rows: TokenRows, need: Teacher) -> TokenRows:
        started, sequences = time.perf_counter(), _SequencesOf(rows)
        found = self.teacher.log_probs(sequences, need.top_k, need.temperature)
        if found.computed:
            seconds = time.perf_counter() - started
            self.context.reporter.info(f"  the teacher read {count(found.computed, 'row')} in {duration(seconds)}")
        return _TeacherRows(rows, sequences.starts, found, self.vocabulary_size)


@dataclass(frozen=True)
class ModelPolicy:
    """A loaded model as the `Policy` of one step."""

    runtime: ObjectiveRuntime
    model: LoadedModel
    step: int

    def sample(self, prompts: Sequence[TokenSequence], sampling: Sampling) -> list[Completion]:
        own = [each.as_prompt() for each in prompts]
        if not (self.model.is_live or sampling.temperature):
            return self.model.generate(own, sampling)
        seeds = [seed_from("sample", self.runtime.context.config.seed, self.step, at) for at in range(len(own))]
        return self.model.stream(own, sampling, seeds)

    def grade(self, prompts: Sequence[TokenSequence], completions: Sequence[Completion]) -> list[Graded]:
        rewards, prompt_format = self.runtime.context.rewards, self.model.spec.prompt_format
        assert rewards
        questions = {prompt: Question.of(prompt, prompt_format) for prompt in dict.fromkeys(prompts)}
        answers = [
            Answered(questions[prompt], prompt_format.parse(tokens), tokens, sum(log_probs))
            for prompt, (tokens, log_probs) in zip(prompts, completions, strict=True)
        ]
        return [
            Graded(each.question.asked, each.reply.shown, each.reply.is_cut_off, rewards.total(scores), scores)
            for each, scores in zip(answers, rewards.scores(answers), strict=True)
        ]

    def predictions(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, of_reference: bool = False
    ) -> list[Predictions]:
        retry = self.model.oom_retry
        return token_predictions(retry, sequences, temperature, lambda _: self.model.check(), of_reference=of_reference)

    def taught(self, sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
        # The data's own rows come with the teacher's predictions from the cache.
        if all(each.values for each in sequences):
            return list(sequences)
        need, retry = self.runtime.teacher_need, self.runtime.teacher.oom_retry
        assert need
        found = token_predictions(retry, sequences, need.temperature, lambda _: self.model.check(), top_k=need.top_k)
        return [with_teacher(*pair, self.runtime.vocabulary_size) for pair in zip(sequences, found, strict=True)]


class _SequencesOf:
    """All sequences of some rows, in order. Each is read when it is indexed."""

    def __init__(self, rows: TokenRows) -> None:
        self._rows, sizes = rows, [len(rows.row(at)) for at in range(len(rows))]
        self._places = [(at, number) for at, size in enumerate(sizes) for number in range(size)]
        # The position of each row's first sequence.
        self.starts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> TokenSequence:
        at, number = self._places[index]
        return self._rows.row(at)[number]


@dataclass(frozen=True)
class _TeacherRows:
    """Rows whose sequences carry the teacher's cached predictions."""

    rows: TokenRows
    starts: list[int]
    predictions: CachedRows[Predictions]
    vocabulary_size: int

    def __len__(self) -> int:
        return len(self.rows)

    def row(self, index: int) -> Row:
        numbered = enumerate(self.rows.row(index), self.starts[index])
        return [with_teacher(each, self.predictions[at], self.vocabulary_size) for at, each in numbered]

    def lengths(self) -> NDArray[np.int64]:
        return self.rows.lengths()

    @property
    def longest(self) -> int:
        return self.rows.longest
