"""The backend-independent half of the self-check, which compares each fast path with the plain model.

A fast path is an optimization such as packing or fused layers, and the plain model is the model with all of them off.
This module builds the probe (a few short test rows), and decides whether the two losses and gradients agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ftpipe.data.sequences import Row, TokenSequence
from ftpipe.objectives.sft import Sft
from ftpipe.training.backend import DeviceProbe, Floats
from ftpipe.training.micro_batch_planner import plan_step
from ftpipe.training.objective import Array, Example, LossBatch, LossForm, Objective
from ftpipe.training.prefix_tree import MIN_SHARED_TOKENS, Ids
from ftpipe.training.step_plan import ExecutionOptions, StepPlan


class _Errors(NamedTuple):
    """Relative errors, or their tolerances, for the loss, the whole gradient and each parameter's gradient."""

    loss: float
    gradient: float
    parameters: Any


# Increase this when the check's criteria change, so that cached verdicts are dropped.
SELF_CHECK_VERSION = 3
_LIMITS = {"fp32": _Errors(1e-4, 2e-3, 1e-2), "bf16": _Errors(2e-2, 0.15, 0.5), "fp16": _Errors(1e-2, 0.1, 0.5)}
# Given an fp32 reference, a fast path may have this many times the plain path's error, or `_ALWAYS_ALLOWED`.
# On SmolLM2 in bf16, correct fast paths reached 2.3 times at most.
_TIMES_THE_PLAIN_ERROR = 5
_ALWAYS_ALLOWED = _Errors(2e-2, 0.02, 0.04)
# Limits when both paths compute in fp32 from 16-bit weights, whose gradients may be stored in bf16.
_IN_FP32 = _Errors(1e-3, 0.01, 0.02)
# Keeps the probe's gradients clear of both ends of fp16's range.
PROBE_LOSS_SCALE = 64.0
# A token budget that cuts the probe into several micro-batches, and one that takes its short rows together.
PROBE_BUDGET, WHOLE_PROBE_BUDGET = 32, 256
CRASHED, NO_MEMORY = "it failed on a probe: ", "there was too little memory to check it"
# A trait of the architecture, which the banner states without a warning.
NO_SHARED_STATE = "its state-space, convolution or sparse layers cannot start from a shared prefix's state"
# A full fine-tune has no room for a second copy of its gradients.
_SAMPLES_PER_PARAMETER = 1 << 16


@dataclass(frozen=True)
class ProbeResult:
    loss: float
    gradients: dict[str, Floats]


class _ProbeObjective(Objective):
    """A small pairwise loss that stands in for objectives, such as DPO, whose loss couples several sequences."""

    def compute_loss(self, xp: Any, batch: LossBatch) -> Array:
        # Weighs tokens about as much as the cross-entropy rows do, and lets little rounding through the sigmoid.
        means = batch.sequence_log_probs / batch.lengths
        return xp.logaddexp(xp.zeros_like(means[0]), means[1] - means[0] + 0.5) - 16 * means[0]


