"""The fast paths on the card, against plain transformers and peft."""

import sys
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from ftpipe.backends.torch import kernels
from ftpipe.backends.torch.devices.base import open_device
from ftpipe.backends.torch.kernels import Kernels
from ftpipe.backends.torch.tensor_ops import DTYPES
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from tests.backends.loaded import ARCHITECTURES, assert_same, check, gradients_of, load, plain_answer, sequences
from tests.planning import greedy, sft_plan
from tests.support import tiny_model

TOLERANCE = {"fp32": 1e-4, "bf16": 0.1, "fp16": 0.02}


@pytest.mark.parametrize(
    ("architecture", "method"),
    [
        pytest.param(*each, marks=[] if each == ("mistral", "lora") else [pytest.mark.thorough])
        for each in product(ARCHITECTURES, ["lora", "full"])
    ],
)
@pytest.mark.parametrize("half", [pytest.param(False, marks=pytest.mark.thorough), True], ids=["fp32", "16-bit"])
def test_every_cut_matches_plain_transformers_and_peft(tmp_path, card, architecture, method, half):
    settings, precision = ARCHITECTURES[architecture], card.precision if half else "fp32"
    if "moe" in architecture and half:
        # Rounding would send some tokens to other experts than in the fp32 reference.
        settings = {**settings, "num_experts_per_tok": settings["num_experts"]}
    folder = tiny_model(tmp_path / "model", architecture, **settings)
    backend = load(folder, {"name": method}, device=(card.kind, precision))
    refused = check(backend)
    # Gaudi's kernel has no soft cap.
    assert refused.keys() <= ({"fused attention"} if architecture == "gemma2" else set())
    expected, paths = plain_answer(backend, folder, sequences(), use_kernels=False), backend.execution.fast_paths
    for tokens, checkpointing, fast_paths in ((1000, False, paths), (1, True, paths), (150, False, ())):
        backend.execution = replace(
            backend.execution, max_tokens=tokens, gradient_checkpointing=checkpointing, fast_paths=fast_paths
        )
        assert_same(gradients_of(backend, sequences()), expected, TOLERANCE[precision])


@pytest.mark.needs("cuda")
def test_flash_attention_is_used_where_the_card_and_the_build_have_it(model_folder, card):
    has_it = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability() >= (8, 0)
    used = load(model_folder, device=("cuda", card.precision)).info()["flash_attention"]
    # Some of ROCm's builds fail the trial, which is no fault.
    assert used == has_it or (torch.version.hip and not used)


