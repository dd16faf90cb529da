import torch

from habana_frameworks.torch import calls
from tests.cards.simulated.catalog import fault


def _refuse_views(*tensors):
    """Gaudi 1.21 is reported to confuse transposed inputs of equal size, and to give wrong values."""
    if not all(each.is_contiguous() for each in tensors):
        raise fault("FusedSDPA was given a transposed view")


class FusedSDPA:
    @staticmethod
    def apply(query, key, value, mask, dropout, is_causal, scale):
        assert query.shape == key.shape and query.dtype == key.dtype == value.dtype
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal, scale=scale
        ).contiguous()
        if not torch.compiler.is_compiling():
            calls["attention"].append([is_causal, mask is not None])
            _refuse_views(query, key, value)
            if output.requires_grad:
                output.register_hook(_refuse_views)
        return output
