"""The processor's inputs for images, as the plain model takes them, and two small drawn images for the checks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ftpipe.data.images.decoding import as_file, content_digest, picture_of
from ftpipe.data.images.media import Media, split_prompt
from ftpipe.data.tokens.sequence import TokenSequence
from ftpipe.models.pixel_limit import TooFewPixels
from ftpipe.models.processor import Processor, ProcessorFiles
from ftpipe.pipeline.errors import InputError

# Of two shapes, so that rows and columns cannot be confused unnoticed.
_PROBE_SIZES, _PROBE_PIXELS = ((128, 64), (64, 96)), 128 * 128


class Pixels:
    def __init__(self, files: ProcessorFiles) -> None:
        self._files, self.processor = files, Processor(files)
        self._drawn: set[str] = set()

    def of(self, media: Media) -> dict[str, Tensor]:
        return self._processor_for(media).pixels([picture_of(media)])

    def plain_inputs(self, model: Any, prompt: Sequence[int], device: Any) -> dict[str, Tensor]:
        """Return what the model's own processor would, for a prompt that has images."""
        ids, media = split_prompt(prompt)
        processor, pictures = self._processor_for(media[0]), list(map(picture_of, media))
        inputs = processor.inputs(model.forward, pictures, processor.image_tokens(np.array(ids), media)[None])
        return {name: torch.as_tensor(each).to(device) for name, each in {"input_ids": [ids], **inputs}.items()}

    @property
    def type_keys(self) -> list[str]:
        return self._small.type_keys

    @cached_property
    def probes(self) -> list[TokenSequence]:
        """Return the tokens of two images of noise."""
        from PIL import Image

        probes = []
        for seed, (width, height) in enumerate(_PROBE_SIZES):
            noise = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
            content = as_file(Image.fromarray(noise).resize((width, height)))
            ids = np.array(self._small.ids((width, height), self._small.placeholder))
            first, last = np.flatnonzero(ids == self._small.token_id)[[0, -1]].tolist()
            media = Media(first, last + 1, content_digest(b"probe" + content), content)
            self._drawn.add(media.digest)
            probes.append(TokenSequence(ids, np.zeros(len(ids), np.bool_), media=(media,)))
        return probes

    def is_drawn(self, media: Media) -> bool:
        return media.digest in self._drawn

    def _processor_for(self, media: Media) -> Processor:
        return self._small if self.is_drawn(media) else self.processor

    @cached_property
    def _small(self) -> Processor:
        """Return the processor under a low limit, since some would blow a probe up to a thousand tokens."""
        with suppress(InputError):
            try:
                return self.processor.under(replace(self._files, max_pixels=_PROBE_PIXELS))
            except TooFewPixels as error:
                return self.processor.under(replace(self._files, max_pixels=error.least))
        return self.processor
