"""Sets up what an objective requires besides its data: a reference model, a teacher, sampling or rewards.

Each requirement is declared in `training/objective_needs.py`, and has a `Handler` subclass here that validates it,
estimates its cost and provides it.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Generic, NamedTuple

from ftpipe.backends.compatibility import check_base
from ftpipe.backends.model_job import Setup
from ftpipe.backends.token_budget import SHARE_FOR_GATHERED_WEIGHTS, ModelShape
from ftpipe.data.eval_questions import Question
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.data.rows.records import comparable
from ftpipe.data.sequences import Row, TokenSequence
from ftpipe.data.tokenizer import add_own_tokens, load_tokenizer
from ftpipe.hardware.selection import family_that_overflows_fp16
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.methods.settings import FROZEN
from ftpipe.models.files import ModelFiles
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.models.settings import ModelSettings
from ftpipe.objectives.distill import with_teacher
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count, duration
from ftpipe.runs.chaining import model_of
from ftpipe.runs.context import Context
from ftpipe.runs.migrations import training_inputs
from ftpipe.runs.run import Run
from ftpipe.runs.settings import Config
from ftpipe.scorers.base import Answered
from ftpipe.scorers.rewards import RewardScorers, check_reward_settings, names_functions
from ftpipe.training.evaluation import token_predictions
from ftpipe.training.generation_options import Completion
from ftpipe.training.objective import ExampleSet, Objective, SomeNeed, need_of
from ftpipe.training.objective_needs import (
    Graded,
    Need,
    OnlineTeacher,
    ReferenceLogProbs,
    ReferenceWeights,
    Rewards,
    Sampler,
    Teacher,
)
from ftpipe.training.schedule import MappedRows, TokenRows

_ROWS_TRIED, _ROWS_MEASURED = 100, 1000
# Of the free memory. With less, the generator works on fewer answers at a time.
_SHARE_FOR_SAMPLING = 0.8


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
            inputs["the rewards"] = self.scorers.identity
            if imports := [each.imports for each in self.scorers.scorers.values() if each.imports]:
                inputs["what the rewards import"] = imports

    def check_same_as(self, run: Run) -> None:
        def functions(rewards: Sequence[str], place: Callable[[str], str]) -> list[tuple[Path, str]]:
            named = (each.rpartition(":") for each in rewards if ":" in each)
            return [(user_path(place(file)).resolve(), name) for file, _, name in named]

        rewards, own = self.need.rewards or [], run.value("objective.rewards") or []
        files = functions(rewards, str)
        # Other rewards are typed on purpose. Continuing with those is refused as any other changed setting is.
        is_named_alike = len(rewards) == len(own) and files == functions(own, run.relocated)
        if files and is_named_alike and self.differs_from(run):
            raise InputError(
                f"{' or '.join(dict.fromkeys(str(file) for file, _ in files))}, or a module that it imports, has "
                f"changed since {run.path} was trained, so these are not that run's rewards. Restore it. To evaluate "
                "with the new code, name a copy of the file in objective.rewards. To train with it, start from that "
                f"run's result with model.name={run.path}."
            )

    def prepare(self, rows: TokenRows, base: LoadedModel) -> None:
        prompts = (rows.row(at)[0] for at in range(min(len(rows), _ROWS_TRIED)))
        questions = [Question.of(each, base.spec.prompt_format) for each in prompts]
        self.scorers.check(questions)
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


class TeacherHandler(Handler[Teacher]):
    """The base class for online and offline teachers. A teacher is a frozen model on the student's devices."""

    _model: LoadedModel | None = None

    @property
    def files(self) -> ModelFiles:
        need, context = self.need, self.context
        if not need.name:
            raise InputError(
                "objective=distill needs a teacher. Add objective.teacher= with a Hub id, a folder or a run."
            )
        trusted = context.config.model.trust_remote_code
        settings = ModelSettings(need.name, revision=need.revision, trust_remote_code=trusted)
        with _naming_the_teachers_settings():
            return context.once("teacher", lambda: model_of(settings, context.store))

    def check(self) -> None:
        context, files, name = self.context, self.files, self.need.name
        with _naming_the_teachers_settings():
            files.refuse_pickled()
            check_base(files, context.device.type, FROZEN, context.config.engine)
        model = context.config.model
        added, trusted = model.own_tokens, model.trust_remote_code

        def compare() -> dict[str, Any]:
            student, teacher = (load_tokenizer(each, trusted) for each in (context.model, files))
            add_own_tokens(student, model)
            # The teacher may have more added tokens, as a chat model has beside its base.
            differing = student.get_vocab().items() - teacher.get_vocab().items()
            further = teacher.get_vocab().keys() - student.get_vocab().keys() - teacher.get_added_vocab().keys()
            return {"token": min(differing, key=lambda each: each[1])[0] if differing else min(further, default=None)}

        question = ["same tokens", context.model.tokenizer_digest, files.tokenizer_digest, added]
        if (token := context.store.memoize(question, compare)["token"]) is not None:
            raise InputError(
                f"objective.teacher={name} has another tokenizer than the student (they differ in {token!r}), so its "
                "probabilities are for other tokens. Let it write the answers, and train on those:\n"
                f"  ftpipe predict {name} data.path=PROMPTS --out taught.jsonl\n"
                f"  ftpipe model.name={context.config.model.name} data.path=taught.jsonl"
            )
        self._check_continued_run()

    def check_for_eval(self) -> None:
        try:
            self.check()
        except InputError as error:
            raise InputError(f"{error}\nTo evaluate without the teacher, add objective=sft.") from None

    def models(self) -> dict[str, ModelFiles]:
        return {self.need.name: self.files} if self.need.name else {}

    def add_to_key(self, spec: dict[str, Any], inputs: dict[str, Any], *, is_evaluation: bool) -> None:
        if self.need.name:
            inputs["the teacher"] = self.files.weights_digest

    def check_same_as(self, run: Run) -> None:
        if self.differs_from(run):
            raise InputError(
                f"objective.teacher={self.need.name} is no longer the model that taught {run.path}. Add "
                "objective.teacher= with the original's place. To evaluate without the teacher, add objective=sft. To "
                f"learn from this one, start from that run's result with model.name={run.path}."
            )

    def record(self) -> dict[str, Any]:
        files = self.files
        return {"teacher": {"name": files.name, "revision": files.commit, "digest": files.weights_digest}}

    def check_length(self, longest: int) -> None:
        limit = self.files.context_length
        if limit and self.context.model.within_context(longest) > limit:
            raise InputError(
                f"A sequence can have {longest:,} tokens, but the teacher has positions for {limit:,}. "
                "Lower data.max_length."
            )

    def close(self) -> None:
        if self._model:
            self._model.close()

    @cached_property
    def _parameters(self) -> int:
        trusted = self.context.config.model.trust_remote_code
        return sum(ModelStats.of(files, trusted).parameters for files in self.models().values())

    def _bytes(self, setup: Setup, ranks: int) -> float:
        precision = setup.device.precision
        overflows = any(family_that_overflows_fp16(files.config) for files in self.models().values())
        width = 4 if precision == "fp32" or (precision == "fp16" and overflows) else 2
        return self._parameters * width / (ranks if setup.engine.shards_weights else 1)

    def _loaded(self, student: LoadedModel) -> LoadedModel:
        """Return the frozen teacher model, set up on first use to run on the student's devices."""
        # Nothing about the student may enter the teacher's cache keys, so that all students share its results.
        if not self._model:
            spec = replace(
                student.spec,
                name=str(self.need.name),
                files=self.files,
                device=self.context.device_for(self.files),
                prompt_format=replace(student.spec.prompt_format, chat_token_ids=[]),
                method=FROZEN,
                training=None,
                is_teacher=True,
            )
            self._model = LoadedModel(spec, student.loader.workers)
        return self._model


