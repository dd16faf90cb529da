"""Losses, gradients and answers on images, against plain transformers and peft given the processor's own outputs."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, BitsAndBytesConfig

from ftpipe.backends.torch import images
from ftpipe.backends.torch.generation import generator
from ftpipe.data.messages import Conversation, ImagePart, Message
from ftpipe.data.rows.column_roles import Shape
from ftpipe.data.sequences import TokenSequence
from ftpipe.methods.settings import MethodSettings
from ftpipe.models.loading import empty_model, load_config
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.pipeline.errors import InputError
from ftpipe.training.step_plan import FAST_PATHS, PACKING, PREFIX_SHARING, ExecutionOptions
from tests.backends.loaded import assert_same, check
from tests.planning import completions, greedy
from tests.vision import (
    FAMILIES,
    OTHERS,
    conversations,
    encoded,
    image_encoder,
    own_processor,
    plain_inputs,
    plain_loss,
    plain_twin,
    said,
    smolvlm,
    step_of,
    vision_backend,
    with_gradients,
)

CUTS = (
    ExecutionOptions(2000, False, FAST_PATHS),
    # A shared image is then a micro-batch of its own, which its questions continue.
    ExecutionOptions(1, True, FAST_PATHS),
    ExecutionOptions(400, True, ()),
)


def sequences_of(folder, album, rows=None, **settings):
    encoder = image_encoder(folder, **settings)
    return [each for messages in rows or conversations() for each in encoded(encoder, {"messages": messages}, album)[1]]


@pytest.mark.slow_variants
@pytest.mark.shows("method.vision")
@pytest.mark.parametrize(("method", "vision"), [("lora", "frozen"), ("lora", "tower"), ("full", "projector")])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_cut_matches_plain_transformers(models, album, tmp_path, family, method, vision):
    folder = models(family)
    backend = vision_backend(folder, {"name": method, "vision": vision}, tmp_path / "features")
    assert check(backend) == {} and backend.info()["vision"] == vision
    model = plain_twin(backend, folder)
    expected = with_gradients(model, plain_loss(model, own_processor(folder, family), conversations(), album))
    for backend.execution in CUTS:
        assert_same(step_of(backend, sequences_of(folder, album)), expected, 3e-4)
    # Qwen 2.5 VL reorders its projector's output, so that cannot be computed from the tower's alone.
    assert len(list(tmp_path.glob("features/*/*"))) == (0 if vision == "tower" or family == "qwen2_5_vl" else 6)
    config = json.loads((folder / "config.json").read_text())
    stats = ModelStats.of_model(empty_model("", load_config("", folder, False), False), config)
    counted = MethodSettings(name=method, vision=vision).build().count_parameters(stats)[0]
    assert counted == sum(each.numel() for name, each in backend.parameters.items() if "trainable_tokens" not in name)


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", OTHERS)
def test_other_families_match_too(models, album, tmp_path, family):
    test_every_cut_matches_plain_transformers(models, album, tmp_path, family, "lora", "projector")


def test_two_way_attention_of_another_kind_takes_padded_rows(models, album, tmp_path):
    folder = shutil.copytree(models("gemma4"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["use_bidirectional_attention"] = "vision"
    (folder / "config.json").write_text(json.dumps(config))
    backend = vision_backend(folder)
    assert check(backend).keys() == {PACKING, PREFIX_SHARING}
    model = plain_twin(backend, folder)
    expected = with_gradients(model, plain_loss(model, own_processor(folder, "gemma4"), conversations(), album))
    assert_same(step_of(backend, sequences_of(folder, album)), expected, 3e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_qlora_matches_bitsandbytes_under_peft(models, album, family):
    folder = models(family)
    backend = vision_backend(folder, {"name": "qlora", "vision": "projector"})
    spared = ["model.visual", "model.vision_tower", "model.multi_modal_projector", "lm_head"]
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": spared}
    model = plain_twin(backend, folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True, **options))
    expected = with_gradients(model, plain_loss(model, own_processor(folder, family), conversations(), album))
    assert check(backend) == {}
    assert_same(step_of(backend, sequences_of(folder, album)), expected, 1e-3)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_image_token_in_a_text_is_text_beside_any_image(models, album, family):
    backend, (pictured, *_) = vision_backend(models(family)), sequences_of(models(family), album)
    ids = np.array([5, 6, 7, pictured.ids[pictured.spans[0].start], 8, 9])
    rows = [TokenSequence(ids, np.ones(6, bool)), pictured]
    backend.execution = ExecutionOptions(1, False, ())
    apart = step_of(backend, rows)
    for backend.execution in (CUTS[0], CUTS[2]):
        assert_same(step_of(backend, rows), apart)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_self_check_finds_flat_positions_and_one_way_attention(models, monkeypatch, family):
    monkeypatch.setattr(images, "_runs", lambda marked: ())
    monkeypatch.setattr(images.ImageInputs, "_planes", lambda _, layout, *__: np.tile(layout.positions, (3, 1)))
    assert check(vision_backend(models(family))).keys() == {PACKING, PREFIX_SHARING}


def test_a_model_that_treats_features_otherwise_than_pixels_is_refused(models, monkeypatch):
    monkeypatch.setattr(images.ImageInputs, "padded", lambda *_: {})
    with pytest.raises(InputError, match="other logits for an image's features than for its pixels"):
        vision_backend(models("mistral3"))


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", FAMILIES)
def test_answers_are_those_of_transformers(models, album, family):
    folder = models(family)
    backend, encoder, processor = (
        vision_backend(folder, trains=False),
        image_encoder(folder),
        own_processor(folder, family),
    )
    model, asked = plain_twin(backend, folder).eval(), [each[:-1] for each in conversations()]
    expected, prompts = [], []
    for messages in asked:
        given = plain_inputs(processor, messages, album, prompt=True)
        written = model.generate(**given, max_new_tokens=5, do_sample=False, eos_token_id=2)
        expected.append(written[0, given["input_ids"].shape[1] :].tolist())
        encoder.images.begin_row(str(album))
        prompts.append(encoder.prompt(Shape({"messages": "messages"}, True).read({"messages": messages})))
    assert backend.check_generation(500, True) == ""
    assert greedy(backend, prompts, 5, at_once=2) == expected
    # Their common prefix, with its image, is then held apart.
    assert greedy(backend, prompts[:2], 5) == expected[:2]
    plain = backend._generator.generate
    backend._generator.generate = lambda *given: plain(*given[:-1], generator._PLAIN_STRATEGIES[0])
    assert greedy(backend, prompts, 5) == expected


@pytest.mark.slow_variants
@pytest.mark.parametrize(("family", "vision"), [("qwen3_5", "frozen"), ("qwen3_5", "tower"), ("idefics3", "tower")])
def test_the_checks_have_an_exact_answer_in_bf16(models, album, family, vision):
    backend = vision_backend(models(family), {"vision": vision}, device=("cpu", "bf16"))
    assert check(backend) == {} and backend.check_generation(500, True) == ""
    with backend._loss_model.in_float32():
        assert np.isfinite(step_of(backend, sequences_of(models(family), album, conversations()[:1]))[0])


@pytest.mark.slow
def test_the_real_smolvlm(album):
    folder, rows = smolvlm(), [[said("user", 0, each), said("assistant", "Blocks.")] for each in ("What?", "And this?")]
    processor = AutoProcessor.from_pretrained(folder)
    (whole,) = sequences_of(folder, album, rows[:1])
    assert whole.ids.tolist() == plain_inputs(processor, rows[0], album)["input_ids"][0].tolist() and len(whole) > 800

    backend = vision_backend(folder, {"rank": 2}, max_pixels=512**2, threads=2)
    model, sequences = (
        plain_twin(backend, folder, dtype=torch.float32),
        sequences_of(folder, album, rows, max_pixels=512**2),
    )
    processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False, size={"longest_edge": 512})
    backend.execution = replace(backend.execution, fast_paths=FAST_PATHS)
    assert_same(step_of(backend, sequences), with_gradients(model, plain_loss(model, processor, rows, album)), 2e-3)


def test_prompts_that_differ_only_in_an_image_get_their_own_answers(models, tmp_path):
    backend, encoder = vision_backend(models("idefics3"), trains=False), image_encoder(models("idefics3"))
    prompts = []
    for colour in ("red", "blue", "red"):
        Image.new("RGB", (64, 64), colour).save(path := tmp_path / f"{len(prompts)}.png")
        question = Message.of("user", "Look closely at all of this. " * 12, ImagePart(str(path)), "What is it?")
        prompts.append(encoder.prompt(Conversation([question], [False])))
    assert len({each.ids for each in prompts}) == 1 and prompts[0] == prompts[2] != prompts[1]
    alone = [completions(backend, [each], 3)[0].log_probs for each in prompts]
    assert alone[0] != pytest.approx(alone[1], abs=1e-4)
    together = [each.log_probs for each in completions(backend, prompts, 3)]
    assert together == [pytest.approx(each, abs=1e-5) for each in alone]
