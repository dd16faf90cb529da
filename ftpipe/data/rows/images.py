"""Recognising images, audio and video by their values."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from ftpipe.data.messages import IMAGE_TAG, ImagePart, Message, images_in
from ftpipe.data.rows.records import EMBEDDED, NO_OTHER_MEDIA, Record, RowError, as_list, is_empty, spelled
from ftpipe.pipeline.reporting import count

# How JPEG, PNG, GIF and WebP begin in base64.
BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s]*$")
_IMAGE, _OTHER = (
    re.compile(rf"^data:({kinds})/|^\S[^\n]{{0,400}}\.({endings})$", re.IGNORECASE)
    for kinds, endings in (
        ("image", "png|jpe?g|gif|webp|bmp|tiff?"),
        ("audio|video", "wav|mp3|flac|ogg|m4a|mp4|avi|mov"),
    )
)
# An image's column is also known by these. In any other column they are text.
_IN_AN_IMAGE_COLUMN = re.compile(
    r"""\S[^\n]{0,400}\.(avif|heic)$|\[['"][^\n]{1,400}?\.(png|jpe?g|webp)['"]""", re.IGNORECASE
)


def holds_media(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and holds_media(value[0])
    if isinstance(value, dict):
        return "sampling_rate" in value or any(holds_media(value.get(key)) for key in ("bytes", "path", "url"))
    if isinstance(value, str):
        return value.startswith(EMBEDDED) or any(each.search(value[:500]) for each in (_IMAGE, _OTHER))
    return isinstance(value, bytes)


def is_image(value: Any) -> bool:
    """Return whether the value of a column that may hold images seems to be one, or several."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str) and (_IN_AN_IMAGE_COLUMN.match(first[:500]) or BASE64.match(first)):
        return True
    name = first.get("path") or first.get("url") if isinstance(first, dict) else first
    is_other = (isinstance(first, dict) and "sampling_rate" in first) or (
        isinstance(name, str) and _OTHER.search(name[:500])
    )
    return holds_media(value) and not is_other


def media_refusal(column: str, value: Any) -> str:
    if is_image(value):
        advice = (
            f"if they are images, call the column images, or name it among the others with data.columns.images={column}"
        )
    else:
        advice = NO_OTHER_MEDIA
    return (
        f"the column {column} holds images, audio or video; {advice}; "
        "if the text stands without them, name its columns with data.columns"
    )


USUAL_COLUMNS = ("images", "image")
# A row's first of these that shows an image is read. A file's name counts only where the first rows show images in it.
IN_ANY_ROW = (*USUAL_COLUMNS, "img", "image_path", "image_paths", "image_file", "image_url")
IMAGE_COLUMNS = (*IN_ANY_ROW, "file_name")
IMAGE_IN_ANSWER = "an answer holds an image, and a model can only learn to write text"
_ENCODED_KEYS = ("bytes", "base64", "data")
_SOURCE_KEYS = ("image_url", "image", "source", "inline_data", "inlineData", "url", "path")


@dataclass(frozen=True)
class ImageSlot(ImagePart):
    """A place in a message for an image from the row's image column. `place_images` fills each one."""

    source: str = ""
    # Which of the column's images belongs here. None takes the next one.
    index: int | None = None


def image_column(sample: list[Record]) -> dict[str, str]:
    """Return the role `images` with its column, if these rows have one."""
    for name in IMAGE_COLUMNS:
        values = [record[name] for record in sample if not is_empty(record.get(name))]
        if 2 * sum(map(is_image, values)) > len(values):
            return {"images": name}
    return {}


def take_image(part: dict[str, Any]) -> ImagePart:
    """Remove the image from a content part in any vendor's format, and return it. The keys that remain are unused."""
    if source := _taken_from(part):
        return ImagePart(source)
    return ImageSlot(index=part.pop("index") if isinstance(part.get("index"), int) else None)


def image_sources(value: Any) -> list[str]:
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
    has_slots = any(isinstance(image, ImageSlot) for image in images_in(messages))
    return has_slots or (takes_tags and any(IMAGE_TAG in message.text for message in messages))


def place_images(messages: list[Message], sources: list[str] | None) -> list[Message]:
    """Fill the messages' image slots with the images of the row's column. `sources` is None if it has no column."""
    if sources is None and not images_in(messages):
        return messages
    if any(message.images for message in messages if message.role == "assistant"):
        raise RowError(IMAGE_IN_ANSWER)
    sources = sources or []
    if not images_in(messages):
        messages = _with_slots(messages, len(sources))
    images, numbers = images_in(messages), itertools.count()
    wanted = [next(numbers) if each.index is None else each.index for each in images if isinstance(each, ImageSlot)]
    # A column may also just repeat the images that the messages name themselves.
    if {*wanted} != {*range(len(sources))} and (wanted or sources != [image.source for image in images]):
        raise RowError(
            f"it has {count(len(sources), 'image')} in its column of images, and {count(len(wanted), 'place')} "
            "for one in its messages"
        )
    filling = (ImagePart(sources[at]) for at in wanted)
    return [
        message.with_parts(*[next(filling) if isinstance(part, ImageSlot) else part for part in message.parts])
        for message in messages
    ]


def _with_slots(messages: list[Message], images: int) -> list[Message]:
    """Turn each <image> tag into a slot. If there is no tag, put a slot for each image before the first question."""
    messages = list(messages)
    for at, message in enumerate(messages):
        if message.role != "assistant":
            first, *rest = message.text.split(IMAGE_TAG)
            messages[at] = message.with_parts(first, *[part for text in rest for part in (ImageSlot(), text)])
    if images and not images_in(messages):
        question = next((at for at, message in enumerate(messages) if message.role == "user"), None)
        if question is None:
            raise RowError("it has an image, but no message of the user to put it in")
        messages[question] = messages[question].with_parts(*[ImageSlot()] * images, messages[question].text)
    return messages


def _reference(value: Any) -> str:
    if isinstance(value, dict):
        return _taken_from(value)
    if isinstance(value, str):
        if "\0" in value:
            raise RowError("an image's path holds a NUL character")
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
