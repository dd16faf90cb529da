"""Whole runs on images: what is read, what runs again, what is refused, and what can be done with the result."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import ftpipe
from ftpipe.backends.torch.images import ImageEncoder
from ftpipe.cli.main import main
from ftpipe.data import images as image_files
from ftpipe.pipeline.errors import InputError
from ftpipe.reports.verdict import NextCommands
from scripts import draw_dials
from tests.released.project import printed
from tests.support import Run, chat_rows, write_rows
from tests.training.test_resume import at_step, crash
from tests.vision import conversations, own_processor, picture, plain_answers, said, summed_loss, write_conversations


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def encodings(monkeypatch):
    """Gets an item whenever one of the rows' images passes the tower."""
    passed, usual = [], ImageEncoder._forward

    def counted(self, pixels):
        probes = [self._pixels.of(each.spans[0])["pixel_values"] for each in self._pixels.probes]
        passed.extend([1] * (not any(torch.equal(each, pixels["pixel_values"]) for each in probes)))
        return usual(self, pixels)

    monkeypatch.setattr(ImageEncoder, "_forward", counted)
    return passed


def test_an_edited_image_reruns_training_and_a_moved_folder_does_not(pictured, monkeypatch):
    settings = "train.shuffle=false", "train.max_steps=1", "data.eval_rows=0", "until=train"
    read, usual = [], image_files.file_content
    monkeypatch.setattr(image_files, "file_content", lambda path: read.append(path.name) or usual(path))
    first = pictured.run(*settings)
    assert read == ["0.png", "1.png", "2.png", "3.png"]

    Path("pictures/4.png").write_text("beyond the bound")
    assert pictured.run(*settings).executed == []
    Path("moved").mkdir()
    for name in ("pictures", "data.jsonl"):
        shutil.move(name, "moved")
    settings += ("data.path=moved/data.jsonl",)
    assert pictured.run(*settings).executed == []

    picture(100, Image.open("moved/pictures/2.png").size).save("moved/pictures/2.png")
    edited = pictured.run(*settings)
    assert edited.executed == ["tokenize", "train"] and edited.losses != first.losses and edited.path != first.path
    assert edited.record["stages"]["tokenize"]["reason"] == "the images changed"
    picture(2).save("moved/pictures/2.png")
    shutil.rmtree(".ftpipe/images")
    undone = pictured.run(*settings)
    assert undone.executed == ["tokenize"] and undone.path == first.path


def test_a_broken_image_is_named_skipped_or_mended(pictured, capsys):
    Path("pictures/7.png").rename("later.png")
    settings = "data.eval_rows=0", "until=tokenize"
    with pytest.raises(
        InputError, match=r"data.jsonl, line 8: the image .*pictures/7.png is missing; .*\. Fix the row"
    ):
        pictured.run(*settings)
    assert pictured.run(*settings, "data.broken_rows=skip").record["data"]["dropped"] == {"broken": 1}
    Path("later.png").rename("pictures/7.png")
    for more in ([], ["data.broken_rows=skip"]):
        assert pictured.run(*settings, *more).record["data"]["usable"] == 12


