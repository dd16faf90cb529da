"""Talk to a run's model. Each line is a turn, /image FILE adds a picture, and /new starts over. Answers are greedy."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ftpipe.cli.arguments import new_tokens, run_parser
from ftpipe.data.messages import Conversation, ImagePart, Message
from ftpipe.data.rows.records import RowError
from ftpipe.data.sequences import Prompt
from ftpipe.open_model import OpenRun, open_run
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import Reporter
from ftpipe.reports.console import printable
from ftpipe.training.generation_options import Advance, Sampling

_READS = ("data.max_pixels", "data.fetch_images")


class Chat:
    """A conversation with a fine-tuned model, using the prompt format that it was trained with."""

    def __init__(self, run: OpenRun, system: str | None, limit: int, stack: ExitStack, *, with_base: bool) -> None:
        self._run, self._limit, self._room = run, limit, run.context.model.context_length
        # The system prompt is sent as a message, so that --system can replace or remove the run's.
        self._format = replace(run.prompt_format, system=None)
        self._attached: list[ImagePart] = []
        self._opening: list[Message] = [Message.of("system", system)] if system else []
        self._turns: list[Message] = []
        self._tuned = stack.enter_context(run.loaded())
        self._base = self._tuned.at(None)
        if with_base and run.context.config.method.has_adapter:
            # Swapping adapters spares a second copy of the model.
            untrained = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._base.backend.save(untrained)
            self._base = self._tuned.at(untrained)
        elif with_base:
            self._base = stack.enter_context(run.loaded()).at(None)
        # Load now, so that the first answer comes at once.
        _ = self._tuned.backend

    def clear(self) -> None:
        self._turns, self._attached = [], []

    def attach(self, image: str) -> None:
        """Attach an image to the next question."""
        if not self._format.is_chat:
            raise InputError("This run trained on raw text, which the model only continues, so it takes no image.")
        try:
            self._encoded(Message.of("user", *self._attached, ImagePart(image)))
        except RowError as error:
            raise InputError(f"Cannot ask that: {error}.") from None
        self._attached.append(ImagePart(image))

    def answer(self, said: str, on_text: Callable[[str], None], *, by_base: bool = False) -> str:
        """Stream an answer to `on_text`. With `by_base`, the base model answers and the history is unchanged."""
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
        """Encode the conversation, dropping its oldest turns until the answer has room."""
        room = self._room
        while True:
            try:
                prompt = self._encoded(question)
            except RowError as error:
                raise InputError(f"Cannot ask that: {error}. If it is the system prompt, add --system ''.") from None
            if room is None or len(prompt) + (min(self._limit, room // 2) if self._turns else 1) <= room:
                return prompt
            if not self._turns:
                raise InputError(f"That is too long: the model has room for {room:,} tokens. Shorten it.")
            self._run.context.reporter.warn("The conversation has outgrown the model, so its first turn is forgotten.")
            self._turns = self._turns[2:]

    def _encoded(self, question: Message) -> Prompt:
        # A model of raw text continues each line alone.
        turns = [*self._opening, *self._turns, question] if self._format.is_chat else [question]
        row = Conversation(turns, [False] * len(turns))
        return self._format.encode(row, continues=bool(self._turns or self._attached), room=self._room)


def main(arguments: list[str]) -> int:
    parser = run_parser("chat", __doc__, "device=mlx")
    parser.add_argument("--compare", action="store_true", help="show the base model's answer too")
    parser.add_argument("--system", metavar="TEXT", help="in place of the run's system prompt; '' for none")
    parser.add_argument("--max-new-tokens", type=new_tokens, default=512, metavar="N", help="the longest answer (512)")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture for the first question")
    options = parser.parse_intermixed_args(arguments)
    with open_run(options.run, options.overrides, _READS) as run, ExitStack() as stack:
        reporter = run.context.reporter
        if options.system and not run.prompt_format.is_chat:
            raise InputError("--system has no effect: this run trained on raw text, which the model only continues.")
        system = run.prompt_format.system if options.system is None else options.system
        chat = Chat(run, system, options.max_new_tokens, stack, with_base=options.compare)
        for image in options.image:
            chat.attach(image)
        if system:
            reporter.info(f"System prompt: {system}")
        if sys.stdin.isatty():
            images = "/image FILE adds a picture, " if run.context.data.processor else ""
            reporter.info(f"{images}/new starts over, and Ctrl-D ends.")
        for said in _turns():
            if said == "/new":
                chat.clear()
            elif said.startswith("/image "):
                _attach(chat, said.removeprefix("/image "), reporter)
            elif options.compare and sys.stdout.isatty():
                _side_by_side(chat, said)
            elif options.compare:
                _print_answer(chat, said, "base:  ", by_base=True)
                _print_answer(chat, said, "tuned: ")
            else:
                _print_answer(chat, said, "")
    return 0


def _attach(chat: Chat, typed: str, reporter: Reporter) -> None:
    try:
        # A terminal puts quotes around a file that is dropped on it.
        chat.attach(os.path.expanduser(typed.strip().strip("'\"")))  # noqa: PTH111
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        reporter.warn(str(error))


def _turns() -> Iterator[str]:
    """Yield the lines of standard input that are not blank."""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401
    while True:
        try:
            said = input("\n> " if sys.stdin.isatty() and sys.stdout.isatty() else "")
            said.encode()
        except EOFError:
            return
        except UnicodeError:
            raise InputError("The input is not UTF-8. Convert it first.") from None
        if said.strip():
            yield said.strip()


def _print_answer(chat: Chat, said: str, label: str, *, by_base: bool = False) -> None:
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        new, shown = text[shown:], len(text)
        print(printable(new) if sys.stdout.isatty() else new, end="", flush=True)

    print(label, end="")
    chat.answer(said, show, by_base=by_base)
    print(flush=True)


def _side_by_side(chat: Chat, said: str) -> None:
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    answers = {"base": "", "tuned": ""}

    def render() -> Table:
        table = Table(expand=True)
        for name in answers:
            table.add_column(name, ratio=1, overflow="fold")
        table.add_row(*(Text(printable(answer)) for answer in answers.values()))
        return table

    with Live(get_renderable=render, refresh_per_second=10):
        for name in answers:
            chat.answer(said, partial(answers.__setitem__, name), by_base=name == "base")
