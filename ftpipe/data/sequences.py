"""Token sequences that may contain images: a `Prompt` to generate from, and a `TokenSequence` to train on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Raw text has no prompt, so up to this many of its first tokens serve as one.
_OPENING_TOKENS = 32


@dataclass(frozen=True)
class ImageSpan:
    """One image in a token sequence: the positions `start:stop` of its tokens, and where to load it from."""

    start: int
    stop: int
    # The digest of the image file's content.
    digest: str
    # The image's file, or its content.
    source: Path | bytes | None = field(default=None, compare=False, repr=False)

    def moved(self, by: int) -> "ImageSpan":
        return replace(self, start=self.start + by, stop=self.stop + by)

    def to_json(self) -> list[Any]:
        return [self.start, self.stop, self.digest]


Spans = tuple[ImageSpan, ...]


def spans_from_json(saved: Iterable[Sequence[Any]], folder: Path | None) -> Spans:
    """Rebuild saved image spans. `folder` holds the images, each in a file named after its digest."""
    return tuple(ImageSpan(start, stop, digest, folder and folder / Path(digest).name) for start, stop, digest in saved)


def spans_within(spans: Spans, start: int, stop: int) -> Spans:
    """Return the image spans that lie wholly in the tokens `start:stop`, with positions counted from `start`."""
    return tuple(span.moved(-start) for span in spans if start <= span.start and span.stop <= stop)


@dataclass(frozen=True)
class Prompt:
    """The token ids and images that a model generates from."""

    ids: tuple[int, ...]
    spans: Spans = ()

    @classmethod
    def of(cls, ids: ArrayLike, spans: Spans = ()) -> "Prompt":
        return cls(tuple(np.asarray(ids).tolist()), spans)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Prompt":
        start, stop, _ = part.indices(len(self))
        return Prompt(self.ids[start:stop], spans_within(self.spans, start, stop))

    @property
    def identity(self) -> list[tuple[tuple[int, ...], str]]:
        """Return the token ids and the images' digests as one value, for cache keys and for sorting prompts."""
        starts = [span.start for span in self.spans]
        runs = [self.ids[start:stop] for start, stop in zip([0, *starts], [*starts, len(self)], strict=True)]
        return list(zip(runs, [*(span.digest for span in self.spans), ""], strict=True))


def common_prefix(prompts: Sequence[Prompt]) -> Prompt:
    """Return the prompts' longest common prefix that does not end inside an image or cover a whole prompt."""
    length = len(commonprefix([prompt.ids[:-1] for prompt in prompts]))  # noqa: RUF071
    shared = set(prompts[0].spans).intersection(*(prompt.spans for prompt in prompts))
    limits = [span.start for prompt in prompts for span in prompt.spans if span not in shared or span.stop > length]
    return prompts[0][: min([length, *limits])]


@dataclass(frozen=True, eq=False)
class TokenSequence:
    ids: NDArray[Any]
    # True for each token that the model is trained to predict. It is not shifted.
    loss_mask: NDArray[np.bool_]
    # Arrays with an entry for each labelled token, such as its weight. An objective reads them as `token_values`.
    values: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    spans: Spans = ()
    # Of a rated row, `is_good`. Of a prompt: `prompt` as the row has it, `columns`, and the `reference`'s tokens.
    details: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labelled_tokens(self) -> int:
        """Count the tokens in the loss. The first token never counts, since nothing predicts it."""
        return int(self.loss_mask[1:].sum())

    @property
    def prompt_length(self) -> int:
        """Count the tokens before the first one that is in the loss."""
        return int(self.loss_mask.argmax()) if self.loss_mask.any() else len(self.ids)

    def as_prompt(self) -> Prompt:
        return Prompt.of(self.ids, self.spans)

    def split_last_answer(self) -> tuple[Prompt, list[int]]:
        """Split the sequence into a prompt and an answer, which is the last run of tokens in the loss."""
        end = int(np.flatnonzero(self.loss_mask)[-1]) + 1
        unlabelled = np.flatnonzero(~self.loss_mask[:end])
        # Raw text is in the loss throughout, so its first few tokens serve as the prompt.
        start = int(unlabelled[-1]) + 1 if len(unlabelled) else max(min(len(self) // 2, _OPENING_TOKENS), 1)
        return self.as_prompt()[:start], self.ids[start:end].tolist()

    def abridged(self) -> "TokenSequence":
        """Return the sequence for display, with each image shortened to its first token."""
        is_kept = np.ones(len(self), np.bool_)
        for span in self.spans:
            is_kept[span.start + 1 : span.stop] = False
        return TokenSequence(self.ids[is_kept], self.loss_mask[is_kept])

    def between(self, before: ArrayLike, after: ArrayLike) -> "TokenSequence":
        """Return `before` + this sequence + `after`, with the loss only on `after[1:]`."""
        ids, spans = np.concatenate([before, self.ids, after]), (span.moved(np.size(before)) for span in self.spans)
        return TokenSequence(ids, np.arange(len(ids)) > len(ids) - np.size(after), spans=tuple(spans))

    def answered(self, answer: ArrayLike) -> "TokenSequence":
        """Return this sequence's prompt followed by the tokens of `answer`, with the loss on `answer` only."""
        ids = np.concatenate([self.ids[: self.prompt_length], np.asarray(answer, self.ids.dtype)])
        spans = spans_within(self.spans, 0, self.prompt_length)
        return TokenSequence(ids, np.arange(len(ids)) >= self.prompt_length, spans=spans)


# One row of the data: a document, the turns of a conversation that are trained apart, or the two sides of a pair.
Row = list[TokenSequence]
