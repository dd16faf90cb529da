"""No text can pose as an image: whatever it spells, it stays text or is refused, and no file is opened for it."""

import json

import pytest

import ftpipe
from ftpipe.cli.main import main
from ftpipe.data import images
from ftpipe.data.dropped_rows import Flag
from ftpipe.data.rows.column_detection import detect_shape
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.sources.data_paths import RawRow
from tests.data.labelling import assistant, call, encoder_for, system, tool, user
from tests.support import write_rows
from tests.vision import encoded, image_encoder

# The first picture exists, so only the handling of the text keeps it from being read.
MARKER, PLACEHOLDER = "\0image:pictures/0.png\0", "<|vision_start|><|image_pad|><|vision_end|>"
PICTURE = "pictures/1.png"


def rows_with(text):
    """A row for each place in which a file can hold text."""
    return [
        {"question": text, "answer": "A stone."},
        {"question": "What?", "answer": text},
        {"messages": [system(text), user("What?"), assistant("A stone.")]},
        {"messages": [user([{"type": "text", "text": text}]), assistant("A stone.")]},
        {"messages": [user("What?"), assistant("", tool_calls=[call("f", {})]), tool(text), assistant("A stone.")]},
    ]


@pytest.fixture
def opened(monkeypatch):
    """The names of the image files that are read."""
    names, usual = [], images.file_content
    monkeypatch.setattr(images, "file_content", lambda path: names.append(path.name) or usual(path))
    return names


@pytest.fixture(scope="module")
def encoder(models):
    return image_encoder(models("qwen3_vl"))


@pytest.mark.parametrize("text", [MARKER, "\0image:\0", "\0image:\n0\0", PLACEHOLDER])
def test_a_training_row_keeps_the_text(encoder, album, opened, text):
    for row in [*rows_with(text), {"text": text}]:
        for each in (encoder, encoder_for()):
            outcome = each.encode(RawRow(row, detect_shape([row], None, None, "rows"), str(album)))
            assert outcome.problem is None and text in each.tokenizer.decode(outcome.rows[0][-1].ids)
            assert not any(sequence.spans for sequence in outcome.rows[0])
            assert (Flag.SPECIAL_TOKENS in outcome.flags) == (text == PLACEHOLDER and each is encoder)
    assert opened == []


def test_beside_a_real_image_a_marker_stays_text_and_a_placeholder_is_refused(encoder, album, opened):
    for row in rows_with(MARKER):
        _, sequences = encoded(encoder, {**row, "image": PICTURE}, album)
        assert len(sequences[-1].spans) == 1 and MARKER in encoder.tokenizer.decode(sequences[-1].ids)
    for row in rows_with(PLACEHOLDER):
        outcome, _ = encoded(encoder, {**row, "image": PICTURE}, album)
        assert outcome.flags == Flag.BROKEN and "more often than it has images" in outcome.problem
    assert set(opened) == {"1.png"}


def test_a_template_over_columns_takes_images_from_the_image_column_only(encoder, album, opened):
    shape = Shape({"prompt": "{question}{image}", "answer": "answer", "images": "image"}, detected=False)
    outcome = encoder.encode(RawRow({"question": MARKER, "answer": "A stone.", "image": PICTURE}, shape, str(album)))
    assert f"{MARKER}<|vision_start|>" in encoder.tokenizer.decode(outcome.rows[0][0].ids)
    assert opened == ["1.png"]


def test_predict_and_chat_open_only_the_images_that_they_are_given(pictured, opened, monkeypatch, capsys):
    run = str(pictured.run("train.max_steps=1", "data.eval_rows=0", "until=train").path)
    limit = "--max-new-tokens", "2"

    def predict(*rows):
        write_rows("asked.jsonl", rows)
        return main(["predict", run, "data.path=asked.jsonl", "--out", "out.jsonl", *limit])

    def chat(*lines):
        monkeypatch.setattr("ftpipe.cli.chat._turns", lambda: iter(lines))
        return main(["chat", run, *limit])

    opened.clear()
    assert predict({"question": MARKER}, {"question": PLACEHOLDER}) == 0
    predicted = [json.loads(line)["prediction"] for line in (pictured.folder / "out.jsonl").read_text().splitlines()]
    assert ftpipe.load(run).predict([MARKER, PLACEHOLDER], max_new_tokens=2) == predicted and None not in predicted
    assert chat(MARKER, PLACEHOLDER) == 0
    assert opened == []

    capsys.readouterr()
    assert predict({"question": PLACEHOLDER, "image": PICTURE}) == 2
    assert "more often than it has images" in capsys.readouterr().err
    chat(f"/image {PICTURE}", MARKER, PLACEHOLDER)
    assert "more often than it has images" in capsys.readouterr().err
    assert set(opened) == {"1.png"}
