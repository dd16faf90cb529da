"""In 16 bits, a fast path is judged by the plain path's own distance from an answer in fp32."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ftpipe.backends import self_check as probe
from ftpipe.backends.torch import attention, self_check
from ftpipe.backends.torch.forward_backward import InFloat32
from ftpipe.backends.torch.fused_lora import AdaptedMlp
from ftpipe.training.step_plan import FUSED_LAYERS, PACKING, PREFIX_SHARING
from tests.backends.loaded import ARCHITECTURES, assert_same, check, gradients_of, load, sequences
from tests.support import tiny_model

BF16 = "cpu", "bf16"


@pytest.fixture(scope="module")
def sensitive(tmp_path_factory):
    """Large weights make attention sharp, so that rounding moves the gradients as much as in a real model."""
    return tiny_model(tmp_path_factory.mktemp("sensitive"), initializer_range=0.6, num_hidden_layers=3)


@pytest.mark.parametrize(
    ("architecture", "method", "settings"),
    [
        ("llama", "lora", {"gradient_checkpointing": True}),
        ("gpt2", "lora", {}),
        ("llama", "full", {"master_weights": False}),
    ],
)
def test_the_reference_is_what_the_same_weights_give_in_fp32(tmp_path, architecture, method, settings):
    folder = tiny_model(tmp_path, architecture)
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: each.bfloat16().float() for name, each in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    expected = gradients_of(load(folder, {"name": method}, fast_paths=False), sequences())
    backend = load(folder, {"name": method}, BF16, fast_paths=False, **settings)
    with backend._loss_model.in_float32():
        loss, gradients = gradients_of(backend, sequences())
    assert loss == pytest.approx(expected[0], rel=1e-6)
    # Without master weights, the finished gradient is stored in bf16.
    assert_same((loss, gradients), expected, 1e-4 if method == "lora" else 1e-2)
    assert torch.bfloat16 in {each.dtype for each in backend.model.parameters()}


def test_rounding_beyond_the_fixed_limits_costs_no_fast_path(sensitive, monkeypatch):
    verdicts = []
    for seed in range(2):
        backend = load(sensitive, device=BF16)
        backend._job = replace(backend._job, sample_tokens=np.random.default_rng(seed).integers(3, 300, 48))
        assert check(backend) == {}
        with monkeypatch.context() as patch:
            patch.setattr(
                self_check,
                "excess_error",
                lambda fast, plain, _, kind: verdicts.append(probe.disagreement(fast, plain, kind)),
            )
            check(backend)
    assert any(verdicts), "these probes no longer show the case"


def test_a_broken_backward_stands_out_from_that_much_rounding(sensitive, monkeypatch):
    backward = AdaptedMlp.backward
    monkeypatch.setattr(
        AdaptedMlp, "backward", staticmethod(lambda *given: (backward(*given)[0] * 0.9, *backward(*given)[1:]))
    )
    assert set(check(load(sensitive, device=BF16))) == {FUSED_LAYERS}


def test_a_fault_of_16_bits_alone_is_caught(model_folder, monkeypatch):
    attend = attention.TreeAttention.apply

    def coarse(query, *rest):
        return attend(query * (1 if query.dtype == torch.float32 else 1.5), *rest)

    monkeypatch.setattr(attention.TreeAttention, "apply", coarse)
    assert set(check(load(model_folder, device=BF16))) == {PACKING, PREFIX_SHARING}


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("architecture", "method", "settings"),
    [
        *((name, "lora", {}) for name in ("gemma2", "gemma3_text", "gpt2", "phi3", "qwen3_moe")),
        *(("llama", name, {"foreign": True}) for name in ("qlora", "dora", "osft")),
        ("llama", "lora", {"master_weights": False, "gradient_checkpointing": True}),
        ("llama", "full", {"master_weights": False}),
    ],
)
def test_right_paths_pass_in_fp32_too(tmp_path, monkeypatch, architecture, method, settings):
    monkeypatch.setattr(self_check, "is_close", lambda *_: False)
    monkeypatch.setattr(self_check, "disagreement", lambda *_: "there was no answer in fp32")
    folder = tiny_model(tmp_path, architecture, **ARCHITECTURES[architecture])
    assert check(load(folder, {"name": method}, BF16, **settings)) == {}


def test_without_memory_for_the_reference_the_fixed_limits_apply(model_folder, monkeypatch):
    tried = []

    def full(*_):
        tried.append(True)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(InFloat32, "__torch_dispatch__", full)
    monkeypatch.setattr(self_check, "is_close", lambda *_: False)
    assert check(load(model_folder, device=BF16)) == {} and tried


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_never_passes_and_never_sets_the_limit(bad):
    def outcome(value):
        return probe.ProbeResult(1.0, {"a": np.full(4, value, np.float32), "b": np.ones(4, np.float32)})

    assert probe.excess_error(outcome(bad), outcome(1.01), outcome(1), "fp16")
    assert probe.excess_error(outcome(2), outcome(bad), outcome(1), "fp16")
    assert probe.excess_error(outcome(1.01), outcome(bad), outcome(1), "fp16") is None
    assert not probe.is_close(outcome(bad), outcome(1)) and not probe.is_close(outcome(1), outcome(bad))
