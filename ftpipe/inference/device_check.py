"""Checks a device by running a few of the model's blocks on it and comparing the results with the CPU's in fp32.

This catches faults in autocast, kernels or loading, which a comparison of two implementations on one device would miss.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ftpipe.backends.model_job import Job
from ftpipe.data.probe_rows import LONGEST_PROBE
from ftpipe.hardware.memory import free_main_memory, release_memory
from ftpipe.models.files import ModelFiles
from ftpipe.pipeline.atomic_files import read_json
from ftpipe.pipeline.errors import FtpipeError, first_line
from ftpipe.pipeline.progress import Reporter
from ftpipe.training.backend import HEAD, TOKENS_IN_A_GROUP, Backend, DeviceProbe, Floats, OutOfMemory, Trace
from ftpipe.training.prefix_tree import Ids

if TYPE_CHECKING:
    from ftpipe.inference.cpu_reference import HostReference

# Increase this when the criteria of the check change, so that cached verdicts are dropped.
VERSION = 1
# By the bits of the mantissa: the relative errors that always pass, for an output and for a gradient.
_BF16_BITS, _FP16_BITS = 7, 10
_ALWAYS_ALLOWED = {_BF16_BITS: (0.03, 0.05), _FP16_BITS: (0.005, 0.01)}
# One token that rounding sends to another expert moves a weight's whole gradient by up to about this much.
_ALLOWED_WITH_ROUTERS = 0.25
# A larger error passes too, up to this many times the error that simulated 16-bit rounding causes on the host.
_TIMES_THE_ROUNDING = 5
# A fault shows on every probe, and bad luck with a router on few. The scale falls, as it would in fp16 on an overflow.
_LOSS_SCALES = 64.0, 16.0, 4.0, 1.0
# A limit on the probe's tokens times the blocks' weights. It gives a block of a 70B model 1,024 tokens.
_MOST_WORK, _FEWEST_TOKENS = 1e12, 256
_SHARE_OF_FREE_MEMORY = 0.8
WEIGHT_GRADIENT = "gradient"


class Quantity(NamedTuple):
    """Names a tensor that is compared between the device and the CPU, such as one module's output."""

    module: str
    # Which of its tensors is compared, such as "output" or "gradient".
    what: str
    is_gradient: bool


class Deviation(NamedTuple):
    """A tensor's relative error against the CPU's fp32 result."""

    # The median over the worst group of tokens. Rounding can send a few tokens to other experts; a fault hits most.
    worst: float
    # The root mean square over all tokens.
    overall: float
    # The first and the last position of the worst group.
    positions: tuple[int, int] | None = None


class WrongDevice(FtpipeError):
    """The device's results differ from the CPU's by more than rounding explains."""


class _NotChecked(Exception):
    """The device check cannot run here. The exception's message says why."""


@dataclass(frozen=True)
class _Excess:
    """A tensor's error that exceeds its tolerance."""

    quantity: Quantity
    deviation: Deviation
    limit: float


def check_device(
    files: ModelFiles, reporter: Reporter, job: Job, backend: Backend, tokens: Ids, question: dict[str, Any]
) -> int | None:
    """Raise WrongDevice if the device disagrees with the CPU.

    Return the sequence length covered, or None if skipped.
    """
    if job.device.is_the_reference:
        return None
    # An adapter's rank, targets and dropout do not count, so a sweep over them checks once.
    method = job.method.name, job.method.double_quant, job.method.legacy_experts
    # `question` identifies the model, device and precision. Only a pass is cached, and it covers shorter rows too.
    key = ["the device check", VERSION, question, method, job.device.type.runtime_facts()]
    longest, warn = files.within_context(job.longest), reporter.warn
    if (passed := files.store.get(key)) and passed["longest"] >= longest:
        return longest
    try:
        with reporter.progress("checking the device against the CPU"):
            left_out = check_slice(job, backend, tokens, longest)
    except _NotChecked as reason:
        warn(f"The device was not checked against the CPU, since {reason}. ftpipe doctor checks it on a small model.")
        return None
    finally:
        # The host's copy of the slice holds reference cycles, and training may need that memory.
        release_memory()
    if left_out:
        warn(f"Main memory is too small for the whole device check, so it left out {' and '.join(left_out)}.")
    else:
        files.store.put(key, {"longest": longest})
    return longest


