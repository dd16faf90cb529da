"""Images in the torch backend: preprocessing, cached features, and the model inputs for a batch with images."""

import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.forward_overrides import replaced_forwards
from ftpipe.backends.torch.packed_layout import Content, PackedLayout, Runs
from ftpipe.backends.torch.tensor_ops import to_device
from ftpipe.data.images import as_file, content_digest, picture_of
from ftpipe.data.sequences import ImageSpan, Prompt, TokenSequence
from ftpipe.models.image_processor import Processor, ProcessorFiles, TooFewPixels, taken_by
from ftpipe.models.vision_tower import projectors, trained_modules
from ftpipe.pipeline.atomic_files import replacing
from ftpipe.pipeline.errors import InputError
from ftpipe.training.prefix_tree import Ids, Segment

# Of two shapes, so that rows and columns cannot be confused unnoticed.
_PROBE_SIZES, _PROBE_PIXELS = ((128, 64), (64, 96)), 128 * 128
_CHECKSUM_BYTES = 4
_GRID, _FEATURES = "image_grid_thw", "features"
# Gemma 3 attends both ways among the tokens that this input marks.
_TWO_WAY = "token_type_ids"

Tensors = dict[str, Tensor]
Cast = Callable[[], AbstractContextManager[Any]]


class ImagePreprocessor:
    """Runs the model's image processor on dataset images and on synthetic test images."""

    def __init__(self, files: ProcessorFiles) -> None:
        self._files, self.processor = files, Processor(files)
        self.probe_digests: set[str] = set()

    def of(self, span: ImageSpan) -> dict[str, Tensor]:
        return self.processor_for(span).pixels([picture_of(span)])

    @cached_property
    def probes(self) -> list[TokenSequence]:
        """Return two token sequences for testing the model, each holding one small image of random noise."""
        from PIL import Image

        probes = []
        for seed, (width, height) in enumerate(_PROBE_SIZES):
            noise = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
            content = as_file(Image.fromarray(noise).resize((width, height)))
            ids = np.array(self.small.ids((width, height), self.small.placeholder))
            first, last = np.flatnonzero(ids == self.small.token_id)[[0, -1]].tolist()
            span = ImageSpan(first, last + 1, content_digest(b"probe" + content), content)
            self.probe_digests.add(span.digest)
            probes.append(TokenSequence(ids, np.zeros(len(ids), np.bool_), spans=(span,)))
        return probes

    def processor_for(self, span: ImageSpan) -> Processor:
        return self.small if span.digest in self.probe_digests else self.processor

    @cached_property
    def small(self) -> Processor:
        """Return the image processor with a low pixel limit, so that test images take few tokens."""
        # Some processors would otherwise enlarge a small image to a thousand tokens.
        with suppress(InputError):
            try:
                return self.processor.under(replace(self._files, max_pixels=_PROBE_PIXELS))
            except TooFewPixels as error:
                return self.processor.under(replace(self._files, max_pixels=error.least))
        return self.processor


