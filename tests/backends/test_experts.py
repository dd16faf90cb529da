"""Adapters on experts, 4-bit experts and the routers' loss, against plain transformers, peft and bitsandbytes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ftpipe.backends.torch import moe_layers
from ftpipe.backends.torch.moe_layers import KernelGroups, TiledGroups, kernel_is_right
from ftpipe.backends.torch.nf4_quantization import FourBitStack
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.training.step_plan import FUSED_LAYERS
from tests.backends.loaded import assert_same, check, gradients_of, load, plain_answer, sequences
from tests.families import WITH_EXPERTS, family_model
from tests.planning import greedy, sft_plan

WIDE = {"hidden_size": 64, "moe_intermediate_size": 64}


def rows():
    return sequences()[:3]


def without_fast_paths(backend):
    backend.execution = replace(backend.execution, fast_paths=())
    return backend


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_get_pefts_gradients_on_both_paths_and_routers_get_none(tmp_path, family):
    folder = family_model(tmp_path / "model", family)
    backend = load(folder, {"rank": 4})
    assert FUSED_LAYERS not in check(backend)
    expected = plain_answer(backend, folder, rows())
    assert_same(gradients_of(backend, rows()), expected, 3e-4)
    assert_same(gradients_of(without_fast_paths(backend), rows()), expected, 3e-4)
    assert any(".experts.lora_B" in name for name in backend.parameters)
    assert not [name for name in backend.parameters if "router" in name or "gate." in name]
    stats = ModelStats.of_model(AutoModelForCausalLM.from_pretrained(folder), {})
    assert backend._job.method.build().count_parameters(stats)[0] == backend.info()["trainable_parameters"]


@pytest.mark.shows("method.expert_rank")
@pytest.mark.parametrize(
    ("method", "rank", "scale"), [({}, 8, 2), ({"expert_rank": 3}, 3, 2), ({"rslora": True}, 8, 8)]
)
def test_active_experts_share_the_rank_and_keep_the_scale(tmp_path, method, rank, scale):
    experts = load(family_model(tmp_path, "qwen3_moe"), method).model.model.layers[0].mlp.experts
    for wrapper in (experts, experts.base_layer):
        assert (wrapper.r["default"], wrapper.scaling["default"]) == (rank, pytest.approx(scale))


@pytest.mark.parametrize("method", [{"targets": ["-experts"]}, {"name": "dora"}])
def test_peft_does_not_take_a_shared_experts_name_for_the_routed_ones(tmp_path, method):
    # So many layers that peft shortens the list of their names.
    folder = family_model(tmp_path / "model", "deepseek_v3", num_hidden_layers=7)
    backend = load(folder, method)
    assert any("shared_experts.down_proj" in name for name in backend.parameters)
    assert backend.info()["expert_ranks"] == []
    assert_same(gradients_of(backend, rows()[:1]), plain_answer(backend, folder, rows()[:1]), 1e-3)


def test_dropout_reaches_the_linear_layers_and_the_adapter_still_loads(tmp_path):
    folder = family_model(tmp_path / "model", "qwen3_moe")
    backend = load(folder, {"dropout": 0.5})
    undropped, _ = plain_answer(backend, folder, rows())
    assert gradients_of(backend, rows())[0] != pytest.approx(undropped, rel=1e-4)
    plan = sft_plan(rows(), backend.execution)
    assert backend.evaluate(plan, lambda _: None).loss_sum / plan.normalizer == pytest.approx(undropped, rel=1e-5)


def test_the_grouped_kernel_and_tiles_give_the_loops_gradients(tmp_path, monkeypatch):
    assert kernel_is_right(torch.device("cpu"), torch.float32)
    backend = load(family_model(tmp_path / "model", "gpt_oss"), {"expert_rank": 3})
    looped = gradients_of(backend, rows())
    for groups in (KernelGroups, TiledGroups):
        monkeypatch.setattr(moe_layers, "Groups", groups)
        assert_same(gradients_of(backend, rows()), looped)


def test_weights_that_are_unpacked_in_several_runs_meet_their_own_rows():
    counts, generator = torch.tensor([2, 0, 0, 0, 0, 3, 1]), torch.Generator().manual_seed(0)
    rows, weights = torch.randn(6, 8, generator=generator), torch.randn(7, 8, 8, generator=generator)
    expected = torch.einsum("ri,rio->ro", rows, weights.repeat_interleave(counts, 0))
    torch.testing.assert_close(KernelGroups(counts).multiply_frozen(rows, weights.__getitem__, None, 2), expected)


def through_bitsandbytes(weight, double_quant=True):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed = quantize_4bit(weight.reshape(-1, 64), quant_type="nf4", compress_statistics=double_quant)
    return dequantize_4bit(*packed).view(weight.shape)


@pytest.mark.parametrize("double_quant", [True, False])
@pytest.mark.parametrize("shape", [(3, 8, 24), (4, 130, 192)])
def test_any_run_of_experts_unpacks_as_bitsandbytes_unpacks_each(shape, double_quant):
    stack = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed = FourBitStack(stack, torch.float32, torch.device("cpu"), double_quant)
    expected = torch.stack([through_bitsandbytes(each, double_quant) for each in stack])
    for run in (slice(None), slice(1, 2), slice(1, 3)):
        torch.testing.assert_close(packed.unpack(run, torch.float32), expected[run])


@pytest.mark.parametrize(("family", "sizes"), [("qwen3_moe", WIDE), ("gpt_oss", {"hidden_size": 64})])
def test_qlora_trains_as_lora_does_on_the_rounded_weights(tmp_path, family, sizes):
    folder = family_model(tmp_path / "model", family, head_dim=16, **sizes)
    backend = load(folder, {"name": "qlora"})
    model, rounded = AutoModelForCausalLM.from_pretrained(folder), 0
    for name, weight in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            matrices = weight.data if weight.dim() == 3 else weight.data[None]
            matrices.copy_(torch.stack([through_bitsandbytes(each) for each in matrices]))
            rounded += weight.numel()
    model.save_pretrained(tmp_path / "rounded")
    assert backend.info()["four_bit_parameters"] == rounded
    assert ModelStats.of_model(model, {}).quantizable == rounded
    held = sum(each.nbytes for name, each in backend.model.named_parameters() if name.endswith("_proj"))
    assert held == sum(each.numel() for each in model.parameters() if each.dim() == 3) // 2
    expected = plain_answer(backend, tmp_path / "rounded", rows())
    assert_same(gradients_of(backend, rows()), expected, 3e-4)
    assert_same(gradients_of(without_fast_paths(backend), rows()), expected, 3e-4)


def test_generating_unpacks_only_the_experts_that_a_token_goes_through(tmp_path, monkeypatch):
    backend = load(family_model(tmp_path, "qwen3_moe", num_experts=16), {"name": "qlora"})
    assert backend.check_generation(2) == ""
    unpacked, unpack = [], FourBitStack.unpack
    monkeypatch.setattr(FourBitStack, "unpack", lambda *args: unpacked.append(len(found := unpack(*args))) or found)
    [[token]] = greedy(backend, [[5]], 1)
    # Two layers, two projections and two experts.
    assert unpacked == [1] * 8
    assert token == backend.logits([5], [0]).argmax()


def balanced_answer(folder, weight):
    """transformers' own loss with its load balancing, on the whole step as one padded batch."""
    model, ids = (
        AutoModelForCausalLM.from_pretrained(folder),
        [each[: np.flatnonzero(mask)[-1]] for each, mask in sequences()],
    )
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, ids)), batch_first=True)
    mask = torch.arange(padded.shape[1]) < torch.tensor(list(map(len, ids)))[:, None]
    outputs = model(input_ids=padded, attention_mask=mask, output_router_logits=True)
    losses = [
        torch.nn.functional.cross_entropy(logits[: len(own)], torch.tensor(row[1 : len(own) + 1]), reduction="none")[
            labelled[1 : len(own) + 1]
        ]
        for logits, own, (row, labelled) in zip(outputs.logits, ids, sequences(), strict=True)
    ]
    loss = torch.cat(losses).mean()
    (loss + weight * outputs.aux_loss).backward()
    return (loss.item(), {name: each.grad for name, each in model.named_parameters()}), outputs.aux_loss.item()


