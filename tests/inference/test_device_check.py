"""The device check stops a run on a device that computes wrongly, and lets honest rounding pass."""

import json
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

from ftpipe.backends.torch import forward_backward
from ftpipe.backends.torch.backend import TorchBackend
from ftpipe.inference import device_check
from ftpipe.inference.device_check import WrongDevice, check_slice
from ftpipe.weights.base_weights import BaseWeights
from tests.backends.loaded import check, load
from tests.cards.simulated.gaudi_autocast import gaudis_default_rules
from tests.families import FAMILIES, family_model
from tests.models.every_family.shrinking import save_tiny
from tests.support import smollm2, tiny_model, write_rows

aten = torch.ops.aten
TOKENS = np.random.default_rng(0).integers(3, 300, 300)
BF16 = "device.precision=bf16", "data.eval_rows=0", "train.max_steps=1", "train.batch_size=1", "until=train"


def untrained(folder, precision="bf16", method="lora", **settings):
    """A backend as a run has it when the check begins."""
    backend = load(folder, {"name": method}, ("cpu", precision), **settings)
    for name, parameter in backend.parameters.items():
        if "lora_B" in name:
            parameter.data.zero_()
    return backend


def verdict(backend, longest, tokens=TOKENS):
    return check_slice(backend._job, backend, tokens, longest)


