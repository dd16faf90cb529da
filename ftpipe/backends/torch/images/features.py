"""An image's features: what takes the place of its tokens' embeddings. Whatever is frozen is computed once."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftpipe.backends.job import Job
from ftpipe.backends.torch.images.pixels import Pixels
from ftpipe.backends.torch.images.stored import StoredFeatures, Tensors
from ftpipe.data.images.media import Media
from ftpipe.models.processor import taken_by
from ftpipe.models.vision import projectors

GRID = "image_grid_thw"
_FEATURES = "features"


class Encoded(NamedTuple):
    # (layers, tokens, hidden). Layers after the first are added to the outputs of the language model's first blocks.
    features: Tensor
    # The image's patches in each direction, on the CPU, where positions depend on them.
    grid: Tensor | None


class Form(NamedTuple):
    """How the model wants features handed to it."""

    is_listed: bool
    # Its projectors, called on what they were given before, yield the features.
    can_replay: bool


class ImageEncoder:
    def __init__(
        self,
        model: Any,
        job: Job,
        pixels: Pixels,
        device: torch.device,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._body, self._pixels, self._device, self._autocast = model.base_model, pixels, device, autocast
        self._vision = job.method.vision
        self._projectors = [model.get_submodule(name) for name in projectors(model)]
        folder = job.features if self._vision != "tower" else None
        self._stored = StoredFeatures(folder / pixels.processor.implementation) if folder else None
        # The checks use their images again and again.
        self._probed: dict[str, Tensors] = {}

    def encode(self, media: Media) -> Encoded:
        """Each image passes the tower alone, so that its features never depend on its neighbours in a batch."""
        can_replay = self.form.can_replay
        if self._vision != "frozen" and not can_replay:
            pixels = self._pixels.of(media)
            return Encoded(_stacked(self._forward(pixels)), pixels.get(GRID))
        known = self._frozen_part(media)
        return Encoded(
            known[_FEATURES].to(self._device) if _FEATURES in known else self._replay(known), known.get(GRID)
        )

    @cached_property
    def form(self) -> Form:
        probe = self._pixels.probes[0].media[0]
        outputs, known = self._computed(probe)
        self._probed[probe.digest] = known
        try:
            with torch.no_grad():
                can_replay = self._vision == "projector" and torch.equal(self._replay(known), _stacked(outputs))
        except (RuntimeError, TypeError):
            can_replay = False
        return Form(not isinstance(outputs.pooler_output, Tensor), can_replay)

    def _frozen_part(self, media: Media) -> Tensors:
        if self._pixels.is_drawn(media):
            return self._probed.get(media.digest) or self._probed.setdefault(media.digest, self._computed(media)[1])
        if self._stored and (known := self._stored.get(media.digest)):
            return known
        found = self._computed(media)[1]
        if self._stored:
            self._stored.put(media.digest, found)
        return found

    @torch.no_grad()
    def _computed(self, media: Media) -> tuple[Any, Tensors]:
        """Return the model's outputs, and what is kept: the features or, where the projectors train, their inputs."""
        pixels = self._pixels.of(media)
        outputs, given = self._recorded(pixels)
        kept = {_FEATURES: _stacked(outputs)} if self._vision == "frozen" else given
        return outputs, kept | ({GRID: pixels[GRID]} if GRID in pixels else {})

    def _forward(self, pixels: Tensors) -> Any:
        inputs = taken_by(self._body.get_image_features, pixels)
        with self._autocast():
            return self._body.get_image_features(
                **{name: torch.as_tensor(each).to(self._device) for name, each in inputs.items()}, return_dict=True
            )

    def _recorded(self, pixels: Tensors) -> tuple[Any, Tensors]:
        """Also return each projector's inputs, as `<projector>.<argument>`."""
        given: Tensors = {}

        def record(number: int, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            listed = enumerate([*arguments, *keywords.values()])
            given.update({f"{number}.{at}": each for at, each in listed if isinstance(each, Tensor)})

        with ExitStack() as hooks:
            for number, projector in enumerate(self._projectors):
                hooks.enter_context(projector.register_forward_pre_hook(partial(record, number), with_kwargs=True))
            return self._forward(pixels), given

    def _replay(self, given: Tensors) -> Tensor:
        outputs = []
        for number, projector in enumerate(self._projectors):
            arguments = [given[name].to(self._device) for name in sorted(given) if name.startswith(f"{number}.")]
            with self._autocast():
                outputs.append(projector(*arguments).flatten(0, -2))
        return torch.stack(outputs)


def _stacked(outputs: Any) -> Tensor:
    layers = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or [])]
    return torch.stack(
        [(each if isinstance(each, Tensor) else torch.cat(list(each))).flatten(0, -2) for each in layers]
    )
