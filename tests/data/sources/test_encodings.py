"""Text encodings: detected, named in a warning, or chosen with data.encoding."""

import codecs
import hashlib
from pathlib import Path

import pytest

from ftpipe.pipeline.digests import digest_of
from tests.data.reading import bounded, read, refusal, sources

pytestmark = pytest.mark.usefixtures("workspace")

STREAM = ("data.streaming=true", "train.max_steps=1")
POLISH = ("Proszę o pomoc, gdzie są moje książki?", "Cześć, leżą już na półce.")
FRENCH = ("Où est le café, s’il vous plaît?", "Très près de la forêt.")
SAMPLES = [
    ("cp1250", POLISH),
    ("cp1250", ("Kde jsou klíče?", "Leží na poličce, děkuji za příběh.")),
    ("cp1251", ("Как дела?", "Хорошо")),
    ("cp1252", FRENCH),
    ("cp1252", ("El año pasado", "Mañana en España")),
    ("cp1252", ("Não há informações?", "São três opções, você escolhe.")),
    ("cp1252", ("Perché è così?", "Più tardi sarà in città.")),
    ("cp932", ("鍵はどこですか?", "棚の上にあります。")),
    ("gb18030", ("钥匙在哪里?", "在架子上面,谢谢你的帮助。")),
    ("cp949", ("열쇠는 어디에 있습니까?", "선반 위에 있습니다.")),
    ("utf-16", POLISH),
    ("utf-16-le", POLISH),
]


def saved(row, codec, name="a.csv", *, mark=b"", plain_rows=0):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(mark + ("question;answer\n" + "q;a\n" * plain_rows + ";".join(row) + "\n").encode(codec))
    return name


@pytest.mark.parametrize("mode", [(), STREAM], ids=["indexed", "streamed"])
@pytest.mark.parametrize(("codec", "row"), SAMPLES)
def test_an_encoding_is_detected_and_shown_with_a_sample_on_cached_runs_too(codec, row, mode, recorder):
    saved(row, codec)
    assert [read("a.csv", *mode, reporter=recorder) for _ in range(2)] == [[row], [row]]
    first, second = recorder.warnings
    assert first == second
    assert first.startswith("a.csv is not UTF-8") and f"data.encoding={codec} " in first and row[1] in first


@pytest.mark.parametrize("text", ["plain", "🙂🙂🙂 →←≠≤", "\ufffd", "<meta charset='koi8-r'> é", "a\x01\x02\x1b$B~{"])
def test_utf8_needs_no_warning_however_odd_its_text(text, recorder):
    assert read(saved((text, "a"), "utf-8"), reporter=recorder) == [(text, "a")]
    assert not recorder.warnings


def test_the_first_accent_may_come_late():
    path = saved(POLISH, "cp1250", plain_rows=20_000)
    feed = bounded(f"data.path={path}", "train.shuffle=false", "data.eval_rows=0").train
    assert POLISH[1].encode() in feed.read(feed.length - 1, feed.length)[0].payload


def test_each_file_has_its_own_encoding_and_each_encoding_one_warning(recorder):
    rows = [POLISH, POLISH, FRENCH, POLISH]
    for number, (row, codec) in enumerate(zip(rows, ["cp1250", "cp1250", "cp1252", "utf-8"], strict=True)):
        saved(row, codec, f"set/{number}.csv")
    assert read("set", reporter=recorder) == rows
    polish, french = recorder.warnings
    assert "0.csv, like 1 other file, is not UTF-8, so it is read as Windows-1250" in polish
    assert "2.csv is not UTF-8, so it is read as Windows-1252" in french


@pytest.mark.shows("data.encoding")
def test_a_named_encoding_wins_over_detection(recorder):
    saved(("Как дела?", "Хорошо"), "cp1251")
    assert read("a.csv", "data.encoding=cp1251", reporter=recorder) == [("Как дела?", "Хорошо")]
    assert read("a.csv", "data.encoding=latin-1", reporter=recorder) == [("Êàê äåëà?", "Õîðîøî")]
    assert not recorder.warnings
    assert "is not valid ascii" in refusal("a.csv", "data.encoding=ascii")


@pytest.mark.parametrize("mode", [(), STREAM], ids=["indexed", "streamed"])
def test_a_named_encoding_wins_over_a_byte_order_mark(mode, recorder):
    saved(POLISH, "cp1250", mark=codecs.BOM_UTF8)
    assert read("a.csv", "data.encoding=cp1250", *mode, reporter=recorder) == [POLISH]
    saved(("é", "a"), "utf-8-sig")
    assert read("a.csv", "data.encoding=cp1252", *mode, reporter=recorder) == [("Ã©", "a")]
    assert "against its byte-order mark: 'Ã©;a'" in recorder.warnings[1]


@pytest.mark.parametrize(
    ("codec", "mark", "named"),
    [("utf-16-le", codecs.BOM_UTF16_LE, "utf-16-le"), ("utf-16-be", codecs.BOM_UTF16_BE, "utf-16")],
)
def test_a_mark_that_agrees_with_the_named_encoding_is_not_text(codec, mark, named, recorder):
    assert read(saved(POLISH, codec, mark=mark), f"data.encoding={named}", reporter=recorder) == [POLISH]
    assert not recorder.warnings


@pytest.mark.parametrize(
    ("row", "codec", "overrides", "was_read_right"),
    [
        (POLISH, "utf-8", [], True),
        (POLISH, "utf-16", [], True),
        (FRENCH, "cp1252", [], True),
        (POLISH, "cp1250", ["data.encoding=cp1250"], True),
        (POLISH, "utf-8-sig", ["data.encoding=utf-8"], True),
        (POLISH, "cp1250", [], False),
        (FRENCH, "utf-8-sig", ["data.encoding=cp1252"], False),
    ],
)
def test_only_a_file_that_is_now_read_differently_loses_its_released_key(row, codec, overrides, was_read_right):
    content = Path(saved(row, codec)).read_bytes()
    released = digest_of([["csv"], [hashlib.sha256(content).hexdigest()]])
    (source,) = sources("data.path=a.csv", *overrides)
    assert (source.digest == released) == was_read_right
