"""The single-process engine, which owns the optimizer and checkpoints, and the base class of distributed engines."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ftpipe.backends.model_job import Job
from ftpipe.backends.token_budget import SHARE_FOR_GATHERED_WEIGHTS
from ftpipe.backends.torch.adamw import make_adamw
from ftpipe.backends.torch.devices.base import TorchDevice
from ftpipe.backends.torch.engines.checkpoint_io import CheckpointIO, ParameterShard, Shards
from ftpipe.backends.torch.forward_backward import LossModel
from ftpipe.backends.torch.forward_overrides import blocks_of
from ftpipe.backends.torch.loading import move_modules
from ftpipe.backends.torch.methods.base import TorchMethod
from ftpipe.backends.torch.methods.lora import plain_name
from ftpipe.backends.torch.process_group import ProcessGroup
from ftpipe.backends.torch.tensor_ops import assign, full_shape, full_tensor, local_shard
from ftpipe.pipeline.errors import InputError
from ftpipe.training.checkpoints import OPTIMIZER, WEIGHTS
from ftpipe.training.step_plan import OnProgress, StepPlan


class Engine:
    """Runs micro-batches, steps the optimizer and saves checkpoints for one rank. Subclasses exchange gradients."""

    def __init__(
        self, root: LossModel, method: TorchMethod, job: Job, hardware: TorchDevice, ranks: ProcessGroup
    ) -> None:
        self.root, self._method, self.job, self.hardware, self.ranks = root, method, job, hardware, ranks
        self.checkpoint_io = CheckpointIO(ranks, is_sharded=job.engine.needs_lockstep)
        self._place()
        self.parameters = {plain_name(name): each for name, each in root.model.named_parameters() if each.requires_grad}
        self._adamw = self._optimizer()

    def run(self, plan: StepPlan, on_progress: OnProgress | None, loss_scale: float = 1.0) -> Tensor:
        return self.root.run(plan, on_progress, loss_scale)

    def run_step(self, plan: StepPlan, on_progress: OnProgress | None, loss_scale: float) -> Tensor:
        """Run a training step's forward and backward passes, and return the loss."""
        return self.run(plan, on_progress, loss_scale)

    def with_weights(self, compute: Callable[[], Tensor]) -> Tensor:
        """Call `compute` with any sharded weights gathered, so that it can run the model's forward."""
        return compute()

    def free_bytes(self) -> int:
        """Return the bytes of memory available to this rank, dividing CPU memory equally among a node's ranks."""
        return self.hardware.free_bytes() // (self.ranks.local_size if self.job.device.uses_main_memory else 1)

    def keeping_weights_gathered(self) -> AbstractContextManager[None]:
        """Return a context, entered by all ranks, in which sharded weights stay gathered if memory allows."""
        if not self.job.engine.shards_weights:
            return nullcontext()
        fits = self._gathered_bytes() <= self.free_bytes() * SHARE_FOR_GATHERED_WEIGHTS
        # All ranks must agree: one that gathered again would wait forever for one that did not.
        return self._without_resharding() if all(self.ranks.all_gather(fits)) else nullcontext()

    def unscale_gradients(self, loss: Tensor, loss_scale: float) -> tuple[float, float]:
        """Divide the gradients by the loss scale, and return the loss and gradient norm. Waits for the device."""
        for each in self.parameters.values():
            if each.grad is None:
                # An expert that no token reached is treated alike however the step was cut.
                each.grad = torch.zeros_like(each)
        if loss_scale != 1:
            torch._foreach_div_(self._local_gradients(), loss_scale)
        self._method.before_step()
        norm = nn.utils.get_total_norm(self._local_gradients()).to(loss)
        loss_value, norm_value = torch.stack([loss, norm]).tolist()
        return loss_value, norm_value

    def step(self, lr: float, clipping: float) -> None:
        """Multiply the gradients by `clipping`, and take an optimizer step."""
        if clipping != 1:
            torch._foreach_mul_(self._local_gradients(), clipping)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._adamw.step()
        self._method.after_step()

    def zero_grad(self) -> None:
        for each in self.parameters.values():
            each.grad = None

    def gradient(self, name: str) -> Tensor:
        each = self.parameters[name]
        return full_tensor(torch.zeros_like(each) if each.grad is None else each.grad)

    def weight(self, name: str) -> Tensor:
        return full_tensor(self.parameters[name].detach())

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        for name, value in weights.items():
            assign(self.parameters[name], value)

    def save(self, folder: Path, in_background: bool) -> None:
        self.checkpoint_io.save(folder, self._shards(), in_background)

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        shards = self._shards()
        self.checkpoint_io.restore(folder, shards)
        for name, each in self.parameters.items() if self.job.trains else ():
            # bitsandbytes' step count is an int, which cannot be restored in place.
            if isinstance((state := self._adamw.state[each])["step"], int):
                state["step"] = int(shards[OPTIMIZER][f"{name}.step"].values)

    def close(self) -> None:
        """Release the engine's hooks and buffers that garbage collection would not free."""

    def _place(self) -> None:
        """Prepare the model for training on this rank. Subclasses also shard it or allocate gradient buffers."""
        self._method.prepare(self.root, self.ranks)

    def _optimizer(self) -> Any:
        """Build the optimizer, which needs only `param_groups`, `state` and `step`."""
        if not self.job.trains:
            return torch.optim.SGD(self.parameters.values())
        return make_adamw(self.parameters.values(), self.job, self.hardware)

    def _local_gradients(self) -> list[Tensor]:
        return [local_shard(each.grad) for each in self.parameters.values() if each.grad is not None]

    def _shards(self) -> Shards:
        """Return this rank's shards of the weights and optimizer state, by checkpoint file and tensor name."""
        # bitsandbytes counts steps in an int, and keeps its constant code tables with the state.
        state = {
            f"{name}.{kind}": self._state_shard(each, kind, value if isinstance(value, Tensor) else torch.tensor(value))
            for name, each in self.parameters.items()
            for kind, value in self._adamw.state[each].items()
            if not kind.startswith("qmap")
        }
        weights = {**self.parameters, **self._method.frozen_state()}
        return {WEIGHTS: {name: ParameterShard.of(each) for name, each in weights.items()}, OPTIMIZER: state}

    def _state_shard(self, parameter: nn.Parameter, kind: str, value: Tensor) -> ParameterShard:
        return ParameterShard.of(value)

    def _gathered_bytes(self) -> int:
        return sum(full_shape(each).numel() * each.element_size() for each in self.root.parameters())

    def _without_resharding(self) -> AbstractContextManager[None]:
        """Return a context in which each block's weights stay gathered after its forward, until the context exits."""
        return nullcontext()

    def _parts_on_device(self) -> Iterator[nn.Module]:
        """Yield each transformer block and then the root module for sharding, moving each to the device first."""
        # Shard each part before taking the next, so that the whole model is never on one device.
        blocks = blocks_of(self.root.model)
        if not blocks:
            raise InputError(f"engine={self.job.engine.name} finds no blocks to shard in this model. Use engine=ddp.")
        done: set[nn.Module] = set()
        for part in [*blocks, self.root]:
            own = [module for module in part.modules() if module not in done]
            move_modules(self.root.model, own, self.job, self.hardware.device)
            self._method.prepare(part, self.ranks)
            done |= {*part.modules()}
            yield part