@pytest.mark.slow_variants
@pytest.mark.parametrize("vision", ["frozen", "projector"])
def test_each_image_is_encoded_once_across_epochs_and_runs(pictured, encodings, vision):
    settings = "train.epochs=2", f"method.vision={vision}", "until=train"
    first = pictured.run(*settings)
    assert len(encodings) == 12
    pictured.run(*settings, "train.lr=1e-3", "seed=3", "method.rank=2")
    assert len(encodings) == 12

    damaged = next(Path(".ftpipe/features").glob("*/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    for kind in ("train", "evaluate"):
        shutil.rmtree(f".ftpipe/{kind}")
    assert pictured.run(*settings, "output=again").losses == first.losses and len(encodings) == 13


def test_every_source_gives_the_same_training(pictured):
    settings = "train.shuffle=false", "data.eval_rows=0", "until=tokenize", "expect.tokens=none"
    expected, rows = pictured.run(*settings).record["tokens_fingerprint"], rows_of(pictured.data)
    embedded = [{**row, "image": {"bytes": Path(row["image"]).read_bytes(), "path": None}} for row in rows]
    dataset = Dataset.from_list(embedded).cast_column("image", ImageFeature())
    dataset.to_parquet("elsewhere/rows.parquet")
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    for path in ("elsewhere/rows.parquet", "rows.csv"):
        for streaming in ("false", "true"):
            run = pictured.run(*settings, f"data.path={path}", f"data.streaming={streaming}")
            assert run.record["tokens_fingerprint"] == expected, (path, streaming)
    overrides = [each for each in pictured.overrides(*settings) if not each.startswith("data.path")]
    for data in (dataset, rows, [{**row, "image": Image.open(row["image"])} for row in rows]):
        assert ftpipe.run(overrides, data=data)["tokens_fingerprint"] == expected


def test_images_that_the_sample_does_not_show_still_count(pictured):
    write_rows(pictured.data, [*chat_rows(403), rows_of(pictured.data)[0]])
    settings = "train.epochs=1", "data.eval_rows=0", "until=tokenize"
    first = pictured.run(*settings)
    picture(100).save("pictures/0.png")
    assert (
        first.record["data"]["images"] == 1 and pictured.run(*settings).record["train_key"] != first.record["train_key"]
    )


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ("device=mlx", "device=mlx takes no images"),
        ("device.static_shapes=true", "Add device.static_shapes=false"),
        ("engine=zero3", "engine=zero3 takes no images"),
        ("export.formats=[gguf]", "The gguf export has no vision tower"),
        ("export.formats=[ollama]", "The gguf export has no vision tower"),
        ("objective=distill objective.teacher=SELF", "objective=distill takes no images"),
        ("model.name=TEXT", "data.jsonl has images, and model.name=.* reads text only"),
        ("model.name=TEXT data.max_pixels=4096", "data.max_pixels has no effect"),
        (
            "data.path=text.jsonl method.vision=tower",
            "method.vision=tower has no effect where no training row has an image",
        ),
        ("method=osft method.vision=tower", "method.vision"),
        ("data.max_length=24", "No row is left.* or lower data.max_pixels"),
    ],
)
def test_what_cannot_work_is_refused_before_training(pictured, model_folder, models, settings, refusal):
    write_rows("text.jsonl", chat_rows(8))
    settings = settings.replace("SELF", str(pictured.model)).replace("TEXT", str(model_folder)).split()
    lines = pictured.overrides(*settings, *[f"model.name={models('gemma3')}"] * ("device=mlx" in settings))
    with pytest.raises(InputError, match=refusal):
        ftpipe.run([each for each in lines if not each.startswith("device.threads")])
    assert not Path(".ftpipe/train").exists()


def test_a_column_of_images_that_is_not_read_is_named(pictured, capsys):
    def is_warned(*settings):
        pictured.run(*settings, "until=prepare")
        return "is not read as images. If it holds some, name it: " in " ".join(capsys.readouterr().err.split())

    assert not is_warned()
    for prompt in ("question", "{image}?"):
        named = f"data.columns.prompt={prompt}", "data.columns.answer=answer"
        with pytest.raises(InputError, match=r"not read as images\.\n  To show them .* data\.columns\.images=image\n"):
            is_warned(*named)
        assert not is_warned(*named, "data.columns.images=image") and not is_warned(*named, "data.check_fields=false")
    rows = rows_of(pictured.data)
    write_rows(pictured.data, [row | {"image": "https://a.invalid/photo/1"} for row in rows])
    with pytest.raises(InputError, match="the column image is not read as images"):
        is_warned()
    for more in ({"image": "ubuntu:24.04"}, {"img": "pictures/0.png"}):
        write_rows(pictured.data, [row | more for row in rows])
        assert is_warned()
    photos = [{"photo": picture(0), "question": "What?", "answer": "This."}]
    with pytest.raises(InputError, match=r"data\.columns\.images=photo"):
        ftpipe.run([f"model.name={pictured.model}"], data=photos)
    with pytest.raises(InputError, match="The column photo holds images that would not be read"):
        ftpipe.load(str(pictured.model)).predict(photos)


def test_an_edit_is_noticed_after_the_cache_has_lost_the_first_tokens(pictured):
    settings, keys = ("data.eval_rows=0", "until=tokenize"), []
    for seed in (100, 106, 112):
        picture(seed).save("pictures/0.png")
        keys.append(pictured.run(*settings).record["train_key"])
        if seed == 100:
            first = [*Path(".ftpipe/shards").iterdir(), *Path(".ftpipe/tokenize").iterdir()]
        elif seed == 106:
            for each in first:
                shutil.rmtree(each)
            assert pictured.run(*settings).record["train_key"] == keys[-1]
    assert len(set(keys)) == 3


