"""Rows with images, as users write them, against the model's own processor."""

import base64
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image

from ftpipe.data.dropped_rows import Flag
from ftpipe.data.images import as_file, decoded, picture_of, size_of
from ftpipe.data.rows.column_detection import detect_shape
from ftpipe.models.image_processor import Processor
from ftpipe.pipeline.errors import InputError
from ftpipe.training.prefix_tree import build_forest
from tests.data.labelling import encoder_for
from tests.vision import (
    FAMILIES,
    conversations,
    encoded,
    image_encoder,
    own_processor,
    picture,
    plain_answers,
    processor_files,
    said,
)


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def chat(*content, **columns):
    content = content[0] if len(content) == 1 and isinstance(content[0], str) else list(content)
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A stone."}], **columns}


PATH, CONTENT, ASKED = "pictures/0.png", saved(picture(0)), {"type": "text", "text": "What?"}
BASE64 = base64.b64encode(CONTENT).decode()
SPELLINGS = {
    "OpenAI": chat({"type": "image_url", "image_url": {"url": PATH, "detail": "low"}}, ASKED),
    "OpenAI, data URL": chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}, ASKED),
    "Responses": chat({"type": "input_image", "image_url": PATH}, {"type": "input_text", "text": "What?"}),
    "TRL": chat({"type": "image"}, ASKED, images=[PATH]),
    "TRL, with indices": chat({"type": "image", "index": 0, "text": None}, {**ASKED, "index": None}, images=[PATH]),
    "TRL, plain strings": chat("What?", image=PATH),
    "TRL, prompt and completion": {"prompt": "What?", "completion": "A stone.", "images": [PATH]},
    "datasets": {"question": "What?", "answer": "A stone.", "image": {"bytes": CONTENT, "path": "gone.png"}},
    "LLaMA-Factory": chat("<image>What?", images=[PATH]),
    "LLaVA": {
        "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A stone."}],
        "image": PATH,
    },
    "Axolotl, path": chat({"type": "image", "path": PATH}, ASKED),
    "Axolotl, url": chat({"type": "image", "url": PATH}, ASKED),
    "Axolotl, base64": chat({"type": "image", "base64": BASE64}, ASKED),
    "Anthropic": chat(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, ASKED
    ),
    "Gemini": chat({"inline_data": {"mime_type": "image/png", "data": BASE64}}, {"text": "What?"}),
    "Ollama": {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}, chat("")["messages"][1]]},
    "an image folder": {"file_name": PATH, "question": "What?", "answer": "A stone."},
    "from Windows": {"image_path": PATH.replace("/", "\\"), "question": "What?", "answer": "A stone."},
    "a list in a cell": {"images": f"['{PATH}']", "question": "What?", "answer": "A stone."},
    "one part for both": chat({"image": PATH, "text": "What?"}),
    "a message's own, with a tag": {
        "messages": [{"role": "user", "content": "<image>What?", "images": [PATH]}, chat("")["messages"][1]]
    },
    "beside its file's name": chat({"type": "image", "path": PATH}, ASKED, file_name="0.png"),
    "beside an empty column": chat("What?", images=None, image=PATH),
    "parts with values": chat({"type": "image_url", "value": PATH}, {"type": "text", "value": "What?"}),
    "xtuner": chat({"type": "image_url", "image_url": {"url": PATH}}, {"type": "text", "text": "<IMG_CONTEXT>What?"}),
    "xtuner, with a column": chat("<IMG_CONTEXT>What?", image=PATH),
    "a part and its tag": chat({"type": "text", "text": "<image>What?"}, {"type": "image", "path": PATH}),
    "named twice": chat({"type": "image", "path": PATH}, ASKED, images=[PATH]),
}


