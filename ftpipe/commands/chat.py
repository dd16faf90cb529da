"""A conversation with a tuned model, in the very format that it was trained on."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ftpipe.data import messages
from ftpipe.data.messages import ImagePart, Message
from ftpipe.data.rows.records import RowError
from ftpipe.data.sequences import Prompt
from ftpipe.open_model import OpenRun
from ftpipe.pipeline.errors import InputError
from ftpipe.training.sampling import Advance, Sampling


class Conversation:
    def __init__(self, run: OpenRun, system: str | None, limit: int, stack: ExitStack, *, with_base: bool) -> None:
        config = run.context.config
        self._run, self._limit = run, limit
        # The system prompt is sent as a message, so that --system can replace or remove the run's.
        self._format = replace(run.prompt_format, system=None)
        self._attached: list[ImagePart] = []
        self._opening: list[Message] = [Message.of("system", system)] if system else []
        self._turns: list[Message] = []
        self._tuned = stack.enter_context(run.loaded())
        self._base = self._tuned.at(None)
        if with_base and config.method.has_adapter:
            # Swapping adapters spares a second copy of the model.
            untrained = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._base.backend.save(untrained)
            self._base = self._tuned.at(untrained)
        elif with_base:
            self._base = stack.enter_context(run.loaded()).at(None)
        # Load now, so that the first answer comes at once.
        _ = self._tuned.backend

    def forget(self) -> None:
        self._turns, self._attached = [], []

    def attach(self, image: str) -> None:
        """Put an image before the next question."""
        if not self._format.is_chat:
            raise InputError("This run trained on raw text, which the model only continues, so it takes no image.")
        try:
            self._encoded(Message.of("user", *self._attached, ImagePart(image)))
        except RowError as error:
            raise InputError(f"Cannot ask that: {error}.") from None
        self._attached.append(ImagePart(image))

    def answer(self, said: str, on_text: Callable[[str], None], *, by_base: bool = False) -> str:
        """Generate an answer, calling `on_text` with the text so far. Only the tuned model's become history."""
        question = Message.of("user", *self._attached, said)
        model = self._base if by_base else self._tuned
        stops, tokens = self._format.stop_token_ids, []

        def on_advance(advance: Advance) -> None:
            tokens.extend(advance.tokens)
            # A character can span several tokens.
            if tokens[-1] not in stops and not (text := self._format.decode(tokens)).endswith("\ufffd"):
                on_text(text)

        model.stream([self._prompt(question)], Sampling(self._limit), [0], on_advance)
        on_text(answer := self._format.decode_answer(tokens))
        if not by_base:
            kept = self._format.decode([token for token in tokens if token not in stops])
            self._turns += [question, Message.of("assistant", kept)]
            self._attached = []
        return answer

    def _prompt(self, question: Message) -> Prompt:
        room = self._run.context.model.context_length
        while True:
            try:
                ids = self._encoded(question)
            except RowError as error:
                raise InputError(f"Cannot ask that: {error}. If it is the system prompt, add --system ''.") from None
            if room is None or len(ids) + (min(self._limit, room // 2) if self._turns else 1) <= room:
                return ids
            if not self._turns:
                raise InputError(f"That is {len(ids):,} tokens, and the model has room for {room:,}. Shorten it.")
            self._run.context.reporter.warn("The conversation has outgrown the model, so its first turn is forgotten.")
            self._turns = self._turns[2:]

    def _encoded(self, question: Message) -> Prompt:
        # A model of raw text continues each line alone.
        turns = [*self._opening, *self._turns, question] if self._format.is_chat else [question]
        row = messages.Conversation(turns, [False] * len(turns))
        return self._format.encode(row, continues=bool(self._turns or self._attached))