@pytest.mark.shows("train.router_loss")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_tokens": 40, "gradient_checkpointing": True},
        {"max_tokens": 200, "fast_paths": False},
        {"static_shapes": True},
    ],
)
def test_the_router_loss_is_transformers_over_the_whole_step_however_it_is_cut(tmp_path, settings):
    folder = family_model(tmp_path, "qwen3_moe")
    backend = load(folder, {"name": "full"}, train={"router_loss": 0.5}, **settings)
    expected, value = balanced_answer(folder, 0.5)
    assert_same(gradients_of(backend, sequences()), expected, 3e-4)
    backend.compute_gradients(sft_plan(sequences(), backend.execution), 0, lambda _: None)
    assert backend.apply_gradients(0.0).router_loss == pytest.approx(value, rel=1e-5)


def test_experts_that_are_modules_of_their_own_are_adapted_at_the_experts_rank(tmp_path):
    from peft import LoraConfig, get_peft_model
    from torch import nn

    from ftpipe.backends.torch.methods.lora import peft_selection
    from ftpipe.methods.settings import MethodSettings
    from ftpipe.models.experts import Experts
    from ftpipe.models.layers import adaptable_layers

    folder = family_model(tmp_path, "qwen3_moe")
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.model.layers:
        layer.mlp.experts = nn.ModuleList(nn.ModuleDict({"inner": nn.Linear(32, 16)}) for _ in range(12))
        layer.mlp.gate = nn.Linear(32, 12)
    method, experts = MethodSettings().build_adapter(), Experts.of(model)
    targets = method.adapted(adaptable_layers(model), experts, [])
    get_peft_model(model, LoraConfig(r=16, lora_alpha=32, **peft_selection(model, method, targets, experts)))
    block = model.model.layers[1]
    active = json.loads((folder / "config.json").read_text())["num_experts_per_tok"]
    assert (block.mlp.experts[11].inner.r["default"], block.self_attn.q_proj.r["default"]) == (16 // active, 16)
    assert type(block.mlp.gate) is nn.Linear