def check_slice(job: Job, backend: Backend, tokens: Ids, longest: int) -> list[str]:
    """Compare one transformer block of each architecture on the device and the CPU. Raise WrongDevice if they differ.

    Return the names of the blocks that were skipped for lack of memory.
    """
    with _crashes_as_not_checked():
        host = _open_host(job)
        kinds = host.block_of_each_kind()
        blocks = _blocks_that_fit(kinds, host.largest_table(), trains_weights=not job.method.freezes_base)
        length = _probe_length(longest, sum(kinds[number] for number in blocks))
        # Try the CPU first: if this model cannot run with blocks skipped, it fails here and not on the ranks.
        host.trace(DeviceProbe(np.resize(tokens, 3), 0, blocks, 1.0), Trace())
        for attempt, scale in enumerate(_LOSS_SCALES):
            ids = np.resize(np.roll(tokens, 7 * attempt), length + 1)
            probe = DeviceProbe(ids, max(longest - 1 - length, 0), blocks, scale)
            if not (excess := _first_excess(backend.trace(probe), host, probe, _mantissa_bits(job))):
                return [f"block {number}" for number in kinds if number not in blocks]
    assert excess
    raise WrongDevice(_error_message(excess, host, job, backend.info()["hardware"]))


@contextmanager
def _crashes_as_not_checked() -> Iterator[None]:
    try:
        yield
    except (_NotChecked, FtpipeError):
        raise
    except OutOfMemory:
        raise _NotChecked("it has too little memory for the probe") from None
    except Exception as error:
        # A slice is an unusual way to run a model, so a crash in it says nothing about the device.
        raise _NotChecked(f"a slice of this model fails with {type(error).__name__}: {first_line(error)}") from error


def _open_host(job: Job) -> "HostReference":
    import torch

    from ftpipe.inference.cpu_reference import HostReference
    from ftpipe.weights.base_weights import BaseWeights

    config = read_json(job.model_folder / "config.json") or {}
    try:
        base = BaseWeights(
            job.model_name, job.model_folder, config, job.trust_remote_code, job.chat_token_ids, torch.float32
        )
    except FtpipeError:
        raise _NotChecked("this model's weights cannot be read one block at a time") from None
    return HostReference(base, job.method.quantization(config, job.device))


def _blocks_that_fit(kinds: dict[int, int], largest_table: int, *, trains_weights: bool) -> list[int]:
    """Return the indices of the blocks that fit in CPU memory in fp32, given {index: parameter count}."""
    if not kinds:
        raise _NotChecked("this model has no list of blocks")
    # The output layer stays in memory, and the embeddings are read beside it for a moment.
    room, blocks = free_main_memory() * _SHARE_OF_FREE_MEMORY - 8 * largest_table, []
    for number, weights in kinds.items():
        # Each weight, as much again for the activations, and any gradient.
        if (room := room - weights * (12 if trains_weights else 8)) < 0:
            break
        blocks.append(number)
    if not blocks:
        raise _NotChecked("main memory is too small for one block and the output layer in fp32")
    return blocks


def _probe_length(longest: int, weights: int) -> int:
    """Choose the length of the test sequence, shorter for large models so that the CPU finishes quickly."""
    # Powers of two need no padding under static shapes.
    affordable = LONGEST_PROBE
    while affordable > _FEWEST_TOKENS and affordable * weights > _MOST_WORK:
        affordable //= 2
    return min(max(longest - 1, 2), affordable)


def _mantissa_bits(job: Job) -> int:
    """Return the number of mantissa bits that sets this job's tolerance for rounding errors."""
    # Devices' quantizers round their scales differently, by about as much as bf16 does.
    is_coarse = job.device.precision == "bf16" or job.method.build().quantizes_base
    # An fp32 device is held to fp16's rounding, which is also TF32's. Less than that harms no model.
    return _BF16_BITS if is_coarse else _FP16_BITS


