"""A short causal convolution over packed tokens, in which each segment follows its own ancestors only."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ftpipe.backends.torch.layout import Layout
from ftpipe.backends.torch.tensors import to_device


@dataclass(frozen=True)
class _Seams:
    """The tokens that begin a segment, whose windows differ from their packed neighbours."""

    tokens: Tensor
    # The packed tokens that these windows and the tail read. The two index the history, followed by those.
    sources: Tensor
    windows: Tensor
    tail: Tensor


def causal_convolution(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Convolve each channel of (tokens, channels). Return that, and the history for what continues the last segment."""
    channels, _, width = weight.shape
    seams = layout.once(_seams, width)
    # As an image with its channels last, the tokens need no transposing.
    image = inputs[None, None].permute(0, 3, 1, 2)
    outputs = functional.conv2d(image, weight[:, :, None], bias, padding=(0, width - 1), groups=channels)
    outputs = outputs.permute(0, 2, 3, 1).reshape(-1, channels)[: len(inputs)]
    history = inputs.new_zeros(width - 1, channels) if history is None else history
    known = torch.cat([history, inputs.index_select(0, seams.sources)])
    windows = known.index_select(0, seams.windows).view(-1, width, channels)
    mended = (windows.float() * weight.squeeze(1).T).sum(1) + (0 if bias is None else bias)
    return outputs.index_copy(0, seams.tokens, mended.to(outputs.dtype)), known.index_select(0, seams.tail)


def convolution_step(inputs: Tensor, weight: Tensor, bias: Tensor | None, histories: Tensor) -> Tensor:
    """Convolve tokens that each follow a history of their own, and move those histories on."""
    windows = torch.cat([histories, inputs[:, None]], 1)
    histories.copy_(windows[:, 1:])
    return (windows.float() * weight.squeeze(1).T).sum(1) + (0 if bias is None else bias)


def _seams(layout: Layout, width: int) -> _Seams:
    reach = width - 1
    tokens: list[int] = []
    windows: list[int] = []
    # The last tokens up to each segment's end. Negative numbers count back into the history.
    tails: list[list[int]] = []
    for offset, length, parent in zip(layout.offsets, layout.own_lengths, layout.parents, strict=False):
        before, own = [*range(-reach, 0)] if parent is None else tails[parent], range(offset, offset + length)
        line = [*before, *own[:reach]]
        tokens += own[:reach]
        windows += [token for at in range(len(own[:reach])) for token in line[at : at + width]]
        tails.append([*before, *own[-reach:]][-reach:])
    sources, places = np.unique([*range(-reach, 0), *windows, *tails[-1]], return_inverse=True)
    parts = np.array(tokens), sources[reach:], places[reach:-reach], places[-reach:]
    return _Seams(*(to_device(each, layout.device) for each in parts))
