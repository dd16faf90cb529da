"""Talk to a run's model. Each line is a turn, /image FILE adds a picture, and /new starts over. Answers are greedy."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial

from ftpipe.cli.arguments import positive, run_parser
from ftpipe.commands.chat import Conversation
from ftpipe.open_model import open_run
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.reporting import Reporter
from ftpipe.reports.console import printable


def main(arguments: list[str]) -> int:
    parser = run_parser("chat", __doc__, "device=mlx")
    parser.add_argument("--compare", action="store_true", help="show the base model's answer too")
    parser.add_argument("--system", metavar="TEXT", help="in place of the run's system prompt; '' for none")
    parser.add_argument("--max-new-tokens", type=positive, default=512, metavar="N", help="the longest answer (512)")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture for the first question")
    options = parser.parse_intermixed_args(arguments)
    with (
        open_run(options.run, options.overrides, ["data.max_pixels", "data.fetch_images"]) as run,
        ExitStack() as stack,
    ):
        if options.system and not run.prompt_format.is_chat:
            raise InputError("--system has no effect: this run trained on raw text, which the model only continues.")
        system = run.prompt_format.system if options.system is None else options.system
        conversation = Conversation(run, system, options.max_new_tokens, stack, with_base=options.compare)
        for image in options.image:
            conversation.attach(image)
        if system:
            run.context.reporter.info(f"System prompt: {system}")
        if sys.stdin.isatty():
            images = "/image FILE adds a picture, " * bool(run.context.processor)
            run.context.reporter.info(f"{images}/new starts over, and Ctrl-D ends.")
        for said in _turns():
            if said == "/new":
                conversation.forget()
            elif said.startswith("/image "):
                _attach(conversation, said.removeprefix("/image "), run.context.reporter)
            elif options.compare and sys.stdout.isatty():
                _side_by_side(conversation, said)
            else:
                for by_base in [True, False] if options.compare else [False]:
                    print(("base:  " if by_base else "tuned: ") * options.compare, end="")
                    conversation.answer(said, _Stream().show, by_base=by_base)
                    print(flush=True)
    return 0


def _attach(conversation: Conversation, typed: str, reporter: Reporter) -> None:
    try:
        # A terminal puts quotes around a file that is dropped on it.
        conversation.attach(os.path.expanduser(typed.strip().strip("'\"")))  # noqa: PTH111
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        reporter.warn(str(error))


def _turns() -> Iterator[str]:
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


class _Stream:
    def __init__(self) -> None:
        self._shown = 0

    def show(self, so_far: str) -> None:
        new, self._shown = so_far[self._shown :], len(so_far)
        print(printable(new) if sys.stdout.isatty() else new, end="", flush=True)


def _side_by_side(conversation: Conversation, said: str) -> None:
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
            conversation.answer(said, partial(answers.__setitem__, name), by_base=name == "base")
