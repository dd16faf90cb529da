"""A conversation with a tuned model, in the very format that it was trained on."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ftpipe.commands.reopen import Reopened
from ftpipe.data.chat.template import Renderer, probe_dialect
from ftpipe.data.images.expanding import ImageExpander
from ftpipe.data.images.media import as_prompt
from ftpipe.data.messages import ImagePart, Message, images_in
from ftpipe.data.rows.records import RowError
from ftpipe.data.tokenizer import Vocabulary, load_saved_tokenizer
from ftpipe.inference.generating import generate
from ftpipe.pipeline.errors import InputError
from ftpipe.training.sampling import Advance, Sampling


class Conversation:
    def __init__(self, run: Reopened, system: str | None, limit: int, stack: ExitStack, *, with_base: bool) -> None:
        config = run.context.config
        self._run, self._limit = run, limit
        self._tokenizer = load_saved_tokenizer(run.tokens.tokenizer_folder, config.model.trust_remote_code)
        self._renderer, self._vocabulary = None, Vocabulary(self._tokenizer)
        if run.tokens.is_chat:
            self._renderer = Renderer(self._tokenizer, config.data.template_date, config.data.template_args)
            self._dialect = probe_dialect(self._renderer)
        self._images = ImageExpander(run.context.data.image_setup(keeps_copies=False))
        self._attached: list[ImagePart] = []
        self._opening: list[Message] = [Message.of("system", system)] if system else []
        self._turns: list[Message] = []
        self._tuned = self._base = stack.enter_context(run.session(only_generates=True))
        self._untrained: Path | None = None
        if with_base and config.method.has_adapter:
            # Swapping adapters spares a second copy of the model.
            self._untrained = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._tuned.backend.save(self._untrained)
        elif with_base:
            self._base = stack.enter_context(run.session(only_generates=True))
        self._tuned.backend_at(run.checkpoint)

    def forget(self) -> None:
        self._turns, self._attached = [], []
        self._images.begin_row(".")

    def attach(self, image: str) -> None:
        """Put an image before the next question."""
        if self._renderer is None:
            raise InputError("This run trained on raw text, which the model only continues, so it takes no image.")
        self._encoded(Message.of("user", *self._attached, ImagePart(image)))
        self._attached.append(ImagePart(image))

    def answer(self, said: str, on_text: Callable[[str], None], *, by_base: bool = False) -> str:
        """Generate an answer, calling `on_text` with the text so far. Only the tuned model's become history."""
        question = Message.of("user", *self._attached, said)
        session, weights = (self._base, self._untrained) if by_base else (self._tuned, self._run.checkpoint)
        decoder, stops, tokens = session.decoder, self._run.tokens.stop_token_ids, []

        def on_advance(advance: Advance) -> None:
            tokens.extend(advance.tokens)
            # A character can span several tokens.
            if tokens[-1] not in stops and not (text := decoder.text(tokens)).endswith("\ufffd"):
                on_text(text)

        session.backend_at(weights)
        generate(session, [self._prompt(question)], Sampling(self._limit), [0], on_advance)
        on_text(answer := decoder.answer(tokens))
        if not by_base:
            kept = decoder.text([token for token in tokens if token not in stops])
            self._turns += [question, Message.of("assistant", kept)]
            self._attached = []
        return answer

    def _prompt(self, question: Message) -> list[int]:
        room = self._run.context.model.context_length
        while True:
            ids = self._encoded(question)
            if room is None or len(ids) + (min(self._limit, room // 2) if self._turns else 1) <= room:
                return ids
            if not self._turns:
                raise InputError(f"That is {len(ids):,} tokens, and the model has room for {room:,}. Shorten it.")
            self._run.context.reporter.warn("The conversation has outgrown the model, so its first turn is forgotten.")
            self._turns = self._turns[2:]

    def _encoded(self, question: Message) -> list[int]:
        if self._renderer is None:
            return list(self._tokenizer.encode(question.text))
        try:
            messages = [*self._opening, *self._turns, question]
            text = self._renderer.render(self._dialect.as_dicts(messages), prompt=True)
        except RowError as error:
            raise InputError(f"Cannot ask that: {error}. If it is the system prompt, add --system ''.") from None
        try:
            text, images = self._images.expand(text, images_in(messages))
        except RowError as error:
            raise InputError(f"Cannot ask that: {error}.") from None
        encoded = self._vocabulary.encode(text)
        return as_prompt(encoded.ids, self._images.located(images, encoded))
