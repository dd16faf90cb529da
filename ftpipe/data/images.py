"""Reading and decoding the images in rows, and expanding the chat template's image placeholders into image tokens."""

import hashlib
import os
import time
from base64 import b64decode, b64encode
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from ftpipe.data.messages import ImagePart, Message, images_in
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.rows.records import RowError
from ftpipe.data.sequences import ImageSpan, Spans
from ftpipe.models.image_processor import Processor, ProcessorFiles
from ftpipe.pipeline.atomic_files import replacing
from ftpipe.pipeline.cache_store import Store
from ftpipe.pipeline.errors import FtpipeError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

# Just under what Pillow itself takes for an attack.
MAX_PIXELS = 89_000_000
# Pillow knows more, and would hand some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_THUMBNAIL, _MOST_THUMBNAILS = (160, 160), 4
MAX_BYTES = 64 << 20
_TOO_LARGE = f"is over the limit of {MAX_BYTES >> 20} MB"
_TIMEOUT_SECONDS = 30
_ROWS_AT_ONCE = 64
_MOST_FOLDERS, _MOST_ENTRIES = 200, 2000
# In place of a digest, for a file or an address that gave no content.
UNREADABLE, NOT_ALLOWED = "unreadable", "not allowed"


def content_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def decoded(content: bytes) -> "Image":
    """Decode an image file's bytes to an upright RGB image, with white behind any transparency."""
    from PIL import Image

    with _opened(content) as file:
        image = _upright(file)
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def size_of(content: bytes, *, checks_pixels: bool = False) -> tuple[int, int]:
    """Return an image's upright width and height from its header. `checks_pixels` also refuses a damaged image."""
    from PIL.ExifTags import Base

    with _opened(content) as file:
        # Pillow turns a TIFF by itself.
        is_turned = file.format != "TIFF" and file.getexif().get(Base.Orientation) in (5, 6, 7, 8)
        size = (file.height, file.width) if is_turned else file.size
        if checks_pixels:
            # All of a JPEG is read at an eighth of its size too.
            file.draft(None, (1, 1))
            _upright(file)
        return size


def as_file(image: "Image") -> bytes:
    """Encode a Pillow image as the bytes of a PNG file."""
    upright = _upright(image.copy())
    (upright if upright.mode in ("L", "LA", "P", "RGBA") else upright.convert("RGB")).save(file := BytesIO(), "PNG")
    return file.getvalue()


def picture_of(span: ImageSpan) -> "Image":
    """Load the image that a span of image tokens stands for. Raise if the cached file is missing or damaged."""
    if isinstance(span.source, bytes):
        return decoded(span.source)
    path = span.source
    assert isinstance(path, Path)
    if not path.is_file():
        raise FtpipeError(
            f"The copy of an image, {path}, is missing. Run the run's command again, which restores it. "
            "Several nodes need data_cache= on a disk that they share."
        )
    if content_digest(content := path.read_bytes()) != span.digest:
        path.unlink()
        raise FtpipeError(f"The copy of an image, {path}, was damaged. Run the run's command again, which restores it.")
    return decoded(content)


def rows_at_once(most: int, shapes: Iterable[Shape]) -> int:
    """Return how many rows to tokenize per batch: `most`, or fewer for data with images, which is slower."""
    return min(most, _ROWS_AT_ONCE) if any(shape.has_images for shape in shapes) else most


def pixel_inputs(files: ProcessorFiles | None, forward: Any, ids: Any, rows: Sequence[Any]) -> dict[str, Any]:
    """Return the image arguments of the model's forward pass, such as `pixel_values`, for a padded batch."""
    spans = [span for row in rows for span in row.spans]
    return Processor(files).inputs(forward, list(map(picture_of, spans)), ids, rows) if files and spans else {}


def thumbnails(spans: Spans) -> dict[str, list[str]]:
    """Return thumbnails of a prompt's last few images as `{"images": [data URLs]}`, or {} if there are none."""

    def thumbnail(each: ImageSpan) -> str:
        (picture := picture_of(each)).thumbnail(_THUMBNAIL)
        picture.save(file := BytesIO(), "JPEG")
        return f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"

    return {"images": list(map(thumbnail, spans[-_MOST_THUMBNAILS:]))} if spans else {}


def _upright(image: "Image") -> "Image":
    """Load an image and turn it in place, since a copy of a large photo takes hundreds of megabytes."""
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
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


def is_address(reference: str) -> bool:
    return reference[:8].lower().startswith(("http://", "https://"))


def path_of(reference: str, folder: str) -> Path:
    path = unquote(reference.removeprefix("file://")) if reference.startswith("file://") else reference
    # Files that were written on Windows.
    return Path(folder, path.replace("\\", "/"))


def _name_of(reference: str, folder: str) -> str:
    if reference.startswith("data:"):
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


def folders_with(references: Sequence[str], folder: str) -> list[Path]:
    """Return the folders from which all these images' paths lead to files.

    They are looked for up to two levels below `folder`, or else below its parent, or else below the working folder.
    """
    for start in (Path(folder), Path(os.path.normpath(Path(folder, ".."))), Path()):
        inner = _folders_in(start)
        near = [start, *inner, *islice(chain.from_iterable(map(_folders_in, inner)), _MOST_FOLDERS)]
        if found := [other for other in near if not any(is_missing(each, str(other)) for each in references)]:
            return found
    return []


def is_missing(reference: str, folder: str) -> bool:
    """Return whether an image has a relative path, and no file there."""
    if reference.startswith("data:") or is_address(reference) or path_of(reference, "").is_absolute():
        return False
    # Unlike Path's, this is false for a name that is too long.
    return not os.path.isfile(path_of(reference, folder))  # noqa: PTH113


