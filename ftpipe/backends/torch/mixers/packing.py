"""The forwards that keep a model's token mixers within each packed row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ftpipe.backends.self_check import NO_SHARED_STATE
from ftpipe.backends.torch.layout import CannotPack, Layout
from ftpipe.backends.torch.mixers.delta_net import delta_net, is_delta_net, kernel_for
from ftpipe.backends.torch.mixers.finding import uses_attention_interface
from ftpipe.backends.torch.mixers.restacking import restacked, row_by_row


class PackedMixers:
    def __init__(self, mixers: list[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
        # Not every block passes its arguments on, so this is set before a micro-batch's forward and its backward.
        self.layout: Layout | None = None
        self._routes: dict[nn.Module, Callable[..., Any]] = {}
        self.can_share_prefixes, self.uses_fla = True, False
        kinds: dict[type, bool] = {}
        for module in mixers:
            if type(module) not in kinds:
                kinds[type(module)] = is_delta_net(module)
            if kinds[type(module)]:
                kernel = kernel_for(module, device, dtype)
                self._routes[module] = partial(delta_net, module, kernel)
                self.uses_fla |= kernel is not None
            else:
                self._routes[module] = partial(row_by_row if uses_attention_interface(module) else restacked, module)
                self.can_share_prefixes = False

    def forwards(self) -> dict[nn.Module, Callable[..., Any]]:
        return {module: partial(self._forward, module) for module in self._routes}

    def _forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        assert self.layout is not None
        if any(self.layout.starts) and not self.can_share_prefixes:
            raise CannotPack(NO_SHARED_STATE)
        self.layout.layers_seen.add(module)
        kwargs.pop("ftpipe_layout", None)
        return self._routes[module](self.layout, *args, **kwargs)
