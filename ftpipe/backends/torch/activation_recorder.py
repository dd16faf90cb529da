"""Records the activations and gradients of a few blocks of a torch model, to check the device against the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ftpipe.backends.self_check import gradient_sample, trace_plan
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.forward_overrides import blocks_of, replaced_forwards
from ftpipe.backends.torch.methods.lora import plain_name
from ftpipe.backends.torch.self_check import probe_mode
from ftpipe.backends.torch.tensor_ops import to_host
from ftpipe.models.layers import decoder_of, takes
from ftpipe.training.backend import EMBEDDINGS, HEAD, DeviceProbe, Floats, Trace
from ftpipe.training.step_plan import COMPILED_BLOCKS, ExecutionOptions


@contextmanager
def shifted_positions(model: Any, first_position: int) -> Iterator[None]:
    """Start position ids at `first_position`, so that a short input can test long-context positions."""

    def shift(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (positions := kwargs.get("position_ids")) is None:
            given = *args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")
            tokens = next(each for each in given if each is not None)
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return args, {**kwargs, "position_ids": positions + first_position}

    decoder = decoder_of(model)
    with ExitStack() as hooks:
        # A recurrent model has no positions.
        if first_position and takes(decoder, "position_ids"):
            hooks.enter_context(decoder.register_forward_pre_hook(shift, with_kwargs=True))
        yield


class Tracer:
    def __init__(self, model: Any, probe: DeviceProbe) -> None:
        self._model, self._probe, self._decoder = model, probe, decoder_of(model)
        self._names = {module: name for name, module in self._decoder.named_modules()}
        blocks = blocks_of(model)
        self.blocks = [blocks[number] for number in probe.blocks]
        self._skipped = [block for block in blocks if block not in self.blocks]
        self._last_result: Any = None
        # The modules whose input gradients are awaited, in the order in which they started.
        self._started: list[str] = []
        self.trace = Trace()

    @contextmanager
    def recording(self, *, inside_blocks: bool = True) -> Iterator[None]:
        """Record activations and gradients inside the context, skipping all but the transformer blocks under test."""
        outer = [each for each in self._decoder.children() if each is not self._model.get_input_embeddings()]
        inner = [child for block in self.blocks for child in block.children()] if inside_blocks else []
        with ExitStack() as stack:
            stack.enter_context(shifted_positions(self._model, self._probe.first_position))
            stack.enter_context(replaced_forwards(dict.fromkeys(self._skipped, self._skip)))
            stack.enter_context(self.blocks[0].register_forward_pre_hook(self._begin))
            for module in [*outer, *self.blocks, *inner]:
                stack.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._after))
            stack.enter_context(self._decoder.register_forward_hook(self._end))
            yield
        found = self.trace.input_gradients
        self.trace.input_gradients = {name: found[name] for name in reversed(self._started) if name in found}

    def modules(self) -> dict[str, nn.Module]:
        """Return the submodules of the transformer blocks under test by name, leaving out MoE experts."""
        inside = (module for block in self.blocks for module in block.modules())
        # Experts' gradients are too noisy on so few tokens.
        return {self._names[module]: module for module in inside if "expert" not in self._names[module]}

    def note_gradient(self, name: str, gradient: Tensor) -> None:
        self.trace.weight_gradients[name] = to_host(gradient_sample(gradient))

    def _begin(self, block: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        self._record(self.trace.outputs, EMBEDDINGS, args[0])
        # Behind frozen embeddings there would be no gradient. A copy, since some blocks change their input in place.
        return args if args[0].requires_grad else (args[0].detach().requires_grad_().clone(), *args[1:])

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        inputs = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(inputs, Tensor) or not inputs.requires_grad:
            return args, kwargs
        # A separate view receives only this module's share of the gradient, whatever else reads the same tensor.
        own = inputs.view_as(inputs)
        self._await_gradient(self._names[module], own)
        return ((own, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": own})

    def _after(self, module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        if module in self.blocks:
            self._last_result = result
        # Gemma calls one rotary module for each type of layer, and passes that type's name.
        name = self._names[module] + "".join(f" ({each})" for each in args if isinstance(each, str))
        self._record(self.trace.outputs, name, result[0] if isinstance(result, tuple | list) else result)

    def _end(self, decoder: nn.Module, args: Any, result: Any) -> None:
        self._await_gradient(HEAD, result[0])

    def _skip(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Act as an identity forward for a transformer block that is not being tested."""
        return hidden if isinstance(self._last_result, Tensor) else (hidden, *self._last_result[1:])

    def _await_gradient(self, name: str, inputs: Tensor) -> None:
        if inputs.requires_grad and name not in self._started:
            self._started.append(name)
            inputs.register_hook(partial(self._record, self.trace.input_gradients, name))

    def _record(self, records: dict[str, Floats], name: str, values: Any) -> None:
        """If `values` is a per-token tensor, store its values at the sampled token positions in `records[name]`."""
        if name in records or not isinstance(values, Tensor) or values.dim() < 2:
            return
        values = values.detach().real if values.is_complex() else values.detach()
        rows = values.reshape(-1, values.shape[-1])
        if rows.is_floating_point() and len(rows) >= self._probe.length:
            records[name] = to_host(rows.index_select(0, torch.from_numpy(self._probe.places).to(rows.device)))


def trace_slice(engine: Engine, execution: ExecutionOptions, probe: DeviceProbe) -> Trace:
    """Record outputs and gradients of a few transformer blocks on a test input, to compare with the CPU's."""
    plan, tracer = trace_plan(probe, execution), Tracer(engine.root.model, probe)
    with probe_mode(engine):
        engine.root.configure(plan.execution, training=True)
        # Hooks inside a compiled block would become part of its graph.
        with tracer.recording(inside_blocks=COMPILED_BLOCKS not in execution.fast_paths):
            tracer.trace.loss = engine.run(plan, None, probe.loss_scale).item()
        # Where ranks share the gradients, no rank has its own to compare.
        for name, module in {} if execution.lockstep else tracer.modules().items():
            for key, parameter in module.named_parameters(recurse=False):
                if parameter.grad is not None:
                    tracer.note_gradient(plain_name(f"{name}.{key}"), parameter.grad)
            if isinstance(module, LoraLayer) and "default" in module.lora_A:
                tracer.trace.adapters[name] = to_host(module.lora_A["default"].weight) * module.scaling["default"]
    return tracer.trace
