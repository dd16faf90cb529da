"""Extracting the text of PDF files, once for each file's content."""

import re
import zlib
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from ftpipe.data.sources.file_formats import open_bytes
from ftpipe.pipeline.cache_store import Store, Task, Work
from ftpipe.pipeline.digests import Watch

_VERSION = 2
_TEXT = "text.txt"
# A scanner may stamp its name or a page number on the picture, as real text.
_STAMP_CHARACTERS = 40
# So many shapes on a page without any text are probably letters that were drawn as outlines.
_MANY_SHAPES = 100
_MOST_PAGES_NAMED = 8
# The start of a stream that is compressed with zlib and nothing else, as a page's text usually is.
_COMPRESSED_STREAM = re.compile(rb"/Filter\s*\[?\s*/FlateDecode(?!\s*/\w+Decode\b)(?s:.{,500}?)>>\s*stream\r?\n")
_BLOCK = 1 << 14
# PDFium puts U+FFFE in place of a hyphen that ends a line.
_BROKEN_WORD = re.compile(r"\b(\w+)\ufffe(\w*)")
# What comes out of a font that does not say which characters it draws.
_NO_CHARACTER = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")


class Extracted(NamedTuple):
    # A UTF-8 file with whatever text could be read.
    path: str
    # Why some or all of the text is missing, to follow the PDF's name.
    problem: str | None


def extracted(file: str, digest: str, watch: Watch, store: Store) -> Extracted:
    def build(work: Work) -> dict[str, Any]:
        with watch.reading(Path(file)), open_bytes(file) as content:
            text, problem = _text_of(content.read())
        (work.folder / _TEXT).write_text(text, encoding="utf-8", newline="\n")
        return {"problem": problem}

    entry = store.get_or_build(Task("pdf_text", _VERSION, {}, {"the file": digest}), build, says_why=False)
    return Extracted(str(entry.folder / _TEXT), entry.result["problem"])


def _text_of(content: bytes) -> tuple[str, str | None]:
    import pypdfium2
    from pypdfium2.raw import FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY

    try:
        with closing(pypdfium2.PdfDocument(content)) as document:
            pages = [_page_text(page) for page in document]
    except pypdfium2.PdfiumError as error:
        if error.err_code in (FPDF_ERR_PASSWORD, FPDF_ERR_SECURITY):
            return "", "is encrypted; save a copy without the password"
        return "", "is damaged, or no PDF; fetch it again"
    text = _with_whole_words("\n\n".join(filter(None, pages)))
    if _has_damaged_stream(content):
        return text, "is damaged inside, so some of its text may be missing; fetch it again"
    if not text:
        return "", "has no text layer, as in a scan; run OCR on it, such as ocrmypdf"
    if missing := [str(number) for number, page in enumerate(pages, 1) if page is None]:
        named = ", ".join(missing[:_MOST_PAGES_NAMED]) + (", ..." if missing[_MOST_PAGES_NAMED:] else "")
        where = f"{len(missing):,} of its {len(pages):,} pages ({named})"
        return text, f"has no text layer on {where}, as in a scan; run OCR on it, such as ocrmypdf --redo-ocr"
    return text, None


def _has_damaged_stream(content: bytes) -> bool:
    """Check the compressed streams. PDFium reads a damaged one as far as it can, and reports nothing."""
    # A file that opens without a password may still have encrypted streams.
    if b"/Encrypt" in content:
        return False
    for start in _COMPRESSED_STREAM.finditer(content):
        stream, packed = zlib.decompressobj(), content[start.end() : content.find(b"endstream", start.end())]
        try:
            for at in range(0, len(packed), _BLOCK):
                stream.decompress(packed[at : at + _BLOCK])
        except zlib.error:
            return True
        if packed.strip() and not stream.eof:
            return True
    return False


def _page_text(page: Any) -> str | None:
    """Return a page's text, or None if the page shows something that cannot be read as text."""
    with closing(page), closing(page.get_textpage()) as layer:
        text = "\n".join(line.rstrip() for line in layer.get_text_range().split("\r\n")).strip()
        if len(text) <= _STAMP_CHARACTERS:
            return None if _is_picture(page, has_text=bool(text)) else text
        return None if 4 * len(_NO_CHARACTER.findall(text)) > len(text) else text


def _is_picture(page: Any, *, has_text: bool) -> bool:
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    shapes = list(page.get_objects())
    boxes = [each.get_bounds() for each in shapes if each.type == FPDF_PAGEOBJ_IMAGE]
    if not has_text:
        return bool(boxes) or len(shapes) > _MANY_SHAPES
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(2 * covered > page.get_width() * page.get_height())


def _with_whole_words(text: str) -> str:
    """Join a word that is broken over two lines if the document also has it whole. Otherwise keep its hyphen."""
    words = set(re.findall(r"\w+", text.lower()))

    def mended(broken: re.Match[str]) -> str:
        whole = broken[1] + broken[2]
        return whole if broken[2] and whole.lower() in words else f"{broken[1]}-\n{broken[2]}"

    return _NO_CHARACTER.sub("", _BROKEN_WORD.sub(mended, text).replace("\ufffe", "-\n"))
