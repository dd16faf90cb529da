"""An image's bytes: from a file beside the data, from the row itself, or from an address."""

import time
from base64 import b64decode
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from ftpipe.data.images.decoding import content_digest
from ftpipe.data.rows.records import RowError
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.files import replacing

MAX_BYTES = 64 << 20
_SECONDS = 30
_TOO_LARGE = f"is over the limit of {MAX_BYTES >> 20} MB"


def is_embedded(reference: str) -> bool:
    return reference.startswith("data:")


def is_address(reference: str) -> bool:
    return reference[:8].lower().startswith(("http://", "https://"))


def path_of(reference: str, folder: str) -> Path:
    path = unquote(reference.removeprefix("file://")) if reference.startswith("file://") else reference
    # Files that were written on Windows.
    return Path(folder, path.replace("\\", "/"))


def name_of(reference: str, folder: str) -> str:
    if is_embedded(reference):
        return "an image in the row"
    # An address may hold a password or a signature.
    shown = reference.partition("?")[0].rpartition("@")[2] if is_address(reference) else path_of(reference, folder)
    return f"the image {str(shown)[:300]}"


def file_content(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise RowError("is missing")
        if path.stat().st_size > MAX_BYTES:
            raise RowError(_TOO_LARGE)
        return path.read_bytes()
    except OSError as error:
        raise RowError(f"cannot be read ({error.strerror})") from None


@dataclass(frozen=True)
class ImageReader:
    may_fetch: bool = False
    # Where downloads are kept, so that an address is asked once.
    downloads: Path | None = None

    def content(self, reference: str, folder: str) -> bytes:
        """Raise a RowError whose text continues the image's name."""
        if is_embedded(reference):
            try:
                return b64decode(reference.partition(",")[2] + "==")
            except ValueError:
                raise RowError("is not valid base64") from None
        if not is_address(reference):
            return file_content(path_of(reference, folder))
        kept = self.downloads and self.downloads / f"{content_digest(reference.encode())}.download"
        if kept and kept.is_file():
            return kept.read_bytes()
        if not self.may_fetch:
            raise RowError("is on the web; to allow downloads, add data.fetch_images=true to the command")
        content = _fetched(reference)
        if kept:
            with replacing(kept) as scratch:
                scratch.write_bytes(content)
        return content


def _fetched(address: str) -> bytes:
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    deadline, content = time.monotonic() + 4 * _SECONDS, bytearray()
    try:
        with urlopen(Request(address, headers={"User-Agent": "ftpipe"}), timeout=_SECONDS) as response:
            while block := response.read1(1 << 20):
                content += block
                if len(content) > MAX_BYTES:
                    raise RowError(_TOO_LARGE)
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
            if response.length or response.headers.get_content_type() == "text/html":
                raise ConnectionError("the answer is a web page, or was cut short")
    except (OSError, HTTPException, ValueError) as error:
        raise RowError(f"cannot be downloaded ({first_line(error).rstrip('.')})") from None
    return bytes(content)
