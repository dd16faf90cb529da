"""Recognising images, audio and video by their values."""

import re
from typing import Any

from ftpipe.data.rows.records import EMBEDDED, NO_OTHER_MEDIA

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
