"""Asking a loaded model for answers: within its memory, with progress, and cached in blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftpipe.backends.support import check_images_supported
from ftpipe.inference.session import Session
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.files import read_json, write_json
from ftpipe.pipeline.reporting import Progress, count
from ftpipe.pipeline.store import Work
from ftpipe.training.backend import OutOfMemory
from ftpipe.training.sampling import Advance, Completion, OnAdvance, Prompts, Sampling

_FILE = "completions.json"
# An interruption loses one block, and the last answers of each block leave slots empty.
_BATCHES_IN_A_BLOCK = 4


def generate(
    session: Session, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance
) -> list[Completion]:
    """Answer with the weights that the model holds now."""
    context, has_images = session.context, any(each.spans for each in prompts)
    if has_images:
        check_images_supported(context.device, context.config.device, context.config.engine)
    backend, reporter, longest = session.backend, session.context.reporter, max(map(len, prompts))
    while True:
        try:
            if (reason := backend.check_generation(longest + sampling.longest, has_images)) not in session.told:
                session.told.add(reason)
                reporter.info(f"  This model answers in plain batches, which is slower: {reason}.")
            return backend.generate(prompts, replace(sampling, at_once=session.answers_at_once), seeds, on_advance)
        except OutOfMemory:
            if min(session.answers_at_once, len(prompts)) == 1:
                raise FtpipeError(
                    f"Out of memory while answering a prompt of {longest:,} tokens. "
                    "Shorten it, allow fewer new tokens, or use a larger device."
                ) from None
            session.answers_at_once = min(session.answers_at_once, len(prompts)) // 2
            reporter.warn(f"Out of memory; going on with {count(session.answers_at_once, 'answer')} at a time.")


def block_size(session: Session) -> int:
    return _BATCHES_IN_A_BLOCK * session.context.device.type.answers_at_once


def cached_block(
    session: Session,
    checkpoint: Path | None,
    prompts: Prompts,
    sampling: Sampling,
    seeds: Sequence[int],
    on_advance: OnAdvance,
) -> list[Completion]:
    """Return a checkpoint's answers, or the base's. The model is loaded only if they are not in the cache."""

    def build(work: Work) -> dict[str, Any]:
        session.backend_at(checkpoint)
        write_json(work.folder / _FILE, {"all": generate(session, prompts, sampling, seeds, on_advance)}, indent=None)
        return {}

    if not prompts:
        return []
    spec = {"limit": sampling.longest, "temperature": sampling.temperature}
    inputs = {
        "prompts": digest_of([[each.identity for each in prompts], seeds]),
        "choices": digest_of(sampling.choices),
    }
    task = session.task("generate", checkpoint, spec, inputs)
    entry = session.context.store.get_or_build(task, build, says_why=False)
    return [Completion(*each) for each in (read_json(entry.folder / _FILE) or {})["all"]]


def greedy_answers(session: Session, checkpoint: Path | None, prompts: Prompts, sampling: Sampling) -> list[Completion]:
    answers: list[Completion] = []
    with session.context.reporter.progress("answering row", len(prompts)) as bar:
        watch = Watching(bar)
        while block := prompts[len(answers) :][: block_size(session)]:
            answers += cached_block(session, checkpoint, block, sampling, [0] * len(block), watch.after(len(answers)))
    return answers


class Watching:
    """Shows the tokens too, since long answers all end late."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._tokens = bar, 0

    def after(self, done: float, each: float = 1.0) -> Callable[[Advance], None]:
        """Return the callback for a block that begins at `done`, and in which an answer counts for `each`."""

        def show(advance: Advance) -> None:
            self._tokens += len(advance.tokens)
            self._bar.update(done + advance.finished * each, f"{count(self._tokens, 'token')} written")

        self._bar.update(done)
        return show
