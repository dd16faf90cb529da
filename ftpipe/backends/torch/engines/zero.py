"""The DeepSpeed ZeRO engine. Stage 2 shards gradients and optimizer state, and stage 3 the weights too.

ftpipe does the mixed precision, loss scaling and clipping itself, so that they are the same under every engine.
"""

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from torch import Tensor

from ftpipe.backends.torch.adamw import parameter_groups
from ftpipe.backends.torch.engines.base import Engine
from ftpipe.backends.torch.engines.checkpoint_io import ParameterShard, Shards
from ftpipe.backends.torch.tensor_ops import full_shape
from ftpipe.training.checkpoints import OPTIMIZER, WEIGHTS
from ftpipe.training.micro_batch_planner import idle_micro_batch
from ftpipe.training.step_plan import OnProgress, StepPlan

_MOMENTS = ("exp_avg", "exp_avg_sq")
# In elements. DeepSpeed's default of 500 million takes gigabytes of buffers, even for an adapter.
_SMALLEST_BUCKET, _LARGEST_BUCKET = 1 << 20, 1 << 27
# DeepSpeed numbers its modules from 0.
_NO_MODULE = -1


class _ScaledAdamW(torch.optim.AdamW):
    """AdamW for DeepSpeed that first multiplies the gradients by `factor`."""

    # None makes `step` leave the weights unchanged.
    factor: float | None = None

    def step(self, closure: Any = None) -> Any:
        partitions = [each for group in self.param_groups for each in group["params"]]
        for each in partitions:
            if not self.state[each]:
                step = torch.zeros((), device=each.device if self.defaults["fused"] else "cpu")
                self.state[each] = {"step": step, **{kind: torch.zeros_like(each) for kind in _MOMENTS}}
        if self.factor is not None:
            torch._foreach_mul_([each.grad for each in partitions], self.factor)
            super().step()


@contextmanager
def _without_inference_all_reduce(device: torch.device) -> Iterator[None]:
    """Stop DeepSpeed from spending a minute compiling a CPU all-reduce that only its inference engine uses."""
    # Reading the table makes DeepSpeed probe all its extensions, which other devices are spared.
    buildable = deepspeed.ops.__compatible_ops__ if device.type == "cpu" else {}
    before = dict(buildable)
    buildable["deepspeed_shm_comm"] = False
    try:
        yield
    finally:
        buildable.update(before)


