"""Replacing a template's placeholders with each image's run of tokens, as the model's processor does."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from ftpipe.data.images.decoding import content_digest, decoded, size_of
from ftpipe.data.images.reading import ImageReader, is_address, is_embedded, name_of
from ftpipe.data.messages import ImagePart
from ftpipe.data.rows.records import RowError
from ftpipe.data.sequences import ImageSpan, Spans
from ftpipe.models.image_processor import Processor, ProcessorFiles
from ftpipe.pipeline.errors import first_line
from ftpipe.pipeline.files import replacing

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
    reader: ImageReader = ImageReader()  # noqa: RUF009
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
