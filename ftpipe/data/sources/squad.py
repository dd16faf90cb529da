"""Reading SQuAD's nested JSON (articles, their paragraphs, and each one's questions) as one row for each question."""

import re
from collections.abc import Iterator
from typing import Any

from ftpipe.data.rows.records import as_text, broken_row
from ftpipe.data.sources.cards import whole_json
from ftpipe.data.sources.file_formats import open_bytes
from ftpipe.pipeline.errors import InputError

_HEAD_BYTES = 1 << 18
# A quote within a JSON string is escaped, so these match keys only.
_KEYS = [re.compile(rb'"%s"\s*:\s*\[' % key) for key in (b"data", b"paragraphs", b"qas")]


def is_squad(location: str) -> bool:
    with open_bytes(location) as file:
        head = file.read(_HEAD_BYTES)
    return all(key.search(head) for key in _KEYS)


def squad_rows(location: str, encoding: str) -> Iterator[tuple[int, bytes]]:
    """Yield each question with its number, in the columns that the Hub's copy of SQuAD has."""
    try:
        articles = whole_json(location, encoding)["data"]
        rows = [
            _row(article, paragraph, question)
            for article in articles
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{location} begins like SQuAD, but not all of it is nested as data, paragraphs and qas ({error!r}). "
            "Fix it, or save one row for each question."
        ) from None
    return enumerate(rows, 1)


def _row(article: dict[str, Any], paragraph: dict[str, Any], question: dict[str, Any]) -> bytes:
    answers = [] if question.get("is_impossible") else question.get("answers") or []
    if not all(isinstance(each, dict) and "text" in each for each in answers):
        return broken_row('each of its answers must be an object with a "text"')
    spans = {key: [each.get(key) for each in answers] for key in ("text", "answer_start")}
    nested = ("paragraphs", "qas", "is_impossible", "plausible_answers")
    row = {key: value for key, value in (article | paragraph | question).items() if key not in nested}
    return as_text(row | {"answers": spans}).encode(errors="surrogateescape")
