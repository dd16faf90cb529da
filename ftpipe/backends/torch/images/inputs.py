"""What a micro-batch with images gives the model beside its tokens: features, positions and token types."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ftpipe.backends.job import Job
from ftpipe.backends.torch.images.features import GRID, Encoded, ImageEncoder
from ftpipe.backends.torch.images.pixels import Pixels
from ftpipe.backends.torch.layout import Content, PackedLayout, Runs
from ftpipe.backends.torch.tensors import to_device
from ftpipe.data.images.media import has_media, split_prompt
from ftpipe.models.processor import taken_by
from ftpipe.training.batching.prefix_tree import Ids, Segment

# Gemma 3 attends both ways among the tokens that this input marks.
_TWO_WAY = "token_type_ids"


@dataclass
class _TowerOutput(ModelOutput):
    pooler_output: Any = None
    deepstack_features: Any = None


class ImageInputs:
    """Nothing is loaded until there is an image."""

    def __init__(
        self, model: Any, job: Job, device: torch.device, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._model, self._job, self._device, self._autocast = model, job, device, autocast

    @cached_property
    def pixels(self) -> Pixels:
        assert self._job.processor
        return Pixels(self._job.processor)

    def plain(self, prompt: Sequence[int]) -> dict[str, Tensor]:
        """Return the inputs with which transformers alone would run a prompt."""
        if not has_media(prompt):
            return {"input_ids": torch.tensor([prompt], device=self._device)}
        return self.pixels.plain_inputs(self._model, prompt, self._device)

    def alone(self, prompt: Sequence[int]) -> dict[str, Any]:
        """Return those inputs with features in place of pixels. The tower may run, so its weights must be at hand."""
        ids, media = split_prompt(prompt)
        row = np.array([ids])
        return {"input_ids": to_device(row, self._device), **self.padded([Content(row[0], media)], row)}

    def padded(self, segments: Sequence[Segment | Content], ids: Ids) -> dict[str, Any]:
        """The model works out positions and masks by itself, as it would from pixels."""
        if not any(segment.media for segment in segments):
            return {}
        marked = np.stack(
            [self.pixels.processor.image_tokens(row, each.media) for row, each in zip(ids, segments, strict=True)]
        )
        encoded = [each for own in self._encoded(segments) for each in own]
        grids = [each.grid for each in encoded if each.grid is not None]
        described = {
            **dict.fromkeys(self.pixels.type_keys, torch.from_numpy(marked).long()),
            **({GRID: torch.cat(grids)} if grids else {}),
        }
        inputs = {name: each.to(self._device) for name, each in taken_by(self._model.forward, described).items()}
        return inputs | self._features(encoded, ids.flatten(), marked.flatten())

    def packed(self, layout: PackedLayout) -> dict[str, Any]:
        """Also note in the layout how images shift the positions, and where attention goes both ways."""
        segments = layout.contents
        if not any(segment.media for segment in segments) and not any(layout.shifts.values()):
            return {}
        marks = [self.pixels.processor.image_tokens(each.tokens, each.media) for each in segments]
        encoded, inputs = self._encoded(segments), {}
        if _TWO_WAY in self.pixels.type_keys:
            layout.two_way = list(map(_runs, marks))
        if hasattr(self._model.base_model, "get_rope_index"):
            planes = self._planes(layout, marks, encoded)
            # The first plane is the place in the row. The others are time, height and width.
            inputs["position_ids"] = to_device(np.vstack([layout.positions, planes]), self._device)[:, None]
        if images := [each for own in encoded for each in own]:
            inputs |= self._features(images, np.concatenate([each.tokens for each in segments]), np.concatenate(marks))
        return inputs

    def in_step(self, loss: Tensor, segments: Sequence[Segment]) -> Tensor:
        """Without an image, give the trained vision weights a zero gradient, since all ranks must reduce alike."""
        is_idle = self._job.method.vision != "frozen" and not any(segment.media for segment in segments)
        if not (is_idle and self._job.engine.needs_lockstep and torch.is_grad_enabled()):
            return loss
        return loss + 0 * self._encoder.encode(self.pixels.probes[0].media[0]).features.float().sum()

    @cached_property
    def _encoder(self) -> ImageEncoder:
        return ImageEncoder(self._model, self._job, self.pixels, self._device, self._autocast)

    def _encoded(self, segments: Sequence[Segment | Content]) -> list[list[Encoded]]:
        distinct = {each.digest: each for segment in segments for each in segment.media}
        encoded = {digest: self._encoder.encode(each) for digest, each in distinct.items()}
        return [[encoded[each.digest] for each in segment.media] for segment in segments]

    def _planes(self, layout: PackedLayout, marks: list[np.ndarray], encoded: list[list[Encoded]]) -> Ids:
        """Ask the model for each segment's three positions, and let them go on from its parent's."""
        planes = []
        for segment, marked, own, path, start in zip(
            layout.contents, marks, encoded, layout.paths, layout.starts, strict=True
        ):
            positions = np.tile(np.arange(len(marked)), (3, 1))
            if own:
                ids, types = (torch.from_numpy(each.astype(np.int64))[None] for each in (segment.tokens, marked))
                grids = torch.cat([each.grid for each in own if each.grid is not None])
                found = self._model.base_model.get_rope_index(ids, mm_token_type_ids=types, **{GRID: grids})
                positions = found[0][:, 0].numpy()
            before = layout.shifts[path[-2]] if len(path) > 1 else 0
            layout.shifts[path[-1]] = before + int(positions.max()) + 1 - len(marked)
            planes.append(positions + start + before)
        return np.concatenate(planes, 1)

    def _features(self, images: list[Encoded], ids: Ids, marked: np.ndarray) -> dict[str, Any]:
        features, token = torch.cat([each.features for each in images], 1), self.pixels.processor.token_id
        if not (is_real := marked[ids == token]).all():
            # The model would take that token in a text for an image's, so it is given its own embedding there.
            table = self._model.get_input_embeddings()
            own = table(torch.full((len(is_real),), token if token < len(table.weight) else 0, device=self._device))
            whole = torch.stack([own, *[torch.zeros_like(own)] * (len(features) - 1)])
            features = whole.index_copy(1, to_device(np.flatnonzero(is_real), self._device), features.to(own.dtype))
        first, *deep = features
        outputs = _TowerOutput(
            pooler_output=[first] if self._encoder.form.is_listed else first[None],
            deepstack_features=[[each] for each in deep],
        )
        return {"mm_encoder_outputs": {"image": outputs}}


def _runs(marked: np.ndarray) -> Runs:
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))
