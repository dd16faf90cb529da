"""A model to answer with: a run's, or a plain one."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftpipe.distributed.setup import worker_group
from ftpipe.inference.session import Session
from ftpipe.runs.context import Context
from ftpipe.training.token_info import TokenInfo


@dataclass(frozen=True)
class Usable:
    name: str
    context: Context
    tokens: TokenInfo
    # None for a plain model.
    checkpoint: Path | None
    # The settings with which a run read and prompted its own rows.
    row_format: dict[str, Any]

    @contextmanager
    def session(self, longest: int = 0, *, only_generates: bool = False) -> Iterator[Session]:
        tokens = replace(self.tokens, longest=max(self.tokens.longest, longest))
        with (
            worker_group(self.context, None) as workers,
            closing(Session(self.context, tokens, workers, trains=False, only_generates=only_generates)) as session,
        ):
            yield session
