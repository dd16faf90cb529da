"""Runs the forward and backward passes of micro-batches on a torch model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.attention import PACKED_ATTENTION, flash_head_sizes
from ftpipe.backends.torch.devices.base import Product, TorchDevice
from ftpipe.backends.torch.forward_overrides import Forward, blocks_of, set_checkpointing, set_forwards
from ftpipe.backends.torch.fused_layers import fused_layers
from ftpipe.backends.torch.images import ImageInputs, wide_convolutions
from ftpipe.backends.torch.kernels import Kernels, compiled_kernels
from ftpipe.backends.torch.loss import ChunkedHead, PredictionReader, RouterLoss, plain_losses
from ftpipe.backends.torch.mixers.delta_net import avoid_failing_kernel
from ftpipe.backends.torch.mixers.packing import PackedMixers, replaceable_attention, token_mixers
from ftpipe.backends.torch.moe_layers import expert_layers
from ftpipe.backends.torch.packed_layout import CannotPack, HeldPrefix, LayerStates, PackedLayout
from ftpipe.backends.torch.tensor_ops import DTYPES, to_device
from ftpipe.models.layers import decoder_of
from ftpipe.training.micro_batch_planner import bucket
from ftpipe.training.objective import SequenceLogProbs
from ftpipe.training.prefix_tree import Ids, Segment, labels_of, padded_ids
from ftpipe.training.step_plan import (
    CHUNKED_LOSS,
    COMPILED_BLOCKS,
    FUSED_ATTENTION,
    FUSED_LAYERS,
    PACKING,
    ExecutionOptions,
    MicroBatch,
    MicroBatchLoss,
    OnProgress,
    StepPlan,
)

Hook = Callable[[], None]
# If a larger share of the tokens predicts a label, selecting them costs as much as skipping the others saves.
_MOST_PREDICTING = 0.9
# Static shapes are meant to compile one graph each. Past its limit, dynamo would quietly stop compiling.
_COMPILE_LIMITS = {"cache_size_limit": 10_000, "accumulated_cache_size_limit": 20_000}
_HALVES = (torch.bfloat16, torch.float16)


class LossModel(nn.Module):
    """The root module for distributed training, which wraps the language model and computes its loss."""

    def __init__(self, model: Any, job: Job, hardware: TorchDevice) -> None:
        super().__init__()
        self.model = model
        self.dtype, self._device = DTYPES[job.device.precision], hardware.device
        self._outside_autocast = forwards_outside_autocast(model, self._device)
        self._plain_attention = self._attention = decoder_of(model).config._attn_implementation
        self._fused_attention = hardware.fused_attention
        attentions = replaceable_attention(model)
        self._packed_attention = PACKED_ATTENTION if attentions else None
        may_have_flash = hardware.may_have_flash_attention()
        self.flash_sizes = flash_head_sizes(attentions, self._device, self.dtype) if may_have_flash else frozenset()
        avoid_failing_kernel(model, self._device, self.dtype)
        may_pack = job.settings.fast_paths and not job.has_static_shapes
        self.mixers = PackedMixers(token_mixers(model) if may_pack else [], self._device, self.dtype)
        kernels = hardware.kernels(self.dtype) if may_pack else Kernels()
        if may_pack and job.settings.compile:
            kernels = compiled_kernels(kernels.matmul)
        self._head = ChunkedHead(model, lambda: self.dtype, kernels, self._device)
        # The forwards that a fast path puts on modules.
        self._forwards: dict[str, dict[nn.Module, Forward]] = {PACKING: self.mixers.forwards}
        if not job.has_static_shapes:
            self._forwards[FUSED_LAYERS] = fused_layers(
                model, lambda: self.dtype, kernels, lambda: self.execution.tile_tokens, self._predicting
            )
        elif job.settings.compile:
            # Blocks share their graphs, and the whole model would build a mask.
            compiled = partial(torch.compile, backend=hardware.compile_backend, dynamic=False)
            self._forwards[COMPILED_BLOCKS] = {block: compiled(block.forward) for block in blocks_of(model)}
        self._experts = expert_layers(model, lambda: self.dtype)
        # Router jitter is switched off like the model's dropout, or no run could be checked or repeated.
        self._jittering = [each for each in model.modules() if any("jitter" in key for key in vars(each))]
        self.router_loss = RouterLoss(model)
        self.images = ImageInputs(model, job, self._device, self.autocast)
        self.execution = ExecutionOptions(1, False, ())
        # Log-probabilities stay on the device until the step's end, so that no micro-batch waits for them.
        self._log_probs: list[tuple[MicroBatchLoss, Tensor]] = []
        # While a reader is set, it gets the logits and no loss is computed.
        self.reader: PredictionReader | None = None

    def configure(self, execution: ExecutionOptions, *, training: bool) -> None:
        if training != self.model.training:
            self.model.train(training)
        for module in self._jittering:
            module.training = False
        paths = execution.fast_paths
        fused = self._fused_attention if FUSED_ATTENTION in paths else None
        special = self._packed_attention if PACKING in paths else fused
        if (attention := special or self._plain_attention) != self._attention:
            decoder_of(self.model).set_attn_implementation(attention)
            self._attention = attention
        if execution.recomputation != self.execution.recomputation:
            set_checkpointing(self.model, execution, self._device)
        # Every time, since train() and eval() make transformers reset the forward of some modules.
        set_forwards(self._outside_autocast)
        for path, forwards in self._forwards.items():
            set_forwards(forwards if path in paths else dict.fromkeys(forwards))
        for layer in self._experts:
            layer.configure(fused=FUSED_LAYERS in paths)
        self.execution, self._log_probs = execution, []

    @property
    def fused_modules(self) -> set[nn.Module]:
        return set(self._forwards.get(FUSED_LAYERS, ()))

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self.dtype) if self.dtype != torch.float32 else nullcontext()

    @contextmanager
    def in_float32(self, *, has_backward: bool = True) -> Iterator[None]:
        """Make the model compute in fp32 inside the context, whatever the dtype of its weights."""
        usual, self.dtype = self.dtype, torch.float32
        try:
            # Nothing is worth compiling for one probe.
            eager = torch.compiler.set_stance("force_eager")
            with eager, InFloat32(has_backward=has_backward), wide_convolutions(self.model):
                yield
        finally:
            self.dtype = usual

    def compiling(self) -> AbstractContextManager[Any]:
        return (
            torch._dynamo.config.patch(_COMPILE_LIMITS)
            if COMPILED_BLOCKS in self.execution.fast_paths
            else nullcontext()
        )

    def run(
        self, plan: StepPlan, on_progress: OnProgress | None, loss_scale: float = 1.0, before_last: Hook | None = None
    ) -> Tensor:
        """Run a step's micro-batches, accumulating gradients if grad is enabled, and return the mean loss."""
        scale, count = loss_scale / plan.normalizer, plan.token_counter(on_progress)
        *earlier, last = plan.micro_batches
        with self.compiling():
            losses = [self._run(each, [], scale, count) for each in earlier]
            # `before_last` is called just before the step's final backward.
            return torch.stack([*losses, self._run(last, [], scale, count, before_last)]).sum() / loss_scale

    def sequence_log_probs(self) -> SequenceLogProbs:
        """Return the sequence log-probabilities of each example that ran since the last `configure`."""
        return {at: row for loss, values in self._log_probs for at, row in loss.by_example(values.tolist()).items()}

    def _run(
        self,
        current: MicroBatch,
        held: list[HeldPrefix],
        scale: float,
        count: Callable[[int], None],
        before_backward: Hook | None = None,
    ) -> Tensor:
        kept: LayerStates = {}
        loss = self(partial(self.loss_of, current, held, kept if current.dependents else None, scale))
        total, layout = loss.detach(), self.mixers.layout
        # Detached from the prefix's graph, so that the continuations' gradients collect on them.
        detached = {
            layer: (key.detach().requires_grad_(key.requires_grad), value.detach().requires_grad_(value.requires_grad))
            for layer, (key, value) in kept.items()
        }
        for dependent in current.dependents:
            prefix = HeldPrefix(current.tokens, detached, layout.shifts[len(held)] if layout else 0)
            total = total + self._run(dependent, [*held, prefix], scale, count)
        if torch.is_grad_enabled():
            # The dependents left their gradients on the detached states. One backward propagates them all.
            pairs = [pair for layer in kept for pair in zip(kept[layer], detached[layer], strict=True)]
            roots = {original: copy.grad for original, copy in pairs if copy.grad is not None}
            self.mixers.layout = layout
            if before_backward:
                before_backward()
            torch.autograd.backward([loss, *roots], [torch.ones_like(loss), *roots.values()])
        self.mixers.layout = None
        count(current.tokens)
        return total

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        """Call `compute`. All work passes through this method, since FSDP and ZeRO gather weights only in a forward."""
        return compute()

    def loss_of(
        self, current: MicroBatch, held: Sequence[HeldPrefix], kept: LayerStates | None, scale: float
    ) -> Tensor:
        loss = self.images.in_step(self._token_loss(current, held, kept, scale), current.segments)
        return self.router_loss.added_to(loss, current.segments, packed=PACKING in self.execution.fast_paths)

    def packed_logits(self, tokens: Ids, layout: PackedLayout, places: Ids, product: Product | None) -> Tensor:
        """Run the model on packed tokens, and return the logits at the indices `places`."""
        inputs, wanted = self._packed(tokens, layout), to_device(places, self._device)
        # `product` is a faster replacement for the output layer's matmul.
        if product:
            logits = self._head.logits(_body(self.model)(**inputs).last_hidden_state[0, wanted], product)
        else:
            logits = self.model(**inputs, logits_to_keep=wanted).logits[0].float()
        self.mixers.layout = None
        return logits

    def _token_loss(
        self, current: MicroBatch, held: Sequence[HeldPrefix], kept: LayerStates | None, scale: float
    ) -> Tensor:
        segments, execution = current.segments, self.execution
        packed, chunked = PACKING in execution.fast_paths, CHUNKED_LOSS in execution.fast_paths
        lengths = [len(segment.tokens) for segment in segments]
        width = bucket(max(lengths)) if execution.static_shapes else max(lengths)
        offsets = np.cumsum([0, *lengths[:-1]]) if packed else np.arange(len(segments)) * width
        predictions = labels_of(segments, offsets)
        loss = current.loss
        if execution.static_shapes:
            # Every position gets a prediction, of no weight where it has no label, so no shape depends on the labels.
            labelled, size = predictions[0], len(segments) * width
            loss = loss and replace(loss, owners=_spread(loss.owners, labelled, size, -1))
            predictions = _spread(predictions, labelled, size, 0)
        places, targets, counts = to_device(predictions, self._device)
        weights = partial(self._objective_loss, loss, scale) if loss else counts * scale
        if packed:
            layout = PackedLayout.of(segments, held, self._device, kept)
            inputs = self._packed(np.concatenate([segment.tokens for segment in segments]), layout)
            if len(predicting := np.union1d(predictions[0], [0])) < _MOST_PREDICTING * current.tokens:
                layout.predicting = to_device(predicting, self._device)
        else:
            inputs = self._padded(segments, width)
        with self.autocast():
            if chunked:
                outputs = _body(self.model)(**inputs).last_hidden_state.flatten(0, 1)
            else:
                outputs = self.model(**inputs, **({"logits_to_keep": places} if packed else {})).logits.flatten(0, 1)
        if packed and not layout.layers_seen:
            raise CannotPack("none of its blocks mixes tokens in a way that can be packed")
        if not execution.static_shapes and (chunked or not packed):
            outputs = outputs.index_select(0, places)
        if loss and self.reader:
            self.reader.read(loss, self._head.logits_in_chunks(outputs) if chunked else [outputs], targets)
            return outputs.new_zeros((), dtype=torch.float32)
        if loss and (wanted := loss.targets(predictions[1])).ndim > 1:
            targets = to_device(wanted, self._device)
        temperature = loss.temperature if loss else 1.0
        if chunked:
            return self._head.loss(outputs, targets, weights, temperature)
        losses = plain_losses(outputs, targets, temperature)
        return losses @ weights if isinstance(weights, Tensor) else weights(losses)

    def _predicting(self) -> Tensor | None:
        return self.mixers.layout.predicting if self.mixers.layout else None

    def _objective_loss(self, loss: MicroBatchLoss, scale: float, token_losses: Tensor) -> Tensor:
        to_array, log_probs = partial(to_device, device=self._device), -token_losses
        total, sequence_log_probs = loss.compute(torch, to_array, log_probs, log_probs.detach())
        self._log_probs.append((loss, sequence_log_probs.detach()))
        return cast(Tensor, total * scale)

    def _padded(self, segments: Sequence[Segment], width: int) -> dict[str, Any]:
        """Return the model's inputs for right-padded rows. With causal attention, right padding needs no mask."""
        ids = padded_ids(segments, width)
        return {"input_ids": to_device(ids, self._device), "use_cache": False, **self.images.padded(segments, ids)}

    def _packed(self, tokens: Ids, layout: PackedLayout) -> dict[str, Any]:
        """Return the model's inputs for a packed batch, and tell its layers where the sequence boundaries are."""
        self.mixers.layout, layout.flash_sizes = layout, self.flash_sizes
        ids, positions = to_device(np.stack([tokens, layout.positions]), self._device)
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False, "ftpipe_layout": layout}
        return inputs | self.images.packed(layout)