def test_a_run_goes_on_into_images_and_notices_when_its_own_have_changed(pictured, capsys):
    write_rows(pictured.data, [*chat_rows(4), *rows_of(pictured.data)])
    write_rows("held.jsonl", rows_of(pictured.data)[-2:])
    settings = "train.shuffle=false", "train.max_steps=1", "data.eval_path=held.jsonl", "until=train"
    with pytest.raises(InputError, match="no training row has an image"):
        pictured.run(*settings, "method.vision=projector")
    assert main(["continue", str(pictured.run(*settings).path), "train.max_steps=2", "output=longer"]) == 0
    for at in (2, 11):
        picture(at + 600).save(f"pictures/{at}.png")
    assert main(["continue", "longer", "train.max_steps=3"]) == main(["eval", "longer"]) == 2
    errors = " ".join(capsys.readouterr().err.split())
    assert (
        "An image, the tokenizer or the chat template has changed" in errors
        and "A held-out image has changed" in errors
    )


def test_dpo_is_the_formula_on_plain_log_probabilities(pictured):
    write_conversations(Path())
    rows = [(each[:1], each[1:2], [said("assistant", "No idea.")]) for each in conversations()[:5]]
    write_rows(pictured.data, [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in rows])
    run = pictured.run("objective=dpo", "data.eval_rows=0", "export.formats=[merged]")
    processor = own_processor(pictured.model, "qwen3_vl")

    def margins(folder):
        model = AutoModelForImageTextToText.from_pretrained(folder)
        costs = [
            [summed_loss(model, *next(plain_answers(processor, asked + each, Path()))) for each in sides]
            for asked, *sides in rows
        ]
        return torch.tensor([(rejected - chosen).item() for chosen, rejected in costs])

    expected = -torch.nn.functional.logsigmoid(0.1 * (margins(run.path / "merged") - margins(pictured.model))).mean()
    result = json.loads(printed("eval", str(run.path), "data.path=data.jsonl", "data.split=train", "--json"))
    assert result["tuned"]["loss"] == pytest.approx(expected.item(), abs=1e-4) and expected < 0.6


@pytest.mark.slow_variants
@pytest.mark.parametrize("objective", ["kto", "grpo"])
def test_the_other_objectives_see_the_images(pictured, objective):
    write_rows(pictured.data, [{**row, "label": at % 3 > 0} for at, row in enumerate(rows_of(pictured.data))])
    Path("rewards.py").write_text(
        "def size(prompts, completions, **_):\n    assert prompts[0] == '<image>What is it?'\n"
        "    return [len(each) for each in completions]\n"
    )
    settings = [f"objective={objective}", "train.max_steps=2", "data.eval_rows=0", "until=train"]
    if objective == "grpo":
        settings += ["objective.rewards=[rewards.py:size]", "objective.samples=3", "objective.max_new_tokens=4"]
    fast, plain = (
        pictured.run(*settings),
        pictured.run(*settings, "device.fast_paths=false", "cache=other", "output=plain"),
    )
    assert [each["grad_norm"] for each in fast.metrics] == pytest.approx(
        [each["grad_norm"] for each in plain.metrics], rel=1e-3
    )
    for at in range(12):
        picture(at + 600).save(f"pictures/{at}.png")
    assert pictured.run(*settings).metrics[0]["grad_norm"] != pytest.approx(fast.metrics[0]["grad_norm"], rel=1e-3)


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", "method=qlora method.vision=tower"),
        ("gemma3", "method.vision=tower"),
        ("mistral3", "method=full method.vision=tower"),
    ],
)
def test_exports_hold_what_the_vision_weights_learnt(pictured, models, family, settings):
    formats = "[merged]" if "full" in settings else "[adapter,merged]"
    run = pictured.run(f"model.name={models(family)}", *settings.split(), f"export.formats={formats}")
    assert run.record["tokens"]["probe"][0]["media"]
    for export in run.record["exports"].values():
        assert export["check"]["status"] == "passed" and export["check"]["kl"] < 1e-6 < export["check"]["kl_learned"]
    base, merged = (
        AutoModelForImageTextToText.from_pretrained(each).state_dict() for each in (models(family), run.path / "merged")
    )
    changed = {name for name, each in base.items() if not torch.equal(each, merged[name])}
    assert all(
        any(re.search(part, name) for name in changed) for part in ("projector|merger", r"(vision_tower|visual).*\.0\.")
    )


