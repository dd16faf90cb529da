"""A tokenized sequence, as training sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ftpipe.data.images.media import Media


@dataclass(frozen=True, eq=False)
class TokenSequence:
    ids: NDArray[Any]
    # True for each token that the model is trained to predict. It is not shifted.
    loss_mask: NDArray[np.bool_]
    # Arrays with an entry for each labelled token, such as its weight. An objective reads them as `token_values`.
    values: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    media: tuple[Media, ...] = ()
    # Of a rated row, `is_good`. Of a prompt: `prompt` as the row has it, `columns`, and the `reference`'s tokens.
    details: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labelled_tokens(self) -> int:
        """Count the labelled tokens. The first token never counts, since nothing predicts it."""
        return int(self.loss_mask[1:].sum())

    @property
    def prompt_length(self) -> int:
        """Count the tokens before the first labelled one."""
        return int(self.loss_mask.argmax()) if self.loss_mask.any() else len(self.ids)

    def abridged(self) -> "TokenSequence":
        """Return it with one token for each image, to be shown."""
        is_kept = np.ones(len(self), np.bool_)
        for each in self.media:
            is_kept[each.start + 1 : each.stop] = False
        return TokenSequence(self.ids[is_kept], self.loss_mask[is_kept])

    def answered(self, answer: ArrayLike) -> "TokenSequence":
        """Return the prompt, followed by these tokens as its labelled answer."""
        ids = np.concatenate([self.ids[: self.prompt_length], np.asarray(answer, self.ids.dtype)])
        media = tuple(each for each in self.media if each.stop <= self.prompt_length)
        return TokenSequence(ids, np.arange(len(ids)) >= self.prompt_length, media=media)


# One row of the data: a document, the turns of a conversation that are trained apart, or the two sides of a pair.
Row = list[TokenSequence]
