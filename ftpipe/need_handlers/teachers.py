"""Handlers for a teacher, which scores either the data's rows before training or the student's samples during it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from ftpipe.backends.compatibility import check_base
from ftpipe.backends.model_job import Setup
from ftpipe.data.sequences import Row, TokenSequence
from ftpipe.data.tokenizer import add_own_tokens, load_tokenizer
from ftpipe.hardware.selection import family_that_overflows_fp16
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.methods.settings import FROZEN
from ftpipe.models.files import ModelFiles
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.models.settings import ModelSettings
from ftpipe.need_handlers.base import Handler, StepMemory
from ftpipe.objectives.distill import with_teacher
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count, duration
from ftpipe.runs.chaining import model_of
from ftpipe.runs.run import Run
from ftpipe.training.evaluation import token_predictions
from ftpipe.training.objective import ExampleSet
from ftpipe.training.objective_needs import (
    Teacher,
)
from ftpipe.training.schedule import MappedRows, TokenRows

_ROWS_MEASURED = 1000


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
                f"learn from this one, start a new run with model.name={run.path}."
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