def _body(model: Any) -> Any:
    """Return the model without its output layer."""
    # For Llama 4, `base_model` is the whole model.
    return decoder_of(model) if model.base_model is model else model.base_model


def _spread(values: Ids, places: Ids, size: int, fill: int) -> Ids:
    dense = np.full((*values.shape[:-1], size), fill, np.int64)
    dense[..., places] = values
    return dense


def forwards_outside_autocast(model: Any, device: torch.device) -> dict[nn.Module, Forward]:
    """Return forwards that run the model's rotary embeddings and embedding tables with autocast disabled.

    Gaudi's default autocast rounds matmul inputs to bf16, which represents integers exactly only up to 256, so later
    position ids would be wrong. That autocast also copies an embedding table to fp32 for each lookup.
    """
    exempt = [each for each in model.modules() if isinstance(each, nn.Embedding) or "Rotary" in type(each).__name__]
    # peft's wrapper for trained token rows does the lookup itself.
    exempt.append(model.get_input_embeddings())
    return {module: partial(_outside_autocast, module.forward, device.type) for module in exempt}


def _outside_autocast(forward: Forward, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)


class InFloat32(TorchDispatchMode):
    """Runs a 16-bit model in fp32 without copying it, by upcasting each operation's 16-bit inputs on the fly.

    The embeddings' output is upcast first. After that, any 16-bit tensor in an operation with an fp32 tensor is upcast.
    The casts happen below autograd, so the backward pass saves the 16-bit weights and not their fp32 copies.
    """

    def __init__(self, *, has_backward: bool = True) -> None:
        super().__init__()
        self._has_backward = has_backward

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtypes = {each.dtype for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.dim()}
        if func is torch.ops.aten.embedding.default:
            return func(*args, **kwargs).float()
        if func.namespace == "bitsandbytes":
            # Its operators take the dtype to unpack 4-bit weights to.
            args = [torch.float32 if isinstance(each, torch.dtype) and each in _HALVES else each for each in args]
        if torch.float32 in dtypes and not func._schema.is_mutable:
            args = [_widened(each) for each in args]
            kwargs = {name: _widened(each) for name, each in kwargs.items()}
            # Layers round their input to their weight's dtype. In the backward pass, a gradient must take that dtype.
            is_forward = torch.is_grad_enabled() or not self._has_backward
            if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") in _HALVES and is_forward:
                kwargs["dtype"] = torch.float32
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value
