"""Answering rows independently, in cached blocks, in the very format that the model was trained on."""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

from ftpipe.commands.usable import Usable
from ftpipe.data.messages import Conversation
from ftpipe.data.rows.row_types import Pretokenized
from ftpipe.data.sequences import Prompt
from ftpipe.inference.loaded_model import AnswerProgress, LoadedModel
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.permutation import seed_from
from ftpipe.pipeline.reporting import count
from ftpipe.training.sampling import Sampling

Row = TypeVar("Row")
DEFAULT_LIMIT = 512


@dataclass(frozen=True)
class Wanted:
    temperature: float = 0.0
    samples: int = 1
    max_new_tokens: int | None = None
    # The answers to choose from, if it is held to some.
    labels: Sequence[str] = ()
    seed: int = 0

    def held_to(self, labels: Callable[[bool | None], Sequence[str]]) -> "Wanted":
        """Add any labels. `labels` is told False where this asks for free text, and else None."""
        is_free = self.temperature or self.samples > 1 or self.max_new_tokens
        held = replace(self, labels=self.labels or labels(False if is_free else None))
        held.check()
        return held

    def check(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.samples < 1 or (self.max_new_tokens is not None and self.max_new_tokens < 1):
            raise InputError("The number of samples and that of new tokens must be at least 1.")
        if self.labels and (self.temperature or self.samples > 1 or self.max_new_tokens):
            raise InputError(
                "Held to labels, the answer is the likeliest one, so a temperature, samples and a limit on new tokens "
                "have no effect. Remove them, or let the model write freely."
            )
        if self.samples > 1 and not self.temperature:
            raise InputError(f"{self.samples} greedy samples would all be the same. Add a temperature, such as 1.")


class Predictor:
    def __init__(self, model: Usable, loaded: LoadedModel, typed: Collection[str]) -> None:
        self._model, self._loaded, self.format = model, loaded, model.tokens
        if "data.system" in typed:
            self.format = replace(self.format, system=model.context.config.data.system)
        self.format.check_settings()

    def prompt(self, row: Conversation | Pretokenized | None, wanted: Wanted, folder: str = ".") -> Prompt:
        """Return the row's prompt, which is empty for a blank row, or raise RowError."""
        if row is None:
            return Prompt(())
        return self.format.encode(row, folder, label=wanted.labels[0] if wanted.labels else None)

    def answers(
        self, rows: Iterable[tuple[Row, Prompt]], total: int, wanted: Wanted
    ) -> Generator[tuple[Row, list[str | None]], None, None]:
        """Yield each row with its samples. A row without a prompt, or with one too long, gets None for each."""
        loaded, model, samples = self._loaded, self._model, range(wanted.samples)
        if wanted.labels and not model.tokens.is_chat:
            raise InputError(f"{model.name} only continues text, so it cannot be held to labels.")
        choices = self.format.label_tokens(wanted.labels)
        sampling = Sampling(wanted.max_new_tokens or DEFAULT_LIMIT, wanted.temperature, choices)
        room = (model.context.model.context_length or float("inf")) - (sampling.longest if choices else 1)
        numbered, notes = enumerate(rows), Counter[str]()
        with model.context.reporter.progress("answering row", total) as bar:
            progress = AnswerProgress(bar, wanted.samples)
            while block := list(islice(numbered, max(loaded.answers_in_a_block // wanted.samples, 1))):
                asked = [(at, ids) for at, (_, ids) in block if 0 < len(ids) <= room]
                prompts = [ids for _, ids in asked for _ in samples]
                seeds = [seed_from(wanted.seed, at, n) if wanted.temperature else 0 for at, _ in asked for n in samples]
                completions = iter(loaded.generate(prompts, sampling, seeds, progress))
                replies = {at: [self.format.parse(next(completions).tokens) for _ in samples] for at, _ in asked}
                notes["cut off"] += sum(each.is_cut_off for own in replies.values() for each in own)
                for at, (row, ids) in block:
                    notes["too long" if ids else "blank"] += at not in replies
                    yield row, [each.text for each in replies[at]] if at in replies else [None for _ in samples]
                progress.rows_before += len(block)
        self._warn(notes, sampling)

    def _warn(self, notes: Counter[str], sampling: Sampling) -> None:
        context = self._model.context
        if notes["blank"]:
            context.reporter.warn(
                f"No prediction for {count(notes['blank'], 'row')} with a blank or unreadable prompt."
            )
        if notes["too long"]:
            context.reporter.warn(
                f"No prediction for {count(notes['too long'], 'row')} with a prompt that fills the model's "
                f"{context.model.context_length:,} tokens."
            )
        if notes["cut off"]:
            context.reporter.warn(
                f"{count(notes['cut off'], 'prediction')} reached the limit of {sampling.longest:,} new tokens, or the "
                "model's context, without an end. Allow more with --max-new-tokens. As training data, they would "
                "teach a model to stop there."
            )