def _folders_in(folder: Path) -> list[Path]:
    # A folder of images may have millions of entries.
    with suppress(OSError), os.scandir(folder) as entries:
        names = [each.name for each in islice(entries, _MOST_ENTRIES) if each.is_dir() and each.name[0] != "."]
        return [folder / name for name in sorted(names)[:_MOST_FOLDERS]]
    return []


def _fetched(address: str) -> bytes:
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    deadline, content = time.monotonic() + 4 * _TIMEOUT_SECONDS, bytearray()
    try:
        with urlopen(Request(address, headers={"User-Agent": "ftpipe"}), timeout=_TIMEOUT_SECONDS) as response:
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


@dataclass(frozen=True)
class ImageSetup:
    """Settings for loading the data's images: the image processor, a cache folder and permission to download."""

    processor: ProcessorFiles | None = None
    may_fetch: bool = False
    # The cache's folder for downloads, and for copies of images under their digests.
    folder: Path | None = None
    # Whether a span refers to such a copy. Otherwise it holds its image's bytes.
    keeps_copies: bool = False

    @classmethod
    def of(cls, processor: ProcessorFiles | None, store: Store, *, may_fetch: bool) -> "ImageSetup":
        # All data shares one folder, so that no image is copied twice.
        return cls(processor, may_fetch, store.open_folder("images", "by content")) if processor else cls()

    def read(self, reference: str, data_folder: str) -> bytes:
        """Return the bytes of the image at a path, a data URL or a web URL. Downloads are cached."""
        if reference.startswith("data:"):
            try:
                return b64decode(reference.partition(",")[2] + "==")
            except ValueError:
                raise RowError("is not valid base64") from None
        if not is_address(reference):
            return file_content(path_of(reference, data_folder))
        download = self.folder and self.folder / f"{content_digest(reference.encode())}.download"
        if download and download.is_file():
            return download.read_bytes()
        if not self.may_fetch:
            raise RowError("is on the web; to allow downloads, add data.fetch_images=true to the command")
        content = _fetched(reference)
        if download:
            with replacing(download) as scratch:
                scratch.write_bytes(content)
        return content


class ImageExpander:
    """Expands each image placeholder in a rendered row into image tokens, as the model's processor would."""

    def __init__(self, setup: ImageSetup) -> None:
        self.setup = setup
        self.begin_row(".")

    def begin_row(self, folder: str) -> None:
        """Reset the state for a new row, whose image paths are relative to `folder`."""
        self._folder = folder
        self._loaded: dict[ImagePart, tuple[str, ImageSpan]] = {}
        # The digest of each file and address that this row has needed.
        self.outside: dict[str, str] = {}

    def check_supported(self, messages: list[Message]) -> None:
        if not self.setup.processor and images_in(messages):
            raise RowError("it holds an image, and this model reads text only")

    def expand(self, text: str, parts: Sequence[ImagePart]) -> tuple[str, list[ImageSpan]]:
        """Return the text with its image placeholders expanded, and each image's character range in the result."""
        if not parts:
            return text, []
        placeholder = self._processor.placeholder
        text, *rest = text.split(placeholder)
        if len(rest) > len(parts):
            raise RowError(f"its text holds {placeholder} more often than it has images")
        if len(rest) < len(parts):
            raise RowError("the chat template leaves out an image; use the model's own, and put images in questions")
        spans = []
        for part, following in zip(parts, rest, strict=True):
            if part not in self._loaded:
                self._loaded[part] = self._load(part.source)
            expansion, span = self._loaded[part]
            spans.append(span.moved(len(text)))
            text += expansion + following
        return text, spans

    def token_spans(self, character_spans: Sequence[ImageSpan], encoded: Any) -> Spans:
        """Convert each image's character range in the text to a range of token positions."""
        if not character_spans:
            return ()
        ids, offsets, spans = encoded.ids, encoded.offsets, []
        for span in character_spans:
            first, stop = (bisect_left(offsets, at, key=itemgetter(0)) for at in (span.start, span.stop))
            own = [at for at in range(first, stop) if ids[at] == self._processor.token_id]
            # An image that truncation cut short gets a `stop` far beyond the end of the sequence.
            is_whole = offsets[-1][1] >= span.stop
            spans.append(replace(span, start=min(own, default=first), stop=own[-1] + 1 if is_whole else 1 << 60))
        return tuple(spans)

    @cached_property
    def _processor(self) -> Processor:
        assert self.setup.processor
        return Processor(self.setup.processor)

    def _load(self, reference: str) -> tuple[str, ImageSpan]:
        """Read and validate the image at a path or URL. Return its image tokens as text, and their character range."""
        setup, outside = self.setup, {} if reference.startswith("data:") else self.outside
        outside[reference] = NOT_ALLOWED if is_address(reference) and not setup.may_fetch else UNREADABLE
        try:
            content = setup.read(reference, self._folder)
            digest = outside[reference] = content_digest(content)
            copy = setup.folder / digest if setup.folder and setup.keeps_copies else None
            # Only an image that could be decoded has a copy.
            is_known = copy and copy.is_file()
            size = size_of(content, checks_pixels=not is_known)
            try:
                expansion = self._processor.expansion(size)
            except ValueError as error:
                raise RowError(f"is refused by the model's processor ({first_line(error).rstrip('.')})") from None
        except RowError as error:
            # Errors about an image have no subject, as in "is damaged", so that its name can be put first here.
            problem = f"{_name_of(reference, self._folder)} {error}"
            if is_missing(reference, self._folder):
                problem += "; if the paths start in another folder, name it with data.images_dir"
            raise RowError(problem) from None
        if copy and not is_known:
            with replacing(copy) as scratch:
                scratch.write_bytes(content)
        return expansion, ImageSpan(0, len(expansion), digest, copy or content)
