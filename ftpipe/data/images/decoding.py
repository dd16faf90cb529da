"""From an image file's bytes to the upright RGB picture that a person sees."""

import hashlib
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from ftpipe.data.rows.records import RowError
from ftpipe.data.sequences import ImageSpan
from ftpipe.pipeline.errors import FtpipeError, first_line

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
