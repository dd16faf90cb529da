"""A scorer or reward that the user wrote as a Python function. It is called as TRL calls a reward function."""

import asyncio
import inspect
import math
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

from ftpipe.data.messages import MessageDict
from ftpipe.data.rows.records import normalise_name
from ftpipe.pipeline.atomic_files import user_path
from ftpipe.pipeline.errors import InputError, did_you_mean, first_line
from ftpipe.scorers.base import Answered, Scorer, Scores
from ftpipe.scorers.code_digests import callable_digest
from ftpipe.scorers.user_modules import UserFile


def names_a_function(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r".+\.py:\w+", value, re.DOTALL))


@dataclass(frozen=True)
class FunctionScorer(Scorer):
    function: Callable[..., Any]
    name: str
    # The hash of the function's file, or of its code and values if it was passed in from Python.
    digest: str
    # What error messages call the function: "scorer" or "reward".
    role: str = "scorer"
    # None for a function that was passed in from Python.
    file: UserFile | None = field(default=None, compare=False)

    needs_reference = False

    @classmethod
    def load(cls, named: str, role: str = "scorer", files: dict[Path, UserFile] | None = None) -> "FunctionScorer":
        """Load the function that `FILE.py:NAME` names. That runs the file, unless it is among `files` already."""
        place, _, name = named.rpartition(":")
        path, files = user_path(place).absolute(), {} if files is None else files
        try:
            file = files[path] = files.get(path) or UserFile(path)
        except OSError as error:
            raise InputError(
                f"Cannot read the {role}'s file {place} (looked from {Path.cwd()}): {error.strerror}."
            ) from None
        with _explained(f"The {role}'s file {place}", str(path)):
            functions = {key: each for key, each in vars(file.module()).items() if callable(each)}
        if name not in functions:
            raise InputError(f"{place} has no function {name}.{did_you_mean(name, functions)}")
        return cls(functions[name], f"{path.name}:{name}", file.digest, role, file)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "FunctionScorer":
        return cls(function, getattr(function, "__name__", type(function).__name__), callable_digest(function))

    def __str__(self) -> str:
        return self.name

    @property
    def identity(self) -> str:
        return f"{self.name.rpartition(':')[2]} {self.digest[:16]}"

    @property
    def imports(self) -> dict[str, str]:
        return self.file.imports if self.file else {}

    def scores(self, answers: Sequence[Answered]) -> Scores:
        arguments = self._arguments(answers)
        file = getattr(self._code, "co_filename", "")
        with _explained(f"The {self.role} {self}", file), self.file.importable() if self.file else nullcontext():
            returned = self.function(**arguments)
            if inspect.iscoroutine(returned):
                returned = asyncio.run_coroutine_threadsafe(returned, _event_loop(os.getpid())).result()
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            got = f"{len(values):,} values" if isinstance(values, list | tuple) else type(values).__name__
            raise InputError(
                f"The {self.role} {self} returned {got} for {len(answers):,} completions{self._place}. "
                "Return a list with a number or None for each."
            )
        return list(map(self._number, values))

    @property
    def _code(self) -> Any:
        """Return the code object of the user's function, unwrapping any decorator, partial or callable object."""
        function = inspect.unwrap(getattr(self.function, "func", self.function))
        return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)

    @property
    def _place(self) -> str:
        return f" ({self._code.co_filename}, line {self._code.co_firstlineno})" if self._code else ""

    def _arguments(self, answers: Sequence[Answered]) -> dict[str, Any]:
        names = dict.fromkeys(name for each in answers for name in each.question.columns)
        given: dict[str, Any] = {name: [each.question.columns.get(name) for each in answers] for name in names}
        given |= {
            "prompts": [each.question.given for each in answers],
            "completions": list(map(_completion, answers)),
            "completion_ids": [list(each.tokens) for each in answers],
        }
        parameters = inspect.signature(self.function).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        if "reference" not in given and any(each.name == "reference" for each in named):
            # A conversation's last answer has no column of its own.
            given["reference"] = [each.question.reference.text or None for each in answers]
        for each in named:
            if normalise_name(each.name) not in given and each.default is each.empty:
                raise InputError(
                    f"The {self.role} {self} takes {each.name}, which is no column of the data."
                    f"{did_you_mean(each.name, given)} It can take: {', '.join(given)}."
                )
        own = {each.name: given.pop(key) for each in named if (key := normalise_name(each.name)) in given}
        # A copy, since the rows are scored again after training.
        return deepcopy(own | given if any(each.kind is each.VAR_KEYWORD for each in parameters) else own)

    def _number(self, value: Any) -> float | None:
        if value is None:
            return None
        if not hasattr(value, "__float__") or math.isinf(value):
            raise InputError(
                f"The {self.role} {self} returned {value!r:.60}{self._place}. Return a finite number or None for each."
            )
        return None if math.isnan(value) else float(value)


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """Return a process's loop for all async functions, since a client or a semaphore belongs to its first loop."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        # A function that calls sys.exit stops the loop, before its caller has heard of that.
        while True:
            with suppress(SystemExit):
                loop.run_forever()

    # In a thread of its own, since a notebook's thread already runs one.
    Thread(target=run, name="async rewards", daemon=True).start()
    return loop


def _completion(answer: Answered) -> str | list[MessageDict]:
    """Return the reply as TRL passes it: a string for a text prompt, or a list of messages for a conversation."""
    if isinstance(answer.question.given, str):
        return answer.reply.text
    calls = [{"type": "function", "function": call} for call in answer.reply.calls]
    return [{"role": "assistant", "content": answer.reply.text, **({"tool_calls": calls} if calls else {})}]


@contextmanager
def _explained(what: str, file: str) -> Iterator[None]:
    """Turn an exception in the user's code into an InputError that names the line in their file."""
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == file]
        place = f" in {file}, line {lines[-1]}" if lines else ""
        raise InputError(f"{what} failed{place}, with {type(error).__name__}: {first_line(error)}") from error
