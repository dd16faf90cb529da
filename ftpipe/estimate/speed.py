"""How long training will take: the arithmetic that it needs, and the rate at which a device gets through that."""

import time
from collections.abc import Callable
from typing import Any

from ftpipe.estimate.model_stats import ModelStats
from ftpipe.hardware.selection import Device, choose_eager_hpu
from ftpipe.hardware.settings import DeviceSettings
from ftpipe.methods.settings import MethodSettings
from ftpipe.training.batching.plan import StepPlan

# Of a device's best matrix product, as benchmarks/memory.py and gpu.py show it.
_SHARE_ON_A_CPU, _SHARE_ON_A_CARD = 0.6, 0.35
_TIMING_SECONDS = 0.3


def step_flops(plan: StepPlan, stats: ModelStats, method: MethodSettings, checkpointing: bool) -> float:
    """A step's floating-point operations: blocks, the head on labelled tokens, and attention."""
    shape = stats.shape
    # Forward, backward for the inputs, and backward for weights that train.
    sweeps = 2 if method.has_adapter else 3
    block = shape.hidden * (3 * shape.hidden + 3 * shape.inner)
    attention = shape.hidden * plan.longest
    per_token = 2 * shape.layers * ((sweeps + checkpointing) * block + 3 * attention / 2)
    return plan.computed_tokens * per_token + plan.labelled_tokens * 2 * sweeps * shape.hidden * shape.vocabulary


def expected_rate(device: Device, settings: DeviceSettings) -> float:
    """In operations a second, from a moment's matrix products."""
    size = 4096 if device.cards else 768
    multiply = _on_mlx(size, device.precision) if device.kind == "mlx" else _on_torch(size, device, settings)
    timings: list[float] = []
    while len(timings) < 2 or sum(timings[1:]) < _TIMING_SECONDS:
        started = time.perf_counter()
        multiply()
        timings.append(time.perf_counter() - started)
    return (_SHARE_ON_A_CPU if device.kind == "cpu" else _SHARE_ON_A_CARD) * 2 * size**3 / min(timings)


def _on_torch(size: int, device: Device, settings: DeviceSettings) -> Callable[[], Any]:
    if device.kind == "hpu":
        choose_eager_hpu()
        import habana_frameworks.torch  # noqa: F401
    import torch

    from ftpipe.backends.torch.devices.base import open_device
    from ftpipe.backends.torch.tensors import DTYPES

    matrix = torch.rand(size, size).to(open_device(device.kind, settings).device, DTYPES[device.precision])
    return lambda: (matrix @ matrix)[0, 0].item()


def _on_mlx(size: int, precision: str) -> Callable[[], Any]:
    import mlx.core as mx

    matrix = mx.ones((size, size), {"fp32": mx.float32, "bf16": mx.bfloat16, "fp16": mx.float16}[precision])
    return lambda: mx.eval(matrix @ matrix)
