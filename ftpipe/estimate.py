"""Estimating a run's memory, disk space and time, and finding the smallest change of settings that makes it fit.

benchmarks/memory.py compares the estimate of memory with measurements.
"""

import math
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from ftpipe.backends.compatibility import FRAMEWORKS, check_supported, check_torch
from ftpipe.backends.model_job import Setup
from ftpipe.backends.settings import EngineSettings
from ftpipe.backends.token_budget import ModelShape, fitting_execution
from ftpipe.data.sequences import TokenSequence
from ftpipe.data.settings import CHUNK_LENGTH
from ftpipe.distributed.driver import ranks_per_node
from ftpipe.exporters.export_cache import nearest_existing
from ftpipe.exporters.format import with_implied
from ftpipe.hardware.memory import free_main_memory
from ftpipe.hardware.selection import Device, family_that_overflows_fp16
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.images import ImageCost
from ftpipe.methods.settings import MethodSettings
from ftpipe.models.files import has_weights
from ftpipe.models.parameter_counts import ModelStats
from ftpipe.need_handlers import Handler, StepMemory, handlers_of
from ftpipe.pipeline.errors import FtpipeError, InputError
from ftpipe.pipeline.progress import size
from ftpipe.runs.context import Context
from ftpipe.training.checkpoints import TrainingState
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Example, ExampleSet, largest_step, longest_sequence, sampling_limit
from ftpipe.training.schedule import TokenRows
from ftpipe.training.step_plan import CHUNKED_LOSS, ExecutionOptions, StepPlan

_STEPS_LOOKED_AT, _ROWS_LOOKED_AT = 16, 512
# Advice changes at most so many settings, and never cuts rows below this length.
_MOST_CHANGES, _SHORTEST = 4, 256
_TIMING_SECONDS = 0.3
# Bytes for a quantized weight: four bits, and its share of the block's scale.
_QUANTIZED_BYTES = 0.53
# Stands in for the free memory of a device that is not here.
_AMPLE_BYTES = 1 << 50


@dataclass(frozen=True)
class Change:
    """A settings override that saves memory, which may be suggested when a run does not fit."""

    typed: str
    # How much it affects training's result. The set of changes with the lowest total cost is suggested.
    cost: float
    # The field of `Setup` that it changes, and the new values there.
    part: str
    values: dict[str, Any]


@dataclass(frozen=True)
class MemoryEstimate:
    # In bytes, for one rank.
    parts: dict[str, int]
    execution: ExecutionOptions

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