@pytest.mark.slow
@pytest.mark.shows("data.max_pixels")
def test_using_a_run_on_images(pictured, models, capsys, monkeypatch):
    settings = [f"model.name={models('idefics3')}", "data.max_pixels=1024", "train.max_steps=2", "train.show_answers=2"]
    run = pictured.run(*settings, "eval.score=exact", "eval.max_new_tokens=4", "export.formats=[adapter,merged]")
    assert NextCommands(run.record, [], None, "run").chat()[-2:] == ["--image", "FILE"]
    assert run.record["data"]["longest"] < 60 and all(each["images"] for each in run.record["answers"])
    thumbnails = (run.path / "report.html").read_text().count('<img src="data:image/jpeg;base64,')
    assert thumbnails == 1 + len(run.record["answers"]) + len(run.record["scoring"]["mistakes"]) > 3

    # The cards' own code, through the exported processors, which must have the limit.
    shutil.copy("pictures/1.png", "picture.png")
    answers = []
    for name in ("adapter", "merged"):
        assert not AutoProcessor.from_pretrained(run.path / name).image_processor.do_image_splitting
        code = re.search(r"```python\n(.*?)```", (run.path / name / "README.md").read_text(), re.DOTALL)[1]
        capsys.readouterr()
        exec(code.replace('"."', repr(str(run.path / name))).replace("=512", "=12"), {})
        answers.append(capsys.readouterr().out.strip())
    rows = [{"question": "Your prompt", "image": each} for each in ("../picture.png", "../pictures/2.png", None)]
    write_rows("new/rows.jsonl", rows)
    assert (
        main(["predict", str(run.path), "data.path=new/rows.jsonl", "--out", "out.jsonl", "--max-new-tokens", "12"])
        == 0
    )
    predicted = [each["prediction"] for each in rows_of("out.jsonl")]
    assert answers == [predicted[0]] * 2 and len(set(predicted)) == 3
    given = [{"question": "Your prompt", "image": Image.open("picture.png")}]
    assert ftpipe.load(str(run.path)).predict(given, max_new_tokens=12) == predicted[:1]

    lines = ["Your prompt", "/new", "/image 'pictures/2.png'", "Your prompt"]
    monkeypatch.setattr("ftpipe.cli.chat._turns", lambda: iter(lines))
    capsys.readouterr()
    assert main(["chat", str(run.path), "--image", "picture.png", "--max-new-tokens", "12"]) == 0
    said_back = capsys.readouterr().out
    assert all(each in said_back for each in predicted[:2])
    assert (
        main(["chat", str(run.path), "--image", "none.png"]) == 2 and "none.png is missing" in capsys.readouterr().err
    )

    # The run folder alone is enough to evaluate and to export again.
    shutil.rmtree(".ftpipe")
    assert main(["eval", str(run.path)]) == 0 and main(["export", str(run.path), "export.formats=[merged]"]) == 0
    record = json.loads((run.path / "run.json").read_text())
    assert record["evaluations"][0]["tuned"]["loss"] == pytest.approx(run.record["eval_loss"]["after"], abs=1e-5)
    assert main(["export", str(run.path), "export.formats=[gguf]"]) == 2

    chained = pictured.run(f"model.name={run.path}", "until=train")
    assert chained.record["eval_loss"]["before"] == pytest.approx(run.record["eval_loss"]["after"], abs=1e-4)


@pytest.mark.slow
def test_a_continued_run_is_the_unbroken_one(pictured):
    settings = "train.schedule=constant", "train.warmup_steps=0", "method.vision=projector", "until=train"
    first, whole = pictured.run(*settings, "train.max_steps=1"), pictured.run(*settings, "cache=other")
    assert main(["continue", str(first.path), "train.max_steps=3", "output=longer"]) == 0
    assert Run.of({"path": "longer"}).losses == whole.losses
    stage = json.loads(Path("longer/run.json").read_text())["stages"]["train"]
    assert stage["reason"] == f"it continues {first.path.name}"


