"""Gaudi's autocast rules, as in Intel's bridge 1.19, put in the place of the CPU's.

The bridge rounds the inputs of far more operators than CUDA does, among them `mul`. Two variables can name other lists.
"""

import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch._C import DispatchKey, DispatchKeySet

from tests.cards.simulated.catalog import FP32_LIST, LOWER_LIST

_LOWER = """addbmm addmm baddbmm batch_norm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
dot dropout feature_dropout group_norm instance_norm layer_norm leaky_relu linear log_softmax matmul mean mm mul mv
scaled_dot_product_attention softmax"""
_FP32 = """acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
cosine_embedding_loss cosine_similarity cross_entropy_loss dist div divide embedding embedding_bag erfinv exp expm1
hinge_embedding_loss huber_loss kl_div l1_loss log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
multi_margin_loss multilabel_margin_loss nll_loss pdist poisson_nll_loss pow reciprocal renorm rsqrt sinh smooth_l1_loss
soft_margin_loss softplus tan topk triplet_margin_loss true_divide"""
# Where no other list has them, these take the widest type among their inputs.
_WIDEST = "add addcdiv addcmul cat div exp mul pow stack sub"
# Of these, only the first input is lowered.
_NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm")
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU)


def register(variables):
    """Put the rules in force until the returned library is destroyed. The bridge reads its lists as it is loaded."""
    policies = dict.fromkeys(_WIDEST.split(), _widest)
    policies |= dict.fromkeys(_listed(variables.get(FP32_LIST), _FP32), _fp32)
    policies |= {name: _first if name in _NORMS else _lower for name in _listed(variables.get(LOWER_LIST), _LOWER)}
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, policy in policies.items():
            for overload in _overloads(name):
                library.impl(overload, partial(_call, overload, policy), "AutocastCPU", allow_override=True)
    return library


@contextmanager
def gaudis_default_rules():
    library = register({})
    try:
        yield
    finally:
        library._destroy()


def _listed(file, default):
    """A line for each name, taken as it is. The bridge falls back on its default where it cannot open the file."""
    return Path(file).read_bytes().decode().split("\n")[:-1] if file and Path(file).is_file() else default.split()


def _overloads(name):
    packet = getattr(torch.ops.aten, name)
    overloads = [getattr(packet, each) for each in packet.overloads()]
    return [each for each in overloads if not each._schema.is_mutable and torch._C._dispatch_has_kernel(each.name())]


def _call(overload, policy, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST), torch._C.DisableTorchFunction():
        return overload(*policy(args), **kwargs)


def _lower(args):
    return _cast(args, torch.get_autocast_dtype("cpu"))


def _first(args):
    return [*_lower(args[:1]), *args[1:]]


def _fp32(args):
    return _cast(args, torch.float32)


def _widest(args):
    flat = [each for value in args for each in (value if isinstance(value, list | tuple) else [value])]
    return _fp32(args) if any(_is_eligible(each) and each.dtype == torch.float32 for each in flat) else args


def _cast(value, dtype):
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _is_eligible(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