def _with_input_gradient(block: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    # ZeRO-3 reduces a block's gradients when its input's arrives. Behind a frozen embedding it would not wait.
    return inputs if inputs[0].requires_grad else (inputs[0].detach().requires_grad_(), *inputs[1:])


def _stage_3_partition(parameter: Any, kind: str | None) -> Tensor:
    zero = parameter._z3_optimizer
    group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
    flat = zero.fp32_partitioned_groups_flat[group]
    partition: Tensor = (zero.optimizer.state[flat][kind] if kind else flat).narrow(0, offset, size)
    return partition


class Zero(Engine):
    def run(self, plan: StepPlan, on_progress: OnProgress | None, loss_scale: float = 1.0) -> Tensor:
        losses, count = [], plan.token_counter(on_progress)
        with self.root.compiling():
            for number, current in enumerate(plan.micro_batches, 1):
                self._deepspeed.set_gradient_accumulation_boundary(number == len(plan.micro_batches))
                loss = self._deepspeed(partial(self.root.loss_of, current, [], None, loss_scale / plan.normalizer))
                if torch.is_grad_enabled():
                    self._deepspeed.backward(loss)
                    self._has_gradients = True
                losses.append(loss.detach())
                count(current.tokens)
        if self._has_gradients and self.job.engine.offload != "none":
            # Stage 2 waits for the gradients to reach main memory only in its step, and we read them before that.
            deepspeed.get_accelerator().synchronize()
        return torch.stack(losses).sum() / loss_scale

    def with_weights(self, compute: Callable[[], Tensor]) -> Tensor:
        result: Tensor = self._deepspeed(compute)
        return result

    def unscale_gradients(self, loss: Tensor, loss_scale: float) -> tuple[float, float]:
        # DeepSpeed averages, and each rank's loss was already divided by the whole step's tokens.
        self._unscaling = self.ranks.size / loss_scale
        norms = [own.float().norm().to(loss) for own in self._local_gradients()]
        norm = torch.stack([loss.new_zeros(()), *norms]).norm().item()
        total, squares = self.ranks.all_reduce(loss.item(), norm * norm)
        return total, math.sqrt(squares) * self._unscaling

    def step(self, lr: float, clipping: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._step(self._unscaling * clipping)

    def zero_grad(self) -> None:
        if self._has_gradients:
            self._step(None)

    def gradient(self, name: str) -> Tensor:
        gradient: Tensor = utils.safe_get_full_grad(self.parameters[name])
        return gradient

    def weight(self, name: str) -> Tensor:
        weight: Tensor = utils.safe_get_full_fp32_param(self.parameters[name])
        return weight

    def set_weights(self, weights: dict[str, Tensor]) -> None:
        for name, value in weights.items():
            utils.safe_set_full_fp32_param(self.parameters[name], value.to(self.hardware.device))
        if weights:
            self._idle_step()

    def restore(self, folder: Path) -> None:
        # DeepSpeed maps the moments to parameters at its first step.
        self._idle_step()
        with torch.no_grad():
            self.checkpoint_io.restore(folder, self._shards())
            torch._foreach_copy_(self._steps(), [self._steps()[0].clone()] * len(self._steps()))
        self._idle_step()

    def close(self) -> None:
        self._deepspeed.destroy()

    @contextmanager
    def _without_resharding(self) -> Iterator[None]:
        parameters: list[Any] = list(self.root.parameters())
        for each in parameters:
            # DeepSpeed keeps a weight gathered while a module uses it. GatheredParameters does not survive a forward.
            each.ds_active_sub_modules.add(_NO_MODULE)
        try:
            yield
        finally:
            # This also clears those marks.
            self._deepspeed.empty_partition_cache()

    def _place(self) -> None:
        if (index := self.hardware.device.index) is not None:
            # DeepSpeed takes this for the GPU's index, which it is not where a scheduler shows each rank one GPU.
            os.environ["LOCAL_RANK"] = str(index)
        # DeepSpeed may log to stdout, which is reserved for the command's result.
        with redirect_stdout(io.StringIO()), _without_inference_all_reduce(self.hardware.device):
            deepspeed.init_distributed()
        if not self.job.engine.shards_weights:
            return
        for part in self._parts_on_device():
            outer = [each for each in part.parameters() if not hasattr(each, "ds_id")]
            deepspeed.zero.Init(part, config_dict_or_path=self._config(), dtype=torch.float32)
            # Fused layers and the chunked loss read weights without calling the modules that own them.
            if part is not self.root:
                utils.set_z3_leaf_module(part, True)
                part.register_forward_pre_hook(_with_input_gradient)
        for each in outer:
            deepspeed.zero.register_external_parameter(self.root, each)
        if self.job.device.precision == "bf16" and not self.job.method.freezes_base:
            for each in self.root.parameters():
                # From 0.17, DeepSpeed gathers a weight in this, and widens it again.
                vars(each)["comm_dtype"] = torch.bfloat16

    def _optimizer(self) -> _ScaledAdamW:
        parameters = list(self.parameters.values())
        groups: Any = parameter_groups(parameters, self.job.train) if self.job.trains else parameters
        adamw = _ScaledAdamW(groups, fused=self.hardware.has_fused_adamw or None)
        self._deepspeed, *_ = deepspeed.initialize(model=self.root, optimizer=adamw, config=self._config())
        # Stage 2 maps all groups' moments after stepping the first, so they must all exist by then.
        adamw.step()
        self._has_gradients, self._unscaling = False, 1.0
        return adamw

    def _local_gradients(self) -> list[Tensor]:
        parameters: list[Any] = list(self.parameters.values())
        if self.job.engine.shards_weights:
            return [utils.safe_get_local_grad(each) for each in parameters]
        mapped = [each for each in parameters if each._hp_mapping]
        return [each._hp_mapping.get_lp_grad_fragment(each._index_in_param_group) for each in mapped]

    def _shards(self) -> Shards:
        state = {f"{name}.step": ParameterShard.of(self._steps()[0]) for name in self.parameters}
        for name, each in self.parameters.items():
            state |= {f"{name}.{kind}": self._partition(each, kind) for kind in _MOMENTS}
        weights = {name: self._partition(each, None) for name, each in self.parameters.items()}
        return {WEIGHTS: weights, OPTIMIZER: state}

    def _partition(self, parameter: Any, kind: str | None) -> ParameterShard:
        """Return this rank's shard of the Adam moment named `kind`, or of the fp32 master weight if `kind` is None."""
        # The shard must be a view, since restoring a checkpoint writes into it.
        shape = full_shape(parameter)
        if self.job.engine.shards_weights:
            padded = _stage_3_partition(parameter, kind)
            start = min(self.ranks.rank * len(padded), shape.numel())
            return ParameterShard(padded.detach()[: shape.numel() - start], start, shape)
        if (mapping := parameter._hp_mapping) is None:
            return ParameterShard(torch.empty(0), 0, shape)
        return ParameterShard(mapping.get_hp_fragment(kind).detach(), mapping.lp_fragment_address.start, shape)

    def _config(self) -> dict[str, Any]:
        engine = self.job.engine
        trainable = sum(full_shape(each).numel() for each in self.root.parameters() if each.requires_grad)
        bucket = min(max(trainable // 32, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        zero: dict[str, Any] = {"stage": 3 if engine.shards_weights else 2}
        zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "sub_group_size"], bucket)
        if engine.shards_weights:
            # A block is let go as soon as it has run, and the next is fetched ahead.
            zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": bucket}
            if self.job.method.freezes_base and self.job.device.precision != "fp32":
                # DeepSpeed 0.16 gathers the small weights that it keeps whole in the dtype of the first of them.
                zero["stage3_param_persistence_threshold"] = 0
        on_cpu = {"device": "cpu", "pin_memory": self.job.device.type.pins_memory}
        if engine.offload != "none":
            zero["offload_optimizer"] = on_cpu
        if engine.offload == "parameters":
            zero["offload_param"] = on_cpu
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            **({"communication_data_type": "bf16"} if self.job.device.precision == "bf16" else {}),
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _step(self, factor: float | None) -> None:
        self._adamw.factor, self._has_gradients = factor, False
        self._deepspeed.set_gradient_accumulation_boundary(True)
        self._deepspeed.step()

    def _idle_step(self) -> None:
        """Run a dummy optimizer step to make DeepSpeed copy its fp32 master weights into the model."""
        with torch.enable_grad():
            self.run(StepPlan(self.root.execution, [idle_micro_batch()]), None)
        self._step(None)

    def _steps(self) -> list[Tensor]:
        return [state["step"] for state in self._adamw.state.values() if "step" in state]
