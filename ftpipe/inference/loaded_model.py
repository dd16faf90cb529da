"""Cached inference: generates answers and log-probabilities, loading the model only for results not yet cached.

Results are written to the cache in groups of rows, called blocks, so an interruption loses at most one block. They are
looked up by the hash of each row, whichever block holds it.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import asdict, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ftpipe.data.sequences import Prompt, TokenSequence
from ftpipe.distributed.rpc import WorkerGroup
from ftpipe.images import check_device_takes
from ftpipe.inference.loader import ModelLoader, ModelSpec
from ftpipe.pipeline.cache_store import Entry, Store, Task, Work
from ftpipe.pipeline.digests import digest_of
from ftpipe.pipeline.errors import FtpipeError
from ftpipe.pipeline.progress import Progress, count
from ftpipe.training.backend import Backend, OomRetry, OutOfMemory
from ftpipe.training.evaluation import OnRows, sequence_log_probs, token_predictions
from ftpipe.training.generation_options import Advance, Completion, OnAdvance, Prompts, Sampling
from ftpipe.training.objective import Example
from ftpipe.training.objective_needs import Predictions
from ftpipe.training.schedule import TokenRows

# A named tuple of arrays, which all have the same length.
Result = TypeVar("Result", bound=NamedTuple)
# Computes a block. Its arguments are the rows' positions and, for a progress bar, the number of rows that are done.
Compute = Callable[[Sequence[int], int], Sequence[Result]]

VERSION = 2
# The last answers of each block leave slots empty, so a block holds several batches.
_BATCHES_IN_A_BLOCK = 4
# A block holds this share of the rows computed before it, so that a large data set makes few entries.
_GROWTH = 0.25
_OPEN_BLOCKS = 32


class BlockSize(NamedTuple):
    """The minimum and maximum number of rows whose results are written to the cache together."""

    smallest: int
    largest: int


_SCORED_ROWS, _PREDICTED_SEQUENCES = BlockSize(256, 1 << 16), BlockSize(128, 2048)


class CachedRows(Generic[Result]):
    """A list of per-row inference results, computed if missing and read lazily from the disk cache."""

    def __init__(
        self,
        store: Store,
        task: Task,
        digests: Sequence[str],
        result_type: type[Result],
        compute: Compute[Result],
        size: BlockSize,
    ) -> None:
        self._type, self._digests = result_type, digests
        # By a row's digest: its block's folder, and its range in that block's arrays.
        self._places: dict[str, tuple[Path, int, int]] = {}
        self._arrays = lru_cache(_OPEN_BLOCKS)(partial(_map_arrays, result_type._fields))
        # How many rows were not in the cache.
        self.computed = 0
        self._fetch(store, task, compute, size)

    def __getitem__(self, index: int) -> Result:
        folder, start, stop = self._places[self._digests[index]]
        return self._type._make(np.array(each[start:stop]) for each in self._arrays(folder))

    def _fetch(self, store: Store, task: Task, compute: Compute[Result], size: BlockSize) -> None:
        """Find the rows whose results are already cached, then compute and cache the rest."""
        index, wanted = ["blocks", task.key], set(self._digests)
        # With the lock, trials that run side by side compute each row once.
        with store.lock(digest_of(index)[:32], f"the same {task.kind} step"):
            blocks = []
            for block in (store.get(index) or {}).get("blocks", []):
                own = _block_task(task, block)
                if rows := store.recorded(own).get("rows"):
                    blocks.append(block)
                    if not wanted.isdisjoint(rows) and store.peek(own)[0] == "cached":
                        self._add(store.get_or_build(own, lambda _: {}))
            # A row that occurs twice is computed once.
            unique = {digest: at for at, digest in enumerate(self._digests) if digest not in self._places}
            missing, start = list(unique.values()), 0
            while start < len(missing):
                length = min(max(size.smallest, int(start * _GROWTH)), size.largest)
                positions = missing[start : start + length]
                block = digest_of([self._digests[at] for at in positions])
                build = partial(self._build, compute, positions, len(self._digests) - len(missing) + start)
                self._add(store.get_or_build(_block_task(task, block), build, says_why=False))
                blocks = list(dict.fromkeys([*blocks, block]))
                store.put(index, {"blocks": blocks})
                start += len(positions)

    def _build(self, compute: Compute[Result], positions: list[int], done: int, work: Work) -> dict[str, Any]:
        results = compute(positions, done)
        for name, arrays in zip(self._type._fields, zip(*results, strict=True), strict=True):
            # An empty list would turn integers into floats.
            np.save(work.folder / f"{name}.npy", np.concatenate([each for each in arrays if len(each)] or arrays))
        self.computed += len(positions)
        return {"rows": [self._digests[at] for at in positions], "lengths": [len(each[0]) for each in results]}

    def _add(self, block: Entry) -> None:
        ranges = pairwise([0, *accumulate(block.result["lengths"])])
        for digest, (start, stop) in zip(block.result["rows"], ranges, strict=True):
            self._places[digest] = block.folder, start, stop


def _block_task(task: Task, block: str) -> Task:
    return replace(task, inputs={**task.inputs, "rows": block})


def _map_arrays(names: Sequence[str], folder: Path) -> list[Any]:
    return [np.load(folder / f"{name}.npy", mmap_mode="r") for name in names]


class Sequences(Protocol):
    """A list of sequences, or a view that reads them one at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> TokenSequence: ...