class _FeatureCache:
    """A disk cache of the frozen vision tower's outputs, one file per image, shared by all ranks.

    A damaged file is treated as missing.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # A large model's features can outgrow any disk, and checkpoints need room too.
        self._folder, self._reserve = folder, shutil.disk_usage(folder).free // 2

    def get(self, digest: str) -> Tensors | None:
        with suppress(OSError, SafetensorError):
            content = (self._folder / digest).read_bytes()
            if content[:_CHECKSUM_BYTES] == _checksum(body := content[_CHECKSUM_BYTES:]):
                return dict(load(body))
        return None

    def put(self, digest: str, tensors: Tensors) -> None:
        if shutil.disk_usage(self._folder).free > self._reserve:
            body = save({name: each.cpu().contiguous().clone() for name, each in tensors.items()})
            with replacing(self._folder / digest) as scratch:
                scratch.write_bytes(_checksum(body) + body)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


class ImageFeatures(NamedTuple):
    # (layers, tokens, hidden). Layers after the first are added to the outputs of the language model's first blocks.
    features: Tensor
    # The image's patches in each direction, on the CPU, where positions depend on them.
    grid: Tensor | None


class ImageEncoder:
    """Computes images' features with the vision tower and projector, and caches the frozen part's outputs."""

    def __init__(self, model: Any, job: Job, pixels: ImagePreprocessor, device: torch.device, autocast: Cast) -> None:
        self._body, self._pixels, self._device, self._autocast = model.base_model, pixels, device, autocast
        self._vision = job.method.vision
        self._projectors = [model.get_submodule(name) for name in projectors(model)]
        folder = job.features if self._vision != "tower" else None
        self._stored = _FeatureCache(folder / pixels.processor.implementation) if folder else None
        probe = pixels.probes[0].spans[0]
        outputs, known = self._computed(probe)
        # The checks use their images again and again.
        self._probed = {probe.digest: known}
        # Whether the model takes the features as a list of tensors, and not as one batch.
        self.is_listed = not isinstance(outputs.pooler_output, Tensor)
        # If calling the projectors on their recorded inputs gives the features, those inputs can be cached.
        self._can_replay = False
        with suppress(RuntimeError, TypeError), torch.no_grad():
            self._can_replay = self._vision == "projector" and torch.equal(self._replay(known), _stacked(outputs))

    def encode(self, span: ImageSpan) -> ImageFeatures:
        """Return an image's features. Each image is encoded on its own, so the batch cannot affect the result."""
        if self._vision != "frozen" and not self._can_replay:
            pixels = self._pixels.of(span)
            return ImageFeatures(_stacked(self._forward(pixels)), pixels.get(_GRID))
        known = self._frozen_part(span)
        features = known[_FEATURES].to(self._device) if _FEATURES in known else self._replay(known)
        return ImageFeatures(features, known.get(_GRID))

    def _frozen_part(self, span: ImageSpan) -> Tensors:
        if span.digest in self._pixels.probe_digests:
            return self._probed.get(span.digest) or self._probed.setdefault(span.digest, self._computed(span)[1])
        if self._stored and (known := self._stored.get(span.digest)):
            return known
        found = self._computed(span)[1]
        if self._stored:
            self._stored.put(span.digest, found)
        return found

    @torch.no_grad()
    def _computed(self, span: ImageSpan) -> tuple[Any, Tensors]:
        """Run the vision model on an image, and return its outputs and the tensors to cache."""
        pixels = self._pixels.of(span)
        # The projectors' inputs, keyed `<projector>.<argument>`.
        given: Tensors = {}

        def record(number: int, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            listed = enumerate([*arguments, *keywords.values()])
            given.update({f"{number}.{at}": each for at, each in listed if isinstance(each, Tensor)})

        with ExitStack() as hooks:
            for number, projector in enumerate(self._projectors):
                hooks.enter_context(projector.register_forward_pre_hook(partial(record, number), with_kwargs=True))
            outputs = self._forward(pixels)
        # If the projectors train, only their inputs can be cached.
        kept = {_FEATURES: _stacked(outputs)} if self._vision == "frozen" else given
        return outputs, kept | ({_GRID: pixels[_GRID]} if _GRID in pixels else {})

    def _forward(self, pixels: Tensors) -> Any:
        inputs = _on(self._device, taken_by(self._body.get_image_features, pixels))
        with self._autocast():
            return self._body.get_image_features(**inputs, return_dict=True)

    def _replay(self, given: Tensors) -> Tensor:
        outputs = []
        for number, projector in enumerate(self._projectors):
            arguments = [given[name].to(self._device) for name in sorted(given) if name.startswith(f"{number}.")]
            with self._autocast():
                outputs.append(projector(*arguments).flatten(0, -2))
        return torch.stack(outputs)


def wide_convolutions(model: nn.Module) -> AbstractContextManager[None]:
    """Run a vision tower's convolutions in fp32."""
    # `InFloat32` is not enough for these, since torch checks the bias's dtype before it can be upcast.

    def forward(layer: Any, inputs: Tensor) -> Any:
        return layer._conv_forward(inputs.float(), layer.weight.float(), layer.bias.float())

    layers = [each for each in model.modules() if type(each) in (nn.Conv2d, nn.Conv3d) and each.bias is not None]
    return replaced_forwards({layer: partial(forward, layer) for layer in layers if "forward" not in vars(layer)})


def _on(device: torch.device, inputs: dict[str, Any]) -> Tensors:
    return {name: torch.as_tensor(each).to(device) for name, each in inputs.items()}


def _stacked(outputs: Any) -> Tensor:
    layers = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or [])]
    return torch.stack(
        [(each if isinstance(each, Tensor) else torch.cat(list(each))).flatten(0, -2) for each in layers]
    )


