"""Which operators each card lacks, and the CPU's stand-ins for those that only a card has."""

import sys
from itertools import pairwise

import torch
from torch import distributed

from tests.cards.simulated.catalog import fault
from tests.cards.simulated.machine import CARD

aten = torch.ops.aten
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.addmm_.default, aten.bmm.default, aten.baddbmm.default}
# Only CUDA writes a product of 16-bit factors as fp32. TRL, the benchmark's peer, uses that.
_WIDER_PRODUCTS = {aten.mm.dtype_out: aten.mm.default, aten.addmm.dtype_out: aten.addmm.default}
_NOT_ON_GAUDI = {aten._linalg_svd.default, aten._fused_adamw_.default}
_HALVES = (torch.bfloat16, torch.float16)


def out_of_memory(size):
    if CARD.kind == "hpu":
        return RuntimeError(f"[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::{size}")
    return torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")


def on_card(operator, inputs, args, kwargs):
    """Run an operator as the card would, or fail as it would."""
    if CARD.generation < CARD.oldest_generation:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    if CARD.kind == "hpu":
        _check_on_gaudi(operator, inputs, args)
        if operator.namespace == "bitsandbytes":
            return _bitsandbytes_on_gaudi(operator, args, kwargs)
    if operator is aten.histc.default:
        # The CPU counts floats only.
        return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if operator in _PRODUCTS and inputs[-1].dtype in _HALVES:
        return _product(operator, inputs, kwargs)
    if operator in _WIDER_PRODUCTS and CARD.kind == "cuda":
        factors = [each.float() for each in args if isinstance(each, torch.Tensor)]
        return kwargs["out"].copy_(_WIDER_PRODUCTS[operator](*factors))
    return operator(*args, **kwargs)


def _product(operator, inputs, kwargs):
    """Summed in fp32 and rounded once, as tensor cores do. Most CPUs are also far faster this way."""
    dtype = inputs[-1].dtype
    if any(each.dtype != dtype for each in inputs):
        raise RuntimeError(f"{operator} expected one dtype, but got {[each.dtype for each in inputs]}")
    if CARD.kind == "cuda" and CARD.generation < (8, 0) and dtype == torch.bfloat16:
        raise fault(f"the {CARD.name} has no bf16 arithmetic")
    result = operator(*(each.float() for each in inputs), **kwargs)
    return inputs[0].copy_(result) if operator._schema.is_mutable else result.to(dtype)


def _check_on_gaudi(operator, inputs, args):
    if operator in _NOT_ON_GAUDI:
        raise fault(f"{operator} has no HPU kernel")
    if any(each.dtype == torch.float64 and each.dim() for each in inputs):
        raise fault(f"{operator} is given float64, which an HPU silently makes float32")
    for each in args if operator.namespace == "c10d" else ():
        is_reduction = isinstance(each, torch.ScriptObject) and each._type().name() == "ReduceOp"
        if is_reduction and each.op() in (distributed.ReduceOp.AVG.value, distributed.ReduceOp.PREMUL_SUM.value):
            raise fault("Unsupported ReduceOp for HCCL process group")


def _bitsandbytes_on_gaudi(operator, args, kwargs):
    """The kernel that is registered for an HPU, or else the library's default. Its CPU ones would hide both."""
    if operator.name() == "bitsandbytes::gemm_4bit":
        # Made of other operators, which must reach the HPU's kernels too.
        from tests.cards.simulated.placement import Checks

        with Checks():
            return sys.modules["bitsandbytes.backends.default.ops"]._gemm_4bit_default_impl(*args, **kwargs)
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.HPU), *args, **kwargs)