def long_rows(pipeline, letters):
    write_rows(pipeline.data, [{"text": f"{row} " + "qzx" * (letters // 3)} for row in range(2)])


class Faulty(TorchDispatchMode):
    """A device whose 16-bit kernel for one operator is wrong. The fast paths and the plain model both call it."""

    def __init__(self, operator, kernel):
        super().__init__()
        self._operator, self._kernel = operator, kernel

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_hit = operator is self._operator and args[0].dtype == torch.bfloat16
        return (self._kernel if is_hit else operator)(*args, **(kwargs or {}))


class TensorCores(TorchDispatchMode):
    """Sums 16-bit products in fp32 and rounds once, as a card does. Most CPUs take minutes for a real model's."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator not in (aten.mm.default, aten.addmm.default, aten.addmm_.default, aten.bmm.default):
            return operator(*args, **(kwargs or {}))
        result = operator(*(each.float() for each in args), **(kwargs or {}))
        return args[0].copy_(result) if operator._schema.is_mutable else result.to(args[0].dtype)


def forgetful_attention():
    """It loses the values of keys past the 512th."""
    attend = aten._scaled_dot_product_flash_attention_for_cpu.default

    def kernel(query, key, value, *rest, **options):
        return attend(query, key, value * (torch.arange(value.shape[2]) < 512)[:, None], *rest, **options)

    return Faulty(attend, kernel)


def weak_backward():
    return Faulty(aten.silu_backward.default, lambda *given: aten.silu_backward(*given) * 0.7)


def truncating_products():
    """It keeps four bits of each product's mantissa, as an FP8 path would."""
    return Faulty(aten.mm.default, lambda *given: (aten.mm(*given).view(torch.int16) & -8).view(torch.bfloat16))


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (gaudis_default_rules, r"output of model\.rotary_emb at positions [4-9]\d\d to"),
        (forgetful_attention, r"output of model\.layers\.0\.self_attn at positions [6-9]\d\d to"),
        (weak_backward, r"input gradient of model\.layers\.0\.mlp at"),
        (truncating_products, r"output of model\.layers\.0\.self_attn at"),
    ],
)
def test_a_fault_that_both_paths_share_stops_the_run_and_is_named(pipeline, monkeypatch, fault, named):
    monkeypatch.setattr(forward_backward, "forwards_outside_autocast", lambda *_: {})
    monkeypatch.setattr(TorchBackend, "apply_gradients", lambda *_: pytest.fail("a step was taken"))
    long_rows(pipeline, 900)
    with fault(), pytest.raises(WrongDevice, match=named) as stop:
        pipeline.run(*BF16, "device.static_shapes=true")
    assert stop.value.exit_status == 1 and "device.precision=fp32" in str(stop.value)


def test_a_pass_is_cached_and_serves_shorter_rows_only(pipeline, monkeypatch, capsys):
    lengths = []
    monkeypatch.setattr(device_check, "check_slice", lambda *given: lengths.append(given[-1]) or check_slice(*given))
    for letters, rank in ((90, 4), (30, 8), (120, 8)):
        long_rows(pipeline, letters)
        run = pipeline.run(*BF16, f"method.rank={rank}")
    assert len(lengths) == 2 and lengths[1] == run.record["tokens"]["longest"] > lengths[0]
    assert run.record["training"]["device_checked_up_to"] == lengths[1]
    assert f"agrees with the CPU in fp32, on rows of up to {lengths[1]} tokens" in capsys.readouterr().err
    assert pipeline.run(*BF16[1:]).record["training"]["device_checked_up_to"] is None and len(lengths) == 2


def test_what_cannot_be_checked_is_said_and_tried_again(pipeline, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(device_check, "free_main_memory", lambda: 1000)
        assert pipeline.run(*BF16).record["training"]["device_checked_up_to"] is None
    printed = capsys.readouterr().err
    assert "was not checked against the CPU, since main memory is too small" in printed and "agrees" not in printed
    assert pipeline.run(*BF16, "train.lr=1e-5").record["training"]["device_checked_up_to"]


def test_a_short_row_reaches_the_positions_of_a_long_one(model_folder, monkeypatch):
    monkeypatch.setattr(forward_backward, "forwards_outside_autocast", lambda *_: {})
    monkeypatch.setattr(device_check, "LONGEST_PROBE", 32)
    backend = untrained(model_folder)
    with gaudis_default_rules():
        assert verdict(backend, 9) == []
        with pytest.raises(WrongDevice, match=r"rotary_emb at positions 3,9\d\d to"):
            verdict(backend, 4000)


def test_one_block_of_each_kind_is_read_and_run(tmp_path, monkeypatch):
    types = ["sliding_attention"] * 2 + ["full_attention"] + ["sliding_attention"] * 2 + ["full_attention"]
    folder = tiny_model(tmp_path, "gemma3_text", head_dim=8, sliding_window=12, num_hidden_layers=6, layer_types=types)
    backend, read, ran, tensor = untrained(folder), set(), set(), BaseWeights.tensor
    monkeypatch.setattr(BaseWeights, "tensor", lambda base, name: read.add(name) or tensor(base, name))
    for number, block in enumerate(backend.model.model.layers):
        block.self_attn.register_forward_hook(lambda *_, number=number: ran.add(number))
    assert verdict(backend, 40) == []
    assert ran == {int(found[1]) for name in read if (found := re.search(r"layers\.(\d)", name))} == {0, 2}
    # Afterwards the model is whole again, and has no gradient.
    backend.logits(TOKENS[:4].tolist(), [3])
    assert ran == set(range(6)) and all(each.grad is None for each in backend.parameters.values())


def test_a_kind_of_block_that_the_host_has_no_memory_for_is_left_out(tmp_path, monkeypatch):
    backend = untrained(family_model(tmp_path, "glm4_moe"))
    # Room for the table of 12,288 weights and the dense block of 9,280, at 8 bytes each, but not for the experts.
    monkeypatch.setattr(device_check, "free_main_memory", lambda: 230_000)
    assert verdict(backend, 40) == ["block 1"]


def test_a_70b_models_probe_is_cut_to_what_the_host_can_afford():
    block = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    assert [device_check._probe_length(longest, block) for longest in (500, 32768)] == [499, 1024]


@pytest.mark.slow_variants
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_honest_rounding_passes_on_each_family(tmp_path, monkeypatch, name, precision):
    monkeypatch.setattr(device_check, "LONGEST_PROBE", 128)
    backend = untrained(family_model(tmp_path, name), precision)
    if not backend._loss_model.mixers.can_share_prefixes:
        check(backend)
    assert verdict(backend, 2000) == []


def test_a_residual_stream_in_fp32_is_no_fault(tmp_path):
    """A norm gets a 16-bit copy of it on the device, and on the host the stream itself, with that other gradient."""
    assert verdict(untrained(save_tiny(tmp_path, "zaya")), 40) == []


@pytest.mark.parametrize("method", ["qlora", "dora", "full", "osft"])
def test_each_method_passes_and_has_its_backward_checked(tmp_path, method):
    backend = untrained(tiny_model(tmp_path, hidden_size=64, intermediate_size=128), method=method)
    for fault, expectation in ((nullcontext, nullcontext()), (weak_backward, pytest.raises(WrongDevice, match="mlp"))):
        with fault(), expectation:
            assert verdict(backend, 40) == []


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_fault_in_a_weights_gradient_alone_is_found(model_folder, method):
    backend = untrained(model_folder, method=method)
    name = "layers.0.self_attn.k_proj." + ("lora_B.weight" if method == "lora" else "weight")
    backend.parameters[f"model.{name}"].register_hook(lambda gradient: gradient / 2)
    with pytest.raises(WrongDevice, match=f"gradient of model.{name} differs"):
        verdict(backend, 40)


def test_an_overflow_in_fp16_is_named(model_folder):
    backend = untrained(model_folder, "fp16")
    backend.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 1e4 * 1e4)
    with pytest.raises(WrongDevice, match=r"overflows in fp16.*output of model\.layers\.0\.mlp is not finite.*=bf16"):
        verdict(backend, 40)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_smollm2_passes_with_honest_rounding_and_fails_under_gaudis_rules(shared_data, monkeypatch, precision):
    monkeypatch.setattr(forward_backward, "forwards_outside_autocast", lambda *_: {})
    monkeypatch.setattr(device_check, "LONGEST_PROBE", 256)
    text = json.loads((shared_data / "c4_demo.jsonl").read_text(encoding="utf-8").partition("\n")[0])["text"]
    tokens = np.array(Tokenizer.from_file(str(smollm2() / "tokenizer.json")).encode(text).ids)
    with TensorCores():
        backend = untrained(smollm2(), precision)
        assert verdict(backend, 2048, tokens) == []
        if precision == "bf16":
            with gaudis_default_rules(), pytest.raises(WrongDevice, match=r"model\.rotary_emb"):
                verdict(backend, 2048, tokens)
