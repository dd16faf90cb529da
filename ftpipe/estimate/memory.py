"""Estimating training's peak memory, by part. benchmarks/memory.py compares the estimate with measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ftpipe.backends.job import Setup
from ftpipe.backends.settings import EngineSettings
from ftpipe.backends.support import FRAMEWORKS
from ftpipe.backends.token_budget import ModelShape, fitting_execution
from ftpipe.models.stats import ModelStats
from ftpipe.need_handlers import Handler, StepMemory
from ftpipe.training.objective import Example
from ftpipe.training.planner import plan_step
from ftpipe.training.step_plan import CHUNKED_LOSS, ExecutionOptions

# Bytes for a quantized weight: four bits, and its share of the block's scale.
_QUANTIZED_BYTES = 0.53
# Stands in for the free memory of a device that is not here.
_AMPLE_BYTES = 1 << 50


@dataclass(frozen=True)
class MemoryEstimate:
    # In bytes, for one rank.
    parts: dict[str, int]
    execution: ExecutionOptions

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def estimate_memory(
    setup: Setup,
    stats: ModelStats,
    steps: Sequence[Sequence[Example]],
    ranks: int,
    free_bytes: int | None,
    needs: Sequence[Handler[Any]] = (),
) -> MemoryEstimate:
    """Estimate a rank's peak memory on some typical steps, with the token budget that a run would pick."""
    device, shape = setup.device.type, ModelShape.of(stats.config)
    parts = {**_persistent_parts(setup, stats, ranks), "runtime": device.runtime_bytes}
    width = setup.compute_width
    # Each matrix product keeps its rounded copy of a master weight for the backward, unless it is recomputed.
    has_copies = width < 4 and setup.settings.master_weights and setup.settings.gradient_checkpointing is not True
    copies = setup.method.build().count_parameters(stats)[0] * width if has_copies else 0
    parts["weights"] += copies
    for need in needs:
        parts |= need.resident_bytes(setup, stats, ranks)
    paths = (CHUNKED_LOSS,) if setup.has_static_shapes else FRAMEWORKS[device.framework].fast_paths
    left = int((free_bytes or _AMPLE_BYTES) - sum(parts.values()))
    execution = fitting_execution(setup, shape, left, paths if setup.settings.fast_paths else (), stats.can_checkpoint)
    parts["weights"] -= copies * execution.recomputation[0]
    execution = replace(execution, ranks=ranks)
    tokens = max([setup.longest, *(plan_step(step, setup.objective, execution).peak_tokens for step in steps)])
    held = shape.activation_bytes(tokens, setup.device.precision, execution)
    if setup.device.uses_main_memory:
        held += shape.slack_bytes(tokens, setup.device.precision, execution)
    parts["activations"] = held + device.logits_bytes
    parts["activations"] += shape.score_bytes(tokens, setup, execution)
    if setup.method.has_adapter:
        # The plain path, which the self-check runs, holds one layer's experts, their merged copy and its gradient.
        layer = stats.stacked_parameters / max(len({name.rpartition(".")[0] for name in stats.experts.stacks}), 1)
        parts["activations"] = max(parts["activations"], 3 * layer * width)
    gathered = _gathered_weights(setup, stats) if setup.engine.shards_weights else 0
    for need in needs:
        step = StepMemory(parts, left, gathered, examples=math.ceil(max(map(len, steps)) / ranks))
        parts |= need.transient_bytes(setup, stats, ranks, step)
    is_streamed = setup.method.build().quantizes_base and stats.experts.active and not setup.method.legacy_experts
    if setup.device.uses_main_memory and not setup.engine.shards_weights and not is_streamed:
        # While they are converted, the files' weights are in memory beside the model's.
        loading = stats.file_bytes - sum(parts[name] for name in ("gradients", "optimizer", "activations"))
        parts["loading"] = max(loading, 0)
    return MemoryEstimate({name: int(amount) for name, amount in parts.items() if amount}, execution)


def training_widths(setup: Setup) -> tuple[int, int]:
    """Return the bytes of one trainable weight, and of its optimizer state."""
    weight = 4 if setup.settings.master_weights else 2
    return weight, 2 if setup.train.optimizer.endswith("8bit") else 2 * weight


def _gathered_weights(setup: Setup, stats: ModelStats) -> float:
    """Return the bytes of all the weights, as a sharding engine gathers them."""
    whole = _persistent_parts(replace(setup, engine=EngineSettings()), stats, 1)["weights"]
    is_cast = setup.device.precision == "bf16" and setup.settings.master_weights and not setup.method.has_adapter
    return whole / 2 if is_cast and not setup.engine.uses_deepspeed else whole


def _persistent_parts(setup: Setup, stats: ModelStats, ranks: int) -> dict[str, float]:
    """Return a rank's bytes for the tensors that outlive a step: weights, gradients and optimizer state."""
    method, engine = setup.method.build(), setup.engine
    trained, frozen = method.count_parameters(stats)
    width, (master, state_width) = setup.compute_width, training_widths(setup)
    packed = stats.quantizable if method.quantizes_base or stats.is_quantized else 0
    if packed and (stats.is_quantized or setup.method.legacy_experts):
        packed = stats.quantizable_outside_stacks
    base = width if method.has_adapter else master
    weights = packed * _QUANTIZED_BYTES + (frozen - packed) * base + trained * master
    gradients, optimizer = trained * master, trained * state_width
    if engine.shards_weights:
        # A rank holds whole the running block, the prefetched one, and the embeddings.
        gathered = (
            weights / max(ModelShape.of(stats.config).layers, 1) * 2 + (stats.parameters - stats.quantizable) * base
        )
        weights = gathered + (0 if engine.offload == "parameters" else weights / ranks)
    sharing = ranks if engine.needs_lockstep else 1
    state = {"gradients": gradients / sharing, "optimizer": optimizer / sharing} if engine.offload == "none" else {}
    return {"weights": weights, "gradients": 0, "optimizer": 0, **state}