def flash_attention(query, key, value, query_ends, key_ends, most_queries, most_keys, dropout, causal, _, **options):
    """Torch's variable-length flash operator, written out. Tensors are (tokens, heads, size)."""
    if CARD.kind != "cuda" or CARD.flash == "missing":
        raise fault("USE_FLASH_ATTENTION was not enabled for build.")
    if CARD.generation < (8, 0):
        raise fault("FlashAttention only supports Ampere GPUs or newer.")
    if query.dtype not in _HALVES or query.shape[-1] % 8 or query_ends.dtype != torch.int32:
        raise fault("FlashAttention takes 16-bit heads of a multiple of 8, and int32 offsets")
    assert causal and not dropout and options.get("window_size_right", 0) == 0
    outputs, log_sums = [], []
    with torch.autocast("cpu", enabled=False):
        for _, scores, values in _spans(query, key, value, query_ends, key_ends, most_queries, most_keys, options):
            outputs.append((scores.softmax(-1) @ values).transpose(0, 1).to(query.dtype))
            log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(log_sums, 1), query.new_empty(2), query.new_empty(0), query.new_empty(0)


def flash_attention_backward(grad, query, key, value, output, log_sum, *rest, **options):
    """As the kernel does, it takes the softmax's denominator and the output from its caller."""
    *bounds, dropout, causal, _, _ = rest
    assert causal and not dropout and log_sum.shape == query.shape[1::-1] and log_sum.dtype == torch.float32
    assert all(each.is_contiguous() for each in (grad, output, log_sum)) and grad.dtype == output.dtype == query.dtype
    inputs, total = [each.detach().requires_grad_() for each in (query, key, value)], 0
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        for rows, scores, values in _spans(*inputs, *bounds, options):
            weights = (scores - log_sum[:, rows, None].detach()).exp()
            given, answer = (each[rows].detach().transpose(0, 1).float() for each in (grad, output))
            total = total + (given * (weights @ values - weights.sum(-1, keepdim=True) * answer)).sum()
        return torch.autograd.grad(total, inputs)


def _spans(query, key, value, query_ends, key_ends, most_queries, most_keys, options):
    """Yield each sequence's rows, its masked scores and its values, with the heads first."""
    for queries, keys in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        q, k, v = (
            each[slice(*span)].transpose(0, 1).float() for each, span in ((query, queries), (key, keys), (value, keys))
        )
        assert q.shape[1] <= most_queries and k.shape[1] <= most_keys
        k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
        last = 0 if CARD.flash == "top-left" else k.shape[1] - q.shape[1]
        behind = q.new_ones(q.shape[1]).cumsum(0)[:, None] + last - q.new_ones(k.shape[1]).cumsum(0)
        hidden = (behind < 0) | (behind > options.get("window_size_left", most_keys))
        yield slice(*queries), (q @ k.mT * options["scale"]).masked_fill(hidden, -torch.inf), v


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
):
    """flash-linear-attention's kernel, as transformers' own rule on one sequence at a time."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    assert q.is_cuda and q.dtype == k.dtype == v.dtype in _HALVES and len(q) == 1 and scale is None
    assert cu_seqlens.is_cuda and cu_seqlens.dtype == torch.int64 and cu_seqlens_cpu.is_cpu
    assert initial_state is None or (len(initial_state), initial_state.dtype) == (len(cu_seqlens) - 1, torch.float32)
    with torch.autocast("cuda", enabled=False):
        results = [
            torch_chunk_gated_delta_rule(
                *(each[:, start:end] for each in (q, k, v, g, beta)),
                initial_state=None if initial_state is None else initial_state[number, None],
                output_final_state=True,
                use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            )
            for number, (start, end) in enumerate(pairwise(cu_seqlens_cpu.tolist()))
        ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None


def add_paging(functional):
    """bitsandbytes' paged optimizers keep their state in memory that both sides can reach."""

    def get_paged(*shape, dtype=torch.float32, device=None):
        tensor = torch.empty(shape, dtype=dtype, device=CARD.kind)
        tensor.is_paged = True
        return tensor

    functional.get_paged, functional.prefetch_tensor = get_paged, lambda tensor, to_cpu=False: None
    functional.fill = lambda tensor, value, **_: tensor.fill_(value)