class OnlineTeacherHandler(TeacherHandler):
    """Keeps the teacher model loaded during training, to score the student's samples."""

    def resident_bytes(self, setup: Setup, stats: ModelStats, ranks: int) -> dict[str, float]:
        return {"teacher": self._bytes(setup, ranks)}

    def teach(self, sequences: Sequence[TokenSequence], student: LoadedModel) -> list[TokenSequence]:
        """Attach the teacher's predictions to the sequences."""
        need, retry, size = self.need, self._loaded(student).oom_retry, _vocabulary_size(student)
        found = token_predictions(retry, sequences, need.temperature, lambda _: student.check(), top_k=need.top_k)
        return [with_teacher(sequence, each, size) for sequence, each in zip(sequences, found, strict=True)]


class OfflineTeacherHandler(TeacherHandler):
    """Caches the teacher's predictions for the data's rows, and unloads the teacher before the student is loaded."""

    # The training rows, once `prepare` has given them the teacher's predictions.
    _prepared: MappedRows | None = None

    def transient_bytes(self, setup: Setup, stats: ModelStats, ranks: int, step: StepMemory) -> dict[str, float]:
        student = step.parts["weights"] + step.parts["gradients"] + step.parts["optimizer"]
        return {"teacher": max(self._bytes(setup, ranks) - student, 0)}

    def disk_bytes(self, rows: TokenRows) -> dict[str, int]:
        first = [each for at in range(min(len(rows), _ROWS_MEASURED)) for each in rows.row(at)]
        labelled = int(rows.lengths().sum()) * sum(each.labelled_tokens for each in first) / sum(map(len, first))
        # A token id and a log-probability take 8 bytes.
        return {"teacher": int(labelled * self.need.top_k * 8)}

    def forward_passes(self, stats: ModelStats) -> float:
        return self._parameters / stats.parameters

    def prepare(self, rows: TokenRows, base: LoadedModel) -> None:
        self._prepared = self._with_predictions(rows, base)

    def provide(self, examples: ExampleSet, base: LoadedModel) -> ExampleSet:
        if self._prepared and self._prepared.source is examples.rows:
            return replace(examples, rows=self._prepared)
        return replace(examples, rows=self._with_predictions(examples.rows, base))

    def free_memory(self) -> None:
        if self._model:
            self._model.loader.close(on_ranks=True)

    def _with_predictions(self, rows: TokenRows, student: LoadedModel) -> MappedRows:
        started, sequences = time.perf_counter(), _SequencesOf(rows)
        found = self._loaded(student).log_probs(sequences, self.need.top_k, self.need.temperature)
        if found.computed:
            seconds = time.perf_counter() - started
            self.context.reporter.info(f"  the teacher read {count(found.computed, 'row')} in {duration(seconds)}")
        starts, size = sequences.starts, _vocabulary_size(student)

        def make_row(index: int) -> Row:
            return [with_teacher(each, found[at], size) for at, each in enumerate(rows.row(index), starts[index])]

        return MappedRows(rows, make_row, rows.longest)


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


class _SequencesOf:
    """A flat, lazy list of all the sequences of some rows."""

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


@contextmanager
def _naming_the_teachers_settings() -> Iterator[None]:
    """Rewrite an InputError raised in the context to mention `objective.teacher` instead of `model.name`."""
    try:
        yield
    except InputError as error:
        text = str(error).replace("model.name", "objective.teacher")
        raise InputError(text.replace("model.revision", "objective.teacher_revision")) from None


def _vocabulary_size(model: LoadedModel) -> int:
    config = model.spec.files.config
    return int(config.get("text_config", config).get("vocab_size") or model.spec.prompt_format.vocabulary_size)
