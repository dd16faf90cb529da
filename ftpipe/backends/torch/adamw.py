"""Builds AdamW: torch's, bitsandbytes' 8-bit or paged one, or a pure bf16 one with stochastic rounding."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from ftpipe.backends.model_job import Job
from ftpipe.backends.torch.devices.base import TorchDevice
from ftpipe.backends.torch.tensor_ops import full_shape
from ftpipe.pipeline.seeded_shuffle import seed_from
from ftpipe.training.settings import TrainSettings

_ELEMENTS_AT_ONCE = 1 << 24


def parameter_groups(parameters: Iterable[nn.Parameter], train: TrainSettings) -> list[dict[str, Any]]:
    listed = list(parameters)
    groups = [
        {"params": [each for each in listed if len(full_shape(each)) > 1], "weight_decay": train.weight_decay},
        {"params": [each for each in listed if len(full_shape(each)) <= 1], "weight_decay": 0.0},
    ]
    return [{**group, "betas": train.betas, "eps": train.adam_epsilon} for group in groups if group["params"]]


def make_adamw(parameters: Iterable[nn.Parameter], job: Job, hardware: TorchDevice) -> torch.optim.Optimizer:
    """Build the AdamW variant that the training settings ask for."""
    groups, kind = parameter_groups(parameters, job.train), job.train.optimizer
    if kind != "adamw":
        return _from_bitsandbytes(groups, kind)
    is_fp32 = job.settings.master_weights
    fused = hardware.has_fused_adamw and is_fp32
    adamw = torch.optim.AdamW(groups, fused=fused or None) if is_fp32 else Bf16AdamW(groups, job.seed, hardware)
    # Allocate the state now, so that micro-batches are sized for the memory that is left.
    for group in groups:
        for each in group["params"]:
            step = torch.zeros((), device=each.device if fused else "cpu")
            adamw.state[each] = {"step": step, "exp_avg": torch.zeros_like(each), "exp_avg_sq": torch.zeros_like(each)}
    return adamw


def _from_bitsandbytes(groups: list[dict[str, Any]], kind: str) -> torch.optim.Optimizer:
    from bitsandbytes import optim

    kinds = {"adamw_8bit": optim.AdamW8bit, "paged_adamw": optim.PagedAdamW, "paged_adamw_8bit": optim.PagedAdamW8bit}
    adamw: Any = kinds[kind](groups)
    for group_number, group in enumerate(adamw.param_groups):
        for number, each in enumerate(group["params"]):
            adamw.init_state(group, each, group_number, number)
    return cast(torch.optim.Optimizer, adamw)


class Bf16AdamW(torch.optim.Optimizer):
    """AdamW with bf16 weights and moments. It rounds stochastically, since most updates are below bf16's resolution."""

    def __init__(self, groups: list[dict[str, Any]], seed: int, hardware: TorchDevice) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._seed, self._hardware = seed, hardware

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        members = [(each, group) for group in self.param_groups for each in group["params"]]
        for number, (each, group) in enumerate(members):
            state, betas = self.state[each], group["betas"]
            step = int(state["step"].add_(1))
            generator = self._hardware.generator(seed_from("rounding", self._seed, step, number))
            tensors = each, each.grad, state["exp_avg"], state["exp_avg_sq"]
            for weight, grad, mean, square in zip(*(t.view(-1).split(_ELEMENTS_AT_ONCE) for t in tensors), strict=True):
                new_mean = mean.float().lerp_(grad.float(), 1 - betas[0])
                new_square = square.float().lerp_(grad.float().square_(), 1 - betas[1])
                spread = (new_square / (1 - betas[1] ** step)).sqrt_().add_(group["eps"])
                new_weight = weight.float().mul_(1 - group["lr"] * group["weight_decay"])
                new_weight.addcdiv_(new_mean, spread, value=-group["lr"] / (1 - betas[0] ** step))
                for target, exact in ((weight, new_weight), (mean, new_mean), (square, new_square)):
                    target.copy_(_rounded_at_random(exact, generator))


def _rounded_at_random(exact: Tensor, generator: torch.Generator | None) -> Tensor:
    """Round fp32 to bf16 stochastically, by adding noise to the lower 16 bits and truncating them."""
    noise = torch.randint(1 << 16, exact.shape, generator=generator, device=exact.device, dtype=torch.int32)
    return noise.add_(exact.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)
