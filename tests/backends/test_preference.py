"""The preference losses and their gradients, against the papers' formulas."""

from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ftpipe.training.micro_batch_planner import plan_step
from tests.backends.loaded import assert_same, load
from tests.backends.mlx import opened
from tests.backends.preferences import OBJECTIVES, pairs, papers_answer
from tests.support import tiny_model


def plain_model(backend, folder, scratch, method):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": four_bits, "device_map": "cpu"} if method == "qlora" else {}
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)
    if method != "full":
        backend.save_adapter(scratch / "adapter")
        model = PeftModel.from_pretrained(model, scratch / "adapter", is_trainable=True)
    return model.train()


def answer(backend, objective, **changes):
    usual, backend.execution = backend.execution, replace(backend.execution, **changes)
    backend.compute_gradients(plan_step(pairs(), objective.build(), backend.execution), 0, lambda tokens: None)
    gradients = {name: each.grad.clone() for name, each in backend.parameters.items()}
    backend.execution = usual
    return backend.apply_gradients(0.0)[0], gradients


@pytest.mark.slow_variants
@pytest.mark.shows("objective.loss", "objective.beta", "objective.gamma", "objective.sft_weight")
@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_however_a_step_is_cut_it_gives_the_papers_loss_and_gradients(tmp_path, method):
    # On some CPUs, plain bitsandbytes is wrong for narrower layers.
    model_folder = tiny_model(tmp_path / "model", hidden_size=64)
    backend, static = (load(model_folder, {"name": method}, static_shapes=static) for static in (False, True))
    model = plain_model(backend, model_folder, tmp_path, method)
    for objective in OBJECTIVES.values():
        model.zero_grad()
        expected = papers_answer(model, objective, pairs())
        assert_same(answer(static, objective), expected)
        for changes in ({}, {"max_tokens": 60, "gradient_checkpointing": True}, {"max_tokens": 1}, {"fast_paths": ()}):
            assert_same(answer(backend, objective, **changes), expected)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_mlx_gives_the_papers_loss_and_gradients(model_folder, tmp_path, method):
    pytest.importorskip("mlx_lm")
    backend = opened.load(model_folder, {"name": method})
    if method == "lora":
        opened.disturb(backend, tmp_path / "disturbed")
    model = plain_model(backend, model_folder, tmp_path, method)
    for objective in OBJECTIVES.values():
        backend.compute_gradients(plan_step(pairs(), objective.build(), backend.execution), 0, lambda tokens: None)
        gradients = {name: opened.as_torch(each) for name, each in backend._gradients.items()}
        model.zero_grad()
        assert_same((backend.apply_gradients(0.0)[0], gradients), papers_answer(model, objective, pairs()), 1e-3)


def test_a_prompt_is_computed_once_for_both_answers(model_folder):
    backend, (pair, *_) = load(model_folder), pairs()
    seen = []
    embedding = backend.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    with torch.no_grad():
        backend.evaluate(plan_step([pair], OBJECTIVES["sigmoid"].build(), backend.execution), lambda tokens: None)
    prompt, answers = 31, (6, 13)
    # An answer's last token predicts nothing.
    assert seen == [prompt + sum(answers) - 2]
