"""Opening a local or Hub data file: its format, its compression and its text encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from ftpipe.pipeline.errors import InputError, first_line
from ftpipe.pipeline.progress import shortened

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".md", ".markdown", ".mdx", ".rst", ".adoc"), "text"),
    ".pdf": "pdf",
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
TYPED_FORMATS = ("parquet", "arrow")
# Each such file is one document of raw text.
DOCUMENT_FORMATS = ("text", "pdf")
# These formats have no text encoding. A folder of images counts as one file, of the format "images".
BINARY_FORMATS = (*TYPED_FORMATS, "workbook", "pdf", "images")
_COMPRESSED = (".gz", ".zst", ".zstd")
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
BLOCK = 4 << 20
_BOMS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8",
}

_HEAD_BYTES = 1 << 16
# A detected encoding other than these enters the source's fingerprint, which run.json and shared recipes store.
_USUAL_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# chardet has given wrong answers a confidence of up to 0.87. `benchmarks/text_encodings.py` tests this limit.
_SURE = 0.95
_MOST_CANDIDATES, _MOST_WORDS = 6, 8
# Of the encodings in which some words read alike, one of these is suggested.
_COMMONEST = re.compile(r"cp125\d|cp85[02]|mac-roman")


def format_of(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    return FORMATS.get(path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix)


def is_remote(location: str) -> bool:
    return location.startswith("hf://")


def open_raw(location: str) -> IO[bytes]:
    if is_remote(location):
        from huggingface_hub import HfFileSystem

        return cast(IO[bytes], HfFileSystem().open(location, "rb"))
    return open(location, "rb")  # noqa: PTH123


def is_compressed(location: str) -> bool:
    with open_raw(location) as file:
        return file.read(4).startswith((_GZIP, _ZSTD))


@contextmanager
def open_bytes(location: str) -> Iterator[io.BufferedReader]:
    """Open a file for reading bytes, and decompress it if its first bytes mark it as gzip or zstd."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(open_raw(location))
        magic = file.read(4)
        file.seek(0)
        if magic.startswith(_GZIP):
            file = gzip.GzipFile(fileobj=file)
        elif magic == _ZSTD:
            import pyarrow

            file = stack.enter_context(pyarrow.CompressedInputStream(file, "zstd"))
        try:
            yield io.BufferedReader(file)
        except (EOFError, zlib.error, OSError) as error:
            # Arrow reports damage as a bare OSError. The system's and the network's errors have a number or a subclass.
            if isinstance(error, OSError) and (error.errno or type(error) not in (OSError, gzip.BadGzipFile)):
                raise
            raise InputError(f"{location} is damaged or cut short ({first_line(error)}). Fetch it again.") from None


def format_of_content(location: str) -> str | None:
    """Return "json" for a local file that begins like JSON, whatever its name."""
    if not Path(location).is_file():
        return None
    with open_bytes(location) as content:
        return "json" if content.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")) else None


def byte_order_mark(file: io.BufferedReader) -> bytes:
    return next(filter(file.peek(4).startswith, _BOMS), b"")


@contextmanager
def open_text(location: str, encoding: str) -> Iterator[IO[str]]:
    """Open a file as text with \\n line ends, keeping invalid UTF-8 bytes so that the bad row can be reported."""
    with open_bytes(location) as file:
        # These two codecs take the byte order from the mark.
        if encoding not in ("utf-16", "utf-32"):
            file.read(len(byte_order_mark(file)))
        try:
            yield io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8" else None)
        except UnicodeError as error:
            raise InputError(
                f"{location} is not valid {encoding} ({first_line(error)}). Name its encoding with data.encoding."
            ) from None


@dataclass(frozen=True)
class Encoding:
    codec: str = "utf-8"
    # Whether the codec enters the source's fingerprint, since the file may be cached as read with another codec.
    is_keyed: bool = False
    # A guess is refused, unless a stored run has already trained on it.
    is_sure: bool = True


