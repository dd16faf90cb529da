"""The argument parsers and types that the subcommands share."""

import argparse
import re
from typing import NoReturn

from ftpipe.config.other_trainer_names import advice, equivalent_of
from ftpipe.pipeline.errors import InputError
from ftpipe.training.generation_options import MOST_NEW_TOKENS


class Parser(argparse.ArgumentParser):
    """A parser that raises InputError where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        flags = re.findall(r"(?<= )--[\w-]+", message) if message.startswith("unrecognized") else []
        hints = "".join(f"\n  {flag}: {advice(found)}" for flag in flags if (found := equivalent_of(flag)))
        # An error that begins so is about the value of a flag that exists.
        spelling = "" if message.startswith("argument ") else " Settings are written key=value, without dashes."
        raise InputError(f"{message}.{spelling} See {self.prog} --help.{hints}")


def subcommand_parser(name: str, description: str | None) -> Parser:
    return Parser(f"ftpipe {name}", description=description, allow_abbrev=False)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def new_tokens(text: str) -> int:
    if positive(text) > MOST_NEW_TOKENS:
        raise argparse.ArgumentTypeError(f"{text} is over the limit of {MOST_NEW_TOKENS:,}")
    return int(text)


def byte_count(text: str) -> int:
    """Parse a size such as 500MB or 24GiB."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b)|(0)", text.lower())):
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 500MB or 24GB")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1] or 0) * (1024 if match[3] else 1000) ** power)


def run_parser(name: str, description: str | None, examples: str) -> Parser:
    """Return a parser for a subcommand that takes a run folder and overrides. `examples` appears in its help."""
    parser = subcommand_parser(name, description)
    parser.add_argument("run", metavar="RUN", help="a run folder; RUN@STEP names one of its kept checkpoints")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=f"such as {examples}")
    return parser