def test_inspect_and_plan(pictured, capsys):
    rows = rows_of(pictured.data)
    write_rows(pictured.data, [*rows, rows[0], *chat_rows(2)])
    assert main(["inspect", *pictured.overrides()]) == 0
    shown = capsys.readouterr().out
    assert "for 1 image (abridged)" in shown and "<|vision_start|><|image_pad|><|vision_end|>What is it?" in shown
    assert re.search(r"with images +13\n", shown) and re.search(r"duplicates +1 +\(row 13\)", shown)

    def plan():
        assert main(["plan", *pictured.overrides("train.epochs=1"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    before, run = plan(), pictured.run("train.epochs=1")
    stored = sum(each.stat().st_size for each in Path(".ftpipe/features").glob("*/*/*"))
    assert before["images"] == run.record["data"]["images"] and before["path"].endswith("-*")
    assert 0.7 * stored < before["disk"]["parts"]["features"] <= stored and before["memory"]["parts"]["vision"]
    assert {each["status"] for each in plan()["stages"].values()} == {"cached"} and Path(plan()["path"]).samefile(
        run.path
    )
    for at in range(12):
        picture(at + 100).save(f"pictures/{at}.png")
    assert plan()["stages"]["train"]["status"] == "will run"


def test_the_recipes_pictures_are_what_the_script_draws(tmp_path):
    draw_dials.write(tmp_path)
    for split in ("train", "eval"):
        rows = rows_of(tmp_path / f"{split}.jsonl")
        assert rows == rows_of(draw_dials.FOLDER / f"{split}.jsonl")
        for row in rows:
            new, kept = (Image.open(each / row["image"]).convert("RGB") for each in (tmp_path, draw_dials.FOLDER))
            assert new.tobytes() == kept.tobytes()


def test_a_run_that_failed_before_its_first_step_leaves_its_output_to_another(pictured, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 1, crash)
        pictured.run("output=out", "until=train")
    assert list(Path("out/probe_images").iterdir()) and list(Path("out/tokenizer").glob("*processor*"))
    texts = write_rows("texts.jsonl", chat_rows(12))
    run = pictured.run("output=out", "until=train", f"data.path={texts}", "train.max_steps=1")
    fresh = pictured.run("output=fresh", "until=train", f"data.path={texts}", "train.max_steps=1")
    assert run.record["status"] == "done" and run.record["written"].keys() == fresh.record["written"].keys()
    assert not [*Path("out").glob("probe_images/*"), *Path("out/tokenizer").glob("*processor*")]


@pytest.mark.slow
@pytest.mark.parametrize("named_by", ["data.images_dir", "data.path"])
def test_a_shared_sweep_keeps_two_folders_of_pictures_apart(pictured, named_by):
    for folder, rows in {"a": "rows.jsonl", "b": "other.jsonl"}.items():
        shutil.copytree("pictures", f"{folder}/set/pictures")
        shutil.copy("data.jsonl", f"{folder}/set/{rows}")
    picture(100).save("b/set/pictures/0.png")
    swept = "a/set,b/set" if named_by == "data.images_dir" else "a/set/rows.jsonl,b/set/other.jsonl"
    settings = "train.max_steps=1", "train.shuffle=false", "data.eval_rows=0", "until=train", f"{named_by}={swept}"
    assert main(["-m", *pictured.overrides(*settings)]) == 0
    Path("shared.yaml").write_text(printed("share", "runs"))
    Path(pictured.model.name).symlink_to(pictured.model)
    assert main(["+recipe=shared.yaml", "device=cpu", "device.precision=fp32", "until=train", "output=again"]) == 0
    before, again = ({each.name.partition("-")[2] for each in Path(out).glob("*-*")} for out in ("runs", "again"))
    assert before == again and len(again) == 2


@pytest.mark.slow
def test_the_card_of_a_qlora_adapter_leaves_the_tower_unquantized_as_training_did(pictured, models):
    adapter = pictured.run(f"model.name={models('idefics3')}", "method=qlora", "train.max_steps=1").path / "adapter"
    code = re.search(r"```python\n(.*?)content = ", (adapter / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace('"."', repr(str(adapter))), names := {})
    in_4_bits = [name for name, each in names["model"].named_parameters() if type(each).__name__ == "Params4bit"]
    assert len(in_4_bits) == 7 * names["model"].config.text_config.num_hidden_layers
    assert all(".text_model." in name for name in in_4_bits)
