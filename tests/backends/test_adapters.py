"""DoRA, rsLoRA and modules that are trained in full, against plain peft."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ftpipe import InputError
from ftpipe.training.step_plan import FAST_PATHS
from ftpipe.weights.dequantize import through_nf4
from tests.backends.loaded import ARCHITECTURES, assert_same, check, gradients_of, load, plain_answer, sequences
from tests.support import tiny_model


def assert_as_in_peft(backend, folder):
    assert check(backend) == {} and backend.execution.fast_paths == FAST_PATHS
    assert_same(gradients_of(backend, sequences()), plain_answer(backend, folder, sequences()))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_dora_keeps_the_fast_paths_and_pefts_gradients(tmp_path, architecture):
    folder = tiny_model(tmp_path / "base", architecture, **ARCHITECTURES[architecture])
    backend = load(folder, {"name": "dora"})
    assert sum("lora_magnitude_vector" in name for name in backend.parameters) == len(backend.parameters) / 3
    assert_as_in_peft(backend, folder)


def test_dora_starts_as_the_base_model_in_bf16(model_folder):
    backend = load(model_folder, {"name": "dora"}, ("cpu", "bf16"))
    layer = "model.layers.0.mlp.up_proj"
    lengths = backend.model.get_submodule(layer).weight.double().norm(dim=1)
    torch.testing.assert_close(backend.parameters[f"{layer}.lora_magnitude_vector.weight"].data, lengths.float())
    assert check(backend) == {}


@pytest.mark.shows("method.rslora")
def test_rslora_scales_by_the_root_of_the_rank(tmp_path):
    folder = tiny_model(tmp_path / "base")
    backend = load(folder, {"rslora": True, "rank": 4, "alpha": 6.0})
    assert_as_in_peft(backend, folder)
    same_scale = load(folder, {"rank": 4, "alpha": 6.0 * math.sqrt(4)})
    assert_same(gradients_of(backend, sequences()), gradients_of(same_scale, sequences()))


@pytest.mark.shows("method.modules_to_save")
@pytest.mark.parametrize(
    ("architecture", "tied", "wanted", "whole", "with_rows"),
    [
        ("llama", False, ["embed_tokens", "norm"], ["model.embed_tokens", "model.norm"], ["lm_head"]),
        ("llama", False, ["lm_head"], ["lm_head"], ["model.embed_tokens"]),
        ("llama", True, ["lm_head", "0.mlp.up_proj"], ["model.embed_tokens", "model.layers.0.mlp.up_proj"], []),
        ("gemma3_text", True, ["1.input_layernorm"], ["model.layers.1.input_layernorm"], ["model.embed_tokens"]),
        ("gpt2", True, ["wte"], ["transformer.wte"], []),
    ],
)
def test_modules_to_save_train_in_full(tmp_path, architecture, tied, wanted, whole, with_rows):
    folder = tiny_model(tmp_path / "base", architecture, tie_word_embeddings=tied, **ARCHITECTURES[architecture])
    backend = load(folder, {"modules_to_save": wanted}, foreign=True)

    def owners(part):
        return [name.partition(part)[0] for name in backend.parameters if part in name]

    assert (owners(".modules_to_save.weight"), owners(".token_adapter.")) == (whole, with_rows)
    added = sum(each.numel() for name, each in backend.parameters.items() if "modules_to_save" not in name)
    assert backend.info()["parameters"] == AutoModelForCausalLM.from_pretrained(folder).num_parameters() + added
    for name in whole:
        backend.parameters[f"{name}.modules_to_save.weight"].data.mul_(1.2).add_(0.01)
    assert_as_in_peft(backend, folder)


@pytest.mark.parametrize(("architecture", "wanted"), [("llama", ["lm_head", "norm"]), ("gpt2", ["wte", "ln_1"])])
def test_modules_to_save_keep_the_fast_paths_beside_4_bit_weights_in_bf16(tmp_path, architecture, wanted):
    folder = tiny_model(tmp_path / "base", architecture)
    backend = load(folder, {"name": "qlora", "modules_to_save": wanted}, ("cpu", "bf16"))
    assert {each.dtype for each in backend.parameters.values()} == {torch.float32}
    assert check(backend) == {}


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"modules_to_save": ["embed_token"]}, "Did you mean embed_tokens"),
        ({"modules_to_save": ["up_proj"], "name": "qlora"}, "4-bit weights cannot be trained"),
        ({"modules_to_save": ["q_proj"], "targets": ["q_proj", "v_proj"]}, "in both method.targets and"),
    ],
)
def test_modules_that_cannot_be_saved_are_refused(model_folder, method, message):
    with pytest.raises(InputError, match=message):
        load(model_folder, method)


@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("width", [32, 48, 64, 96])
def test_4_bits_are_unpacked_rightly_at_any_width(tmp_path, width, double_quant):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    folder = tiny_model(tmp_path / "model", hidden_size=width)
    weight = load_file(Path(folder, "model.safetensors"))["model.layers.0.mlp.up_proj.weight"]
    # In rows of one block each, no block spans two rows.
    right = dequantize_4bit(*quantize_4bit(weight.view(-1, 64), quant_type="nf4", compress_statistics=double_quant))
    right = right.view_as(weight)
    assert torch.equal(through_nf4(weight, double_quant), right)
    backend = load(folder, {"name": "qlora", "double_quant": double_quant})
    layer = next(each for name, each in backend.model.named_modules() if name.endswith("layers.0.mlp.up_proj"))
    torch.testing.assert_close(layer.base_layer(torch.eye(width)).T, right)
    assert ("double" in backend.info()["quantization"]) == double_quant and check(backend) == {}
