"""Comparing the chunked loss with the plain model on a small probe, in loss and gradients."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from ftpipe.backends.job import Job
from ftpipe.backends.mlx.memory import is_out_of_memory
from ftpipe.backends.mlx.micro_batches import loss_and_gradients
from ftpipe.backends.mlx.model import Model
from ftpipe.backends.self_check import (
    CRASHED,
    PROBE_BUDGET,
    PROBE_LOSS_SCALE,
    ProbeResult,
    disagreement,
    probe_plan,
    probe_rows,
    sampling_stride,
)
from ftpipe.pipeline.errors import first_line
from ftpipe.training.batching.plan import CHUNKED_LOSS, ExecutionOptions


def check_chunked_loss(model: Model, execution: ExecutionOptions, job: Job) -> dict[str, str]:
    # Both paths attend alike, so the probe need not outgrow a window.
    probe = probe_rows(job.sample_tokens, 0)

    def outcome(paths: tuple[str, ...]) -> ProbeResult:
        cut = replace(execution, max_tokens=8 * PROBE_BUDGET, fast_paths=paths)
        plan = probe_plan(probe, cut, job.objective)
        loss, gradients, _ = loss_and_gradients(model, plan, None, None, PROBE_LOSS_SCALE)
        samples = {name: each.flatten()[:: sampling_stride(each.size)] for name, each in gradients.items()}
        return ProbeResult(loss, {name: np.array(each.astype(mx.float32)) for name, each in samples.items()})

    # A new adapter's up matrices are zero, and so would the other half's gradients be.
    ups = {
        name: mx.random.normal(each.shape, each.dtype, scale=0.005, key=mx.random.key(number))
        for number, (name, each) in enumerate(model.parameters.read().items())
        if "lora_B" in name
    }
    with model.parameters.replaced(ups):
        plain = outcome(())
        try:
            reason = disagreement(outcome((CHUNKED_LOSS,)), plain, job.device.precision)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"{CRASHED}{first_line(error)}"
    return {CHUNKED_LOSS: reason} if reason else {}
