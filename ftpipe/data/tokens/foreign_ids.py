"""Recognizing pre-tokenized rows that another tokenizer made.

A tokenizer gives its own ids back when they are decoded and encoded again. Another's ids decode to pieces of words that
it would have split differently.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from ftpipe.data.rows.records import RowError, parse_record
from ftpipe.data.rows.row_types import Pretokenized
from ftpipe.data.sources.data_paths import Feed
from ftpipe.data.tokens.encoder import Encoder

_ROWS, _TOKENS_IN_A_ROW, _FEWEST_TOKENS = 64, 512, 200
# Of English text's ids from five public tokenizers, 4% to 44% change in another byte-level BPE, and none in their own.
_MOST_CHANGED = 0.03


def foreign_ids_problem(feed: Feed, encoder: Encoder) -> str | None:
    """Return a message if the feed's first pre-tokenized rows are not of the encoder's tokenizer, and else None."""
    total, changed, example = 0, 0, ""
    for position, row in _pretokenized_rows(feed, len(encoder.tokenizer)):
        for ids in _stretches(row, encoder):
            text = encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            # The ends may lie inside a word or a character, and some tokenizers put a space first.
            inner = ids[2:-2]
            lost = (Counter(inner) - Counter(encoder.vocabulary.encode(text).ids)).total()
            total, changed = total + len(inner), changed + lost
            if lost and not example:
                example = f"{feed.place(position)} reads {text[:80]!r}"
    if total < _FEWEST_TOKENS or changed <= _MOST_CHANGED * total:
        return None
    return (
        f"The input_ids seem to be another tokenizer's: {changed / total:.0%} of them are not what this model's "
        f"tokenizer makes of their text, and {example}. Give the rows as text or messages, or use the model that they "
        "were made for. If they are meant so, add data.check_fields=false."
    )


def _pretokenized_rows(feed: Feed, vocabulary_size: int) -> Iterator[tuple[int, Pretokenized]]:
    for position, row in enumerate(feed.read(0, min(_ROWS, feed.length or _ROWS))):
        # Tokenizing reports a broken row, and an id that is out of range.
        with suppress(RowError):
            content = row.shape.read(parse_record(row.payload)) if "input_ids" in row.shape.columns else None
            if isinstance(content, Pretokenized) and all(0 <= token < vocabulary_size for token in content.ids):
                yield position, content


def _stretches(row: Pretokenized, encoder: Encoder) -> Iterator[list[int]]:
    """Split a row where its parts may have been tokenized apart: at added tokens, and where the loss begins or ends."""
    added = encoder.vocabulary.added
    tokens = zip(row.ids[:_TOKENS_IN_A_ROW], row.loss_mask, strict=False)
    for (is_added, _), stretch in groupby(tokens, lambda token: (token[0] in added, token[1])):
        if not is_added:
            yield [token for token, _ in stretch]
