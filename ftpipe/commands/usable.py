"""A model to answer with: a run's, or a plain one."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ftpipe.backends.support import check_images_supported
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.distributed.driver import worker_group
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.inference.loader import ModelSpec
from ftpipe.methods.settings import FROZEN
from ftpipe.runs.context import Context


@dataclass(frozen=True)
class Usable:
    name: str
    context: Context
    tokens: PromptFormat
    # None for a plain model.
    checkpoint: Path | None

    @contextmanager
    def loaded(self, longest: int = 0, *, has_images: bool = False) -> Iterator[LoadedModel]:
        """Yield the model. `has_images` is for rows that are scored, since prompts show by themselves."""
        tokens = replace(self.tokens, longest=max(self.tokens.longest, longest), has_images=has_images)
        if has_images:
            check_images_supported(self.context.device, self.context.config.device, self.context.config.engine)
        spec = ModelSpec.of_run(self.context, tokens)
        if not self.checkpoint and not spec.method.build().quantizes_base:
            spec = replace(spec, method=FROZEN)
        with worker_group(self.context, None) as workers, closing(LoadedModel(spec, workers)) as model:
            yield model.at(self.checkpoint)
