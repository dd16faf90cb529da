"""Images in a row. Each stands in its message's text as a marker, which holds its path, address or content."""

import re
from base64 import b64encode
from collections.abc import Iterator
from itertools import count
from typing import Any

from ftpipe.data.rows.media import BASE64, is_image
from ftpipe.data.rows.records import EMBEDDED, Message, Record, RowError, as_list, is_empty

USUAL_COLUMNS = ("images", "image")
# A row's first of these that shows an image is read. A file's name counts only where the first rows show images in it.
IN_ANY_ROW = (*USUAL_COLUMNS, "img", "image_path", "image_paths", "image_file", "image_url")
IMAGE_COLUMNS = (*IN_ANY_ROW, "file_name")
TAG = "<image>"
_OPENING = "\0image:"
_MARKER = re.compile(f"{_OPENING}([^\0]*)\0")
# A marker that awaits an image of the row's column holds nothing, or the image's index after a line break.
_PLACEHOLDER = re.compile(f"{_OPENING}(?:\n([0-9]{{1,6}}))?\0")
_ENCODED_KEYS = ("bytes", "base64", "data")
_SOURCE_KEYS = ("image_url", "image", "source", "inline_data", "inlineData", "url", "path")


def marker(reference: str = "") -> str:
    if "\0" in reference:
        raise RowError("an image's path holds a NUL character")
    return f"{_OPENING}{reference}\0"


def has_images(text: str) -> bool:
    return _OPENING in text


def references_in(messages: list[Message]) -> list[str]:
    return [reference for message in messages for reference in _MARKER.findall(message["content"])]


def with_tags(text: str) -> str:
    """Return a text as people and their functions see it."""
    return _MARKER.sub(TAG, text)


def as_parts(text: str) -> list[dict[str, str]]:
    """Return a text as a chat template takes it. The template is never shown where an image is from."""
    pieces = enumerate(_MARKER.split(text))
    return [{"type": "image"} if at % 2 else {"type": "text", "text": each} for at, each in pieces if at % 2 or each]


def spelled(value: Any) -> str:
    """Return what JSON cannot hold as text. Binary content becomes a data URL, which reads back as the image."""
    return EMBEDDED + b64encode(value).decode() if isinstance(value, bytes) else str(value)


def image_column(sample: list[Record]) -> dict[str, str]:
    """Return the role `images` with its column, if these rows have one."""
    for name in IMAGE_COLUMNS:
        values = [record[name] for record in sample if not is_empty(record.get(name))]
        if 2 * sum(map(is_image, values)) > len(values):
            return {"images": name}
    return {}


def part_as_marker(part: dict[str, Any]) -> str:
    """Take the image out of a content part, in any vendor's spelling. What is left of the part was not used."""
    reference = _taken_from(part)
    if not reference and isinstance(part.get("index"), int):
        reference = f"\n{part.pop('index')}"
    return marker(reference)


def references_of(value: Any) -> list[str]:
    """Return the images of a column's value."""
    is_listed = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith(("['", '["', "[]")))
    listed = as_list(value, "the list of images") if is_listed else [] if is_empty(value) else [value]
    references = [_reference(dict(each) if isinstance(each, dict) else each) for each in listed]
    if is_listed and not all(references):
        raise RowError(f"image {references.index('') + 1} of its list is empty")
    return list(filter(None, references))


def awaits_images(messages: list[Message], value: Any) -> bool:
    """Return whether the messages show a value to be images, whatever it looks like. `docker run <image>` does not."""
    takes_tags = isinstance(value, list) or str(value).startswith(("http://", "https://"))
    return any(_PLACEHOLDER.search(each["content"]) or (takes_tags and TAG in each["content"]) for each in messages)


def with_images(messages: list[Message], references: list[str] | None) -> list[Message]:
    """Put a column's images at their placeholders, or else before the first question. None stands for no column."""
    if references is None and not any(has_images(message["content"]) for message in messages):
        return messages
    texts = [message["content"] for message in messages]
    asking = [at for at, message in enumerate(messages) if message["role"] != "assistant"]
    if any(has_images(text) for at, text in enumerate(texts) if at not in asking):
        raise RowError("an answer holds an image, and a model can only learn to write text")
    if references is not None and not any(map(has_images, texts)):
        texts = [text.replace(TAG, marker()) if at in asking else text for at, text in enumerate(texts)]
    if references and not any(map(has_images, texts)):
        first = next((at for at in asking if messages[at]["role"] == "user"), None)
        if first is None:
            raise RowError("it has an image, but no message of the user to put it in")
        texts[first] = marker() * len(references) + texts[first]
    given = references or []
    wanted = list(_indices(texts))
    # A column may only repeat what the messages name themselves.
    if {*wanted} != {*range(len(given))} and (wanted or given != _MARKER.findall("".join(texts))):
        raise RowError(
            f"it has {len(given)} image{'s' * (len(given) != 1)} in its column of images, and {len(wanted)} "
            f"place{'s' * (len(wanted) != 1)} for one in its messages"
        )
    filling = (marker(given[at]) for at in wanted)
    filled = [_PLACEHOLDER.sub(lambda _: next(filling), text) for text in texts]
    return [{**message, "content": text} for message, text in zip(messages, filled, strict=True)]


def _indices(texts: list[str]) -> Iterator[int]:
    numbers = count()
    for text in texts:
        for index in _PLACEHOLDER.findall(text):
            yield int(index) if index else next(numbers)


def _reference(value: Any) -> str:
    if isinstance(value, dict):
        return _taken_from(value)
    if isinstance(value, str):
        return EMBEDDED + value if BASE64.match(value) else value.strip()
    if value is not None and not isinstance(value, bytes):
        raise RowError(f"an image must be a path, an address or a file's content, not {type(value).__name__}")
    return spelled(value) if value else ""


def _taken_from(holder: dict[str, Any]) -> str:
    key = next((key for key in (*_ENCODED_KEYS, *_SOURCE_KEYS) if not is_empty(holder.get(key))), None)
    if key is None:
        return ""
    if isinstance(value := holder.pop(key), dict):
        reference = _taken_from(inner := dict(value))
        # The file itself says what its format is.
        holder.update({name: each for name, each in inner.items() if not re.search("type$|^format$", name, re.I)})
        return reference
    if key in _ENCODED_KEYS:
        # Beside the content, this is only the name that the file once had.
        holder.pop("path", None)
        value = EMBEDDED + value if isinstance(value, str) and not value.startswith("data:") else value
    return _reference(value)
