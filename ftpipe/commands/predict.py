"""Generating answers for rows, in the model's training prompt format: `ftpipe predict` and `Model.predict`."""

from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from ftpipe.config.api_arguments import json_lines
from ftpipe.data.messages import Conversation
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
from ftpipe.stages.evaluation import typed_labels
from ftpipe.training.generation_options import Sampling

Row = TypeVar("Row")
DEFAULT_LIMIT = 512


@dataclass(frozen=True)
class GenerationOptions:
    """How the user wants rows answered. `samples` is the number of answers for each row."""

    temperature: float = 0.0
    samples: int = 1
    max_new_tokens: int | None = None
    # If there are any, each answer is the likeliest of these.
    labels: Sequence[str] = ()
    seed: int = 0

    @property
    def asks_for_free_text(self) -> bool:
        return bool(self.temperature or self.samples > 1 or self.max_new_tokens)

    def check(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.samples < 1 or (self.max_new_tokens is not None and self.max_new_tokens < 1):
            raise InputError("The number of samples and that of new tokens must be at least 1.")
        if self.labels and self.asks_for_free_text:
            raise InputError(
                "Held to labels, the answer is the likeliest one, so a temperature, samples and a limit on new tokens "
                "have no effect. Remove them, or let the model write freely."
            )
        if self.samples > 1 and not self.temperature:
            raise InputError(f"{self.samples} greedy samples would all be the same. Add a temperature, such as 1.")


def with_labels(options: GenerationOptions, model: OpenModel, choice: bool | None) -> GenerationOptions:
    """Return `options` with the class labels, if any, that the model's answers are restricted to."""
    # `choice` turns the restriction on or off. None turns it on if the run was scored by ranking its labels.
    was_scored_by_choice = bool(model.run and model.run.record.get("scoring", {}).get("ranks_labels"))
    chooses = was_scored_by_choice and not options.asks_for_free_text if choice is None else choice
    labels = options.labels or typed_labels(model.context) or (model.known_labels() if chooses else [])
    if chooses and not labels:
        raise InputError(
            f"The labels of {model.name} are not known: its answers are no labels, or it has no training data here. "
            "List them, as in eval.labels=[yes,no]."
        )
    options = replace(options, labels=labels)
    options.check()
    if was_scored_by_choice and choice is None and not labels:
        model.context.reporter.warn(
            "With a temperature, samples or a limit on new tokens, the model writes freely and may invent labels. "
            "Remove that to hold it to the run's labels, or add --no-choice (in Python, choice=False)."
        )
    return options


class Predictor:
    """Encodes rows as prompts, and generates their answers in batches."""

    def __init__(self, model: OpenModel, loaded: LoadedModel) -> None:
        self._loaded, self.format = loaded, model.prompt_format
        self._name, self._reporter = model.name, model.context.reporter
        self._context_length = loaded.spec.files.context_length
        if "data.system" in model.typed:
            self.format = replace(self.format, system=model.context.config.data.system)
        self.format.check_settings()

    def prompt(self, row: Conversation | Pretokenized | None, options: GenerationOptions, folder: str = ".") -> Prompt:
        """Encode a row as a prompt, or raise RowError. A blank row gives an empty prompt."""
        if row is None:
            return Prompt(())
        return self.format.encode(row, folder, label=options.labels[0] if options.labels else None)

    def answers(
        self, rows: Iterable[tuple[Row, Prompt]], total: int, options: GenerationOptions
    ) -> Generator[tuple[Row, list[str | None]], None, None]:
        """Yield each row with its list of answers, which are all None if its prompt is empty or too long."""
        if options.labels and not self.format.is_chat:
            raise InputError(f"{self._name} only continues text, so it cannot be held to labels.")
        choices, samples = self.format.label_tokens(options.labels), range(options.samples)
        sampling = Sampling(options.max_new_tokens or DEFAULT_LIMIT, options.temperature, choices)
        room = (self._context_length or float("inf")) - (sampling.longest if choices else 1)
        numbered, notes = enumerate(rows), Counter[str]()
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
                        replies = [self.format.parse(next(completions).tokens) for _ in samples]
                        notes["cut off"] += sum(each.is_cut_off for each in replies)
                        yield row, [each.text for each in replies]
                    else:
                        notes["too long" if prompt else "blank"] += 1
                        yield row, [None for _ in samples]
        self._warn(notes, sampling)

    def _warn(self, notes: Counter[str], sampling: Sampling) -> None:
        if notes["blank"]:
            self._reporter.warn(f"No prediction for {count(notes['blank'], 'row')} with a blank or unreadable prompt.")
        if notes["too long"]:
            self._reporter.warn(
                f"No prediction for {count(notes['too long'], 'row')} with a prompt that fills the model's "
                f"{self._context_length:,} tokens."
            )
        if notes["cut off"]:
            self._reporter.warn(
                f"{count(notes['cut off'], 'prediction')} reached the limit of {sampling.longest:,} new tokens, or the "
                "model's context, without an end. Allow more with --max-new-tokens. As training data, they would "
                "teach a model to stop there."
            )


def predict_list(predictor: Predictor, prompts: Any, options: GenerationOptions) -> list[str]:
    """Answer in-memory texts, conversations or rows. Return one flat list, with each prompt's samples adjacent."""
    rows, encoded = _as_records(prompts), []
    shapes = _shapes_by_kind(rows, predictor.format.columns)
    for number, row in enumerate(rows, 1):
        try:
            encoded.append(predictor.prompt(shapes[_kind_of(row)].read_prompt(row), options))
        except RowError as error:
            raise InputError(f"Prompt {number:,}: {error}.") from None
    return [text or "" for _, texts in predictor.answers(enumerate(encoded), len(encoded), options) for text in texts]


def _shapes_by_kind(rows: list[dict[str, Any]], columns: dict[str, str] | None) -> dict[str, Shape]:
    """Detect which columns hold the prompt, separately for each input type: text, conversation or table row."""
    samples: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        samples.setdefault(_kind_of(row), []).append(row)
    shapes = {kind: detect_prompt(each[:SAMPLE_ROWS], None, columns, "prompts") for kind, each in samples.items()}
    for kind, each in samples.items():
        for name in unread_columns(shapes[kind]):
            if any(BINARY_URL_PREFIX in str(row.get(name))[:100] for row in each):
                raise InputError(f"The column {name} holds images that would not be read. Call it image or images.")
    return shapes


def _as_records(prompts: Any) -> list[dict[str, Any]]:
    """Convert a list, Series, DataFrame or Dataset of prompts to rows."""
    if isinstance(prompts, str):
        raise InputError('predict takes a list of prompts, and returns a list. Write predict(["a prompt"])[0].')
    is_table = (
        hasattr(prompts, "columns")
        or hasattr(prompts, "features")
        or hasattr(prompts, "keys") != hasattr(prompts, "dtype")
    )
    if not is_table and hasattr(prompts, "notna"):
        # pandas reads a blank cell as NaN.
        prompts = prompts.astype(object).where(prompts.notna(), "")
    rows = prompts if is_table else ({"prompt": each} if isinstance(each, str) else each for each in prompts)
    records = []
    for number, line in enumerate(json_lines(rows, "prompts"), 1):
        try:
            records.append(parse_record(line.encode()))
        except RowError as error:
            raise InputError(f"Prompt {number:,}: {error}.") from None
    return records


def _kind_of(row: dict[str, Any]) -> str:
    """Return "prompt" or "messages" if that is the row's only column, and "row" otherwise."""
    return next(iter(row)) if [*row] in (["prompt"], ["messages"]) else "row"