def gradient_sample(gradient: Any) -> Any:
    """Return an evenly spaced sample of a gradient's elements, for a torch tensor or an MLX array."""
    flat = gradient.flatten()
    # An odd stride does not stay in the same few columns.
    return flat[:: len(flat) // _SAMPLES_PER_PARAMETER | 1]


def window_to_cover(config: Any, longest: int) -> int:
    """Return the widest attention window that a sequence of `longest` tokens would exceed, or 0."""
    windows = [getattr(config.get_text_config(), name, None) for name in ("sliding_window", "attention_chunk_size")]
    return max((window for window in windows if isinstance(window, int) and window < longest), default=0)


def probe_rows(tokens: Ids, window: int, span_rows: Sequence[TokenSequence] = ()) -> Row:
    """Build short test sequences that exercise shared prefixes, the attention window and any images."""
    pool = np.resize(tokens, window + max(window // 8, 48))
    prefix, branch = pool[: MIN_SHARED_TOKENS + 1], pool[10 : 10 + MIN_SHARED_TOKENS]
    # Of one length, so that static shapes compile once for them.
    rows = [
        np.concatenate([prefix, branch, pool[19:24]]),
        np.concatenate([prefix, branch, pool[25:30]]),
        np.concatenate([prefix, pool[31:44]]),
    ]
    probe = [TokenSequence(row, np.arange(len(row)) >= 4) for row in rows]
    if window:
        long = pool[::-1]
        probe.append(TokenSequence(long, np.arange(len(long)) >= len(long) - 16))
    # Two rows that share an image, and a third that diverges from them at its own image.
    for row, questions in zip(span_rows, ([pool[19:31], pool[32:44]], [pool[19:31]]), strict=False):
        probe += [row.between(prefix, question) for question in questions]
    return probe


def probe_plan(probe: Row, execution: ExecutionOptions, objective: Objective) -> StepPlan:
    """Split the self-check's test sequences into micro-batches for a single rank."""
    execution = replace(execution, ranks=1)
    plan = plan_step([Example(probe)], Sft(), execution)
    if objective.loss_form == LossForm.CROSS_ENTROPY:
        return plan
    # A small pairwise loss stands in for any other objective.
    coupled = plan_step([Example([probe[0], probe[2]])], _ProbeObjective(), execution)
    return replace(plan, micro_batches=[*plan.micro_batches, *coupled.micro_batches])


def trace_plan(probe: DeviceProbe, execution: ExecutionOptions) -> StepPlan:
    """Build the single-rank step, without gradient checkpointing, that the device runs in the device check."""
    row = TokenSequence(probe.ids, np.isin(np.arange(len(probe.ids)), probe.places + 1))
    return plan_step([Example([row])], Sft(), replace(execution, ranks=1).recomputing(0, False))


def is_cacheable(verdict: dict[str, str]) -> bool:
    """Return whether a self-check result may be cached, meaning that no check crashed or ran out of memory."""
    # Those failures may not happen again.
    return not any(reason.startswith((CRASHED, NO_MEMORY)) for reason in verdict.values())


def disagreement(fast: ProbeResult, plain: ProbeResult, precision: str) -> str | None:
    """Describe how the optimized model's loss or gradients differ from the unoptimized model's, or return None."""
    return _excess(fast, plain, _LIMITS[precision], "the plain model's")


def is_close(fast: ProbeResult, plain: ProbeResult) -> bool:
    """Return whether the optimized and unoptimized models' 16-bit results agree even within fp32 tolerances."""
    return fp32_disagreement(fast, plain) is None


def fp32_disagreement(fast: ProbeResult, exact: ProbeResult) -> str | None:
    """Describe how the optimized model's fp32 result differs from the unoptimized model's, or return None."""
    return _excess(fast, exact, _IN_FP32)


def excess_error(fast: ProbeResult, plain: ProbeResult, exact: ProbeResult, precision: str) -> str | None:
    """Return a message if the optimized model is much further from the fp32 result than the unoptimized one."""
    # Rounding error depends on the model and the rows (4% to 18% for SmolLM2's bf16 gradients), so no fixed limit fits.
    own = _errors(plain, exact)
    if not np.isfinite([own.loss, own.gradient]).all():
        # The plain path overflows, so its error is no measure.
        return _excess(fast, exact, _LIMITS[precision])
    # One parameter's error can be small by luck, so it counts as no less than a typical one's.
    parameters = np.maximum(own.parameters, max(np.median(own.parameters), own.gradient))
    limits = _Errors(
        max(_TIMES_THE_PLAIN_ERROR * own.loss, _ALWAYS_ALLOWED.loss),
        max(_TIMES_THE_PLAIN_ERROR * own.gradient, _ALWAYS_ALLOWED.gradient),
        np.maximum(_TIMES_THE_PLAIN_ERROR * parameters, _ALWAYS_ALLOWED.parameters),
    )
    return _excess(fast, exact, limits)


def _errors(outcome: ProbeResult, truth: ProbeResult) -> _Errors:
    sizes = np.array([np.linalg.norm(each) for each in truth.gradients.values()])
    errors = np.array([np.linalg.norm(outcome.gradients[name] - each) for name, each in truth.gradients.items()])
    size = np.linalg.norm(sizes) + 1e-12
    # A gradient that is zero in theory is all rounding, so small ones are measured against a typical one.
    shares = errors / np.maximum(sizes, 0.1 * size / len(sizes) ** 0.5)
    return _Errors(abs(outcome.loss - truth.loss) / max(truth.loss, 1), float(np.linalg.norm(errors) / size), shares)


def _excess(
    fast: ProbeResult, truth: ProbeResult, limits: _Errors, whose: str = "the plain model's in fp32"
) -> str | None:
    """Describe the first loss or gradient error that is NaN or above its tolerance, or return None."""
    errors = _errors(fast, truth)
    if not errors.loss <= limits.loss:
        return f"its loss on a probe differs from {whose} by {errors.loss:.2%}"
    if not errors.gradient <= limits.gradient:
        return f"its gradients on a probe differ from {whose} by {errors.gradient:.1%}"
    excess = errors.parameters / limits.parameters
    worst = int(np.argmax(excess))
    if not excess[worst] <= 1:
        return f"its gradient for {[*truth.gradients][worst]} differs from {whose} by {errors.parameters[worst]:.1%}"
    return None
