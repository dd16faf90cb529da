"""Recognising a row's images, in its columns or its content parts, and placing them in its messages."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ftpipe.data.messages import IMAGE_TAG, ImagePart, Message, images_in
from ftpipe.data.rows.records import BINARY_URL_PREFIX, NO_OTHER_MEDIA, Record, RowError, as_list, is_empty, stringify
from ftpipe.pipeline.errors import InputError
from ftpipe.pipeline.progress import count

# How JPEG, PNG, GIF and WebP begin in base64.
_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s]*$")
_IMAGE_FILE, _AUDIO_OR_VIDEO_FILE = (
    re.compile(rf"^data:({kinds})/|^\S[^\n]{{0,400}}\.({endings})$", re.IGNORECASE)
    for kinds, endings in (
        ("image", "png|jpe?g|gif|webp|bmp|tiff?"),
        ("audio|video", "wav|mp3|flac|ogg|m4a|mp4|avi|mov"),
    )
)
# Further values that count as images, but only in a column that is named for images.
_IN_AN_IMAGE_COLUMN = re.compile(
    r"""\S[^\n]{0,400}\.(avif|heic)$|\[['"][^\n]{1,400}?\.(png|jpe?g|webp)['"]""", re.IGNORECASE
)

USUAL_COLUMNS = ("images", "image")
# In any row, the first of these columns that holds an image is read. file_name counts only if the first rows use it so.
IN_ANY_ROW = (*USUAL_COLUMNS, "img", "image_path", "image_paths", "image_file", "image_url")
IMAGE_COLUMNS = (*IN_ANY_ROW, "file_name")
IMAGE_IN_ANSWER = "an answer holds an image, and a model can only learn to write text"
_ENCODED_KEYS = ("bytes", "base64", "data")
_SOURCE_KEYS = ("image_url", "image", "source", "inline_data", "inlineData", "url", "path", "value")
# What xtuner writes into the text where an image belongs.
_XTUNER_TAG = re.compile("<img><IMG_CONTEXT></img>|<IMG_CONTEXT>")
_TAG = re.compile(f"{IMAGE_TAG}|{_XTUNER_TAG.pattern}")
_BOX_TAG = re.compile("<bbox>|<ref-object>")


@dataclass(frozen=True)
class ImageSlot(ImagePart):
    """A placeholder in a message, to be filled with an image from the row's image column."""

    source: str = ""
    # Which of the column's images belongs here. None takes the next one.
    index: int | None = None


def holds_media(value: Any) -> bool:
    """Return whether a value looks like an image, audio or video: a file name, a data URL or bytes."""
    if isinstance(value, list):
        return bool(value) and holds_media(value[0])
    if isinstance(value, dict):
        return "sampling_rate" in value or any(holds_media(value.get(key)) for key in ("bytes", "path", "url"))
    if isinstance(value, str):
        return value.startswith(BINARY_URL_PREFIX) or any(
            each.search(value[:500]) for each in (_IMAGE_FILE, _AUDIO_OR_VIDEO_FILE)
        )
    return isinstance(value, bytes)


def is_only_media(value: Any) -> bool:
    """Return whether a value is just a media file's name or content, and not a prompt that mentions a file."""
    return holds_media(value) and not (isinstance(value, str) and " " in value)


def is_image(value: Any) -> bool:
    """Return whether a value in an image column looks like an image or a list of images."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str) and (_IN_AN_IMAGE_COLUMN.match(first[:500]) or _BASE64_IMAGE.match(first)):
        return True
    name = first.get("path") or first.get("url") if isinstance(first, dict) else first
    is_audio = isinstance(first, dict) and "sampling_rate" in first
    is_other = is_audio or (isinstance(name, str) and _AUDIO_OR_VIDEO_FILE.search(name[:500]))
    return holds_media(value) and not is_other


def refuse_unread_media(sample: list[Record], unread: list[str], file: str) -> None:
    if image_column(sample):
        # A file with images often has a column of their file names too.
        named = [name for name in IMAGE_COLUMNS if any(is_image(record.get(name)) for record in sample)]
        unread = [name for name in unread if name not in named]
    refuse_media(sample, unread, file, holds_media)


def refuse_media(sample: list[Record], names: list[str], file: str, is_media: Callable[[Any], bool]) -> None:
    """Refuse a file in which one of these columns mostly holds images, audio or video."""
    for name in names:
        values = [record[name] for record in sample if record.get(name) not in (None, "", [])]
        if sum(map(is_media, values)) * 2 > len(values):
            raise InputError(f"{file}: {_media_refusal(name, next(filter(is_media, values)))}.")


def refuse_media_in_row(record: Record, columns: dict[str, str], *, takes_images: bool) -> None:
    """Refuse a row that holds images, audio or video in a column that is not read."""
    read = {*columns.values(), _filled_image_column(record, columns) if takes_images else None}
    for name, value in record.items():
        if not isinstance(value, str) and name not in read and holds_media(value):
            raise RowError(_media_refusal(name, value))


def _media_refusal(column: str, value: Any) -> str:
    advice = NO_OTHER_MEDIA
    if is_image(value):
        advice = (
            f"if they are images, call the column images, or name it among the others with data.columns.images={column}"
        )
    return (
        f"the column {column} holds images, audio or video; {advice}; "
        "if the text stands without them, name its columns with data.columns"
    )


def image_column(sample: list[Record]) -> dict[str, str]:
    """Find the column that holds images, by its name and values. Return {"images": name}, or {} if none does."""
    for name in IMAGE_COLUMNS:
        values = [record[name] for record in sample if not is_empty(record.get(name))]
        if 2 * sum(map(is_image, values)) > len(values):
            return {"images": name}
    return {}


def detected_images(
    record: Record, columns: dict[str, str], messages: list[Message], read_column: Callable[[str], Any]
) -> list[str] | None:
    """Return the path or URL of each image in a row's image column, or None if the row has no such column."""
    awaited = (each for each in USUAL_COLUMNS if record.get(each) and _awaits_images(messages, record[each]))
    name = _filled_image_column(record, columns) or next(awaited, None)
    if name is None:
        return [] if columns.get("images") in record else None
    # If the messages name their own images, a column such as image_url only describes those images.
    if name not in USUAL_COLUMNS and any(image.source for image in images_in(messages)):
        return None
    return image_sources(read_column(name))


def _filled_image_column(record: Record, columns: dict[str, str]) -> str | None:
    """Return the name of the column that holds this row's images, or None."""
    if record.get(column := columns.get("images", "")):
        return column
    return next((name for name in IN_ANY_ROW if name in record and is_image(record[name])), None)


def image_sources(value: Any) -> list[str]:
    """Return the path or URL of each image in a column's value, which is one image or a list."""
    if is_empty(value):
        return []
    is_listed = isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith(("['", '["', "[]")))
    listed = as_list(value, "the list of images") if is_listed else [value]
    sources = [_source_of(dict(each) if isinstance(each, dict) else each) for each in listed]
    if is_listed and not all(sources):
        raise RowError(f"image {sources.index('') + 1} of its list is empty")
    return list(filter(None, sources))


