"""`ftpipe predict` gives the user's table back: without the added columns, the output equals the input.

The tables are drawn from seeds, and read back by other readers than ftpipe's. The model echoes each prompt, so that a
prediction shows which row it belongs to, and holds every character that a prompt can.
"""

import codecs
import csv
import errno
import gc
import io
import json
import math
import os
import random
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from itertools import product
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from ftpipe import FtpipeError
from ftpipe.commands.predict import GenerationOptions
from ftpipe.commands.predict_file import predict_file
from ftpipe.data.prompt_format import PromptFormat
from ftpipe.inference.loaded_model import LoadedModel
from ftpipe.open_model import open_model
from ftpipe.scorers.calibration import Calibration
from ftpipe.training.generation_options import Completion
from tests.data.reading import read
from tests.support import Recorder, inside, tiny_tokenizer

SEEDS = range(12)
WORDS = ["a", "Größe", "007", "1,50", "x;y", "a|b", "a\tb", 'say "hi"', "two\nlines", "NA", "<r>&</r>", "it's", "€"]
FORMULAS = ["=SUM(1,2)", "- one", "@ada", "+49 30"]
# The model turns this into a character that no legacy encoding has.
SNOW = "snowman"


@pytest.fixture(scope="module")
def _opened(model_folder, tmp_path_factory):
    with inside(folder := tmp_path_factory.mktemp("echo")):
        overrides = ["device=cpu", f"cache={folder / 'cache'}"]
        with open_model(str(model_folder), overrides, (), needs_answers=False, is_scoped=False) as model:
            pass
    return model, tiny_tokenizer(), model.prompt_format._encoder


@pytest.fixture
def predict(_opened, workspace, monkeypatch):
    """Answer a file with a model that echoes, and return what the command said."""
    model, tokenizer, encoder = _opened

    def echo(_, prompts, *rest):
        texts = [tokenizer.decode(each.ids).removeprefix("<|im_start|>user\n") for each in prompts]
        answers = [tokenizer.encode(answer_to(text.split("<|im_end|>")[0]) + "<|im_end|>") for text in texts]
        return [Completion(tokens, [-0.01] * len(tokens)) for tokens in answers]

    monkeypatch.setattr(LoadedModel, "generate", echo)
    monkeypatch.setattr(PromptFormat, "_encoder", encoder)

    def run(path, out, options=None, column="prediction", **settings):
        config = model.context.config
        data = replace(config.data, path=path, broken_rows="skip", **settings)
        context = replace(model.context, config=replace(config, data=data), reporter=(told := Recorder()))
        opened = replace(model, context=context, typed=[f"data.{name}" for name in settings])
        predict_file(opened, options or GenerationOptions(), Path(out), column)
        return "\n".join(told.lines)

    return run


def answer_to(prompt):
    return (prompt or "").replace(SNOW, "☃").strip()


def text_of(draw):
    return " ".join(draw.choices([*WORDS, *FORMULAS], k=draw.randint(1, 3)))


def prompts_of(draw):
    """Some prompts, of which one in the middle is blank."""
    prompts = [f"{text_of(draw)} {at}{SNOW * (draw.random() < 0.1)}" for at in range(draw.randint(3, 8))]
    return [*prompts[:2], "", *prompts[2:]]


def table_of(draw, cell):
    """A header with unnamed and repeated columns, its rows, and the position of the prompts."""
    others = draw.sample(["", "", "Unnamed: 0", "id", "Note", "note", " Größe "], draw.choice([0, 2, 3, 5]))
    at = draw.randint(0, len(others))
    rows = [[cell(draw) for _ in others] for _ in range(9)]
    return [
        [*row[:at], prompt, *row[at:]]
        for row, prompt in zip([others, *rows], ["Prompt", *prompts_of(draw)], strict=False)
    ], at


