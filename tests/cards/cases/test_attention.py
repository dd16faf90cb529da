"""Packed attention on the card, against one masked softmax on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from ftpipe.backends.torch.attention import flash_is_right, packed_attention
from ftpipe.backends.torch.packed_layout import PackedLayout
from ftpipe.backends.torch.tensor_ops import DTYPES
from tests.backends.loaded import assert_same, gradients_of, load, plain_answer, sequences
from tests.families import family_model

pytestmark = pytest.mark.needs("cuda")
HEADS, KEY_HEADS, SIZE = 4, 2, 16
# Each segment's length and parent. The first two may be inherited.
TREE = [(20, None), (13, 0), (9, 1), (1, 2), (6, 2), (11, 2), (3, 1), (18, 1), (2, 1), (5, 1), (1, 1), (4, 1)]


def has_flash():
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability() >= (8, 0)


def paths_of(tree):
    paths = []
    for number, (_, parent) in enumerate(tree):
        paths.append([number] if parent is None else [*paths[parent], number])
    return paths


def attend(tree, inherits, query, key, value, sinks=None, window=None, chunk=None):
    """Our attention, with the first segments left by earlier micro-batches. Tensors are (tokens, heads, size)."""
    module, lengths = nn.Module(), [length for length, _ in tree]
    module.layer_idx, module.config = 0, SimpleNamespace(attention_chunk_size=chunk, layer_types=["chunked_attention"])
    sizes = [*lengths[:inherits], sum(lengths[inherits:])]
    *earlier, own = zip(key.split(sizes), value.split(sizes), strict=True)
    uses_flash = has_flash() and flash_is_right(query.device, query.dtype, SIZE, sinks is not None)
    # Some of ROCm's builds fail the trial, which is no fault.
    assert uses_flash == has_flash() or torch.version.hip
    layout = PackedLayout(lengths, paths_of(tree)[inherits:], query.device, [{module: each} for each in earlier])
    layout.flash_sizes = frozenset([SIZE] if uses_flash else [])
    tensors = (each.transpose(0, 1)[None] for each in (query[-sizes[-1] :], *own))
    return packed_attention(module, *tensors, None, ftpipe_layout=layout, sliding_window=window, s_aux=sinks)[0][0]


def masked_softmax(tree, query, key, value, sinks=None, window=None, chunk=None):
    lengths, paths = [length for length, _ in tree], paths_of(tree)
    segment = np.repeat(np.arange(len(tree)), lengths)
    position = np.concatenate([sum(lengths[at] for at in path[:-1]) + np.arange(lengths[path[-1]]) for path in paths])
    behind = position[:, None] - position
    sees = np.array([np.isin(segment, paths[each]) for each in segment]) & (behind >= 0) & (behind < (window or 1e9))
    if chunk:
        sees &= position[:, None] // chunk == position // chunk
    key, value = (each.repeat_interleave(HEADS // KEY_HEADS, 1) for each in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query, key) / SIZE**0.5).masked_fill(~torch.tensor(sees), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def random_inputs(tree, dtype):
    generator, tokens = torch.Generator().manual_seed(0), sum(length for length, _ in tree)
    return [torch.randn(tokens, heads, SIZE, generator=generator).to(dtype) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]


@pytest.mark.parametrize(
    ("tree", "inherits", "has_sinks", "reach"),
    [
        ([*TREE, (7, None), (8, 12), (2, 12)], 0, False, {}),
        (TREE, 2, True, {}),
        (TREE, 1, False, {"chunk": 24}),
        (TREE, 0, False, {"chunk": 11}),
        (TREE, 2, True, {"window": 30}),
        (TREE, 0, False, {"window": 4}),
        (TREE[:3], 2, False, {}),
        ([(9, None), *[(1, 0)] * 8], 1, False, {}),
    ],
    ids=["nested", "inherited", "chunks", "short chunks", "window", "short window", "one row", "rows of one token"],
)
def test_shared_prefixes_give_the_masked_softmaxs_output_and_gradients(card, tree, inherits, has_sinks, reach):
    dtype = DTYPES[card.precision]
    given = random_inputs(tree, dtype) + ([torch.linspace(0, 4, HEADS).to(dtype)] if has_sinks else [])
    on_card, on_cpu = ([each.to(*place).requires_grad_() for each in given] for place in (["cuda"], [torch.float32]))
    ours = attend(tree, inherits, *on_card, **reach)
    plain = masked_softmax(tree, *on_cpu, **reach)[-len(ours) :]
    grad = torch.randn(plain.shape, generator=torch.Generator().manual_seed(1))
    found = [ours, *torch.autograd.grad(ours, on_card, grad.to(ours))]
    for actual, expected in zip(found, [plain, *torch.autograd.grad(plain, on_cpu, grad)], strict=True):
        assert (actual.cpu().float() - expected).norm() <= 0.015 * expected.norm()


@pytest.mark.parametrize("reach", [{}, {"window": 400}, {"chunk": 900}], ids=["whole", "window", "chunks"])
def test_memory_does_not_grow_with_rows_times_prefix_and_the_host_never_waits(card, reach, record_property):
    peaks = []
    # The same tokens, in more rows.
    for rows in (8, 32):
        tree = [(512, None), *[(64 // rows, 0)] * rows]
        inputs = [each.to("cuda").requires_grad_() for each in random_inputs(tree, DTYPES[card.precision])]
        # The trial of the kernel waits, and a real card sets memory aside at its first call.
        attend([(576, None)], 0, *inputs)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error")
        try:
            attend(tree, 0, *inputs, **reach).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        peaks.append(torch.cuda.max_memory_allocated() - held)
    record_property("figure", f"{peaks[0] >> 10} KiB for 8 rows, {peaks[1] >> 10} KiB for 32")
    assert peaks[1] <= 1.2 * peaks[0]


@pytest.mark.needs("bf16")
def test_heads_too_wide_for_flash_do_not_cost_the_other_layers_theirs(tmp_path):
    folder, rows = family_model(tmp_path / "model", "gemma4_text", global_head_dim=512), sequences()[:3]
    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    # Gemma 4 does not scale its scores. With the norms at one, bf16's rounding would decide the softmax.
    for block in model.model.layers:
        block.self_attn.q_norm.weight.data.fill_(block.self_attn.head_dim**-0.5)
    model.save_pretrained(folder)
    backend = load(folder, device=("cuda", "bf16"))
    assert backend.info()["flash_attention"] == has_flash() or torch.version.hip
    assert backend._loss_model.flash_sizes <= {8}
    assert_same(gradients_of(backend, rows), plain_answer(backend, folder, rows, use_kernels=False), 0.1)
