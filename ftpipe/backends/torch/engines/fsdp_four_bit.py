"""4-bit weights under FSDP. Their bytes are sharded, and their scales, which are a few percent, stay whole."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ftpipe.backends.torch.experts.four_bit import four_bit_state

# FSDP shards floats only. It copies fp32 bit for bit, where bf16 might lose what looks like a NaN.
_CARRIER = torch.float32


class FourBitShards:
    def __init__(self, part: nn.Module) -> None:
        """Make the part's 4-bit weights plain parameters, before it is sharded."""
        self._states: list[tuple[nn.Module, str, dict[str, Any]]] = []
        # Those whose bytes make no whole number of floats. They stay as they are.
        self.left_out: set[nn.Parameter] = set()
        for module in part.modules():
            for name, each in list(module.named_parameters(recurse=False)):
                if not four_bit_state(each) or hasattr(each, "to_local"):
                    continue
                if each.nbytes % _CARRIER.itemsize:
                    self.left_out.add(each)
                    continue
                is_stack = hasattr(each, "four_bit")
                kind, rows = ("four_bit", each.data) if is_stack else ("quant_state", each.data.view(1, -1))
                floats = rows.view(_CARRIER)
                setattr(module, name, nn.Parameter(floats if is_stack else floats.view(-1, 1), requires_grad=False))
                self._states.append((module, name, {kind: getattr(each, kind)}))

    def follow(self, part: nn.Module) -> None:
        """Keep the scales on whichever tensors FSDP puts in the weights' places. Its own hook runs before this one."""
        if self._states:
            self._attach(False)
            part.register_forward_pre_hook(partial(self._attach, True))

    def _attach(self, is_gathered: bool, *_: Any) -> None:
        for module, name, state in self._states:
            weight = getattr(module, name)
            vars(weight).update(state)
            if stack := state.get("four_bit"):
                stack.packed = weight.data.view(torch.uint8) if is_gathered else None