@pytest.mark.needs("cuda")
@pytest.mark.parametrize(
    "method", ["lora", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("qlora", "full"))]
)
def test_the_host_never_waits_while_gradients_are_computed(model_folder, card, method):
    backend = load(model_folder, {"name": method}, device=("cuda", card.precision), max_tokens=60)
    gradients_of(backend, sequences())
    torch.cuda.set_sync_debug_mode("error")
    try:
        backend.compute_gradients(sft_plan(sequences(), backend.execution), 0, lambda tokens: None)
        backend.engine.step(1e-3, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert backend.apply_gradients(0.0)[1] > 0


@pytest.mark.needs("cuda", "bf16", "real")
@pytest.mark.shows("device.tf32")
def test_tf32_changes_the_rounding_only(model_folder):
    exact, rounded = (
        gradients_of(load(model_folder, device=("cuda", "fp32"), tf32=tf32), sequences()) for tf32 in (False, True)
    )
    torch.set_float32_matmul_precision("highest")
    assert exact[0] != rounded[0] or torch.version.hip
    assert_same(rounded, exact, tolerance=1e-2)


@pytest.mark.needs("cuda")
@pytest.mark.thorough
def test_compiled_kernels_match(model_folder, card):
    backend = load(model_folder, device=("cuda", card.precision), compile=True)
    assert check(backend) == {}
    expected = plain_answer(backend, model_folder, sequences(), use_kernels=False)
    assert_same(gradients_of(backend, sequences()), expected, TOLERANCE[card.precision])


@pytest.mark.needs("cuda", "real")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_tritons_kernels_give_what_the_plain_ones_give_in_fp32(precision):
    dtype = DTYPES[precision]
    hardware = open_device(Device("cuda", precision), DeviceSettings())
    ours, plain = hardware.kernels(dtype), Kernels()
    assert ours != plain and hardware.refused_kernels == {}
    torch.manual_seed(0)

    def compare(name, tensors, *options, changes_first=False):
        narrow = [(3 * each).to("cuda", dtype) for each in tensors]
        wide = [each.to(torch.float32, copy=True) for each in narrow]
        found = [getattr(each, name)(*given, *options) for each, given in ((ours, narrow), (plain, wide))]
        pairs = zip(*found, strict=True) if isinstance(found[0], tuple) else [found]
        for actual, expected in [*pairs, *[(narrow[0], wide[0])] * changes_first]:
            assert (actual - expected).norm() <= (1e-5 if precision == "fp32" else 5e-3) * expected.norm(), name

    for activation in ("silu", "gelu"):
        compare("gate", torch.randn(2, 1, 37, 100), activation)
        compare("gate_backward", torch.randn(3, 1, 37, 100), activation, True)
    for transposed in (False, True):
        compare("rotate", [torch.randn(1, 37, 9, 80).transpose(1, 2), *torch.randn(2, 1, 37, 80)], transposed)
    targets = torch.randint(20_001, (37,), device="cuda")
    compare("cross_entropy", [torch.randn(37, 20_001)], targets, None, 0.7, True, changes_first=True)


@pytest.mark.needs("cuda", "bf16", "simulated")
def test_each_of_tritons_kernels_is_tried_and_the_banner_names_those_that_fail(runs, monkeypatch, capsys):
    gates_seen = []

    def gate(gates, values, activation):
        gates_seen.append(gates.shape)
        return kernels.gate(gates, values, activation)

    def without_a_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    def without_the_gradient(logits, targets, softcap, temperature, with_gradient):
        return kernels.cross_entropy(logits, targets, softcap, temperature, False)

    def install(**own):
        module = SimpleNamespace(KERNELS=Kernels(**own))
        monkeypatch.setitem(sys.modules, "ftpipe.backends.torch.devices.triton_kernels", module)

    install(gate=gate, rotate=without_a_compiler, cross_entropy=without_the_gradient)
    settings = "train.max_steps=2", "until=train", "train.show_answers=0"
    run, printed = runs.on_card(*settings), " ".join(capsys.readouterr().err.split())
    assert "plain torch for rotate (Triton's kernel failed: Failed to find C compiler.)" in printed
    assert "plain torch for cross_entropy (Triton's kernel gave a wrong answer)" in printed
    assert run.record["training"]["refused_kernels"].keys() == {"rotate", "cross_entropy"}
    # The model's MLP is 128 wide.
    assert any(shape[-1] == 128 for shape in gates_seen)
    assert "fused layers" in run.record["training"]["fast_paths"]
    assert run.losses == pytest.approx(runs.on_cpu(*settings).losses, rel=0.01)
    install(gate=gate)
    hardware = open_device(Device("cuda", "bf16"), DeviceSettings())
    assert hardware.kernels(torch.bfloat16) == Kernels(gate=gate) and hardware.refused_kernels == {}


@pytest.mark.needs("cuda", "bf16", "simulated")
def test_attention_builds_no_cudnn_plan(model_folder):
    from tests.cards.simulated.operators import Counts

    # As a new process has it.
    torch.backends.cuda.enable_cudnn_sdp(True)
    Counts.attention_plans.clear()
    for length in (3, 4, 4):
        heads = torch.ones(1, 2, length, 8, device="cuda", dtype=torch.bfloat16)
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    assert len(Counts.attention_plans) == 2
    backend = load(model_folder, device=("cuda", "bf16"), stops=(0,))
    [answer] = greedy(backend, [[5, 6, 7]], 4)
    logits = load(model_folder).logits([5, 6, 7, *answer], range(2, 6))
    assert logits[range(4), answer] == pytest.approx(logits.max(1), abs=0.15)
    backend.execution = replace(backend.execution, fast_paths=())
    gradients_of(backend, sequences()[:1])
    assert len(Counts.attention_plans) == 2
