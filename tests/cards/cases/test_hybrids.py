"""Hybrids, attention sinks and chunked attention on the card, against plain transformers."""

import inspect
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from ftpipe.backends.torch.mixers.delta_net import working_kernel
from tests.backends.loaded import assert_same, check, gradients_of, load, plain_answer, sequences
from tests.families import family_model
from tests.planning import sft_plan

pytestmark = pytest.mark.needs("cuda")
TOLERANCE = {"bf16": 0.1, "fp16": 0.02}
# With every expert active, rounding cannot send a token to another one than in the fp32 reference.
CHANGES = {
    "qwen3_5_text": {},
    "gpt_oss": {"num_local_experts": 2},
    "falcon_h1": {},
    "llama4_text": {"moe_layers": []},
    "deepseek_v3": {"first_k_dense_replace": 2},
}


def compare(folder, card, *cuts):
    backend, rows = load(folder, {"name": "full"}, device=("cuda", card.precision)), sequences()[:3]
    if not backend._loss_model.mixers.can_share_prefixes:
        assert check(backend).keys() == {"prefix sharing"}
    expected = plain_answer(backend, folder, rows, use_kernels=False)
    for tokens in cuts:
        backend.execution = replace(backend.execution, max_tokens=tokens, gradient_checkpointing=tokens < 1000)
        assert_same(gradients_of(backend, rows), expected, TOLERANCE[card.precision])
    return backend


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] if at > 1 else []) for at, name in enumerate(CHANGES)]
)
def test_packed_rows_match_plain_transformers(tmp_path, card, name):
    backend = compare(family_model(tmp_path, name, **CHANGES[name]), card, 1000)
    has_flash = torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability() >= (8, 0)
    assert backend.info()["flash_attention"] == has_flash or torch.version.hip


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_the_host_never_waits_for_a_mixer(tmp_path, card, name):
    backend = load(family_model(tmp_path, name), device=("cuda", card.precision), max_tokens=150)
    assert check(backend).keys() <= {"prefix sharing"}
    gradients_of(backend, sequences())
    torch.cuda.set_sync_debug_mode("error")
    try:
        backend.compute_gradients(sft_plan(sequences(), backend.execution), 0, lambda share: None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert backend.apply_gradients(0.0)[1] > 0


@pytest.fixture
def install(monkeypatch):
    """Put a kernel where flash-linear-attention has its own."""

    def put(kernel):
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))
        working_kernel.cache_clear()

    yield put
    working_kernel.cache_clear()


@pytest.mark.needs("simulated", "bf16")
def test_flash_linear_attention_is_used_only_if_it_keeps_rows_apart(tmp_path, card, install):
    from tests.cards.simulated.operators import chunk_gated_delta_rule

    folder = family_model(tmp_path, "qwen3_5_text")
    install(chunk_gated_delta_rule)
    assert compare(folder, card, 120).info()["flash_linear_attention"]
    install(lambda initial_state, cu_seqlens, **rest: chunk_gated_delta_rule(**rest, **_as_one(cu_seqlens)))
    assert working_kernel(torch.device("cuda"), torch.bfloat16, 2, 8, 8) is None


@pytest.mark.needs("simulated", "bf16")
@pytest.mark.parametrize("fast_paths", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_the_plain_model_keeps_off_a_flash_linear_attention_that_fails(tmp_path, install, monkeypatch, fast_paths):
    from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    def failing(q, k, v, **_):
        raise RuntimeError("this Triton is not supported on Hopper")

    folder, rows = family_model(tmp_path, "qwen3_5_text"), sequences()[:1]
    expected = plain_answer(load(folder, {"name": "full"}, ("cuda", "bf16")), folder, rows, use_kernels=False)
    install(failing)
    # As if the library had been there when transformers imported the model.
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace())
    own = inspect.unwrap(inspect.getclosurevars(modeling.torch_chunk_gated_delta_rule.forward).nonlocals["func"])
    picked = use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")(own)
    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", picked)
    backend = load(folder, {"name": "full"}, ("cuda", "bf16"), fast_paths=fast_paths)
    assert not backend.info()["flash_linear_attention"] and backend._loss_model.mixers.can_share_prefixes
    backend.execution = replace(backend.execution, fast_paths=())
    assert_same(gradients_of(backend, rows), expected, TOLERANCE["bf16"])
    # Other models in the process are as they were.
    with pytest.raises(RuntimeError, match="not supported on Hopper"):
        plain_answer(backend, folder, rows, use_kernels=False)


def _as_one(ends):
    return {"cu_seqlens": ends[[0, -1]], "cu_seqlens_cpu": ends[[0, -1]].cpu()}


@pytest.mark.needs("real")
def test_flash_linear_attention_is_used_where_it_is_installed(tmp_path, card):
    folder = family_model(tmp_path, "qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    assert compare(folder, card, 1000, 60).info()["flash_linear_attention"] == bool(find_spec("fla"))
