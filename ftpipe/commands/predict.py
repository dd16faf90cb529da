"""Generating answers for rows, in the model's training prompt format: `ftpipe predict` and `Model.predict`."""

import shlex
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from ftpipe.config.api_arguments import as_builtin, json_lines
from ftpipe.config.overrides import literal
from ftpipe.data.messages import Conversation
from ftpipe.data.predictions.files import prompt_shape
from ftpipe.data.rows.column_detection import SAMPLE_ROWS, detect_prompt
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.field_checks import unread_columns
from ftpipe.data.rows.records import (
    BINARY_URL_PREFIX,
    RowError,
    parse_record,
)
from ftpipe.data.rows.row_types import Pretokenized
from ftpipe.data.sequences import Prompt
from ftpipe.inference.loaded_model import AnswerProgress, LoadedModel
from ftpipe.open_model import OpenModel
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count
from ftpipe.pipeline.seeded_shuffle import seed_from
from ftpipe.runs.run import Run
from ftpipe.scorers.calibration import Calibration
from ftpipe.stages.evaluation import typed_labels
from ftpipe.training.generation_options import MOST_NEW_TOKENS, Completion, Sampling

Row = TypeVar("Row")
DEFAULT_LIMIT = Sampling.max_new_tokens
CONFIDENCE = "confidence"
_MOST_SAMPLES = 10_000


class Prediction(NamedTuple):
    """One answer to a row. All are None if the row got none, and `confidence` also unless it was asked for."""

    text: str | None = None
    confidence: float | None = None
    is_cut_off: bool | None = None


