"""Today's families on the fast paths, against plain transformers on one row at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5

from ftpipe.backends.self_check import NO_SHARED_STATE
from ftpipe.backends.torch.mixers import packing
from ftpipe.backends.torch.mixers.delta_net import causal_convolution
from ftpipe.backends.torch.mixers.delta_rule import delta_rule
from ftpipe.backends.torch.packed_layout import PackedLayout
from ftpipe.pipeline.errors import InputError
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.step_plan import CHUNKED_LOSS, FUSED_LAYERS, PACKING, PREFIX_SHARING
from tests.backends.loaded import assert_same, check, gradients_of, load, plain_answer, sequences
from tests.backends.preferences import OBJECTIVES, pairs, papers_answer
from tests.families import FAMILIES, family_model
from tests.models.every_family.shrinking import save_tiny
from tests.planning import sft_plan
from tests.support import tiny_model

FULL = {"name": "full"}
UNLISTED = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 8, "chunk_size": 16},
    # Linear attention without a convolution.
    "minimax": {"head_dim": 8, "num_local_experts": 2, "block_size": 16},
}
RESTACKED = {"lfm2", "falcon_h1", "nemotron_h", "granitemoehybrid", *UNLISTED}
CHANGES = {
    # Layers that read an earlier layer's keys and values.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "falcon_h1": {"mlp_multipliers": [0.5, 2.0]},
    "qwen3_next": {"linear_value_head_dim": 16},
}


@pytest.fixture(scope="module", params=[*FAMILIES, *UNLISTED])
def family(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param) / "model"
    if name in UNLISTED:
        return name, tiny_model(folder, name, **UNLISTED[name])
    return name, _with_long_memory(family_model(folder, name, **CHANGES.get(name, {})))


def _with_long_memory(folder):
    """A new model's state fades within a token or two, which would hide one that leaks or is lost."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.copy_(torch.linspace(-5, 1, len(parameter)))
    model.save_pretrained(folder)
    return folder


def _refusals(name):
    return {PREFIX_SHARING: NO_SHARED_STATE} if name in RESTACKED else {}


@pytest.mark.slow_variants
def test_every_cut_matches_plain_transformers(family):
    name, folder = family
    backend = load(folder, FULL)
    assert check(backend) == _refusals(name)
    expected = plain_answer(backend, folder, sequences())
    for tokens, checkpointing in ((1000, False), (100, True)):
        backend.execution = replace(backend.execution, max_tokens=tokens, gradient_checkpointing=checkpointing)
        assert_same(gradients_of(backend, sequences()), expected)


@pytest.mark.slow_variants
def test_adapters_keep_the_fast_paths_in_bf16(family):
    name, folder = family
    assert check(load(folder, device=("cpu", "bf16"), gradient_checkpointing=True)) == _refusals(name)


def test_changing_one_packed_row_changes_no_other_rows_logits(family):
    backend, seen = load(family[1], FULL), []
    execution = replace(backend.execution, max_tokens=1000, fast_paths=(PACKING, FUSED_LAYERS))
    backend.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: seen.append(logits[0]))
    random = np.random.default_rng(0)
    rows = [(random.integers(3, 300, size + 1), np.ones(size + 1, bool)) for size in (40, 35, 9, 2)]
    backend.evaluate(sft_plan(rows, execution), lambda share: None)
    rows[1] = random.integers(3, 300, 36), rows[1][1]
    backend.evaluate(sft_plan(rows, execution), lambda share: None)
    changes = [each.max().item() for each in (seen[0] - seen[1]).abs().split([40, 35, 9, 2])]
    # An expert's product rounds by how many tokens it gets.
    assert changes.pop(1) > 0.01 and max(changes) < 1e-5


@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1", "gpt_oss"])
def test_dpo_gives_the_papers_loss_and_gradients(tmp_path, name):
    folder, objective = _with_long_memory(family_model(tmp_path, name)), OBJECTIVES["sigmoid with SFT"]
    backend = load(folder, FULL)
    backend._job = replace(backend._job, objective=objective.build())
    assert check(backend) == _refusals(name)
    expected = papers_answer(AutoModelForCausalLM.from_pretrained(folder).train(), objective, pairs())
    for tokens in (1000, 60):
        execution = replace(backend.execution, max_tokens=tokens, gradient_checkpointing=tokens == 60)
        backend.compute_gradients(plan_step(pairs(), objective.build(), execution), 0, lambda share: None)
        gradients = {name: each.grad.clone() for name, each in backend.parameters.items()}
        assert_same((backend.apply_gradients(0.0)[0], gradients), expected)


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_adapters_match_peft(tmp_path, name):
    folder = family_model(tmp_path / "model", name)
    backend = load(folder)
    assert check(backend) == _refusals(name)
    assert_same(gradients_of(backend, sequences()), plain_answer(backend, folder, sequences()))


