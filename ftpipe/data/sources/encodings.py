"""Choosing a text file's encoding, and telling the user about it."""

import codecs
import re
from dataclasses import dataclass

from ftpipe.data.sources.opening import BLOCK, byte_order_mark, open_bytes
from ftpipe.pipeline.errors import InputError

_HEAD_BYTES = 1 << 16
# Release 6b36cf5 detected these itself. Leaving them out of fingerprints keeps its caches valid.
_DETECTED_BY_RELEASE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


@dataclass(frozen=True)
class Encoding:
    codec: str = "utf-8"
    # Whether it enters the source's fingerprint, since the file may be cached under another reading.
    is_keyed: bool = False
    # What to tell the user, after the file's name.
    warning: str | None = None


def encoding_of(location: str, chosen: str | None, *, head_only: bool) -> Encoding:
    """Return the `chosen` encoding, or else the one detected in the file's first block that is not plain ASCII."""
    with open_bytes(location) as file:
        mark = byte_order_mark(file)
        sample = file.read(_HEAD_BYTES)
        while not (chosen or head_only) and sample.isascii() and (block := file.read(BLOCK)):
            sample = block
    name = chosen or _detect(sample, location)
    codec = codecs.lookup(name).name.removesuffix("-sig")
    if mark.decode(codec, "replace") not in ("", "\ufeff"):
        reading = f"is read as {name}, against its byte-order mark: {_excerpt(sample[len(mark) :], codec)}"
        return Encoding(codec, True, f"{reading}. If that looks wrong, change or remove data.encoding.")
    if chosen or codec == "utf-8":
        return Encoding(codec)
    reading = f"is not UTF-8, so it is read as {name}: {_excerpt(sample, codec)}"
    advice = f"If that looks wrong, name its encoding with data.encoding; data.encoding={codec} confirms it."
    return Encoding(codec, codec not in _DETECTED_BY_RELEASE, f"{reading}. {advice}")


def _detect(sample: bytes, location: str) -> str:
    # A detector rules UTF-8 out at one stray byte, and would then garble every row for the sake of a broken one.
    if _is_mostly_utf8(sample):
        return "utf-8"
    import chardet

    found = chardet.detect(
        sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(sample), prefer_superset=True
    )
    if found["encoding"] is None:
        raise InputError(
            f"{location} does not look like text in any encoding. Save it as UTF-8, or name its encoding: "
            "data.encoding=utf-8, cp1251, shift_jis, ..."
        )
    return found["encoding"]


def _is_mostly_utf8(sample: bytes) -> bool:
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    stray = text.count("\ufffd") - sample.count("\ufffd".encode())
    # UTF-16 spells ASCII with zero bytes, which are valid UTF-8 too.
    return 2 * stray <= len(text) - len(text.encode("ascii", "ignore")) and sample.count(0) <= len(sample) / 8


def _excerpt(sample: bytes, codec: str) -> str:
    """Quote the text around the first character that is not ASCII, which is where a wrong encoding shows."""
    text = sample.decode(codec, "replace")
    found = re.search(r"[^\0-\x7f]", text)
    start = max(found.start() - 20, text.rfind("\n", 0, found.start()) + 1) if found else 0
    return repr(" ".join(text[start : start + 80].split()))