@dataclass
class _TowerOutput(ModelOutput):
    pooler_output: Any = None
    deepstack_features: Any = None


class ImageInputs:
    """Builds the model inputs for batches with images. The processor is loaded only at the first image."""

    def __init__(self, model: Any, job: Job, device: torch.device, autocast: Cast) -> None:
        self._model, self._job, self._device, self._autocast = model, job, device, autocast

    @cached_property
    def pixels(self) -> ImagePreprocessor:
        assert self._job.processor
        return ImagePreprocessor(self._job.processor)

    @property
    def probes(self) -> Sequence[TokenSequence]:
        """Return synthetic images for the startup self-check, or none if the data is text only."""
        return self.pixels.probes if self._job.has_images else ()

    @property
    def gradient_probes(self) -> Sequence[TokenSequence]:
        """Return test images if vision weights train, so that a test backward pass reaches those weights too."""
        return self.pixels.probes if self._job.method.vision != "frozen" else ()

    def info(self) -> dict[str, str]:
        """Report which part of the vision model is trained: "tower", "projector" or "frozen"."""
        if not self._job.has_images:
            return {}
        projector, both = (trained_modules(self._model, each) for each in ("projector", "tower"))
        trained = {name for name, part in both.items() if any(each.requires_grad for each in part.parameters(False))}
        return {"vision": "tower" if trained - projector.keys() else "projector" if trained else "frozen"}

    def plain(self, prompt: Prompt) -> dict[str, Tensor]:
        """Return a prompt's token ids and pixel values, as the model's own processor would give them."""
        inputs: dict[str, Any] = {"input_ids": [prompt.ids]}
        if prompt.spans:
            processor, pictures = self.pixels.processor_for(prompt.spans[0]), list(map(picture_of, prompt.spans))
            inputs |= processor.inputs(self._model.forward, pictures, np.array([prompt.ids]), [prompt])
        return _on(self._device, inputs)

    def alone(self, prompt: Prompt) -> dict[str, Any]:
        """Return one prompt's model inputs, with image features in place of pixels."""
        # The caller must have gathered any sharded vision weights.
        row = np.array([prompt.ids])
        return {"input_ids": to_device(row, self._device), **self.padded([prompt], row)}

    def padded(self, segments: Sequence[Segment | Prompt], ids: Ids) -> dict[str, Any]:
        """Return the image features and related model inputs for a padded batch."""
        if not any(segment.spans for segment in segments):
            return {}
        marked = self.pixels.processor.batch_image_tokens(ids, segments)
        encoded = [each for own in self._encoded(segments) for each in own]
        grids = [each.grid for each in encoded if each.grid is not None]
        # The model derives positions and masks from these, as it would from pixels.
        described = dict.fromkeys(self.pixels.small.type_keys, torch.from_numpy(marked).long())
        if grids:
            described[_GRID] = torch.cat(grids)
        inputs = _on(self._device, taken_by(self._model.forward, described))
        return inputs | self._features(encoded, ids.flatten(), marked.flatten())

    def packed(self, layout: PackedLayout) -> dict[str, Any]:
        """Return the image inputs for a packed batch, and record the images' positions in `layout`."""
        segments = layout.contents
        if not any(segment.spans for segment in segments) and not any(layout.shifts.values()):
            return {}
        marks = [self.pixels.processor.image_tokens(each.tokens, each.spans) for each in segments]
        encoded, inputs = self._encoded(segments), {}
        if _TWO_WAY in self.pixels.small.type_keys:
            layout.two_way = list(map(_runs, marks))
        if hasattr(self._model.base_model, "get_rope_index"):
            planes = self._planes(layout, marks, encoded)
            # The first plane is the place in the row. The others are time, height and width.
            inputs["position_ids"] = to_device(np.vstack([layout.positions, planes]), self._device)[:, None]
        if images := [each for own in encoded for each in own]:
            inputs |= self._features(images, np.concatenate([each.tokens for each in segments]), np.concatenate(marks))
        return inputs

    def in_step(self, loss: Tensor, segments: Sequence[Segment]) -> Tensor:
        """Add a zero term to a text-only batch's loss, so that trained vision weights get a gradient on every rank."""
        is_idle = self._job.method.vision != "frozen" and not any(segment.spans for segment in segments)
        if not (is_idle and self._job.engine.needs_lockstep and torch.is_grad_enabled()):
            return loss
        return loss + 0 * self._encoder.encode(self.pixels.probes[0].spans[0]).features.float().sum()

    @cached_property
    def _encoder(self) -> ImageEncoder:
        return ImageEncoder(self._model, self._job, self.pixels, self._device, self._autocast)

    def _encoded(self, segments: Sequence[Segment | Content | Prompt]) -> list[list[ImageFeatures]]:
        distinct = {each.digest: each for segment in segments for each in segment.spans}
        encoded = {digest: self._encoder.encode(each) for digest, each in distinct.items()}
        return [[encoded[each.digest] for each in segment.spans] for segment in segments]

    def _planes(self, layout: PackedLayout, marks: list[np.ndarray], encoded: list[list[ImageFeatures]]) -> Ids:
        """Return the M-RoPE position ids (time, height, width) of a packed batch."""
        planes = []
        for segment, marked, own, path, start in zip(
            layout.contents, marks, encoded, layout.paths, layout.starts, strict=True
        ):
            positions = np.tile(np.arange(len(marked)), (3, 1))
            if own:
                ids, types = (torch.from_numpy(each.astype(np.int64))[None] for each in (segment.tokens, marked))
                grids = torch.cat([each.grid for each in own if each.grid is not None])
                found = self._model.base_model.get_rope_index(ids, mm_token_type_ids=types, **{_GRID: grids})
                positions = found[0][:, 0].numpy()
            before = layout.shifts[path[-2]] if len(path) > 1 else 0
            layout.shifts[path[-1]] = before + int(positions.max()) + 1 - len(marked)
            planes.append(positions + start + before)
        return np.concatenate(planes, 1)

    def _features(self, images: list[ImageFeatures], ids: Ids, marked: np.ndarray) -> dict[str, Any]:
        features, token = torch.cat([each.features for each in images], 1), self.pixels.processor.token_id
        if not (is_real := marked[ids == token]).all():
            # The model would take that token in a text for an image's, so it is given its own embedding there.
            table = self._model.get_input_embeddings()
            own = table(torch.full((len(is_real),), token if token < len(table.weight) else 0, device=self._device))
            whole = torch.stack([own, *[torch.zeros_like(own)] * (len(features) - 1)])
            features = whole.index_copy(1, to_device(np.flatnonzero(is_real), self._device), features.to(own.dtype))
        first, *deep = features
        outputs = _TowerOutput(
            pooler_output=[first] if self._encoder.is_listed else first[None],
            deepstack_features=[[each] for each in deep],
        )
        return {"mm_encoder_outputs": {"image": outputs}}


def _runs(marked: np.ndarray) -> Runs:
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))