def encoding_of(location: str, chosen: str | None, *, head_only: bool) -> Encoding:
    """Return a file's encoding: UTF-8 or that of its byte-order mark, else the `chosen` one, else chardet's answer."""
    mark, sample = _sample(location, head_only)
    marked, as_utf8 = _BOMS.get(mark), _as_utf8(sample)
    if chosen:
        codec = codec_named(chosen)
        if mark and mark.decode(codec, "replace") in ("", "\ufeff"):
            return Encoding(codec)
        # One setting covers all the files, and must not garble those among them that are Unicode.
        if marked in ("utf-16", "utf-32"):
            return Encoding(marked, is_keyed=True)
        if as_utf8 and not as_utf8.isascii() and codec != "utf-8":
            return Encoding(is_keyed=True)
        return Encoding(codec, is_keyed=bool(mark))
    # UTF-16 spells ASCII with zero bytes, which are valid UTF-8 too.
    if marked or (as_utf8 is not None and "\0" not in as_utf8):
        return Encoding(marked or "utf-8")
    import chardet

    found = chardet.detect(
        sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(sample), prefer_superset=True
    )
    codec = codec_named(found["encoding"] or "utf-8")
    if as_utf8 is not None and not codec.startswith("utf"):
        return Encoding()
    if as_utf8 is None and not found["encoding"]:
        raise InputError(
            f"{location} does not look like text in any encoding. Save it as UTF-8, or name its encoding: "
            "data.encoding=utf-8, cp1251, shift_jis, ..."
        )
    # chardet believes a charset that a web page declares, also where the page is just one cell of the data.
    is_sure = codec == "utf-8" or (found["confidence"] >= _SURE and found["mime_type"] == "text/plain")
    return Encoding(codec, codec not in _USUAL_ENCODINGS, is_sure)


def codec_named(name: str) -> str:
    return codecs.lookup(name).name.removesuffix("-sig")


def _sample(location: str, head_only: bool) -> tuple[bytes, bytes]:
    """Return a file's byte-order mark, and its first block that is not plain ASCII."""
    with open_bytes(location) as file:
        mark = file.read(len(byte_order_mark(file)))
        sample = file.read(_HEAD_BYTES)
        while not head_only and sample.isascii() and (block := file.read(BLOCK)):
            sample = block
    return mark, sample


def _as_utf8(sample: bytes) -> str | None:
    try:
        # The sample may end within a character.
        return codecs.getincrementaldecoder("utf-8")().decode(sample)
    except UnicodeDecodeError:
        return None


def encoding_advice(location: str) -> str:
    """Say what to do about a file that is not UTF-8, and how its words read in each likely encoding."""
    import chardet

    with open_text(location, "utf-8") as file:
        line = next((number for number, text in enumerate(file, 1) if re.search("[\udc80-\udcff]", text)), 1)
    sample = _sample(location, head_only=False)[1]
    pieces = [piece for piece in dict.fromkeys(re.split(rb'[\s,;"]', sample)) if not piece.isascii()]
    era = chardet.EncodingEra
    eras = era.MODERN_WEB | era.LEGACY_ISO | era.LEGACY_MAC | era.DOS
    ranked = chardet.detect_all(b" ".join(pieces), ignore_threshold=True, encoding_era=eras, prefer_superset=True)
    words, readings = _varied_words(pieces), dict[str, list[str]]()
    for codec in (codec_named(each["encoding"]) for each in ranked if each["encoding"]):
        reading = shortened(" ".join(word.decode(codec, "replace") for word in words), 80)
        readings.setdefault(reading, []).append(codec)
    choices = [
        f"  data.encoding={next(filter(_COMMONEST.fullmatch, alike), alike[0]):<13} {reading!r}"
        for reading, alike in list(readings.items())[:_MOST_CANDIDATES]
    ]
    return (
        f"{location}, line {line} is not UTF-8, and the file's encoding cannot be told for sure. Save it as UTF-8, or "
        "add the data.encoding in which its words read rightly, such as:\n" + "\n".join(choices) + "\n"
        "If it is UTF-8 but for some damaged rows, add data.encoding=utf-8 data.broken_rows=skip."
    )


def _varied_words(words: list[bytes]) -> list[bytes]:
    """Pick words that each show another byte outside ASCII, since two encodings may differ in just a few."""
    picked, seen = [], set(range(128))
    for word in words:
        if not seen.issuperset(word):
            picked.append(word)
            seen.update(word)
    return picked[:_MOST_WORDS]
