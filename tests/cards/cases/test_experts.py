"""A mixture of experts on the card, against the CPU."""

import pytest
import torch

from ftpipe.backends.torch.experts.grouped import kernel_is_right
from tests.backends.loaded import gradients_of, load, sequences
from tests.families import family_model
from tests.planning import greedy, sft_plan

# Every expert is active, since rounding would send some tokens to other experts than on the CPU.
SIZES = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 64, "num_experts_per_tok": 4}


@pytest.mark.parametrize(
    "method", ["qlora", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("lora", "full"))]
)
def test_experts_train_and_merge_as_on_the_cpu(runs, card, tmp_path, method):
    model = family_model(tmp_path / "moe", "qwen3_moe", **SIZES, num_hidden_layers=1)
    settings = f"model.name={model}", f"method={method}", "train.router_loss=0.01", "train.max_steps=2"
    run = runs.on_card(*settings, "export.formats=[merged]", "train.show_answers=0")
    assert run.record["training"]["fast_paths"] == card.fast_paths
    assert run.losses == pytest.approx(runs.on_cpu(*settings).losses, rel=0.01)


def test_4_bit_experts_generate_what_their_logits_say(card, tmp_path):
    backend = load(family_model(tmp_path, "qwen3_moe", **SIZES), {"name": "qlora"}, device=(card.kind, "fp32"))
    [[first, second]] = greedy(backend, [[5, 6, 7]], 2)
    assert backend.logits([5, 6, 7, first], [2, 3]).argmax(1).tolist() == [first, second]


@pytest.mark.needs("cuda", "bf16")
def test_the_host_never_waits_for_the_routers_where_the_card_has_the_grouped_kernel(tmp_path, record_property):
    backend = load(family_model(tmp_path, "qwen3_moe", **SIZES), {"name": "qlora"}, device=("cuda", "bf16"))
    gradients_of(backend, sequences())
    has_kernel = kernel_is_right(backend.model.device, torch.bfloat16)
    record_property("figure", f"grouped kernel: {has_kernel}")
    # Before Hopper, torch's operator is a loop that reads the counts itself.
    is_native = torch.cuda.get_device_capability()[0] in (9, 10) and not torch.version.hip
    assert has_kernel or not is_native
    torch.cuda.set_sync_debug_mode("error" if is_native else "default")
    try:
        backend.compute_gradients(sft_plan(sequences(), backend.execution), 0, lambda tokens: None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert backend.apply_gradients(0.0).grad_norm > 0
