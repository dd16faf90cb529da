"""Mixture-of-experts layers whose frozen expert weights are stacked in 3D tensors, with LoRA and 4-bit support.

The fast forward sorts tokens by expert, and applies each adapter as two low-rank grouped products. peft instead adds
the adapter to a copy of the whole stack, and computes a gradient of the stack's size.
"""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ftpipe.backends.torch.forward_overrides import set_forwards
from ftpipe.backends.torch.tensor_ops import ComputeDtype, all_close, concatenated, to_device
from ftpipe.models.experts import is_stored_transposed, stack_shapes, stacked_experts

# bitsandbytes' kernels count in 32 bits.
_MOST_WEIGHTS_AT_ONCE = 1 << 30
# Returns the weight matrices of a slice of the experts, as (experts, inputs, outputs).
Matrices = Callable[[slice], Tensor]
# The grouped kernel wants rows of a multiple of 16 bytes.
ALIGNMENT = 8
_TOLERANCE = 0.05


class ExpertStack:
    """One projection's frozen weights for all of a layer's experts, with their LoRA adapter if they have one.

    Tensors are looked up at each use, since FSDP swaps them while the block runs.
    """

    def __init__(self, experts: Any, name: str, wrapper: Any | None) -> None:
        self._experts, self.name, self._wrapper = experts, name, wrapper
        self.count, *shape = stack_shapes(experts)[name]
        self._is_transposed = is_stored_transposed(experts)
        self.outputs, self.inputs = shape[::-1] if self._is_transposed else shape
        self.scale: float = wrapper.scaling["default"] if wrapper else 0.0
        self.experts_at_once = max(_MOST_WEIGHTS_AT_ONCE // (self.outputs * self.inputs), 1)

    def frozen(self, experts: slice, dtype: torch.dtype) -> Tensor:
        """Return a slice of the experts' weights as (experts, outputs, inputs), dequantized if they are 4-bit."""
        stored = getattr(self._experts, self.name)
        weights: Tensor = stored.four_bit.unpack(experts, dtype) if hasattr(stored, "four_bit") else stored[experts]
        return (weights.mT if self._is_transposed else weights).to(dtype)

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """Return LoRA's A as (experts, rank, inputs) and B as (experts, outputs, rank), or None without an adapter."""
        if self._wrapper is None:
            return None
        down, up = self._wrapper.lora_A["default"].weight, self._wrapper.lora_B["default"].weight
        down, up = down.to(dtype).unflatten(0, (self.count, -1)), up.to(dtype).unflatten(1, (-1, self.count))
        return down, up.permute(2, 0, 1)

    def merged(self, dtype: torch.dtype) -> Tensor:
        """Return all experts' weights with LoRA merged in, shaped as the model stores them."""
        step = self.experts_at_once
        weights = concatenated([self.frozen(slice(at, at + step), dtype) for at in range(0, self.count, step)])
        if factors := self.factors(dtype):
            weights = torch.baddbmm(weights, factors[1], factors[0], alpha=self.scale)
        return weights.mT if self._is_transposed else weights


class Groups:
    """Grouped matmuls over rows sorted by expert, as a loop that skips experts without rows."""

    def __init__(self, counts: Tensor) -> None:
        self._counts = counts

    @cached_property
    def _counts_on_host(self) -> list[int]:
        return self._counts.tolist()

    @cached_property
    def _rows(self) -> dict[int, slice]:
        ends = pairwise(accumulate(self._counts_on_host, initial=0))
        return {expert: slice(first, last) for expert, (first, last) in enumerate(ends) if last > first}

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix in `matrices`, which is one of the two LoRA factors."""
        return self._looped(rows, matrices.__getitem__, None, len(matrices))

    def multiply_frozen(self, rows: Tensor, matrices: Matrices, total: Tensor | None, at_once: int) -> Tensor:
        """Multiply each row by its expert's frozen weight, adding the result to `total` if given."""
        # `at_once` is the most experts that may be dequantized at a time.
        return self._looped(rows, matrices, total, 1)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left.T @ right` for each expert, over that expert's rows, stacked along the first dimension."""
        total = left.new_zeros(len(self._counts), left.shape[1], right.shape[1])
        for expert, own in self._rows.items():
            total[expert].addmm_(left[own].T, right[own])
        return total

    def padded(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Return LoRA's A and B in the memory layout that the grouped matmuls need."""
        return down, up.contiguous()

    def _looped(self, rows: Tensor, matrices: Matrices, total: Tensor | None, at_once: int) -> Tensor:
        is_fresh = total is None
        for first, experts in groupby(self._rows, lambda expert: expert - expert % at_once):
            run = matrices(slice(first, first + at_once))
            if total is None:
                total = rows.new_empty(len(rows), run.shape[2])
            for expert in experts:
                own = self._rows[expert]
                total[own].addmm_(rows[own], run[expert - first], beta=0 if is_fresh else 1)
            # Before the next run is unpacked.
            del run
        assert total is not None
        return total


class _Tiles(NamedTuple):
    height: int
    # Each tile's expert.
    experts: Tensor
    # Each row's place in the tiles, laid end to end.
    places: Tensor


class TiledGroups(Groups):
    """Grouped matmuls for a GPU without `grouped_mm`: rows are padded into equal tiles for one `bmm`.

    A busy expert gets several tiles, so padding adds at most about 50% more rows, however skewed the routing is. Frozen
    weights are too large to copy for each tile, so they still loop over the experts, dequantizing many at once.
    """

    @cached_property
    def _tiles(self) -> _Tiles:
        counts = np.array(self._counts_on_host)
        height = max(int(counts.mean()) // 2 // ALIGNMENT, 1) * ALIGNMENT
        tiles = -(-counts // height)
        padding = tiles * height - counts
        places = np.arange(counts.sum()) + np.repeat(np.cumsum(padding) - padding, counts)
        experts = np.repeat(np.arange(len(counts)), tiles)
        return _Tiles(height, to_device(experts, self._counts.device), to_device(places, self._counts.device))

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        products = torch.bmm(self._tiled(rows), matrices.index_select(0, self._tiles.experts))
        return products.flatten(0, 1).index_select(0, self._tiles.places)

    def multiply_frozen(self, rows: Tensor, matrices: Matrices, total: Tensor | None, at_once: int) -> Tensor:
        return self._looped(rows, matrices, total, at_once)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        products = torch.bmm(self._tiled(left).mT, self._tiled(right))
        # A product adds up each expert's tiles in fp32 and in a fixed order, which `index_add_` does not on a GPU.
        owns_tile = torch.arange(len(self._counts), device=left.device)[:, None] == self._tiles.experts
        return (owns_tile.to(left.dtype) @ products.flatten(1)).unflatten(1, products.shape[1:])

    def padded(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        missing = -up.shape[-1] % ALIGNMENT
        return functional.pad(down, (0, 0, 0, missing)), functional.pad(up, (0, missing)).contiguous()

    def _tiled(self, rows: Tensor) -> Tensor:
        height, experts, places = self._tiles
        tiled = rows.new_zeros(len(experts) * height, rows.shape[1]).index_copy_(0, places, rows)
        return tiled.view(len(experts), height, -1)


class KernelGroups(TiledGroups):
    """Grouped matmuls through torch's `grouped_mm`: one kernel launch for all experts, with no host sync."""

    @cached_property
    def _ends(self) -> Tensor:
        return self._counts.cumsum(0, dtype=torch.int32)

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        product: Tensor = torch._grouped_mm(rows, matrices, offs=self._ends)
        return product

    def multiply_frozen(self, rows: Tensor, matrices: Matrices, total: Tensor | None, at_once: int) -> Tensor:
        if at_once < len(self._counts):
            return super().multiply_frozen(rows, matrices, total, at_once)
        product = self.multiply(rows, matrices(slice(None)))
        return product if total is None else total.add_(product)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        product: Tensor = torch._grouped_mm(left.T, right, offs=self._ends)
        # The kernel may leave the matrix of an expert without rows unwritten.
        return product.masked_fill_(self._counts[:, None, None] == 0, 0)


@cache
def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether this GPU runs `grouped_mm` natively and correctly. Elsewhere torch falls back to a loop."""
    is_nvidias = device.type == "cuda" and not torch.version.hip
    is_native = is_nvidias and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return is_native and kernel_is_right(device, dtype)


def kernel_is_right(device: torch.device, dtype: torch.dtype) -> bool:
    """Test torch's `grouped_mm` against a plain loop, since the GPUs and dtypes that it supports vary by release."""
    generator = torch.Generator().manual_seed(0)
    rows, other, weights = (
        torch.randn(*shape, generator=generator).to(device, dtype) for shape in ((21, 16), (21, 8), (3, 16, 16))
    )
    counts = torch.tensor([13, 0, 8], device=device)

    def results(groups: Groups) -> list[Tensor]:
        products = [groups.multiply(rows, each) for each in (weights, weights.mT)]
        return [*products, groups.outer(rows, other), groups.outer(other, rows)]

    try:
        return all_close(results(KernelGroups(counts)), results(Groups(counts)), _TOLERANCE)
    except (RuntimeError, AttributeError):
        return False


class ExpertLayer:
    """Overrides the forward of one layer's stacked experts, and of the LoRA wrappers that peft put around them."""

    def __init__(self, experts: Any, wrappers: list[Any], dtype: ComputeDtype) -> None:
        self._experts, self._dtype = experts, dtype
        by_name = {each.parameter_name: each for each in wrappers}
        self._stacks = {name: ExpertStack(experts, name, by_name.get(name)) for name in stack_shapes(experts)}
        self._first_name = "gate_up_proj" if getattr(experts, "has_gate", False) else "up_proj"
        self._outermost = wrappers[0] if wrappers else experts
        self._is_changed = bool(wrappers) or any(hasattr(each, "four_bit") for each in experts.parameters())

    def configure(self, *, fused: bool) -> None:
        # Only experts with transformers' common interface say enough about themselves for the fast forward.
        if fused and hasattr(self._experts, "has_gate") and self._stacks.keys() == {self._first_name, "down_proj"}:
            set_forwards({self._outermost: self._routed})
        else:
            set_forwards({self._outermost: self._plain if self._is_changed else None})

    def _routed(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Run the MoE experts on tokens sorted by expert, applying LoRA without merging it into the weights."""
        experts, dtype = self._experts, self._dtype()
        first, last = self._stacks[self._first_name], self._stacks["down_proj"]
        chosen, order = torch.sort(top_k_index.flatten(), stable=True)
        groups = _groups(chosen, first, last, dtype)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        routes = order // top_k_index.shape[-1], places.view_as(top_k_index)

        def project(inputs: Tensor, stack: ExpertStack) -> Tensor:
            factors = stack.factors(dtype)
            down, up = groups.padded(*factors) if factors else (None, None)
            outputs: Tensor = _Projection.apply(inputs.to(dtype), down, up, stack, groups)
            return outputs + getattr(experts, f"{stack.name}_bias")[chosen] if experts.has_bias else outputs

        with torch.autocast(hidden_states.device.type, enabled=False):
            inner = project(_Dispatch.apply(hidden_states.to(dtype), *routes), first)
            inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
            weights = top_k_weights.flatten().index_select(0, order)[:, None].to(dtype)
            if getattr(experts, "has_post_expert_norm", False):
                outputs = experts._apply_post_expert_norm(project(inner, last), chosen) * weights
            elif experts.has_bias:
                outputs = project(inner, last) * weights
            else:
                # Applying the router's weights before the projection is equivalent, and its output need not be stored.
                outputs = project(inner * weights, last)
            combined: Tensor = _Combine.apply(outputs, *routes)
        return combined.to(hidden_states.dtype)

    def _plain(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._with_merged_weights(*args, **kwargs)
        # Recomputed in the backward pass, since every layer's merged weights would be a second model.
        return checkpoint(self._with_merged_weights, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    def _with_merged_weights(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's original expert forward on temporary weights with the LoRA update merged in."""
        held = self._experts._parameters
        stored = {name: held[name] for name in self._stacks}
        try:
            held.update({name: stack.merged(self._dtype()) for name, stack in self._stacks.items()})
            return type(self._experts).forward(self._experts, *args, **kwargs)
        finally:
            held.update(stored)


def expert_layers(model: Any, dtype: ComputeDtype) -> list[ExpertLayer]:
    """Return an `ExpertLayer` for each of the model's stacked-expert modules whose weights are frozen."""
    wrappers: dict[Any, list[Any]] = {}
    for module in model.modules():
        if isinstance(module, ParamWrapper):
            wrappers.setdefault(module.get_base_layer(), []).append(module)
    return [
        ExpertLayer(experts, wrappers.get(experts, []), dtype)
        for experts in stacked_experts(model).values()
        if not any(each.requires_grad for each in experts.parameters(recurse=False))
    ]


def _groups(chosen: Tensor, first: ExpertStack, last: ExpertStack, dtype: torch.dtype) -> Groups:
    counts = chosen.new_zeros(first.count).index_add_(0, chosen, torch.ones_like(chosen))
    # With few rows, as in generation, most experts are idle and should not be unpacked.
    if chosen.is_cpu or len(chosen) < first.count:
        return Groups(counts)
    is_aligned = not any(size % ALIGNMENT for size in (first.inputs, first.outputs, last.inputs, last.outputs))
    return KernelGroups(counts) if is_aligned and has_grouped_kernel(chosen.device, dtype) else TiledGroups(counts)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, down: Tensor | None, up: Tensor | None, stack: ExpertStack, groups: Groups
    ) -> Tensor:
        ctx.constants, outputs = (stack, groups), None
        if down is not None and up is not None:
            narrow = groups.multiply(inputs, down.mT).mul_(stack.scale)
            outputs = groups.multiply(narrow, up.mT)
            ctx.save_for_backward(inputs, narrow, down, up)
        return groups.multiply_frozen(
            inputs, lambda run: stack.frozen(run, inputs.dtype).mT, outputs, stack.experts_at_once
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (stack, groups), grad = ctx.constants, grad.contiguous()
        grad_inputs = grad_down = grad_up = None
        if saved := ctx.saved_tensors:
            inputs, narrow, down, up = saved
            grad_narrow = groups.multiply(grad, up).mul_(stack.scale)
            grad_down, grad_up = groups.outer(grad_narrow, inputs), groups.outer(narrow, grad).mT
            grad_inputs = groups.multiply(grad_narrow, down) if ctx.needs_input_grad[0] else None
        if ctx.needs_input_grad[0]:
            grad_inputs = groups.multiply_frozen(
                grad, lambda run: stack.frozen(run, grad.dtype), grad_inputs, stack.experts_at_once
            )
        return grad_inputs, grad_down, grad_up, None, None


def _gathered(rows: Tensor, places: Tensor) -> Tensor:
    """Sum each token's expert outputs. Unlike `index_add_`, a gather keeps the summation order fixed on a GPU."""
    return rows.index_select(0, places.flatten()).view(*places.shape, -1).sum(1)


class _Dispatch(torch.autograd.Function):
    """Copies each token's hidden state to one row for each expert that it is routed to."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gathered(grad, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """Sums the expert outputs that belong to each token."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return _gathered(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