def csv_text(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def csv_rows(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def unguarded(cell):
    assert not cell.startswith(tuple("=+-@"))
    return cell.removeprefix("'")


@pytest.mark.parametrize("seed", range(30))
def test_a_csv_file_keeps_its_cells_separator_line_ends_and_encoding(predict, seed):
    draw = random.Random(seed)
    (header, *rows), at = table_of(draw, lambda draw: draw.choice(["", " x ", text_of(draw), text_of(draw)]))
    width, ending = len(header), draw.choice(["\n", "\r\n"])
    delimiter = draw.choice(",;\t|") if width > 1 else ","
    mark, codec = draw.choice(
        [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"", "cp1252"), (codecs.BOM_UTF16_BE, "utf-16-be")]
    )
    titles = draw.choice([[], [["Größen"]], [["Größen", *[""] * (width - 1)], [""] * width]]) if width > 1 else []
    rows.insert(1, [])
    if width > 1:
        rows.append([*rows[0], "after a stray separator"])
    rows[0][at] += " Größe"
    separator = draw.choice(["", f"sep={delimiter}{ending}"])
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    text = separator + csv_text([*titles, header, *rows], delimiter=delimiter, lineterminator=ending, quoting=quoting)
    Path("in.csv").write_bytes(mark + text.removesuffix(draw.choice(["", ending])).encode(codec))

    said = predict("in.csv", "out.csv", encoding=codec)

    if codec == "cp1252" and SNOW in text:
        mark, codec = (codecs.BOM_UTF16_LE, "utf-16-le") if separator else (codecs.BOM_UTF8, "utf-8")
        assert "so that a spreadsheet shows every character" in said
    content = Path("out.csv").read_bytes()
    assert content.startswith(mark + separator.encode(codec))
    written = content[len(mark) :].decode(codec).removeprefix(separator)
    found = csv_rows(written, delimiter)
    assert found[: len(titles) + 1] == [*titles, [*header, "prediction"]]
    assert ("'Größen'" in said) == bool(titles) and f"prediction{ending}" in written
    for row, given in zip(rows, found[len(titles) + 1 :], strict=True):
        answer = unguarded(given.pop(width)) if given else ""
        assert given == (row or [""] * (width == 1))
        assert answer == (answer_to(row[at]) if len(row) == width else "")


def json_value(draw, depth=0):
    if depth < 2 and draw.random() < 0.3:
        items = [json_value(draw, depth + 1) for _ in range(draw.randint(0, 2))]
        return f"[{', '.join(items)}]" if draw.random() < 0.5 else json_object(dict(zip("zk", items, strict=False)))
    return draw.choice(
        ["3.10", "1e5", "-0", "null", "true", str(2**70), "0.1234567890123456789", json.dumps(text_of(draw))]
    )


def json_object(texts, space=""):
    return "{" + space + f",{space or ' '}".join(f'"{key}": {text}' for key, text in texts.items()) + space + "}"


# Keys stay in their order, and numbers in their spelling.
as_spelt = partial(json.loads, object_pairs_hook=list, parse_float=lambda text: (text,), parse_int=lambda text: (text,))


@pytest.mark.parametrize(("seed", "layout"), list(product(SEEDS[:5], ["lines", "array", "indented", "wrapped"])))
def test_a_json_file_keeps_its_text(predict, seed, layout):
    draw = random.Random(seed)
    prompts, ending, samples = prompts_of(draw), draw.choice(["\n", "\r\n"]), draw.choice([1, 2])
    rows = []
    for prompt in prompts:
        texts = {key: json_value(draw) for key in draw.sample(["id", "Z", "a b", ""], draw.randint(0, 3))}
        texts["prompt"] = json.dumps(prompt, ensure_ascii=draw.random() < 0.5)
        rows.append(
            json_object(dict(draw.sample([*texts.items()], len(texts))), f"{ending}  " * (layout == "indented"))
        )

    def text_with(rows):
        if layout == "lines":
            return ending + ending.join(rows) + ending * 2
        array = f"[{ending}" + f",{ending}".join(rows) + f"{ending}]"
        return f'{{"data": {array}, "version": 1.10}}' if layout == "wrapped" else array

    def parsed(text):
        return as_spelt(f"[{','.join(text.split(ending)[1:-2])}]" if layout == "lines" else text)

    codec = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    Path("in.json").write_bytes(text_with(rows).encode(codec))
    predict("in.json", "out.json", GenerationOptions(samples - 1, samples), encoding=codec)
    written = Path("out.json").read_bytes().decode(codec)
    found = parsed(written)
    answers = [row.pop() for row in (found[0][1] if layout == "wrapped" else found)]
    assert answers == [("prediction", answer_to(prompt) or None) for prompt in prompts for _ in range(samples)]
    assert found == parsed(text_with([row for row in rows for _ in range(samples)]))
    assert written.count("\n") == written.count(ending)


def test_lines_that_are_blank_or_broken_keep_their_places(predict):
    Path("in.jsonl").write_bytes(b'{"prompt": "a"}\n\n{"prompt": "cut\n[{"role": "user", "content": "b"}]\n{"id": 3}')
    predict("in.jsonl", "out.jsonl", columns={"prompt": "prompt"})
    assert Path("out.jsonl").read_text().split("\n") == [
        '{"prompt": "a", "prediction": "a"}',
        "",
        '{"prompt": "cut',
        '{"messages": [{"role": "user", "content": "b"}], "prediction": null}',
        '{"id": 3, "prediction": null}',
    ]
    predict("in.jsonl", "out.csv", columns={"prompt": "prompt"})
    assert csv_rows(Path("out.csv").read_text())[2] == ["", '{"prompt": "cut', "", "", ""]
    Path("in.txt").write_bytes(b"a\r\n\r\n b\r\n")
    predict("in.txt", "out.csv")
    assert csv_rows(Path("out.csv").read_text()) == [["text", "prediction"], ["a", "a"], ["", ""], [" b", "b"]]
    Path("in.csv").write_text('id,prompt\n1,Hi, you\n2\n3,"a" b\n4,c\n')
    predict("in.csv", "out.csv")
    assert Path("out.csv").read_text() == 'id,prompt,prediction\n1,Hi,," you"\n2,,\n3,"a" b,\n4,c,c\n'
    predict("in.csv", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text().split("\n")[0]) == {
        "id": "1",
        "prompt": "Hi",
        "Unnamed: 2": " you",
        "prediction": None,
    }


SHEET_CELLS = [
    (7, "000"),
    (0.15, "0%"),
    (1 / 3, "0.00"),
    (datetime(2026, 1, 5, 9, 30), "dd.mm.yyyy"),
    (True, "General"),
]


def sheet_cells(path, **options):
    book = openpyxl.load_workbook(path, **options)
    return {
        (sheet.title, cell.row, cell.column): (cell.value, cell.data_type, cell.number_format, cell.font.b)
        for sheet in book
        for row in sheet.iter_rows()
        for cell in row
        if cell.value is not None
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_a_workbook_keeps_its_types_formats_formulas_and_sheets(predict, seed):
    draw = random.Random(seed)
    rows, at = table_of(draw, lambda draw: draw.choice([*SHEET_CELLS, ("=1+2", "0.0"), text_of(draw), ""]))
    top, left = draw.choice([0, 2]), draw.choice([0, 25])
    with xlsxwriter.Workbook("in.xlsx") as book:
        other, sheet = book.add_worksheet("Notes"), book.add_worksheet("Größen & more")
        other.write_formula(0, 0, "='Größen & more'!A1", None, "kept")
        (chart := book.add_chart({"type": "bar"})).add_series({"values": "=Notes!$A$1:$A$2"})
        sheet.insert_chart("H20", chart)
        sheet.write_string(0, left, "Title" * bool(top))
        for row, cells in enumerate(rows, top):
            sheet.write_blank(row, left + len(cells) + draw.randint(0, 2), None, book.add_format({"border": 1}))
            for column, cell in enumerate(cells, left):
                if isinstance(cell, tuple):
                    result = [3] if cell[0] == "=1+2" else []
                    sheet.write(row, column, cell[0], book.add_format({"num_format": cell[1]}), *result)
                elif cell:
                    sheet.write_string(row, column, cell.replace("<r>", "<"), book.add_format({"bold": row == top}))

    predict("in.xlsx", "out.xlsx", subset="Größen & more")

    for options in ({}, {"data_only": True}, {"read_only": True}):
        before, after = sheet_cells("in.xlsx", **options), sheet_cells("out.xlsx", **options)
        added = {place: after.pop(place) for place in sorted(after.keys() - before.keys())}
        assert after == before
        (column,) = {column for _, _, column in added}
        assert column == 1 + max(column for _, _, column in before)
        answers = ["prediction", *(answer_to(row[at].replace("<r>", "<")) for row in rows[1:])]
        assert {row: cell[:2] for (_, row, _), cell in added.items()} == {
            row: (answer, "s") for row, answer in enumerate(answers, top + 1) if answer
        }
    with ZipFile("in.xlsx") as given, ZipFile("out.xlsx") as written:
        changed = [name for name in given.namelist() if given.read(name) != written.read(name)]
    assert changed == ["xl/worksheets/sheet2.xml"]


TYPED_COLUMNS = {
    "big": (pa.int64(), [2**53 + 1, -(2**63)]),
    "unsigned": (pa.uint64(), [2**64 - 1, 0]),
    "small": (pa.int8(), [1, -2]),
    "single": (pa.float32(), [0.1, 2.5]),
    "double": (pa.float64(), [0.1 + 0.2, 1e300]),
    "nanoseconds": (pa.timestamp("ns", "Europe/Berlin"), [1_700_000_000_123_456_789, 1]),
    "clock": (pa.time64("ns"), [1_000_000_001, 5]),
    "day": (pa.date32(), [date(2026, 1, 5), date(1800, 1, 1)]),
    "money": (pa.decimal128(30, 2), [Decimal("1.50"), Decimal(10**27)]),
    "hash": (pa.binary(), [b"\xff\x00", b""]),
    "kind": (pa.dictionary(pa.int8(), pa.string()), ["x", "y"]),
    "nested": (pa.struct([("a", pa.list_(pa.int16())), ("b", pa.large_string())]), [{"a": [1, None]}, {"b": "é"}]),
    "nothing": (pa.null(), [None]),
}


def read_typed(path):
    return pq.read_table(path) if path.endswith(".parquet") else pa.ipc.open_file(path).read_all()


@pytest.mark.parametrize("seed", SEEDS)
def test_parquet_and_arrow_keep_their_schema_and_values(predict, seed):
    draw = random.Random(seed)
    prompts, samples = [each or None for each in prompts_of(draw)], draw.choice([1, 2])
    columns = {
        name: pa.array(draw.choices([*values, None], k=len(prompts)), kind)
        for name, (kind, values) in draw.sample([*TYPED_COLUMNS.items()], 8)
    }
    table = pa.table({**columns, "prompt": prompts}, metadata={"by": "Ada"})
    source, out = draw.choice(["in.parquet", "in.arrow"]), draw.choice(["out.parquet", "out.arrow"])
    with (pq.ParquetWriter if source == "in.parquet" else pa.ipc.new_file)(source, table.schema) as writer:
        for batch in table.to_batches(3):
            writer.write_batch(batch)
    predict(source, out, GenerationOptions(samples - 1, samples), columns={"prompt": "prompt"})
    found, given = read_typed(out), read_typed(source).take([at for at in range(len(prompts)) for _ in range(samples)])
    assert found["prediction"].to_pylist() == [each and answer_to(each) for each in given["prompt"].to_pylist()]
    assert found.schema.remove(len(table.columns)).equals(given.schema) and found.schema.metadata[b"by"] == b"Ada"
    for name in given.column_names:
        assert found[name].equals(given[name]) or (
            name == "kind" and found[name].to_pylist() == given[name].to_pylist()
        )


def save_rows(path, rows):
    names, values = list(rows[0]), [list(row.values()) for row in rows]
    if path.endswith(("csv", "tsv")):
        text = csv_text([names, *values], delimiter="\t" if path.endswith("tsv") else ";")
        Path(path).write_text(text, "utf-8", newline="")
    elif path.endswith(("json", "jsonl")):
        Path(path).write_text(json.dumps(rows) if path.endswith("json") else "\n".join(map(json.dumps, rows)))
    elif path.endswith("xlsx"):
        book = openpyxl.Workbook()
        for row in [names, *values]:
            book.active.append(row)
        for cell in (cell for row in book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        book.save(path)
    else:
        table = pa.Table.from_pylist(rows)
        with (pq.ParquetWriter if path.endswith("parquet") else pa.ipc.new_file)(path, table.schema) as writer:
            writer.write_table(table)


def load_rows(path):
    if path.endswith(("csv", "tsv")):
        names, *rows = csv_rows(Path(path).read_bytes().decode("utf-8-sig"), "\t" if path.endswith("tsv") else ",")
        return [dict(zip(names, map(unguarded, row), strict=True)) for row in rows]
    if path.endswith("xlsx"):
        names, *rows = openpyxl.load_workbook(path, data_only=True).active.values
        return [dict(zip(names, row, strict=True)) for row in rows]
    if path.endswith(("parquet", "arrow")):
        return read_typed(path).to_pylist()
    text = Path(path).read_text("utf-8")
    return json.loads(text) if path.endswith("json") else list(map(json.loads, text.splitlines()))


SUFFIXES = ["csv", "tsv", "jsonl", "json", "xlsx", "parquet", "arrow"]


@pytest.mark.parametrize("source", SUFFIXES)
def test_converting_to_any_other_format_loses_no_cell(predict, source):
    draw = random.Random(source)
    rows = [
        {
            "Id": f"00{at}",
            "prompt": prompt,
            "Note": draw.choice(["<r>&</r>", text_of(draw)]),
            "n": at,
            "share": at + 0.25,
        }
        for at, prompt in enumerate(prompts_of(draw))
    ]
    save_rows(f"in.{source}", rows)
    for suffix in (each for each in SUFFIXES if each != source):
        predict(f"in.{source}", f"out.{suffix}")
        kind = str if {source, suffix} & {"csv", "tsv"} else lambda value: value
        found = [
            [(name, "" if value is None else value) for name, value in row.items()]
            for row in load_rows(f"out.{suffix}")
        ]
        wanted = [row | {"prediction": answer_to(row["prompt"])} for row in rows]
        assert found == [[(name, kind(value)) for name, value in row.items()] for row in wanted], suffix


@pytest.mark.parametrize("suffix", ["tsv", "jsonl", "json", "xlsx", "parquet"])
def test_a_filter_leaves_out_just_its_rows_also_the_first_and_the_last(predict, suffix):
    rows = [{"prompt": prompt, "keep": keep} for prompt, keep in zip("abcde", "nynyn", strict=True)]
    save_rows(f"in.{suffix}", rows)
    predict(f"in.{suffix}", f"out.{suffix}", filter={"keep": "y"})
    assert load_rows(f"out.{suffix}") == [row | {"prediction": row["prompt"]} for row in rows[1::2]]


def test_a_value_that_a_format_has_no_type_for_is_written_as_text(predict):
    lines = ['{"prompt": "a", "n": 9007199254740993, "x": 0.30000000000000004, "v": 3.10, "d": 0.1234567890123456789}']
    Path("in.jsonl").write_text("\n".join([*lines, '{"prompt": "b", "n": 0.5, "x": 2, "v": true, "d": 1.5}']))
    for suffix, cells in {
        "parquet": ["9007199254740993", 0.1 + 0.2, "3.10", "0.1234567890123456789"],
        "xlsx": ["9007199254740993", 0.1 + 0.2, 3.1, "0.1234567890123456789"],
        "csv": ["9007199254740993", "0.30000000000000004", "3.10", "0.1234567890123456789"],
    }.items():
        predict("in.jsonl", f"out.{suffix}")
        assert [*load_rows(f"out.{suffix}")[0].values()] == ["a", *cells, "a"]
    predict("in.jsonl", "out.json")
    assert lines[0][:-1] in Path("out.json").read_text()
    names = "nanoseconds", "clock", "day", "money"
    columns = {name: pa.array(TYPED_COLUMNS[name][1], TYPED_COLUMNS[name][0]) for name in names}
    pq.write_table(pa.table({"prompt": ["a", "b"], **columns}), "in.parquet")
    predict("in.parquet", "out.xlsx")
    assert [[row[name] for name in names] for row in load_rows("out.xlsx")] == [
        ["2023-11-14T23:13:20.123456789+01:00", "00:00:01.000000001", datetime(2026, 1, 5), 1.5],
        ["1970-01-01T01:00:00.000000001+01:00", "00:00:00.000000005", "1800-01-01", f"{10**27}.00"],
    ]


def test_a_sheet_that_is_written_anew_keeps_its_title_names_and_formats(predict):
    book = openpyxl.Workbook()
    for row in (["May"], ["id", None, "prompt", "id", "at"], [7, 0.155, "a", date(2026, 1, 5), time(9, 5)]):
        book.active.append(row)
    book.active["A3"].number_format, book.active["B3"].number_format = "000", "0%"
    book.save("in.xlsx")
    assert "It is a new workbook" in predict("in.xlsx", "out.xlsx", GenerationOptions(1, 2))
    sheet = openpyxl.load_workbook("out.xlsx")["Sheet"]
    assert list(sheet.values)[2:] == [("007", 0.155, "a", datetime(2026, 1, 5), time(9, 5), "a")] * 2
    assert (sheet["A1"].value, sheet["B4"].number_format) == ("May", "0%")
    predict("in.xlsx", "out.csv")
    assert Path("out.csv").read_text() == "May\nid,,prompt,id,at,prediction\n007,0.155,a,2026-01-05,09:05:00,a\n"
    predict("in.xlsx", "out.jsonl")
    assert [*load_rows("out.jsonl")[0]] == ["id", "Unnamed: 1", "prompt", "id.1", "at", "prediction"]


def test_an_error_and_a_formula_without_a_result_reach_another_format(predict):
    book = openpyxl.Workbook()
    for row in (["prompt", "found", "joined"], ["a", "#N/A", '=A2&"!"']):
        book.active.append(row)
    book.save("in.xlsx")
    predict("in.xlsx", "out.jsonl")
    assert load_rows("out.jsonl") == [{"prompt": "a", "found": "#N/A", "joined": '=A2&"!"', "prediction": "a"}]


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        ("prompt;day\na;05.01.2026\n", ","),
        ("prompt;price\na;1.50\n", "."),
        ("prompt\tprice\na\t1.200,50\n", ","),
        ('prompt,price\na,"1,50"\n', "."),
    ],
)
def test_a_confidence_has_the_decimal_mark_of_its_file(predict, text, mark):
    Path("in.csv").write_text(text)
    predict("in.csv", "out.csv", GenerationOptions(calibration=Calibration(0, math.log(3), 10**6)))
    assert Path("out.csv").read_text().endswith(f"a{text[6]}0{mark}75\n")


def test_a_spreadsheets_ascii_file_gets_a_mark_only_for_an_answer_that_needs_one(predict):
    for prompt, ending, mark in (("a", "\r\n", ""), (SNOW, "\r\n", "\ufeff"), (SNOW, "\n", "")):
        Path("in.csv").write_bytes(f"prompt{ending}{prompt}".encode())
        predict("in.csv", "out.csv")
        assert Path("out.csv").read_bytes().decode() == f"{mark}prompt,prediction{ending}{prompt},{answer_to(prompt)}"


@pytest.mark.parametrize("source", ["csv", "jsonl"])
def test_the_guard_against_formulas_is_neither_trained_nor_prompted(predict, source):
    prompts = [*FORMULAS, "'+' adds", "=a' b", "-5"]
    save_rows(f"in.{source}", [{"question": prompt, "id": 1} for prompt in prompts])
    predict(f"in.{source}", "out.csv", column="answer")
    delimiter = ";" if source == "csv" else ","
    answers = [row[2] for row in csv_rows(Path("out.csv").read_text(), delimiter)[1:]]
    assert [answer for answer in answers if not answer.startswith("'")] == ["-5"]
    assert read("out.csv") == list(zip(prompts, prompts, strict=True))
    predict("out.csv", "again.jsonl", columns={"prompt": "answer"})
    assert [row["prediction"] for row in load_rows("again.jsonl")] == prompts


@pytest.mark.parametrize("stray", ["Z1048576", "XFD1048576", "C9"])
def test_a_stray_space_adds_no_rows_and_moves_no_column(predict, stray):
    book = openpyxl.Workbook()
    for row in (["prompt"], ["a"], [], ["b"]):
        book.active.append(row)
    book.active[stray] = " "
    book.save("in.xlsx")
    assert "Wrote 3 rows" in predict("in.xlsx", "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [sheet[each].value for each in ("B1", "B2", "B3", "B4", stray)] == ["prediction", "a", None, "b", " "]


def test_a_row_far_below_the_others_is_answered_in_its_place(predict):
    book = openpyxl.Workbook()
    for place, text in {"B1": "prompt", "B2": "a", "B900000": "b", "C900001": "#N/A"}.items():
        book.active[place] = text
    book.save("in.xlsx")
    assert "Wrote 3 rows" in predict("in.xlsx", "out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [sheet[each].value for each in ("D1", "D2", "D900000", "C900001")] == ["prediction", "a", "b", "#N/A"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("room", [2000, 31_000])
@pytest.mark.parametrize("source", ["jsonl", "xlsx"])
def test_a_full_disk_is_named_and_the_earlier_output_stays_whole(predict, source, room):
    resource = pytest.importorskip("resource")
    draw, limits = random.Random(0), resource.getrlimit(resource.RLIMIT_FSIZE)
    save_rows(f"in.{source}", [{"prompt": "a", "note": draw.randbytes(15_000).hex()} for _ in range(4)])
    Path("results").mkdir()
    for out in (Path("results", f"out.{suffix}") for suffix in SUFFIXES):
        out.write_text("earlier")
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(FtpipeError) as refusal:
                predict(f"in.{source}", out)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert f"no room to write {out.name} in {out.parent.absolute()}." in str(refusal.value)
        assert out.read_text() == "earlier" and [*out.parent.iterdir()] == [out]
        out.unlink()
    gc.collect()


def test_a_full_cache_and_a_folder_that_cannot_be_made_are_named_too(predict, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_rows("in.csv", [{"prompt": "a"}])
    with pytest.raises(FtpipeError, match=r"Cannot write out\.csv in .*in\.csv: .*another --out"):
        predict("in.csv", "in.csv/out.csv")
    monkeypatch.setattr(LoadedModel, "generate", fail)
    with pytest.raises(FtpipeError, match=r"no room to write in \S*cache\. "):
        predict("in.csv", "out.csv")