@pytest.fixture(scope="module")
def encoder(models):
    return image_encoder(models("qwen3_vl"))


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_labels_and_pixels_are_the_processors(models, album, family):
    encoder, processor = image_encoder(models(family)), own_processor(models(family), family)
    ours = Processor(processor_files(models(family)))
    for messages in conversations():
        _, sequences = encoded(encoder, {"messages": messages}, album)
        answers = list(plain_answers(processor, messages, album))
        inputs, last = answers[-1][0], sequences[-1]
        assert last.ids.tolist() == inputs["input_ids"][0].tolist()
        labelled = [token for each in sequences for token in each.ids[each.loss_mask].tolist()]
        assert labelled == [token for _, labels in answers for token in labels[labels != -100].tolist()]
        if last.spans:
            pixels = ours.pixels(list(map(picture_of, last.spans)))
            assert torch.equal(pixels["pixel_values"], inputs["pixel_values"])
            assert ours.image_tokens(last.ids, last.spans).tolist() == (last.ids == ours.token_id).tolist()


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_row(encoder, album, name):
    _, (expected,) = encoded(encoder, {"messages": [said("user", 0, "What?"), said("assistant", "A stone.")]}, album)
    outcome, (found,) = encoded(encoder, SPELLINGS[name], album)
    assert not outcome.flags and found.ids.tolist() == expected.ids.tolist()
    assert found.spans == expected.spans and len(found.spans) == 1


def test_a_columns_images_go_to_their_places_in_order_or_by_index(encoder, album):
    def digests(row):
        return [each.digest for each in encoded(encoder, row, album)[1][-1].spans]

    both = [PATH, "pictures/1.png"]
    first, second = digests(chat("<image> or <image>?", images=both))
    assert first != second and digests(chat("Which?", images=both)) == [first, second]
    assert digests(chat({"type": "image", "index": 1}, {"type": "image", "index": 0}, images=both)) == [second, first]
    pair = {"prompt": "What?", "chosen": "A stone.", "rejected": "No.", "images": both}
    assert [[own.digest for own in each.spans] for each in encoded(encoder, pair, album)[1]] == [[first, second]] * 2


def test_text_that_only_looks_like_an_image_stays_text(encoder, album):
    for row in (
        chat("What is <image> in SVG?"),
        chat("docker run <image>", image="ubuntu:24.04"),
        chat("Who?", image_url="https://a.invalid/1.jpg?w=2"),
        chat("Who?", image={"url": "https://a.invalid/1", "alt": "A"}),
        chat("Which?", images=[]),
    ):
        outcome, (sequence,) = encoded(encoder, row, album)
        assert not sequence.spans and not outcome.outside
        assert row["messages"][0]["content"] in encoder.tokenizer.decode(sequence.ids)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (chat("What?", image="pictures/none.png"), "pictures/none.png is missing"),
        (chat({"type": "image", "path": "rows.jsonl"}), "rows.jsonl is no JPEG, PNG"),
        (chat({"type": "image", "path": "pictures"}), "pictures is missing"),
        (chat({"type": "image", "path": "a" * 5000}), "the image "),
        (chat("What?", image={"bytes": CONTENT[:80]}), "an image in the row is damaged"),
        (chat("What?", image={"bytes": saved(picture(0, (640, 480)), "JPEG")[:-300]}), "is damaged"),
        (chat({"type": "image", "base64": "a"}), "is not valid base64"),
        (chat("What?", image={"bytes": saved(Image.new("1", (9500, 9500)))}), "over the limit of 89 million pixels"),
        (chat("What?", image={"bytes": saved(Image.new("1", (900, 2)))}), "is refused by the model's processor"),
        (
            chat("What?", image={"bytes": saved(picture(0), "GIF", save_all=True, append_images=[picture(6)])}),
            "several frames",
        ),
        (chat("What?", image={"bytes": saved(Image.new("F", (9, 9)), "TIFF")}), "has 32 bits for each pixel"),
        (chat("<image><image>", images=[PATH]), "1 image in its column of images, and 2 places"),
        (chat("<image>", images=[PATH, PATH]), "2 images in its column of images, and 1 place for"),
        (chat({"type": "image"}, ASKED), "0 images in its column"),
        (chat("<|image_pad|>", image=PATH), "holds <|image_pad|> more often than it has images"),
        ({"messages": [said("user", "Draw."), said("assistant", 0)]}, "an answer holds an image"),
        (
            chat({"type": "image", "url": "https://images.invalid/a.png?key=secret"}),
            "a.png is on the web; to allow downloads",
        ),
        (chat({"type": "input_audio", "input_audio": {"data": "UklGRg=="}}), "text and images only"),
        (chat({"type": "video", "path": "a.mp4"}), "text and images only"),
        (chat({"inline_data": {"mime_type": "audio/wav", "data": "UklGRg=="}}), "text and images only"),
    ],
)
def test_a_broken_row_says_why(encoder, album, row, problem):
    outcome, _ = encoded(encoder, row, album)
    assert outcome.flags == Flag.BROKEN and problem in outcome.problem and "secret" not in outcome.problem


