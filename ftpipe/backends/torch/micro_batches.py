"""Running a plan's passes through the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ftpipe.backends.job import Job
from ftpipe.backends.torch.attention import PACKED_ATTENTION, KeysAndValues, Layout, flash_is_right
from ftpipe.backends.torch.compiling import compiled_blocks, room_for_every_shape
from ftpipe.backends.torch.devices.base import Cpu
from ftpipe.backends.torch.float32 import InFloat32
from ftpipe.backends.torch.fused.layers import fused_layers
from ftpipe.backends.torch.kernels import kernels
from ftpipe.backends.torch.loss import ChunkedHead
from ftpipe.backends.torch.tensors import DTYPES, to_device
from ftpipe.objectives.dpo import Coupling, pair_losses
from ftpipe.training.backend import OnPass
from ftpipe.training.batching.plan import (
    CHUNKED_LOSS,
    COMPILED_BLOCKS,
    FUSED_ATTENTION,
    FUSED_LAYERS,
    PACKING,
    ExecutionOptions,
    MicroBatch,
    StepPlan,
    bucket,
)
from ftpipe.training.batching.prefix_tree import Ids, Segment

# A prefix whose pass is waiting for its backward, with its keys and values cut loose from that pass's graph.
Held = tuple[Segment, KeysAndValues]


class CannotPack(Exception):
    """The model mixes tokens somewhere other than in the attention that we provide."""


class LossModel(nn.Module):
    """The root module: a pass goes in, and its loss comes out."""

    def __init__(self, model: Any, job: Job, hardware: Cpu) -> None:
        super().__init__()
        self.model = model
        self._dtype, self._device = DTYPES[job.device.precision], hardware.device
        self._plain_attention = self._attention = model.get_decoder().config._attn_implementation
        self._fused_attention = hardware.fused_attention
        self.uses_flash = hardware.may_have_flash_attention() and flash_is_right(
            self._device, self._dtype, _head_size(model.config.get_text_config())
        )
        elementwise = kernels(job.settings.compile and not job.has_static_shapes)
        self._head = ChunkedHead(model, lambda: self._dtype, elementwise, self._device)
        # The forwards that a fast path puts on modules.
        self._forwards: dict[str, dict[nn.Module, Callable[..., Any]]] = {}
        if not job.has_static_shapes:
            self._forwards[FUSED_LAYERS] = fused_layers(model, lambda: self._dtype, elementwise)
        elif job.settings.compile:
            self._forwards[COMPILED_BLOCKS] = compiled_blocks(model, hardware.compile_backend)
        self._execution = ExecutionOptions(1, False, ())
        # The numbers and scores of the pairs in each pass since the last `configure`.
        self.scored: list[tuple[list[int], Tensor]] = []

    def configure(self, execution: ExecutionOptions, *, training: bool) -> None:
        if training != self.model.training:
            self.model.train(training)
        paths = execution.fast_paths
        special = PACKED_ATTENTION if PACKING in paths else self._fused_attention if FUSED_ATTENTION in paths else None
        if (attention := special or self._plain_attention) != self._attention:
            self.model.get_decoder().set_attn_implementation(attention)
            self._attention = attention
        if execution.gradient_checkpointing and not self._execution.gradient_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
            # Only the reentrant kind needs a gradient for the embeddings' output.
            self.model.disable_input_require_grads()
        elif self._execution.gradient_checkpointing and not execution.gradient_checkpointing:
            self.model.gradient_checkpointing_disable()
        # Every time, since train() and eval() make transformers reset the forward of some modules.
        for path, forwards in self._forwards.items():
            for module, forward in forwards.items():
                if path in paths:
                    vars(module)["forward"] = forward
                else:
                    vars(module).pop("forward", None)
        self._execution, self.scored = execution, []

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._dtype) if self._dtype != torch.float32 else nullcontext()

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """Make every path compute in fp32, whatever the weights' precision."""
        usual, self._dtype = self._dtype, torch.float32
        try:
            # Nothing is worth compiling for one probe.
            with torch.compiler.set_stance("force_eager"), InFloat32():
                yield
        finally:
            self._dtype = usual

    def compiling(self) -> AbstractContextManager[Any]:
        return room_for_every_shape() if COMPILED_BLOCKS in self._execution.fast_paths else nullcontext()

    def run(self, plan: StepPlan, on_pass: OnPass, loss_scale: float = 1.0) -> Tensor:
        """The plan's mean loss. Where gradients are enabled, the scaled loss's are added to the parameters'."""
        scale = loss_scale / plan.terms
        with self.compiling():
            return torch.stack([self._run(each, [], scale, on_pass) for each in plan.micro_batches]).sum() / loss_scale

    def _run(self, current: MicroBatch, held: list[Held], scale: float, on_pass: OnPass) -> Tensor:
        kept: KeysAndValues = {}
        loss = self(partial(self.loss_of, current, held, kept if current.dependents else None, scale))
        total = loss.detach()
        loose = {
            layer: (key.detach().requires_grad_(key.requires_grad), value.detach().requires_grad_(value.requires_grad))
            for layer, (key, value) in kept.items()
        }
        for dependent in current.dependents:
            total = total + self._run(dependent, [*held, (current.segments[0], loose)], scale, on_pass)
        if torch.is_grad_enabled():
            # The dependents left their gradients on the loose copies. One backward carries them all on.
            pairs = [pair for layer in kept for pair in zip(kept[layer], loose[layer], strict=True)]
            roots = {original: copy.grad for original, copy in pairs if copy.grad is not None}
            torch.autograd.backward([loss, *roots], [torch.ones_like(loss), *roots.values()])
        on_pass(current.tokens)
        return total

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        """A sharded engine gathers weights only inside this call. It would search plain arguments for tensors."""
        return compute()

    def loss_of(self, current: MicroBatch, held: Sequence[Held], kept: KeysAndValues | None, scale: float) -> Tensor:
        segments, execution = current.segments, self._execution
        packed, chunked = PACKING in execution.fast_paths, CHUNKED_LOSS in execution.fast_paths
        lengths = [len(segment.tokens) for segment in segments]
        width = bucket(max(lengths)) if execution.static_shapes else max(lengths)
        offsets = np.cumsum([0, *lengths[:-1]]) if packed else np.arange(len(segments)) * width
        predictions = np.concatenate(
            [s.targets + np.c_[[at, 0, 0]] for s, at in zip(segments, offsets, strict=True)], 1
        )
        if current.sides is not None:
            predictions = np.vstack([predictions, current.sides])
        if execution.static_shapes:
            predictions = _at_every_place(predictions, len(segments) * width)
        places, targets, counts, *sides = to_device(predictions, self._device)
        weights = (
            partial(self._pair_loss, current.coupling, sides[0], counts, scale) if current.coupling else counts * scale
        )
        inputs = self._packed(segments, held, kept) if packed else self._padded(segments, width)
        with self.autocast():
            if chunked:
                outputs = self.model.base_model(**inputs).last_hidden_state.flatten(0, 1)
            else:
                outputs = self.model(**inputs, **({"logits_to_keep": places} if packed else {})).logits.flatten(0, 1)
        if packed:
            self._check_all_layers_were_packed(inputs["ftpipe_layout"])
        if not execution.static_shapes and (chunked or not packed):
            outputs = outputs.index_select(0, places)
        if chunked:
            return self._head.loss(outputs, targets, weights)
        losses = functional.cross_entropy(outputs.float(), targets, reduction="none")
        return losses @ weights if isinstance(weights, Tensor) else weights(losses)

    def _pair_loss(self, coupling: Coupling, sides: Tensor, counts: Tensor, scale: float, losses: Tensor) -> Tensor:
        # Masked sums. Scattering adds in no fixed order on a card, and a product would round to TF32.
        members = sides == torch.arange(coupling.lengths.size, device=self._device)[:, None]
        scores = -(members * (losses * counts)).sum(1).view(-1, 2)
        self.scored.append((coupling.numbers, scores.detach()))
        lengths, reference = to_device(np.stack([coupling.lengths, coupling.reference]), self._device)
        return pair_losses(torch, coupling.objective, scores, lengths, reference).sum() * scale

    def _padded(self, segments: Sequence[Segment], width: int) -> dict[str, Any]:
        """No mask is needed: a causal model never sees the padding that follows a row."""
        ids = np.zeros((len(segments), width), np.int64)
        for row, segment in zip(ids, segments, strict=True):
            row[: len(segment.tokens)] = segment.tokens
        return {"input_ids": to_device(ids, self._device), "use_cache": False}

    def _packed(self, segments: Sequence[Segment], held: Sequence[Held], kept: KeysAndValues | None) -> dict[str, Any]:
        numbers = {segment: at for at, segment in enumerate([*(prefix for prefix, _ in held), *segments])}
        paths = [[numbers[seen] for seen in segment.path()] for segment in segments]
        tokens = np.concatenate([[s.tokens, s.start + np.arange(len(s.tokens))] for s in segments], axis=1)
        ids, positions = to_device(tokens, self._device)
        lengths, inherited = [len(segment.tokens) for segment in numbers], [loose for _, loose in held]
        layout = Layout(lengths, paths, self._device, inherited, kept, self.uses_flash)
        return {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False, "ftpipe_layout": layout}

    def _check_all_layers_were_packed(self, layout: Layout) -> None:
        blocks = self.model.config.get_text_config().num_hidden_layers
        if len(layout.layers_seen) < blocks:
            raise CannotPack(f"only {len(layout.layers_seen)} of its {blocks} blocks use attention that can be packed")


def _head_size(config: Any) -> int:
    """Return the size of an attention head, or 0 for a model that has none."""
    heads = getattr(config, "num_attention_heads", None)
    return getattr(config, "head_dim", None) or (config.hidden_size // heads if isinstance(heads, int) and heads else 0)


def _at_every_place(predictions: Ids, places: int) -> Ids:
    """A prediction for each position, counted no times where there is no label, so that no shape depends on labels."""
    dense = np.zeros((len(predictions), places), np.int64)
    dense[:, predictions[0]] = predictions
    return dense