class ResourceEstimate:
    """The memory, disk space and time that a run needs, judging by its first steps."""

    def __init__(
        self, context: Context, rows: TokenRows, memory: int | None = None, distinct: int | None = None
    ) -> None:
        """Estimate from the first few `rows`, for a device with `memory` bytes (by default, this machine's device)."""
        config, device = context.config, context.device
        self._context, self._local_ranks = context, ranks_per_node(config, device)
        self.stats = ModelStats.of(context.model, config.model.trust_remote_code)
        self.setup = Setup(
            method=config.method,
            training=config.train,
            device=device,
            settings=config.device,
            engine=config.engine,
            objective=config.objective.build(),
            longest=longest_sequence(config.objective.build(), rows, context.max_length),
        )
        data, batch = ExampleSet(rows, self.setup.objective), config.train.batch_size
        steps = min(_STEPS_LOOKED_AT, -(-min(len(rows), _ROWS_LOOKED_AT) // batch), config.train.max_steps or len(rows))
        taken = (data.take((step * batch + at) % len(rows) for at in range(batch)) for step in range(steps))
        self._steps = [largest_step(self.setup.objective, each) for each in taken]
        self.needs = handlers_of(context)
        self._memory = memory or (free_main_memory() if device.uses_main_memory else device.type.find().memory)
        # If `rows` is a small sample repeated to the full length, `distinct` is the size of that sample.
        self.images = ImageCost(rows, distinct, self.stats, self.setup)
        self.parameter_counts = config.method.build().count_parameters(self.stats)

    @property
    def ranks(self) -> int:
        return self._local_ranks * self.setup.engine.nodes

    @property
    def free_bytes(self) -> int | None:
        """Return each rank's free memory, or None if this machine does not have the device."""
        return self._memory and self._memory // (self._local_ranks if self.setup.device.uses_main_memory else 1)

    @cached_property
    def memory(self) -> MemoryEstimate:
        return self._memory_for(self.setup, self._steps, self.ranks)

    @property
    def fits(self) -> bool | None:
        return None if self.free_bytes is None else self.memory.peak <= self.free_bytes

    @property
    def tokens_per_row(self) -> float:
        """Return the mean tokens of a row, counting its sampled completions at their greatest length."""
        tokens = sum(len(each) for step in self._steps for example in step for each in example.sequences)
        return tokens / (len(self._steps) * self.setup.train.batch_size)

    def flops_per_token(self, execution: ExecutionOptions) -> float:
        """Estimate the training FLOPs per token."""
        plans = [plan_step(examples, self.setup.objective, execution) for examples in self._steps]
        total = sum(_step_flops(plan, self.stats, self.setup.method, execution.recomputation[0]) for plan in plans)
        # Tokens are counted as in metrics.jsonl.
        return total / sum(plan.tokens for plan in plans)

    def note_speed(self, state: TrainingState, hardware: str) -> None:
        """Cache the FLOPs per second that training reached, for later estimates of time."""
        # The first step also warms the device up.
        lines = state.history[1:] or state.history
        speed = sum(line["tokens"] for line in lines) / sum(line["seconds"] for line in lines)
        rate = speed * self.flops_per_token(state.execution) / state.execution.ranks
        self._context.store.put(self._speed_key, {"rate": rate, "hardware": hardware})

    def time(self, tokens: float, epochs: float, share_left: float) -> dict[str, Any] | None:
        """Return the estimated seconds of training left and how they were derived, or None if the speed is unknown."""
        device, objective = self.setup.device, self.setup.objective
        measured, samples = self._context.store.get(self._speed_key), sampling_limit(objective)
        if not measured and (device.type.find().obstacle or samples):
            return None
        rate = measured["rate"] if measured else _expected_rate(device, self.setup.settings)
        # Ranks on a CPU share the cores that were just timed.
        rate *= self.ranks if measured or device.count else 1
        passes = sum(need.forward_passes(self.stats) for need in self.needs)
        # A forward pass is about a third of a step. The reference's and the teacher's are made once, not every epoch.
        tokens += tokens * passes / 3 / max(self.setup.train.epochs or 1, 1)
        flops = tokens * self.flops_per_token(self.memory.execution) + self.images.flops(epochs)
        basis = f"as measured on {measured['hardware']}" if measured else "judging by a matrix product on this device"
        return {"seconds": round(flops * share_left / rate, 1), "basis": basis}

    @cached_property
    def smallest_change(self) -> tuple[list[str], int] | None:
        """Return the least harmful overrides that make the run fit in memory, and its peak bytes with them."""
        changes = list(self._changes())
        sets = (each for length in range(1, _MOST_CHANGES + 1) for each in combinations(changes, length))
        for chosen in sorted(sets, key=lambda each: sum(change.cost for change in each)):
            if len({change.typed.partition("=")[0] for change in chosen}) == len(chosen):
                peak = self._peak_with(chosen)
                if peak and peak <= (self.free_bytes or 0):
                    return [change.typed for change in chosen], peak
        return None

    def shortage(self) -> str | None:
        """Return a warning with advice if the run does not fit in memory."""
        if self.fits is not False:
            return None
        advice = "No change of a few settings makes it fit: use a smaller model, or more memory."
        if found := self.smallest_change:
            advice = f"The smallest change that fits: {' '.join(found[0])} ({size(found[1])})."
        needed, free = size(self.memory.peak), size(self.free_bytes or 0)
        return f"Training needs about {needed}, and there is room for {free}. {advice}"

    def check_longest_row(self) -> None:
        """Refuse a run that only its long rows keep from fitting, since it would fail on reaching the first of them."""
        if self.fits is not False or self._context.config.data.max_length:
            return
        limits = (each for each in self._changes() if each.part == "longest" and each.values["tokens"] >= CHUNK_LENGTH)
        if fitting := next(
            (each for each in limits if (self._peak_with((each,)) or 0) <= (self.free_bytes or 0)), None
        ):
            raise InputError(
                f"The longest row has {self.setup.longest:,} tokens. {self.shortage()} With {fitting.typed}, longer "
                f"rows lose turns or are dropped. To try as it is, add data.max_length={self.setup.longest}."
            )

    def disk(self, steps: int) -> dict[str, int]:
        """Return the peak disk use in bytes, by kind of file: downloads, checkpoints, exports and so on."""
        context, setup, train = self._context, self.setup, self.setup.train
        trained, frozen = self.parameter_counts
        master, optimizer_state = _training_widths(setup)
        checkpoint = trained * (master + optimizer_state)
        if (method := setup.method.build()).checkpoints_frozen_weights:
            checkpoint += frozen * master
        in_run_folder = 1 if train.keep_final_checkpoint else 0
        # The oldest checkpoint is deleted only once a new one is whole.
        kept = min(train.keep_checkpoints + 1, steps) + in_run_folder
        if train.result == "best":
            kept += 1 + in_run_folder
        export, parameters = context.config.export, self.stats.parameters
        exports = [
            trained * master if each.is_adapter else each.size(parameters, export, setup.device.precision)
            for each in with_implied(export.formats if context.config.until == "export" else []).values()
        ]
        return {
            "download": 0 if has_weights(context.model.folder) else self.stats.file_bytes,
            "checkpoints": checkpoint * kept,
            # One copy is in the cache, and one in the run folder.
            "exports": 2 * sum(exports),
            **({method.cached_kind: method.cached_bytes(self.stats)} if method.cached_kind else {}),
        }

    def disk_shortage(self, steps: int, output: Path) -> str | None:
        """Return a warning if the checkpoints and exports do not fit on the disks."""
        needed = sum(amount for part, amount in self.disk(steps).items() if part != "download")
        places = {place.stat().st_dev: place for place in map(nearest_existing, (self._context.store.root, output))}
        free = sum(shutil.disk_usage(place).free for place in places.values())
        if needed <= free:
            return None
        return (
            f"Checkpoints and exports take up to {size(needed)}, and {size(free)} is free. Lower "
            "train.keep_checkpoints, run ftpipe cache gc, or point cache= and output= at a larger disk."
        )

    @property
    def _speed_key(self) -> list[Any]:
        """Return the cache's key for the measured speed of similar runs."""
        config, device, model = self._context.config, self.setup.device, self._context.model.config
        width = model.get("text_config", model).get("hidden_size")
        key = ["speed", device.kind, device.precision, config.method.name, config.engine.name, width]
        # Generating a token takes much longer than training on one.
        return [*key, config.objective.name] if sampling_limit(self.setup.objective) else key

    def _changes(self) -> Iterator[Change]:
        setup = self.setup
        settings, method = setup.settings, setup.method
        if settings.max_tokens:
            yield Change("device.max_tokens=null", 0.1, "settings", {"max_tokens": None})
        if not settings.fast_paths:
            yield Change("device.fast_paths=true", 0.1, "settings", {"fast_paths": True})
        if not self.memory.execution.gradient_checkpointing and self.stats.can_checkpoint:
            yield Change("device.gradient_checkpointing=true", 0.2, "settings", {"gradient_checkpointing": True})
        if not setup.engine.shards_weights and (setup.device.count > 1 or self.ranks > 1):
            yield Change("engine=fsdp", 0.5, "engine", {"name": "fsdp"})
        if setup.device.precision == "fp32" and (half := self._half_precision()):
            yield Change(f"device.precision={half}", 1, "device", {"precision": half})
        if setup.train.optimizer == "adamw":
            yield Change("train.optimizer=adamw_8bit", 2, "training", {"optimizer": "adamw_8bit"})
        if not method.has_adapter:
            yield Change("method=lora", 6, "method", {"name": "lora"})
        if not method.build().quantizes_base:
            yield Change("method=qlora", 3 if method.has_adapter else 9, "method", {"name": "qlora"})
        next_power_of_two = 2 ** (setup.longest - 1).bit_length()
        for halvings in range(1, 5):
            if (length := next_power_of_two // 2**halvings) >= _SHORTEST:
                yield Change(f"data.max_length={length}", 4 + 3 * halvings, "longest", {"tokens": length})

    def _half_precision(self) -> str | None:
        found = self.setup.device.type.find()
        if found.has_bf16:
            return "bf16"
        return "fp16" if found.has_fp16 and not family_that_overflows_fp16(self.stats.config) else None

    def _peak_with(self, changes: tuple[Change, ...]) -> int | None:
        """Return the peak bytes with these changes, or None if the device does not support them."""
        setup, steps, ranks = self.setup, self._steps, self.ranks
        for change in changes:
            if change.part == "longest":
                setup = replace(setup, longest=change.values["tokens"])
                steps = [[_cut(row, setup.longest) for row in rows] for rows in steps]
            else:
                setup = replace(setup, **{change.part: replace(getattr(setup, change.part), **change.values)})
        if setup.engine.name != self.setup.engine.name and ranks == 1:
            ranks = setup.device.count
        try:
            check_supported(setup.device.kind, setup.settings, setup.engine, setup.method, setup.train)
            check_torch(setup.device, setup.engine, setup.method)
        except InputError:
            return None
        return self._memory_for(setup, steps[:2], ranks).peak

    def _memory_for(self, setup: Setup, steps: list[list[Example]], ranks: int) -> MemoryEstimate:
        estimate = estimate_memory(setup, self.stats, steps, ranks, self.free_bytes, self.needs)
        return replace(estimate, parts=estimate.parts | self.images.memory_bytes(estimate.execution))


def warn_of_shortages(context: Context, rows: TokenRows, steps: int, output: Path) -> ResourceEstimate | None:
    """Warn if the run is unlikely to fit in memory or on disk. Return the estimate, or None if it failed."""
    try:
        estimate = ResourceEstimate(context, rows)
        shortages = estimate.shortage(), estimate.disk_shortage(steps, output)
    except (FtpipeError, ImportError, RuntimeError) as error:
        # Loading the model will give a better error.
        context.reporter.debug(f"No estimate of the memory: {error}")
        return None
    estimate.check_longest_row()
    for shortage in filter(None, shortages):
        context.reporter.warn(shortage)
    return estimate


def _cut(example: Example, length: int) -> Example:
    """Return a stand-in for the example with its sequences truncated to `length`, for estimating memory."""
    cut = [each.ids[:length] for each in example.sequences]
    return Example([TokenSequence(ids, np.ones(len(ids), np.bool_)) for ids in cut])


def _step_flops(plan: StepPlan, stats: ModelStats, method: MethodSettings, recomputed: float) -> float:
    """Count a step's floating-point operations: the blocks, attention, and the output layer on target tokens.

    `recomputed` is the fraction of the blocks that use gradient checkpointing.
    """
    shape = ModelShape.of(stats.config)
    # Forward, backward for the inputs, and backward for weights that train.
    sweeps = 2 if method.has_adapter else 3
    block = shape.hidden * (3 * shape.hidden + 3 * shape.inner)
    attention = shape.hidden * plan.longest
    per_token = 2 * shape.layers * ((sweeps + recomputed) * block + 3 * attention / 2)
    return plan.computed_tokens * per_token + plan.labelled_tokens * 2 * sweeps * shape.hidden * shape.vocabulary


def _expected_rate(device: Device, settings: DeviceSettings) -> float:
    """Estimate the FLOPs a second that training will reach, by timing a few matrix products."""
    side = 768 if device.uses_main_memory else 4096
    device.type.set_environment(None)
    multiply = resolve_name(FRAMEWORKS[device.type.framework].matmul)(side, device, settings)
    timings: list[float] = []
    while len(timings) < 2 or sum(timings[1:]) < _TIMING_SECONDS:
        started = time.perf_counter()
        multiply()
        timings.append(time.perf_counter() - started)
    return device.type.efficiency * 2 * side**3 / min(timings)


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
    parts["activations"] = held + device.logits_bytes + shape.score_bytes(tokens, setup, execution)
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


def _training_widths(setup: Setup) -> tuple[int, int]:
    """Return the bytes of one trainable weight, and of its optimizer state."""
    weight = 4 if setup.settings.master_weights else 2
    return weight, 2 if setup.train.optimizer.endswith("8bit") else 2 * weight


def _gathered_weights(setup: Setup, stats: ModelStats) -> float:
    """Return the bytes of the model's full weights, in the dtype in which FSDP or ZeRO gathers them."""
    whole = _persistent_parts(replace(setup, engine=EngineSettings()), stats, 1)["weights"]
    is_cast = setup.device.precision == "bf16" and setup.settings.master_weights and not setup.method.has_adapter
    return whole / 2 if is_cast and not setup.engine.uses_deepspeed else whole


def _persistent_parts(setup: Setup, stats: ModelStats, ranks: int) -> dict[str, float]:
    """Return a rank's bytes for the tensors that outlive a step: weights, gradients and optimizer state."""
    method, engine = setup.method.build(), setup.engine
    trained, frozen = method.count_parameters(stats)
    width, (master, state_width) = setup.compute_width, _training_widths(setup)
    packed = stats.quantizable if method.quantizes_base or stats.is_quantized else 0
    if packed and (stats.is_quantized or setup.method.legacy_experts):
        packed = stats.quantizable_outside_stacks
    base = width if method.has_adapter else master
    weights = packed * _QUANTIZED_BYTES + (frozen - packed) * base + trained * master
    gradients, optimizer = trained * master, trained * state_width
    if engine.shards_weights:
        # A rank holds whole the running block, the prefetched one, and the embeddings.
        block = weights / max(ModelShape.of(stats.config).layers, 1)
        gathered = block * 2 + (stats.parameters - stats.quantizable) * base
        weights = gathered + (0 if engine.offload == "parameters" else weights / ranks)
    sharing = ranks if engine.needs_lockstep else 1
    state = {"gradients": gradients / sharing, "optimizer": optimizer / sharing} if engine.offload == "none" else {}
    return {"weights": weights, "gradients": 0, "optimizer": 0, **state}
