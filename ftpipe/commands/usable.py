"""A model to answer with: a run's, or a plain one."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ftpipe.backends.support import check_images_supported
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.driver import worker_group
from ftpipe.inference.session import Session
from ftpipe.runs.context import Context


@dataclass(frozen=True)
class Usable:
    name: str
    context: Context
    tokens: PromptFormat
    # None for a plain model.
    checkpoint: Path | None

    @contextmanager
    def session(self, longest: int = 0, *, only_generates: bool = False, has_images: bool = False) -> Iterator[Session]:
        tokens = replace(self.tokens, longest=max(self.tokens.longest, longest))
        # Prompts show by themselves whether they have any.
        tokens = replace(tokens, has_images=has_images or (tokens.has_images and not only_generates))
        if tokens.has_images:
            check_images_supported(self.context.device, self.context.config.device, self.context.config.engine)
        with (
            worker_group(self.context, None) as workers,
            closing(Session(self.context, tokens, workers, trains=False, only_generates=only_generates)) as session,
        ):
            yield session
