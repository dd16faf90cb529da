from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from ftpipe.backends.torch import attention, loss
from ftpipe.backends.torch.attention import packed_attention
from ftpipe.backends.torch.cpu_attention import TreeAttention
from ftpipe.backends.torch.devices import cpu
from ftpipe.backends.torch.devices.cpu import CpuDevice
from ftpipe.backends.torch.fused_layers import Norm, _Rotation
from ftpipe.backends.torch.fused_lora import AdaptedLinear, AdaptedMlp, LoraGroup
from ftpipe.backends.torch.kernels import Kernels, norm
from ftpipe.backends.torch.packed_layout import PackedLayout
from ftpipe.training.step_plan import CHUNKED_LOSS, FAST_PATHS, FUSED_LAYERS, PACKING, PREFIX_SHARING, ExecutionOptions
from tests.backends.loaded import ARCHITECTURES, assert_same, check, gradients_of, load, plain_answer, sequences
from tests.planning import sft_plan
from tests.support import tiny_model


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_cut_matches_plain_transformers_and_peft(tmp_path, architecture, method):
    folder = tiny_model(tmp_path / "model", architecture, **ARCHITECTURES[architecture])
    backend = load(folder, {"name": method})
    assert check(backend) == {}
    expected = plain_answer(backend, folder, sequences())
    for execution in (
        ExecutionOptions(1000, False, FAST_PATHS),
        ExecutionOptions(100, True, FAST_PATHS, checkpointed_share=0.5),
        ExecutionOptions(1, True, FAST_PATHS),
        ExecutionOptions(150, True, ()),
    ):
        backend.execution = execution
        assert_same(gradients_of(backend, sequences()), expected)


@pytest.mark.slow_variants
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("method", ["lora", "dora", "full"])
def test_onednns_products_match_plain_transformers_and_peft(model_folder, monkeypatch, method):
    monkeypatch.setattr(cpu, "onednn_beats_mkl", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(cpu, "SMALLEST_ONEDNN_PRODUCT", 1)
    backend = load(model_folder, {"name": method})
    assert check(backend) == {}
    expected = plain_answer(backend, model_folder, sequences())
    for execution in (ExecutionOptions(1000, False, FAST_PATHS), ExecutionOptions(60, True, FAST_PATHS)):
        backend.execution = execution
        with torch.profiler.profile() as profile:
            assert_same(gradients_of(backend, sequences()), expected)
        assert "mkldnn::_linear_pointwise" in {each.name for each in profile.events()}


def test_each_combination_of_fast_paths_matches(model_folder):
    backend = load(model_folder)
    expected = plain_answer(backend, model_folder, sequences())
    for paths in (paths for size in range(1, 4) for paths in combinations(FAST_PATHS, size)):
        if PACKING in paths or PREFIX_SHARING not in paths:
            backend.execution = ExecutionOptions(60, False, paths)
            assert_same(gradients_of(backend, sequences()), expected)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_chunked_loss_in_many_chunks_with_trainable_rows_or_head(tmp_path, monkeypatch, tied, method):
    monkeypatch.setattr("ftpipe.hardware.devices.Cpu.logits_at_once", 1)
    folder = tiny_model(tmp_path / "model", tie_word_embeddings=tied)
    backend = load(folder, {"name": method}, foreign=True)
    rows = sequences()
    rows[-1][0][10:14] = [1, 2, 1, 2]
    assert method == "full" or sum("trainable_tokens" in name for name in backend.parameters) == (1 if tied else 2)
    assert_same(gradients_of(backend, rows), plain_answer(backend, folder, rows))


def test_qlora_matches_bitsandbytes_under_peft(tmp_path):
    from transformers import BitsAndBytesConfig

    # On some CPUs, plain bitsandbytes is wrong for narrower layers.
    model_folder = tiny_model(tmp_path, hidden_size=64)
    backend = load(model_folder, {"name": "qlora"})
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    assert check(backend) == {}
    expected = plain_answer(backend, model_folder, sequences(), quantization_config=config, device_map="cpu")
    backend.evaluate(sft_plan(sequences(), replace(backend.execution, fast_paths=())), lambda tokens: None)
    assert_same(gradients_of(backend, sequences()), expected)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_bf16_passes_the_check_and_keeps_fp32_weights(model_folder, method):
    backend = load(model_folder, {"name": method}, device=("cpu", "bf16"))
    assert check(backend) == {}
    assert {each.dtype for each in backend.parameters.values()} == {torch.float32}
    assert_same(gradients_of(backend, sequences()), plain_answer(backend, model_folder, sequences()), tolerance=0.1)


def test_fused_dropout_gives_the_gradients_of_pefts(model_folder):
    backend = load(model_folder, {"dropout": 0.3})
    row = sequences()[-1:]
    backend.execution = ExecutionOptions(1000, False, ())
    expected = gradients_of(backend, row)
    for checkpointing in (False, True):
        backend.execution = ExecutionOptions(1000, checkpointing, FAST_PATHS)
        assert_same(gradients_of(backend, row), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_shared_prefix_enters_the_model_once_however_many_passes_there_are(model_folder, checkpointing):
    backend = load(model_folder)
    backend.execution = ExecutionOptions(40, checkpointing, FAST_PATHS)
    seen = []
    backend.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0][0].tolist()))
    gradients_of(backend, sequences())
    prefix = sequences()[0][0][:21].tolist()
    assert len(seen) > 3
    assert sum(str(ids).count(str(prefix)[1:-1]) for ids in seen) == 1


