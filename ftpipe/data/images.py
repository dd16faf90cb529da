"""From an image file's bytes to the upright RGB picture that a person sees."""

import hashlib
import time
from base64 import b64decode, b64encode
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from ftpipe.data.messages import ImagePart
from ftpipe.data.rows.records import RowError
from ftpipe.data.sequences import ImageSpan, Spans
from ftpipe.models.image_processor import Processor, ProcessorFiles
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.pipeline.files import replacing

if TYPE_CHECKING:
    from PIL.Image import Image

# Just under what Pillow itself takes for an attack.
MAX_PIXELS = 89_000_000
# Pillow knows more, and would hand some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_THUMBNAIL, _MOST_THUMBNAILS = (160, 160), 4


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def decoded(content: bytes) -> "Image":
    """Return the picture, with white behind what is transparent. A RowError's text continues the image's name."""
    from PIL import Image

    with _opened(content) as file:
        image = _upright(file)
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def size_of(content: bytes) -> tuple[int, int]:
    """Return the size that `decoded` gives, without decoding."""
    from PIL.ExifTags import Base

    with _opened(content) as file:
        # Pillow turns a TIFF by itself.
        is_turned = file.format != "TIFF" and file.getexif().get(Base.Orientation) in (5, 6, 7, 8)
        return (file.height, file.width) if is_turned else file.size


def as_file(image: "Image") -> bytes:
    """Return a picture from Python as a PNG file."""
    upright = _upright(image)
    (upright if upright.mode in ("L", "LA", "P", "RGBA") else upright.convert("RGB")).save(file := BytesIO(), "PNG")
    return file.getvalue()


def picture_of(media: ImageSpan) -> "Image":
    """Decode a tokenized row's image, from the very bytes that it was tokenized with."""
    if isinstance(media.source, bytes):
        return decoded(media.source)
    path = media.source
    assert isinstance(path, Path)
    if not path.is_file():
        raise FtpipeError(
            f"The copy of an image, {path}, is missing. Run the run's command again, which restores it. "
            "Several nodes need data_cache= on a disk that they share."
        )
    if content_digest(content := path.read_bytes()) != media.digest:
        path.unlink()
        raise FtpipeError(f"The copy of an image, {path}, was damaged. Run the run's command again, which restores it.")
    return decoded(content)


def thumbnails(media: Sequence[ImageSpan]) -> dict[str, list[str]]:
    """Return the field `images`, as small data URLs for a page, if there are any."""

    def thumbnail(each: ImageSpan) -> str:
        (picture := picture_of(each)).thumbnail(_THUMBNAIL)
        picture.save(file := BytesIO(), "JPEG")
        return f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"

    return {"images": list(map(thumbnail, media[-_MOST_THUMBNAILS:]))} if media else {}


def _upright(image: "Image") -> "Image":
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    is_deep = image.mode.startswith("I")
    # Converting 16 bits would clip them, and leave nearly all of the picture white.
    return image.convert("I").point(lambda value: value / 257).convert("L") if is_deep else image


@contextmanager
def _opened(content: bytes) -> Iterator["Image"]:
    from PIL import Image

    too_large = RowError(f"is over the limit of {MAX_PIXELS // 10**6} million pixels")
    Image.init()
    try:
        with Image.open(BytesIO(content), formats=[each for each in _FORMATS if each in Image.OPEN]) as file:
            if file.width * file.height > MAX_PIXELS:
                raise too_large
            if file.mode == "F" or (file.mode, file.format) == ("I", "TIFF"):
                raise RowError("has 32 bits for each pixel, and no range for them; save it with 8 or 16")
            # A phone's JPEG may carry a preview or a depth map as a second picture.
            if getattr(file, "is_animated", False) and file.format != "MPO":
                raise RowError("has several frames or pages; save the one that is meant as a file of its own")
            yield file
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise RowError("is no JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise RowError(f"is damaged ({first_line(error).rstrip('.')})") from None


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


# In place of a digest, for a file or an address that gave no content.
UNREADABLE, NOT_ALLOWED = "unreadable", "not allowed"
READS_TEXT_ONLY = "it holds an image, and this model reads text only"


class Expanded(NamedTuple):
    text: str
    # Each image, with its characters in that text.
    images: list[ImageSpan]


@dataclass(frozen=True)
class ImageSetup:
    # None for a model that takes no images.
    processor: ProcessorFiles | None = None
    reader: ImageReader = ImageReader()
    # Where a copy of each image is kept under its digest. Without it, an image stays in memory.
    copies: Path | None = None


class ImageExpander:
    """It works on one row at a time, and reads each of that row's images once."""

    def __init__(self, setup: ImageSetup) -> None:
        self.setup, self._folder = setup, ""
        self._loaded: dict[str, tuple[str, ImageSpan]] = {}
        # The digest of each file and address that this row has needed.
        self.outside: dict[str, str] = {}

    def begin_row(self, folder: str) -> None:
        self._folder, self._loaded, self.outside = folder, {}, {}

    def expand(self, text: str, parts: Sequence[ImagePart]) -> Expanded:
        references = [part.source for part in parts]
        if not references:
            return Expanded(text, [])
        placeholder = self._processor.placeholder
        text, *rest = text.split(placeholder)
        if len(rest) > len(references):
            raise RowError(f"its text holds {placeholder} more often than it has images")
        if len(rest) < len(references):
            raise RowError("the chat template leaves out an image; use the model's own, and put images in questions")
        images = []
        for reference, following in zip(references, rest, strict=True):
            tokens, image = self._loaded.get(reference) or self._loaded.setdefault(reference, self._load(reference))
            images.append(replace(image, start=len(text), stop=len(text) + len(tokens)))
            text += tokens + following
        return Expanded(text, images)

    def located(self, images: Sequence[ImageSpan], encoded: Any) -> Spans:
        """Give each image its tokens in place of its characters. One past the encoding's end is endless."""
        if not images:
            return ()
        ids, offsets, media = encoded.ids, encoded.offsets, []
        for image in images:
            first, stop = (bisect_left(offsets, at, key=itemgetter(0)) for at in (image.start, image.stop))
            own = [at for at in range(first, stop) if ids[at] == self._processor.token_id]
            is_whole = offsets[-1][1] >= image.stop
            media.append(replace(image, start=min(own, default=first), stop=own[-1] + 1 if is_whole else 1 << 60))
        return tuple(media)

    @cached_property
    def _processor(self) -> Processor:
        if not self.setup.processor:
            raise RowError(READS_TEXT_ONLY)
        return Processor(self.setup.processor)

    def _load(self, reference: str) -> tuple[str, ImageSpan]:
        reader, copies, outside = self.setup.reader, self.setup.copies, {} if is_embedded(reference) else self.outside
        outside[reference] = NOT_ALLOWED if is_address(reference) and not reader.may_fetch else UNREADABLE
        try:
            content = reader.content(reference, self._folder)
            digest = outside[reference] = content_digest(content)
            # Only an image that could be decoded has a copy.
            is_known = copies and (copies / digest).is_file()
            size = size_of(content) if is_known else decoded(content).size
            try:
                tokens = self._processor.expansion(size)
            except ValueError as error:
                raise RowError(f"is refused by the model's processor ({first_line(error).rstrip('.')})") from None
        except RowError as error:
            raise RowError(f"{name_of(reference, self._folder)} {error}") from None
        if copies and not is_known:
            with replacing(copies / digest) as scratch:
                scratch.write_bytes(content)
        return tokens, ImageSpan(0, 0, digest, copies / digest if copies else content)