@dataclass(frozen=True)
class GenerationOptions:
    """How the user wants rows answered. `samples` is the number of answers for each row."""

    temperature: float = 0.0
    samples: int = 1
    max_new_tokens: int | None = None
    # If there are any, each answer is the likeliest of these.
    labels: Sequence[str] = ()
    seed: int = 0
    # If there is one, each chosen label comes with its confidence.
    calibration: Calibration | None = None

    @property
    def asks_for_free_text(self) -> bool:
        return bool(self.temperature or self.samples > 1 or self.max_new_tokens)

    def check(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not 1 <= self.samples <= _MOST_SAMPLES:
            raise InputError(
                f"The number of samples must be from 1 to {_MOST_SAMPLES:,}. For more, predict again with another seed."
            )
        if self.max_new_tokens is not None and not 1 <= self.max_new_tokens <= MOST_NEW_TOKENS:
            raise InputError(f"The number of new tokens must be from 1 to {MOST_NEW_TOKENS:,}.")
        if self.labels and self.asks_for_free_text:
            raise InputError(
                "Held to labels, the answer is the likeliest one, so a temperature, samples and a limit on new tokens "
                "have no effect. Remove them, or let the model write freely."
            )
        if self.samples > 1 and not self.temperature:
            raise InputError(f"{self.samples} greedy samples would all be the same. Add a temperature, such as 1.")


def with_labels(
    options: GenerationOptions, model: OpenModel, choice: bool | None, *, confidence: bool = False
) -> GenerationOptions:
    """Return `options` with the labels, if any, that the answers are held to, and with `confidence` their calibration.

    `choice` turns holding on or off. None turns it on for a classifier, unless the run's score is that of free answers.
    """
    if confidence and (choice is False or options.asks_for_free_text):
        raise InputError(
            "A confidence is that of the likeliest label, so the model cannot also write freely. Remove --no-choice "
            "(in Python, choice=False) and any temperature, samples or limit on new tokens."
        )
    is_held = bool(model.run and model.run.held_labels)
    chooses = is_held and not options.asks_for_free_text if choice is None else choice
    labels = (
        options.labels or typed_labels(model.context) or (model.known_labels().names if chooses or confidence else [])
    )
    if chooses and not labels:
        raise InputError(
            f"The labels of {model.name} are not known: its answers are no labels, or it has no training data here. "
            "List them, as in eval.labels=[yes,no]."
        )
    options = replace(options, labels=labels, calibration=_calibration(model, labels) if confidence else None)
    options.check()
    if is_held and choice is None and not labels:
        model.context.reporter.warn(
            "With a temperature, samples or a limit on new tokens, the model writes freely and may invent labels. "
            "Remove that to hold it to the run's labels, or add --no-choice (in Python, choice=False)."
        )
    return options


def _calibration(model: OpenModel, labels: Sequence[str]) -> Calibration:
    """Return the calibration for these weights and labels: the run's own, or else that of its largest evaluation."""
    if not (model.run and labels):
        raise InputError(
            f"A confidence needs a run that was trained to give labels, and {model.name} is not known as one. "
            "Remove --confidence (in Python, confidence=True)."
        )
    # An evaluation may have been added since the run was opened.
    record, step = Run(model.run.path).record, model.run.result_step
    own = [record.get("scoring", {})] if step == record.get("training", {}).get("exported_step") else []
    evaluations = [each for each in record.get("evaluations", []) if each["step"] == step]
    for result in [*own, *sorted(evaluations, key=lambda each: -each["rows"])]:
        if calibration := Calibration.from_record(result.get("calibration"), labels):
            return calibration
    command = ["ftpipe", "eval", model.name if model.run.step is None else f"{model.name}@{step}", "--score", "choice"]
    if not record["data"].get("evaluation"):
        command.append("data.path=LABELLED_ROWS")
    if sorted(labels) != sorted(model.known_labels().names):
        command.append(f"eval.labels={literal(list(labels))}")
    raise InputError(
        f"The confidence of {model.name} has not been calibrated for these weights and labels. That takes labelled "
        f"rows that it was not trained on. Run this once, then predict again:\n  {shlex.join(command)}"
    )


class Predictor:
    """Encodes rows as prompts, and generates their answers in batches."""

    def __init__(self, model: OpenModel, loaded: LoadedModel) -> None:
        self._loaded, self.format = loaded, model.prompt_format
        self._name, self._reporter = model.name, model.context.reporter
        # How many answers of the latest call ended by themselves, and how many reached the token limit.
        self.whole = self.cut_off = 0
        self._default_limit = model.run.most_new_tokens if model.run else DEFAULT_LIMIT
        self._context_length = loaded.spec.files.context_length
        if "data.system" in model.typed:
            self.format = replace(self.format, system=model.context.config.data.system)
        self.format.check_settings()

    def prompt(self, row: Conversation | Pretokenized | None, options: GenerationOptions, folder: str = ".") -> Prompt:
        """Encode a row as a prompt, or raise RowError. A blank row gives an empty prompt."""
        if row is None:
            return Prompt(())
        label = options.labels[0] if options.labels else None
        return self.format.encode(row, folder, label=label, room=self._context_length)

    def answers(
        self, rows: Iterable[tuple[Row, Prompt]], total: int, options: GenerationOptions
    ) -> Generator[tuple[Row, list[Prediction]], None, None]:
        """Yield each row with its list of answers, which are all empty if its prompt is empty or too long."""
        if options.labels and not self.format.is_chat:
            raise InputError(f"{self._name} only continues text, so it cannot be held to labels.")
        choices, samples = self.format.label_tokens(options.labels), range(options.samples)
        sampling = Sampling(options.max_new_tokens or self._default_limit, options.temperature, choices)
        room = (self._context_length or float("inf")) - (sampling.longest if choices else 1)
        numbered, notes, self.whole, self.cut_off = enumerate(rows), Counter[str](), 0, 0
        with self._reporter.progress("answering row", total) as bar:
            progress = AnswerProgress(bar, options.samples)
            while block := list(islice(numbered, max(self._loaded.answers_in_a_block // options.samples, 1))):
                asked = {at: prompt for at, (_, prompt) in block if 0 < len(prompt) <= room}
                prompts = [prompt for prompt in asked.values() for _ in samples]
                seeds = [seed_from(options.seed, at, n) for at in asked for n in samples] if options.temperature else []
                completions = iter(self._loaded.generate(prompts, sampling, seeds, progress))
                progress.rows_before += len(block)
                for at, (row, prompt) in block:
                    if at in asked:
                        yield row, [self._prediction(next(completions), options) for _ in samples]
                    else:
                        notes["too long" if prompt else "blank"] += 1
                        yield row, [Prediction() for _ in samples]
        self._warn(notes, sampling)

    def _prediction(self, completion: Completion, options: GenerationOptions) -> Prediction:
        reply, calibration = self.format.parse(completion.tokens), options.calibration
        self.cut_off += reply.is_cut_off
        self.whole += not reply.is_cut_off
        confidence = calibration.confidence(sum(completion.log_probs)) if calibration else None
        return Prediction(reply.text, confidence, reply.is_cut_off)

    def _warn(self, notes: Counter[str], sampling: Sampling) -> None:
        if notes["blank"]:
            self._reporter.warn(f"No prediction for {count(notes['blank'], 'row')} with a blank or unreadable prompt.")
        if notes["too long"]:
            self._reporter.warn(
                f"No prediction for {count(notes['too long'], 'row')} with a prompt that fills the model's "
                f"{self._context_length:,} tokens."
            )
        if self.cut_off:
            self._reporter.warn(
                f"{count(self.cut_off, 'prediction')} reached the limit of {sampling.longest:,} new tokens, or the "
                "model's context, without an end. Allow more with --max-new-tokens (in Python, max_new_tokens)."
            )


def predict_list(predictor: Predictor, prompts: Any, options: GenerationOptions) -> list[Prediction]:
    """Answer in-memory texts, conversations or rows. Return one flat list, with each prompt's samples adjacent."""
    rows, encoded = _as_records(prompts), []
    shapes = _shapes_by_kind(rows, predictor.format.columns)
    for number, row in enumerate(rows, 1):
        try:
            encoded.append(predictor.prompt(shapes[_kind_of(row)].read_prompt(row), options))
        except RowError as error:
            raise InputError(f"Prompt {number:,}: {error}.") from None
    return [each for _, own in predictor.answers(enumerate(encoded), len(encoded), options) for each in own]


def _shapes_by_kind(rows: list[dict[str, Any]], columns: dict[str, str] | None) -> dict[str, Shape]:
    """Detect which columns hold the prompt, separately for each input type: text, conversation or table row."""
    samples: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        samples.setdefault(_kind_of(row), []).append(row)
    shapes = {}
    for kind, each in samples.items():
        # A text or a conversation is a whole prompt, however the run built its own.
        detect = prompt_shape if kind == "row" else detect_prompt
        shapes[kind] = detect(each[:SAMPLE_ROWS], None, columns, "prompts")
        for name in unread_columns(shapes[kind]):
            if any(BINARY_URL_PREFIX in str(row.get(name))[:100] for row in each):
                raise InputError(f"The column {name} holds images that would not be read. Call it image or images.")
    return shapes


def _as_records(prompts: Any) -> list[dict[str, Any]]:
    """Convert a DataFrame, a Dataset, or any other iterable of prompts to rows."""
    if not (hasattr(prompts, "columns") or hasattr(prompts, "with_format")):
        if not isinstance(prompts := as_builtin(prompts), list):
            raise InputError('predict takes a list of prompts, and returns a list. Write predict(["a prompt"])[0].')
        # A column of texts may have numbers and blank cells too.
        prompts = [each if isinstance(each, Mapping | list) else {"prompt": each} for each in prompts]
    records = []
    for number, line in enumerate(json_lines(prompts, "prompts"), 1):
        try:
            records.append(parse_record(line.encode()))
        except RowError as error:
            raise InputError(f"Prompt {number:,}: {error}.") from None
    return records


def _kind_of(row: dict[str, Any]) -> str:
    """Return "prompt" or "messages" if that is the row's only column, and "row" otherwise."""
    return next(iter(row)) if [*row] in (["prompt"], ["messages"]) else "row"
