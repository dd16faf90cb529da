"""Text encodings: UTF-8 and marked files are read, and any other only if chardet is sure or the user names it."""

import codecs
import hashlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ftpipe import InputError
from ftpipe.pipeline.digests import digest_of
from tests.data.reading import bounded, read, refusal, sources

pytestmark = pytest.mark.usefixtures("workspace")

STREAM = ("data.streaming=true", "train.max_steps=1")
POLISH = ("Proszę o pomoc, gdzie są moje książki?", "Cześć, leżą już na półce.")
FRENCH = ("Où est le café, s’il vous plaît?", "Très près de la forêt.")
UNSURE = [
    ("cp1250", POLISH),
    ("cp1250", ("Who wrote it?", "Dvořák")),
    ("cp1251", ("Как дела?", "Хорошо")),
    ("cp1252", FRENCH),
    ("cp1252", ("El año pasado", "Mañana en España")),
    ("cp1252", ("<meta charset='koi8-r'>", "Très près de la forêt.")),
    ("mac_roman", FRENCH),
    ("cp850", ("Wie groß ist die Tür?", "Größer als üblich für Häuser.")),
    ("cp932", ("鍵はどこですか?", "棚の上にあります。")),
    ("gb18030", ("钥匙在哪里?", "在架子上面,谢谢你的帮助。")),
]


def saved(row, codec, name="a.csv", *, mark=b"", plain_rows=0):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(mark + ("question;answer\n" + "q;a\n" * plain_rows + ";".join(row) + "\n").encode(codec))
    return name


@pytest.mark.parametrize("mode", [(), STREAM], ids=["indexed", "streamed"])
@pytest.mark.parametrize(("codec", "row"), UNSURE)
def test_an_unsure_encoding_is_refused_each_time_and_the_right_one_is_offered(codec, row, mode):
    first, second = (refusal(saved(row, codec), *mode) for _ in range(2))
    assert first == second and first.startswith("a.csv, line 2 is not UTF-8")
    offers = re.findall(r"^  (data\.encoding=\S+) +'(.*)'$", first, re.MULTILINE)
    override = next(override for override, words in offers if all(word in " ".join(row) for word in words.split()))
    assert read("a.csv", override, *mode) == [row]


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"])
def test_unicode_is_read_without_a_word(codec, recorder):
    assert read(saved(POLISH, codec), reporter=recorder) == [POLISH]
    assert recorder.lines == recorder.warnings == []


def test_an_encoding_is_taken_where_chardet_is_sure():
    text = (
        "ファイルを開くことができません。設定を確認してから、もう一度実行してください。これはエラーではありません。\n"
    )
    Path("a.txt").write_bytes(text.encode("euc_jp") * 3)
    assert read("a.txt") == [text * 3]


@pytest.mark.parametrize(
    "text", ["plain", "🙂🙂🙂 →←≠≤", "\ufffd", "<meta charset='koi8-r'> é", "a\x01\x02\x1b$B~{", "+AGE- é"]
)
def test_utf8_is_read_however_odd_its_text(text):
    assert read(saved((text, "a"), "utf-8")) == [(text, "a")]


def test_utf8_with_zero_bytes_is_still_utf8():
    Path("a.txt").write_bytes(b"abc,\0def\n" * 3)
    assert read("a.txt") == ["abc,\0def\n" * 3]


def test_utf8_does_not_load_chardet():
    code = "import sys; from ftpipe.data.sources.file_formats import encoding_of as of; "
    code += "print(of('a.csv', None, head_only=False).codec, 'chardet' in sys.modules)"
    saved(POLISH, "utf-8")
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["utf-8", "False"]


def test_the_first_accent_may_come_late():
    path = saved(POLISH, "cp1250", plain_rows=20_000)
    assert "a.csv, line 20002 is not UTF-8" in refusal(path)
    feed = bounded(f"data.path={path}", "data.encoding=cp1250", "train.shuffle=false", "data.eval_rows=0").train
    assert POLISH[1].encode() in feed.read(feed.length - 1, feed.length)[0].payload


