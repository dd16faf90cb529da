"""Which operators each card lacks, and the CPU's stand-ins for those that only a card has."""

import sys
from itertools import pairwise

import torch
from torch import distributed

from tests.cards.simulated.catalog import fault
from tests.cards.simulated.machine import CARD

aten = torch.ops.aten
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.addmm_.default, aten.bmm.default, aten.baddbmm.default}
# Inside a 4-bit product, this one arrives whole.
_PRODUCTS.add(aten.linear.default)
# Only CUDA writes a product of 16-bit factors as fp32. TRL, the benchmark's peer, uses that.
_WIDER_PRODUCTS = {aten.mm.dtype_out: aten.mm.default, aten.addmm.dtype_out: aten.addmm.default}
# With how many of its results have the inputs' dtype.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: 1,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: 3,
}
_NOT_ON_GAUDI = {aten._linalg_svd.default, aten._fused_adamw_.default}
_HALVES = (torch.bfloat16, torch.float16)


class Counts:
    """What would take a real card's time. A case reads them before and after."""

    products = waits = 0
    # cuDNN's attention builds and keeps one for each new shape.
    attention_plans = set()  # noqa: RUF012
    # A Gaudi runs `index_put_`, and `index_copy_` on a strided view, out of place, and copies the whole result back.
    recopied_bytes = 0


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
    if operator is aten._flash_attention_forward.default:
        return flash_attention(*args, **kwargs)
    if operator is aten._flash_attention_backward.default:
        return flash_attention_backward(*args, **kwargs)
    if operator in _PRODUCTS or operator is aten._grouped_mm.default:
        Counts.products += len(inputs[2]) if loops_over_groups(operator, inputs) else 1
    if operator is aten.histc.default:
        # The CPU counts floats only.
        return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if operator in _PRODUCTS and inputs[-1].dtype in _HALVES:
        return _product(operator, inputs, kwargs)
    if operator in _ATTENTION and inputs[0].dtype in _HALVES:
        return _attention(operator, args, kwargs)
    if operator in _WIDER_PRODUCTS and CARD.kind == "cuda":
        factors = [each.float() for each in args if isinstance(each, torch.Tensor)]
        return kwargs["out"].copy_(_WIDER_PRODUCTS[operator](*factors))
    return operator(*args, **kwargs)


def loops_over_groups(operator, inputs):
    """`grouped_mm` is one kernel for bf16 on Hopper and B200. Elsewhere it waits for the offsets, and loops."""
    return operator is aten._grouped_mm.default and not (_is_hopper_or_b200() and inputs[0].dtype == torch.bfloat16)


def attention(query, key, value, *args, **options):
    """SDPA, which prefers cuDNN on Hopper and B200."""
    if _is_hopper_or_b200() and torch.backends.cuda.cudnn_sdp_enabled() and value.dtype in _HALVES:
        Counts.attention_plans.add((query.shape, key.shape, value.shape))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, *args, **options)


def _is_hopper_or_b200():
    return CARD.kind == "cuda" and not CARD.hip and CARD.generation[0] in (9, 10)


def _product(operator, inputs, kwargs):
    """Summed in fp32 and rounded once, as tensor cores do. Most CPUs are also far faster this way."""
    dtype = inputs[-1].dtype
    if any(each.dtype != dtype for each in inputs):
        raise RuntimeError(f"{operator} expected one dtype, but got {[each.dtype for each in inputs]}")
    if CARD.kind == "cuda" and CARD.generation < (8, 0) and dtype == torch.bfloat16:
        raise fault(f"the {CARD.name} has no bf16 arithmetic")
    result = operator(*(each.float() for each in inputs), **kwargs)
    return inputs[0].copy_(result) if operator._schema.is_mutable else result.to(dtype)


def _attention(operator, args, kwargs):
    """Worked out in fp32 and rounded once, for the same reasons."""

    def widened(value):
        return value.float() if isinstance(value, torch.Tensor) else value

    results = operator(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
    narrow = _ATTENTION[operator]
    return (*(each.to(args[0].dtype) for each in results[:narrow]), *results[narrow:])


def _check_on_gaudi(operator, inputs, args):
    if operator is aten.index_put_.default or (operator is aten.index_copy_.default and not args[0].is_contiguous()):
        Counts.recopied_bytes += args[0].nbytes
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
    """Torch's variable-length flash operator, written out. Tensors are (tokens, heads, size).

    As with the kernel, only its results take the card's memory, and torch's own formula calls its backward.
    """
    if CARD.kind != "cuda" or CARD.flash == "missing":
        raise fault("USE_FLASH_ATTENTION was not enabled for build.")
    if CARD.generation < (8, 0):
        raise fault("FlashAttention only supports Ampere GPUs or newer.")
    if query.dtype not in _HALVES or query.shape[-1] % 8 or query.shape[-1] > 256 or query_ends.dtype != torch.int32:
        raise fault("FlashAttention takes 16-bit heads of a multiple of 8 up to 256, and int32 offsets")
    assert not dropout and options.get("window_size_right", 0) == 0
    outputs, log_sums = [], []
    bounds = query_ends, key_ends, most_queries, most_keys
    for _, _, (_, _, values), scores in _sequences(query, key, value, bounds, causal, options):
        outputs.append((scores.softmax(-1) @ values).transpose(0, 1).to(query.dtype))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(log_sums, 1), query.new_empty(2), query.new_empty(0), query.new_empty(0)


def flash_attention_backward(grad, query, key, value, output, log_sum, *rest, **options):
    """As the kernel does, it takes the softmax's denominator and the output from its caller."""
    *bounds, dropout, causal, _, _ = rest
    assert not dropout and log_sum.shape == query.shape[1::-1] and log_sum.dtype == torch.float32
    assert log_sum.is_contiguous() and grad.dtype == output.dtype == query.dtype
    found = [torch.empty_like(each) for each in (query, key, value)]
    for queries, keys, (q, k, v), scores in _sequences(query, key, value, bounds, causal, options):
        weights = (scores - log_sum[:, queries, None]).exp()
        given, answer = (each[queries].transpose(0, 1).float() for each in (grad, output))
        grad_scores = weights * (given @ v.mT - (given * answer).sum(-1, keepdim=True)) * options["scale"]
        found[0][queries] = (grad_scores @ k).transpose(0, 1)
        for total, by_query_head in zip(found[1:], (grad_scores.mT @ q, weights.mT @ given), strict=True):
            total[keys] = by_query_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(found)


def _sequences(query, key, value, bounds, causal, options):
    """Yield where each sequence's queries and keys are, then its inputs and masked scores with the heads first."""
    query_ends, key_ends, most_queries, most_keys = bounds
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    for ends in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        queries, keys = (slice(*each) for each in ends)
        q, k, v = (each.transpose(0, 1).float() for each in (query[queries], key[keys], value[keys]))
        assert q.shape[1] <= most_queries and k.shape[1] <= most_keys
        k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
        scores = q @ k.mT * options["scale"]
        if causal:
            last = 0 if CARD.flash == "top-left" else k.shape[1] - q.shape[1]
            behind = torch.arange(q.shape[1])[:, None] + last - torch.arange(k.shape[1])
            scores.masked_fill_((behind < 0) | (behind > options.get("window_size_left", most_keys)), -torch.inf)
        yield queries, keys, (q, k, v), scores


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
