"""Recognising images, audio and video by their values, in columns that are not read as images."""

import re
from typing import Any

from ftpipe.data.rows.records import NO_OTHER_MEDIA

_MEDIA = re.compile(
    r"^data:(image|audio|video)/|^\S[^\n]{0,400}\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|avi|mov)$",
    re.IGNORECASE,
)


def holds_media(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and holds_media(value[0])
    if isinstance(value, dict):
        return "sampling_rate" in value or any(holds_media(value.get(key)) for key in ("bytes", "path", "url"))
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_MEDIA.search(value[:500])))


def media_refusal(column: str) -> str:
    return (
        f"the column {column} holds images, audio or video, and {NO_OTHER_MEDIA}; name the columns to use with "
        f"data.columns, and images with data.columns.images={column}"
    )
