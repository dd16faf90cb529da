"""Every format, and files as people really save them."""

import csv
import gzip
import io
import json
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftpipe.data.rows.records import MAX_ROW_BYTES
from tests.data.reading import IN_FILE_ORDER, bounded, contents, pairs, read, refusal
from tests.support import chat_rows, write_rows

pytestmark = pytest.mark.usefixtures("workspace")

ROWS = [
    {"question": "Où est le café, s’il vous plaît?", "answer": 'Say "here";\n\n  then go.'},
    {"question": "NA", "answer": "null"},
    {"question": "Which agent?", "answer": "007"},
    {"question": " padded\t", "answer": "1.50"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=2)
STREAM = ("data.streaming=true", "train.max_steps=1")


def table(delimiter=",", header=("question", "answer"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *pairs(ROWS)])
    return text.getvalue()


def typed(write):
    sink = io.BytesIO()
    write(sink, pa.Table.from_pylist(ROWS))
    return sink.getvalue()


def ipc(opener):
    def write(sink, rows):
        with opener(sink, rows.schema) as writer:
            writer.write_table(rows, max_chunksize=3)

    return typed(write)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


SAME_ROWS = {
    "clean.jsonl": LINES,
    "clean.json": ARRAY,
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "clean.parquet": typed(lambda sink, rows: pq.write_table(rows, sink, row_group_size=3)),
    "stream.arrow": ipc(pa.ipc.new_stream),
    "file.arrow": ipc(pa.ipc.new_file),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.csv.gz": gzip.compress(table().encode("utf-16")),
    "frames.json.zst": zstd(ARRAY[:50].encode()) + zstd(ARRAY[50:].encode()),
    "gzip-unnamed.jsonl": gzip.compress(LINES.encode()),
    "zstd-unnamed.csv": zstd(table().encode("cp1252")),
    "unpacked.jsonl.gz": LINES,
    "padded.jsonl.gz": gzip.compress(LINES.encode()) + bytes(512),
    "UPPER.JSONL": LINES,
    "no-suffix": LINES,
    "array.jsonl": ARRAY,
    "one-line.json": json.dumps(ROWS),
    "lines.json": LINES,
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "wrapped-lines.json": '{"data": [\n' + LINES.rstrip().replace("}\n", "},\n") + "\n]}",
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.jsonl": LINES.replace("}\n", "},\n"),
    "bom.jsonl": "\ufeff" + LINES,
    "bom.json": "\ufeff" + ARRAY,
    "bom.csv": "\ufeff" + table(),
    "joined-boms.jsonl": "".join("\ufeff" + line + "\n" for line in LINES.splitlines()),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-unmarked.json": ARRAY.encode("utf-16-be"),
    "utf32.csv": table().encode("utf-32"),
    "excel-unicode.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "lines.txt": LINES,
    "cp1252.jsonl": LINES.encode("cp1252"),
    "cp1252.csv": table(";").encode("cp1252"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\r\n\t\n"),
    "no-last-newline.jsonl": LINES.rstrip(),
    "blank-lines.csv": "\n" + table().replace("null\n", "null\n\n,\n") + ",\n\n",
    "semicolons.csv": table(";"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Support answers, exported Monday\n,\n" + table(),
    "sep.csv": "sep=;\n" + table(";"),
    "names.csv": table(header=(" Question", "ANSWER ")),
    "names.jsonl": LINES.replace('"question"', '"Question "').replace('"answer"', '"ANSWER"'),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_each_way_of_saving_gives_the_same_rows(name):
    encoding = ["data.encoding=cp1252"] if name.startswith(("cp1252", "zstd-unnamed")) else []
    assert read(saved(name, SAME_ROWS[name]), *encoding) == pairs(ROWS)
    assert read(name, *encoding, *STREAM) == pairs(ROWS)


def test_an_array_may_hold_what_python_and_people_write_beyond_strict_json():
    rows = '{"question": "q", "answer": "a", "score": NaN}, {"question": "\\ud83d", "answer": "b"}'
    first, second, third = read(saved("a.json", f'[{rows}, {{"question": "r", "answer": "c", "id": {10**30}}},]'))
    assert (first, third) == (("q", "a"), ("r", "c"))
    assert "item 2: the row holds half of a character" in second


def test_text_and_markdown_files_are_documents():
    Path("docs/deep").mkdir(parents=True)
    for name, text in {"a.txt": "One,\r\ntwo.", "deep/b.md": "# Title\n", "empty.txt": "", ".hidden.txt": "no"}.items():
        saved(f"docs/{name}", text)
    assert read("docs") == ["One,\ntwo.", "# Title\n"]
    assert read("docs/a.txt") == ["One,\ntwo."]


def test_a_large_text_file_comes_whole_in_pieces_and_ends_once():
    text = "".join(f"line {number}\n" for number in range(80_000))
    pieces = contents(bounded(f"data.path={saved('book.txt', text)}", *IN_FILE_ORDER).train)
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.ends for piece in pieces] == [False, False, False, True]


@pytest.mark.parametrize("name", ["big.json", "big.jsonl"])
def test_rows_survive_the_edges_of_read_blocks(name):
    rows = [{"question": f"{number} é" * 300, "answer": 'x"\\' * (number % 900)} for number in range(1500)]
    saved(name, json.dumps(rows)) if name == "big.json" else write_rows(name, rows)
    assert read(name) == pairs(rows)


def test_folders_globs_and_lists():
    rows = chat_rows(6)
    write_rows("set/a.jsonl", rows[:2])
    write_rows("set/more/b.jsonl", rows[2:4])
    saved("set/z.csv", table(header=("user", "assistant")))
    saved("set/README.md", "Not data.")
    assert read("set") == pairs(rows[:4] + ROWS)
    assert read("set/**/*.jsonl") == pairs(rows[:4])
    assert read("[set/more,set/a.jsonl]") == pairs(rows[2:4] + rows[:2])
    assert read(write_rows("odd [1].jsonl", rows)) == pairs(rows)


GOOD = b'{"question": "q", "answer": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jsonl", GOOD + b'\n{"question": "cut\n' + GOOD, "a.jsonl, line 3: the row is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(GOOD + b"\n\n[1]\n" + GOOD), "a.jsonl.gz, line 4: the row is not a JSON object"),
        ("a.jsonl", GOOD + b'{"question": "q"}\n' + GOOD, "line 2: the row has no column answer"),
        ("a.jsonl", GOOD + b'{"question": "\\ud83d", "answer": "a"}\n' + GOOD, "line 2: the row holds half of"),
        ("a.jsonl", GOOD + '{"question": "éé", "answer": "'.encode() + b'\xff"}\n' + GOOD, "line 2: byte 33 is not"),
        ("a.json", b"[" + GOOD.strip() + b",7," + GOOD.strip() + b"]", "a.json, line 1, item 2: the row is not"),
        ("a.csv", b"Title\nquestion,answer\nq,a\nq,a,b\nq,a\n", "a.csv, line 4: the row has 3 cells"),
        ("a.csv", b'question,answer\nq,a\n"q" x,a\nq,a\n', "a.csv, line 3: the row's quotes do not pair up"),
        ("a.jsonl", GOOD + b'{"x":' + b"[" * 101 + b"]" * 101 + b"}\n" + GOOD, "line 2: the row is nested more"),
        ("a.jsonl", GOOD + b"[" * 200_000 + b"\n" + GOOD, "line 2: the row is nested more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_has_its_place_and_spares_its_neighbours(name, content, problem):
    for mode in ((), STREAM):
        before, broken, after = read(saved(name, content), "data.encoding=utf-8", *mode)
        assert before == after == ("q", "a")
        assert problem in broken


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_row_past_the_size_limit_is_refused_quickly(name):
    content = GOOD + b'{"question": "' + b"x" * MAX_ROW_BYTES + b'", "answer": "a"}\n' + GOOD
    saved(name, gzip.compress(content, 1) if name.endswith("gz") else content)
    started = time.process_time()
    assert read(name) == [("q", "a"), f"{name}, line 2: the row is over the limit of 16 MB", ("q", "a")]
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "holds no rows"),
        ("a.json", "[]", "holds no rows"),
        ("a.csv", "question,answer\n", "holds no rows"),
        ("a.jsonl", "<html>\n", "a.jsonl, line 1: the row is not valid JSON"),
        ("a.json", ARRAY.replace('"NA"', "NA"), "a.json, line 7: this is not valid JSON"),
        ("a.json", ARRAY[:-1], "ends before the array's closing ]"),
        ("a.json", '[{"question": ' + "9" * 5000 + "}]", "a.json, line 1: this is not valid JSON"),
        ("a.json", json.dumps({"question": {"0": "a", "1": "b"}, "answer": {"0": "c", "1": "d"}}), "column by column"),
        ("a.json", json.dumps({"text": ["a", "b"]}), "column by column"),
        ("a.csv", 'question,answer\n"open,a\nq,a\n', "a.csv, line 2: the row's quotes do not pair up"),
        ("a.csv", "question,answer,Answer\nq,a,b\n", "two columns are named answer"),
        ("a.csv", "q1,a1\nq2,a2\n", "Its columns are: q1, a1"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
        ("a.jsonl.zst", zstd(LINES.encode())[:-9], "damaged or cut short"),
        ("a.jsonl.zst", zstd(GOOD * 9000) + zstd(GOOD)[:-1], "damaged or cut short"),
        ("a.jsonl.gz", gzip.compress(GOOD)[:-8] + bytes(8), "damaged or cut short"),
        ("a.csv", bytes(range(256)) * 3, "does not look like text"),
        ("a.parquet", SAME_ROWS["clean.parquet"][:-9], "not a whole parquet file"),
        ("a.parquet", b"PAR1" + b"\xff" * 60 + SAME_ROWS["clean.parquet"][64:], "not a whole parquet file"),
        ("a.arrow", SAME_ROWS["stream.arrow"][:-30], "not a whole arrow file"),
        ("a.xlsx", b"PK\x03\x04", "is not a whole workbook"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_the_cause(name, content, message):
    assert message in refusal(saved(name, content))


def test_a_missing_file_or_an_idle_setting_is_refused():
    saved("mine.jsonl", LINES)
    Path("empty").mkdir()
    assert "Did you mean mine.jsonl?" in refusal("mien.jsonl")
    assert "no such file" in refusal("parts/*.jsonl")
    assert "holds no data files" in refusal("empty")
    assert "There is no data to train on" in refusal("null")
    assert "has no split test" in refusal("mine.jsonl", "data.split=test")
    assert "has no subset en" in refusal("mine.jsonl", "data.subset=en")
    assert "data.revision has no effect" in refusal("mine.jsonl", "data.revision=v1")