def test_limits_and_a_model_of_text(encoder, album, monkeypatch):
    assert "this model reads text only" in encoded(encoder_for(), SPELLINGS["TRL"], album)[0].problem
    monkeypatch.setattr("ftpipe.data.images.MAX_BYTES", 10)
    assert "is over the limit of 64 MB" in encoded(encoder, SPELLINGS["TRL"], album)[0].problem


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_is_turned_as_its_exif_says(orientation, kind):
    upright = np.asarray(picture(1, (80, 48)))
    # How a camera would have stored it, by the EXIF standard's table.
    stored = upright.transpose(1, 0, 2) if orientation > 4 else upright
    stored = stored[:: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1]
    (exif := Image.Exif())[0x0112] = orientation
    content = saved(Image.fromarray(stored), kind, exif=exif, **({} if kind == "TIFF" else {"quality": 95}))
    assert size_of(content) == size_of(content, checks_pixels=True) == decoded(content).size == (80, 48)
    assert np.abs(np.asarray(decoded(content), float) - upright).mean() < 8


def test_a_photo_from_python_is_stored_upright_and_stays_as_it_is():
    (exif := Image.Exif())[0x0112] = 6
    photo = Image.open(BytesIO(saved(picture(1, (80, 48)), "JPEG", exif=exif)))
    assert decoded(as_file(photo)).size == (48, 80) and photo.size == (80, 48)


def test_transparency_greyscale_and_cmyk_look_as_they_should():
    def colour(image, kind="PNG", **options):
        return decoded(saved(image, kind, **options)).getpixel((0, 0))

    assert colour(Image.new("RGBA", (8, 8), (0, 0, 0, 0))) == colour(Image.new("LA", (8, 8))) == (255, 255, 255)
    assert colour(Image.new("P", (8, 8)), transparency=0) == (255, 255, 255)
    assert colour(Image.new("RGBA", (8, 8), (255, 0, 0, 128))) == (255, 127, 127)
    assert colour(Image.new("L", (8, 8), 90)) == colour(Image.new("I;16", (8, 8), 90 * 257)) == (90, 90, 90)
    assert colour(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG") == pytest.approx((255, 0, 0), abs=2)
    assert decoded(as_file(Image.new("CMYK", (8, 8), (0, 255, 255, 0)))).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "mistral3"])
@pytest.mark.parametrize(("overflow", "train_on"), [("turns", "answers"), ("truncate", "answers"), ("truncate", "all")])
def test_an_image_is_never_cut_or_labelled(models, album, family, overflow, train_on):
    row, encoder = (
        {"messages": conversations()[-1]},
        image_encoder(models(family), overflow=overflow, train_on=train_on),
    )
    (whole,), seen = encoded(encoder, row, album)[1], set()
    token = whole.ids[whole.spans[0].start]
    for encoder.max_length in range(8, len(whole) + 3, 3):
        for each in encoded(encoder, row, album)[1]:
            assert len(each) <= encoder.max_length and each.spans == whole.spans[: len(each.spans)]
            inside = np.zeros(len(each), bool)
            for media in each.spans:
                inside[media.start : media.stop] = True
                assert media.stop <= len(each)
            assert inside[each.ids == token].all() and not each.loss_mask[inside].any()
            seen.add(len(each.spans))
    assert seen == {0, 1, 2}


def test_rows_share_an_image_and_nothing_past_another(encoder, album):
    same, other_question, other_image = (
        encoded(encoder, {"messages": each}, album)[1][0] for each in conversations()[:3]
    )
    (image,) = same.spans
    (twin,) = encoded(
        encoder, {"messages": json.loads(json.dumps(conversations()[0]).replace("0.png", "6.png"))}, album
    )[1]
    assert twin.ids.tolist() == same.ids.tolist()
    for sequence in (twin, other_image):
        (root,) = build_forest([same, sequence], share=True)
        assert len(root.tokens) == image.start and [len(each.spans) for each in root.children] == [1, 1]
    (root,) = build_forest([same, other_question], share=True)
    assert root.spans == (image,) and not any(each.spans for each in root.children)