@pytest.mark.shows("method.legacy_targets")
def test_a_delta_nets_output_is_adapted_and_mambas_is_refused(tmp_path):
    folder = family_model(tmp_path / "model", "qwen3_5_text")
    stored, backend = load(folder, {"legacy_targets": True}), load(folder)
    assert {*backend.info()["adapted_layers"]} - {*stored.info()["adapted_layers"]} == {"out_proj"}
    assert check(backend) == {}
    assert_same(gradients_of(backend, sequences()), plain_answer(backend, folder, sequences()))
    with pytest.raises(InputError, match="reads that weight directly"):
        load(family_model(tmp_path / "mamba", "falcon_h1"), {"targets": ["out_proj"]})


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_published_wrappers_keep_every_fast_path(tmp_path, name):
    text = AutoConfig.from_pretrained(family_model(tmp_path, f"{name}_text")).to_dict()
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model(name, text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    assert check(load(tmp_path)) == {}


def test_llama_4s_wrapper_keeps_the_chunked_loss(tmp_path):
    assert check(load(save_tiny(tmp_path, "llama4"))) == {}


@pytest.mark.parametrize("name", ["glm_moe_dsa", "qwen4_text"])
def test_sparse_attention_picks_its_keys_within_each_packed_row(tmp_path, name):
    folder = save_tiny(tmp_path / "model", name)
    backend = load(folder, {"targets": ["o_proj"]}, max_tokens=1000)
    assert check(backend) == {PREFIX_SHARING: NO_SHARED_STATE}
    assert_same(gradients_of(backend, sequences()), plain_answer(backend, folder, sequences()))


# Segments shorter than the convolution, of whole chunks, and with several children; then a row that stands alone.
TREE = PackedLayout([64, 1, 2, 70, 33, 5], [[0], [0, 1], [0, 1, 2], [0, 1, 3], [0, 4], [5]], torch.device("cpu"), [])


def _along_each_path(compute, *inputs):
    pieces = [each.split(TREE.lengths) for each in inputs]
    rows = (compute(*(torch.cat([own[at] for at in path]) for own in pieces)) for path in TREE.paths)
    return torch.cat([row[-length:] for row, length in zip(rows, TREE.lengths, strict=True)])


def _assert_same_with_gradients(actual, expected, inputs):
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1))
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, grad.to(each))] for each in (actual, expected))
    for own, right in zip(ours, theirs, strict=True):
        assert (own - right).norm() < 2e-5 * right.norm()


@pytest.mark.parametrize("strength", [0.01, 20.0])
def test_the_chunked_delta_rule_is_the_recurrence(strength):
    def recurrence(*inputs):
        state, outputs = torch.zeros(3, 8, 4, dtype=torch.float64), []
        for query, key, value, log_decay, log_beta in zip(*(each.double() for each in inputs), strict=True):
            query, key = (each[:, None] / (each.square().sum(-1) + 1e-6).sqrt()[:, None, None] for each in (query, key))
            state = state * log_decay.exp()[:, None, None]
            state = state + key.mT @ (value[:, None] - key @ state) * log_beta.exp()[:, None, None]
            outputs.append((query @ state)[:, 0] / 8**0.5)
        return torch.stack(outputs)

    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(175, 3, size, generator=generator) for size in (8, 8, 4)]
    inputs += [torch.rand(175, 3, generator=generator) * -scale for scale in (strength, 3)]
    inputs = [each.requires_grad_() for each in inputs]
    _assert_same_with_gradients(delta_rule(*inputs, None, TREE)[0], _along_each_path(recurrence, *inputs), inputs)


def test_the_packed_convolution_is_torchs_along_each_path():
    layer, tokens = torch.nn.Conv1d(6, 6, 4, groups=6, padding=3), torch.randn(175, 6, requires_grad=True)
    actual, _ = causal_convolution(tokens, layer.weight, layer.bias, None, TREE)
    expected = _along_each_path(lambda row: layer(row.T).T[: len(row)], tokens)
    _assert_same_with_gradients(actual, expected, [tokens, *layer.parameters()])


def test_a_delta_net_with_another_formula_runs_its_own_forward(tmp_path, monkeypatch):
    rule = modeling_qwen3_5.torch_chunk_gated_delta_rule
    monkeypatch.setattr(
        modeling_qwen3_5,
        "torch_chunk_gated_delta_rule",
        lambda *given, beta, **rest: rule(*given, beta=2 * beta, **rest),
    )
    assert check(load(family_model(tmp_path, "qwen3_5_text"))) == {PREFIX_SHARING: NO_SHARED_STATE}


def test_the_self_check_catches_a_mixer_that_leaks(tmp_path, monkeypatch):
    monkeypatch.setattr(
        packing, "restacked", lambda module, _, *args, **kwargs: type(module).forward(module, *args, **kwargs)
    )
    backend = load(family_model(tmp_path, "lfm2"))
    assert "differ" in check(backend)[PACKING]
    assert backend.execution.fast_paths == (CHUNKED_LOSS, FUSED_LAYERS)


def test_attention_of_the_old_kind_is_not_packed(tmp_path):
    refused = check(load(tiny_model(tmp_path, "bloom")))
    assert refused.keys() == {PACKING, PREFIX_SHARING} and "attention interface" in refused[PACKING]
