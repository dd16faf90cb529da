"""The engine: from gradients to new weights. This one runs in one process, and the others extend it to ranks."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ftpipe.backends.job import Job
from ftpipe.backends.torch.adamw import make_adamw
from ftpipe.backends.torch.devices.base import TorchDevice
from ftpipe.backends.torch.methods.adapter import plain_name
from ftpipe.backends.torch.methods.base import TorchMethod
from ftpipe.backends.torch.micro_batches import LossModel
from ftpipe.backends.torch.tensors import assign, local, whole
from ftpipe.training.batching.plan import OnProgress, StepPlan
from ftpipe.training.checkpoints import OPTIMIZER, WEIGHTS


class Engine:
    def __init__(self, root: LossModel, method: TorchMethod, job: Job, hardware: TorchDevice) -> None:
        self._root, self._method, self._job, self._hardware = root, method, job, hardware
        self._place()
        self.parameters = {plain_name(name): each for name, each in root.model.named_parameters() if each.requires_grad}
        self._adamw = self._optimizer()

    def run(self, plan: StepPlan, on_progress: OnProgress | None, loss_scale: float = 1.0) -> Tensor:
        return self._root.run(plan, on_progress, loss_scale)

    def with_weights(self, compute: Callable[[], Tensor]) -> Tensor:
        """Run something that calls the model itself."""
        return compute()

    def unscale_gradients(self, loss: Tensor, loss_scale: float) -> tuple[float, float]:
        """Unscale the gradients, and return the loss and their norm. This is the step's one wait for the device."""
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
        self._adamw.zero_grad()

    def gradient(self, name: str) -> Tensor:
        each = self.parameters[name]
        return whole(torch.zeros_like(each) if each.grad is None else each.grad)

    def broadcast_scalar(self, number: float) -> float:
        """Return the first rank's value, where all ranks must take the same branch."""
        return number

    def weight(self, name: str) -> Tensor:
        return whole(self.parameters[name].detach())

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        for name, value in weights.items():
            assign(self.parameters[name], value)

    def save(self, folder: Path) -> None:
        for file, tensors in self._files().items():
            save_file({name: each.detach().contiguous() for name, each in tensors.items()}, folder / file)

    def restore(self, folder: Path) -> None:
        for file, tensors in self._files().items():
            for name, value in self._stored(folder / file, set(tensors)):
                assign(tensors[name], value)
        for name, each in self.parameters.items() if self._job.trains else ():
            if isinstance(self._adamw.state[each]["step"], int):
                self._adamw.state[each]["step"] = int(tensors[f"{name}.step"])

    def close(self) -> None:
        """Let go of whatever outlives this object."""

    def _place(self) -> None:
        self._method.prepare(self._root, lambda compute: compute())

    def _optimizer(self) -> torch.optim.Optimizer:
        if not self._job.trains:
            return torch.optim.SGD(self.parameters.values())
        return make_adamw(self.parameters.values(), self._job, self._hardware)

    def _local_gradients(self) -> list[Tensor]:
        return [local(each.grad) for each in self.parameters.values() if each.grad is not None]

    def _stored(self, path: Path, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        with safe_open(path, "pt") as saved:
            yield from ((name, saved.get_tensor(name)) for name in sorted(names))

    def _files(self) -> dict[str, dict[str, Tensor]]:
        # bitsandbytes counts steps in an int, and keeps its constant code tables with the state.
        state = {
            f"{name}.{kind}": value if isinstance(value, Tensor) else torch.tensor(value)
            for name, each in self.parameters.items()
            for kind, value in self._adamw.state[each].items()
            if not kind.startswith("qmap")
        }
        return {WEIGHTS: {**self.parameters, **self._method.frozen_state()}, OPTIMIZER: state}
