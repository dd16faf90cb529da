"""A tokenized sequence, as training sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Media(NamedTuple):
    """The placeholder tokens `start` to `stop` of a sequence, which stand for the content with this digest."""

    start: int
    stop: int
    digest: str


@dataclass(frozen=True, eq=False)
class TokenSequence:
    ids: NDArray[Any]
    # True for each token that the model is trained to predict. It is not shifted.
    loss_mask: NDArray[np.bool_]
    # Arrays with an entry for each labelled token, such as its weight. An objective reads them as `token_values`.
    values: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    media: tuple[Media, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labelled_tokens(self) -> int:
        """Count the labelled tokens. The first token never counts, since nothing predicts it."""
        return int(self.loss_mask[1:].sum())


# One row of the data: a document, the turns of a conversation that are trained apart, or the two sides of a pair.
Row = list[TokenSequence]