def pop_image(part: dict[str, Any]) -> ImagePart:
    """Remove and return the image in a message's content part, or a placeholder if it has no path or URL."""
    if source := _pop_source(part):
        return ImagePart(source)
    return ImageSlot(index=part.pop("index") if isinstance(part.get("index"), int) else None)


def _source_of(value: Any) -> str:
    if isinstance(value, dict):
        return _pop_source(value)
    if isinstance(value, str):
        if "\0" in value:
            raise RowError("an image's path holds a NUL character")
        return BINARY_URL_PREFIX + value if _BASE64_IMAGE.match(value) else value.strip()
    if value is not None and not isinstance(value, bytes):
        raise RowError(f"an image must be a path, an address or a file's content, not {type(value).__name__}")
    return stringify(value) if value else ""


def _pop_source(holder: dict[str, Any]) -> str:
    key = next((key for key in (*_ENCODED_KEYS, *_SOURCE_KEYS) if not is_empty(holder.get(key))), None)
    if key is None:
        return ""
    if isinstance(value := holder.pop(key), dict):
        source = _pop_source(inner := dict(value))
        # A MIME type or format is not an unused field: decoding finds the format in the file itself.
        holder.update({name: each for name, each in inner.items() if not re.search("type$|^format$", name, re.I)})
        return source
    if key in _ENCODED_KEYS:
        # Beside the image's bytes, `path` is only the name that the file once had.
        holder.pop("path", None)
        value = BINARY_URL_PREFIX + value if isinstance(value, str) and not value.startswith("data:") else value
    return _source_of(value)