@pytest.mark.parametrize(
    ("family", "pixels", "tokens"),
    [("idefics3", 1024, 4), ("qwen3_vl", 512, 8), ("mistral3", 256, 2), ("gemma3", 1024, 16)],
)
def test_the_limit_on_pixels(models, album, family, pixels, tokens):
    row = chat("What?", image={"bytes": saved(picture(0, (400, 200)))})
    (sequence,) = encoded(image_encoder(models(family), max_pixels=pixels), row, album)[1]
    assert (sequence.ids == sequence.ids[sequence.spans[0].start]).sum() == tokens
    with pytest.raises(InputError, match=r"needs for any image\. Set data\.max_pixels="):
        _ = processor_files(models(family), 10).settings


def test_images_without_a_prompt_get_a_suggestion_that_works(pictured):
    with pytest.raises(InputError, match="has images in the column image, but no prompt") as refusal:
        detect_shape([{"image": PATH, "text": "A stone."}], None, None, "rows")
    assert "'data.columns.prompt={image}Describe the image.' data.columns.answer=text" in str(refusal.value)
    run = pictured.run(
        "data.columns.prompt={image}Describe it.",
        "data.columns.answer=answer",
        "data.columns.images=image",
        "until=tokenize",
    )
    assert run.record["data"]["images"] == 10
    assert "<|image_pad|><|vision_end|>Describe it." in run.record["sample"]["shown"][0][0]["text"]


@pytest.fixture
def server(workspace):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=workspace)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


@pytest.mark.shows("data.fetch_images")
def test_an_address_is_fetched_once_and_only_when_the_command_allows_it(pictured, server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (address, asked), settings = server, ("until=tokenize", "data.eval_rows=0")
    pictured.data.write_text(pictured.data.read_text().replace("pictures/", f"{address}/pictures/"))
    with pytest.raises(InputError, match=r"data.jsonl, line \d+: the image .* add data.fetch_images=true"):
        pictured.run(*settings)
    (pictured.folder / "recipe.yaml").write_text("data.fetch_images: true")
    with pytest.raises(InputError, match=r"data\.fetch_images"):
        pictured.run(*settings, "+recipe=recipe.yaml")
    assert not asked
    (pictured.folder / "pictures/3.png").rename("later.png")
    with pytest.raises(InputError, match=r"line 4: the image .*3.png cannot be downloaded \(HTTP Error 404"):
        pictured.run(*settings, "data.fetch_images=true")
    (pictured.folder / "later.png").rename("pictures/3.png")
    assert pictured.run(*settings, "data.fetch_images=true").record["data"]["images"] == 12
    assert pictured.run(*settings, "seed=5").record["data"]["images"] == 12
    assert all(asked.count(f"/pictures/{at}.png") == 1 for at in range(12) if at != 3)


def test_a_caption_that_holds_the_answer_is_named_beside_a_question_of_only_an_image():
    row = chat({"type": "image", "path": PATH}, caption="A stone. It lies by the river.")
    assert detect_shape([row], None, None, "rows").leftovers == {"caption": ["text"]}


def test_each_image_goes_to_its_own_tag_and_a_tag_too_many_is_refused(encoder, album):
    parts = [{"type": "image", "path": f"pictures/{at}.png"} for at in (0, 1)]
    tagged = {"type": "text", "text": "Is <IMG_CONTEXT> like <IMG_CONTEXT>?"}
    plain = {"messages": [said("user", "Is ", 0, " like ", 1, "?"), said("assistant", "A stone.")]}
    (expected,), (found,) = (encoded(encoder, row, album)[1] for row in (plain, chat(*parts, tagged)))
    assert found.ids.tolist() == expected.ids.tolist() and found.spans == expected.spans
    assert "1 image, and <IMG_CONTEXT> 2 times" in encoded(encoder, chat(parts[0], tagged), album)[0].problem


@pytest.mark.parametrize(
    ("asked", "answer", "tag"),
    [
        ("Where is the <ref-object>?", "Here.", "<ref-object>"),
        ("Where?", "<bbox>", "<bbox>"),
        ("?", "<bbox>1</bbox>", ""),
    ],
)
def test_a_tag_for_a_box_in_another_column_is_not_trained_as_a_word(encoder, album, asked, answer, tag):
    row = {"question": asked, "answer": answer, "image": PATH}
    outcome, _ = encoded(encoder, row | {"objects": {"ref": ["cup"], "bbox": [[4, 6, 30, 40]]}}, album)
    assert f"ms-swift's {tag}" in outcome.problem if tag else outcome.problem is None
    assert encoded(encoder, row, album)[0].problem is None