def test_dynamic_rope_in_one_type_of_layer_rules_out_packing_past_its_length(tmp_path):
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e6},
    }
    settings = {**ARCHITECTURES["gemma3_text"], "rope_parameters": rope, "max_position_embeddings": 128}
    folder = tiny_model(tmp_path, "gemma3_text", **settings)
    assert check(load(folder, longest=128)) == {}
    assert set(check(load(folder, longest=129))) == {PACKING, PREFIX_SHARING}


def test_a_window_that_only_the_mask_knows_is_caught(tmp_path, monkeypatch):
    folder = tiny_model(tmp_path / "model", "mistral", sliding_window=60)
    segment = attention._segment
    monkeypatch.setattr(attention, "_segment", lambda *given: segment(*given[:4], given[4]._replace(window=None), ()))
    assert check(load(folder, longest=60)) == {}
    assert set(check(load(folder, longest=61))) == {PACKING, PREFIX_SHARING}


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("function", "which", "refused"),
    [
        (AdaptedLinear, 4, {FUSED_LAYERS}),
        (AdaptedLinear, 3, {FUSED_LAYERS}),
        (AdaptedMlp, 0, {FUSED_LAYERS}),
        (AdaptedMlp, 8, {FUSED_LAYERS}),
        (_Rotation, 0, {FUSED_LAYERS}),
        (TreeAttention, 1, {PACKING, PREFIX_SHARING}),
        (Norm, 0, {FUSED_LAYERS}),
        (loss._ChunkedLoss, 0, {CHUNKED_LOSS}),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_self_check_catches_a_broken_backward(model_folder, monkeypatch, function, which, refused, precision):
    backward = function.backward

    def slightly_wrong(ctx, *grads):
        gradients = list(backward(ctx, *grads))
        if gradients[which] is not None:
            gradients[which] = gradients[which] * 0.95
        return tuple(gradients)

    monkeypatch.setattr(function, "backward", staticmethod(slightly_wrong))
    backend = load(model_folder, device=("cpu", precision))
    for name, parameter in backend.parameters.items():
        if "lora_B" in name:
            parameter.data.zero_()
    verdict = check(backend)
    assert set(verdict) == refused
    assert all("gradient" in reason for reason in verdict.values())
    assert set(backend.execution.fast_paths) == set(FAST_PATHS) - refused
    assert not any(each.any() for name, each in backend.parameters.items() if "lora_B" in name)


def test_the_self_check_catches_a_prefix_that_gets_no_gradient(model_folder, monkeypatch):
    backward = torch.autograd.backward
    monkeypatch.setattr(torch.autograd, "backward", lambda roots, grads: backward(roots[:1], grads[:1]))
    assert set(check(load(model_folder))) == {"prefix sharing"}


def test_fused_layers_stay_on_after_an_evaluation(model_folder, monkeypatch):
    calls = []

    def counted(function):
        return lambda *given: calls.append(1) or function(*given)

    # Without gradients, a norm calls its kernel directly.
    monkeypatch.setattr(CpuDevice, "kernels", lambda *_: Kernels(norm=counted(norm)))
    backend = load(model_folder)
    for function in (AdaptedLinear, AdaptedMlp):
        monkeypatch.setattr(function, "apply", counted(function.apply))
    gradients_of(backend, sequences())
    backend.evaluate(sft_plan(sequences(), backend.execution), lambda tokens: None)
    gradients_of(backend, sequences())
    assert len(calls) == 3 * (2 * (2 + 1 + 2) + 1)


def test_long_rows_behind_a_short_prefix(model_folder):
    rows = [
        (np.concatenate([np.arange(3, 13), np.resize(row, 700)]), np.ones(710, bool)) for row, _ in sequences()[-2:]
    ]
    backend = load(model_folder)
    assert_same(gradients_of(backend, rows), plain_answer(backend, model_folder, rows))


@pytest.fixture
def frozen_products(monkeypatch):
    """Notes the tokens and the output widths of each forward product with frozen weights."""
    seen, add_frozen = [], LoraGroup.add_frozen

    def noting(self, inputs, outputs):
        seen.append((inputs.shape[-2], inputs.shape[-1], *(each.shape[-1] for each in outputs)))
        add_frozen(self, inputs, outputs)

    monkeypatch.setattr(LoraGroup, "add_frozen", noting)
    return seen


def test_the_last_block_skips_unlabelled_positions_and_a_long_row_passes_mlps_in_tiles(model_folder, frozen_products):
    rows = [(np.resize(sequences()[-1][0], 2101), np.arange(2101) > 2000)]
    backend = load(model_folder, max_tokens=1024)
    frozen_products.clear()
    assert_same(gradients_of(backend, rows), plain_answer(backend, model_folder, rows))
    assert [tokens for tokens, *widths in frozen_products if widths == [32, 64, 64]] == [700, 700, 700, 101]
    assert [tokens for tokens, *widths in frozen_products if widths == [32, 32]] == [2100, 101]


@pytest.mark.parametrize(("share", "blocks"), [(0, 0), (0.5, 1), (1, 2)])
def test_only_the_chosen_blocks_are_recomputed_and_not_their_last_product(model_folder, frozen_products, share, blocks):
    backend = load(model_folder)
    backend.execution = backend.execution.recomputing(share, False)
    frozen_products.clear()
    gradients_of(backend, [(sequences()[-1][0], np.ones(90, bool))])
    widths = [widths for _, *widths in frozen_products]
    assert (widths.count([32, 32, 16, 16]), widths.count([64, 32])) == (2 + blocks, 2)


def test_fused_layers_with_biases(tmp_path):
    folder = tiny_model(tmp_path / "model", mlp_bias=True, attention_bias=True)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.copy_(torch.arange(len(parameter)).sin() / 4)
    model.save_pretrained(folder)
    backend = load(folder)
    assert check(backend) == {}
    assert_same(gradients_of(backend, sequences()), plain_answer(backend, folder, sequences()))


def test_norms_with_uneven_and_zero_weights(tmp_path):
    folder = tiny_model(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.copy_(torch.arange(32) / 8 - (1 if "input" in name else 1.001))
    model.save_pretrained(folder)
    backend = load(folder)
    assert_same(gradients_of(backend, sequences()), plain_answer(backend, folder, sequences()))


@pytest.mark.parametrize(
    ("queries", "keys", "heads"), [(1, 9, 3), (40, 40, 1), (130, 201, 3), (300, 300, 6), (500, 1500, 2)]
)
def test_attentions_bf16_gradients_on_a_cpu_are_those_of_fp32_also_for_huge_scores(queries, keys, heads):
    generator = torch.Generator().manual_seed(0)
    *given, grad = (
        torch.randn(1, *size, 16, generator=generator) for size in [(6, keys), *[(heads, keys)] * 2, (queries, 6)]
    )
    # A part that all keys share, as a bias gives them.
    given[0][..., 0], given[1][..., 0] = 60, 60
    given = [each.bfloat16().float().requires_grad_() for each in given]
    lengths, paths = ([keys - queries, queries], [[0], [0, 1]]) if keys > queries else ([keys], [[0]])
    layout = PackedLayout(lengths, paths, torch.device("cpu"), [])
    ours, _ = packed_attention(torch.nn.Module(), *(each.bfloat16() for each in given), None, ftpipe_layout=layout)
    plain = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=True, enable_gqa=True).transpose(1, 2)
    both = (torch.autograd.grad(each[:, -queries:].float(), given, grad) for each in (ours, plain))
    for found, expected in zip(*both, strict=True):
        # The more keys share the attention, the lower their log-weights, and the coarser bf16 is for those.
        assert (found - expected)[..., 1:].norm() <= (0.015 if keys > 1000 else 0.01) * expected[..., 1:].norm()
