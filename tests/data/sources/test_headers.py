"""Which line of a table is its header, in a CSV file and in a sheet."""

import csv
import io
from pathlib import Path

import openpyxl
import pytest

from ftpipe.data.sources.headers import find_header
from tests.data.reading import read, refusal
from tests.support import Recorder

pytestmark = pytest.mark.usefixtures("workspace")

KNOWN = {"question", "answer", "assistant", "text", "prompt"}


@pytest.fixture(params=["a.csv", "a.xlsx"])
def save(request):
    """Save comma-separated text as it is, or its cells in a sheet."""

    def saved(text):
        if request.param == "a.csv":
            Path("a.csv").write_text(text, encoding="utf-8")
        else:
            book = openpyxl.Workbook()
            for row in csv.reader(io.StringIO(text)):
                book.active.append(row)
            book.save("a.xlsx")
        return request.param

    return saved


@pytest.mark.parametrize(
    ("text", "line", "delimiter"),
    [
        ("text,type,role\nSorry,apology,agent\nWhich?,question,assistant\nBlue,statement,customer\n", 1, ","),
        ("said,kind\nHi,greeting\nquestion,answer\nBye,greeting\n", 1, ","),
        ("said,kind\n\nHi,greeting\n\nquestion,answer\n\nBye,greeting\n\n", 1, ","),
        ("review\nGood\n\nquestion\nBad\n", 1, ","),
        (",review\n0,Good\n1,question\n", 1, ","),
        ("id,,review\n1,a,Good\n2,b,question\n", 1, ","),
        ("id,review,,\n1,Good,a,b\n2,Bad,c,d\n", 1, ","),
        ("said;kind\nWell, question, then;a\nHi;b\nBye;c\n", 1, ";"),
        ("prompt\nHello, world\nBye, then\n", 1, ";"),
        ('prompt\n"Hello, world"\nBye\n', 1, ","),
        ('"Ticket\ntext",team\nHi,a\n', 1, ","),
        ("May\nsaid,kind\nHi,greeting\nWhy?,question\n", 2, ","),
        ("May,,\n,,\nid,said,kind\n1,Hi,greeting\n2,Why?,question\n", 3, ","),
        ("May,,,2026-05-01\nid,said,kind,by\n1,Hi,greeting,Ada\n", 2, ","),
        ("Exported, by Ada\nid;said;price\n1;Hi;1,50\n2;Ho;2,50\n", 2, ";"),
        ("May,\nquestion,answer\nWhy?,\nHow?,\n", 2, ","),
        ("Report,May\nBy,Ada\n,\nquestion,answer\nWhy?,So.\n", 4, ","),
        ("May\n\nprompt\nWhy?\n", 3, ","),
        ("sep=|\nsaid|kind\na,b|c,d\n", 2, "|"),
    ],
)
def test_only_a_line_that_is_narrower_than_the_table_or_set_apart_is_a_title(text, line, delimiter):
    header = find_header(text, KNOWN)
    assert (header.line, header.delimiter) == (line, delimiter)


def test_a_row_of_known_names_stays_a_row(save):
    name = save("text,type,role\nSorry,apology,agent\nWhich?,question,assistant\n")
    assert read(name, "data.columns.text=text") == ["Sorry", "Which?"]
    assert "role" in refusal(name)


@pytest.mark.parametrize("mode", [(), ("data.streaming=true", "train.max_steps=1")])
def test_skipped_title_lines_are_named_also_when_the_rows_are_cached(save, mode):
    name = save("Export of May,\nBy Ada,\n,\nquestion,answer\nWhy?,So.\n")
    for _ in range(2):
        assert read(name, *mode, reporter=(told := Recorder())) == [("Why?", "So.")]
        assert "4 holds the columns' names. Above it, and not read as rows: 'Export of May'; 'By Ada'." in " ".join(
            told.lines
        )


def test_a_table_without_a_header_does_not_lose_its_first_row(save):
    rows = "".join(f"Card {number} failed,{'cards' if number % 2 else 'fees'}\n" for number in range(20))
    assert "1 reads like a row, and not like the columns' names: 'Card 0 failed, fees'" in refusal(save(rows))
    assert len(read(save("prompt,answer\n" + rows))) == 20
    read(save("Hello there,greetings\n" + rows), reporter=(told := Recorder()))
    assert "1 is taken for the columns' names: 'Hello there, greetings'" in " ".join(told.lines)
    name = save("What did you ask us?,What did we say?\nWhy?,So.\n")
    assert "data.columns.prompt=NAME" in refusal(name)
    named = "data.columns.prompt=What did you ask us?", "data.columns.answer=What did we say?"
    assert read(name, *named) == [("Why?", "So.")]


def test_a_column_without_a_name_is_named_as_unused(save):
    name = save(",question,,answer\n0,Why?,Asked by Ada,So.\n")
    assert read(name) == [("Why?", "So.")]
    assert read(name, "data.columns.prompt=Unnamed: 2", "data.columns.answer=answer") == [("Asked by Ada", "So.")]


def test_the_apostrophe_before_a_formula_is_not_read_but_a_quoted_symbol_is(save):
    name = save("question,answer\n'@ada,'- one\n'+' adds,'tis so\n")
    assert read(name) == [("@ada", "- one"), ("'+' adds", "'tis so")]
