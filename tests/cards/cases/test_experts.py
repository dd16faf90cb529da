"""A mixture of experts on the card, against the CPU."""

import pytest
import torch

from ftpipe.backends.torch.moe_layers import Groups, TiledGroups, has_grouped_kernel
from ftpipe.backends.torch.tensor_ops import DTYPES
from tests.backends.loaded import assert_same, gradients_of, load, sequences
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
    has_kernel = has_grouped_kernel(backend.model.device, torch.bfloat16)
    record_property("figure", f"grouped kernel: {has_kernel}")
    # Before Hopper, torch's operator is a loop that reads the counts itself.
    is_native = torch.cuda.get_device_capability()[0] in (9, 10) and not torch.version.hip
    assert has_kernel == is_native
    torch.cuda.set_sync_debug_mode("error" if is_native else "default")
    try:
        backend.compute_gradients(sft_plan(sequences(), backend.execution), 0, lambda tokens: None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert backend.apply_gradients(0.0).grad_norm > 0


@pytest.mark.needs("cuda", "simulated")
def test_without_the_grouped_kernel_adapters_take_no_product_for_each_expert(tmp_path):
    from tests.cards.simulated.operators import Counts

    # No card has the kernel for fp32, in which the routing is also the CPU's.
    experts, rows = 32, sequences()[-1:]
    folder = family_model(tmp_path, "qwen3_moe", **SIZES, num_experts=experts, num_hidden_layers=1)
    backend = load(folder, device=("cuda", "fp32"))
    loss, gradients = gradients_of(backend, rows)
    assert_same((loss, {name: each.cpu() for name, each in gradients.items()}), gradients_of(load(folder), rows), 1e-3)
    plan, products, waits = sft_plan(rows, backend.execution), Counts.products, Counts.waits
    backend.compute_gradients(plan, 0, lambda tokens: None)
    assert Counts.waits - waits == 1
    # The frozen weights take four for each expert: two projections, forward and backward. The adapters took twelve.
    assert Counts.products - products < 6 * experts


@pytest.mark.needs("cuda")
def test_tiles_give_the_loops_products_in_little_memory_when_one_expert_gets_most_rows(card):
    counts, generator = torch.tensor([3, 0, 900, *[2] * 28, 65]), torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=generator) for shape in ((1024, 64), (1024, 8), (32, 64, 8))]

    def results(groups, rows, narrow, matrices):
        return groups.multiply(rows, matrices), groups.outer(narrow, rows)

    on_card = [each.to("cuda", DTYPES[card.precision]) for each in given]
    # A real card sets memory aside at its first product.
    results(TiledGroups(counts.cuda()), *on_card)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    found = results(TiledGroups(counts.cuda()), *on_card)
    # Padding every expert to the busiest would take 28 times the rows.
    assert torch.cuda.max_memory_allocated() - held < 3 * on_card[0].nbytes
    for actual, expected in zip(found, results(Groups(counts), *given), strict=True):
        assert (actual.cpu().float() - expected).norm() <= 0.01 * expected.norm()
