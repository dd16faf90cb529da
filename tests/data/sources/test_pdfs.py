"""PDFs, as matplotlib writes them: read as text, or refused with the cause."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from tests.data.reading import read, refusal

pytestmark = pytest.mark.usefixtures("workspace")

FIRST, SECOND = "Dvořák’s office is in the first café.", "Привет, мир."
SCAN, STAMPED_SCAN = object(), object()


def write_pdf(name, *pages):
    Path(name).parent.mkdir(exist_ok=True)
    with rc_context({"pdf.fonttype": 42}), PdfPages(name) as file:
        for page in pages:
            figure = Figure((4, 4))
            if not isinstance(page, str):
                figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[]).imshow(np.eye(8))
            if page is not SCAN:
                figure.text(0.1, 0.5, "Scanned by a phone" if page is STAMPED_SCAN else page)
            file.savefig(figure)
    return name


def test_a_pdf_is_one_document_alone_streamed_or_in_a_folder():
    write_pdf("docs/b.pdf", FIRST, "", SECOND)
    Path("docs/a.md").write_text("# Title")
    text = f"{FIRST}\n\n{SECOND}"
    assert read("docs/b.pdf") == read("docs/b.pdf", "data.streaming=true", "train.max_steps=1") == [text]
    assert read("docs") == ["# Title", text]


def test_a_word_at_the_end_of_a_line_is_joined_only_if_it_is_known_whole():
    write_pdf("a.pdf", "A document is a docu-\nment that is self-\ncontained.")
    assert read("a.pdf") == ["A document is a document that is self-\ncontained."]


def test_the_text_is_extracted_once_for_each_content(monkeypatch):
    write_pdf("docs/a.pdf", FIRST)
    assert read("docs") == [FIRST]
    monkeypatch.delattr("pypdfium2.PdfDocument")
    Path("docs/a.pdf").rename("docs/moved.pdf")
    Path("docs/new.md").write_text("New.")
    assert read("docs") == [FIRST, "New."]


@pytest.mark.parametrize("scan", [SCAN, STAMPED_SCAN], ids=["plain", "stamped"])
def test_scanned_pages_are_refused_unless_they_are_skipped(scan, recorder):
    assert "all.pdf has no text layer, as in a scan; run OCR" in refusal(write_pdf("all.pdf", scan))
    message = refusal(write_pdf("some.pdf", FIRST, scan, SECOND))
    assert "no text layer on 1 of its 3 pages (2)" in message and "data.broken_rows=skip" in message
    assert read("some.pdf", "data.broken_rows=skip", reporter=recorder) == [f"{FIRST}\n\n{SECOND}"]
    assert "1 of its 3 pages (2)" in recorder.warnings[0]


def test_damage_inside_a_pdf_that_still_opens_is_refused(recorder):
    content = Path(write_pdf("a.pdf", FIRST, SECOND)).read_bytes()
    at = content.index(b"stream\n") + 30
    Path("a.pdf").write_bytes(content[:at] + bytes(40) + content[at + 40 :])
    assert "a.pdf is damaged inside" in refusal("a.pdf")
    assert read("a.pdf", "data.broken_rows=skip", reporter=recorder) == [SECOND]
    assert "damaged inside" in recorder.warnings[0]


def test_damaged_and_encrypted_pdfs_are_refused_by_name():
    content = Path(write_pdf("docs/good.pdf", FIRST)).read_bytes()
    Path("docs/cut.pdf").write_bytes(content[: len(content) // 2])
    Path("docs/page.pdf").write_text("<html>Not found</html>")
    # The empty password does not fit these keys.
    keys = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >> " % (b"11" * 32, b"22" * 32)
    Path("docs/locked.pdf").write_bytes(content.replace(b"trailer\n<< ", b"trailer\n<< " + keys))
    message = refusal("docs")
    assert all(each in message for each in ("cut.pdf is damaged", "page.pdf is damaged", "locked.pdf is encrypted"))
    assert read("docs", "data.broken_rows=skip") == [FIRST]
