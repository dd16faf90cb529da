"""Opening a local or Hub file as bytes or text, decompressed."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
# These have no text encoding to choose, and rows in place of lines.
BINARY_FORMATS = (*TYPED_FORMATS, "workbook")
_COMPRESSED = (".gz", ".zst", ".zstd")
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
BLOCK = 4 << 20
_BOMS = (
    codecs.BOM_UTF32_LE,
    codecs.BOM_UTF32_BE,
    codecs.BOM_UTF8,
    codecs.BOM_UTF16_LE,
    codecs.BOM_UTF16_BE,
)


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
    """Open a file's content. Its first bytes, and not its name, say whether to decompress it."""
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
    """Open a file as text with \\n line ends. Stray bytes in UTF-8 survive, to be reported with their row."""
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
