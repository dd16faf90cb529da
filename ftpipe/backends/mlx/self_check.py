"""MLX code for the startup checks that compare the chunked loss with the full loss, and the device with the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn

from ftpipe.backends.mlx.device import Arrays, is_out_of_memory, number, to_host
from ftpipe.backends.mlx.forward_backward import PaddedBatch, label_log_probabilities, loss_and_gradients
from ftpipe.backends.mlx.layers import Lora
from ftpipe.backends.mlx.loading import Model
from ftpipe.backends.model_job import Job
from ftpipe.backends.self_check import (
    CRASHED,
    PROBE_LOSS_SCALE,
    WHOLE_PROBE_BUDGET,
    ProbeResult,
    disagreement,
    gradient_sample,
    probe_plan,
    probe_rows,
    trace_plan,
)
from ftpipe.pipeline.errors import first_line
from ftpipe.training.backend import EMBEDDINGS, HEAD, DeviceProbe, Floats, Trace
from ftpipe.training.step_plan import CHUNKED_LOSS, ExecutionOptions

_PARTS_OF_A_BLOCK = "self_attn", "mlp"


def check_chunked_loss(model: Model, execution: ExecutionOptions, job: Job) -> dict[str, str]:
    # Both paths use the same attention, so the probe need not be longer than a sliding window.
    probe = probe_rows(job.sample_tokens, 0)

    def outcome(paths: tuple[str, ...]) -> ProbeResult:
        cut = replace(execution, max_tokens=WHOLE_PROBE_BUDGET, fast_paths=paths)
        plan = probe_plan(probe, cut, job.objective)
        loss, gradients, _ = loss_and_gradients(model, plan, None, None, PROBE_LOSS_SCALE)
        return ProbeResult(loss, {name: to_host(gradient_sample(each)) for name, each in gradients.items()})

    # A new adapter's lora_B is zero, which would make lora_A's gradients zero.
    ups = {
        name: mx.random.normal(each.shape, each.dtype, scale=0.005, key=mx.random.key(at))
        for at, (name, each) in enumerate(model.parameters.read().items())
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


@contextmanager
def shifted_positions(model: Model, first_position: int) -> Iterator[None]:
    """Start position ids at `first_position`, so that a short input can test long-context positions."""
    with ExitStack() as stack:
        for block in model.trunk.layers if first_position else ():
            attention = block.inner.self_attn
            stack.enter_context(_replaced(attention, "rope", partial(attention.rope, offset=first_position)))
        yield


def trace_slice(model: Model, execution: ExecutionOptions, probe: DeviceProbe) -> Trace:
    """Record outputs and gradients of a few transformer blocks on a test input, to compare with the CPU's."""
    plan, trunk, prefix = trace_plan(probe, execution), model.trunk, f"{model.architecture.trunk_name}."
    rows, blocks = PaddedBatch(plan.micro_batches[0]), {f"layers.{at}": trunk.layers[at] for at in probe.blocks}
    parts = [(name, part) for name in blocks for part in _PARTS_OF_A_BLOCK]
    # MLX differentiates by arguments only. So a zero is added to each module's input, and takes that gradient.
    names = [*blocks, *map(".".join, parts), "norm", HEAD]
    zeros = {name: mx.zeros((probe.length, model.architecture.config["hidden_size"])) for name in names}
    weights = {key: each for name in blocks for key, each in model.parameters.read(f"{prefix}{name}.").items()}

    def loss_of(zeros: Arrays, weights: Arrays) -> tuple[mx.array, Arrays]:
        outputs = Arrays()

        def watched(name: str, module: Any) -> _Watched:
            return _Watched(name, module, zeros[name], outputs)

        with ExitStack() as stack:
            stack.enter_context(model.parameters.replaced(weights))
            stack.enter_context(shifted_positions(model, probe.first_position))
            for name, part in parts:
                inner = blocks[name].inner
                stack.enter_context(_replaced(inner, part, watched(f"{name}.{part}", inner[part])))
            stack.enter_context(_replaced(trunk, "layers", [watched(*each) for each in blocks.items()]))
            norm = nn.Sequential(watched("norm", trunk.norm), watched(HEAD, nn.Identity()))
            stack.enter_context(_replaced(trunk, "norm", norm))
            return -label_log_probabilities(model, rows, plan.execution).mean() * probe.loss_scale, outputs

    def at_places(arrays: Arrays) -> dict[str, Floats]:
        places = mx.array(probe.places)
        return {name: to_host(each.reshape(probe.length, -1)[places]) for name, each in arrays.items()}

    (loss, outputs), (input_gradients, gradients) = mx.value_and_grad(loss_of, argnums=(0, 1))(zeros, weights)
    trace = Trace(number(loss) / probe.loss_scale, at_places(outputs), at_places(input_gradients))
    for name, each in gradients.items():
        trace.weight_gradients[name.removeprefix(prefix)] = to_host(gradient_sample(each))
    for name, block in blocks.items():
        for inner, layer in block.inner.named_modules():
            if isinstance(layer, Lora):
                trace.adapters[f"{name}.{inner}"] = to_host(layer.down * layer.scale)
    return trace


class _Watched(nn.Module):
    # mlx-lm's Llama reads this attribute of a block.
    use_sliding = False

    def __init__(self, name: str, module: Any, zero: mx.array, outputs: Arrays) -> None:
        super().__init__()
        self._name, self._module, self._zero, self._outputs = name, module, zero, outputs

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        self._outputs.setdefault(EMBEDDINGS, x)
        self._outputs[self._name] = self._module(x + self._zero.astype(x.dtype), *args, **kwargs)
        return self._outputs[self._name]


@contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)
