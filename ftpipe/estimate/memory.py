"""How much memory training will take at its peak, by part. benchmarks/memory.py holds this against measurements."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ftpipe.backends.job import Setup
from ftpipe.backends.token_budget import bytes_for_logits, fitting_execution
from ftpipe.estimate.model_stats import ModelStats
from ftpipe.training.batching.plan import CHUNKED_LOSS, FAST_PATHS, ExecutionOptions
from ftpipe.training.batching.planner import plan_step
from ftpipe.training.objective import Example

# Python with its libraries where that shares the memory; on a card, the driver's context and workspaces.
_RUNTIME_BYTES = {"cpu": 550e6, "mlx": 550e6, "cuda": 800e6, "hpu": 2e9}
# Four bits, and a scale for each block.
_QUANTIZED_WIDTH = 0.53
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
    setup: Setup, stats: ModelStats, steps: Sequence[Sequence[Example]], ranks: int, free_bytes: int | None
) -> MemoryEstimate:
    """Estimate a rank's peak memory on some typical steps, with the token budget that a run would pick."""
    kind, shape = setup.device.kind, stats.shape
    parts = {**_lasting_parts(setup, stats, ranks), "runtime": _RUNTIME_BYTES[kind]}
    paths = (CHUNKED_LOSS,) if setup.has_static_shapes or kind == "mlx" else FAST_PATHS
    left = int((free_bytes or _AMPLE_BYTES) - sum(parts.values()))
    execution = fitting_execution(setup, shape, left, paths * setup.settings.fast_paths, stats.can_checkpoint)
    if execution.gradient_checkpointing and setup.settings.gradient_checkpointing == "auto":
        checkpointing = replace(setup, settings=replace(setup.settings, gradient_checkpointing=True))
        return estimate_memory(checkpointing, stats, steps, ranks, free_bytes)
    execution = replace(execution, ranks=ranks)
    tokens = max([setup.longest, *(plan_step(step, setup.objective, execution).peak_tokens for step in steps)])
    each = shape.bytes_per_token(setup.device.precision, execution.fast_paths, execution.gradient_checkpointing)
    parts["activations"] = tokens * each + bytes_for_logits(kind)
    if kind in ("cpu", "mlx") and not setup.engine.shards_weights:
        # While they are converted, the files' weights are in memory beside the model's.
        loading = stats.file_bytes - sum(parts[name] for name in ("gradients", "optimizer", "activations"))
        parts["loading"] = max(loading, 0)
    return MemoryEstimate({name: int(amount) for name, amount in parts.items() if amount}, execution)


def _lasting_parts(setup: Setup, stats: ModelStats, ranks: int) -> dict[str, float]:
    method, engine = setup.method, setup.engine
    trained, frozen = stats.counts(method)
    narrow, master = 4 if setup.device.precision == "fp32" else 2, 4 if setup.settings.master_weights else 2
    packed = stats.quantizable * (method.name == "qlora" or stats.is_quantized)
    base = narrow if method.has_adapter else master
    weights = packed * _QUANTIZED_WIDTH + (frozen - packed) * base + trained * master
    gradients, optimizer = trained * master, trained * (2 if setup.train.optimizer.endswith("8bit") else 2 * master)
    # Each matrix product keeps its rounded copy of a master weight for the backward.
    copies = trained * narrow * (narrow < master and setup.settings.gradient_checkpointing is not True)
    if engine.shards_weights:
        # The block at work, the next one, and the embeddings.
        gathered = weights / max(stats.shape.layers, 1) * 2 + (stats.parameters - stats.quantizable) * base
        weights = gathered + (engine.offload != "parameters") * weights / ranks
    sharing = ranks if engine.needs_lockstep else 1
    kept = engine.offload == "none"
    return {
        "weights": weights + copies,
        "gradients": kept * gradients / sharing,
        "optimizer": kept * optimizer / sharing,
    }