def test_a_stray_byte_in_utf8_is_refused_with_the_way_to_skip_its_row():
    Path("a.csv").write_bytes("question;answer\né;a\nq;".encode() + b"\x92\n")
    assert "line 3 is not UTF-8" in refusal("a.csv") and "data.encoding=utf-8 data.broken_rows=skip" in refusal("a.csv")
    good, broken = read("a.csv", "data.encoding=utf-8")
    assert good == ("é", "a") and broken.startswith("a.csv, line 3")


@pytest.mark.shows("data.encoding")
def test_a_named_encoding_is_followed():
    saved(("Как дела?", "Хорошо"), "cp1251")
    assert read("a.csv", "data.encoding=cp1251") == [("Как дела?", "Хорошо")]
    assert read("a.csv", "data.encoding=latin-1") == [("Êàê äåëà?", "Õîðîøî")]
    assert "is not valid ascii" in refusal("a.csv", "data.encoding=ascii")
    assert read(saved(POLISH, "cp1250", mark=codecs.BOM_UTF8), "data.encoding=cp1250") == [POLISH]


def test_the_refusal_names_the_other_files_that_the_setting_would_cover():
    saved(POLISH, "cp1250", "set/a.csv")
    saved(FRENCH, "cp1252", "set/b.csv")
    assert "convert any that differ: b.csv" in refusal("set")


def test_a_named_encoding_does_not_garble_the_unicode_files_of_a_folder(recorder):
    for number, codec in enumerate(["cp1250", "utf-8", "utf-8-sig", "utf-16"]):
        saved(POLISH, codec, f"set/{number}.csv")
    assert "0.csv, line 2 is not UTF-8" in refusal("set")
    assert read("set", "data.encoding=cp1250", reporter=recorder) == [POLISH] * 4
    (note,) = recorder.lines
    assert "not as data.encoding=cp1250" in note and re.findall(r"(\d)\.csv", note) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("codec", "mark", "named"),
    [("utf-16-le", codecs.BOM_UTF16_LE, "utf-16-le"), ("utf-16-be", codecs.BOM_UTF16_BE, "utf-16")],
)
def test_a_mark_that_agrees_with_the_named_encoding_is_not_text(codec, mark, named, recorder):
    assert read(saved(POLISH, codec, mark=mark), f"data.encoding={named}", reporter=recorder) == [POLISH]
    assert not recorder.lines


@pytest.mark.parametrize(
    ("row", "codec", "overrides", "keyed"),
    [
        (POLISH, "utf-8", [], None),
        (POLISH, "utf-16", [], None),
        (FRENCH, "cp1252", [], None),
        (POLISH, "cp1250", ["data.encoding=cp1250"], None),
        (POLISH, "utf-8-sig", ["data.encoding=utf-8"], None),
        (POLISH, "cp1250", [], "cp1250"),
        (FRENCH, "utf-8", ["data.encoding=cp1252"], "utf-8"),
    ],
)
def test_only_a_file_that_is_now_read_differently_loses_its_released_key(row, codec, overrides, keyed):
    content = Path(saved(row, codec)).read_bytes()
    released = digest_of([["csv"], [hashlib.sha256(content).hexdigest()]])
    (source,) = sources("data.path=a.csv", *overrides)
    assert source.digest == (digest_of([released, [keyed]]) if keyed else released)


def test_a_run_that_was_trained_on_a_guess_keeps_it(pipeline, monkeypatch):
    rows = "".join(f"{POLISH[0]} {number};{POLISH[1]}\n" for number in range(30))
    Path(path := pipeline.folder / "old.csv").write_bytes(f"question;answer\n{rows}".encode("cp1250"))
    command = (f"data.path={path}", "train.max_steps=1", "output=old", "until=train")
    with monkeypatch.context() as earlier:
        earlier.setattr("ftpipe.data.sources.source_notes._refuse_guessed_encoding", lambda source: None)
        trained = pipeline.run(*command)
    assert pipeline.run(*command).record["train_key"] == trained.record["train_key"]
    with pytest.raises(InputError, match="cannot be told for sure"):
        pipeline.run(*command, "output=new")