def _first_excess(trace: Trace, host: "HostReference", probe: DeviceProbe, bits: int) -> _Excess | None:
    """Return the first tensor that differs between the device and the CPU by more than rounding, or None."""
    exact = host.trace(probe, trace)
    if not np.isfinite(exact.loss) or not trace.outputs.keys() & exact.outputs.keys():
        raise _NotChecked("a slice of this model gives nothing to compare")

    @cache
    def rounding() -> dict[Quantity, Deviation]:
        return dict(deviations(host.trace(probe, trace, bits), exact, probe))

    for quantity, deviation in deviations(trace, exact, probe):
        limit = _ALWAYS_ALLOWED[bits][quantity.is_gradient]
        if host.has_experts and quantity.what == WEIGHT_GRADIENT:
            limit = _ALLOWED_WITH_ROUTERS
        if not deviation.worst <= limit:
            # How far rounding moves a result depends on the model: sharp attention and routers magnify it.
            limit = max(limit, _TIMES_THE_ROUNDING * rounding()[quantity].overall)
        if not deviation.worst <= limit:
            return _Excess(quantity, deviation, limit)
    return None


def deviations(trace: Trace, exact: Trace, probe: DeviceProbe) -> Iterator[tuple[Quantity, Deviation]]:
    """Yield the relative error of each recorded activation and gradient against `exact`, in execution order."""
    # In this order a faulty module comes before the modules that inherit its error.
    positions = probe.places + probe.first_position
    for name, values in exact.outputs.items():
        if name in trace.outputs:
            yield Quantity(name, "output", False), _by_token(trace.outputs[name], values, positions)
    loss = abs(trace.loss - exact.loss) / max(exact.loss, 1)
    yield Quantity(HEAD, "loss", False), Deviation(loss, loss)
    for name, values in exact.input_gradients.items():
        if name in trace.input_gradients:
            yield Quantity(name, "input gradient", True), _by_token(trace.input_gradients[name], values, positions)
    sizes = {name: float(np.linalg.norm(values)) for name, values in exact.weight_gradients.items()}
    for name, size in sizes.items():
        # A gradient that is zero in theory is all rounding, so small ones are measured against a typical one.
        size = max(size, 0.1 * float(np.median(list(sizes.values()))), 1e-12)
        error = float(np.linalg.norm(trace.weight_gradients[name] - exact.weight_gradients[name])) / size
        yield Quantity(name, WEIGHT_GRADIENT, True), Deviation(error, error)


def _by_token(values: Floats, exact: Floats, positions: Ids) -> Deviation:
    sizes = np.linalg.norm(exact, axis=1)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.linalg.norm(values - exact, axis=1) / np.maximum(sizes, 0.1 * np.median(sizes) + 1e-12)
    if not np.isfinite(errors).all():
        return Deviation(np.inf, np.inf)
    groups = np.array_split(np.arange(len(errors)), max(len(errors) // TOKENS_IN_A_GROUP, 1))
    worst = max(groups, key=lambda group: float(np.median(errors[group])))
    span = int(positions[worst[0]]), int(positions[worst[-1]])
    return Deviation(float(np.median(errors[worst])), float(np.sqrt(np.mean(errors**2))), span)


def _error_message(excess: _Excess, host: "HostReference", job: Job, hardware: str) -> str:
    (module, what, _), (error, _, positions), precision = excess.quantity, excess.deviation, job.device.precision
    culprit = f"the {what} of {host.full_name(module)}"
    if precision == "fp16" and not np.isfinite(error):
        return (
            f"{job.model_name} overflows in fp16, so the run stops: {culprit} is not finite. "
            "Use device.precision=bf16, or fp32 on a GPU without it."
        )
    finding = "is not finite, while the CPU's in fp32 is"
    if np.isfinite(error):
        where = f"at positions {positions[0]:,} to {positions[1]:,} " if positions else ""
        finding = f"{where}differs from the CPU's in fp32 by {error:.1%}, and rounding explains {excess.limit:.1%}"
    remedies = ["device.precision=fp32"] if precision != "fp32" else []
    remedies += ["device.fast_paths=false"] if job.settings.fast_paths else []
    return (
        f"device={job.device.kind} ({hardware}) computes {job.model_name} wrongly in {precision}, so the run stops: "
        f"{culprit} {finding}. Try {', or '.join([*remedies, 'another device'])}. "
        "ftpipe doctor checks this machine, and prints a table for a bug report."
    )