def _awaits_images(messages: list[Message], value: Any) -> bool:
    """Return whether the messages have image placeholders that a column's `value` could fill."""
    # The prompt `docker run <image>` must stay text when the column holds `ubuntu:24.04`.
    takes_tags = isinstance(value, list) or str(value).startswith(("http://", "https://"))
    has_slots = any(isinstance(image, ImageSlot) for image in images_in(messages))
    return has_slots or (takes_tags and any(_TAG.search(message.text) for message in messages))


def place_images(messages: list[Message], sources: list[str] | None) -> list[Message]:
    """Insert `sources`, the paths or URLs from a row's image column, at the messages' image placeholders."""
    if sources is None and not images_in(messages):
        return messages
    if any(message.images for message in messages if message.role == "assistant"):
        raise RowError(IMAGE_IN_ANSWER)
    sources = sources or []
    messages = list(map(_at_their_tags, messages)) if images_in(messages) else _with_slots(messages, len(sources))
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


def _at_their_tags(message: Message) -> Message:
    """Move a message's image parts to the tags in its text, if it has a tag for each."""
    first, *rest = _TAG.split(message.text)
    if rest and len(rest) == len(message.images):
        return message.with_parts(first, *itertools.chain(*zip(message.images, rest, strict=True)))
    if message.role != "assistant" and _XTUNER_TAG.search(message.text):
        raise RowError(
            f"a message has {count(len(message.images), 'image')}, and <IMG_CONTEXT> {count(len(rest), 'time')}; "
            "write it once for each image, or not at all"
        )
    return message


def refuse_unfilled_boxes(record: Record, messages: list[Message]) -> None:
    """Refuse ms-swift's tags for the boxes in a row's `objects`, since each model has its own way to write a box."""
    for message in messages if record.get("objects") else ():
        if tag := _BOX_TAG.search(message.text.replace("<bbox>", "") if "</bbox>" in message.text else message.text):
            raise RowError(
                f"its text holds ms-swift's {tag[0]}, which would be trained as a word, since models differ in how "
                "they write and scale boxes; write the names and boxes of the column objects into the text as the "
                'model should give them, such as {"bbox_2d": [40, 60, 300, 400], "label": "cup"}'
            )


def _with_slots(messages: list[Message], images: int) -> list[Message]:
    """Turn <image> tags into placeholders. Without tags, put `images` placeholders in the first user message."""
    messages = list(messages)
    for at, message in enumerate(messages):
        if message.role != "assistant":
            first, *rest = _TAG.split(message.text)
            messages[at] = message.with_parts(first, *[part for text in rest for part in (ImageSlot(), text)])
    if images and not images_in(messages):
        question = next((at for at, message in enumerate(messages) if message.role == "user"), None)
        if question is None:
            raise RowError("it has an image, but no message of the user to put it in")
        messages[question] = messages[question].with_parts(*[ImageSlot()] * images, messages[question].text)
    return messages
