"""How long training will take: the arithmetic that it needs, and the rate at which a device gets through that."""

import time
from pkgutil import resolve_name

from ftpipe.backends.support import FRAMEWORKS
from ftpipe.backends.token_budget import ModelShape
from ftpipe.hardware.selection import Device
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.models.stats import ModelStats
from ftpipe.training.step_plan import StepPlan

_TIMING_SECONDS = 0.3


def step_flops(plan: StepPlan, stats: ModelStats, method: MethodSettings, recomputed: float) -> float:
    """Count a step's floating-point operations: blocks, the head on labelled tokens, and attention.

    `recomputed` is the share of the blocks that have gradient checkpointing.
    """
    shape = ModelShape.of(stats.config)
    # Forward, backward for the inputs, and backward for weights that train.
    sweeps = 2 if method.has_adapter else 3
    block = shape.hidden * (3 * shape.hidden + 3 * shape.inner)
    attention = shape.hidden * plan.longest
    per_token = 2 * shape.layers * ((sweeps + recomputed) * block + 3 * attention / 2)
    return plan.computed_tokens * per_token + plan.labelled_tokens * 2 * sweeps * shape.hidden * shape.vocabulary


def expected_rate(device: Device, settings: DeviceSettings) -> float:
    """Estimate the FLOPs a second that training will reach, by timing a few matrix products."""
    size = 768 if device.uses_main_memory else 4096
    device.type.set_environment(None)
    multiply = resolve_name(FRAMEWORKS[device.type.framework].matmul)(size, device, settings)
    timings: list[float] = []
    while len(timings) < 2 or sum(timings[1:]) < _TIMING_SECONDS:
        started = time.perf_counter()
        multiply()
        timings.append(time.perf_counter() - started)
    return device.type.efficiency * 2 * size**3 / min(timings)