class _RowLogProbs(NamedTuple):
    # The summed log-probability of each of a row's sequences.
    sums: NDArray[np.float32]


class AnswerProgress:
    """A progress bar for generation, which counts tokens too so that it moves during long answers."""

    def __init__(self, bar: Progress, answers_per_row: int = 1) -> None:
        self._bar, self._answers_per_row, self._tokens = bar, answers_per_row, 0
        # The rows of earlier calls to `generate`, where several calls share the bar.
        self.rows_before = 0

    def update(self, answers: int, new_tokens: int) -> None:
        self._tokens += new_tokens
        self._bar.update(self.rows_before + answers / self._answers_per_row, f"{count(self._tokens, 'token')} written")


class LoadedModel:
    """A lazily loaded model whose generated answers and log-probabilities are cached."""

    def __init__(self, spec: ModelSpec, workers: WorkerGroup | None = None) -> None:
        self.spec, self.loader = spec, ModelLoader(spec, workers)
        self.checkpoint: Path | None = None
        self.is_live = False
        # Called between batches and tokens. It may raise, to stop the computation.
        self.check: Callable[[], None] = lambda: None

    def at(self, checkpoint: Path | None) -> "LoadedModel":
        """Return a view of this model with a checkpoint's weights, or with the base weights if `checkpoint` is None."""
        view = copy(self)
        view.checkpoint, view.is_live = checkpoint, False
        return view

    def live(self, check: Callable[[], None]) -> "LoadedModel":
        """Return a view of this model that uses the weights currently in training, and caches nothing."""
        view = copy(self)
        view.check, view.is_live = check, True
        return view

    @property
    def backend(self) -> Backend:
        """Return the torch or MLX backend, loading this model's weights into it if needed."""
        return self.loader.backend if self.is_live else self.loader.backend_at(self.checkpoint)

    @property
    def oom_retry(self) -> OomRetry:
        """Load the model if needed, and return a batch runner that retries when out of memory."""
        if not self.is_live:
            self.loader.backend_at(self.checkpoint, needs_fast_paths=True)
        return self.loader.oom_retry()

    @property
    def answers_in_a_block(self) -> int:
        return _BATCHES_IN_A_BLOCK * self.spec.device.type.answers_at_once

    def close(self) -> None:
        """Unload the model's weights. They are reloaded on the next cache miss."""
        self.loader.close()

    def generate(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int] = (), progress: AnswerProgress | None = None
    ) -> list[Completion]:
        """Return an answer for each prompt, from the cache if it is there. Sampling needs a seed for each prompt."""
        if progress is None:
            with self.spec.reporter.progress("answering row", len(prompts)) as bar:
                return self.generate(prompts, sampling, seeds, AnswerProgress(bar))
        own_seeds = seeds or [0] * len(prompts)

        def compute(positions: Sequence[int], done: int) -> list[Completion]:
            def on_advance(advance: Advance) -> None:
                progress.update(done + advance.finished, len(advance.tokens))

            block = [prompts[at] for at in positions]
            return self.stream(block, sampling, [own_seeds[at] for at in positions], on_advance)

        if not prompts:
            return []
        if self.is_live:
            return compute(range(len(prompts)), 0)
        digests = [digest_of([each.identity, seed])[:24] for each, seed in zip(prompts, own_seeds, strict=True)]
        spec = {"limit": sampling.longest, "temperature": sampling.temperature}
        inputs = {"choices": digest_of(sampling.choices), "stops": self.spec.prompt_format.stop_token_ids}
        # With the first row in the key, unrelated lists of prompts share no index and do not wait for each other.
        task = self.task("generate", spec, {**inputs, "first row": digests[0]})
        size = BlockSize(self.answers_in_a_block, self.answers_in_a_block)
        found = CachedRows(self.spec.store, task, digests, Completion, compute, size)
        return [Completion._make(np.asarray(each).tolist() for each in found[at]) for at in range(len(prompts))]

    def stream(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[int], on_advance: OnAdvance = lambda _: None
    ) -> list[Completion]:
        """Generate without the cache, reporting each new token. When out of memory, retry with a smaller batch."""
        spec, loader, has_spans = self.spec, self.loader, any(each.spans for each in prompts)
        check_device_takes(spec.device, spec.settings, spec.engine, has_images=has_spans)
        backend, longest = self.backend, max(map(len, prompts))

        def report(advance: Advance) -> None:
            on_advance(advance)
            self.check()

        while True:
            try:
                reason = backend.check_generation(longest + sampling.longest, has_spans)
                if reason and reason not in loader.printed_reasons:
                    loader.printed_reasons.add(reason)
                    spec.reporter.info(f"  This model answers in plain batches, which is slower: {reason}.")
                with self._unchanged():
                    return backend.generate(prompts, replace(sampling, at_once=loader.answers_at_once), seeds, report)
            except OutOfMemory:
                if min(loader.answers_at_once, len(prompts)) == 1:
                    raise FtpipeError(
                        f"Out of memory while answering a prompt of {longest:,} tokens. "
                        "Shorten it, allow fewer new tokens, or use a larger device."
                    ) from None
                loader.answers_at_once = min(loader.answers_at_once, len(prompts)) // 2
                spec.reporter.warn(f"Out of memory; going on with {count(loader.answers_at_once, 'answer')} at a time.")

    def log_probs(self, sequences: Sequences, top_k: int = 0, temperature: float = 1.0) -> CachedRows[Predictions]:
        """Return the log-probability of each target token, and of the `top_k` likeliest tokens at its position.

        Results are cached per sequence by its tokens, so they are reused across runs, data sets and row orders.
        """
        label = "asking the teacher about row" if self.spec.is_teacher else "scoring row"

        def compute(positions: Sequence[int], done: int) -> list[Predictions]:
            retry, own = self.oom_retry, [sequences[at] for at in positions]
            with self.progress(label, len(sequences), done) as on_rows:
                return token_predictions(retry, own, temperature, on_rows, top_k=top_k)

        digests = [_digest([sequences[at]]) for at in range(len(sequences))]
        task = self.task("teacher", {"top k": top_k, "temperature": temperature}, {})
        return CachedRows(self.spec.store, task, digests, Predictions, compute, _PREDICTED_SEQUENCES)

    def label_log_probs(self, prompts: Prompts, labels: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """Return a (prompts, labels) array of each tokenized label's log-probability, not normalized over the labels.

        A prompt is computed once for all its labels. To find only the likeliest, `generate` with `choices` is quicker.
        """
        answered = [_answered(prompt, label) for prompt in prompts for label in labels]
        found = self.log_probs(answered)
        sums = [found[at].log_probs.sum() for at in range(len(answered))]
        return np.array(sums, np.float32).reshape(len(prompts), len(labels))

    def sequence_log_probs(self, rows: TokenRows) -> tuple[NDArray[np.float32], int]:
        """Return a (rows, sequences) array of summed log-probabilities, and the number of cache misses."""

        def compute(positions: Sequence[int], done: int) -> list[_RowLogProbs]:
            retry, examples = self.oom_retry, [Example(rows.row(at)) for at in positions]
            with self.progress("scoring row", len(rows), done) as on_rows:
                lines = sequence_log_probs(retry, examples, on_rows)
            return [_RowLogProbs(np.array(line, np.float32)) for line in lines]

        digests = [_digest(rows.row(at)) for at in range(len(rows))]
        task = self.task("score", {}, {"first row": digests[0]})
        found = CachedRows(self.spec.store, task, digests, _RowLogProbs, compute, _SCORED_ROWS)
        lines = [found[at].sums for at in range(len(rows))]
        table = np.zeros((len(lines), max(map(len, lines))), np.float32)
        for row, line in zip(table, lines, strict=True):
            row[: len(line)] = line
        return table, found.computed

    def task(self, kind: str, spec: dict[str, Any], inputs: dict[str, Any]) -> Task:
        """Build the cache key for an inference result, from the weights, device, precision and the given inputs."""
        # The base model's keys leave out the method's settings, so that every run on that base shares its results.
        assert not self.is_live, "weights in training have no digest"
        model, device = self.spec, self.spec.device
        quantization = model.method.quantization(model.files.config, device)
        own = {
            "device.kind": device.kind,
            "device.precision": device.precision,
            "data.max_pixels": model.max_pixels,
            "quantization": asdict(quantization) if quantization else None,
        }
        if device.precision != "fp32":
            own["held in fp32"] = model.holds_base_in_fp32
        if self.checkpoint:
            own |= model.method_key
        with self._unchanged():
            weights = [model.files.weights_digest, self.loader.weights_digest(self.checkpoint)]
            images = {"the image processor": processor.digest} if (processor := model.processor) else {}
        # Chat tokens beyond the vocabulary add rows to the embeddings.
        identity = {"weights": weights, "chat tokens": model.prompt_format.chat_token_ids}
        return Task(kind, VERSION, own | spec, inputs | identity | images)

    @contextmanager
    def progress(self, label: str, total: int, done: int = 0) -> Iterator[OnRows]:
        """Score rows under a progress bar that starts at `done`. Yield a callback for the total finished since."""
        with self.spec.reporter.progress(label, total, done) as bar, self._unchanged():

            def on_rows(further: float) -> None:
                bar.update(done + further)
                self.check()

            yield on_rows

    def _unchanged(self) -> AbstractContextManager[None]:
        """Raise after the `with` block, before its result can be cached, if one of the model's files has changed."""
        # Loaded weights can still be mapped from their files, and the processor is read with the first image.
        return nullcontext() if self.is_live else self.spec.files.watch.reading()


def _answered(prompt: Prompt, answer: Sequence[int]) -> TokenSequence:
    ids = np.array([*prompt.ids, *answer])
    return TokenSequence(ids, np.arange(len(ids)) >= len(prompt), spans=prompt.spans)


def _digest(sequences: Iterable[TokenSequence]) -> str:
    """Hash a row's tokens, loss masks and images."""
    digest = hashlib.blake2b(digest_size=12)
    for each in sequences:
        spans = [(span.start, span.digest) for span in each.spans]
        digest.update(repr((len(each), spans)).encode() + each.ids.tobytes() + each.loss_mask.tobytes())
    return digest.hexdigest()
