"""Opening a local or Hub data file: its format, its compression and its text encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, cast

from ftpipe.pipeline.errors import InputError, first_line

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".md", ".markdown"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
TYPED_FORMATS = ("parquet", "arrow")
# These formats have no text encoding, and messages count their rows, not lines.
BINARY_FORMATS = (*TYPED_FORMATS, "workbook")
_COMPRESSED = (".gz", ".zst", ".zstd")
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
BLOCK = 4 << 20
_BOMS = (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE, codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

_HEAD_BYTES = 1 << 16
# A detected encoding other than these enters the source's fingerprint, which run.json and shared recipes store.
_USUAL_ENCODINGS = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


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
    # What to tell the user, after the file's name.
    warning: str | None = None


def encoding_of(location: str, chosen: str | None, *, head_only: bool) -> Encoding:
    """Return the `chosen` encoding, or else detect one from the file's first block that is not plain ASCII."""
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
    return Encoding(codec, codec not in _USUAL_ENCODINGS, f"{reading}. {advice}")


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
